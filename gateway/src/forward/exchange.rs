//! One call to one engine, over a pooled connection.

use std::io::Write;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Buf;
use futures::FutureExt;
use paceline_catalog::{Reading, Served, TAIL_PATIENCE, block_in_place_if_large};
use paceline_protocol::{ApiError, Call, ErrorKind, Event, Part, Plan, Reader};
use pingora_core::protocols::http::v1::client::HttpSession;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::inbound::{Attempt, KEY_HEADERS, Outbox};
use super::recorder::{Recorder, Tally};
use crate::budget::Reservation;
use crate::client::{JSON, REQUEST_ID};
use crate::route::cause_of;

/// A call that has this much waiting for the client stops reading until it has been sent.
const OUTBOX_BYTES: usize = 32 << 10;
/// A kept connection that ends this soon was closing as it was taken, so the same engine is worth another try.
const STALE_WITHIN: Duration = Duration::from_millis(250);
pub(super) const STALE_CONNECTION: &str = "stale_connection";

/// What a finished call adds to the reply.
pub(crate) struct FinishedCall {
    pub(crate) part: Part,
    pub(crate) reserved: Reservation,
    pub(crate) prompt_tokens: Option<u32>,
    pub(crate) output_tokens: Option<u32>,
    /// Of a reply that need not be JSON.
    pub(crate) content_type: Option<String>,
}

/// A failure comes with the position of the prompt that it belongs to.
pub(crate) async fn run(
    attempt: &Attempt<'_>,
    served: &Served,
    plan: &Plan,
    number: usize,
    events: Option<&Outbox>,
) -> Result<FinishedCall, (usize, ApiError)> {
    let inbound = attempt.inbound;
    let call = block_in_place_if_large(inbound.body_size, || plan.call(number));
    let mut recorder = Recorder::open(attempt, (plan.call_count() > 1).then_some(number));
    let mut exchange = Exchange {
        attempt,
        call: &call,
        part: Part::new(&call),
        reserved: inbound
            .shared
            .buffered_bytes
            .reserve_up_to(inbound.config().limits.buffered_bytes),
        // The first call's body stands in for the client's, which is counted already.
        body_bytes: if number > 0 { call.body.len() } else { 0 },
        events,
        noted_header: None,
    };

    recorder.follow(&call);
    let result = async {
        let _assigned = (number > 0).then(|| attempt.node.assigned.one());
        exchange.reserved.resize(exchange.body_bytes)?;
        let queued = Instant::now();
        let _slot = attempt.node.slot(inbound.config(), number > 0).await?;
        let (reader, tally) = recorder.sending(&call, queued.elapsed());
        exchange.converse(served, reader, tally).await?;
        if let Some(id) = reader.response_id() {
            inbound.shared.stored_responses.remember(
                id,
                &inbound.model,
                attempt.node.lasting_name(),
            );
        }

        if reader.usage().is_none() {
            Box::pin(served.count_missing_usage(&inbound.request, &call, reader)).await;
            if reader.usage().is_some() {
                inbound.shared.metrics.repaired(served, "usage");
            }
        }
        exchange.part.set_usage(reader.usage().cloned());
        exchange.reserved.resize(exchange.part.buffered())
    };

    let error = result.await.err().map(|error| blame(attempt, error));
    let (prompt_tokens, output_tokens) = recorder.close(error.as_ref());
    match error {
        Some(mut error) => {
            error.retry_after = exchange
                .noted_header
                .filter(|_| error.from_engine && error.status >= 400)
                .map(Into::into);
            Err((call.input, error))
        }
        None => Ok(FinishedCall {
            part: exchange.part,
            reserved: exchange.reserved,
            prompt_tokens,
            output_tokens,
            content_type: exchange.noted_header,
        }),
    }
}

fn blame(attempt: &Attempt, error: ApiError) -> ApiError {
    let mut error = attempt.node.backend.link.without_secrets(error);
    // The client's key was fine; ours was not.
    if error.refuses_key() && !attempt.node.backend.config.forward_client_key {
        error.status = 502;
        error.kind = ErrorKind::Engine;
    }
    // Clients retry a 500, and this one would fail again.
    if error.status == 500 && matches!(error.kind, ErrorKind::Client | ErrorKind::Unsupported) {
        error.status = 400;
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
    /// A refusal's `Retry-After`, or the type of a reply that need not be JSON.
    noted_header: Option<String>,
}

impl Exchange<'_> {
    async fn converse(
        &mut self,
        served: &Served,
        reader: &mut Reader,
        tally: &mut Tally,
    ) -> Result<(), ApiError> {
        let inbound = self.attempt.inbound;
        let timeouts = &self.attempt.inbound.config().timeouts;
        let deadline = pin!(sleep(timeouts.first_token));
        let mut reading = Reading::new(reader, timeouts, deadline);
        let health = &self.attempt.node.health;
        health.request_sent();
        let mut session = reading.head(Box::pin(self.send(served))).await?;
        let status = session.get_status().map_or(502, |status| status.as_u16());
        reading.reader.status(status);
        if status != 200 {
            health.heard_from();
        }

        let is_opaque = status < 300 && inbound.request.endpoint.has_opaque_reply();
        let noted = if is_opaque {
            Some("content-type")
        } else {
            (status >= 400).then_some("retry-after")
        };
        self.noted_header =
            noted.and_then(|name| Some(session.get_header(name)?.to_str().ok()?.to_owned()));
        if is_opaque && let Some(content_type) = &self.noted_header {
            reading.reader.content_type(content_type);
        }

        let mut goes_on = true;
        let mut is_broken = false;
        while goes_on {
            if self
                .events
                .is_some_and(|outbox| outbox.lock().as_bytes().len() > OUTBOX_BYTES)
            {
                tokio::task::yield_now().await;
            }

            let read = session
                .read_body_ref()
                .map(|read| read.inspect_err(|_| is_broken = true).ok()?);
            let sink = |event: Event| self.pass_on(event);
            goes_on = reading.next(read, sink).await?;
            if reading.reader.has_token() || !goes_on {
                health.heard_from();
            }
            tally.catch_up(reading.reader);
            self.account(reading.reader)?;
        }

        // Other replies have an end of their own to show that they are whole.
        if is_broken && is_opaque {
            return Err(ApiError::truncated("the reply broke off"));
        }

        let will_close = served.dialect.quirks.hangs_up && reading.reader.is_done();
        if !is_broken && !will_close {
            self.release(session).await;
        }
        Ok(())
    }

    fn pass_on(&mut self, event: Event) -> Result<(), ApiError> {
        let Some(outbox) = self.events else {
            return Ok(());
        };
        let mut outgoing = outbox.lock();
        let Some(bytes) = event.as_bytes() else {
            return self
                .part
                .push(&self.attempt.inbound.reply, event, &mut outgoing.events);
        };
        outgoing.bytes.extend_from_slice(bytes);
        outgoing.content_type.clone_from(&self.noted_header);
        Ok(())
    }

    fn account(&mut self, reader: &Reader) -> Result<(), ApiError> {
        self.attempt
            .inbound
            .config()
            .limits
            .reply()
            .check_reply_size(self.part.buffered())?;
        self.reserved
            .resize(self.body_bytes + reader.buffered().max(self.part.buffered()))
    }

    /// Sends the call, once, and reads the head of its reply.
    async fn send(&self, served: &Served) -> Result<HttpSession, ApiError> {
        let Attempt {
            inbound,
            node,
            retry,
            ..
        } = self.attempt;

        // The other kept connections of an engine that has restarted are as dead as the first.
        let kept = (*retry == 0).then(|| node.pool.take()).flatten();
        let taken_at = kept.is_some().then(Instant::now);
        let mut stream = match kept {
            Some(stream) => stream,
            // Boxed, or every open stream would carry the space for a TLS handshake.
            None => {
                Box::pin(node.pool.connect(
                    &node.backend.link,
                    &inbound.fleet.connector,
                    inbound.config().timeouts.connect,
                ))
                .await?
            }
        };

        let body = inbound
            .verbatim
            .as_ref()
            .map_or([&self.call.body[..], &[], &[]], |verbatim| {
                verbatim.with_model(&served.upstream)
            });

        // pingora would send the head by itself, which costs both sides a system call and a wake-up.
        let written = async {
            let head = self.head(body.iter().map(|piece| piece.len()).sum());
            stream
                .write_all_buf(&mut Buf::chain(&head[..], body[0]).chain(body[1]).chain(body[2]))
                .await?;
            stream.flush().await
        };

        // An engine may refuse a body and close before it has read all; its reason is worth reading.
        let _ = written.await;
        let mut session = HttpSession::new(stream);
        let cause = loop {
            match session.read_response().await {
                Ok(_)
                    if session
                        .get_status()
                        .is_some_and(|status| status.is_informational()) => {}
                Ok(_) => return Ok(session),
                Err(error) => break cause_of(&error),
            }
        };

        let mut error =
            ApiError::unreachable(format!("the connection ended before a reply: {cause}"));
        if taken_at.is_some_and(|at| at.elapsed() < STALE_WITHIN) {
            STALE_CONNECTION.clone_into(&mut error.code);
        }
        Err(error)
    }

    /// Every value in it has been parsed as a URL or a header's value, so none can hold a line break.
    fn head(&self, length: usize) -> Vec<u8> {
        let inbound = self.attempt.inbound;
        let backend = &self.attempt.node.backend;
        let (method, path, content_type) = match &inbound.verbatim {
            Some(verbatim) => (
                verbatim.method.as_str(),
                &*verbatim.path,
                &*verbatim.content_type,
            ),
            None => ("POST", self.call.wire.path(), JSON),
        };

        let mut head = Vec::with_capacity(320);
        let _ = write!(
            head,
            "{method} {} HTTP/1.1\r\nhost: {}\r\ncontent-type: {content_type}\r\ncontent-length: {length}\r\n{REQUEST_ID}: {}\r\nvia: ",
            backend.link.path(path),
            backend.link.base().authority(),
            inbound.request_id,
        );
        let hops = inbound.headers.iter().filter(|(name, _)| *name == "via");
        let own = backend.link.headers();
        for (_, earlier) in hops {
            head.extend([earlier.as_bytes(), b", "].concat());
        }

        let _ = write!(head, "1.1 {}\r\n", inbound.shared.name);
        let may_pass = |name: &str| {
            if KEY_HEADERS.contains(&name) {
                backend.config.forward_client_key
            } else {
                name != "via" && !own.contains_key(name)
            }
        };
        let carried = inbound
            .headers
            .iter()
            .filter(|(name, _)| may_pass(name))
            .map(|(name, value)| (*name, value));
        let own = own.iter().map(|(name, value)| (name.as_str(), value));

        // A key that the client sends, where it may, stands in place of ours.
        let is_carried = |name: &str| carried.clone().any(|(theirs, _)| theirs == name);
        let own = own.filter(|(name, _)| !is_carried(name));
        for (name, value) in carried.clone().chain(own) {
            head.extend([name.as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        head
    }

    async fn release(&self, mut session: HttpSession) {
        let pool = self.attempt.node.pool.clone();
        let is_read = session.is_body_done();
        let releasing = Box::pin(async move { pool.give_back(session).await });
        if is_read {
            releasing.await;
        } else {
            tokio::spawn(timeout(TAIL_PATIENCE, releasing));
        }
    }
}
