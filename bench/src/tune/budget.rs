//! How much of a tune's time is left, and what still fits in it.

use std::time::{Duration, Instant};

use paceline_run::store::{Attempt, TrialResult};
use statrs::statistics::Statistics;

pub(super) const DEFAULT_BUDGET: Duration = Duration::from_hours(2);
/// A longer one would overflow the clock.
const LONGEST_BUDGET: Duration = Duration::from_hours(24 * 366);
/// Work that is under way is never cut off sooner than this.
const SHORTEST_LIMIT: Duration = Duration::from_secs(10);
/// Kept back for stopping the last engine and writing the report.
const SHARE_FOR_THE_END: f64 = 0.02;
/// A final round has twice a trial's requests, and the same start.
pub(super) const FINAL_MEASUREMENT_IN_TRIALS: f64 = 1.6;

#[derive(Clone, Copy)]
pub(super) struct Budget {
    began: Instant,
    length: Duration,
}

impl Budget {
    /// `earlier` are the attempts that a resumed tune has paid for already.
    pub(super) fn begin(budget: Option<Duration>, earlier: &[Attempt]) -> Self {
        let spent = Duration::from_secs_f64(earlier.iter().map(|attempt| attempt.seconds).sum());
        let left = budget.unwrap_or(DEFAULT_BUDGET).saturating_sub(spent);
        Self {
            began: Instant::now(),
            length: left.min(LONGEST_BUDGET).mul_f64(1.0 - SHARE_FOR_THE_END),
        }
    }

    pub(super) fn time_left(self) -> Duration {
        self.length.saturating_sub(self.began.elapsed())
    }

    pub(super) fn has_room_for(self, seconds: f64) -> bool {
        seconds <= self.time_left().as_secs_f64()
    }

    pub(super) fn is_spent(self) -> bool {
        self.limit() <= Instant::now()
    }

    /// When whatever is under way is cut off.
    pub(super) fn limit(self) -> Instant {
        self.began + self.length.max(SHORTEST_LIMIT)
    }
}

/// What the next candidate's trial is likely to take.
pub(super) fn seconds_of_a_trial(attempts: &[Attempt]) -> f64 {
    measured(attempts).map(|attempt| attempt.seconds).mean()
}

/// What one final round of these candidates is likely to take, judged by their trials.
pub(super) fn seconds_of_a_final_round(names: &[&str], attempts: &[Attempt]) -> f64 {
    let of_one = |name: &&str| {
        let own = measured(attempts).filter(|attempt| attempt.name == *name);
        own.map(|it| it.seconds - it.seconds_for_answers).mean()
    };
    FINAL_MEASUREMENT_IN_TRIALS * names.iter().map(of_one).sum::<f64>()
}

fn measured(attempts: &[Attempt]) -> impl Iterator<Item = &Attempt> {
    let is_measured = |attempt: &&Attempt| matches!(attempt.result, TrialResult::Measured { .. });
    attempts.iter().filter(is_measured)
}
