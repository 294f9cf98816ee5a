//! `summary.json`: every figure and decision, from which all the other forms of a report are laid out.

use std::collections::HashSet;

use paceline_run::metric::{Metric, Prominence};
use paceline_run::profile::Step;
use paceline_run::store::FORMAT;
use serde::Serialize;

use crate::answers::{Fidelity, Grade};
use crate::audit;
use crate::compare::{Margin, Verdict, rounds_for_precision};
use crate::episodes::Episode;
use crate::gate::GateResult;
use crate::read::run::{Entry, Run, entries};
use crate::reduce::mirror;
use crate::results::agreement::Agreement;
use crate::results::capacity::{Capacity, capacities};
use crate::results::comparison::Comparison;
use crate::results::figures::Figures;
use crate::results::ranking::{Ranking, rank};
use crate::tuning::Tuning;
use crate::warning::{Kind, Warning};

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub format: u32,
    pub seed: Option<u64>,
    pub results: Vec<Figures>,
    pub comparisons: Vec<Comparison>,
    pub rankings: Vec<Ranking>,
    pub warnings: Vec<Warning>,
    pub agreement: Vec<Agreement>,
    pub fidelity: Vec<Fidelity>,
    pub capacity: Vec<Capacity>,
    pub episodes: Vec<Episode>,
    pub tune: Option<Tuning>,
    pub gate: Option<GateResult>,
    pub skipped_rows: u64,
}

impl Summary {
    /// The first backend of the first run is the baseline, but for a backend that an earlier run has too.
    pub fn of(runs: &[Run]) -> Self {
        let entries = entries(runs);
        let manifests = || runs.iter().filter_map(|run| run.manifest.as_ref());
        let mut summary = Self {
            format: FORMAT,
            seed: manifests().find_map(|manifest| manifest.profile.seed),
            results: entries.iter().map(|&entry| Figures::of(entry)).collect(),
            warnings: entries
                .iter()
                .flat_map(|&entry| audit::alone(entry))
                .collect(),
            fidelity: runs.iter().flat_map(|run| run.fidelity.clone()).collect(),
            episodes: runs.iter().flat_map(|run| run.episodes.clone()).collect(),
            tune: runs.iter().find_map(Tuning::of),
            capacity: runs.iter().flat_map(capacities).collect(),
            skipped_rows: manifests()
                .map(|manifest| manifest.skipped_rows)
                .max()
                .unwrap_or(0),
            ..Self::default()
        };

        summary
            .warnings
            .extend(runs.iter().flat_map(audit::whole_run));

        let measured: Vec<Entry> = entries
            .into_iter()
            .filter(|entry| entry.run.has_rounds)
            .collect();
        for &entry in &measured {
            summary.add_comparisons(entry, &at_load(&measured, entry.cell.load), &runs[0]);
        }
        for run in runs {
            summary.add_mirrors(run);
        }

        for load in summary.loads() {
            summary.add_rankings(&at_load(&measured, load));
        }
        summary.state_the_price_in_answers();

        let mut seen = HashSet::new();
        summary
            .warnings
            .retain(|warning| seen.insert(warning.message.clone()));
        summary
    }

    pub fn loads(&self) -> Vec<Step> {
        let mut loads: Vec<Step> = Vec::new();
        for figures in &self.results {
            if !loads.contains(&figures.load) {
                loads.push(figures.load);
            }
        }
        loads
    }

    pub fn fidelity_of(&self, backend: &str) -> Option<&Fidelity> {
        self.fidelity
            .iter()
            .find(|fidelity| fidelity.backend == backend)
    }

    pub fn figures_of(&self, backend: &str, load: Step) -> Option<&Figures> {
        self.results
            .iter()
            .find(|figures| figures.backend == backend && figures.load == load)
    }

    /// `rivals` are all the entries at its load, the baseline first.
    fn add_comparisons(&mut self, entry: Entry, rivals: &[Entry], first_run: &Run) {
        if let Some(earlier) = earlier_self(entry, rivals) {
            return self.add_pair(earlier, entry, Metric::at_least(Prominence::Compared));
        }

        let baseline = rivals[0];
        if entry.is(baseline) {
            if !std::ptr::eq(entry.run, first_run) {
                let cell = entry.cell;
                let message = format!(
                    "the first run has nothing at {} to compare `{}` with",
                    cell.load, cell.backend
                );
                self.warnings
                    .push(Warning::new(Kind::WorkloadMismatch, cell, message, false));
            }
            return;
        }

        self.add_pair(baseline, entry, Metric::at_least(Prominence::Compared));

        // A baseline that the audit objects to must not keep the others from being compared.
        let stand_in_for = |metric: Metric| {
            let sound = rivals.iter().find(|rival| rival.own_figure_stands(metric));
            sound.filter(|_| entry.own_figure_stands(metric))
        };
        let stand_ins: Vec<(Metric, &Entry)> = Metric::at_least(Prominence::Compared)
            .filter_map(|metric| Some((metric, stand_in_for(metric)?)))
            .collect();
        for &rival in rivals[1..].iter().filter(|rival| !rival.is(entry)) {
            let own = stand_ins.iter().filter(|(_, stand_in)| stand_in.is(rival));
            let metrics: Vec<Metric> = own.map(|&(metric, _)| metric).collect();
            if !metrics.is_empty() {
                self.add_pair(rival, entry, metrics.into_iter());
            }
        }
    }

    fn add_mirrors(&mut self, run: &Run) {
        for [live, copy] in &run.mirrored {
            let live = Entry { run, cell: live };
            let copy = Entry { run, cell: copy };
            let warnings = audit::alone(copy).into_iter();
            self.warnings
                .extend(warnings.filter(|warning| warning.kind == Kind::PromptLength));
            self.add_pair(live, copy, mirror::metrics());
        }
    }

    fn add_pair(&mut self, baseline: Entry, other: Entry, metrics: impl Iterator<Item = Metric>) {
        let margin = self
            .tune
            .as_ref()
            .map_or(Margin::ANY_DIFFERENCE, |tuning| tuning.margin);
        self.warnings.extend(audit::together(baseline, other));
        self.comparisons
            .extend(metrics.filter_map(|metric| Comparison::new(baseline, other, metric, margin)));
        if audit::have_same_prompts(baseline, other) {
            self.agreement
                .extend(Agreement::between(baseline.cell, other.cell));
        }
    }

    fn add_rankings(&mut self, rivals: &[Entry]) {
        if rivals.len() > 1 {
            let metrics = Metric::at_least(Prominence::Compared);
            self.rankings
                .extend(metrics.filter_map(|metric| rank(rivals, metric)));
        }
    }

    /// A verdict on speed stands, and says what it costs in answers.
    fn state_the_price_in_answers(&mut self) {
        for fidelity in &self.fidelity {
            let Some(price) = fidelity.price() else {
                continue;
            };
            for comparison in &mut self.comparisons {
                let is_same_pair = comparison.backend == fidelity.backend
                    && comparison.baseline == fidelity.baseline;
                if is_same_pair && comparison.verdict == Verdict::Better {
                    comparison.sentence += &format!(" But {price}.");
                }
            }

            // A tune lists what became of each candidate itself.
            if fidelity.overall.grade == Grade::Far && self.tune.is_none() {
                let message = format!("{}: {price}", fidelity.backend);
                self.warnings.push(Warning {
                    backend: Some(fidelity.backend.clone()),
                    ..Warning::of_run(Kind::Fidelity, message, false)
                });
            }
        }
    }
}

/// The same backend in the first run that has it, unless that is this one.
fn earlier_self<'a>(entry: Entry, rivals: &[Entry<'a>]) -> Option<Entry<'a>> {
    let name = entry.run.former_name(&entry.cell.backend)?;
    let is_same = |rival: &&Entry| rival.run.former_name(&rival.cell.backend) == Some(name);
    let first = *rivals.iter().find(is_same)?;
    (!first.is(entry)).then_some(first)
}

fn at_load<'a>(entries: &[Entry<'a>], load: Step) -> Vec<Entry<'a>> {
    entries
        .iter()
        .copied()
        .filter(|entry| entry.cell.load == load)
        .collect()
}

/// How many rounds in all bring the headline intervals at `load` within `precision`.
pub fn rounds_needed(run: &Run, load: Step, precision: f64) -> u32 {
    let rivals: Vec<Entry> = run
        .entries()
        .filter(|entry| entry.cell.load == load)
        .collect();
    let mut needed = 0;
    for &other in rivals.iter().skip(1) {
        for metric in Metric::at_least(Prominence::Headline) {
            needed = needed.max(rounds_for_precision(rivals[0], other, metric, precision));
        }
    }
    needed
}
