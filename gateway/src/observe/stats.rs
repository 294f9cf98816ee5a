//! HDR histograms of one backend's latencies, since the start and of late.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use paceline_protocol::Record;
use serde_json::{Value, json};

/// The recent window is the current period and the one before it.
const PERIOD: Duration = Duration::from_secs(30);
const NAMES: [&str; 4] = ["ttft_ms", "itl_ms", "tpot_ms", "e2e_ms"];

/// In microseconds, to three significant digits, in the order of [`NAMES`].
#[derive(Clone)]
struct Latencies([Histogram<u64>; 4]);

impl Default for Latencies {
    fn default() -> Self {
        Self(NAMES.map(|_| Histogram::new(3).expect("three digits are allowed")))
    }
}

impl Latencies {
    fn add(&mut self, other: &Self) {
        // These resize themselves, so neither adding nor recording can fail.
        self.0.iter_mut().zip(&other.0).for_each(|(sum, other)| _ = sum.add(other));
    }

    fn to_json(&self) -> Value {
        let describe = |histogram: &Histogram<u64>| {
            let millis = |micros: f64| (!histogram.is_empty()).then_some(micros.round() / 1e3);
            let at =
                |quantile| millis(histogram.median_equivalent(histogram.value_at_quantile(quantile)) as f64);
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
    current: Latencies,
    previous: Latencies,
    /// All periods but the current one.
    earlier: Latencies,
}

impl Stats {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            period_start: now,
            current: Latencies::default(),
            previous: Latencies::default(),
            earlier: Latencies::default(),
        }
    }

    pub(crate) fn record(&mut self, record: &Record, now: Instant) {
        self.advance(now);
        let [ttft, itl, tpot, e2e] = &mut self.current.0;
        let note =
            |histogram: &mut Histogram<u64>, millis: f64| _ = histogram.record((millis * 1e3).round() as u64);
        for (histogram, millis) in [(ttft, record.ttft_ms), (tpot, record.tpot_ms), (e2e, record.e2e_ms)] {
            millis.into_iter().for_each(|millis| note(histogram, millis));
        }
        record.gaps_ms.iter().for_each(|&gap| note(itl, gap.into()));
    }

    /// Since the start, with the last 30 to 60 seconds under `recent`.
    pub(crate) fn describe(&mut self, now: Instant) -> Value {
        self.advance(now);
        let [mut all, recent] = [&self.earlier, &self.previous].map(|before| {
            let mut sum = before.clone();
            sum.add(&self.current);
            sum.to_json()
        });
        all["recent"] = recent;
        all
    }

    fn advance(&mut self, now: Instant) {
        let periods = (now.saturating_duration_since(self.period_start).as_secs() / PERIOD.as_secs()) as u32;
        if periods > 0 {
            let ended = std::mem::take(&mut self.current);
            self.earlier.add(&ended);
            self.previous = if periods == 1 { ended } else { Latencies::default() };
            self.period_start += PERIOD * periods;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_requests_leave_the_recent_window_but_not_the_total() {
        let start = Instant::now();
        let mut stats = Stats::new(start);
        for (seconds, ttft_ms) in [(0, 1.0), (40, 2.0), (65, 2.0)] {
            let mut record = Record::default();
            record.ttft_ms = Some(ttft_ms);
            stats.record(&record, start + Duration::from_secs(seconds));
        }
        let soon = stats.describe(start + Duration::from_secs(70));
        assert_eq!((&soon["ttft_ms"]["count"], &soon["recent"]["ttft_ms"]["count"]), (&json!(3), &json!(2)));
        assert_eq!(soon["recent"]["ttft_ms"]["mean"], 2.0);
        let later = stats.describe(start + Duration::from_secs(500));
        assert_eq!(
            (&later["ttft_ms"]["count"], &later["recent"]["ttft_ms"]["p50"]),
            (&json!(3), &Value::Null)
        );
    }
}
