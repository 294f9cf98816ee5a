//! Sends a measurement's turns, and hands on the record of each call.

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

use super::counting::Counting;
use super::measurement::{Halt, Measurement, Purpose};
use super::prepared::Prepared;
use super::ready::SessionPlan;
use super::send::{Cancel, Sending};

pub(super) struct Sender {
    pub(super) measurement: Arc<Measurement>,
    pub(super) origin: Instant,
    pub(super) started_at: Timestamp,
    halt: Mutex<Option<Halt>>,
    /// Its end is the end of time until it is known.
    pub(super) window: Mutex<Option<Window>>,
    pub(super) counting: Counting,
    /// Once set, no further uncounted turn is sent.
    pub(super) is_draining: CancellationToken,
    sequences: AtomicUsize,
    pub(super) peak_sequences: AtomicUsize,
}

/// One turn, as it goes out. Times are from the measurement's start.
pub(super) struct Dispatch<'a> {
    pub(super) plan: &'a SessionPlan,
    pub(super) position: usize,
    pub(super) prepared: &'a Prepared,
    pub(super) is_counted: bool,
    /// What its latencies count from.
    pub(super) start: Duration,
    pub(super) lag: Duration,
}

impl Sender {
    pub(super) fn begin(measurement: Arc<Measurement>) -> Self {
        Self {
            is_draining: measurement.stop.child_token(),
            counting: Counting::new(
                measurement
                    .spec
                    .duration
                    .filter(|_| measurement.is_windowed()),
            ),
            measurement,
            origin: Instant::now(),
            started_at: Timestamp::now(),
            halt: Mutex::new(None),
            window: Mutex::new(None),
            sequences: AtomicUsize::new(0),
            peak_sequences: AtomicUsize::new(0),
        }
    }

    /// Where the load is steady. `None` is an end that is not yet known.
    pub(super) fn set_window(&self, start: Duration, end: Option<Duration>) {
        let window = Window {
            start: self.timestamp(start),
            end: end.map_or(Timestamp::MAX, |end| self.timestamp(end.max(start))),
        };
        *self.window.lock() = self.measurement.is_steady().then_some(window);
    }

    fn timestamp(&self, since_origin: Duration) -> Timestamp {
        self.started_at
            .saturating_add(since_origin)
            .unwrap_or(self.started_at)
    }

    /// Why the measurement cannot go on, if it cannot.
    pub(super) fn check(&self) -> Result<(), Halt> {
        if let Some(halt) = self.halt.lock().take() {
            return Err(halt);
        }
        if self.measurement.stop.is_cancelled() {
            return Err(BenchError::Interrupted.into());
        }
        Ok(())
    }

    pub(super) fn stop(&self, halt: impl Into<Halt>) {
        self.halt.lock().get_or_insert(halt.into());
        self.measurement.stop.cancel();
    }

    /// Returns when the reply has ended, with a record for each call.
    pub(super) async fn exchange(&self, turn: &Dispatch<'_>) -> Vec<Record> {
        let Measurement {
            streak,
            ideal_cache,
            ..
        } = &*self.measurement;
        let prefix = turn.prepared.prefix.as_ref();
        let hit = prefix.map(|prefix| ideal_cache.lock().admit(prefix));
        let ticket = streak.lock().begin_request();

        let blank = |call| self.blank_record(turn, call);
        let mut records = self
            .send(turn.prepared, turn.plan.cancel, turn.start, blank)
            .await;

        let worst = records.iter().find(|record| record.error.is_some());
        self.judge(ticket, worst.unwrap_or(&records[0]), turn.is_counted);
        for record in &mut records {
            let tokens = |(prefix, hit)| ideal_cache.lock().tokens(prefix, hit, record);
            record.cached_tokens_possible = prefix.zip(hit).and_then(tokens);
        }
        records
    }

    pub(super) fn hand_on(&self, records: &[Record], is_counted: bool) {
        let window = *self.window.lock();
        for record in records {
            if let Err(error) = (self.measurement.sink)(record, is_counted, window) {
                self.stop(error);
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

    fn blank_record(&self, turn: &Dispatch, call: usize) -> Record {
        let measurement = &self.measurement;
        let Dispatch {
            plan,
            position,
            prepared,
            ..
        } = *turn;
        let (Place::Counted(seq) | Place::Uncounted(seq)) = plan.place;
        let kind = if turn.is_counted { "" } else { "u" };
        let mut id = format!("{}-{kind}{seq}", measurement.label);
        if plan.primes {
            id += "-primer";
        }
        if plan.has_turns || call > 0 {
            id += &format!("-{position}.{call}");
        }

        let served = &prepared.served;
        let mut record = Record::new(
            id,
            &served.backend,
            &served.name,
            self.timestamp(turn.start),
        );
        measurement.load.stamp(&mut record);
        record.round = Some(measurement.round);
        record.seq = Some(seq);
        record.inputs = prepared.inputs;
        record.turn = (plan.has_turns && !plan.primes).then_some(position as u32);
        record.primer = plan.primes;
        record.lag_ms = Some(Record::millis(turn.lag));
        record.cached_tokens_planned = prepared.planned_cache;
        record
    }
}
