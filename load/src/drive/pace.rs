//! Runs a measurement: releases each conversation when a user is free or it is due.
//!
//! One thread does that, and a task per conversation sends it, so no reply can hold up the schedule.
//! The thread sleeps on the OS clock, which is finer than tokio's millisecond.
//!
//! A steady load has three phases with no gap between them: uncounted conversations bring it up,
//! the counted ones follow, and uncounted ones keep it up until the last counted one has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::Timestamp;
use paceline_launch::Readings;
use paceline_run::BenchError;
use paceline_run::store::{Resources, Shard, Window};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::lead_in::{FIRST_REQUESTS, LeadIn};
use super::lookahead::{Lookahead, Ready};
use super::measurement::{Finished, Halt, Measurement, Purpose};
use super::schedule::{self, seconds};
use super::scrape::Scraper;
use super::sender::ConversationSender;

/// The longest that the releasing thread goes without looking for Ctrl-C.
const NAP: Duration = Duration::from_millis(20);

pub(super) async fn run(measurement: Measurement) -> Result<Finished, Halt> {
    let measurement = Arc::new(measurement);
    let (counted, uncounted) = tokio::join!(
        Lookahead::counted(&measurement),
        Lookahead::uncounted(&measurement)
    );
    measurement
        .stop
        .run_until_cancelled(tokio::time::sleep(
            measurement.starts_in().saturating_sub(5 * NAP),
        ))
        .await;
    // Every shard would see the same engine.
    let is_watched = measurement.shard.index == 0 && measurement.purpose == Purpose::Measure;
    let scraper = if is_watched {
        Scraper::start(&measurement.client.served.link).await
    } else {
        None
    };
    measurement
        .stop
        .run_until_cancelled(tokio::time::sleep(measurement.starts_in()))
        .await;

    let sender = Arc::new(ConversationSender::begin(measurement.clone()));
    let tasks = TaskTracker::new();
    let over = CancellationToken::new();
    let slots = measurement
        .load
        .concurrency
        .map_or(Semaphore::MAX_PERMITS, |all| measurement.shard.streams(all));
    let pacer = Pacer {
        sender: sender.clone(),
        tasks: tasks.clone(),
        slots: Arc::new(Semaphore::new(slots)),
        counted,
        uncounted,
        waves: Arc::default(),
    };
    let sending = async {
        let released = tokio::task::spawn_blocking(move || pacer.release_all()).await;
        if let Err(halt) =
            released.unwrap_or_else(|panic| Err(BenchError::Failed(panic.to_string())))
        {
            sender.stop(halt);
        }
        sender.is_draining.cancel();
        tasks.close();
        tasks.wait().await;
        over.cancel();
    };
    // An engine takes a while to notice a client that has left.
    let is_alone = measurement.shard == Shard::WHOLE && measurement.spec.cancel == 0.0;
    let our_peak = || is_alone.then(|| sender.peak_sequences.load(Relaxed));
    let metering = async {
        if is_watched {
            Readings::take(&measurement.client.backend, measurement.process, &over).await
        } else {
            Default::default()
        }
    };
    let (engine, readings, ()) = tokio::join!(
        async { Some(scraper?.watch(&over, our_peak).await) },
        metering,
        sending
    );
    let window = *sender.window.lock();
    match sender.halt.lock().take() {
        Some(halt) => Err(halt),
        None if measurement.stop.is_cancelled() => Err(BenchError::Interrupted.into()),
        None => Ok(Finished {
            started_at: sender.started_at,
            engine,
            window,
            resources: resources(&measurement, &readings, window),
        }),
    }
}

/// Over the time that throughput is counted for.
fn resources(measurement: &Measurement, readings: &Readings, window: Option<Window>) -> Resources {
    let usage = readings.usage(window.map(|window| window.start..window.end));
    Resources {
        ready_s: measurement
            .process
            .map(|engine| engine.ready_in.as_secs_f64()),
        peak_memory_mib: usage.peak_memory_mib,
        cpu_cores: usage.cpu_cores,
        power_watts: usage.power_watts,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Wave {
    /// The uncounted conversations that open a measurement.
    First,
    Counted,
    /// The other uncounted ones.
    Filler,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    out: usize,
    longest: Duration,
    last_end: Duration,
}

struct Pacer {
    sender: Arc<ConversationSender>,
    tasks: TaskTracker,
    slots: Arc<Semaphore>,
    counted: Lookahead,
    uncounted: Lookahead,
    waves: Arc<Mutex<[Tally; 3]>>,
}

impl Pacer {
    fn release_all(mut self) -> Result<(), BenchError> {
        let measurement = self.sender.measurement.clone();
        let released = match (measurement.load.rate, measurement.load.replay) {
            (Some(rate), _) => self.at_rate(&measurement, rate),
            (_, Some(speed)) => {
                let times = (0..).map_while(|row| measurement.workload.arrival(row));
                self.on_schedule(
                    &mut times
                        .map(|at| seconds(at.as_secs_f64() / speed))
                        .enumerate(),
                    Duration::ZERO,
                )
            }
            _ => self.user_by_user(&measurement),
        };
        // Being stopped is told by the measurement's token.
        released.or_else(|error| {
            if matches!(error, BenchError::Interrupted) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn user_by_user(&mut self, measurement: &Measurement) -> Result<(), BenchError> {
        let mut slot = self.slot()?;
        if self.needs_company() {
            for _ in 0..measurement.own_users().unwrap_or(0) {
                self.send_uncounted(Wave::First, None, slot)?;
                slot = self.slot()?;
            }
            // By then the burst of prefills is over, and the users are spread over a request's phases.
            while self.tally(Wave::First).out > 0 && self.needs_company() {
                self.send_uncounted(Wave::Filler, None, slot)?;
                slot = self.slot()?;
            }
        }
        let start = self.now();
        self.open_window(start, None);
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
        while self.tally(Wave::Counted).out > 0 {
            self.sleep_until(self.now() + NAP / 10)?;
        }
        self.open_window(start, Some(self.tally(Wave::Counted).last_end));
        Ok(())
    }

    fn at_rate(&mut self, measurement: &Measurement, rate: f64) -> Result<(), BenchError> {
        let count = schedule::count(&measurement.spec, rate, measurement.conversations);
        let arrivals = |seed| {
            schedule::arrivals(&measurement.spec, rate, seed, count.unwrap_or(1)).enumerate()
        };
        let mut start = Duration::ZERO;
        let mut lead_in = LeadIn::default();
        // Shards decide at the same arrivals, so that theirs go on interleaving.
        let shards = measurement.shard.count.get() as usize;
        for (seq, due) in arrivals(measurement.seeds.prompts.with("lead-in", 0)) {
            if seq % shards == 0 {
                self.sleep_until(due)?;
                let first = self.tally(Wave::First);
                start = due;
                if !self.needs_company()
                    || lead_in.is_over(
                        self.now(),
                        self.out(),
                        (first.out == 0).then_some(first.longest),
                    )
                {
                    break;
                }
            }
            if seq % shards == measurement.shard.index as usize {
                self.sleep_until(due)?;
                let wave = if ((seq / shards) as u64) < FIRST_REQUESTS {
                    Wave::First
                } else {
                    Wave::Filler
                };
                self.send_uncounted(wave, Some(due), self.slot()?)?;
            }
        }

        let length = count
            .map(|count| seconds(count as f64 / rate))
            .or(measurement.spec.duration);
        self.open_window(start, length.map(|length| start + length));
        let mut arrivals = arrivals(measurement.seeds.prompts);
        self.on_schedule(
            &mut arrivals
                .by_ref()
                .take(count.map_or(usize::MAX, |count| count as usize)),
            start,
        )?;

        // Behind a queue that grows, more would only lengthen the wait for the next measurement.
        let most = self.sender.peak_sequences.load(Relaxed) * 3 / 2 + 4;
        for (_, due) in
            arrivals.filter(|&(seq, _)| measurement.shard.sends(seq as u64, measurement.load))
        {
            while self.is_holding(start) && self.now() < start + due {
                self.sleep_until((start + due).min(self.now() + NAP))?;
            }
            let slot = self.slot()?;
            if !self.is_holding(start) || self.out() >= most {
                break;
            }
            self.send_uncounted(Wave::Filler, Some(start + due), slot)?;
        }
        Ok(())
    }

    /// Sends the counted conversations, each at its time after `start`.
    fn on_schedule(
        &mut self,
        times: &mut dyn Iterator<Item = (usize, Duration)>,
        start: Duration,
    ) -> Result<(), BenchError> {
        let measurement = self.sender.measurement.clone();
        let in_time = times.take_while(|&(_, due)| {
            measurement
                .spec
                .duration
                .is_none_or(|duration| due < duration)
        });
        for (_, due) in
            in_time.filter(|&(seq, _)| measurement.shard.sends(seq as u64, measurement.load))
        {
            let Some(ready) = self.counted.next()? else {
                break;
            };
            self.sleep_until(start + due)?;
            self.send(ready, Wave::Counted, Some(start + due), self.slot()?);
        }
        Ok(())
    }

    /// Whether uncounted requests are wanted. They would only prolong a backend's failure.
    fn needs_company(&self) -> bool {
        self.sender.measurement.is_steady() && !self.sender.measurement.streak.lock().is_stuck()
    }

    /// Whether the load must still be kept up. A shard cannot see the others end, so it stays longer.
    fn is_holding(&self, start: Duration) -> bool {
        let counted = self.tally(Wave::Counted);
        let for_other_shards = counted.longest + counted.last_end.saturating_sub(start) / 10;
        let is_shard = self.sender.measurement.shard != Shard::WHOLE;
        self.needs_company()
            && (counted.out > 0 || (is_shard && self.now() < counted.last_end + for_other_shards))
    }

    fn open_window(&self, start: Duration, end: Option<Duration>) {
        let end = end.map_or(Timestamp::MAX, |end| self.sender.timestamp(end.max(start)));
        let window = Window {
            start: self.sender.timestamp(start),
            end,
        };
        *self.sender.window.lock() = self.sender.measurement.is_steady().then_some(window);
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
        waves.lock()[wave as usize].out += 1;
        self.tasks.spawn(async move {
            sender.converse(&ready, due).await;
            let end = || {
                let now = sender.origin.elapsed();
                let tally = &mut waves.lock()[wave as usize];
                *tally = Tally {
                    out: tally.out - 1,
                    longest: tally.longest.max(now - sent),
                    last_end: now,
                };
            };
            // The first wave is over when its users have been spread over their pauses too.
            (wave != Wave::First).then(end);
            if !ready.rest.is_zero() {
                sender
                    .is_draining
                    .run_until_cancelled(tokio::time::sleep(ready.rest))
                    .await;
            }
            (wave == Wave::First).then(end);
            // Last, so that whoever gets the slot sees this one as ended.
            drop(slot);
        });
    }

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

    fn out(&self) -> usize {
        self.waves.lock().iter().map(|tally| tally.out).sum()
    }
}
