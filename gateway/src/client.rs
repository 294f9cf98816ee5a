//! The client's side of one request: its body in, and a whole or streamed reply out.

use std::time::Duration;

use http::header::{self, HeaderName, HeaderValue};
use http::{HeaderMap, Version};
use paceline_catalog::{Config, Timeouts};
use paceline_protocol::ApiError;
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::time::timeout;

use crate::budget::Reservation;

pub(crate) const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";
pub(crate) const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 200;
/// Closing on a client that is still sending resets the connection before it has read the refusal.
const LINGER: Duration = Duration::from_secs(5);

pub(crate) struct Client {
    session: HttpSession,
    timeouts: Timeouts,
    /// Ours, and unique.
    pub(crate) id: String,
    /// The client's own, or else `id`.
    pub(crate) request_id: String,
    pub(crate) reply_headers: HeaderMap,
    /// The name of its key.
    pub(crate) key: Option<String>,
    /// Of a stream that is not our own events.
    pub(crate) stream_type: Option<String>,
    streaming: bool,
    has_events: bool,
    gone: bool,
}

impl Client {
    pub(crate) fn new(mut session: HttpSession, config: &Config) -> Self {
        session.set_write_timeout(Some(config.timeouts.client_read));
        let id = format!("{:024x}", rand::random::<u128>() >> 32);
        let given = session
            .get_header(REQUEST_ID)
            .and_then(|value| value.to_str().ok());
        let request_id = given
            .filter(|given| (1..=MAX_REQUEST_ID_BYTES).contains(&given.len()))
            .unwrap_or(&id)
            .to_owned();
        let mut client = Self {
            session,
            timeouts: config.timeouts,
            id,
            request_id,
            reply_headers: HeaderMap::new(),
            key: None,
            stream_type: None,
            streaming: false,
            has_events: false,
            gone: false,
        };
        client.set_header(REQUEST_ID, client.request_id.clone());
        client.allow_origin(&config.cors_origins);
        client
    }

    /// For a request whose head could not be parsed.
    pub(crate) async fn refuse_unread(mut session: HttpSession, error: &ApiError) {
        session.set_server_keepalive(None);
        let _ = write_whole(
            &mut session,
            error.status,
            &HeaderMap::new(),
            JSON,
            error.to_json().as_bytes(),
        )
        .await;
    }

    pub(crate) fn head(&self) -> &RequestHeader {
        self.session.req_header()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.session.get_header(name)?.as_bytes()).ok()
    }

    pub(crate) fn set_header(&mut self, name: &'static str, value: impl Into<String>) {
        if let Ok(value) = HeaderValue::try_from(value.into()) {
            self.reply_headers
                .insert(HeaderName::from_static(name), value);
        }
    }

    /// `reserved` grows with the bytes that have really arrived, not with those that were promised.
    pub(crate) async fn read_body(
        &mut self,
        limit: usize,
        reserved: &mut Reservation,
    ) -> Result<Vec<u8>, ApiError> {
        let too_large = || {
            ApiError::new(
                413,
                "body_too_large",
                format!("the body is larger than the limit of {limit} bytes"),
            )
        };
        let declared = self
            .header("content-length")
            .and_then(|length| length.parse().ok())
            .unwrap_or(0);
        if declared > limit {
            return Err(too_large());
        }

        if self
            .header("content-encoding")
            .is_some_and(|encoding| !encoding.eq_ignore_ascii_case("identity"))
        {
            return Err(ApiError::new(
                415,
                "unsupported_encoding",
                "a compressed body is not supported",
            ));
        }

        reserved.check_room(declared)?;
        let patience = self.timeouts.body;
        let waits = self
            .header("expect")
            .is_some_and(|expectation| expectation.eq_ignore_ascii_case("100-continue"));
        let broken = |_| {
            ApiError::new(
                400,
                "invalid_http",
                "the body broke off, or its framing is not valid HTTP",
            )
        };

        let reading = async {
            if waits {
                self.session
                    .write_continue_response()
                    .await
                    .map_err(broken)?;
            }

            // Reserved memory is not resident until the bytes come.
            let mut body = Vec::with_capacity(declared);
            while let Some(bytes) = self.session.read_body_bytes().await.map_err(broken)? {
                if body.len() + bytes.len() > limit {
                    return Err(too_large());
                }
                reserved.resize(body.len() + bytes.len())?;
                body.extend_from_slice(&bytes);
            }
            Ok(body)
        };

        let late = || {
            ApiError::new(
                408,
                "request_timeout",
                format!("the body did not arrive within {patience:?}"),
            )
        };
        timeout(patience, reading)
            .await
            .unwrap_or_else(|_| Err(late()))
    }

    /// Resolves when the client hangs up. Only for use after the body has been read.
    pub(crate) async fn left(&mut self) -> ApiError {
        let _ = self.session.read_body_or_idle(true).await;
        self.gone = true;
        ApiError::cancelled()
    }

    /// Whether any of the reply has gone out, after which nothing can be tried again.
    pub(crate) fn has_events(&self) -> bool {
        self.has_events
    }

    /// A comment, for proxies that cut a silent connection.
    pub(crate) async fn keep_alive(&mut self) -> Result<(), ApiError> {
        let had_events = self.has_events;
        self.send(b": keep-alive\n\n")
            .await
            .map(|()| self.has_events = had_events)
    }

    /// Whether the head has gone out, after which a failure is an event.
    pub(crate) fn is_streaming(&self) -> bool {
        self.streaming
    }

    pub(crate) async fn respond(&mut self, status: u16, content_type: &str, body: &[u8]) {
        self.gone = self.gone
            || write_whole(
                &mut self.session,
                status,
                &self.reply_headers,
                content_type,
                body,
            )
            .await
            .is_err();
    }

    pub(crate) async fn fail(&mut self, error: &ApiError) {
        if let Some(wait) = &error.retry_after {
            self.set_header("retry-after", &**wait);
        } else if error.status == 429 {
            self.reply_headers
                .entry(header::RETRY_AFTER)
                .or_insert(HeaderValue::from(1));
        }
        let is_anthropic = self.head().uri.path().starts_with("/v1/messages");
        let body = if is_anthropic {
            error.to_anthropic_json()
        } else {
            error.to_json()
        };
        self.respond(error.status, JSON, body.as_bytes()).await;
    }

    /// Sends events at once; the first call sends the head too.
    pub(crate) async fn send(&mut self, events: &[u8]) -> Result<(), ApiError> {
        self.has_events = true;
        let sending = async {
            if !std::mem::replace(&mut self.streaming, true) {
                let content_type = self.stream_type.as_deref().unwrap_or(EVENTS);
                let mut head = response_head(200, &self.reply_headers, content_type)?;
                head.insert_header(header::CACHE_CONTROL, "no-cache")?;
                // Keeps an nginx in front of us from holding events back.
                head.insert_header("x-accel-buffering", "no")?;
                match self.session.req_header().version {
                    Version::HTTP_11 => head.insert_header(header::TRANSFER_ENCODING, "chunked")?,
                    _ => self.session.set_server_keepalive(None),
                }
                self.session.write_response_header(Box::new(head)).await?;
            }

            if !events.is_empty() {
                self.session.write_body(events).await?;
            }
            Ok::<_, pingora_core::BError>(())
        };

        self.gone = self.gone || sending.await.is_err();
        if self.gone {
            Err(ApiError::cancelled())
        } else {
            Ok(())
        }
    }

    pub(crate) async fn end_stream(&mut self, last_events: &str) {
        self.gone = self.send(last_events.as_bytes()).await.is_err()
            || self.session.finish_body().await.is_err();
    }

    /// A stream of sound has no room for an error, so it is left without its end.
    pub(crate) async fn fail_stream(&mut self, error_event: &str) {
        if self
            .stream_type
            .as_ref()
            .is_none_or(|it| it.starts_with(EVENTS))
        {
            self.end_stream(error_event).await;
        } else {
            self.gone = true;
        }
    }

    /// The connection, if it can carry another request.
    pub(crate) async fn reuse(mut self) -> Option<Stream> {
        if self.gone {
            return None;
        }
        if !self.session.is_body_done() {
            self.session.shutdown().await;
            let _ = timeout(LINGER, self.session.drain_request_body()).await;
            return None;
        }
        Some(self.session.reuse().await.ok()??.into_parts().0)
    }

    fn allow_origin(&mut self, allowed: &[String]) {
        if !allowed.is_empty() {
            self.set_header("vary", "origin");
        }
        let is_allowed = |origin: &&str| {
            allowed.iter().any(|entry| {
                entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(origin)
            })
        };
        if let Some(origin) = self.header("origin").filter(is_allowed).map(str::to_owned) {
            self.set_header("access-control-allow-origin", origin);
            self.set_header("access-control-expose-headers", "*");
        }
    }
}

fn response_head(
    status: u16,
    headers: &HeaderMap,
    content_type: &str,
) -> pingora_core::Result<ResponseHeader> {
    let mut head = ResponseHeader::build_no_case(status, Some(headers.len() + 6))?;
    head.insert_header(header::CONTENT_TYPE, content_type)?;
    headers
        .iter()
        .try_for_each(|(name, value)| head.insert_header(name, value))?;
    Ok(head)
}

async fn write_whole(
    session: &mut HttpSession,
    status: u16,
    headers: &HeaderMap,
    content_type: &str,
    body: &[u8],
) -> pingora_core::Result<()> {
    let mut head = response_head(status, headers, content_type)?;
    head.set_content_length(body.len())?;
    session.write_response_header(Box::new(head)).await?;
    // In pieces, so that the write timeout measures a stalled client rather than a large reply.
    for piece in body.chunks(256 << 10) {
        session.write_body(piece).await?;
    }
    session.finish_body().await.map(drop)
}
