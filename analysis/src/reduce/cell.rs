//! The records of one backend at one load, reduced as they are read.

use std::collections::BTreeMap;

use paceline_protocol::{ErrorKind, Outcome, Record};
use paceline_run::metric::Latency;
use paceline_run::profile::{LoadSpec, Slo, Step};
use paceline_run::store::{EngineLoad, INTERRUPTED, PLANNED_CANCEL, Resources};

use super::cache_hits::CacheHits;
use super::counts::TokenCounts;
use super::failures::Failures;
use super::flow::Flow;
use super::outputs::Outputs;
use super::round::{Round, ShardWindow};
use super::scatter::Scatter;

/// Random arrivals alone can lengthen a queue by about this many requests.
const QUEUED_BY_CHANCE: f64 = 3.0;

#[derive(Debug, Default)]
pub struct Cell {
    pub backend: String,
    pub load: Step,
    /// A gateway's log is all round 0.
    pub rounds: BTreeMap<u32, Round>,
    pub requests: u64,
    /// Ended by the bench itself.
    pub(crate) cancelled: u64,
    pub failures: Failures,
    pub(crate) counts: TokenCounts,
    pub(crate) outputs: Outputs,
    pub scatter: Scatter,
    /// How late each request went out. Sorted once reading is over.
    pub(crate) lags_ms: Vec<f32>,
    pub(crate) engine: Option<EngineLoad>,
    /// Of each finished measurement.
    pub(crate) resources: Vec<Resources>,
    /// Whether uncounted requests kept the load up, so that only a window gives a throughput.
    pub(crate) is_steady: bool,
}

impl Cell {
    pub(crate) fn new(backend: &str, load: Step) -> Self {
        Self {
            backend: backend.to_owned(),
            load,
            ..Self::default()
        }
    }

    /// Whether the record is of this backend and load.
    pub(crate) fn owns(&self, record: &Record) -> bool {
        self.backend == record.backend && self.load == Step::of(record)
    }

    /// Adds a counted request.
    pub(crate) fn add(&mut self, record: &Record, slo: Option<Slo>, window: Option<ShardWindow>) {
        let is_cancelled = was_ended_by_the_bench(record);
        let has_failed = record.outcome != Outcome::Ok && !is_cancelled;
        self.requests += 1;
        self.scatter.add(record, has_failed);
        self.lags_ms.extend(record.lag_ms.map(|lag| lag as f32));

        let round = self.rounds.entry(record.round.unwrap_or(0)).or_default();
        round.add_work(record, window);
        if is_cancelled {
            self.cancelled += 1;
        } else if has_failed {
            round.failed += 1;
            self.failures.add(record);
        } else {
            round.add_success(record, slo);
            self.counts.add(record);
            self.outputs.add(record);
        }
    }

    /// Adds an unsuccessful request of a measurement that a resumed run took again. The times of that
    /// measurement are replaced, but a failure stays a fact.
    pub(crate) fn add_set_aside(&mut self, record: &Record) {
        if !was_ended_by_the_bench(record) {
            self.requests += 1;
            self.failures.add(record);
        }
    }

    /// Call it after the last record. A gateway's log has no `spec`.
    pub(crate) fn finish(&mut self, spec: Option<&LoadSpec>) {
        let spread = spec.map_or(0.0, LoadSpec::gap_spread);
        let wait_by_chance_ms = self
            .load
            .own_rate()
            .map(|rate| QUEUED_BY_CHANCE * spread * 1e3 / rate);
        for round in self.rounds.values_mut() {
            round.finish(wait_by_chance_ms);
            if self.load.replay.is_some() {
                round.finish_replay();
            }
        }

        self.is_steady = spec.is_some_and(|spec| spec.is_steady(self.load));
        self.lags_ms.sort_unstable_by(f32::total_cmp);
    }

    pub fn ok(&self) -> u64 {
        self.rounds.values().map(|round| round.ok).sum()
    }

    pub fn failed(&self) -> u64 {
        self.failures.count()
    }

    pub(crate) fn finished_rounds(&self) -> impl Iterator<Item = &Round> {
        self.rounds.values().filter(|round| round.is_complete)
    }

    pub(crate) fn finished_round(&self, number: u32) -> Option<&Round> {
        self.rounds.get(&number).filter(|round| round.is_complete)
    }

    pub(crate) fn cache_hits(&self) -> CacheHits {
        let mut all = CacheHits::default();
        for round in self.rounds.values() {
            all.absorb(round.cache_hits);
        }
        all
    }

    /// The share of its requests that met the SLO. A failure misses it too.
    pub(crate) fn attainment(&self) -> Option<f64> {
        let judged = self.requests - self.cancelled;
        let within_slo: u64 = self.rounds.values().map(|round| round.within_slo).sum();
        (judged > 0).then(|| within_slo as f64 / judged as f64)
    }

    /// All rounds as one, laid end to end.
    pub fn pooled(&self) -> Round {
        Round::pooled(self.rounds.values(), self.flow())
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow::end_to_end(self.flows())
    }

    /// Of the rounds that give a throughput. A steady round that was cut short has no window, and gives none.
    fn flows(&self) -> impl Iterator<Item = &Flow> {
        let flows = self.rounds.values().map(|round| &round.flow);
        flows.filter(|flow| flow.is_windowed() == self.is_steady)
    }

    /// The sessions a second that really went out, under a rate or a replay.
    pub(crate) fn offered_per_s(&self) -> Option<f64> {
        let has_schedule = self.load.rate.is_some() || self.load.replay.is_some();
        let gaps: f64 = self.flows().map(Flow::arrival_gaps).sum();
        let seconds: f64 = self.flows().map(Flow::arrival_seconds).sum();
        (has_schedule && seconds > 0.0).then(|| gaps / seconds)
    }

    /// The share of drafted tokens that were accepted, from the replies or else from the engine's metrics.
    pub(crate) fn acceptance(&self) -> Option<f64> {
        self.outputs.acceptance().or_else(|| {
            let engine = self.engine?;
            match engine.draft_tokens.zip(engine.draft_tokens_accepted) {
                Some((drafted, accepted)) if drafted > 0.0 => Some(accepted / drafted),
                _ => engine.acceptance,
            }
        })
    }

    /// Whether the queue grew through most rounds.
    pub(crate) fn is_overloaded(&self) -> bool {
        let growing = self.rounds.values().filter(|round| round.has_growing_queue);
        2 * growing.count() > self.rounds.len()
    }

    /// Whether it was growing at the end of most rounds of a replay.
    pub(crate) fn ends_with_growing_queue(&self) -> bool {
        let growing = self
            .rounds
            .values()
            .filter(|round| round.ends_with_growing_queue);
        2 * growing.count() > self.rounds.len()
    }

    /// The quickest round's median time to a reply's first token, or to all of one that has none.
    pub(crate) fn typical_wait_ms(&self) -> f64 {
        let medians = self.rounds.values().filter_map(|round| {
            let median = |latency| round.sample(latency).quantile(0.5);
            median(Latency::Ttft).or(median(Latency::E2e))
        });
        medians.reduce(f64::min).unwrap_or(0.0)
    }
}

/// Such a request is no failure of the engine's.
fn was_ended_by_the_bench(record: &Record) -> bool {
    let is_our_cancel = matches!(
        record.error_code.as_deref(),
        Some(PLANNED_CANCEL | INTERRUPTED)
    );
    record.error_kind == Some(ErrorKind::Local)
        || (record.outcome == Outcome::Cancelled && is_our_cancel)
}
