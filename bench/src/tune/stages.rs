//! Runs a tune's stages. Each attempt is written down, so a resumed tune takes the same path and repeats none.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime_serde::re::humantime::format_duration;
use paceline_analysis::trial_standings;
use paceline_catalog::{Backend, Config};
use paceline_load::drive::Context;
use paceline_run::BenchError;
use paceline_run::store::{Attempt, CANDIDATES, Manifest, RunKind, TrialResult};
use paceline_workload::Seed;
use rand::seq::SliceRandom;
use tokio_util::task::AbortOnDropHandle;

use super::budget::{
    Budget, FINAL_MEASUREMENT_IN_TRIALS, seconds_of_a_final_round, seconds_of_a_trial,
};
use super::candidates::{FirstStarts, as_candidate, command_line, is_screened};
use super::finals::{FEWEST_FINAL_ROUNDS, FinalRounds};
use super::length;
use super::screening::{BATCHES, CONTENDERS, Screening};
use super::selection::{self, FINALISTS, STAGES};
use super::trials::{Trial, Trials};
use crate::Bench;

/// What the budget must still hold after a trial.
#[derive(Clone, Copy)]
struct Reserve {
    trials: usize,
    finalists: usize,
    rounds: u32,
}

impl Reserve {
    const NOTHING: Self = Self {
        trials: 0,
        finalists: 0,
        rounds: 0,
    };
    /// To try a candidate at all is worth the shortest finals.
    const SHORTEST_FINALS: Self = Self {
        trials: 0,
        finalists: 2,
        rounds: FEWEST_FINAL_ROUNDS,
    };
    /// To try one again is not.
    const FULL_FINALS: Self = Self {
        trials: 0,
        finalists: FINALISTS + 1,
        rounds: FEWEST_FINAL_ROUNDS + 1,
    };
}

pub(super) struct Stages<'a> {
    trials: Trials<'a>,
    manifest: Manifest,
    attempts: Vec<Attempt>,
    budget: Budget,
}

impl<'a> Stages<'a> {
    /// It cancels `context.stop` itself, at the end of the budget.
    pub(super) async fn run(
        bench: Bench,
        candidates: &'a [Arc<Backend>],
        config: &Config,
        out: &Path,
        context: Context<'a>,
    ) -> Result<(), BenchError> {
        let (folder, earlier) = bench.open(out, config)?;
        let budget = Budget::begin(bench.profile.budget, &earlier.attempts);
        let stop = context.stop.clone();
        let _alarm = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep_until(budget.limit().into()).await;
            stop.cancel();
        }));
        let resumed = bench.resumed.clone();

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
        let ((plan, mut manifest), failures) = match prepared {
            Some(prepared) => prepared?,
            None if budget.is_spent() => {
                let problem =
                    "the budget ran out before the first engine was ready; raise --budget";
                return Err(BenchError::Failed(problem.to_owned()));
            }
            None => return Err(BenchError::Interrupted),
        };

        manifest.kind = RunKind::Tune;
        manifest.candidates = candidates
            .iter()
            .map(|backend| as_candidate(&backend.name, &backend.config))
            .collect();
        if let Some(earlier) = resumed {
            manifest.backends = earlier.backends;
            manifest.screened_from = earlier.screened_from;
            manifest.shortened_trials = earlier.shortened_trials;
        } else {
            let starts = plan.clients.iter().map(|client| &client.backend);
            let screened = starts
                .filter(|start| is_screened(&start.name, &start.config, &manifest.candidates));
            manifest.screened_from = screened.map(|start| start.name.clone()).collect();
            manifest.backends.clear();
        }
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
            stages.record(&name, 0, Duration::ZERO, TrialResult::Failed { why }.into())?;
        }
        match stages.run_to_the_end().await {
            Err(BenchError::Interrupted) if budget.is_spent() => {
                stages.manifest.ran_out_of_budget = true;
                stages.trials.folder.describe(&stages.manifest)
            }
            other => other,
        }
    }

    async fn run_to_the_end(&mut self) -> Result<(), BenchError> {
        if self.manifest.backends.is_empty() {
            let survivors = self.run_trials().await?;
            self.name_finalists(&survivors).await?;
        }
        let finals = FinalRounds {
            trials: &mut self.trials,
            manifest: &mut self.manifest,
            budget: self.budget,
        };
        finals.run(&self.attempts).await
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
        self.run_stage(0, &names[first..=first], Reserve::NOTHING)
            .await?;
        self.screen(&mut names).await?;

        for stage in 0..STAGES {
            if stage == 0 {
                self.run_stage(0, &names, Reserve::SHORTEST_FINALS).await?;
            } else if names.len() > FINALISTS {
                self.run_stage(stage, &names, Reserve::FULL_FINALS).await?;
            }
            names = selection::survivors(&names, &self.attempts, stage);
        }
        Ok(names)
    }

    /// Leaves among `names` only the survivors of each table that is screened.
    async fn screen(&mut self, names: &mut Vec<&'a str>) -> Result<(), BenchError> {
        let candidates = &self.manifest.candidates.clone();
        let screenings = Screening::of_each(candidates, &self.manifest.screened_from);

        let reserve = Reserve {
            trials: screenings.len(),
            ..Reserve::SHORTEST_FINALS
        };
        for screening in &screenings {
            self.run_stage(0, &screening.single_changes(), reserve)
                .await?;
        }
        let reserve = Reserve {
            trials: CONTENDERS * screenings.len(),
            ..Reserve::FULL_FINALS
        };
        let seed = Seed(self.trials.plan.profile.seed.unwrap_or(0));
        for batch in 0..BATCHES {
            for screening in &screenings {
                let mixtures = screening.mixtures(&self.attempts, seed.with("mixtures", batch));
                self.run_stage(0, &mixtures, reserve).await?;
            }
        }

        for screening in &screenings {
            let contenders = screening.contenders(&self.attempts);
            self.run_stage(0, &contenders[..contenders.len().min(1)], Reserve::NOTHING)
                .await?;
            self.run_stage(0, &contenders, Reserve::SHORTEST_FINALS)
                .await?;
            let standings = trial_standings(&contenders, &self.attempts);
            if standings.len() > 1 {
                let sound: Vec<&str> = standings.iter().map(|it| it.name).collect();
                self.run_stage(1, &sound, Reserve::FULL_FINALS).await?;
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

    /// Passes over a candidate whose trial would eat into the `reserve`, once two are there to compare.
    async fn run_stage(
        &mut self,
        stage: u32,
        names: &[&str],
        reserve: Reserve,
    ) -> Result<(), BenchError> {
        for (place, &name) in names.iter().enumerate() {
            let is_done = self
                .attempts
                .iter()
                .any(|attempt| attempt.name == name && attempt.stage == stage);
            let standings = trial_standings(&self.names(), &self.attempts);
            if is_done || (standings.len() > 1 && !self.has_room(reserve)) {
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

            self.try_out(name, stage, standings.is_empty()).await?;
        }
        Ok(())
    }

    /// For one more trial.
    fn has_room(&self, reserve: Reserve) -> bool {
        if reserve.rounds == 0 {
            return true;
        }
        let names = self.names();
        let standings = trial_standings(&names, &self.attempts);
        let best_first: Vec<&str> = standings.iter().map(|it| it.name).collect();
        let mut finalists = selection::finalists(&names, &best_first, &self.attempts);
        finalists.truncate(reserve.finalists);

        let finals =
            f64::from(reserve.rounds) * seconds_of_a_final_round(&finalists, &self.attempts);
        let trials = (1 + reserve.trials) as f64 * seconds_of_a_trial(&self.attempts);
        self.budget.has_room_for(trials + finals)
    }

    /// The first trial has only its share of the budget, and the others send what it had time for.
    async fn try_out(&mut self, name: &str, stage: u32, is_first: bool) -> Result<(), BenchError> {
        let profile = &self.trials.plan.profile.clone();
        let wanted = length::of_a_trial(profile, &self.trials.plan.forecast);
        let length = if is_first {
            length::within(self.share_of_a_trial(), wanted, profile)
        } else {
            self.manifest.shortened_trials.unwrap_or(wanted)
        };

        let started = Instant::now();
        let trial = self.trials.run(name, stage, length, &self.manifest).await?;
        if is_first && matches!(trial.result, TrialResult::Measured { .. }) {
            let affordable = length::after_the_first(length, trial.requests, profile);
            self.manifest.shortened_trials = (affordable != wanted).then_some(affordable);
            self.trials.folder.describe(&self.manifest)?;
        }
        self.record(name, stage, started.elapsed(), trial)
    }

    fn share_of_a_trial(&self) -> Duration {
        let Manifest {
            candidates,
            screened_from,
            ..
        } = &self.manifest;
        let finals = candidates.len().min(FINALISTS + 1) as f64 * f64::from(FEWEST_FINAL_ROUNDS);
        let trials = Screening::likely_trials(candidates, screened_from) as f64;
        self.budget
            .time_left()
            .div_f64(trials + finals * FINAL_MEASUREMENT_IN_TRIALS)
    }

    fn record(
        &mut self,
        name: &str,
        stage: u32,
        took: Duration,
        trial: Trial,
    ) -> Result<(), BenchError> {
        if let TrialResult::Failed { why } | TrialResult::FarAnswers { why } = &trial.result {
            tracing::warn!("{name} is out: {why}");
        }
        // A bundled engine's command is of our own making.
        let config = &self.trials.named(name).config;
        let command = command_line(config).filter(|_| config.weights.is_none());
        let attempt = Attempt {
            stage,
            seconds: took.as_secs_f64(),
            seconds_for_answers: trial.time_for_answers.as_secs_f64(),
            command: command.map(|line| config.secrets().strike(&line)),
            ..Attempt::new(name, trial.result)
        };
        self.trials.folder.append(CANDIDATES, &attempt)?;
        self.attempts.push(attempt);
        Ok(())
    }

    /// The baseline has a second rival only if the budget holds the rounds of all three.
    async fn name_finalists(&mut self, survivors: &[&'a str]) -> Result<(), BenchError> {
        let mut names = selection::finalists(&self.names(), survivors, &self.attempts);
        let of_a_round = seconds_of_a_final_round(&names, &self.attempts);
        if !self
            .budget
            .has_room_for(f64::from(FEWEST_FINAL_ROUNDS) * of_a_round)
        {
            names.truncate(Reserve::SHORTEST_FINALS.finalists);
        }

        let mut finalists = Vec::new();
        for name in names {
            finalists.push(self.trials.probe(name).await?.facts());
        }
        self.manifest.backends = finalists;
        self.trials.folder.describe(&self.manifest)
    }
}
