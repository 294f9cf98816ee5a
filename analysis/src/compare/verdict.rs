//! What an interval shows, given the margin that the caller cares about.

use paceline_run::metric::Better;
use serde::Serialize;

use super::estimate::{Estimate, Scale};
use super::samples::Coverage;
use crate::warning::Warning;

/// Timers and schedulers leave steady differences of this size between identical engines.
const SMALLEST_DIFFERENCE: f64 = 0.01;
/// Backends that are shown to be this close are called equal.
pub const EQUAL_WITHIN: f64 = 0.05;
const RISK: f64 = 0.05;

/// Which differences matter.
#[derive(Clone, Copy, Debug)]
pub enum Margin {
    /// Any, in either direction. Where several `rivals` are compared with one baseline, they share the risk.
    AnyDifference { rivals: usize },
    /// Only a change for the worse by more than this share.
    Regression(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Better,
    Worse,
    /// Shown to be within the margin.
    Equal,
    /// The interval holds both no difference and one that matters.
    TooNoisy,
    /// The rounds that would tell were not run.
    Unfinished,
    /// The two did not do the same work.
    Unfair,
}

/// Why a verdict is [`Verdict::Unfinished`] or [`Verdict::Unfair`].
#[derive(Clone, Debug)]
pub(crate) enum Reason {
    Audit(Warning),
    OutputLengthsDiffer,
    OneSample,
    StoppedEarly,
}

#[derive(Clone, Debug)]
pub(crate) struct Decision {
    pub(crate) verdict: Verdict,
    pub(crate) reason: Option<Reason>,
    /// The other's figure over the baseline's.
    pub(crate) ratio: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) samples: usize,
    pub(crate) coverage: Coverage,
    /// For [`Verdict::TooNoisy`]: about how many rounds in all would settle it.
    pub(crate) rounds_to_settle: Option<usize>,
}

impl Margin {
    pub const ANY_DIFFERENCE: Self = Self::AnyDifference { rivals: 1 };

    /// The chance that one end of the interval is wrong.
    fn risk_at_each_end(self) -> f64 {
        match self {
            Self::AnyDifference { rivals } => RISK / 2.0 / rivals.max(1) as f64,
            Self::Regression(_) => RISK,
        }
    }

    fn judge(self, bounds: [f64; 2], better: Better) -> Verdict {
        // From here on, a ratio above 1 is a change for the worse.
        let [best, worst] = match better {
            Better::Lower => bounds,
            Better::Higher => [1.0 / bounds[1], 1.0 / bounds[0]],
        };
        let (worse_above, equal_range) = match self {
            Self::AnyDifference { .. } => {
                let most = 1.0 + EQUAL_WITHIN;
                (1.0 + SMALLEST_DIFFERENCE, 1.0 / most..=most)
            }
            Self::Regression(share) => {
                let most = match better {
                    Better::Lower => 1.0 + share,
                    Better::Higher => 1.0 / (1.0 - share),
                };
                (most, 0.0..=most)
            }
        };

        if best > worse_above {
            Verdict::Worse
        } else if worst < 1.0 / (1.0 + SMALLEST_DIFFERENCE) {
            Verdict::Better
        } else if equal_range.contains(&best) && equal_range.contains(&worst) {
            Verdict::Equal
        } else {
            Verdict::TooNoisy
        }
    }
}

impl Decision {
    pub(super) fn from_estimate(
        estimate: Option<Estimate>,
        coverage: Coverage,
        better: Better,
        margin: Margin,
    ) -> Self {
        let mut decision = Self {
            verdict: Verdict::Unfinished,
            reason: Some(Reason::OneSample),
            ratio: estimate.and_then(|estimate| estimate.ratio),
            interval: None,
            samples: estimate.map_or(0, |estimate| estimate.samples),
            coverage,
            rounds_to_settle: None,
        };

        let risk = margin.risk_at_each_end();
        let Some(estimate) = estimate else {
            return decision;
        };

        let Some(bounds) = estimate.bounds(risk) else {
            return decision;
        };

        decision.verdict = margin.judge(bounds, better);
        decision.reason = None;
        decision.interval = (estimate.scale == Scale::Logarithm).then_some(bounds);
        // More rounds do not make whole runs differ less.
        if decision.verdict == Verdict::TooNoisy && coverage != Coverage::Runs {
            let settles = |bounds| margin.judge(bounds, better) != Verdict::TooNoisy;
            decision.rounds_to_settle = estimate.samples_until(risk, settles);
        }
        decision
    }

    pub(super) fn withhold(&mut self, verdict: Verdict, reason: Reason) {
        self.verdict = verdict;
        self.reason = Some(reason);
    }

    /// Such as "95% interval 1.20–1.40, 5 paired rounds".
    pub(crate) fn evidence(&self) -> String {
        let count = self.samples;
        let samples = match self.coverage {
            Coverage::Processes => format!("{count} paired rounds"),
            Coverage::Starts => format!("{count} starts of each"),
            Coverage::Runs => "against several runs".to_owned(),
        };
        match self.interval {
            Some([low, high]) => format!("95% interval {low:.2}–{high:.2}, {samples}"),
            None => samples,
        }
    }
}

impl Reason {
    pub(crate) fn in_words(&self) -> &'static str {
        match self {
            Self::Audit(warning) => warning.kind.reason(),
            Self::OutputLengthsDiffer => "the outputs differ in length",
            Self::OneSample => "one round gives no interval",
            Self::StoppedEarly => "the run was not finished",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_interval_gets_its_verdict() {
        let any = Margin::ANY_DIFFERENCE;
        let gate = Margin::Regression(0.1);
        for (margin, bounds, better, verdict) in [
            (any, [0.13, 2.56], Better::Lower, Verdict::TooNoisy),
            (any, [0.97, 1.04], Better::Lower, Verdict::Equal),
            (any, [1.002, 1.008], Better::Lower, Verdict::Equal),
            (any, [1.02, 1.04], Better::Lower, Verdict::Worse),
            (any, [1.02, 1.04], Better::Higher, Verdict::Better),
            (gate, [0.5, 1.09], Better::Lower, Verdict::Equal),
            (gate, [1.05, 1.15], Better::Lower, Verdict::TooNoisy),
            (gate, [1.11, 1.5], Better::Lower, Verdict::Worse),
            (gate, [0.905, 0.95], Better::Higher, Verdict::Equal),
            (gate, [0.5, 0.895], Better::Higher, Verdict::Worse),
        ] {
            assert_eq!(
                margin.judge(bounds, better),
                verdict,
                "{margin:?} on {bounds:?}"
            );
        }
    }
}
