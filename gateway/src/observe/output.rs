//! Counts one backend's output tokens when they are written, which may be minutes before their request ends.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use prometheus::IntCounter;

use super::stats::{HISTORY_PERIODS, PERIOD, end_periods};

pub(crate) struct OutputMeter {
    total: IntCounter,
    /// Tokens that events suggested and the usage then denied. A counter cannot fall, so later tokens pay them off.
    overcounted: u64,
    period_start: Instant,
    /// The tokens of each period, the oldest first. The last is still open.
    periods: VecDeque<f64>,
}

impl OutputMeter {
    pub(super) fn new(total: IntCounter, now: Instant) -> Self {
        Self {
            total,
            overcounted: 0,
            period_start: now,
            periods: VecDeque::from([0.0]),
        }
    }

    /// Tokens that have just arrived.
    pub(crate) fn count(&mut self, tokens: u32, now: Instant) {
        self.spread(tokens, now, now);
    }

    /// Corrects what a call's events had `shown` to the `true_count` of its usage.
    pub(crate) fn settle(&mut self, shown: u32, true_count: u32, began: Instant, now: Instant) {
        self.overcounted += u64::from(shown.saturating_sub(true_count));
        // Those of a whole reply, or packed into few events, were written at some time during the call.
        self.spread(true_count.saturating_sub(shown), began, now);
    }

    pub(crate) fn total(&self) -> u64 {
        self.total.get()
    }

    /// Tokens per second in each period that has ended, the oldest first.
    pub(crate) fn rates(&mut self, now: Instant) -> Vec<f64> {
        self.advance(now);
        let ended = self.periods.range(..self.periods.len() - 1);
        ended.map(|tokens| tokens / PERIOD.as_secs_f64()).collect()
    }

    fn spread(&mut self, tokens: u32, began: Instant, now: Instant) {
        self.advance(now);
        let paid_off = self.overcounted.min(tokens.into());
        self.overcounted -= paid_off;
        let tokens = u64::from(tokens) - paid_off;
        self.total.inc_by(tokens);

        let duration = now.saturating_duration_since(began);
        let mut unplaced = duration;
        let mut room = now.saturating_duration_since(self.period_start);
        for period in self.periods.iter_mut().rev() {
            let overlap = unplaced.min(room);
            let share = if duration.is_zero() {
                1.0
            } else {
                overlap.div_duration_f64(duration)
            };
            *period += tokens as f64 * share;
            unplaced -= overlap;
            room = PERIOD;
            if unplaced == Duration::ZERO {
                break;
            }
        }
    }

    fn advance(&mut self, now: Instant) {
        for _ in 0..end_periods(&mut self.period_start, now) {
            if self.periods.len() > HISTORY_PERIODS {
                self.periods.pop_front();
            }
            self.periods.push_back(0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meter() -> (OutputMeter, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let total = IntCounter::new("tokens", "Tokens").unwrap();
        let at = move |millis| start + Duration::from_millis(millis);
        (OutputMeter::new(total, start), at)
    }

    #[test]
    fn a_stream_shows_its_rate_while_it_runs() {
        let (mut meter, at) = meter();
        for token in 0..120 {
            meter.count(1, at(token * 50));
        }
        assert_eq!(meter.total(), 120);
        assert_eq!(meter.rates(at(6000)), [20.0; 3]);

        meter.settle(120, 120, at(0), at(6000));
        assert_eq!(meter.rates(at(8000)), [20.0, 20.0, 20.0, 0.0]);
    }

    #[test]
    fn a_whole_reply_is_spread_over_its_call() {
        let (mut meter, at) = meter();
        meter.settle(0, 80, at(3000), at(7000));
        assert_eq!(meter.total(), 80);
        assert_eq!(meter.rates(at(8000)), [0.0, 10.0, 20.0, 10.0]);
        assert_eq!(meter.rates(at(900_000)), [0.0; HISTORY_PERIODS]);
    }

    #[test]
    fn more_events_than_tokens_do_not_inflate_the_total() {
        let (mut meter, at) = meter();
        meter.count(10, at(0));
        meter.settle(10, 7, at(0), at(1));
        meter.count(5, at(2));
        meter.settle(5, 5, at(2), at(3));
        assert_eq!(meter.total(), 12);
    }
}
