//! Finds the backend and settings that serve a workload best: short trials, then fresh paired rounds.

mod field;
mod search;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::{Backend, Catalog, SetupError};
use tokio_util::sync::CancellationToken;

use crate::analysis::{Run, tuning};
use crate::drive::Supervisor;
use crate::{Bench, BenchError, Progress};
use search::Search;

const BEST: &str = "best.toml";

#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct Tune {
    /// How long it may take, the final rounds included [default: 2h]
    #[arg(long, value_name = "DURATION", value_parser = humantime_serde::re::humantime::parse_duration)]
    budget: Option<Duration>,
    /// A candidate whose KL divergence from the first is above this cannot win [default: 0.1, which is `far`]
    #[arg(long, value_name = "NATS", value_parser = crate::verify::parse_nats)]
    max_kl: Option<f64>,
}

impl Tune {
    /// What a tune among `backends` would do, in words.
    pub fn describe(&self, bench: &Bench, backends: &[String]) -> Result<String, SetupError> {
        let candidates = bench.choose(backends, |name| name)?;
        let budget = self
            .budget
            .or(bench.profile.budget)
            .unwrap_or(search::DEFAULT_BUDGET);
        let is_of_trials = |line: &&str| {
            !["backends", "in all"]
                .iter()
                .any(|label| line.starts_with(label))
        };
        let plan = Vec::from_iter(
            bench
                .describe(backends)?
                .lines()
                .filter(is_of_trials)
                .map(str::to_owned),
        )
        .join("\n");
        let budget = humantime_serde::re::humantime::format_duration(budget);
        Ok(format!(
            "{plan}\nbudget      {budget}\n{} candidates, the first being the baseline:\n  {}\n",
            candidates.len(),
            candidates.join("\n  ")
        ))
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
        check(&bench, &candidates, catalog)?;
        bench.profile.fidelity.max_kl = self.max_kl.or(bench.profile.fidelity.max_kl);
        bench.profile.budget = self.budget.or(bench.profile.budget);
        let mut supervisor = Supervisor::new(out);
        let searching = Search::run(
            bench,
            &candidates,
            &catalog.config,
            out,
            &mut supervisor,
            progress,
            stop,
        );
        let result = searching.await;
        supervisor.stop().await;
        result?;

        let chosen = tuning(&Run::read(out)?).and_then(|tuning| tuning.best);
        let best = candidates
            .iter()
            .find(|backend| Some(&backend.name) == chosen.as_ref());
        let best = best.ok_or_else(|| {
            BenchError::Failed("no candidate got through the final rounds".to_owned())
        })?;
        // A command may hold a key.
        let file = std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(out.join(BEST));
        file.and_then(|mut file| file.write_all(catalog.config.with_only(&best.config).as_bytes()))
            .map_err(|error| BenchError::Failed(format!("cannot write {BEST}: {error}")))?;
        Ok(match &best.config.command[..] {
            [] => None,
            [shell, flag, line] if shell == "sh" && flag == "-c" => Some(line.clone()),
            words => shlex::try_join(words.iter().map(String::as_str)).ok(),
        })
    }
}

fn check(bench: &Bench, candidates: &[Arc<Backend>], catalog: &Catalog) -> Result<(), SetupError> {
    let has_cost = |backend: &Backend| {
        backend.config.cost_per_hour > Some(0.0) || backend.config.price.is_some()
    };
    if candidates.len() < 2 {
        return Err(catalog.config.error(
            "backends",
            "has one candidate, so there is nothing to choose; add `vary`, or another backend",
        ));
    }
    if let Some(free) = candidates
        .iter()
        .find(|backend| !has_cost(backend))
        .filter(|_| candidates.iter().any(|it| has_cost(it)))
    {
        let key = format!("backends.{}", free.config.written.name);
        return Err(catalog.config.error(
            &key,
            "needs `cost_per_hour` or `price`, to be compared with the others that have one",
        ));
    }
    match bench.profile.load.search {
        Some(_) => Err(bench.profile.error(
            "load.search",
            "is for `bench`; give a tune a list of loads, and each candidate is judged at its best",
        )),
        None if bench.profile.load.shapes.len() > 1 => Err(bench
            .profile
            .error("load.shapes", "is for `bench`; a tune takes one workload")),
        None => Ok(()),
    }
}
