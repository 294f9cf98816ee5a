//! One call to one engine, over a pooled connection.

use std::io::Write;
use std::pin::pin;
use std::time::Instant;

use bytes::Buf;
use futures::FutureExt;
use paceline_catalog::{Reading, Served, TAIL_PATIENCE, block_in_place_if_large};
use paceline_protocol::{ApiError, Call, ErrorKind, Event, Part, Plan, Reader};
use pingora_core::protocols::http::v1::client::HttpSession;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::job::{Attempt, KEY_HEADERS, Outbox};
use super::recorder::Recorder;
use crate::budget::Reservation;
use crate::client::{JSON, REQUEST_ID};
use crate::route::cause_of;

/// A call that has this much waiting for the client stops reading until it has been sent.
const OUTBOX_BYTES: usize = 32 << 10;
const MAX_STALE_CONNECTIONS: usize = 3;

/// What a finished call adds to the reply.
pub(crate) struct FinishedCall {
    pub(crate) part: Part,
    pub(crate) reserved: Reservation,
    pub(crate) prompt_tokens: Option<u32>,
    pub(crate) output_tokens: Option<u32>,
}

/// A failure comes with the position of the prompt that it belongs to.
pub(crate) async fn run(
    attempt: &Attempt<'_>,
    served: &Served,
    plan: &Plan,
    number: usize,
    events: Option<&Outbox>,
) -> Result<FinishedCall, (usize, ApiError)> {
    let job = attempt.job;
    let call = block_in_place_if_large(job.body_size, || plan.call(number));
    let mut recorder = Recorder::open(attempt, Some(number).filter(|_| plan.call_count() > 1));
    let mut exchange = Exchange {
        attempt,
        call: &call,
        part: Part::new(&call),
        reserved: job.shared.buffered_bytes.reserve_up_to(job.config().limits.buffered_bytes),
        // The first call's body stands in for the client's, which is counted already.
        body_bytes: if number > 0 { call.body.len() } else { 0 },
        events,
    };
    recorder.follow(&call);
    let result = async {
        let _assigned = (number > 0).then(|| attempt.node.assigned.one());
        exchange.reserved.resize(exchange.body_bytes)?;
        let queued = Instant::now();
        let _slot = attempt.node.slot(job.config(), number > 0).await?;
        let reader = recorder.sending(&call, queued.elapsed());
        exchange.converse(served, reader).await?;
        if reader.usage().is_none() {
            Box::pin(served.count_missing_usage(&job.request, &call, reader)).await;
            reader.usage().inspect(|_| job.shared.metrics.repaired(served, "usage"));
        }
        exchange.part.set_usage(reader.usage().cloned());
        exchange.reserved.resize(exchange.part.buffered())
    };
    let error = result.await.err().map(|error| blame(attempt, error));
    let (prompt_tokens, output_tokens) = recorder.close(error.as_ref());
    match error {
        Some(error) => Err((call.input, error)),
        None => Ok(FinishedCall {
            part: exchange.part,
            reserved: exchange.reserved,
            prompt_tokens,
            output_tokens,
        }),
    }
}

fn blame(attempt: &Attempt, mut error: ApiError) -> ApiError {
    // The client's key was fine; ours was not.
    if matches!(error.status, 401 | 403) && !attempt.node.backend.config.forward_client_key {
        (error.status, error.kind) = (502, ErrorKind::Engine);
    }
    error.within(format_args!("backend `{}`", attempt.node.name()))
}

struct Exchange<'a> {
    attempt: &'a Attempt<'a>,
    call: &'a Call,
    part: Part,
    reserved: Reservation,
    body_bytes: usize,
    /// `None` for a mirror, whose output goes nowhere.
    events: Option<&'a Outbox>,
}

impl Exchange<'_> {
    async fn converse(&mut self, served: &Served, reader: &mut Reader) -> Result<(), ApiError> {
        let (job, timeouts) = (self.attempt.job, &self.attempt.job.config().timeouts);
        let deadline = pin!(sleep(timeouts.first_token));
        let mut reading = Reading::new(reader, timeouts, deadline);
        let mut session = reading.head(Box::pin(self.send())).await?;
        reading.reader.status(session.get_status().map_or(502, |status| status.as_u16()));
        let (mut goes_on, mut is_broken) = (true, false);
        while goes_on {
            if self.events.is_some_and(|outbox| outbox.lock().len() > OUTBOX_BYTES) {
                tokio::task::yield_now().await;
            }
            let read = session.read_body_ref().map(|read| read.inspect_err(|_| is_broken = true).ok()?);
            let sink = |event: Event| match self.events {
                Some(outbox) => self.part.push(&job.reply, event, &mut outbox.lock()),
                None => Ok(()),
            };
            goes_on = reading.next(read, sink).await?;
            self.account(reading.reader)?;
        }
        let will_close = served.dialect.quirks.hangs_up && reading.reader.is_done();
        if !is_broken && !will_close {
            self.release(session).await;
        }
        Ok(())
    }

    fn account(&mut self, reader: &Reader) -> Result<(), ApiError> {
        self.attempt.job.config().limits.reply().check_reply_size(self.part.buffered())?;
        self.reserved.resize(self.body_bytes + reader.buffered().max(self.part.buffered()))
    }

    /// Sends the call and reads the head of its reply.
    async fn send(&self) -> Result<HttpSession, ApiError> {
        let Attempt { job, node, .. } = self.attempt;
        let mut stale = 0;
        loop {
            let kept = (stale < MAX_STALE_CONNECTIONS).then(|| node.pool.take()).flatten();
            let is_new = kept.is_none();
            let mut stream = match kept {
                Some(stream) => stream,
                // Boxed, or every open stream would carry the space for a TLS handshake.
                None => {
                    Box::pin(node.pool.connect(
                        &node.backend.link,
                        &job.fleet.connector,
                        job.config().timeouts.connect,
                    ))
                    .await?
                }
            };
            // pingora would send the head by itself, which costs both sides a system call and a wake-up.
            let written = async {
                stream.write_all_buf(&mut Buf::chain(&self.head()[..], &self.call.body[..])).await?;
                stream.flush().await
            };
            // An engine may refuse a body and close before it has read all; its reason is worth reading.
            let _ = written.await;
            let mut session = HttpSession::new(stream);
            let error = loop {
                match session.read_response().await {
                    Ok(_) if session.get_status().is_some_and(|status| status.is_informational()) => {}
                    Ok(_) => return Ok(session),
                    Err(error) => break error,
                }
            };
            if is_new {
                return Err(ApiError::unreachable(format!(
                    "the connection ended before a reply: {}",
                    cause_of(&error)
                )));
            }
            stale += 1;
        }
    }

    /// Every value in it has been parsed as a URL or a header's value, so none can hold a line break.
    fn head(&self) -> Vec<u8> {
        let (job, backend) = (self.attempt.job, &self.attempt.node.backend);
        let mut head = Vec::with_capacity(256);
        let _ = write!(
            head,
            "POST {} HTTP/1.1\r\nhost: {}\r\ncontent-type: {JSON}\r\ncontent-length: {}\r\n{REQUEST_ID}: {}\r\n",
            backend.link.path(self.call.wire.path()),
            backend.link.base().authority(),
            self.call.body.len(),
            job.request_id,
        );
        let may_pass = |name: &&str| backend.config.forward_client_key || !KEY_HEADERS.contains(name);
        let carried =
            job.headers.iter().filter(|(name, _)| may_pass(name)).map(|(name, value)| (*name, value));
        let has_clients_key = carried.clone().any(|(name, _)| name == "authorization");
        let own_key = backend.link.authorization().filter(|_| !has_clients_key);
        for (name, value) in carried.chain(own_key.map(|key| ("authorization", key))) {
            head.extend([name.as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        head
    }

    async fn release(&self, mut session: HttpSession) {
        let (pool, is_read) = (self.attempt.node.pool.clone(), session.is_body_done());
        let releasing = Box::pin(async move { pool.give_back(session).await });
        if is_read {
            releasing.await;
        } else {
            tokio::spawn(timeout(TAIL_PATIENCE, releasing));
        }
    }
}
