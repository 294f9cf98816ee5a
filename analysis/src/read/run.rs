//! A run or a request log, reduced to a cell for each backend and load.

use std::collections::HashMap;
use std::path::Path;

use jiff::Timestamp;
use paceline_run::metric::{Count, Metric, Source};
use paceline_run::profile::{Slo, Step};
use paceline_run::store::{AnswerLine, Attempt, BackendFacts, EngineStart, Incident, Manifest};
use statrs::statistics::Statistics;

use crate::answers::{Fidelity, assess};
use crate::episodes::Episode;
use crate::reduce::cell::Cell;
use crate::reduce::round::Round;
use crate::warning::Warning;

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
    /// When its first and last requests began.
    pub span: Option<[Timestamp; 2]>,
    /// Of a gateway's log.
    pub(crate) episodes: Vec<Episode>,
    /// For each backend that was renamed, the name that the run has for it.
    pub(crate) former_names: HashMap<String, String>,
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
            // No good request, or no hit, is a result. A time of zero is a clock that was too coarse.
            let may_be_zero =
                metric.counts(Count::GoodRequests) || metric.source == Source::CacheHitRate;
            let is_meaningful = value > 0.0 || may_be_zero;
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
            Source::CacheHitRate => round.cache_hits.rate(),
            Source::PrefillSpeed => round.prefill_speed(),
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

pub fn entries(runs: &[Run]) -> Vec<Entry<'_>> {
    runs.iter().flat_map(Run::entries).collect()
}

impl Run {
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
        for name in cells
            .chain(listed)
            .chain(involved)
            .chain(answering)
            .filter(|name| *name == from)
        {
            to.clone_into(name);
        }
        self.fidelity = assess(&self.answers, &self.examined());
        self.former_names.insert(to.to_owned(), from.to_owned());
    }

    /// `None` unless the backend was renamed.
    pub fn former_name(&self, backend: &str) -> Option<&String> {
        self.former_names.get(backend)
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

    pub fn is_search(&self) -> bool {
        self.manifest
            .as_ref()
            .is_some_and(|manifest| manifest.profile.load.search.is_some())
    }

    pub(crate) fn slo(&self) -> Option<Slo> {
        self.manifest.as_ref()?.profile.slo
    }
}
