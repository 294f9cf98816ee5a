//! The records of one backend at one load, reduced as they are read.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hdrhistogram::Histogram;
use paceline_protocol::{Load, Outcome, Record};

use crate::profile::Slo;
use crate::store::{EngineLoad, INTERRUPTED, PLANNED_CANCEL};

/// Random prompts can share their first word or two by chance.
const CACHE_SLACK_TOKENS: u32 = 4;
/// Enough to tell how well two engines agree.
const MAX_DIGESTS: usize = 2000;
/// Between this many requests and twice as many are kept for charts, evenly spread.
const MIN_POINTS: usize = 400;

#[derive(Debug)]
pub(crate) struct Cell {
    pub(crate) backend: String,
    pub(crate) load: Load,
    /// A gateway's log is all round 0.
    pub(crate) rounds: BTreeMap<u32, Round>,
    pub(crate) requests: u64,
    pub(crate) exact: u64,
    /// Ended by the bench itself.
    pub(crate) cancelled: u64,
    /// By cause, with the first message of each.
    pub(crate) failures: BTreeMap<String, (u64, String)>,
    pub(crate) prompt_lengths: Mismatches,
    pub(crate) output_lengths: Mismatches,
    pub(crate) cache_hits: Mismatches,
    pub(crate) uncounted: u64,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) lags_ms: Vec<f32>,
    pub(crate) digests: HashMap<(u32, u64, u32), String>,
    pub(crate) engine: Option<EngineLoad>,
    pub(crate) points: Vec<Point>,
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
pub(crate) struct Point {
    pub(crate) started_micros: i64,
    pub(crate) prompt_tokens: Option<u32>,
    pub(crate) ttft_ms: Option<f64>,
    pub(crate) e2e_ms: Option<f64>,
    pub(crate) failed: bool,
}

/// Times are of `ok` requests only, and sorted once reading is over.
#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) ttft_ms: Vec<f32>,
    pub(crate) tpot_ms: Vec<f32>,
    pub(crate) e2e_ms: Vec<f32>,
    /// There are too many gaps to keep. In microseconds, to three digits.
    pub(crate) itl: Histogram<u64>,
    pub(crate) ok: u64,
    pub(crate) within_slo: u64,
    /// `None` if any request's count is unknown.
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    /// From the first start to the last end, in microseconds.
    span: (i64, i64),
    /// False for a round that was cut short, which cannot be paired.
    pub(crate) is_complete: bool,
}

impl Default for Round {
    fn default() -> Self {
        Self {
            ttft_ms: Vec::new(),
            tpot_ms: Vec::new(),
            e2e_ms: Vec::new(),
            itl: Histogram::new(3).expect("three digits are allowed"),
            ok: 0,
            within_slo: 0,
            prompt_tokens: Some(0),
            output_tokens: Some(0),
            span: (i64::MAX, i64::MIN),
            is_complete: true,
        }
    }
}

impl Round {
    pub(crate) fn started_micros(&self) -> i64 {
        self.span.0
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.span.1.saturating_sub(self.span.0).max(0) as f64 / 1e6
    }

    pub(crate) fn per_second(&self, count: u64) -> Option<f64> {
        (self.seconds() > 0.0).then(|| count as f64 / self.seconds())
    }

    fn sort(&mut self) {
        for times in [&mut self.ttft_ms, &mut self.tpot_ms, &mut self.e2e_ms] {
            times.sort_unstable_by(f32::total_cmp);
        }
    }
}

impl Mismatches {
    fn note(&mut self, planned: Option<u32>, seen: Option<u32>, differs: impl Fn(u32, u32) -> bool) {
        if let Some(pair) = planned.zip(seen).filter(|&(planned, seen)| differs(planned, seen)) {
            self.example = if self.count == 0 { pair } else { self.example };
            self.count += 1;
        }
    }
}

impl Cell {
    pub(crate) fn new(backend: &str, load: Load) -> Self {
        Self {
            backend: backend.to_owned(),
            load,
            rounds: BTreeMap::new(),
            requests: 0,
            exact: 0,
            cancelled: 0,
            failures: BTreeMap::new(),
            prompt_lengths: Mismatches::default(),
            output_lengths: Mismatches::default(),
            cache_hits: Mismatches::default(),
            uncounted: 0,
            cached_tokens: None,
            lags_ms: Vec::new(),
            digests: HashMap::new(),
            engine: None,
            points: Vec::new(),
            point_stride: 1,
        }
    }

    pub(crate) fn add(&mut self, record: &Record, slo: Option<Slo>) {
        let is_ours = matches!(record.error_code.as_deref(), Some(PLANNED_CANCEL | INTERRUPTED));
        self.add_point(record, record.outcome != Outcome::Ok && !is_ours);
        self.requests += 1;
        self.lags_ms.extend(record.lag_ms.map(|lag| lag as f32));
        let round = self.rounds.entry(record.round.unwrap_or(0)).or_default();
        let start = record.started_at.as_microsecond();
        round.span = (
            round.span.0.min(start),
            round.span.1.max(start.saturating_add((record.e2e_ms.unwrap_or(0.0) * 1e3) as i64)),
        );
        if is_ours {
            self.cancelled += 1;
        } else if record.outcome != Outcome::Ok {
            let cause = record.error_code.clone().unwrap_or_else(|| record.outcome.to_string());
            self.failures.entry(cause).or_insert_with(|| (0, record.error.clone().unwrap_or_default())).0 +=
                1;
        } else {
            add_times(round, record, slo);
            self.add_counts(record);
        }
    }

    fn add_counts(&mut self, record: &Record) {
        let lengths = [
            (record.prompt_tokens_sent, record.prompt_tokens),
            (record.output_tokens_asked, record.output_tokens),
        ];
        self.exact += u64::from(lengths.iter().all(|(asked, reported)| asked.is_none() || asked == reported));
        self.uncounted +=
            u64::from(lengths.iter().any(|(asked, reported)| asked.is_some() && reported.is_none()));
        self.prompt_lengths.note(lengths[0].0, lengths[0].1, |sent, seen| sent != seen);
        self.output_lengths.note(lengths[1].0, lengths[1].1, |asked, seen| asked != seen);
        self.cache_hits.note(record.cached_tokens_planned, record.cached_tokens, |planned, seen| {
            seen > planned.saturating_add(CACHE_SLACK_TOKENS)
        });
        if let Some(cached) = record.cached_tokens {
            *self.cached_tokens.get_or_insert(0) += u64::from(cached);
        }
        if let (Some(digest), Some(round), Some(seq)) = (&record.output_digest, record.round, record.seq)
            && self.digests.len() < MAX_DIGESTS
        {
            self.digests.insert((round, seq, record.turn.unwrap_or(0)), digest.clone());
        }
    }

    fn add_point(&mut self, record: &Record, failed: bool) {
        if self.requests.is_multiple_of(self.point_stride) {
            let (started_micros, prompt_tokens) =
                (record.started_at.as_microsecond(), record.prompt_tokens.or(record.prompt_tokens_sent));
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

    pub(crate) fn finish(&mut self) {
        self.rounds.values_mut().for_each(Round::sort);
        self.lags_ms.sort_unstable_by(f32::total_cmp);
    }

    pub(crate) fn failed(&self) -> u64 {
        self.failures.values().map(|(count, _)| count).sum()
    }

    pub(crate) fn ok(&self) -> u64 {
        self.rounds.values().map(|round| round.ok).sum()
    }

    /// A failure misses the SLOs too.
    pub(crate) fn attainment(&self) -> Option<f64> {
        let counted = self.requests - self.cancelled;
        (counted > 0)
            .then(|| self.rounds.values().map(|round| round.within_slo).sum::<u64>() as f64 / counted as f64)
    }

    /// All rounds as one, laid end to end.
    pub(crate) fn pooled(&self) -> Round {
        let mut all = Round { span: (0, 0), ..Round::default() };
        for round in self.rounds.values() {
            all.ttft_ms.extend(&round.ttft_ms);
            all.tpot_ms.extend(&round.tpot_ms);
            all.e2e_ms.extend(&round.e2e_ms);
            // It resizes itself, so this cannot fail.
            let _ = all.itl.add(&round.itl);
            all.ok += round.ok;
            all.within_slo += round.within_slo;
            all.prompt_tokens = all.prompt_tokens.zip(round.prompt_tokens).map(|(sum, more)| sum + more);
            all.output_tokens = all.output_tokens.zip(round.output_tokens).map(|(sum, more)| sum + more);
            all.span.1 = all.span.1.saturating_add(round.span.1.saturating_sub(round.span.0));
        }
        all.sort();
        all
    }
}

fn add_times(round: &mut Round, record: &Record, slo: Option<Slo>) {
    let from_gaps = || {
        let later_tokens = record.output_tokens?.checked_sub(1).filter(|&tokens| {
            tokens > 0 && !record.gaps_ms.is_empty() && record.tokens_without_event.is_none()
        })?;
        Some(record.gaps_ms.iter().map(|&gap| f64::from(gap)).sum::<f64>() / f64::from(later_tokens))
    };
    let tpot_ms = record.tpot_ms.or_else(from_gaps);
    round.ok += 1;
    for (times, time) in [
        (&mut round.ttft_ms, record.ttft_ms),
        (&mut round.tpot_ms, tpot_ms),
        (&mut round.e2e_ms, record.e2e_ms),
    ] {
        times.extend(time.map(|time| time as f32));
    }
    record.gaps_ms.iter().for_each(|&gap| _ = round.itl.record((f64::from(gap) * 1e3).round() as u64));
    for (sum, count) in
        [(&mut round.prompt_tokens, record.prompt_tokens), (&mut round.output_tokens, record.output_tokens)]
    {
        *sum = sum.zip(count).map(|(sum, count)| sum + u64::from(count));
    }
    let within = |limit: Option<Duration>, time: Option<f64>| {
        limit.zip(time).is_none_or(|(limit, time)| time <= limit.as_secs_f64() * 1e3)
    };
    // A whole reply's first token arrives with its last.
    let meets = |slo: Slo| {
        within(slo.ttft, record.ttft_ms.or(record.e2e_ms))
            && within(slo.tpot, tpot_ms)
            && within(slo.e2e, record.e2e_ms)
    };
    round.within_slo += u64::from(slo.is_some_and(meets));
}
