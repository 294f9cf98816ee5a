//! Finds the backend and settings that serve a workload best: short trials, then fresh paired rounds.

mod auto;
mod budget;
mod candidates;
mod finals;
mod length;
mod plan;
mod screening;
mod selection;
mod stages;
mod trials;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use humantime_serde::re::humantime::parse_duration;
use paceline_analysis::{Run, Tuning};
use paceline_catalog::{Backend, BackendConfig, Catalog, Config, SetupError};
use paceline_launch::Supervisor;
use paceline_load::drive::{Context, Progress};
use paceline_run::BenchError;
use paceline_run::metric::Metric;
use paceline_run::profile::{Profile, users};
use tokio_util::sync::CancellationToken;

use crate::Bench;
pub use auto::{Launch, choose_settings};
use candidates::{as_candidate, command_line};
use finals::FEWEST_FINAL_ROUNDS;
use stages::Stages;

const BEST: &str = "best.toml";

#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct Tune {
    /// The longest that it may take, the final rounds included [default: 2h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget: Option<Duration>,
    /// A candidate whose KL divergence from the first is above this cannot win [default: 0.1, which is `far`]
    #[arg(long, value_name = "NATS", value_parser = crate::verify::parse_nats)]
    max_kl: Option<f64>,
    /// The metric to make best, such as session_p50 [default: output tokens/s, or goodput under an SLO]
    #[arg(long, value_name = "METRIC", value_parser = parse_metric)]
    objective: Option<String>,
}

impl Tune {
    /// Refuses a tune that could not find a winner among the config's backends.
    #[doc(hidden)]
    pub fn check(&self, bench: &Bench, config: &Config) -> Result<(), SetupError> {
        let all: Vec<(&String, &BackendConfig)> = config.backends.iter().collect();
        let candidates = bench.choose(&all, |(name, _)| name)?;
        let tables: Vec<&BackendConfig> = candidates.into_iter().map(|(_, table)| table).collect();
        self.check_candidates(&bench.profile, &tables, config)
    }

    /// Writes the run into `out`, with `best.toml`. Returns the command that starts the best, if it has one.
    pub async fn run(
        &self,
        mut bench: Bench,
        catalog: &Catalog,
        out: &Path,
        progress: Arc<dyn Progress>,
        stop: &CancellationToken,
    ) -> Result<Option<String>, BenchError> {
        let candidates = bench.choose(&catalog.backends, |backend| &backend.name)?;
        let tables: Vec<&BackendConfig> =
            candidates.iter().map(|backend| &backend.config).collect();
        self.check_candidates(&bench.profile, &tables, &catalog.config)?;
        self.apply_to(&mut bench.profile);

        let mut supervisor = Supervisor::new(out);
        let context = Context {
            supervisor: &mut supervisor,
            progress,
            stop: &stop.child_token(),
        };
        let result = Stages::run(bench, &candidates, &catalog.config, out, context).await;
        supervisor.stop().await;
        result?;

        let chosen = Tuning::of(&Run::read(out)?).and_then(|tuning| tuning.best);
        let Some(best) = candidates
            .iter()
            .find(|backend| Some(&backend.name) == chosen.as_ref())
        else {
            let problem = format!(
                "no eligible candidate got through the final rounds, so there is no {BEST}"
            );
            return Err(BenchError::Failed(problem));
        };
        let table_of =
            |backend: &Arc<Backend>| as_candidate(&backend.name, &backend.config).backend;
        let rivals: Vec<String> = candidates.iter().map(table_of).collect();
        let rivals: Vec<&str> = rivals.iter().map(String::as_str).collect();
        let config = catalog
            .config
            .with_winner(&table_of(best), &best.config, &rivals);
        write_private(&out.join(BEST), &config)
            .map_err(|error| BenchError::Failed(format!("cannot write {BEST}: {error}")))?;
        Ok(command_line(&best.config))
    }

    fn check_candidates(
        &self,
        profile: &Profile,
        candidates: &[&BackendConfig],
        config: &Config,
    ) -> Result<(), SetupError> {
        check(profile, candidates, config)?;
        let has_objective = self.objective.is_some() || profile.objective.is_some();
        if !has_objective && can_only_tie(profile, candidates) {
            let problem = "is one fixed schedule with no SLO, so every candidate that keeps up does the same \
                           work a second, and the tune could only tie; use --concurrency, give a list of \
                           rates, or add an SLO such as --slo-ttft";
            return Err(profile.error("load", problem));
        }
        Ok(())
    }

    fn apply_to(&self, profile: &mut Profile) {
        profile.fidelity.max_kl = self.max_kl.or(profile.fidelity.max_kl);
        profile.budget = self.budget.or(profile.budget);
        profile.objective = self.objective.clone().or(profile.objective.take());
        if profile.rounds < FEWEST_FINAL_ROUNDS {
            tracing::warn!(
                "a winner cannot be confirmed in fewer than {FEWEST_FINAL_ROUNDS} final rounds, so it gets that many"
            );
            profile.rounds = FEWEST_FINAL_ROUNDS;
        }
    }
}

fn parse_metric(name: &str) -> Result<String, String> {
    Metric::parse(name).map(|metric| metric.name.to_owned())
}

/// Only its owner can read it, since a config may hold keys.
fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.open(path)?.write_all(text.as_bytes())
}

fn check(
    profile: &Profile,
    candidates: &[&BackendConfig],
    config: &Config,
) -> Result<(), SetupError> {
    if candidates.len() < 2 {
        let problem =
            "has one candidate, so there is nothing to choose; add `vary`, or another backend";
        return Err(config.error("backends", problem));
    }

    let has_cost =
        |table: &&BackendConfig| table.cost_per_hour > Some(0.0) || table.price.is_some();
    if candidates.iter().any(has_cost)
        && let Some(free) = candidates.iter().find(|table| !has_cost(table))
    {
        let problem =
            "needs `cost_per_hour` or `price`, to be compared with the others that have one";
        return Err(config.error(&format!("backends.{}", free.written.name), problem));
    }
    if profile.load.search.is_some() {
        let problem = "is for `bench`; give a tune a list of loads, and it finds the one that suits the leader";
        return Err(profile.error("load.search", problem));
    }

    if profile.load.shapes.len() > 1 {
        return Err(profile.error("load.shapes", "is for `bench`; a tune takes one workload"));
    }
    if profile.load.depth.len() > 1 {
        return Err(profile.error(
            "load.depth",
            "is a list for `bench`; a tune takes one depth",
        ));
    }
    Ok(())
}

fn can_only_tie(profile: &Profile, candidates: &[&BackendConfig]) -> bool {
    let is_one_schedule = matches!(profile.load.steps()[..], [only] if users(&only).is_none());
    let cost = |table: &BackendConfig| (table.cost_per_hour, table.price);
    let have_one_cost = candidates
        .iter()
        .all(|table| cost(table) == cost(candidates[0]));
    is_one_schedule && profile.slo.is_none() && have_one_cost
}
