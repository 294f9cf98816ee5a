//! Runs a trial: releases each conversation when a user is free or it is due.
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

use super::flight::Flight;
use super::lead_in::{FIRST_REQUESTS, LeadIn};
use super::schedule::{self, seconds};
use super::scrape::Scraper;
use super::supply::{Ready, Supply};
use super::trial::{Finished, Halt, Purpose, Trial};

/// The longest that the releasing thread goes without looking for Ctrl-C.
const NAP: Duration = Duration::from_millis(20);

pub(super) async fn run(trial: Trial) -> Result<Finished, Halt> {
    let trial = Arc::new(trial);
    let (counted, uncounted) = tokio::join!(Supply::counted(&trial), Supply::uncounted(&trial));
    trial
        .stop
        .run_until_cancelled(tokio::time::sleep(
            trial.starts_in().saturating_sub(5 * NAP),
        ))
        .await;
    // Every shard would see the same engine.
    let is_watched = trial.shard.index == 0 && trial.purpose == Purpose::Measure;
    let scraper = if is_watched {
        Scraper::start(&trial.contender.served.link).await
    } else {
        None
    };
    trial
        .stop
        .run_until_cancelled(tokio::time::sleep(trial.starts_in()))
        .await;

    let flight = Arc::new(Flight::begin(trial.clone()));
    let tasks = TaskTracker::new();
    let over = CancellationToken::new();
    let slots = trial
        .load
        .concurrency
        .map_or(Semaphore::MAX_PERMITS, |all| trial.shard.streams(all));
    let pacer = Pacer {
        flight: flight.clone(),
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
            flight.stop(halt);
        }
        flight.is_draining.cancel();
        tasks.close();
        tasks.wait().await;
        over.cancel();
    };
    // An engine takes a while to notice a client that has left.
    let is_alone = trial.shard == Shard::WHOLE && trial.spec.cancel == 0.0;
    let our_peak = || is_alone.then(|| flight.peak_sequences.load(Relaxed));
    let metering = async {
        if is_watched {
            Readings::take(&trial.contender.backend, trial.process, &over).await
        } else {
            Default::default()
        }
    };
    let (engine, readings, ()) = tokio::join!(
        async { Some(scraper?.watch(&over, our_peak).await) },
        metering,
        sending
    );
    let window = *flight.window.lock();
    match flight.halt.lock().take() {
        Some(halt) => Err(halt),
        None if trial.stop.is_cancelled() => Err(BenchError::Interrupted.into()),
        None => Ok(Finished {
            started_at: flight.started_at,
            engine,
            window,
            resources: resources(&trial, &readings, window),
        }),
    }
}

/// Over the time that throughput is counted for.
fn resources(trial: &Trial, readings: &Readings, window: Option<Window>) -> Resources {
    let usage = readings.usage(window.map(|window| window.start..window.end));
    Resources {
        ready_s: trial.process.map(|engine| engine.ready_in.as_secs_f64()),
        peak_memory_mib: usage.peak_memory_mib,
        cpu_cores: usage.cpu_cores,
        power_watts: usage.power_watts,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Wave {
    /// The uncounted conversations that open a trial.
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
    flight: Arc<Flight>,
    tasks: TaskTracker,
    slots: Arc<Semaphore>,
    counted: Supply,
    uncounted: Supply,
    waves: Arc<Mutex<[Tally; 3]>>,
}

impl Pacer {
    fn release_all(mut self) -> Result<(), BenchError> {
        let trial = self.flight.trial.clone();
        let released = match (trial.load.rate, trial.load.replay) {
            (Some(rate), _) => self.at_rate(&trial, rate),
            (_, Some(speed)) => {
                let times = (0..).map_while(|row| trial.workload.arrival(row));
                self.on_schedule(
                    &mut times
                        .map(|at| seconds(at.as_secs_f64() / speed))
                        .enumerate(),
                    Duration::ZERO,
                )
            }
            _ => self.user_by_user(&trial),
        };
        // Being stopped is told by the trial's token.
        released.or_else(|error| {
            if matches!(error, BenchError::Interrupted) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn user_by_user(&mut self, trial: &Trial) -> Result<(), BenchError> {
        let mut slot = self.slot()?;
        if self.needs_company() {
            for _ in 0..trial.own_users().unwrap_or(0) {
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
        while trial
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

    fn at_rate(&mut self, trial: &Trial, rate: f64) -> Result<(), BenchError> {
        let count = schedule::count(&trial.spec, rate, trial.conversations);
        let arrivals =
            |seed| schedule::arrivals(&trial.spec, rate, seed, count.unwrap_or(1)).enumerate();
        let mut start = Duration::ZERO;
        let mut lead_in = LeadIn::default();
        // Shards decide at the same arrivals, so that theirs go on interleaving.
        let shards = trial.shard.count.get() as usize;
        for (seq, due) in arrivals(trial.seeds.prompts.with("lead-in", 0)) {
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
            if seq % shards == trial.shard.index as usize {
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
            .or(trial.spec.duration);
        self.open_window(start, length.map(|length| start + length));
        let mut arrivals = arrivals(trial.seeds.prompts);
        self.on_schedule(
            &mut arrivals
                .by_ref()
                .take(count.map_or(usize::MAX, |count| count as usize)),
            start,
        )?;

        // Behind a queue that grows, more would only lengthen the wait for the next turn.
        let most = self.flight.peak_sequences.load(Relaxed) * 3 / 2 + 4;
        for (_, due) in arrivals.filter(|&(seq, _)| trial.shard.sends(seq as u64, trial.load)) {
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
        let trial = self.flight.trial.clone();
        let in_time =
            times.take_while(|&(_, due)| trial.spec.duration.is_none_or(|duration| due < duration));
        for (_, due) in in_time.filter(|&(seq, _)| trial.shard.sends(seq as u64, trial.load)) {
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
        self.flight.trial.is_steady() && !self.flight.trial.streak.lock().is_stuck()
    }

    /// Whether the load must still be kept up. A shard cannot see the others end, so it stays longer.
    fn is_holding(&self, start: Duration) -> bool {
        let counted = self.tally(Wave::Counted);
        let for_other_shards = counted.longest + counted.last_end.saturating_sub(start) / 10;
        let is_shard = self.flight.trial.shard != Shard::WHOLE;
        self.needs_company()
            && (counted.out > 0 || (is_shard && self.now() < counted.last_end + for_other_shards))
    }

    fn open_window(&self, start: Duration, end: Option<Duration>) {
        let end = end.map_or(Timestamp::MAX, |end| self.flight.timestamp(end.max(start)));
        let window = Window {
            start: self.flight.timestamp(start),
            end,
        };
        *self.flight.window.lock() = self.flight.trial.is_steady().then_some(window);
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
        let flight = self.flight.clone();
        let waves = self.waves.clone();
        let sent = self.now();
        waves.lock()[wave as usize].out += 1;
        self.tasks.spawn(async move {
            flight.converse(&ready, due).await;
            let end = || {
                let now = flight.origin.elapsed();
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
                flight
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
        let stop = &self.flight.trial.stop;
        let acquiring = self.slots.clone().acquire_owned();
        let slot = Handle::current().block_on(stop.run_until_cancelled(acquiring));
        slot.and_then(Result::ok).ok_or(BenchError::Interrupted)
    }

    fn sleep_until(&self, due: Duration) -> Result<(), BenchError> {
        while !self.flight.trial.stop.is_cancelled() {
            let Some(wait) = due.checked_sub(self.now()) else {
                return Ok(());
            };
            std::thread::sleep(wait.min(NAP));
        }
        Err(BenchError::Interrupted)
    }

    fn now(&self) -> Duration {
        self.flight.origin.elapsed()
    }

    fn tally(&self, wave: Wave) -> Tally {
        self.waves.lock()[wave as usize]
    }

    fn out(&self) -> usize {
        self.waves.lock().iter().map(|tally| tally.out).sum()
    }
}
