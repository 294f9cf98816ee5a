//! From records to figures, an audit and verdicts. `docs/method.md` gives the reasoning.

mod audit;
mod cell;
mod figures;
mod interval;
mod metric;
mod mirror;
mod shards;
mod source;
mod verdict;

#[cfg(test)]
mod tests;

use paceline_protocol::Load;
use serde::Serialize;

pub(crate) use audit::Warning;
pub(crate) use cell::{Cell, Point};
pub(crate) use figures::Figures;
pub(crate) use metric::{Latency, Metric, Sample};
pub(crate) use source::Run;
pub(crate) use verdict::{Agreement, Comparison, Verdict};

use crate::store::FORMAT;
use audit::Kind;

/// `summary.json`.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) format: u32,
    pub(crate) seed: Option<u64>,
    pub(crate) results: Vec<Figures>,
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) agreement: Vec<Agreement>,
    pub(crate) capacity: Vec<Capacity>,
    pub(crate) skipped_rows: u64,
}

/// The highest rate tried that met the SLOs, with every lower one meeting them too.
#[derive(Debug, Serialize)]
pub(crate) struct Capacity {
    pub(crate) backend: String,
    pub(crate) rate: Option<f64>,
    /// The lowest rate that did not.
    pub(crate) failed_at: Option<f64>,
}

/// One backend at one load, in one run.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) run: &'a Run,
    pub(crate) cell: &'a Cell,
}

pub(crate) fn entries(runs: &[Run]) -> Vec<Entry<'_>> {
    runs.iter().flat_map(|run| run.cells.iter().map(move |cell| Entry { run, cell })).collect()
}

pub(crate) fn summarize(runs: &[Run]) -> Summary {
    let entries = entries(runs);
    let manifests = || runs.iter().filter_map(|run| run.manifest.as_ref());
    let mut summary = Summary {
        format: FORMAT,
        seed: manifests().find_map(|manifest| manifest.profile.seed),
        results: entries.iter().map(|entry| Figures::of(entry.cell, entry.run.slo().is_some())).collect(),
        warnings: entries
            .iter()
            .flat_map(|&entry| audit::alone(entry))
            .chain(runs.iter().flat_map(audit::whole_run))
            .collect(),
        capacity: runs.iter().flat_map(capacities).collect(),
        skipped_rows: manifests().map(|manifest| manifest.skipped_rows).max().unwrap_or(0),
        ..Summary::default()
    };
    for &entry in entries.iter().filter(|entry| entry.run.has_rounds) {
        let is_baseline = |first: &&Entry| first.run.has_rounds && first.cell.load == entry.cell.load;
        if let Some(&baseline) =
            entries.iter().find(is_baseline).filter(|first| !std::ptr::eq(first.cell, entry.cell))
        {
            summary.add_pair(baseline, entry, &Metric::ALL);
        } else if !std::ptr::eq(entry.run, &runs[0]) {
            let message = format!(
                "the first run has nothing at {} to compare `{}` with",
                entry.cell.load, entry.cell.backend
            );
            summary.warnings.push(Warning::new(Kind::WorkloadMismatch, entry.cell, message, false));
        }
    }
    for run in runs {
        for [live, copy] in &run.mirrored {
            let (live, copy) = (Entry { run, cell: live }, Entry { run, cell: copy });
            summary
                .warnings
                .extend(audit::alone(copy).into_iter().filter(|warning| warning.kind == Kind::PromptLength));
            summary.add_pair(live, copy, &mirror::METRICS);
        }
    }
    let mut seen = std::collections::HashSet::new();
    summary.warnings.retain(|warning| seen.insert(warning.message.clone()));
    summary
}

impl Summary {
    fn add_pair(&mut self, baseline: Entry, other: Entry, metrics: &[Metric]) {
        self.warnings.extend(audit::together(baseline, other));
        self.comparisons
            .extend(metrics.iter().filter_map(|&metric| verdict::compare(baseline, other, metric)));
        self.agreement.extend(verdict::agreement(baseline.cell, other.cell));
    }
}

fn capacities(run: &Run) -> Vec<Capacity> {
    let capacity = |backend: &String| {
        let cells = run.cells.iter().filter(|cell| cell.backend == *backend);
        let tried: Vec<(f64, bool)> =
            cells.filter_map(|cell| Some((cell.load.rate?, run.meets_slo(backend, cell.load)))).collect();
        let rates = |passed: bool| tried.iter().filter(move |tried| tried.1 == passed).map(|tried| tried.0);
        let failed_at = rates(false).reduce(f64::min);
        let rate = rates(true).filter(|&rate| failed_at.is_none_or(|failed| rate < failed)).reduce(f64::max);
        (!tried.is_empty() && run.slo().is_some()).then(|| Capacity {
            backend: backend.clone(),
            rate,
            failed_at,
        })
    };
    run.backend_names().iter().filter_map(capacity).collect()
}

/// How many rounds in all bring the headline intervals at `load` within `precision`.
pub(crate) fn rounds_needed(run: &Run, load: Load, precision: f64) -> u32 {
    let cells: Vec<&Cell> = run.cells.iter().filter(|cell| cell.load == load).collect();
    let pairs = cells
        .iter()
        .skip(1)
        .flat_map(|other| Metric::HEADLINE.map(|metric| verdict::log_ratios(cells[0], other, metric)));
    pairs.map(|pilot| interval::rounds_for(&pilot, precision)).max().unwrap_or(0)
}

/// Where `now` is worse than `saved` by more than `margin`, or cannot be shown not to be.
pub(crate) fn regressions(saved: &Run, now: &Run, margin: f64, metrics: &[Metric]) -> Vec<String> {
    let names_may_differ = saved.backend_names().len() == 1 && now.backend_names().len() == 1;
    let (mut misses, mut compared) = (Vec::new(), 0);
    for cell in &now.cells {
        let Some(before) = saved
            .cells
            .iter()
            .find(|before| before.load == cell.load && (names_may_differ || before.backend == cell.backend))
        else {
            continue;
        };
        let (before, after) = (Entry { run: saved, cell: before }, Entry { run: now, cell });
        let place = format!("`{}` at {}", cell.backend, cell.load);
        compared += 1;
        if let Some(cause) = audit::objection(before, after) {
            misses.push(format!("{place} cannot be compared with the saved run: {}", cause.message));
            continue;
        }
        let ratios: Vec<(Metric, f64)> = metrics
            .iter()
            .filter_map(|&metric| Some((metric, verdict::compare(before, after, metric)?.ratio?)))
            .collect();
        if ratios.is_empty() {
            misses.push(format!("{place} has none of the gate's metrics in both runs"));
        }
        for (metric, ratio) in ratios {
            let worse_by = if metric.higher_is_better() { 1.0 - ratio } else { ratio - 1.0 };
            if worse_by > margin {
                misses.push(format!(
                    "{place}: {} is {:.1}% worse than in the saved run; the margin is {}%",
                    metric.name(),
                    worse_by * 100.0,
                    (margin * 1e4).round() / 100.0
                ));
            }
        }
    }
    if compared == 0 {
        misses.push("the saved run has no backend and load in common with this one".to_owned());
    }
    misses
}
