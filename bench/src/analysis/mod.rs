//! From records to figures, an audit and verdicts. `docs/method.md` gives the reasoning.

mod audit;
mod capacity;
mod cell;
mod figures;
mod flow;
mod gate;
mod interval;
mod mirror;
mod ranking;
mod round;
mod sample;
mod shards;
mod source;
mod trend;
mod tuning;
mod verdict;
mod warning;

#[cfg(test)]
mod tests;

use serde::Serialize;

pub(crate) use capacity::Capacity;
pub(crate) use cell::{Cell, Point};
pub(crate) use figures::Figures;
pub(crate) use flow::Flow;
pub(crate) use gate::{GateOutcome, GateResult};
pub(crate) use ranking::Ranking;
pub(crate) use sample::Sample;
pub(crate) use source::{Entry, Run};
pub(crate) use tuning::{Outcome, Tuning, best_load, tuning};
pub(crate) use verdict::{Agreement, Comparison, Verdict};
pub(crate) use warning::Warning;

use crate::fidelity::{Fidelity, Grade, assess};
use crate::metric::{Metric, Prominence};
use crate::profile::Step;
use crate::store::FORMAT;
use capacity::capacities;
use warning::Kind;

/// `summary.json`.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) format: u32,
    pub(crate) seed: Option<u64>,
    pub(crate) results: Vec<Figures>,
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) rankings: Vec<Ranking>,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) agreement: Vec<Agreement>,
    pub(crate) fidelity: Vec<Fidelity>,
    pub(crate) capacity: Vec<Capacity>,
    pub(crate) tune: Option<Tuning>,
    pub(crate) gate: Option<GateResult>,
    pub(crate) skipped_rows: u64,
}

pub(crate) fn entries(runs: &[Run]) -> Vec<Entry<'_>> {
    runs.iter().flat_map(Run::entries).collect()
}

pub(crate) fn summarize(runs: &[Run]) -> Summary {
    let entries = entries(runs);
    let manifests = || runs.iter().filter_map(|run| run.manifest.as_ref());
    let mut summary = Summary {
        format: FORMAT,
        seed: manifests().find_map(|manifest| manifest.profile.seed),
        results: entries.iter().map(|&entry| Figures::of(entry)).collect(),
        warnings: entries
            .iter()
            .flat_map(|&entry| audit::alone(entry))
            .chain(runs.iter().flat_map(audit::whole_run))
            .collect(),
        fidelity: runs
            .iter()
            .flat_map(|run| assess(&run.answers, &run.examined()))
            .collect(),
        tune: runs.iter().find_map(tuning),
        capacity: runs.iter().flat_map(capacities).collect(),
        skipped_rows: manifests()
            .map(|manifest| manifest.skipped_rows)
            .max()
            .unwrap_or(0),
        ..Summary::default()
    };
    for &entry in entries.iter().filter(|entry| entry.run.has_rounds) {
        let is_baseline =
            |first: &&Entry| first.run.has_rounds && first.cell.load == entry.cell.load;
        if let Some(&baseline) = entries
            .iter()
            .find(is_baseline)
            .filter(|first| !std::ptr::eq(first.cell, entry.cell))
        {
            summary.add_pair(baseline, entry, Metric::at_least(Prominence::Compared));
            // A baseline that failed must not keep the others from being compared.
            let is_sound = |it: &&Entry| {
                audit::alone(**it)
                    .iter()
                    .all(|it| it.kind != Kind::Failures || !it.withholds_verdict)
            };
            let stand_in = entries
                .iter()
                .filter(is_baseline)
                .find(is_sound)
                .filter(|_| is_sound(&&entry));
            if let Some(&stand_in) = stand_in.filter(|it| {
                ![baseline, entry]
                    .iter()
                    .any(|other| std::ptr::eq(it.cell, other.cell))
            }) {
                summary.add_pair(stand_in, entry, Metric::at_least(Prominence::Compared));
            }
        } else if !std::ptr::eq(entry.run, &runs[0]) {
            let message = format!(
                "the first run has nothing at {} to compare `{}` with",
                entry.cell.load, entry.cell.backend
            );
            summary.warnings.push(Warning::new(
                Kind::WorkloadMismatch,
                entry.cell,
                message,
                false,
            ));
        }
    }
    for run in runs {
        for [live, copy] in &run.mirrored {
            let (live, copy) = (Entry { run, cell: live }, Entry { run, cell: copy });
            summary.warnings.extend(
                audit::alone(copy)
                    .into_iter()
                    .filter(|warning| warning.kind == Kind::PromptLength),
            );
            summary.add_pair(live, copy, mirror::metrics());
        }
    }
    for load in summary.loads() {
        let rivals = Vec::from_iter(
            entries
                .iter()
                .copied()
                .filter(|entry| entry.run.has_rounds && entry.cell.load == load),
        );
        let metrics = Metric::at_least(Prominence::Compared).filter(|_| rivals.len() > 1);
        summary
            .rankings
            .extend(metrics.filter_map(|metric| ranking::rank(&rivals, metric)));
    }
    summary.state_the_price();
    let mut seen = std::collections::HashSet::new();
    summary
        .warnings
        .retain(|warning| seen.insert(warning.message.clone()));
    summary
}

impl Summary {
    pub(crate) fn loads(&self) -> Vec<Step> {
        let mut loads: Vec<Step> = Vec::new();
        for figures in &self.results {
            if !loads.contains(&figures.load) {
                loads.push(figures.load);
            }
        }
        loads
    }

    pub(crate) fn is_far(&self, backend: &str) -> bool {
        self.fidelity_of(backend)
            .is_some_and(|fidelity| fidelity.overall.grade == Grade::Far)
    }

    pub(crate) fn fidelity_of(&self, backend: &str) -> Option<&Fidelity> {
        self.fidelity
            .iter()
            .find(|fidelity| fidelity.backend == backend)
    }

    /// A verdict on speed stands, and says what it costs in answers.
    fn state_the_price(&mut self) {
        for fidelity in &self.fidelity {
            let Some(price) = fidelity.price() else {
                continue;
            };
            let is_gain = |it: &&mut Comparison| {
                (&it.backend, &it.baseline, it.verdict)
                    == (&fidelity.backend, &fidelity.baseline, Verdict::Better)
            };
            self.comparisons
                .iter_mut()
                .filter(is_gain)
                .for_each(|it| it.sentence += &format!(" But {price}."));
            // A tune lists what became of each candidate itself.
            if fidelity.overall.grade == Grade::Far && self.tune.is_none() {
                let warning = Warning::of_run(
                    Kind::Fidelity,
                    format!("{}: {price}", fidelity.backend),
                    false,
                );
                self.warnings.push(Warning {
                    backend: Some(fidelity.backend.clone()),
                    ..warning
                });
            }
        }
    }

    fn add_pair(&mut self, baseline: Entry, other: Entry, metrics: impl Iterator<Item = Metric>) {
        self.warnings.extend(audit::together(baseline, other));
        self.comparisons
            .extend(metrics.filter_map(|metric| verdict::compare(baseline, other, metric)));
        if audit::have_same_prompts(baseline, other) {
            self.agreement
                .extend(verdict::agreement(baseline.cell, other.cell));
        }
    }
}

/// How many rounds in all bring the headline intervals at `load` within `precision`.
pub(crate) fn rounds_needed(run: &Run, load: Step, precision: f64) -> u32 {
    let cells: Vec<&Cell> = run.cells.iter().filter(|cell| cell.load == load).collect();
    let pairs = cells.iter().skip(1).flat_map(|other| {
        Metric::at_least(Prominence::Headline)
            .map(|metric| verdict::log_ratios(cells[0], other, metric))
    });
    pairs
        .map(|pilot| interval::rounds_for(&pilot, precision))
        .max()
        .unwrap_or(0)
}
