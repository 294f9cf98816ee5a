//! Sends a measurement's conversations turn by turn, and hands on the record of each call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use paceline_protocol::{ErrorKind, Record};
use paceline_run::BenchError;
use paceline_run::store::Window;
use paceline_workload::Place;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::lookahead::Ready;
use super::measurement::{Halt, Measurement, Purpose};
use super::prepared::Prepared;
use super::send::{Cancel, Sending};

/// Without it, a closed loop on a dead engine would fill the disk with refusals.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub(super) struct ConversationSender {
    pub(super) measurement: Arc<Measurement>,
    pub(super) origin: Instant,
    pub(super) started_at: Timestamp,
    pub(super) halt: Mutex<Option<Halt>>,
    /// Its end is the end of time until it is known.
    pub(super) window: Mutex<Option<Window>>,
    /// Once set, uncounted conversations send no further turn.
    pub(super) is_draining: CancellationToken,
    sequences: AtomicUsize,
    pub(super) peak_sequences: AtomicUsize,
}

impl ConversationSender {
    pub(super) fn begin(measurement: Arc<Measurement>) -> Self {
        Self {
            is_draining: measurement.stop.child_token(),
            measurement,
            origin: Instant::now(),
            started_at: Timestamp::now(),
            halt: Mutex::new(None),
            window: Mutex::new(None),
            sequences: AtomicUsize::new(0),
            peak_sequences: AtomicUsize::new(0),
        }
    }

    pub(super) fn timestamp(&self, since_origin: Duration) -> Timestamp {
        self.started_at
            .saturating_add(since_origin)
            .unwrap_or(self.started_at)
    }

    pub(super) fn stop(&self, halt: impl Into<Halt>) {
        self.halt.lock().get_or_insert(halt.into());
        self.measurement.stop.cancel();
    }

    /// Sends each turn once the one before it has ended. `due` is when the first turn should have been sent, under a schedule.
    pub(super) async fn converse(&self, ready: &Ready, due: Option<Duration>) {
        let measurement = &self.measurement;
        let is_counted = matches!(ready.place, Place::Counted(_));
        let leaves = if is_counted || measurement.purpose != Purpose::Measure {
            &measurement.stop
        } else {
            &self.is_draining
        };
        for (position, prepared) in ready.turns.iter().enumerate() {
            if position > 0 {
                let think_time = measurement.workload.spec.think_time;
                let pause = tokio::time::sleep(prepared.pause.unwrap_or(think_time));
                if leaves.run_until_cancelled(pause).await.is_none() {
                    return;
                }
            }

            let sent = self.origin.elapsed();
            let start = due.filter(|_| position == 0).unwrap_or(sent);
            let blank = |call| self.blank_record(ready, position, call, start, sent);
            let ticket = measurement.streak.lock().begin_request();
            let records = self.send(prepared, ready.cancel, start, blank).await;
            let worst = records
                .iter()
                .find(|record| record.error.is_some())
                .unwrap_or(&records[0]);
            self.judge(ticket, worst, is_counted);
            let window = *self.window.lock();
            for record in &records {
                if let Err(error) = (measurement.sink)(record, is_counted, window) {
                    self.stop(error);
                }
            }

            let is_endless = measurement.conversations.is_none() || !is_counted;
            if is_endless && due.is_none() && worst.error.is_some() && worst.ttft_ms.is_none() {
                measurement.pause(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    /// A record for each call, of which there is at least one.
    async fn send(
        &self,
        prepared: &Prepared,
        cancel: Cancel,
        start: Duration,
        blank: impl Fn(usize) -> Record,
    ) -> Vec<Record> {
        let calls = match &prepared.calls {
            Ok(calls) => calls,
            Err(refusal) => {
                let mut record = blank(0);
                record.fail(refusal);
                return vec![record];
            }
        };
        let measurement = &self.measurement;
        let choices = prepared
            .request
            .as_ref()
            .map_or(1, |request| request.choices());
        let sequences = self.sequences.fetch_add(choices, Relaxed) + choices;
        self.peak_sequences.fetch_max(sequences, Relaxed);

        // Its own token, so that streams do not contend for one lock.
        let stop = measurement.stop.child_token();
        let sends = calls.iter().enumerate().map(async |(number, call)| {
            let mut record = blank(number);
            let sending = Sending {
                config: &measurement.config,
                extra: &measurement.workload.spec.extra,
                prepared,
                call,
                cancel,
            };
            sending
                .run(self.origin + start, &mut record, stop.cancelled())
                .await;
            record
        });
        let records = futures::future::join_all(sends.collect::<Vec<_>>()).await;
        self.sequences.fetch_sub(choices, Relaxed);
        records
    }

    /// Stops the measurement if this machine is at fault, or if the backend keeps failing.
    fn judge(&self, ticket: u64, record: &Record, is_counted: bool) {
        let mut streak = self.measurement.streak.lock();
        let gives_up = streak.end_request(ticket, record, is_counted);
        let ends_the_warm_up = self.measurement.purpose != Purpose::Measure
            && record.error_kind == Some(ErrorKind::Timeout)
            && streak.is_failing();

        if record.error_kind == Some(ErrorKind::Local) {
            self.stop(BenchError::Failed(format!(
                "{}. That is no failure of `{}`: raise `ulimit -n`, or lower the load",
                record.error.as_deref().unwrap_or_default(),
                record.backend
            )));
        } else if gives_up || ends_the_warm_up {
            self.stop(Halt::BackendFailing);
        }
    }

    fn blank_record(
        &self,
        ready: &Ready,
        position: usize,
        call: usize,
        start: Duration,
        sent: Duration,
    ) -> Record {
        let measurement = &self.measurement;
        let has_turns = ready.turns.len() > 1;
        let (kind, seq) = match ready.place {
            Place::Counted(seq) => ("", seq),
            Place::Uncounted(number) => ("u", number),
        };
        let suffix = if has_turns || call > 0 {
            format!("-{position}.{call}")
        } else {
            String::new()
        };
        let id = format!("{}-{kind}{seq}{suffix}", measurement.label);
        let served = &ready.turns[position].served;
        let mut record = Record::new(id, &served.backend, &served.name, self.timestamp(start));
        measurement.load.stamp(&mut record);
        record.round = Some(measurement.round);
        record.seq = Some(seq);
        record.inputs = ready.turns[position].inputs;
        record.turn = has_turns.then_some(position as u32);
        record.lag_ms = Some(Record::millis(sent.saturating_sub(start)));
        record.cached_tokens_planned = ready.turns[position].planned_cache;
        record
    }
}
