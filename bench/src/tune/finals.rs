//! A tune's final rounds. The best of many noisy trials looks better than it is, so the gain comes from these alone.

use std::sync::Arc;
use std::time::Instant;

use paceline_analysis::{Run, Tuning, trial_standings};
use paceline_load::drive::{BackendClient, Deadline, Rounds, RunPlan, Runner};
use paceline_run::BenchError;
use paceline_run::profile::Step;
use paceline_run::store::{Attempt, Manifest, StoredRun};

use super::budget::Budget;
use super::length;
use super::trials::Trials;

/// Fewer give an interval too wide to confirm any gain.
pub(super) const FEWEST_FINAL_ROUNDS: u32 = 3;

pub(super) struct FinalRounds<'a, 'b> {
    pub(super) trials: &'b mut Trials<'a>,
    pub(super) manifest: &'b mut Manifest,
    pub(super) budget: Budget,
}

impl FinalRounds<'_, '_> {
    /// They are at the leader's load, and move to a lighter one if nobody is eligible there.
    pub(super) async fn run(mut self, attempts: &[Attempt]) -> Result<(), BenchError> {
        let facts = self.manifest.backends.clone();
        let names: Vec<&str> = facts.iter().map(|facts| facts.name.as_str()).collect();
        let Some(leader) = trial_standings(&names, attempts).first().copied() else {
            return Ok(());
        };

        let mut finalists = Vec::new();
        for name in &names {
            finalists.push(self.trials.probe(name).await?);
        }

        let mut loads: Vec<Step> = self.manifest.profile.load.steps();
        loads.retain(|load| load.size() <= leader.load.size());
        loads.sort_by(|a, b| b.size().total_cmp(&a.size()));
        for load in loads {
            tracing::info!("final rounds at {load}: {}", names.join(", "));
            self.run_at(load, &finalists).await?;

            let tuning = Tuning::of(&Run::read(&self.trials.folder.path)?);
            if tuning.is_some_and(|tuning| tuning.load == Some(load) && tuning.best.is_some()) {
                break;
            }
        }
        Ok(())
    }

    /// As many of the profile's rounds as the budget holds.
    async fn run_at(
        &mut self,
        load: Step,
        finalists: &[Arc<BackendClient>],
    ) -> Result<(), BenchError> {
        let folder = self.trials.folder.clone();
        let mut plan = RunPlan {
            clients: finalists.to_vec(),
            ..self.trials.plan.clone()
        };
        let Manifest {
            profile,
            shortened_trials,
            ..
        } = &mut *self.manifest;
        plan.profile = length::final_profile(profile, &plan.forecast, load, *shortened_trials);

        let deadline = Deadline {
            at: Instant::now() + self.budget.time_left(),
            fewest_rounds: FEWEST_FINAL_ROUNDS,
        };
        let runner = Runner::new(plan, folder.clone(), self.trials.context.reborrow());
        let runner = runner.resuming(StoredRun::open(&folder.path)?);
        if let Some(rounds) = Rounds::run_until(runner, Some(deadline)).await? {
            profile.rounds = profile.rounds.min(rounds);
        }
        folder.describe(self.manifest)
    }
}
