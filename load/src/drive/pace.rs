//! Releases each of a measurement's sessions when a user is free or it is due.
//!
//! One thread does that, and a task per session sends it, so no reply can hold up the schedule.
//! The thread sleeps on the OS clock, which is finer than tokio's millisecond.
//!
//! A steady load has three phases with no gap between them: uncounted sessions bring it up,
//! the counted ones follow, and uncounted ones keep it up until the last counted one has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline_run::BenchError;
use paceline_run::store::Shard;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use super::lead_in::{FIRST_REQUESTS, LeadIn};
use super::lookahead::Lookahead;
use super::measurement::Measurement;
use super::ready::Ready;
use super::schedule::{self, seconds};
use super::sender::Sender;
use super::session;

/// A session's number, and when it is due.
type Arrival = (usize, Duration);

/// The longest that the releasing thread goes without looking for Ctrl-C.
const NAP: Duration = Duration::from_millis(20);
/// A lead-in waits at this many overdue sessions, since the engine may have hung.
const MOST_UNANSWERED: usize = 32;

/// Returns when the last session has ended. A failure is left with the sender.
pub(super) async fn send_all(sender: &Arc<Sender>, counted: Lookahead, uncounted: Lookahead) {
    let Measurement { load, shard, .. } = *sender.measurement;
    let slots = load
        .concurrency
        .map_or(Semaphore::MAX_PERMITS, |all| shard.streams(all));
    let tasks = TaskTracker::new();
    let pacer = Pacer {
        sender: sender.clone(),
        tasks: tasks.clone(),
        slots: Arc::new(Semaphore::new(slots)),
        counted,
        uncounted,
        waves: Arc::default(),
    };

    match tokio::task::spawn_blocking(move || pacer.release_all()).await {
        // Being stopped is told by the measurement's token.
        Ok(Ok(()) | Err(BenchError::Interrupted)) => {}
        Ok(Err(error)) => sender.stop(error),
        Err(panic) => sender.stop(BenchError::Failed(panic.to_string())),
    }
    sender.is_draining.cancel();
    tasks.close();
    tasks.wait().await;
}

/// The kinds of session that the pacer keeps a tally of.
#[derive(Clone, Copy, PartialEq)]
enum Wave {
    /// The uncounted sessions that open a measurement.
    First,
    Counted,
    /// The other uncounted ones.
    Filler,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    in_flight: usize,
    longest: Duration,
    last_end: Duration,
}

struct Pacer {
    sender: Arc<Sender>,
    tasks: TaskTracker,
    slots: Arc<Semaphore>,
    counted: Lookahead,
    uncounted: Lookahead,
    waves: Arc<Mutex<[Tally; 3]>>,
}

impl Pacer {
    fn release_all(mut self) -> Result<(), BenchError> {
        let measurement = self.sender.measurement.clone();
        if let Some(rate) = measurement.load.rate {
            return self.at_rate(&measurement, rate);
        }
        let Some(speed) = measurement.load.replay else {
            return self.user_by_user(&measurement);
        };

        let arrivals = (0..).map(|seq| measurement.workload.arrival(seq));
        let sped_up = arrivals.map(|arrival| seconds(arrival.as_secs_f64() / speed));
        self.on_schedule(sped_up.enumerate(), Duration::ZERO)
    }

    fn user_by_user(&mut self, measurement: &Measurement) -> Result<(), BenchError> {
        let mut slot = self.slot()?;
        if self.wants_uncounted() {
            for _ in 0..measurement.own_users().unwrap_or(0) {
                self.send_uncounted(Wave::First, None, slot)?;
                slot = self.slot()?;
            }
            // By then the burst of prefills is over, and the users are spread over a request's phases.
            while self.tally(Wave::First).in_flight > 0 && self.wants_uncounted() {
                self.send_uncounted(Wave::Filler, None, slot)?;
                slot = self.slot()?;
            }
        }

        let start = self.now();
        self.sender.set_window(start, None);
        while measurement
            .spec
            .duration
            .is_none_or(|duration| self.now() - start < duration)
            && let Some(ready) = self.counted.next()?
        {
            self.send(ready, Wave::Counted, None, slot);
            slot = self.slot()?;
        }

        while self.is_holding(start) {
            self.send_uncounted(Wave::Filler, None, slot)?;
            slot = self.slot()?;
        }
        drop(slot);
        while self.tally(Wave::Counted).in_flight > 0 {
            self.sleep_until(self.now() + NAP / 10)?;
        }
        self.sender
            .set_window(start, Some(self.tally(Wave::Counted).last_end));
        Ok(())
    }

    fn at_rate(&mut self, measurement: &Measurement, rate: f64) -> Result<(), BenchError> {
        let Measurement { spec, seeds, .. } = measurement;
        let count = schedule::count(spec, rate, measurement.count);
        let arrivals = |seed| schedule::arrivals(spec, rate, seed, count.unwrap_or(1));
        let opening = arrivals(seeds.prompts.with("lead-in", 0));
        let opening = opening.step_by(measurement.load.stride() as usize);
        let start = self.lead_in(opening.enumerate(), measurement.shard)?;

        let length = count
            .map(|count| seconds(count as f64 / rate))
            .or(spec.duration);
        self.sender
            .set_window(start, length.map(|length| start + length));
        let mut arrivals = arrivals(seeds.prompts).enumerate();
        let counted = arrivals
            .by_ref()
            .take(count.map_or(usize::MAX, |count| count as usize));
        self.on_schedule(counted, start)?;

        let own = arrivals.filter(|&(seq, _)| measurement.sends(seq as u64));
        self.hold_the_rate(own.map(|(_, due)| start + due), start)
    }

    /// Sends uncounted sessions until the load has levelled off. Returns when that was.
    fn lead_in(
        &mut self,
        arrivals: impl Iterator<Item = Arrival>,
        shard: Shard,
    ) -> Result<Duration, BenchError> {
        let mut start = Duration::ZERO;
        let mut resumed_at = Duration::ZERO;
        let mut delay = Duration::ZERO;
        let mut lead_in = LeadIn::default();
        let shards = shard.count.get() as usize;
        for (seq, planned) in arrivals {
            if self.may_have_hung() {
                while self.tally(Wave::First).in_flight > 0 {
                    self.sleep_until(self.now() + NAP)?;
                }
                resumed_at = self.now();
                delay = resumed_at.saturating_sub(planned);
                lead_in = LeadIn::default();
            }
            let due = planned + delay;

            // Shards decide at the same arrivals, so that theirs go on interleaving.
            if seq % shards == 0 {
                self.sleep_until(due)?;
                start = due;
                let first = self.tally(Wave::First);
                let first_latency = (first.in_flight == 0).then_some(first.longest);
                if !self.wants_uncounted()
                    || lead_in.is_over(self.now() - resumed_at, self.in_flight(), first_latency)
                {
                    break;
                }
            }

            if seq % shards == shard.index as usize {
                self.sleep_until(due)?;
                let is_first = ((seq / shards) as u64) < FIRST_REQUESTS;
                let wave = if is_first { Wave::First } else { Wave::Filler };
                self.send_uncounted(wave, Some(due), self.slot()?)?;
            }
        }
        Ok(start)
    }

    fn may_have_hung(&self) -> bool {
        let streak = &self.sender.measurement.streak;
        self.tally(Wave::First).in_flight > 0
            && self.in_flight() >= MOST_UNANSWERED
            && self.tally(Wave::Filler).longest.is_zero()
            && streak.lock().is_overdue(self.now())
    }

    /// Sends uncounted sessions at these times, until the counted ones that began at `start` have ended.
    fn hold_the_rate(
        &mut self,
        times: impl Iterator<Item = Duration>,
        start: Duration,
    ) -> Result<(), BenchError> {
        // Behind a queue that grows, more would only lengthen the wait for the next measurement.
        let most_in_flight = self.sender.peak_sequences.load(Relaxed) * 3 / 2 + 4;
        for due in times {
            while self.is_holding(start) && self.now() < due {
                self.sleep_until(due.min(self.now() + NAP))?;
            }
            let slot = self.slot()?;
            if !self.is_holding(start) || self.in_flight() >= most_in_flight {
                break;
            }
            self.send_uncounted(Wave::Filler, Some(due), slot)?;
        }
        Ok(())
    }

    /// Sends the counted sessions, each at its time after `start`.
    fn on_schedule(
        &mut self,
        times: impl Iterator<Item = Arrival>,
        start: Duration,
    ) -> Result<(), BenchError> {
        let measurement = self.sender.measurement.clone();
        let in_time = times.take_while(|&(_, due)| {
            measurement
                .spec
                .duration
                .is_none_or(|duration| due < duration)
        });
        for (_, due) in in_time.filter(|&(seq, _)| measurement.sends(seq as u64)) {
            let Some(ready) = self.counted.next()? else {
                break;
            };
            self.sleep_until(start + due)?;
            self.send(ready, Wave::Counted, Some(start + due), self.slot()?);
        }
        Ok(())
    }

    /// Whether uncounted requests are wanted. They would only prolong a backend's failure.
    fn wants_uncounted(&self) -> bool {
        self.sender.measurement.is_steady() && !self.sender.measurement.streak.lock().is_stuck()
    }

    /// Whether the load must still be kept up. A shard cannot see the others end, so it stays longer.
    fn is_holding(&self, start: Duration) -> bool {
        let counted = self.tally(Wave::Counted);
        let for_other_shards = counted.longest + counted.last_end.saturating_sub(start) / 10;
        let is_shard = self.sender.measurement.shard != Shard::WHOLE;
        self.wants_uncounted()
            && (counted.in_flight > 0
                || (is_shard && self.now() < counted.last_end + for_other_shards))
    }

    fn send_uncounted(
        &mut self,
        wave: Wave,
        due: Option<Duration>,
        slot: OwnedSemaphorePermit,
    ) -> Result<(), BenchError> {
        let ready = self.uncounted.next()?.ok_or(BenchError::Interrupted)?;
        self.send(ready, wave, due, slot);
        Ok(())
    }

    fn send(&self, ready: Ready, wave: Wave, due: Option<Duration>, slot: OwnedSemaphorePermit) {
        let sender = self.sender.clone();
        let waves = self.waves.clone();
        let sent = self.now();
        waves.lock()[wave as usize].in_flight += 1;
        self.tasks.spawn(async move {
            let rest = ready.plan.rest;
            session::run(&sender, ready, due).await;
            let end = || {
                let now = sender.origin.elapsed();
                let tally = &mut waves.lock()[wave as usize];
                *tally = Tally {
                    in_flight: tally.in_flight - 1,
                    longest: tally.longest.max(now - sent),
                    last_end: now,
                };
            };

            // The first wave is over when its users have been spread over their pauses too.
            if wave != Wave::First {
                end();
            }
            if !rest.is_zero() {
                sender
                    .is_draining
                    .run_until_cancelled(tokio::time::sleep(rest))
                    .await;
            }

            if wave == Wave::First {
                end();
            }
            // Last, so that whoever gets the slot sees this one as ended.
            drop(slot);
        });
    }

    /// Waits until a user is free, or there is room under the cap on concurrency.
    fn slot(&self) -> Result<OwnedSemaphorePermit, BenchError> {
        let stop = &self.sender.measurement.stop;
        let acquiring = self.slots.clone().acquire_owned();
        let slot = Handle::current().block_on(stop.run_until_cancelled(acquiring));
        slot.and_then(Result::ok).ok_or(BenchError::Interrupted)
    }

    fn sleep_until(&self, due: Duration) -> Result<(), BenchError> {
        while !self.sender.measurement.stop.is_cancelled() {
            let Some(wait) = due.checked_sub(self.now()) else {
                return Ok(());
            };
            std::thread::sleep(wait.min(NAP));
        }
        Err(BenchError::Interrupted)
    }

    fn now(&self) -> Duration {
        self.sender.origin.elapsed()
    }

    fn tally(&self, wave: Wave) -> Tally {
        self.waves.lock()[wave as usize]
    }

    fn in_flight(&self) -> usize {
        self.waves.lock().iter().map(|tally| tally.in_flight).sum()
    }
}
