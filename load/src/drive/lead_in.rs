//! When the number of requests in flight under a rate has levelled off, or plainly never will.

use std::time::Duration;

use statrs::statistics::Statistics;

/// The unit of the bounds below is the time that the slowest of this many first requests takes.
pub(super) const FIRST_REQUESTS: u64 = 3;
const SHORTEST: u32 = 3;
const LONGEST: u32 = 12;

#[derive(Default)]
pub(super) struct LeadIn {
    /// As each arrival found it.
    in_flight: Vec<f64>,
}

impl LeadIn {
    /// Asked before each arrival. `unloaded` is known while none of the first requests is still out.
    pub(super) fn is_over(
        &mut self,
        elapsed: Duration,
        in_flight: usize,
        unloaded: Option<Duration>,
    ) -> bool {
        let sent = self.in_flight.len();
        self.in_flight.push(in_flight as f64);
        let Some(unloaded) =
            unloaded.filter(|&unloaded| sent > 0 && elapsed >= unloaded * SHORTEST)
        else {
            return false;
        };

        let third = self.in_flight.len().div_ceil(3);
        let [last, earlier] = [0, 1].map(|back| {
            self.in_flight
                .iter()
                .rev()
                .skip(back * third)
                .take(third)
                .mean()
        });
        let is_level = last <= 1.1 * earlier + 0.5 && 2 * in_flight <= sent;
        let is_swamped = 3 * in_flight > 2 * sent;
        is_level || is_swamped || elapsed >= unloaded * LONGEST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arrival at which it ends, at 100 a second, if `served(t)` have ended by `t` seconds.
    fn end(unloaded: f64, served: impl Fn(f64) -> f64) -> u32 {
        let mut lead_in = LeadIn::default();
        let is_over = |&sent: &u32| {
            let now = f64::from(sent) / 100.0;
            let seconds = Duration::from_secs_f64;
            let in_flight = sent - (served(now).max(0.0) as u32).min(sent);
            lead_in.is_over(
                seconds(now),
                in_flight as usize,
                (now >= unloaded).then(|| seconds(unloaded)),
            )
        };
        (0..).find(is_over).unwrap()
    }

    #[test]
    fn it_waits_for_a_slow_engine_to_fill_and_leaves_a_swamped_one_soon() {
        assert_eq!(end(2.0, |now| (now - 2.0) * 100.0), 600);
        assert_eq!(end(0.001, |now| now * 100.0 + 0.5), 1);
        assert_eq!(end(0.25, |now| now * 10.0), 75);
        assert_eq!(
            end(0.25, |now| now * 80.0),
            300,
            "a queue that grows slowly"
        );
    }
}
