//! One backend against the baseline, round by round.

use serde::Serialize;

use super::cell::Cell;
use super::figures::tidy;
use super::source::Entry;
use super::{audit, interval};
use crate::metric::{Count, Latency, Metric, Prominence};
use crate::profile::Step;

/// Timers and schedulers leave steady differences smaller than this between identical engines.
pub(super) const SMALLEST_DIFFERENCE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Verdict {
    Better,
    Worse,
    NoDifference,
    NotComparable,
}

#[derive(Debug, Serialize)]
pub(crate) struct Comparison {
    pub(crate) baseline: String,
    pub(crate) backend: String,
    pub(crate) load: Step,
    pub(crate) metric: Metric,
    pub(crate) rounds: usize,
    pub(crate) ratio: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) verdict: Verdict,
    pub(crate) sentence: String,
}

/// How far two backends' greedy outputs for the same prompts are the same.
#[derive(Debug, Serialize)]
pub(crate) struct Agreement {
    pub(crate) baseline: String,
    pub(crate) backend: String,
    pub(crate) load: Step,
    pub(crate) compared: usize,
    pub(crate) same_opening: usize,
    pub(crate) identical: usize,
}

/// One for each round that both backends got through.
pub(super) fn log_ratios(baseline: &Cell, other: &Cell, metric: Metric) -> Vec<f64> {
    let value = |cell: &Cell, number: &u32| {
        let round = cell
            .rounds
            .get(number)
            .filter(|round| round.is_complete && round.supports(metric))?;
        round.value(metric).filter(|&value| value > 0.0)
    };
    baseline
        .rounds
        .keys()
        .filter_map(|number| Some((value(other, number)? / value(baseline, number)?).ln()))
        .collect()
}

/// `None` for a metric that this workload does not have.
pub(super) fn compare(baseline: Entry, other: Entry, metric: Metric) -> Option<Comparison> {
    if !applies(metric, baseline, other) {
        return None;
    }
    let logs = log_ratios(baseline.cell, other.cell, metric);
    let objection = audit::objection(baseline, other, metric).map(|warning| warning.kind.reason());
    let is_expected = objection.is_some()
        && metric.prominence == Prominence::Headline
        && (baseline.cell.ok() == 0 || other.cell.ok() == 0);
    if logs.is_empty() && !is_expected {
        return None;
    }
    let pilot = other
        .run
        .manifest
        .as_ref()
        .filter(|manifest| manifest.profile.precision.is_some())
        .map(|manifest| manifest.profile.rounds as usize);
    let (ratio, interval) = interval::ratio(&logs, pilot).unzip();
    let (interval, ratio_or_one) = (interval.flatten(), ratio.unwrap_or(1.0));
    // A round with no good request has no ratio, and leaving it out would flatter the backend.
    let hides_rounds = metric == Metric::per_second(Count::GoodRequests)
        && logs.len()
            < log_ratios(
                baseline.cell,
                other.cell,
                Metric::per_second(Count::Requests),
            )
            .len();
    let objection = objection
        .or(hides_rounds.then_some("in some rounds no request met the SLOs"))
        .or((metric == Metric::median(Latency::E2e)
            && !other.run.has_rounds
            && !outputs_match(baseline.cell, other.cell))
        .then_some("the outputs differ in length"))
        .or(interval.is_none().then_some("one round gives no interval"));
    let verdict = match interval {
        Some([low, high]) if objection.is_none() => match metric.worse_by(ratio_or_one) {
            _ if (low..=high).contains(&1.0)
                || (ratio_or_one - 1.0).abs() < SMALLEST_DIFFERENCE =>
            {
                Verdict::NoDifference
            }
            ..0.0 => Verdict::Better,
            _ => Verdict::Worse,
        },
        _ => Verdict::NotComparable,
    };
    let mut comparison = Comparison {
        baseline: baseline.cell.backend.clone(),
        backend: other.cell.backend.clone(),
        load: other.cell.load,
        metric,
        rounds: logs.len(),
        ratio: ratio.map(tidy),
        interval: interval.map(|ends| ends.map(tidy)),
        verdict,
        sentence: String::new(),
    };
    comparison.sentence = comparison.in_words(objection);
    Some(comparison)
}

/// Goodput needs SLOs, and the same ones.
pub(super) fn applies(metric: Metric, baseline: Entry, other: Entry) -> bool {
    metric != Metric::per_second(Count::GoodRequests)
        || (baseline.run.slo().is_some() && baseline.run.slo() == other.run.slo())
}

fn outputs_match(baseline: &Cell, other: &Cell) -> bool {
    let tokens = |cell: &Cell| {
        cell.rounds
            .values()
            .map(|round| round.output_tokens)
            .sum::<Option<u64>>()
    };
    tokens(baseline)
        .zip(tokens(other))
        .is_some_and(|(a, b)| a.abs_diff(b) * 100 <= a)
}

impl Comparison {
    fn in_words(&self, objection: Option<&str>) -> String {
        let Self {
            baseline,
            backend,
            load,
            rounds,
            ..
        } = self;
        let (metric, setting) = (
            self.metric.label,
            if *load == Step::default() {
                "On".to_owned()
            } else {
                "At".to_owned()
            },
        );
        let (Some(ratio), Some([low, high]), None) = (self.ratio, self.interval, objection) else {
            return format!(
                "{setting} {load}, {backend} cannot be compared with {baseline} on {metric}: {}.",
                objection.unwrap_or_default()
            );
        };
        let evidence = format!("95% interval {low:.2}–{high:.2}, {rounds} paired rounds");
        match self.verdict {
            Verdict::NoDifference => format!(
                "{setting} {load}, no difference in {metric} shows between {backend} and {baseline}: \
                 {ratio:.2}× ({evidence})."
            ),
            verdict => {
                let word = if verdict == Verdict::Better {
                    "better"
                } else {
                    "worse"
                };
                format!(
                    "{setting} {load}, {backend} is {word} than {baseline} on {metric}: {ratio:.2}× \
                     ({evidence})."
                )
            }
        }
    }
}

pub(super) fn agreement(baseline: &Cell, other: &Cell) -> Option<Agreement> {
    let pairs: Vec<(&String, &String)> = other
        .digests
        .iter()
        .filter_map(|(key, digest)| Some((baseline.digests.get(key)?, digest)))
        .collect();
    (!pairs.is_empty()).then(|| Agreement {
        baseline: baseline.backend.clone(),
        backend: other.backend.clone(),
        load: other.load,
        compared: pairs.len(),
        same_opening: pairs
            .iter()
            .filter(|(a, b)| a.split('-').next() == b.split('-').next())
            .count(),
        identical: pairs.iter().filter(|(a, b)| a == b).count(),
    })
}
