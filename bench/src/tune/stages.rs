//! Runs a tune's stages. Each attempt is written down, so a resumed tune takes the same path and repeats none.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime_serde::re::humantime::format_duration;
use paceline_analysis::{Run, Tuning, trial_standings};
use paceline_catalog::{Backend, BackendConfig, Config};
use paceline_launch::Supervisor;
use paceline_load::drive::{self, BackendClient, Context, Rounds, RunPlan, Runner};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Step};
use paceline_run::store::{
    Attempt, CANDIDATES, Candidate, FORMAT, Manifest, RunKind, StoredRun, TrialResult,
};
use paceline_workload::Seed;
use rand::seq::SliceRandom;

use super::budget::Budget;
use super::screening::{BATCHES, MOST_UNSCREENED, Screening};
use super::selection::{self, FINALISTS, STAGES};
use super::trials::Trials;
use crate::Bench;

/// Fewer give an interval too wide to confirm any gain.
pub(super) const FEWEST_FINAL_ROUNDS: u32 = 3;
/// Trials stop when only these, and one to spare, still fit in the budget.
const FEWEST_FINAL_MEASUREMENTS: u32 = (FINALISTS as u32 + 1) * FEWEST_FINAL_ROUNDS + 1;

/// A screening's own trials stop earlier, to leave time for its contenders.
const CONTENDERS_MEASUREMENTS: u32 = 3;

pub(super) struct Stages<'a> {
    trials: Trials<'a>,
    manifest: Manifest,
    attempts: Vec<Attempt>,
    budget: Budget,
}

/// For each table of the config, its first combination that starts.
#[derive(Default)]
struct FirstStarts {
    probed: Vec<Arc<BackendClient>>,
    /// The name of each that came before one of those, and why it did not start.
    failures: Vec<(String, String)>,
}

impl<'a> Stages<'a> {
    pub(super) async fn run(
        bench: Bench,
        candidates: &'a [Arc<Backend>],
        config: &Config,
        out: &Path,
        context: Context<'a>,
    ) -> Result<(), BenchError> {
        let (folder, earlier) = bench.open(out, config)?;
        let budget = Budget::begin(bench.profile.budget, &earlier.attempts);
        let finalists = bench
            .resumed
            .as_ref()
            .map_or(Vec::new(), |manifest| manifest.backends.clone());

        let screened_from = bench.resumed.as_ref().map(|it| it.screened_from.clone());

        let preparing = async {
            let first = FirstStarts::find(
                candidates,
                &earlier.attempts,
                &bench.profile,
                context.supervisor,
            )
            .await?;
            let prepared = bench
                .prepare(first.probed, config, context.supervisor)
                .await?;
            Ok::<_, BenchError>((prepared, first.failures))
        };

        let prepared = context.stop.run_until_cancelled(preparing).await;
        let ((plan, mut manifest), failures) = prepared.ok_or(BenchError::Interrupted)??;

        manifest.kind = RunKind::Tune;
        manifest.backends = finalists;
        manifest.candidates = candidates
            .iter()
            .map(|backend| as_candidate(&backend.name, &backend.config))
            .collect();
        manifest.screened_from = match screened_from {
            Some(earlier) => earlier,
            None => {
                let starts = plan.clients.iter().map(|client| &client.backend);
                let screened = starts
                    .filter(|start| is_screened(&start.name, &start.config, &manifest.candidates));
                screened.map(|start| start.name.clone()).collect()
            }
        };
        manifest.profile.backends = candidates
            .iter()
            .map(|backend| backend.name.clone())
            .collect();
        folder.describe(&manifest)?;

        let mut stages = Self {
            trials: Trials::new(candidates, plan, folder, context, &earlier.answers),
            manifest,
            attempts: earlier.attempts,
            budget,
        };
        for (name, why) in failures {
            stages.record(&name, 0, Duration::ZERO, TrialResult::Failed { why })?;
        }
        if stages.manifest.backends.is_empty() {
            let survivors = stages.run_trials().await?;
            stages.name_finalists(&survivors).await?;
        }
        stages.run_finals().await
    }

    fn names(&self) -> Vec<&'a str> {
        self.trials
            .candidates
            .iter()
            .map(|backend| backend.name.as_str())
            .collect()
    }

    /// Returns those that are still in at the end, the best first.
    async fn run_trials(&mut self) -> Result<Vec<&'a str>, BenchError> {
        // The first that starts comes first. If time runs out, those that were tried are a fair sample.
        let mut names = self.names();
        let plan = &self.trials.plan;
        let first = names
            .iter()
            .position(|&name| name == plan.clients[0].name())
            .unwrap_or(0);
        let mut rng = Seed(plan.profile.seed.unwrap_or(0))
            .with("candidates", 0)
            .rng();
        names[first + 1..].shuffle(&mut rng);

        // Its answers are the ones that the others are held to.
        self.run_stage(0, &names[first..=first], 0).await?;
        self.screen(&mut names).await?;

        for stage in 0..STAGES {
            if stage == 0 || names.len() > FINALISTS {
                self.run_stage(stage, &names, FEWEST_FINAL_MEASUREMENTS)
                    .await?;
            }
            names = selection::survivors(&names, &self.attempts, stage);
        }
        Ok(names)
    }

    /// Leaves among `names` only the survivors of each table that is screened.
    async fn screen(&mut self, names: &mut Vec<&'a str>) -> Result<(), BenchError> {
        let candidates = &self.manifest.candidates.clone();
        let is_start = |it: &&Candidate| self.manifest.screened_from.contains(&it.name);
        let starts = candidates.iter().filter(is_start);
        let screenings: Vec<_> = starts
            .map(|start| Screening { candidates, start })
            .collect();

        let reserve = FEWEST_FINAL_MEASUREMENTS + CONTENDERS_MEASUREMENTS * screenings.len() as u32;
        for screening in &screenings {
            self.run_stage(0, &screening.single_changes(), reserve)
                .await?;
        }
        let seed = Seed(self.trials.plan.profile.seed.unwrap_or(0));
        for batch in 0..BATCHES {
            for screening in &screenings {
                let mixtures = screening.mixtures(&self.attempts, seed.with("mixtures", batch));
                self.run_stage(0, &mixtures, reserve).await?;
            }
        }

        for screening in &screenings {
            let contenders = screening.contenders(&self.attempts);
            self.run_stage(0, &contenders, 0).await?;
            let standings = trial_standings(&contenders, &self.attempts);
            if standings.len() > 1 {
                let sound: Vec<&str> = standings.iter().map(|it| it.name).collect();
                self.run_stage(1, &sound, FEWEST_FINAL_MEASUREMENTS).await?;
            }

            let survivors = Screening::survivors(&contenders, &self.attempts);
            let own = candidates
                .iter()
                .filter(|it| it.backend == screening.start.backend);
            let own: HashSet<&str> = own.map(|it| it.name.as_str()).collect();
            names.retain(|name| !own.contains(name) || survivors.contains(name));
        }
        Ok(())
    }

    /// Stops when only `reserve` measurements of the final rounds still fit in the budget.
    async fn run_stage(
        &mut self,
        stage: u32,
        names: &[&str],
        reserve: u32,
    ) -> Result<(), BenchError> {
        for (place, &name) in names.iter().enumerate() {
            let is_done = self
                .attempts
                .iter()
                .any(|attempt| attempt.name == name && attempt.stage == stage);
            let standings = trial_standings(&self.names(), &self.attempts);
            let is_out_of_time =
                self.budget.final_measurements_left(&self.attempts) < f64::from(reserve);
            if is_done || (is_out_of_time && standings.len() > 1) {
                continue;
            }

            let leader = standings
                .first()
                .map_or(String::new(), |leader| format!("{} leads; ", leader.name));
            let left = format_duration(Duration::from_secs(self.budget.time_left().as_secs()));
            tracing::info!(
                "stage {}, {} of {}: {name}. {leader}at most {left} left",
                stage + 1,
                place + 1,
                names.len()
            );

            let started = Instant::now();
            let result = self.trials.run(name, stage, &self.manifest).await?;
            self.record(name, stage, started.elapsed(), result)?;
        }
        Ok(())
    }

    fn record(
        &mut self,
        name: &str,
        stage: u32,
        took: Duration,
        result: TrialResult,
    ) -> Result<(), BenchError> {
        if let TrialResult::Failed { why } | TrialResult::FarAnswers { why } = &result {
            tracing::warn!("{name} is out: {why}");
        }
        let attempt = Attempt {
            format: FORMAT,
            name: name.to_owned(),
            stage,
            seconds: took.as_secs_f64(),
            result,
        };
        self.trials.folder.append(CANDIDATES, &attempt)?;
        self.attempts.push(attempt);
        Ok(())
    }

    async fn name_finalists(&mut self, survivors: &[&'a str]) -> Result<(), BenchError> {
        for name in selection::finalists(&self.names(), survivors, &self.attempts) {
            let facts = self.trials.probe(name).await?.facts();
            self.manifest.backends.push(facts);
        }
        let measurements = self.budget.final_measurements_left(&self.attempts);
        let affordable = (measurements / self.manifest.backends.len().max(1) as f64) as u32;
        let rounds = &mut self.manifest.profile.rounds;
        *rounds = affordable.min(*rounds).max(FEWEST_FINAL_ROUNDS);
        self.trials.folder.describe(&self.manifest)
    }

    /// The best of many noisy trials looks better than it is, so the gain comes from these rounds
    /// alone. They are at the leader's load, and move to a lighter one if nobody is eligible there.
    async fn run_finals(mut self) -> Result<(), BenchError> {
        let names: Vec<&str> = self
            .manifest
            .backends
            .iter()
            .map(|facts| facts.name.as_str())
            .collect();
        let Some(leader) = trial_standings(&names, &self.attempts).first().copied() else {
            return Ok(());
        };

        let mut finalists = Vec::new();
        for name in &names {
            finalists.push(self.trials.probe(name).await?);
        }

        let mut loads: Vec<Step> = self.manifest.profile.load.steps();
        loads.retain(|load| load.size() <= leader.load.size());
        loads.sort_by(|a, b| b.size().total_cmp(&a.size()));
        let folder = self.trials.folder.clone();
        for load in loads {
            tracing::info!("final rounds at {load}: {}", names.join(", "));
            let mut profile = self.manifest.profile.clone();
            profile.load.keep(|step| step == load);
            let plan = RunPlan {
                profile,
                clients: finalists.clone(),
                ..self.trials.plan.clone()
            };
            let runner = Runner::new(plan, folder.clone(), self.trials.context.reborrow());
            Rounds::run(runner.resuming(StoredRun::open(&folder.path)?)).await?;

            let tuning = Tuning::of(&Run::read(&folder.path)?);
            if tuning.is_some_and(|tuning| tuning.load == Some(load) && tuning.best.is_some()) {
                break;
            }
        }
        Ok(())
    }
}

impl FirstStarts {
    async fn find(
        candidates: &[Arc<Backend>],
        earlier: &[Attempt],
        profile: &Profile,
        supervisor: &mut Supervisor,
    ) -> Result<Self, BenchError> {
        let is_same_table = |first: &Arc<Backend>, second: &Arc<Backend>| {
            let written = &first.config.written;
            !written.settings.is_empty() && written.name == second.config.written.name
        };
        let has_failed = |name: &str| {
            earlier.iter().any(|attempt| {
                attempt.name == name && matches!(attempt.result, TrialResult::Failed { .. })
            })
        };

        let mut first = Self::default();
        for table in candidates.chunk_by(is_same_table) {
            // If the user's own command does not start, no flag of ours is the cure.
            let worth_a_try = if table[0].config.written.is_auto {
                &table[..1]
            } else {
                table
            };
            for backend in worth_a_try
                .iter()
                .filter(|backend| !has_failed(&backend.name))
            {
                match drive::probe(backend, profile, &[], supervisor).await {
                    Ok(client) => {
                        first.probed.push(client);
                        break;
                    }
                    Err(error) => {
                        let why = supervisor.with_end_of_log(&error.to_string(), &backend.name);
                        first.failures.push((backend.name.clone(), why));
                    }
                }
            }
        }

        if first.probed.is_empty() {
            let why = first.failures.first().map_or("", |(_, why)| why);
            return Err(BenchError::Failed(format!(
                "no candidate starts; the first: {why}"
            )));
        }
        Ok(first)
    }
}

pub(super) fn as_candidate(name: &str, config: &BackendConfig) -> Candidate {
    let table = Some(config.written.name.as_str()).filter(|table| !table.is_empty());
    Candidate {
        name: name.to_owned(),
        backend: table.unwrap_or(name).to_owned(),
        settings: config.written.settings.clone(),
    }
}

/// Whether the table of the candidate `name` is screened.
pub(super) fn is_screened(name: &str, config: &BackendConfig, all: &[Candidate]) -> bool {
    let table = as_candidate(name, config).backend;
    let combinations = all.iter().filter(|it| it.backend == table).count();
    combinations > MOST_UNSCREENED || (config.written.is_auto && combinations > 1)
}
