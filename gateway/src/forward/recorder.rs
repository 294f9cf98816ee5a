//! The guard that leaves a record of every upstream request, however it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_protocol::{ApiError, Call, ErrorKind, Reader, Record};

use super::inbound::Attempt;
use crate::observe::Series;

pub(crate) struct Recorder<'a> {
    attempt: &'a Attempt<'a>,
    series: Arc<Series>,
    /// Taken when it is written.
    record: Option<Record>,
    reader: Option<Reader>,
    tally: Tally,
}

/// Passes a call's tokens on to its backend's meter as they arrive.
pub(crate) struct Tally {
    series: Arc<Series>,
    counted: u32,
}

impl Tally {
    pub(crate) fn catch_up(&mut self, reader: &Reader) {
        let fresh = reader.token_events().saturating_sub(self.counted);
        if fresh > 0 {
            self.counted += fresh;
            self.series.output.lock().count(fresh, Instant::now());
        }
    }
}

impl<'a> Recorder<'a> {
    /// `call` numbers the calls of a request that has several.
    pub(crate) fn open(attempt: &'a Attempt, call: Option<usize>) -> Self {
        let Attempt {
            inbound,
            node,
            retry,
            is_mirror,
            began,
        } = *attempt;
        let suffixes = [
            call.map(|call| format!(".{call}")),
            (retry > 0).then(|| format!(".retry{retry}")),
            is_mirror.then(|| format!(".{}", node.name())),
        ];
        let id = suffixes
            .into_iter()
            .flatten()
            .fold(inbound.id.clone(), |id, suffix| id + &suffix);
        let started_at = inbound
            .received_at
            .saturating_add(began - inbound.received)
            .unwrap_or(inbound.received_at);
        let mut record = Record::new(id, node.name(), &inbound.model, started_at);
        record.request_id = Some(inbound.request_id.clone());
        record.key = inbound.key.clone();
        record.endpoint = Some(inbound.request.endpoint.path().into());
        record.retry = (retry > 0).then_some(retry);
        record.mirror = is_mirror;
        let series = inbound
            .shared
            .metrics
            .series(node.name(), &inbound.model, is_mirror);
        Self {
            attempt,
            tally: Tally {
                series: series.clone(),
                counted: 0,
            },
            series,
            record: Some(record),
            reader: None,
        }
    }

    pub(crate) fn follow(&mut self, call: &Call) {
        if let Some(record) = &mut self.record {
            record.prompt_tokens_sent = call.prompt_tokens_sent;
            record.output_tokens_asked = call.output_tokens_asked;
        }
    }

    /// The call has left the queue. The reader lives here so that a cancelled call keeps its times.
    pub(crate) fn sending(&mut self, call: &Call, queued: Duration) -> (&mut Reader, &mut Tally) {
        let inbound = self.attempt.inbound;
        self.series.in_flight.inc();
        self.series.queue.observe(queued.as_secs_f64());
        if let Some(record) = &mut self.record {
            record.queue_ms = Some(Record::millis(inbound.received.elapsed()));
        }
        let reader = Reader::new(call, self.attempt.began, inbound.config().limits.reply());
        (self.reader.insert(reader), &mut self.tally)
    }

    /// Returns the prompt and output token counts.
    pub(crate) fn close(&mut self, error: Option<&ApiError>) -> (Option<u32>, Option<u32>) {
        let Some(mut record) = self.record.take() else {
            return (None, None);
        };

        let Attempt {
            inbound,
            node,
            began,
            ..
        } = self.attempt;
        record.e2e_ms = Some(Record::millis(began.elapsed()));
        if let Some(reader) = &mut self.reader {
            let now = Instant::now();
            self.tally.catch_up(reader);
            reader.write_to(&mut record, now);
            if let Some(true_count) = record.output_tokens {
                let mut output = self.series.output.lock();
                output.settle(self.tally.counted, true_count, *began, now);
            }
            self.series.in_flight.dec();
        }

        match error {
            None => node.health.request_succeeded(),
            Some(error) => {
                record.fail(error);
                if error.from_engine {
                    // An engine's own words often quote the prompt.
                    let verb = if error.kind.blames_backend() {
                        "failed"
                    } else {
                        "refused the request"
                    };
                    record.error = Some(format!(
                        "backend `{}` {verb} with status {}",
                        node.name(),
                        error.status
                    ));
                }

                let was_left_waiting = error.kind == ErrorKind::Cancelled
                    && self
                        .reader
                        .as_ref()
                        .is_some_and(|reader| !reader.has_token());
                let config = &inbound.config().health;
                if error.kind.blames_backend() {
                    node.health.request_failed(
                        config,
                        &inbound.model,
                        record.error.as_deref().unwrap_or_default(),
                    );
                } else if was_left_waiting && inbound.fleet.is_hung(node) {
                    node.health.request_failed(
                        config,
                        &inbound.model,
                        "it answers nothing, while other backends do",
                    );
                }
            }
        }

        inbound.shared.metrics.count_for_key(&record);
        self.series.observe(&record);
        inbound
            .shared
            .request_log
            .write(|| serde_json::to_string(&record).unwrap_or_default());
        let counts = (record.prompt_tokens, record.output_tokens);
        inbound.shared.metrics.remember(record);
        counts
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        if self.record.is_some() {
            self.close(Some(&ApiError::cancelled()));
        }
    }
}
