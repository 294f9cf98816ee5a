//! When a backend has failed for long enough to be given up on.

use std::collections::BTreeSet;
use std::time::Duration;

use paceline_protocol::{ErrorKind, Record};

/// Quick failures in a row. They cost little, and their causes are worth counting.
const LIMIT: u32 = 20;
/// Three of these are enough: a hung engine takes ten minutes over each.
const WEIGHT_OF_SILENCE: u32 = LIMIT.div_ceil(3);
/// A failure that took this long is as costly as a timeout, and through a gateway may be one.
const SLOW_MS: f64 = 10_000.0;

/// One backend's failures since its last success.
#[derive(Default)]
pub(super) struct FailureStreak {
    weight: u32,
    failures: u32,
    /// Tickets, which are given out in order.
    in_flight: BTreeSet<u64>,
    tickets: u64,
    last_error: String,
    slowest_success_ms: f64,
}

impl FailureStreak {
    pub(super) fn begin_request(&mut self) -> u64 {
        self.tickets += 1;
        self.in_flight.insert(self.tickets);
        self.tickets
    }

    /// Returns whether to give up. Only a counted request can decide that, so that the report has it.
    pub(super) fn end_request(&mut self, ticket: u64, record: &Record, is_counted: bool) -> bool {
        // A full engine refuses newcomers while its older requests go well.
        let is_oldest = self.in_flight.first() == Some(&ticket);
        self.in_flight.remove(&ticket);
        match record.error_kind {
            None => {
                self.weight = 0;
                self.failures = 0;
                self.slowest_success_ms = self.slowest_success_ms.max(record.e2e_ms.unwrap_or(0.0));
            }
            Some(ErrorKind::Cancelled | ErrorKind::Local) => {}
            Some(_) if !is_oldest => {}
            Some(kind) => {
                let is_silence = matches!(kind, ErrorKind::Timeout | ErrorKind::Network)
                    || record.e2e_ms > Some(SLOW_MS);
                self.weight += if is_silence {
                    WEIGHT_OF_SILENCE
                } else {
                    is_counted.into()
                };
                self.failures += 1;
                self.last_error = record.error.clone().unwrap_or_default();
                return is_counted && self.weight >= LIMIT;
            }
        }
        false
    }

    /// Whether a request that has taken this long is far slower than any that has succeeded.
    pub(super) fn is_overdue(&self, waited: Duration) -> bool {
        Record::millis(waited) > 2.0 * self.slowest_success_ms
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failures > 0
    }

    /// Whether this is more than a passing failure.
    pub(super) fn is_stuck(&self) -> bool {
        self.weight >= 2 * WEIGHT_OF_SILENCE || self.failures >= LIMIT / 2
    }

    pub(super) fn cause(&self) -> String {
        format!(
            "{} requests in a row failed, the last with: {:.200}",
            self.failures, self.last_error
        )
    }
}

#[cfg(test)]
mod tests {
    use paceline_protocol::ApiError;

    use super::*;

    fn failure(error: &ApiError) -> Record {
        let mut record = Record::default();
        record.fail(error);
        record
    }

    #[test]
    fn three_timeouts_or_twenty_errors_in_a_row_are_enough_and_a_success_forgives() {
        for (error, limit) in [
            (ApiError::timeout(""), 3),
            (ApiError::from_engine(500, b""), 20),
        ] {
            let mut streak = FailureStreak::default();
            let mut end = |record: &Record| {
                let ticket = streak.begin_request();
                streak.end_request(ticket, record, true)
            };
            assert!(!end(&failure(&error)));
            assert!(!end(&Record::default()));
            assert_eq!((1..).find(|_| end(&failure(&error))), Some(limit));
        }
    }

    #[test]
    fn refusals_do_not_count_while_an_older_request_may_yet_succeed() {
        let mut streak = FailureStreak::default();
        let busy = failure(&ApiError::from_engine(429, b""));
        streak.begin_request();
        for _ in 0..100 {
            let ticket = streak.begin_request();
            assert!(!streak.end_request(ticket, &busy, true));
        }
    }
}
