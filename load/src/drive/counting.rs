//! Which of a measurement's turns are counted, and how far those have got.

use std::time::Duration;

use tokio::sync::watch;

/// Times are from the measurement's start.
#[derive(Clone, Copy, Default)]
pub(super) struct Counted {
    pub(super) first_start: Option<Duration>,
    pub(super) last_end: Duration,
    pub(super) in_flight: u64,
    pub(super) ended: u64,
}

pub(super) struct Counting {
    state: watch::Sender<Counted>,
    /// In a window, no turn that starts this long after the first is counted.
    limit: Option<Duration>,
}

impl Counting {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self {
            state: watch::Sender::default(),
            limit,
        }
    }

    /// Returns whether the turn is in time to be counted. If so, it must be ended.
    pub(super) fn begin(&self, now: Duration) -> bool {
        self.state.send_if_modified(|counted| {
            let first = *counted.first_start.get_or_insert(now);
            let is_in_time = self
                .limit
                .is_none_or(|limit| now.saturating_sub(first) < limit);
            counted.in_flight += u64::from(is_in_time);
            is_in_time
        })
    }

    pub(super) fn end(&self, now: Duration) {
        self.state.send_modify(|counted| {
            counted.in_flight -= 1;
            counted.ended += 1;
            counted.last_end = now;
        });
    }

    pub(super) async fn until(&self, holds: impl FnMut(&Counted) -> bool) -> Counted {
        let mut changes = self.state.subscribe();
        let counted = changes.wait_for(holds).await;
        *counted.expect("we hold the sender")
    }
}
