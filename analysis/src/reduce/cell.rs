//! The records of one backend at one load, reduced as they are read.

use std::collections::{BTreeMap, HashMap};

use paceline_protocol::{ErrorKind, Outcome, Record};
use paceline_run::metric::Latency;
use paceline_run::profile::{LoadSpec, Slo, Step};
use paceline_run::store::{EngineLoad, INTERRUPTED, PLANNED_CANCEL, Resources, Window};

use super::flow::Flow;
use super::round::Round;

/// Random prompts can share their first word or two by chance.
pub(crate) const CACHE_SLACK_TOKENS: u32 = 4;
/// Enough to tell how well two engines agree.
const MAX_DIGESTS: usize = 2000;
/// Random arrivals alone can lengthen a queue by about this many requests.
const QUEUED_BY_CHANCE: f64 = 3.0;
/// Between this many requests and twice as many are kept for charts, evenly spread.
const MIN_POINTS: usize = 400;

#[derive(Debug)]
pub struct Cell {
    pub backend: String,
    pub load: Step,
    /// A gateway's log is all round 0.
    pub rounds: BTreeMap<u32, Round>,
    pub(crate) requests: u64,
    pub(crate) exact: u64,
    /// Ended by the bench itself.
    pub(crate) cancelled: u64,
    /// By cause, with the first message of each.
    pub failures: BTreeMap<String, (u64, String)>,
    /// Those of the failures that blame the request.
    pub refused: u64,
    pub(crate) prompt_lengths: Mismatches,
    pub(crate) output_lengths: Mismatches,
    pub(crate) cache_hits: Mismatches,
    pub(crate) uncounted: u64,
    /// Outputs that repeat themselves.
    pub(crate) looping: u64,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) lags_ms: Vec<f32>,
    pub(crate) digests: HashMap<(u32, u64, u32), String>,
    pub(crate) engine: Option<EngineLoad>,
    /// Of each finished measurement.
    pub(crate) resources: Vec<Resources>,
    pub points: Vec<Point>,
    /// The tokens that speculation drafted, and those of them that were accepted.
    pub(crate) drafts: (u64, u64),
    /// Of the replies that were streamed: their tokens, and the events that held them.
    streamed: (u64, u64),
    /// Whether uncounted requests kept the load up, so that only a window gives a throughput.
    pub(crate) is_steady: bool,
    point_stride: u64,
}

/// Requests in which a count was not as planned.
#[derive(Debug, Default)]
pub(crate) struct Mismatches {
    pub(crate) count: u64,
    /// What was planned and what was seen, the first time.
    pub(crate) example: (u32, u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub started_micros: i64,
    pub prompt_tokens: Option<u32>,
    pub ttft_ms: Option<f64>,
    pub e2e_ms: Option<f64>,
    pub failed: bool,
}

impl Mismatches {
    fn note(
        &mut self,
        planned: Option<u32>,
        seen: Option<u32>,
        differs: impl Fn(u32, u32) -> bool,
    ) {
        if let Some(pair) = planned
            .zip(seen)
            .filter(|&(planned, seen)| differs(planned, seen))
        {
            self.example = if self.count == 0 { pair } else { self.example };
            self.count += 1;
        }
    }
}

impl Cell {
    pub(crate) fn new(backend: &str, load: Step) -> Self {
        Self {
            backend: backend.to_owned(),
            load,
            rounds: BTreeMap::new(),
            requests: 0,
            exact: 0,
            cancelled: 0,
            failures: BTreeMap::new(),
            refused: 0,
            prompt_lengths: Mismatches::default(),
            output_lengths: Mismatches::default(),
            cache_hits: Mismatches::default(),
            uncounted: 0,
            looping: 0,
            cached_tokens: None,
            lags_ms: Vec::new(),
            digests: HashMap::new(),
            engine: None,
            resources: Vec::new(),
            points: Vec::new(),
            drafts: (0, 0),
            streamed: (0, 0),
            is_steady: false,
            point_stride: 1,
        }
    }

    /// `window` is that of the shard which sent it.
    pub(crate) fn add(&mut self, record: &Record, slo: Option<Slo>, window: Option<(u32, Window)>) {
        let is_ours = was_ended_by_the_bench(record);
        self.add_point(record, record.outcome != Outcome::Ok && !is_ours);
        self.requests += 1;
        self.lags_ms.extend(record.lag_ms.map(|lag| lag as f32));
        let round = self.rounds.entry(record.round.unwrap_or(0)).or_default();
        round.add_work(record, window);
        if is_ours {
            self.cancelled += 1;
        } else if record.outcome != Outcome::Ok {
            round.failed += 1;
            self.count_failure(record);
        } else {
            round.add_times(record, slo);
            self.add_counts(record);
        }
    }

    /// Of a measurement that a resumed run took again. Its times are replaced, but a failure stays a fact.
    pub(crate) fn add_set_aside(&mut self, record: &Record) {
        if !was_ended_by_the_bench(record) {
            self.requests += 1;
            self.count_failure(record);
        }
    }

    fn count_failure(&mut self, record: &Record) {
        let blames_the_request = matches!(
            record.error_kind,
            Some(ErrorKind::Client | ErrorKind::Unsupported)
        );
        self.refused += u64::from(blames_the_request);

        let cause = record
            .error_code
            .clone()
            .unwrap_or_else(|| record.outcome.to_string());
        let first_message = || (0, record.error.clone().unwrap_or_default());
        let (count, _) = self.failures.entry(cause).or_insert_with(first_message);
        *count += 1;
    }

    fn add_counts(&mut self, record: &Record) {
        let lengths = [
            (record.prompt_tokens_sent, record.prompt_tokens),
            (record.output_tokens_asked, record.output_tokens),
        ];
        self.exact += u64::from(
            lengths
                .iter()
                .all(|(asked, reported)| asked.is_none() || asked == reported),
        );
        self.uncounted += u64::from(
            lengths
                .iter()
                .any(|(asked, reported)| asked.is_some() && reported.is_none()),
        );
        self.looping += u64::from(record.loops);
        self.prompt_lengths
            .note(lengths[0].0, lengths[0].1, |sent, seen| sent != seen);
        self.output_lengths
            .note(lengths[1].0, lengths[1].1, |asked, seen| asked != seen);
        self.cache_hits.note(
            record.cached_tokens_planned,
            record.cached_tokens,
            |planned, seen| seen > planned.saturating_add(CACHE_SLACK_TOKENS),
        );
        if let Some((drafted, accepted)) = record.draft_tokens.zip(record.draft_tokens_accepted) {
            self.drafts = (
                self.drafts.0 + u64::from(drafted),
                self.drafts.1 + u64::from(accepted),
            );
        }
        if let Some(tokens) = record.output_tokens.filter(|_| !record.gaps_ms.is_empty()) {
            let events = record
                .tokens_without_event
                .map_or(tokens, |unseen| tokens.saturating_sub(unseen));
            self.streamed = (
                self.streamed.0 + u64::from(tokens),
                self.streamed.1 + u64::from(events),
            );
        }
        if let Some(cached) = record.cached_tokens {
            *self.cached_tokens.get_or_insert(0) += u64::from(cached);
        }
        if let (Some(digest), Some(round), Some(seq)) =
            (&record.output_digest, record.round, record.seq)
            && self.digests.len() < MAX_DIGESTS
        {
            self.digests
                .insert((round, seq, record.turn.unwrap_or(0)), digest.clone());
        }
    }

    fn add_point(&mut self, record: &Record, failed: bool) {
        if self.requests.is_multiple_of(self.point_stride) {
            let started_micros = record.started_at.as_microsecond();
            let prompt_tokens = record.prompt_tokens.or(record.prompt_tokens_sent);
            self.points.push(Point {
                started_micros,
                prompt_tokens,
                ttft_ms: record.ttft_ms,
                e2e_ms: record.e2e_ms,
                failed,
            });
        }
        if self.points.len() == 2 * MIN_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.point_stride *= 2;
        }
    }

    pub(crate) fn finish(&mut self, spec: Option<&LoadSpec>) {
        let spread = spec.map_or(0.0, LoadSpec::gap_spread);
        let by_chance_ms = self
            .load
            .rate
            .map(|rate| QUEUED_BY_CHANCE * spread * 1e3 / rate);
        self.rounds
            .values_mut()
            .for_each(|round| round.finish(by_chance_ms));
        self.is_steady = spec.is_some_and(|spec| spec.is_steady(self.load));
        self.lags_ms.sort_unstable_by(f32::total_cmp);
    }

    pub fn failed(&self) -> u64 {
        self.failures.values().map(|(count, _)| count).sum()
    }

    pub(crate) fn finished_rounds(&self) -> impl Iterator<Item = &Round> {
        self.rounds.values().filter(|round| round.is_complete)
    }

    pub fn ok(&self) -> u64 {
        self.rounds.values().map(|round| round.ok).sum()
    }

    /// A failure misses the SLOs too.
    pub(crate) fn attainment(&self) -> Option<f64> {
        let counted = self.requests - self.cancelled;
        (counted > 0).then(|| {
            self.rounds
                .values()
                .map(|round| round.within_slo)
                .sum::<u64>() as f64
                / counted as f64
        })
    }

    /// All rounds as one, laid end to end.
    pub fn pooled(&self) -> Round {
        Round::pooled(self.rounds.values(), |round| self.has_throughput(round))
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow::end_to_end(
            self.rounds
                .values()
                .filter(|round| self.has_throughput(round))
                .map(|round| &round.flow),
        )
    }

    /// A steady round that was cut short has no window.
    fn has_throughput(&self, round: &Round) -> bool {
        round.flow.is_windowed() == self.is_steady
    }

    /// The conversations a second that really went out, under a schedule.
    pub(crate) fn offered_per_s(&self) -> Option<f64> {
        self.load.rate.or(self.load.replay)?;
        let rounds = self
            .rounds
            .values()
            .filter(|round| self.has_throughput(round));
        let (gaps, seconds) = rounds
            .map(|round| round.flow.offered())
            .reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
        (seconds > 0.0).then(|| gaps / seconds)
    }

    pub(crate) fn tokens_per_event(&self) -> Option<f64> {
        (self.streamed.1 > 0).then(|| self.streamed.0 as f64 / self.streamed.1 as f64)
    }

    /// The share of drafted tokens that were accepted, from the replies or else from the engine's metrics.
    pub(crate) fn acceptance(&self) -> Option<f64> {
        let scraped = self
            .engine
            .and_then(|engine| engine.draft_tokens.zip(engine.draft_tokens_accepted));
        let counts = [Some((self.drafts.0 as f64, self.drafts.1 as f64)), scraped];
        let counted = counts
            .into_iter()
            .flatten()
            .find(|&(drafted, _)| drafted > 0.0);
        counted
            .map(|(drafted, accepted)| accepted / drafted)
            .or_else(|| self.engine?.acceptance)
    }

    /// Whether the queue grew through most rounds.
    pub(crate) fn is_overloaded(&self) -> bool {
        2 * self
            .rounds
            .values()
            .filter(|round| round.has_growing_queue)
            .count()
            > self.rounds.len()
    }

    /// The quickest round's median time to a reply's first token, or to all of one that has none.
    pub(crate) fn typical_wait_ms(&self) -> f64 {
        let median = |round: &Round| {
            round
                .sample(Latency::Ttft)
                .quantile(0.5)
                .or(round.sample(Latency::E2e).quantile(0.5))
        };
        self.rounds
            .values()
            .filter_map(median)
            .reduce(f64::min)
            .unwrap_or(0.0)
    }
}

/// Then it is no failure of the engine's.
fn was_ended_by_the_bench(record: &Record) -> bool {
    let is_our_cancel = matches!(
        record.error_code.as_deref(),
        Some(PLANNED_CANCEL | INTERRUPTED)
    );
    record.error_kind == Some(ErrorKind::Local)
        || (record.outcome == Outcome::Cancelled && is_our_cancel)
}
