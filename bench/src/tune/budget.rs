//! How much of a tune's time is left, counted in trials.

use std::time::{Duration, Instant};

use paceline_run::store::{Attempt, TrialResult};
use statrs::statistics::Statistics;

pub(super) const DEFAULT_BUDGET: Duration = Duration::from_hours(2);
/// A longer one would overflow the clock.
const LONGEST_BUDGET: Duration = Duration::from_hours(24 * 366);
/// A final round has twice a trial's requests, and the same start.
const FINAL_MEASUREMENT_IN_TRIALS: f64 = 1.5;

pub(super) struct Budget {
    deadline: Instant,
}

impl Budget {
    /// `earlier` are the attempts that a resumed tune has paid for already.
    pub(super) fn begin(budget: Option<Duration>, earlier: &[Attempt]) -> Self {
        let spent = Duration::from_secs_f64(earlier.iter().map(|attempt| attempt.seconds).sum());
        let left = budget.unwrap_or(DEFAULT_BUDGET).saturating_sub(spent);
        Self {
            deadline: Instant::now() + left.min(LONGEST_BUDGET),
        }
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// How many measurements of the final rounds there is still time for, judged by the trials so far.
    pub(super) fn final_measurements_left(&self, attempts: &[Attempt]) -> f64 {
        let measured = attempts
            .iter()
            .filter(|attempt| matches!(attempt.result, TrialResult::Measured { .. }));
        let mean_seconds = measured.map(|attempt| attempt.seconds).mean();
        self.time_left().as_secs_f64() / (FINAL_MEASUREMENT_IN_TRIALS * mean_seconds)
    }
}
