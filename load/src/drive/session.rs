//! Runs one session: each turn starts when those that it waits for have ended, and its pause is over.

use std::time::Duration;

use futures::future::join_all;
use paceline_protocol::Record;
use paceline_workload::Link;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::measurement::Purpose;
use super::prepared::Prepared;
use super::ready::{Pending, Ready, SessionPlan};
use super::sender::{Dispatch, Sender};

/// Without it, a closed loop on a dead engine would fill the disk with refusals.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Times are from the measurement's start.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Sent,
    Ended(Duration),
}

struct Running<'a> {
    sender: &'a Sender,
    plan: SessionPlan,
    /// When it was due, or else when it began.
    start: Duration,
    is_scheduled: bool,
    /// From the plan's first turn on.
    stages: Vec<watch::Sender<Stage>>,
    timing: Mutex<Timing>,
}

/// Of the counted turns.
struct Timing {
    first_start: Option<Duration>,
    /// It stays above zero if any fails, or comes too late to be counted.
    still_to_succeed: usize,
}

/// `due` is when it should have started, under a schedule.
pub(super) async fn run(sender: &Sender, ready: Ready, due: Option<Duration>) {
    let Ready { plan, turns } = ready;
    let running = Running {
        sender,
        start: due.unwrap_or(sender.origin.elapsed()),
        is_scheduled: due.is_some(),
        stages: turns
            .iter()
            .map(|_| watch::Sender::new(Stage::Waiting))
            .collect(),
        timing: Mutex::new(Timing {
            first_start: None,
            still_to_succeed: plan.counted.len(),
        }),
        plan,
    };
    let positions = running.plan.first..;
    let turns = positions.zip(turns);
    join_all(turns.map(|(position, (link, pending))| running.take_turn(position, link, pending)))
        .await;
}

impl Running<'_> {
    async fn take_turn(&self, position: usize, link: Link, pending: Pending) {
        let Sender {
            measurement,
            counting,
            is_draining,
            origin,
            ..
        } = self.sender;
        let is_planned = self.plan.counted.contains(&position);
        let must_be_sent = is_planned && !measurement.is_windowed();
        let leaves = if must_be_sent || self.plan.primes || measurement.purpose != Purpose::Measure
        {
            &measurement.stop
        } else {
            is_draining
        };
        let Some(Some((prepared, due))) = leaves
            .run_until_cancelled(self.until_due(&link, pending))
            .await
        else {
            return;
        };

        let sent = origin.elapsed();
        let is_counted = is_planned && counting.begin(sent);
        if is_planned && !is_counted && !measurement.is_steady() {
            return is_draining.cancel();
        }
        // Only a schedule's lateness hides anything of the engine's. A user who is late just pauses longer.
        let keeps_schedule = self.is_scheduled && link.waits_for.is_empty();
        let turn = Dispatch {
            plan: &self.plan,
            position,
            prepared: &prepared,
            is_counted,
            start: if keeps_schedule { due } else { sent },
            lag: sent.saturating_sub(due),
        };
        self.send(&turn).await;
    }

    /// Builds the turn while those before it are under way. `None` if that fails.
    async fn until_due(&self, link: &Link, pending: Pending) -> Option<(Box<Prepared>, Duration)> {
        let sent_ones = link
            .waits_for
            .iter()
            .filter_map(|position| position.checked_sub(self.plan.first));
        let mut parents: Vec<_> = sent_ones
            .map(|offset| self.stages[offset].subscribe())
            .collect();
        for parent in &mut parents {
            parent
                .wait_for(|&stage| stage != Stage::Waiting)
                .await
                .ok()?;
        }
        let building = pending.finish(&self.sender.measurement, self.plan.id).await;
        let prepared = building.map_err(|error| self.sender.stop(error)).ok()?;

        let mut free_at = self.start;
        for parent in &mut parents {
            if let Stage::Ended(at) = *parent
                .wait_for(|stage| matches!(stage, Stage::Ended(_)))
                .await
                .ok()?
            {
                free_at = free_at.max(at);
            }
        }
        let due = free_at.saturating_add(link.pause);
        // Even a sleep that is over waits for the timer's next tick.
        if let Some(wait) = due.checked_sub(self.sender.origin.elapsed()) {
            tokio::time::sleep(wait).await;
        }
        Some((prepared, due))
    }

    async fn send(&self, turn: &Dispatch<'_>) {
        let Sender {
            measurement,
            counting,
            origin,
            ..
        } = self.sender;
        let stage = &self.stages[turn.position - self.plan.first];
        stage.send_replace(Stage::Sent);
        if turn.is_counted {
            self.timing.lock().first_start.get_or_insert(turn.start);
        }

        let mut records = self.sender.exchange(turn).await;
        let ended = origin.elapsed();
        let failure = records.iter().find(|record| record.error.is_some());
        let was_refused = failure.is_some_and(|record| record.ttft_ms.is_none());
        if turn.is_counted && failure.is_none() {
            records[0].session_ms = self.time_if_whole(ended);
        }
        self.sender.hand_on(&records, turn.is_counted);
        if turn.is_counted {
            counting.end(ended);
        }

        let is_endless = measurement.count.is_none() || !turn.is_counted;
        if was_refused && is_endless && !self.is_scheduled {
            measurement.pause(PAUSE_AFTER_FAILURE).await;
        }
        stage.send_replace(Stage::Ended(if was_refused {
            origin.elapsed()
        } else {
            ended
        }));
    }

    /// Takes note of a counted turn's success.
    fn time_if_whole(&self, now: Duration) -> Option<f64> {
        let mut timing = self.timing.lock();
        timing.still_to_succeed -= 1;
        // A clock lets only the quick sessions finish, and a faster engine finish longer ones.
        let measurement = &self.sender.measurement;
        let is_cut_by_time = measurement.is_windowed() && measurement.spec.duration.is_some();
        let is_whole = self.plan.has_turns && timing.still_to_succeed == 0 && !is_cut_by_time;
        Some(Record::millis(now - timing.first_start?)).filter(|_| is_whole)
    }
}
