//! One backend's turn in one round.
//!
//! A thread builds requests ahead of time, another releases each when it is due, and a task per
//! conversation sends it. So nothing is built on the timed path, and no reply can hold up the
//! schedule. The releasing thread sleeps on the OS clock, which is finer than tokio's millisecond.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use paceline_catalog::Config;
use paceline_protocol::{Load, Record};
use parking_lot::Mutex;
use rand::Rng;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::contender::{Contender, Prepared};
use super::schedule;
use super::scrape::Scraper;
use super::send::{Cancel, Sending};
use crate::BenchError;
use crate::profile::LoadSpec;
use crate::store::{EngineLoad, Shard};
use crate::workload::{Seed, Workload};

/// Requests are built ahead until they fill this; each counts as at least a thousandth of it.
const LOOKAHEAD_BYTES: usize = 16 << 20;
/// The longest that the releasing thread goes without looking for Ctrl-C.
const NAP: Duration = Duration::from_millis(50);
/// Without it, a closed loop on a dead engine would fill the disk with refusals.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub(crate) type Sink = dyn Fn(&Record) -> Result<(), BenchError> + Send + Sync;

pub(crate) struct Turn {
    pub(crate) contender: Arc<Contender>,
    pub(crate) workload: Arc<Workload>,
    pub(crate) config: Arc<Config>,
    pub(crate) spec: LoadSpec,
    pub(crate) load: Load,
    pub(crate) round: u32,
    pub(crate) shard: Shard,
    pub(crate) starts_at: Option<Timestamp>,
    pub(crate) seed: Seed,
    pub(crate) first_row: u64,
    pub(crate) conversations: Option<u64>,
    /// Opens the id of each record.
    pub(crate) label: String,
    pub(crate) sink: Arc<Sink>,
    /// This turn's own; cancelled on Ctrl-C, and on a failure of ours.
    pub(crate) stop: CancellationToken,
}

struct Conversation {
    seq: u64,
    due: Option<Duration>,
    turns: Vec<Prepared>,
    cancel: Cancel,
}

type Ahead = (Conversation, OwnedSemaphorePermit);

struct Running {
    turn: Turn,
    failure: Mutex<Option<BenchError>>,
}

impl Turn {
    /// Returns when the turn began, and what the engine's own metrics showed.
    pub(crate) async fn run(self) -> Result<(Timestamp, Option<EngineLoad>), BenchError> {
        let running = Arc::new(Running { turn: self, failure: Mutex::new(None) });
        let ((ready, built), (filled, is_filled)) = (mpsc::unbounded_channel(), oneshot::channel());
        let builder = running.clone();
        let building = tokio::task::spawn_blocking(move || {
            builder.note(Handle::current().block_on(builder.turn.build(ready, filled)))
        });
        // Dropped without a word if everything fitted.
        let _ = is_filled.await;

        let (over, link) = (CancellationToken::new(), &running.turn.contender.backend.link);
        // Every shard would see the same engine.
        let scraper = if running.turn.shard.index == 0 { Scraper::start(link).await } else { None };
        running.turn.stop.run_until_cancelled(tokio::time::sleep(running.turn.starts_in())).await;
        let started_at = Timestamp::now();
        let sending = async {
            let releaser = running.clone();
            if let Ok(tasks) = tokio::task::spawn_blocking(move || releaser.release(built)).await {
                tasks.close();
                tasks.wait().await;
            }
            over.cancel();
        };
        let (engine_load, ()) = tokio::join!(async { Some(scraper?.watch(&over).await) }, sending);
        building.await.map_err(|error| BenchError::Failed(error.to_string()))?;
        match running.failure.lock().take() {
            Some(failure) => Err(failure),
            None if running.turn.stop.is_cancelled() => Err(BenchError::Interrupted),
            None => Ok((started_at, engine_load)),
        }
    }

    pub(crate) fn starts_in(&self) -> Duration {
        self.starts_at.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok()).unwrap_or_default()
    }

    async fn build(
        &self,
        ready: mpsc::UnboundedSender<Ahead>,
        filled: oneshot::Sender<()>,
    ) -> Result<(), BenchError> {
        let (room, mut filled) = (Arc::new(Semaphore::new(LOOKAHEAD_BYTES)), Some(filled));
        let times = schedule::due_times(&self.spec, self.load, self.seed, |row| self.workload.arrival(row));
        let in_time =
            times.take_while(|due| due.zip(self.spec.duration).is_none_or(|(due, duration)| due < duration));
        let all = (0..self.conversations.unwrap_or(u64::MAX)).zip(in_time);
        for (seq, due) in all.filter(|&(seq, _)| self.shard.sends(seq, self.load)) {
            let mut turns = Vec::new();
            for turn in self.workload.conversation(self.seed, self.first_row, seq, self.contender.form())? {
                turns.push(self.contender.prepare(turn, &self.workload.spec, rand::random()).await);
            }
            let cancel = match self.seed.with("cancel", seq).rng().random_bool(self.spec.cancel) {
                true => self.spec.cancel_after.map_or(Cancel::AtFirstToken, Cancel::After),
                false => Cancel::Never,
            };
            let bytes: usize =
                turns.iter().flat_map(|turn| turn.calls.iter().flatten()).map(|call| call.body.len()).sum();
            let cost = bytes.clamp(LOOKAHEAD_BYTES / 1000, LOOKAHEAD_BYTES);
            if room.available_permits() < cost {
                filled.take();
            }
            let Some(Ok(space)) =
                self.stop.run_until_cancelled(room.clone().acquire_many_owned(cost as u32)).await
            else {
                break;
            };
            if ready.send((Conversation { seq, due, turns, cancel }, space)).is_err() {
                break;
            }
        }
        Ok(())
    }
}

impl Running {
    fn note(&self, result: Result<(), BenchError>) {
        if let Err(failure) = result {
            self.failure.lock().get_or_insert(failure);
            self.turn.stop.cancel();
        }
    }

    fn release(self: Arc<Self>, mut built: mpsc::UnboundedReceiver<Ahead>) -> TaskTracker {
        let (turn, tasks) = (&self.turn, TaskTracker::new());
        let slots = Arc::new(Semaphore::new(
            turn.load.concurrency.map_or(Semaphore::MAX_PERMITS, |all| turn.shard.streams(all)),
        ));
        let origin = (Instant::now(), Timestamp::now());
        while let Some((conversation, _space)) = built.blocking_recv() {
            while let Some(wait) = conversation.due.and_then(|due| due.checked_sub(origin.0.elapsed()))
                && !turn.stop.is_cancelled()
            {
                std::thread::sleep(wait.min(NAP));
            }
            let Some(Ok(slot)) =
                Handle::current().block_on(turn.stop.run_until_cancelled(slots.clone().acquire_owned()))
            else {
                break;
            };
            if conversation.due.is_none()
                && turn.spec.duration.is_some_and(|duration| origin.0.elapsed() >= duration)
            {
                break;
            }
            let running = self.clone();
            tasks.spawn(async move {
                running.converse(conversation, origin).await;
                drop(slot);
            });
        }
        tasks
    }

    async fn converse(&self, conversation: Conversation, origin: (Instant, Timestamp)) {
        let Conversation { seq, due, turns, cancel } = conversation;
        let (turn, stop) = (&self.turn, self.turn.stop.child_token());
        for (position, prepared) in turns.iter().enumerate() {
            if position > 0
                && stop.run_until_cancelled(tokio::time::sleep(turn.workload.spec.think_time)).await.is_none()
            {
                return;
            }
            let sent = Instant::now();
            let start = due.filter(|_| position == 0).map_or(sent, |due| origin.0 + due);
            let blank = |call: usize| {
                let suffix =
                    if turns.len() > 1 || call > 0 { format!("-{position}.{call}") } else { String::new() };
                let (id, served) = (format!("{}-{seq}{suffix}", turn.label), &turn.contender.served);
                let mut record = Record::new(
                    id,
                    &served.backend,
                    &served.name,
                    origin.1.saturating_add(start - origin.0).unwrap_or(origin.1),
                );
                (record.load, record.round, record.seq) = (Some(turn.load), Some(turn.round), Some(seq));
                record.turn = (turns.len() > 1).then_some(position as u32);
                record.lag_ms = Some(Record::millis(sent - start));
                record.cached_tokens_planned = prepared.planned_cache;
                record
            };
            let records = match &prepared.calls {
                Ok(calls) => {
                    let sends = calls.iter().enumerate().map(async |(number, call)| {
                        let mut record = blank(number);
                        let sending = Sending {
                            contender: &turn.contender,
                            config: &turn.config,
                            prepared,
                            call,
                            cancel,
                        };
                        sending.run(start, &mut record, stop.cancelled()).await;
                        record
                    });
                    futures::future::join_all(sends.collect::<Vec<_>>()).await
                }
                Err(refusal) => {
                    let mut record = blank(0);
                    record.fail(refusal);
                    vec![record]
                }
            };
            self.note(records.iter().try_for_each(&*turn.sink));
            if turn.conversations.is_none()
                && due.is_none()
                && records.iter().any(|record| record.error.is_some() && record.ttft_ms.is_none())
            {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}
