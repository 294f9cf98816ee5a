//! An entry of `comparisons`: one backend against the baseline, on one metric at one load.

use std::collections::HashSet;

use paceline_run::metric::Metric;
use paceline_run::profile::Step;
use serde::Serialize;

use crate::compare::{Coverage, Decision, EQUAL_WITHIN, Margin, Verdict, compare};
use crate::digits::tidy;
use crate::read::run::Entry;

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub baseline: String,
    pub backend: String,
    pub load: Step,
    pub metric: Metric,
    pub(crate) rounds: usize,
    pub ratio: Option<f64>,
    pub interval: Option<[f64; 2]>,
    pub covers: Coverage,
    #[serde(rename = "verdict")]
    pub coarse_verdict: CoarseVerdict,
    #[serde(rename = "outcome")]
    pub verdict: Verdict,
    pub sentence: String,
    #[serde(skip)]
    pub(crate) decision: Decision,
}

/// The four values that programs expect under the key `verdict`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CoarseVerdict {
    Better,
    Worse,
    NoDifference,
    NotComparable,
}

impl Comparison {
    /// `None` for a metric that this workload does not have.
    pub fn new(baseline: Entry, other: Entry, metric: Metric, margin: Margin) -> Option<Self> {
        let decision = compare(baseline, other, metric, margin)?;
        let coarse_verdict = match decision.verdict {
            Verdict::Better => CoarseVerdict::Better,
            Verdict::Worse => CoarseVerdict::Worse,
            Verdict::Equal | Verdict::TooNoisy => CoarseVerdict::NoDifference,
            Verdict::Unfinished | Verdict::Unfair => CoarseVerdict::NotComparable,
        };
        let mut comparison = Self {
            baseline: baseline.cell.backend.clone(),
            backend: other.cell.backend.clone(),
            load: other.cell.load,
            metric,
            rounds: common_rounds(baseline, other, metric),
            ratio: decision.ratio.map(tidy),
            interval: decision.interval.map(|ends| ends.map(tidy)),
            covers: decision.coverage,
            coarse_verdict,
            verdict: decision.verdict,
            sentence: String::new(),
            decision,
        };
        comparison.sentence = comparison.in_words();
        Some(comparison)
    }

    pub fn is_fair(&self) -> bool {
        self.verdict != Verdict::Unfair
    }

    /// Whether it was fair, and got all its rounds or needed no more.
    pub fn has_verdict(&self) -> bool {
        self.coarse_verdict != CoarseVerdict::NotComparable
    }

    fn in_words(&self) -> String {
        let Self {
            baseline,
            backend,
            load,
            ..
        } = self;
        let metric = self.metric.label;
        let place = if *load == Step::default() {
            format!("On {load}")
        } else {
            format!("At {load}")
        };
        if let Some(reason) = &self.decision.reason {
            let reason = reason.in_words();
            return format!(
                "{place}, {backend} cannot be compared with {baseline} on {metric}: {reason}."
            );
        }

        let claim = match self.verdict {
            Verdict::Better => format!("{backend} is better than {baseline} on {metric}"),
            Verdict::Worse => format!("{backend} is worse than {baseline} on {metric}"),
            Verdict::Equal => {
                let percent = EQUAL_WITHIN * 100.0;
                format!("{backend} equals {baseline} on {metric}, to within {percent}%")
            }
            _ => format!("{metric} is too noisy to tell {backend} from {baseline}"),
        };
        let ratio = self
            .ratio
            .map_or(String::new(), |ratio| format!(": {ratio:.2}×"));
        let advice = self
            .decision
            .rounds_to_settle
            .map_or(String::new(), |rounds| {
                format!(" About {rounds} rounds would settle it.")
            });

        format!(
            "{place}, {claim}{ratio} ({}).{advice}",
            self.decision.evidence()
        )
    }
}

fn common_rounds(baseline: Entry, other: Entry, metric: Metric) -> usize {
    let rounds = |entry: Entry| -> HashSet<u32> {
        entry
            .observations(metric)
            .iter()
            .map(|observation| observation.round)
            .collect()
    };
    rounds(baseline).intersection(&rounds(other)).count()
}
