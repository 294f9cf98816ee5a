//! One call to one engine, over a pooled connection.

use std::time::{Duration, Instant};

use http::header;
use paceline_catalog::{POOL_IDLE, Served};
use paceline_protocol::{ApiError, Call, Part, Plan, Reader};
use pingora_http::RequestHeader;
use tokio::sync::mpsc;
use tokio::time::{timeout, timeout_at};

use crate::budget::Held;
use crate::client::{JSON, REQUEST_ID};
use crate::forward::Attempt;
use crate::job::KEY_HEADERS;
use crate::ledger::Ledger;
use crate::node::{Connection, cause_of};
use crate::routes::aside_if_large;

/// How long to wait for the end of the body after `[DONE]`, in order to reuse the connection.
const TAIL_PATIENCE: Duration = Duration::from_secs(1);
const MAX_STALE_CONNECTIONS: usize = 3;

/// What a finished call adds to the reply.
pub(crate) struct Share {
    pub(crate) part: Part,
    pub(crate) held: Held,
    pub(crate) prompt_tokens: Option<u32>,
    pub(crate) output_tokens: Option<u32>,
}

/// A failure comes with the position of the prompt that it belongs to.
pub(crate) async fn run(
    attempt: &Attempt<'_>,
    served: &Served,
    plan: &Plan,
    number: usize,
    events: Option<&mpsc::Sender<String>>,
) -> Result<Share, (usize, ApiError)> {
    let job = attempt.job;
    let call = aside_if_large(job.body_size, || plan.call(number));
    let mut ledger = Ledger::open(attempt, Some(number).filter(|_| plan.call_count() > 1));
    let mut exchange = Exchange {
        attempt,
        call: &call,
        part: Part::new(&call),
        held: job.shared.buffered_bytes.holder(job.config().limits.buffered_bytes),
        // The first call's body stands in for the client's, which is counted already.
        body_bytes: if number > 0 { call.body.len() } else { 0 },
        events,
    };
    ledger.follow(&call);
    let result = async {
        let _assigned = (number > 0).then(|| attempt.node.assigned.one());
        exchange.held.resize(exchange.body_bytes)?;
        let queued = Instant::now();
        let _slot = attempt.node.slot(job.config(), number > 0).await?;
        let reader = ledger.sending(&call, queued.elapsed());
        exchange.converse(reader).await?;
        if reader.usage().is_none() {
            Box::pin(served.count_missing_usage(&job.request, &call, reader)).await;
            reader.usage().inspect(|_| job.shared.metrics.repaired(served, "usage"));
        }
        exchange.part.set_usage(reader.usage().cloned());
        exchange.held.resize(exchange.part.buffered())
    };
    let error = result.await.err().map(|error| blame(attempt, error));
    let (prompt_tokens, output_tokens) = ledger.close(error.as_ref());
    match error {
        Some(error) => Err((call.input, error)),
        None => Ok(Share { part: exchange.part, held: exchange.held, prompt_tokens, output_tokens }),
    }
}

fn blame(attempt: &Attempt, mut error: ApiError) -> ApiError {
    // The client's key was fine; ours was not.
    if matches!(error.status, 401 | 403) && !attempt.node.backend.config.forward_client_key {
        error.status = 502;
    }
    error.within(format_args!("backend `{}`", attempt.node.name()))
}

struct Exchange<'a> {
    attempt: &'a Attempt<'a>,
    call: &'a Call,
    part: Part,
    held: Held,
    body_bytes: usize,
    /// `None` for a mirror, whose output goes nowhere.
    events: Option<&'a mpsc::Sender<String>>,
}

impl Exchange<'_> {
    async fn converse(&mut self, reader: &mut Reader) -> Result<(), ApiError> {
        let (job, timeouts) = (self.attempt.job, self.attempt.job.config().timeouts);
        let first_token_due = tokio::time::Instant::now() + timeouts.first_token;
        let mut connection = timeout_at(first_token_due, Box::pin(self.send()))
            .await
            .map_err(|_| timeouts.expired(false))??;
        reader.status(connection.session.get_status().map_or(502, |status| status.as_u16()));
        loop {
            let read = timeouts
                .for_next_read(reader.has_token(), first_token_due, connection.session.read_body_ref())
                .await?;
            let (now, is_broken, mut text) = (Instant::now(), read.is_err(), String::new());
            let bytes = read.unwrap_or(None);
            let is_over = bytes.is_none();
            let sink = |event: paceline_protocol::Event| match self.events {
                Some(_) => self.part.push(&job.reply, event, &mut text),
                None => Ok(()),
            };
            let fed = match bytes {
                Some(bytes) => reader.feed(bytes, now, sink),
                None => aside_if_large(reader.buffered(), || reader.end(now, sink)),
            };
            // What came before a failure still belongs to the client.
            if let Some(events) = self.events.filter(|_| !text.is_empty()) {
                events.send(text).await.map_err(|_| ApiError::cancelled())?;
            }
            fed?;
            self.account(reader)?;
            if is_over || reader.is_done() {
                if !is_broken {
                    self.release(connection).await;
                }
                return if is_over { Ok(()) } else { reader.end(now, |_| Ok(())) };
            }
        }
    }

    fn account(&mut self, reader: &Reader) -> Result<(), ApiError> {
        self.attempt.job.config().limits.reply().check_reply_size(self.part.buffered())?;
        self.held.resize(self.body_bytes + reader.buffered().max(self.part.buffered()))
    }

    /// Sends the call and reads the head of its reply.
    async fn send(&self) -> Result<Connection, ApiError> {
        let Attempt { job, node, .. } = self.attempt;
        let mut stale = 0;
        loop {
            let mut connection = node.connect(&job.setup.connector, job.config().timeouts.connect).await?;
            let session = &mut connection.session;
            let written = async {
                session.write_request_header(Box::new(self.head()?)).await?;
                session.write_body(&self.call.body).await?;
                session.finish_body().await
            };
            // An engine may refuse a body and close before it has read all; its reason is worth reading.
            let _ = written.await;
            let error = loop {
                match session.read_response().await {
                    Ok(_) if session.get_status().is_some_and(|status| status.is_informational()) => {}
                    Ok(_) => return Ok(connection),
                    Err(error) => break error,
                }
            };
            stale += 1;
            if !connection.reused || stale > MAX_STALE_CONNECTIONS {
                return Err(ApiError::unreachable(format!(
                    "the connection ended before a reply: {}",
                    cause_of(&error)
                )));
            }
        }
    }

    fn head(&self) -> pingora_core::Result<RequestHeader> {
        let (job, backend) = (self.attempt.job, &self.attempt.node.backend);
        let mut head =
            RequestHeader::build("POST", backend.link.path(self.call.wire.path()).as_bytes(), Some(8))?;
        head.insert_header(header::HOST, backend.link.base().authority())?;
        head.insert_header(header::CONTENT_TYPE, JSON)?;
        head.insert_header(header::CONTENT_LENGTH, self.call.body.len())?;
        head.insert_header(REQUEST_ID, &job.request_id)?;
        if let Some(key) = backend.link.authorization() {
            head.insert_header(header::AUTHORIZATION, key)?;
        }
        for (name, value) in job
            .headers
            .iter()
            .filter(|(name, _)| backend.config.forward_client_key || !KEY_HEADERS.contains(name))
        {
            head.insert_header(*name, value)?;
        }
        Ok(head)
    }

    async fn release(&self, Connection { mut session, peer, .. }: Connection) {
        let (connector, is_read) = (self.attempt.job.setup.connector.clone(), session.is_body_done());
        let releasing = Box::pin(async move {
            while let Ok(Some(_)) = session.read_body_ref().await {}
            if session.is_body_done() {
                connector.release_http_session(session, &*peer, Some(POOL_IDLE)).await;
            }
        });
        if is_read {
            releasing.await;
        } else {
            tokio::spawn(timeout(TAIL_PATIENCE, releasing));
        }
    }
}
