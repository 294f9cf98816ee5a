//! Whether a run is shown to be worse than a saved one, or misses its SLOs.

use paceline_catalog::SetupError;
use serde::Serialize;
use statrs::statistics::Statistics;

use super::figures::tidy;
use super::source::{Entry, Run};
use super::warning::Kind;
use super::{audit, interval, verdict};
use crate::metric::{Better, Metric, Prominence};
use crate::profile::{Gate, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GateOutcome {
    Pass,
    Inconclusive,
    Fail,
}

#[derive(Debug, Serialize)]
pub(crate) struct GateResult {
    /// The worst of the checks', with "inconclusive" as "fail" if the gate is strict.
    pub(crate) outcome: GateOutcome,
    pub(crate) margin: f64,
    pub(crate) strict: bool,
    pub(crate) checks: Vec<GateCheck>,
}

#[derive(Debug, Serialize)]
pub(crate) struct GateCheck {
    pub(crate) outcome: GateOutcome,
    pub(crate) backend: Option<String>,
    pub(crate) load: Option<Step>,
    pub(crate) metric: Option<Metric>,
    /// This run's figure over the saved run's.
    pub(crate) ratio: Option<f64>,
    /// Each end holds with 95% confidence.
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) sentence: String,
}

impl GateCheck {
    fn of_run(outcome: GateOutcome, sentence: String) -> Self {
        Self {
            outcome,
            backend: None,
            load: None,
            metric: None,
            ratio: None,
            interval: None,
            sentence,
        }
    }

    fn of_entry(outcome: GateOutcome, entry: Entry, what: &str) -> Self {
        let (backend, load) = (&entry.cell.backend, entry.cell.load);
        Self {
            backend: Some(backend.clone()),
            load: Some(load),
            ..Self::of_run(outcome, format!("`{backend}` at {load}{what}"))
        }
    }
}

impl GateResult {
    /// `saved` is the run that the gate is against, if it is against one.
    pub(crate) fn new(gate: &Gate, saved: Option<&Result<Run, SetupError>>, runs: &[Run]) -> Self {
        let mut checks = Vec::new();
        for now in runs {
            match saved {
                Some(Ok(saved)) => checks.extend(regressions(gate, saved, now)),
                Some(Err(error)) => {
                    checks.push(GateCheck::of_run(
                        GateOutcome::Inconclusive,
                        format!("the saved run cannot be read: {error}"),
                    ));
                }
                None => {}
            }
            checks.extend(limits(now));
        }
        if checks.is_empty() {
            checks.push(GateCheck::of_run(
                GateOutcome::Fail,
                "there is neither a saved run nor an SLO to check".to_owned(),
            ));
        }
        let outcome = match checks.iter().map(|check| check.outcome).max() {
            Some(GateOutcome::Pass) => GateOutcome::Pass,
            Some(GateOutcome::Inconclusive) if !gate.strict => GateOutcome::Inconclusive,
            _ => GateOutcome::Fail,
        };
        Self {
            outcome,
            margin: gate.margin,
            strict: gate.strict,
            checks,
        }
    }

    /// The checks that made it fail.
    pub(crate) fn misses(&self) -> impl Iterator<Item = &GateCheck> {
        let least = if self.strict {
            GateOutcome::Inconclusive
        } else {
            GateOutcome::Fail
        };
        self.checks
            .iter()
            .filter(move |check| check.outcome >= least)
    }
}

/// A search is meant to find loads that miss the SLOs, so only its lightest is held to them.
fn limits(now: &Run) -> Vec<GateCheck> {
    let Some((slo, manifest)) = now.slo().zip(now.manifest.as_ref()) else {
        return Vec::new();
    };
    let is_held = |entry: &Entry| {
        manifest.profile.load.search.is_none() || entry.cell.load == now.cells[0].load
    };
    let check = |entry: Entry| {
        let share = entry.cell.attainment().unwrap_or(0.0);
        let is_met = entry.meets_slo();
        let but = if !is_met && share >= slo.attainment {
            ", but it did not keep up with the load"
        } else {
            ""
        };
        let what = format!(
            ": {:.1}% of requests met the SLOs, where {:.1}% must{but}",
            share * 100.0,
            slo.attainment * 100.0
        );
        GateCheck::of_entry(
            if is_met {
                GateOutcome::Pass
            } else {
                GateOutcome::Fail
            },
            entry,
            &what,
        )
    };
    now.entries().filter(is_held).map(check).collect()
}

fn regressions(gate: &Gate, saved: &Run, now: &Run) -> Vec<GateCheck> {
    let mut metrics = Vec::from_iter(gate.metrics.iter().filter_map(|name| Metric::named(name)));
    if metrics.is_empty() {
        metrics.extend(Metric::at_least(Prominence::Headline));
    }
    let names_may_differ = saved.backend_names().len() == 1 && now.backend_names().len() == 1;
    let pairs = now.entries().filter_map(|after| {
        let is_twin = |before: &Entry| {
            before.cell.load == after.cell.load
                && (names_may_differ || before.cell.backend == after.cell.backend)
        };
        Some((saved.entries().find(is_twin)?, after))
    });
    let mut checks = Vec::new();
    for (before, after) in pairs {
        let mut own = Vec::from_iter(
            metrics
                .iter()
                .filter_map(|&metric| compare(before, after, metric, gate.margin)),
        );
        own.dedup_by(|a, b| a.sentence == b.sentence);
        if own.is_empty() {
            own.push(GateCheck::of_entry(
                GateOutcome::Fail,
                after,
                " has none of the gate's metrics in both runs",
            ));
        }
        checks.append(&mut own);
    }
    if checks.is_empty() {
        let sentence = "the saved run has no backend and load in common with this one".to_owned();
        checks.push(GateCheck::of_run(GateOutcome::Fail, sentence));
    }
    checks
}

/// `None` for a metric that these runs cannot be expected to have.
pub(super) fn compare(
    before: Entry,
    after: Entry,
    metric: Metric,
    margin: f64,
) -> Option<GateCheck> {
    if let Some(cause) = audit::objection(before, after, metric) {
        let is_as_before = match cause.kind {
            Kind::OutputLength => after
                .run
                .facts(&after.cell.backend)
                .is_some_and(|facts| facts.ignores_eos_setting),
            Kind::Overloaded => before.cell.is_overloaded(),
            _ => false,
        };
        let what = format!(" cannot be compared with the saved run: {}", cause.message);
        return (!is_as_before).then(|| GateCheck::of_entry(GateOutcome::Fail, after, &what));
    }
    let logs = verdict::log_ratios(before.cell, after.cell, metric);
    let (ratio, bounds) = (
        (!logs.is_empty()).then(|| logs.iter().mean().exp())?,
        interval::one_sided(&logs),
    );
    let beyond = bounds.map(|bounds| bounds.map(|bound| metric.worse_by(bound) > margin));
    let (outcome, advice) = match beyond {
        Some([false, false]) => (GateOutcome::Pass, String::new()),
        Some([true, true]) => (GateOutcome::Fail, String::new()),
        _ => (
            GateOutcome::Inconclusive,
            advice(&logs, ratio, metric, margin),
        ),
    };
    let worse_by = metric.worse_by(ratio) * 100.0;
    let what = format!(
        ": {} is {:.1}% {} than in the saved run ({ratio:.2}×{}); the margin is {}%{advice}",
        metric.name,
        worse_by.abs(),
        if worse_by > 0.0 { "worse" } else { "better" },
        bounds.map_or(String::new(), |[low, high]| format!(
            " [{low:.2}, {high:.2}]"
        )),
        tidy(margin * 100.0),
    );
    let interval = bounds.map(|bounds| bounds.map(tidy));
    Some(GateCheck {
        metric: Some(metric),
        ratio: Some(tidy(ratio)),
        interval,
        ..GateCheck::of_entry(outcome, after, &what)
    })
}

fn advice(logs: &[f64], ratio: f64, metric: Metric, margin: f64) -> String {
    let limit = if metric.better == Better::Lower {
        1.0 + margin
    } else {
        1.0 - margin
    };
    match interval::rounds_to_settle(logs, (ratio / limit).ln().abs()) {
        _ if logs.len() < 2 => {
            ". One round gives no interval: 5 rounds in both runs would".to_owned()
        }
        Some(rounds) => format!(". About {rounds} rounds in both runs would settle it"),
        None => {
            ". It is too near the margin for more rounds to settle it: choose another".to_owned()
        }
    }
}
