//! A run or a request log, reduced to a cell for each backend and load.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;
use paceline_protocol::Record;
use paceline_run::metric::{Count, Metric, Source};
use paceline_run::profile::{Slo, Step};
use paceline_run::store::{
    AnswerLine, Attempt, BackendFacts, EngineLoad, EngineStart, FinishedMeasurement, Incident,
    IncidentKind, Manifest, RunKind, SetAside, StoredRun, Window, each_line,
};
use statrs::statistics::Statistics;

use super::shards;
use crate::answers::{Fidelity, assess};
use crate::reduce::cell::Cell;
use crate::reduce::mirror::Pairing;
use crate::reduce::round::Round;
use crate::warning::{Kind, Warning};

#[derive(Debug, Default)]
pub struct Run {
    pub label: String,
    pub manifest: Option<Manifest>,
    /// In the order of the loads, then of the backends.
    pub cells: Vec<Cell>,
    /// False for live traffic.
    pub has_rounds: bool,
    pub(crate) mirrored: Vec<[Cell; 2]>,
    /// What is missing from the files, or amiss between shards.
    pub(crate) faults: Vec<Warning>,
    pub incidents: Vec<Incident>,
    pub(crate) answers: Vec<AnswerLine>,
    /// Each backend's answers against the baseline's.
    pub(crate) fidelity: Vec<Fidelity>,
    /// Whether measurements that were planned are missing.
    pub(crate) stopped_early: bool,
    pub(crate) attempts: Vec<Attempt>,
}

/// One backend at one load, in one run.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub run: &'a Run,
    pub cell: &'a Cell,
}

/// A metric's value in one finished round.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    pub(crate) round: u32,
    pub(crate) start: Option<EngineStart>,
    pub(crate) value: f64,
}

pub fn entries(runs: &[Run]) -> Vec<Entry<'_>> {
    runs.iter().flat_map(Run::entries).collect()
}

/// The geometric mean, or the plain one where a value is zero.
pub(crate) fn level(values: &[f64]) -> Option<f64> {
    match values {
        [] => None,
        _ if values.contains(&0.0) => Some(values.mean()),
        _ => Some(values.geometric_mean()),
    }
}

impl Entry<'_> {
    pub(crate) fn is(self, other: Entry) -> bool {
        std::ptr::eq(self.cell, other.cell)
    }

    /// In the order of the rounds.
    pub(crate) fn observations(self, metric: Metric) -> Vec<Observation> {
        let rounds = self.cell.rounds.iter();
        let usable = rounds.filter(|(_, round)| round.is_complete && round.supports(metric));
        let observations = usable.filter_map(|(&number, round)| {
            let value = self.value(round, metric)?;
            // No good request is a result. A time of zero is a clock that was too coarse.
            let is_meaningful = value > 0.0 || metric.counts(Count::GoodRequests);
            is_meaningful.then_some(Observation {
                round: number,
                start: round.engine_start,
                value,
            })
        });
        observations.collect()
    }

    /// The mean of its rounds, as comparisons take it.
    pub(crate) fn level(self, metric: Metric) -> Option<f64> {
        let values: Vec<f64> = self
            .observations(metric)
            .iter()
            .map(|round| round.value)
            .collect();
        level(&values)
    }

    pub(crate) fn value(self, round: &Round, metric: Metric) -> Option<f64> {
        let nonzero_rate = |count| round.per_second(count).filter(|&rate| rate > 0.0);
        match metric.source {
            Source::Percentile(latency, percentile) => round
                .sample(latency)
                .quantile(f64::from(percentile) / 100.0),
            Source::PerSecond(count) => round.per_second(count),
            // Only an encoder's cost is all for its input.
            Source::CostPerMillion(Count::PromptTokens)
                if round.per_second(Count::Inputs).is_none() =>
            {
                None
            }
            Source::CostPerMillion(count) => {
                Some(1e6 * self.cost_per_second(round)? / nonzero_rate(count)?)
            }
            Source::PerUnitOfCost(count) => {
                let cost = self.cost_per_second(round).filter(|&cost| cost > 0.0)?;
                Some(round.per_second(count)? / cost)
            }
            Source::JoulesPer(count) => Some(round.power_watts? / nonzero_rate(count)?),
        }
    }

    /// Of the machine and of the tokens, as far as each has a price.
    fn cost_per_second(self, round: &Round) -> Option<f64> {
        let facts = self.run.facts(&self.cell.backend)?;
        let of_machine = facts.cost_per_hour.map(|hourly| hourly / 3600.0);
        let Some(price) = facts.price else {
            return of_machine;
        };
        let is_encoder = round.per_second(Count::Inputs).is_some();
        let output_rate = round
            .per_second(Count::OutputTokens)
            .or(is_encoder.then_some(0.0))?;
        let prompt_rate = round.per_second(Count::PromptTokens)?;
        let of_tokens = (price.input * prompt_rate + price.output * output_rate) / 1e6;
        Some(of_machine.unwrap_or(0.0) + of_tokens)
    }
}

impl Run {
    pub fn read(path: &Path) -> Result<Self, SetupError> {
        Ok(Self::read_all(&[path.to_owned()])?.swap_remove(0))
    }

    /// The shards of one run become one, record by record.
    pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Self>, SetupError> {
        shards::group(paths)?
            .iter()
            .map(|(path, parts)| Self::merge(path, parts))
            .collect()
    }

    fn merge(path: &Path, parts: &[StoredRun]) -> Result<Self, SetupError> {
        let manifest = parts[0].manifest.clone();
        let faults = shards::audit(parts);
        let mut run = Self {
            label: path.display().to_string(),
            manifest,
            faults,
            ..Self::default()
        };
        let mut pairing = Pairing::default();
        for part in parts {
            let mut windows: HashMap<u32, Vec<&FinishedMeasurement>> = HashMap::new();
            part.measurements.iter().for_each(|measurement| {
                windows
                    .entry(measurement.round)
                    .or_default()
                    .push(measurement)
            });
            let window = |record: &Record| {
                let mut measurements = windows.get(&record.round?)?.iter();
                let measurement = measurements.find(|measurement| {
                    measurement.backend == record.backend && measurement.load == Step::of(record)
                })?;
                Some((part.shard().index, measurement.window?))
            };
            let mut unreadable = each_line(&part.log, |record: Record| {
                run.add(&record, window(&record));
                pairing.add_copy(record);
            })?;
            if let Some(uncounted) = &part.uncounted {
                unreadable = unreadable.or(each_line(uncounted, |record| {
                    run.add_uncounted(&record, window(&record))
                })?);
            }
            run.faults.extend(
                unreadable.map(|message| Warning::of_run(Kind::Incomplete, message, false)),
            );
            run.answers.extend(part.answers.iter().cloned());
            run.attempts.extend(part.attempts.iter().cloned());
            run.incidents.extend(part.incidents.iter().cloned());
            run.add_set_aside(&part.set_aside);
        }
        // Only a gateway's log has mirrors, and it has no shards.
        if !pairing.is_empty() {
            each_line(&parts[0].log, |record| pairing.add_live(record))?;
            run.mirrored = pairing.into_cells();
        }
        if run.cells.is_empty() && run.answers.is_empty() && run.attempts.is_empty() {
            return Err(SetupError::new(
                parts[0].log.display(),
                "holds no record of a request",
            ));
        }
        if run
            .manifest
            .as_ref()
            .is_some_and(|manifest| manifest.kind != RunKind::Verify)
        {
            run.mark_finished_measurements(parts);
            run.note_an_early_stop();
        }
        run.finish();
        run.assess_answers();
        Ok(run)
    }

    fn add_set_aside(&mut self, set_aside: &SetAside) {
        for record in &set_aside.unsuccessful {
            let is_its_own =
                |cell: &&mut Cell| cell.backend == record.backend && cell.load == Step::of(record);
            if let Some(cell) = self.cells.iter_mut().find(is_its_own) {
                cell.add_set_aside(record);
            }
        }
        for incident in &set_aside.incidents {
            let message = format!("before the run was resumed, {}", incident.message);
            self.faults
                .push(Warning::of_run(Kind::Failures, message, false));
        }
    }

    fn add_uncounted(&mut self, record: &Record, window: Option<(u32, Window)>) {
        let cell = self
            .cells
            .iter_mut()
            .rfind(|cell| cell.backend == record.backend && cell.load == Step::of(record));
        if let Some(round) = cell
            .zip(record.round)
            .and_then(|(cell, round)| cell.rounds.get_mut(&round))
            .filter(|_| window.is_some())
        {
            round.add_work(record, window);
        }
    }

    pub(crate) fn add(&mut self, record: &Record, window: Option<(u32, Window)>) {
        let load = Step::of(record);
        let slo = self.slo();
        self.has_rounds |= record.round.is_some();
        let position = self
            .cells
            .iter()
            .rposition(|cell| cell.backend == record.backend && cell.load == load)
            .unwrap_or_else(|| {
                self.cells.push(Cell::new(&record.backend, load));
                self.cells.len() - 1
            });
        self.cells[position].add(record, slo, window);
    }

    pub(crate) fn finish(&mut self) {
        let spec = self
            .manifest
            .as_ref()
            .map(|manifest| &manifest.profile.load);
        self.cells.iter_mut().for_each(|cell| cell.finish(spec));
        let names = self.backend_names();
        let place = |cell: &Cell| names.iter().position(|name| *name == cell.backend);
        self.cells.sort_by(|a, b| {
            a.load
                .shape
                .cmp(&b.load.shape)
                .then(a.load.size().total_cmp(&b.load.size()))
                .then(place(a).cmp(&place(b)))
        });
    }

    /// A measurement is finished when every shard has finished it.
    fn mark_finished_measurements(&mut self, parts: &[StoredRun]) {
        for cell in &mut self.cells {
            let mut by_round: HashMap<u32, Vec<&FinishedMeasurement>> = HashMap::new();
            let measurements = parts.iter().flat_map(|part| &part.measurements);
            for measurement in measurements.filter(|measurement| {
                measurement.backend == cell.backend && measurement.load == cell.load
            }) {
                by_round
                    .entry(measurement.round)
                    .or_default()
                    .push(measurement);
            }
            for (number, round) in &mut cell.rounds {
                let seen = by_round
                    .remove(number)
                    .filter(|shards| shards.len() == parts.len());
                round.is_complete = seen.is_some();
                let seen = seen.unwrap_or_default();
                cell.engine = cell
                    .engine
                    .into_iter()
                    .chain(seen.iter().filter_map(|measurement| measurement.engine))
                    .reduce(EngineLoad::merge);
                cell.resources
                    .extend(seen.iter().map(|measurement| measurement.resources));
                round.engine_start = seen
                    .iter()
                    .find_map(|measurement| measurement.engine_start());
                round.power_watts = seen
                    .iter()
                    .find_map(|measurement| measurement.resources.power_watts);
            }
        }
    }

    fn note_an_early_stop(&mut self) {
        let Some(manifest) = &self.manifest else {
            return;
        };
        let profile = &manifest.profile;
        let mut loads = profile.load.steps();
        // A tune's final rounds are at the load that suited its leader.
        if manifest.kind == RunKind::Tune && !self.cells.is_empty() {
            loads.retain(|&load| self.cells.iter().any(|cell| cell.load == load));
        }

        let mut finished = 0;
        let mut is_short = false;
        for facts in manifest
            .backends
            .iter()
            .filter(|facts| !self.gave_up_on(&facts.name))
        {
            for cell in self.cells.iter().filter(|cell| cell.backend == facts.name) {
                finished += cell.finished_rounds().count();
                is_short |= cell.rounds.values().any(|round| !round.is_complete);
            }
            is_short |= loads.iter().any(|&load| {
                let entry = self.entry(&facts.name, load);
                let rounds = entry.map_or(0, |entry| entry.cell.finished_rounds().count());
                rounds < profile.rounds as usize
            });
        }
        if is_short {
            let message = format!(
                "the run stopped early, after {finished} measurements; only finished rounds are compared"
            );
            self.faults
                .push(Warning::of_run(Kind::Incomplete, message, false));
            self.stopped_early = true;
        }
    }

    fn assess_answers(&mut self) {
        self.fidelity = assess(&self.answers, &self.examined());
    }

    fn gave_up_on(&self, backend: &str) -> bool {
        self.incidents
            .iter()
            .any(|incident| incident.kind == IncidentKind::GaveUp && incident.backend == backend)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.cells.iter().map(|cell| Entry { run: self, cell })
    }

    pub(crate) fn entry(&self, backend: &str, load: Step) -> Option<Entry<'_>> {
        self.entries()
            .find(|entry| entry.cell.backend == backend && entry.cell.load == load)
    }

    /// The baseline first.
    pub fn backend_names(&self) -> Vec<String> {
        let listed = self
            .manifest
            .iter()
            .flat_map(|manifest| &manifest.backends)
            .map(|facts| &facts.name);
        let names: indexmap::IndexSet<&String> = listed
            .chain(self.cells.iter().map(|cell| &cell.backend))
            .collect();
        names.into_iter().cloned().collect()
    }

    /// Those whose answers are compared, the baseline first. A tune's are all the candidates that gave any.
    pub(crate) fn examined(&self) -> Vec<String> {
        if self.attempts.is_empty() {
            return self.backend_names();
        }
        let lines = self.answers.iter().skip_while(|line| !line.is_baseline());
        lines
            .map(|line| line.backend.clone())
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect()
    }

    /// Tells this run's backend apart from another run's of the same name.
    pub fn rename(&mut self, from: &str, to: &str) {
        let cells = self
            .cells
            .iter_mut()
            .chain(self.mirrored.iter_mut().flatten())
            .map(|cell| &mut cell.backend);
        let listed = self
            .manifest
            .iter_mut()
            .flat_map(|manifest| &mut manifest.backends)
            .map(|facts| &mut facts.name);
        let involved = self
            .incidents
            .iter_mut()
            .map(|incident| &mut incident.backend);
        let answering = self.answers.iter_mut().map(|line| &mut line.backend);
        cells
            .chain(listed)
            .chain(involved)
            .chain(answering)
            .filter(|name| *name == from)
            .for_each(|name| to.clone_into(name));
        self.assess_answers();
    }

    pub fn facts(&self, backend: &str) -> Option<&BackendFacts> {
        self.manifest
            .as_ref()?
            .backends
            .iter()
            .find(|facts| facts.name == backend)
    }

    /// The name of its folder or file.
    pub fn short_name(&self) -> String {
        let name = Path::new(&self.label).file_name().unwrap_or_default();
        name.to_string_lossy().into_owned()
    }

    pub(crate) fn is_search(&self) -> bool {
        self.manifest
            .as_ref()
            .is_some_and(|manifest| manifest.profile.load.search.is_some())
    }

    pub(crate) fn slo(&self) -> Option<Slo> {
        self.manifest.as_ref()?.profile.slo
    }
}
