//! The records of one backend in one round, reduced as they are read.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use paceline_protocol::Record;
use paceline_run::metric::{Count, Latency, Metric, Source};
use paceline_run::profile::Slo;
use paceline_run::store::{EngineStart, Window};

use super::cache_hits::CacheHits;
use super::flow::Flow;
use super::queue_growth;
use super::sample::Sample;

/// How many of a round's first and last requests are kept, to see an engine that was still warming.
const OPENING: usize = 3;
const CLOSING: usize = 5;

/// Times are of counted `ok` requests only, and sorted once reading is over.
#[derive(Debug)]
pub struct Round {
    /// By latency, but for the ITL.
    times_ms: [Vec<f32>; Latency::ALL.len()],
    /// At a depth: each prompt's own tokens over its TTFT.
    prefill_speeds: Vec<f32>,
    /// There are too many gaps to keep. In microseconds, to three digits.
    itl: Histogram<u64>,
    pub(crate) ok: u64,
    pub(crate) failed: u64,
    pub(crate) within_slo: u64,
    pub(crate) cache_hits: CacheHits,
    /// `None` if any request's count is unknown.
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    pub(crate) sent: Sent,
    /// Whole once reading is over.
    pub flow: Flow,
    /// By shard, while reading.
    windowed_flows: BTreeMap<u32, Flow>,
    /// All of them under a rate or a replay, and otherwise the first and the latest.
    pub(crate) timings: Vec<Timing>,
    /// Under a rate.
    pub(crate) has_growing_queue: bool,
    /// Of a replay, whose own bursts come and go.
    pub(crate) ends_with_growing_queue: bool,
    /// False for a round that was cut short, which cannot be paired.
    pub(crate) is_complete: bool,
    /// Where the bench started the engine.
    pub(crate) engine_start: Option<EngineStart>,
    pub(crate) power_watts: Option<f64>,
}

/// The window of the shard that sent a request. Each shard has its own.
#[derive(Clone, Copy)]
pub(crate) struct ShardWindow {
    pub(crate) shard: u32,
    pub(crate) window: Window,
}

/// All that the engine got in a measurement, counted or not, to set against its own metrics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sent {
    pub(crate) requests: u64,
    pub(crate) prompt_tokens: u64,
    pub(crate) planned_cache: Option<u64>,
    pub(crate) cache_hits: CacheHits,
    pub(crate) output_tokens: Option<u64>,
}

/// When one request started and how quick it was, to see a trend within a round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    started_micros: i64,
    /// The TTFT, or all the time of a reply that has none.
    pub(crate) first_ms: f32,
    pub(crate) tpot_ms: f32,
}

impl Default for Round {
    fn default() -> Self {
        Self {
            times_ms: Default::default(),
            prefill_speeds: Vec::new(),
            itl: Histogram::new(3).expect("three digits are allowed"),
            ok: 0,
            failed: 0,
            within_slo: 0,
            cache_hits: CacheHits::default(),
            prompt_tokens: Some(0),
            output_tokens: Some(0),
            sent: Sent {
                requests: 0,
                prompt_tokens: 0,
                planned_cache: Some(0),
                cache_hits: CacheHits::default(),
                output_tokens: Some(0),
            },
            flow: Flow::default(),
            windowed_flows: BTreeMap::new(),
            timings: Vec::new(),
            has_growing_queue: false,
            ends_with_growing_queue: false,
            is_complete: true,
            engine_start: None,
            power_watts: None,
        }
    }
}

impl Round {
    pub fn sample(&self, latency: Latency) -> Sample<'_> {
        match latency {
            Latency::Itl => Sample::Micros(&self.itl),
            _ => Sample::Sorted(&self.times_ms[latency as usize]),
        }
    }

    pub(crate) fn prefill_speed(&self) -> Option<f64> {
        Sample::Sorted(&self.prefill_speeds).quantile(0.5)
    }

    pub(crate) fn per_second(&self, count: Count) -> Option<f64> {
        let rate = self.flow.per_second(count)?;
        if count == Count::GoodRequests {
            return Some(rate * self.within_slo as f64 / self.ok.max(1) as f64);
        }
        Some(rate)
    }

    /// The share of its requests that met the SLOs. A failure misses them too.
    pub(crate) fn attainment(&self) -> Option<f64> {
        let judged = self.ok + self.failed;
        (judged > 0).then(|| self.within_slo as f64 / judged as f64)
    }

    /// A tail percentile needs a sample beyond it, or it is only the maximum by another name.
    pub(crate) fn supports(&self, metric: Metric) -> bool {
        match metric.source {
            Source::Percentile(latency, percentile @ 51..) => {
                self.sample(latency).count() * u64::from(100 - percentile) >= 100
            }
            _ => true,
        }
    }

    /// The first few requests, and the last few, of a round that has enough to tell them apart.
    pub(crate) fn ends(&self) -> Option<[&[Timing]; 2]> {
        let last = self
            .timings
            .len()
            .checked_sub(CLOSING)
            .filter(|&last| last >= OPENING)?;
        Some([&self.timings[..OPENING], &self.timings[last..]])
    }

    /// For every request, counted or not.
    pub(crate) fn add_work(&mut self, record: &Record, window: Option<ShardWindow>) {
        match window {
            Some(ShardWindow { shard, window }) => self
                .windowed_flows
                .entry(shard)
                .or_default()
                .add(record, Some(window)),
            None => self.flow.add(record, None),
        }
        self.sent.requests += 1;
        self.sent.cache_hits.add(record);
        self.sent.prompt_tokens += u64::from(record.prompt_tokens.unwrap_or(0));
        add_count(&mut self.sent.planned_cache, record.cached_tokens_planned);
        add_count(&mut self.sent.output_tokens, record.output_tokens);
    }

    /// For a counted request that went well.
    pub(crate) fn add_success(&mut self, record: &Record, slo: Option<Slo>) {
        self.ok += 1;
        add_count(&mut self.prompt_tokens, record.prompt_tokens);
        add_count(&mut self.output_tokens, record.output_tokens);

        let tpot_ms = record.tpot_ms.or_else(|| tpot_from_gaps(record));
        let ttft_if = |holds: bool| record.ttft_ms.filter(|_| holds);
        for (latency, time) in [
            (Latency::Ttft, record.ttft_ms),
            (Latency::Tpot, tpot_ms),
            (Latency::E2e, record.e2e_ms),
            (Latency::FirstAnswer, record.first_answer_ms),
            (Latency::FirstTurnTtft, ttft_if(record.turn == Some(0))),
            (Latency::LaterTurnTtft, ttft_if(record.turn > Some(0))),
            (Latency::Session, record.session_ms),
        ] {
            self.times_ms[latency as usize].extend(time.map(|ms| ms as f32));
        }
        self.prefill_speeds.extend(prefill_speed(record));
        self.cache_hits.add(record);
        for &gap_ms in &record.gaps_ms {
            // It resizes itself, so this cannot fail.
            let _ = self.itl.record((f64::from(gap_ms) * 1e3).round() as u64);
        }

        // A whole reply's first token arrives with its last.
        let first_ms = record.ttft_ms.or(record.e2e_ms);
        if let Some(slo) = slo
            && is_within(slo.ttft, first_ms)
            && is_within(slo.first_answer, record.first_answer_ms.or(record.e2e_ms))
            && is_within(slo.tpot, tpot_ms)
            && is_within(slo.e2e, record.e2e_ms)
        {
            self.within_slo += 1;
        }

        // A session's later turns are longer by design, which would look like a trend.
        if let Some(load) = record.load
            && record.turn.unwrap_or(0) == 0
        {
            if load.rate.or(load.replay).is_none() && self.timings.len() == OPENING + CLOSING {
                self.timings.remove(OPENING);
            }
            self.timings.push(Timing {
                started_micros: record.started_at.as_microsecond(),
                first_ms: first_ms.unwrap_or(0.0) as f32,
                tpot_ms: tpot_ms.unwrap_or(0.0) as f32,
            });
        }
    }

    /// `by_chance_ms` is given under a rate: how far its random arrivals alone can move the wait.
    pub(crate) fn finish(&mut self, by_chance_ms: Option<f64>) {
        for times in self.times_ms.iter_mut().chain([&mut self.prefill_speeds]) {
            times.sort_unstable_by(f32::total_cmp);
        }
        self.timings.sort_by_key(|timing| timing.started_micros);

        let flows_of_shards = std::mem::take(&mut self.windowed_flows).into_values();
        self.flow = flows_of_shards.reduce(Flow::beside).unwrap_or(self.flow);

        self.has_growing_queue = by_chance_ms.is_some_and(|by_chance_ms| {
            self.any_latency(|points| queue_growth::is_rising(points, by_chance_ms))
        });
    }

    /// Call it after [`Self::finish`].
    pub(crate) fn finish_replay(&mut self) {
        self.ends_with_growing_queue = self.any_latency(queue_growth::is_rising_at_the_end);
    }

    /// One engine makes newcomers wait, and another lets them in and slows everyone down. So this tries
    /// the time to the first token, and that to the end of a typical reply.
    fn any_latency(&self, rises: impl Fn(&[queue_growth::Point]) -> bool) -> bool {
        let typical_output = self.output_tokens.unwrap_or(0) as f64 / self.ok.max(1) as f64;
        [0.0, typical_output].into_iter().any(|later_tokens| {
            let point = |timing: &Timing| queue_growth::Point {
                start_ms: timing.started_micros as f64 / 1e3,
                latency_ms: f64::from(timing.first_ms) + f64::from(timing.tpot_ms) * later_tokens,
            };
            rises(&self.timings.iter().map(point).collect::<Vec<_>>())
        })
    }

    /// The times and counts of several rounds as one round, whose throughput is that of `flow`.
    pub(crate) fn pooled<'a>(rounds: impl Iterator<Item = &'a Self>, flow: Flow) -> Self {
        let mut all = Self {
            flow,
            ..Self::default()
        };
        for round in rounds {
            for (all, own) in all.times_ms.iter_mut().zip(&round.times_ms) {
                all.extend(own);
            }
            all.prefill_speeds.extend(&round.prefill_speeds);
            all.cache_hits.absorb(round.cache_hits);
            // It resizes itself, so this cannot fail.
            let _ = all.itl.add(&round.itl);
            all.ok += round.ok;
            all.within_slo += round.within_slo;
            add_count(&mut all.prompt_tokens, round.prompt_tokens);
            add_count(&mut all.output_tokens, round.output_tokens);
        }
        all.finish(None);
        all
    }
}

/// A sum with a part missing is unknown.
fn add_count(sum: &mut Option<u64>, count: Option<impl Into<u64>>) {
    *sum = sum.zip(count).map(|(sum, count)| sum + count.into());
}

fn prefill_speed(record: &Record) -> Option<f32> {
    let own_tokens = record.prompt_tokens?.checked_sub(record.depth?)?;
    Some((1e3 * f64::from(own_tokens) / record.ttft_ms.filter(|&ms| ms > 0.0)?) as f32)
}

/// For a record that has no TPOT of its own. It holds only where each token had one event.
fn tpot_from_gaps(record: &Record) -> Option<f64> {
    let later_tokens = record.output_tokens?.checked_sub(1)?;
    let is_one_to_one = !record.gaps_ms.is_empty() && record.tokens_without_event.is_none();
    let decode_ms: f64 = record.gaps_ms.iter().map(|&gap| f64::from(gap)).sum();
    (is_one_to_one && later_tokens > 0).then(|| decode_ms / f64::from(later_tokens))
}

/// A limit that is not set, or a time that the request does not have, is no miss.
fn is_within(limit: Option<Duration>, time_ms: Option<f64>) -> bool {
    limit
        .zip(time_ms)
        .is_none_or(|(limit, time_ms)| time_ms <= limit.as_secs_f64() * 1e3)
}
