//! The records of one backend in one round, reduced as they are read.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use paceline_protocol::Record;
use paceline_run::metric::{Count, Latency, Metric, Source};
use paceline_run::profile::Slo;
use paceline_run::store::{EngineStart, Window};

use super::flow::Flow;
use super::queue_growth;
use super::sample::Sample;

/// How many of a round's first and last requests are kept, to see an engine that was still warming.
const OPENING: usize = 3;
const CLOSING: usize = 5;

/// Times are of counted `ok` requests only, and sorted once reading is over.
#[derive(Debug)]
pub struct Round {
    ttft_ms: Vec<f32>,
    tpot_ms: Vec<f32>,
    e2e_ms: Vec<f32>,
    /// There are too many gaps to keep. In microseconds, to three digits.
    itl: Histogram<u64>,
    pub(crate) ok: u64,
    pub(crate) failed: u64,
    pub(crate) within_slo: u64,
    /// `None` if any request's count is unknown.
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    pub(crate) sent: Sent,
    /// Whole once reading is over.
    pub flow: Flow,
    /// By shard, while reading.
    windowed_flows: BTreeMap<u32, Flow>,
    /// All of them under a rate, and otherwise the first and the latest.
    pub(crate) paces: Vec<Pace>,
    pub(crate) has_growing_queue: bool,
    /// False for a round that was cut short, which cannot be paired.
    pub(crate) is_complete: bool,
    /// Where the bench started the engine.
    pub(crate) engine_start: Option<EngineStart>,
    pub(crate) power_watts: Option<f64>,
}

/// All that the engine got in a measurement, counted or not, to set against its own metrics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sent {
    pub(crate) requests: u64,
    pub(crate) prompt_tokens: u64,
    pub(crate) planned_cache: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    started_micros: i64,
    /// The TTFT, or all the time of a reply that has none.
    pub(crate) first_ms: f32,
    pub(crate) tpot_ms: f32,
}

impl Default for Round {
    fn default() -> Self {
        Self {
            ttft_ms: Vec::new(),
            tpot_ms: Vec::new(),
            e2e_ms: Vec::new(),
            itl: Histogram::new(3).expect("three digits are allowed"),
            ok: 0,
            failed: 0,
            within_slo: 0,
            prompt_tokens: Some(0),
            output_tokens: Some(0),
            sent: Sent {
                requests: 0,
                prompt_tokens: 0,
                planned_cache: Some(0),
                output_tokens: Some(0),
            },
            flow: Flow::default(),
            windowed_flows: BTreeMap::new(),
            paces: Vec::new(),
            has_growing_queue: false,
            is_complete: true,
            engine_start: None,
            power_watts: None,
        }
    }
}

impl Round {
    pub fn sample(&self, latency: Latency) -> Sample<'_> {
        match latency {
            Latency::Ttft => Sample::Sorted(&self.ttft_ms),
            Latency::Itl => Sample::Micros(&self.itl),
            Latency::Tpot => Sample::Sorted(&self.tpot_ms),
            Latency::E2e => Sample::Sorted(&self.e2e_ms),
        }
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
    pub(crate) fn ends(&self) -> Option<[&[Pace]; 2]> {
        let last = self
            .paces
            .len()
            .checked_sub(CLOSING)
            .filter(|&last| last >= OPENING)?;
        Some([&self.paces[..OPENING], &self.paces[last..]])
    }

    /// For every request, counted or not. `window` is that of the shard which sent it.
    pub(crate) fn add_work(&mut self, record: &Record, window: Option<(u32, Window)>) {
        match window {
            Some((shard, window)) => self
                .windowed_flows
                .entry(shard)
                .or_default()
                .add(record, Some(window)),
            None => self.flow.add(record, None),
        }
        self.sent.requests += 1;
        self.sent.prompt_tokens += u64::from(record.prompt_tokens.unwrap_or(0));
        add_count(&mut self.sent.planned_cache, record.cached_tokens_planned);
        add_count(&mut self.sent.output_tokens, record.output_tokens);
    }

    /// For a counted request that went well.
    pub(crate) fn add_times(&mut self, record: &Record, slo: Option<Slo>) {
        let from_gaps = || {
            let is_one_to_one = !record.gaps_ms.is_empty() && record.tokens_without_event.is_none();
            let later_tokens = record
                .output_tokens?
                .checked_sub(1)
                .filter(|&tokens| tokens > 0 && is_one_to_one)?;
            Some(
                record
                    .gaps_ms
                    .iter()
                    .map(|&gap| f64::from(gap))
                    .sum::<f64>()
                    / f64::from(later_tokens),
            )
        };
        // A whole reply's first token arrives with its last.
        let tpot_ms = record.tpot_ms.or_else(from_gaps);
        let first_ms = record.ttft_ms.or(record.e2e_ms);
        self.ok += 1;
        for (times, time) in [
            (&mut self.ttft_ms, record.ttft_ms),
            (&mut self.tpot_ms, tpot_ms),
            (&mut self.e2e_ms, record.e2e_ms),
        ] {
            times.extend(time.map(|time| time as f32));
        }
        record
            .gaps_ms
            .iter()
            .for_each(|&gap| _ = self.itl.record((f64::from(gap) * 1e3).round() as u64));
        add_count(&mut self.prompt_tokens, record.prompt_tokens);
        add_count(&mut self.output_tokens, record.output_tokens);
        let within = |limit: Option<Duration>, time: Option<f64>| {
            limit
                .zip(time)
                .is_none_or(|(limit, time)| time <= limit.as_secs_f64() * 1e3)
        };
        let meets = |slo: Slo| {
            within(slo.ttft, first_ms)
                && within(slo.tpot, tpot_ms)
                && within(slo.e2e, record.e2e_ms)
        };
        self.within_slo += u64::from(slo.is_some_and(meets));

        // A conversation's later turns are longer by design.
        if let Some(load) = record.load.filter(|_| record.turn.unwrap_or(0) == 0) {
            if load.rate.is_none() && self.paces.len() == OPENING + CLOSING {
                self.paces.remove(OPENING);
            }
            let [first_ms, tpot_ms] = [first_ms, tpot_ms].map(|time| time.unwrap_or(0.0) as f32);
            self.paces.push(Pace {
                started_micros: record.started_at.as_microsecond(),
                first_ms,
                tpot_ms,
            });
        }
    }

    /// `by_chance_ms` is given under a rate: how far its random arrivals alone can move the wait.
    pub(crate) fn finish(&mut self, by_chance_ms: Option<f64>) {
        for times in [&mut self.ttft_ms, &mut self.tpot_ms, &mut self.e2e_ms] {
            times.sort_unstable_by(f32::total_cmp);
        }
        self.flow = std::mem::take(&mut self.windowed_flows)
            .into_values()
            .reduce(Flow::beside)
            .unwrap_or(self.flow);
        self.paces.sort_by_key(|pace| pace.started_micros);
        // One engine makes newcomers wait, and another lets them in and slows everyone down.
        let typical_output = self.output_tokens.unwrap_or(0) as f64 / self.ok.max(1) as f64;
        let rises = |tokens: f64, by_chance_ms| {
            let point = |pace: &Pace| {
                (
                    pace.started_micros as f64 / 1e3,
                    f64::from(pace.first_ms) + f64::from(pace.tpot_ms) * tokens,
                )
            };
            queue_growth::is_rising(
                &self.paces.iter().map(point).collect::<Vec<_>>(),
                by_chance_ms,
            )
        };
        self.has_growing_queue =
            by_chance_ms.is_some_and(|noise| rises(0.0, noise) || rises(typical_output, noise));
    }

    /// Several as one. The throughput is that of `timed` alone.
    pub(crate) fn pooled<'a>(
        rounds: impl Iterator<Item = &'a Self> + Clone,
        timed: impl Fn(&Self) -> bool,
    ) -> Self {
        let flows = rounds
            .clone()
            .filter(|round| timed(round))
            .map(|round| &round.flow);
        let mut all = Self {
            flow: Flow::end_to_end(flows),
            ..Self::default()
        };
        for round in rounds {
            all.ttft_ms.extend(&round.ttft_ms);
            all.tpot_ms.extend(&round.tpot_ms);
            all.e2e_ms.extend(&round.e2e_ms);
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
