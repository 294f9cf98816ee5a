//! HDR histograms of one backend's latencies, since the start and of late.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use paceline_protocol::{Outcome, Record};
use serde_json::{Value, json};

pub(super) const PERIOD: Duration = Duration::from_secs(2);
/// With the current one, these make the last minute.
const RECENT_PERIODS: usize = 29;
/// Five minutes.
pub(super) const HISTORY_PERIODS: usize = 150;
const NAMES: [&str; 4] = ["ttft_ms", "itl_ms", "tpot_ms", "e2e_ms"];

/// In microseconds, to three significant digits, in the order of [`NAMES`].
#[derive(Clone)]
struct Latencies([Histogram<u64>; 4]);

/// What ended within some time.
#[derive(Clone, Default)]
struct Period {
    times: Latencies,
    outcomes: [u64; 5],
}

impl Default for Latencies {
    fn default() -> Self {
        Self(NAMES.map(|_| Histogram::new(3).expect("three digits are allowed")))
    }
}

impl Latencies {
    fn add(&mut self, other: &Self) {
        // These resize themselves, so neither adding nor recording can fail.
        self.0
            .iter_mut()
            .zip(&other.0)
            .for_each(|(sum, other)| _ = sum.add(other));
    }

    fn to_json(&self) -> Value {
        let describe = |histogram: &Histogram<u64>| {
            let millis = |micros: f64| (!histogram.is_empty()).then_some(micros.round() / 1e3);
            let at = |quantile| {
                millis(histogram.median_equivalent(histogram.value_at_quantile(quantile)) as f64)
            };
            json!({
                "count": histogram.len(), "mean": millis(histogram.mean()),
                "p50": at(0.5), "p90": at(0.9), "p99": at(0.99), "max": at(1.0),
            })
        };
        NAMES.into_iter().zip(self.0.iter().map(describe)).collect()
    }
}

pub(crate) struct Stats {
    period_start: Instant,
    current: Period,
    /// The oldest first. `None` for one in which nothing ended, which most series' are.
    recent: VecDeque<Option<Period>>,
    /// All periods but the current one.
    earlier: Latencies,
    /// The median TTFT of each period, the oldest first.
    history: VecDeque<Option<f64>>,
}

impl Stats {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            period_start: now,
            current: Period::default(),
            recent: VecDeque::new(),
            earlier: Latencies::default(),
            history: VecDeque::new(),
        }
    }

    pub(crate) fn record(&mut self, record: &Record, now: Instant) {
        self.advance(now);
        self.current.outcomes[record.outcome as usize] += 1;
        if record.outcome != Outcome::Ok {
            return;
        }

        let [ttft, itl, tpot, e2e] = &mut self.current.times.0;
        let note = |histogram: &mut Histogram<u64>, millis: f64| {
            _ = histogram.record((millis * 1e3).round() as u64);
        };
        for (histogram, millis) in [
            (ttft, record.ttft_ms),
            (tpot, record.tpot_ms),
            (e2e, record.e2e_ms),
        ] {
            if let Some(millis) = millis {
                note(histogram, millis);
            }
        }
        for &gap in &record.gaps_ms {
            note(itl, gap.into());
        }
    }

    /// Since the start, with the last minute under `recent` and the last five under `history`.
    pub(crate) fn describe(&mut self, now: Instant) -> Value {
        self.advance(now);
        let mut all = self.earlier.clone();
        let mut recent = self.current.clone();
        all.add(&self.current.times);
        for period in self.recent.iter().flatten() {
            recent.times.add(&period.times);
            for (sum, count) in recent.outcomes.iter_mut().zip(period.outcomes) {
                *sum += count;
            }
        }

        let mut all = all.to_json();
        all["recent"] = recent.times.to_json();
        all["recent"]["requests"] = Outcome::ALL
            .iter()
            .map(Outcome::to_string)
            .zip(recent.outcomes)
            .collect();
        all["history"] = json!({"period_s": PERIOD.as_secs(), "ttft_p50_ms": self.history});
        all
    }

    fn advance(&mut self, now: Instant) {
        for _ in 0..end_periods(&mut self.period_start, now) {
            let ended =
                (self.current.outcomes != [0; 5]).then(|| std::mem::take(&mut self.current));
            let median = |period: &Period| {
                Some(&period.times.0[0])
                    .filter(|ttft| !ttft.is_empty())
                    .map(|ttft| ttft.value_at_quantile(0.5) as f64 / 1e3)
            };
            self.history.push_back(ended.as_ref().and_then(median));
            if let Some(period) = &ended {
                self.earlier.add(&period.times);
            }

            self.recent.push_back(ended);
            self.history
                .drain(..self.history.len().saturating_sub(HISTORY_PERIODS));
            self.recent
                .drain(..self.recent.len().saturating_sub(RECENT_PERIODS));
        }
    }
}

/// Moves `start` to that of the period which holds `now`. Returns how many ended, as far as a history can tell.
pub(super) fn end_periods(start: &mut Instant, now: Instant) -> u32 {
    let elapsed = now.saturating_duration_since(*start);
    let ended = (elapsed.as_secs() / PERIOD.as_secs()) as u32;
    *start += PERIOD * ended;
    ended.min(HISTORY_PERIODS as u32 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_requests_leave_the_recent_window_but_not_the_total() {
        let start = Instant::now();
        let mut stats = Stats::new(start);
        for (seconds, ttft_ms) in [(0, 1.0), (13, 2.0), (65, 2.0)] {
            let mut record = Record::default();
            record.ttft_ms = Some(ttft_ms);
            stats.record(&record, start + Duration::from_secs(seconds));
        }

        let soon = stats.describe(start + Duration::from_secs(70));
        assert_eq!(soon["ttft_ms"]["count"], 3);
        assert_eq!(soon["recent"]["ttft_ms"]["count"], 2);
        assert_eq!(soon["recent"]["ttft_ms"]["mean"], 2.0);
        assert_eq!(soon["recent"]["requests"]["ok"], 2);
        let later = stats.describe(start + Duration::from_secs(500));
        assert_eq!(later["ttft_ms"]["count"], 3);
        assert_eq!(later["recent"]["ttft_ms"]["p50"], Value::Null);
    }
}
