//! The one comparison: is this backend better than that one on this metric, and by how much?
//!
//! Benches, gates, tunes, mirrors and trends all call [`compare`], and differ only in their
//! [`Margin`]. `docs/method.md` gives the reasoning.

mod estimate;
mod samples;
mod verdict;

pub use samples::Coverage;
pub(crate) use samples::FEWEST_RUNS;
pub(crate) use verdict::{Decision, Reason};
pub use verdict::{EQUAL_WITHIN, Margin, Verdict};

use paceline_run::metric::{Count, Latency, Metric, Prominence, Source};

use crate::audit;
use crate::read::run::Entry;
use estimate::Estimate;
use samples::Samples;

/// `None` for a metric that this workload does not have.
pub(crate) fn compare(
    baseline: Entry,
    other: Entry,
    metric: Metric,
    margin: Margin,
) -> Option<Decision> {
    compare_with_history(&[], baseline, other, metric, margin)
}

/// `history` holds earlier runs of the baseline, which show how much whole runs differ.
pub(crate) fn compare_with_history(
    history: &[Entry],
    baseline: Entry,
    other: Entry,
    metric: Metric,
    margin: Margin,
) -> Option<Decision> {
    if !applies(metric, baseline, other) {
        return None;
    }

    let (samples, coverage) = Samples::between(history, baseline, other, metric);
    let estimate = Estimate::from_samples(&samples);
    let objection = objection(baseline, other, metric);

    // A backend that answered nothing has no figure, and must not drop out of the report in silence.
    let answered_nothing = baseline.cell.ok() == 0 || other.cell.ok() == 0;
    let must_be_told =
        objection.is_some() && answered_nothing && metric.prominence == Prominence::Headline;
    if estimate.is_none() && !must_be_told {
        return None;
    }

    let mut decision = Decision::from_estimate(estimate, coverage, metric.better, margin);
    let stopped_early = baseline.run.stopped_early || other.run.stopped_early;
    if let Some(reason) = objection {
        decision.withhold(Verdict::Unfair, reason);
    } else if stopped_early && matches!(decision.verdict, Verdict::TooNoisy | Verdict::Unfinished) {
        decision.withhold(Verdict::Unfinished, Reason::StoppedEarly);
    }
    Some(decision)
}

/// Goodput needs SLOs, and the same ones. A hit rate needs work that has something to cache.
pub(crate) fn applies(metric: Metric, baseline: Entry, other: Entry) -> bool {
    if metric.source == Source::CacheHitRate {
        return [baseline, other]
            .iter()
            .any(|entry| entry.cell.cache_hits().matter());
    }
    let slo = baseline.run.slo();
    !metric.counts(Count::GoodRequests) || (slo.is_some() && slo == other.run.slo())
}

/// How many rounds in all would bring the interval within `precision` of the ratio.
pub(crate) fn rounds_for_precision(
    baseline: Entry,
    other: Entry,
    metric: Metric,
    precision: f64,
) -> u32 {
    let (samples, _) = Samples::between(&[], baseline, other, metric);
    Estimate::from_samples(&samples).map_or(0, |estimate| estimate.samples_for_precision(precision))
}

fn objection(baseline: Entry, other: Entry, metric: Metric) -> Option<Reason> {
    if let Some(warning) = audit::objection(baseline, other, metric) {
        return Some(Reason::Audit(warning));
    }
    let is_live_reply_time = !other.run.has_rounds && metric == Metric::median(Latency::E2e);
    (is_live_reply_time && !outputs_match(baseline, other)).then_some(Reason::OutputLengthsDiffer)
}

/// To within 1%.
fn outputs_match(baseline: Entry, other: Entry) -> bool {
    let tokens = |entry: Entry| -> Option<u64> {
        entry
            .cell
            .rounds
            .values()
            .map(|round| round.output_tokens)
            .sum()
    };
    match (tokens(baseline), tokens(other)) {
        (Some(expected), Some(seen)) => expected.abs_diff(seen) * 100 <= expected,
        _ => false,
    }
}
