//! Sends a call straight to an engine, as the bench does. The gateway has connections of its own.

use std::pin::pin;
use std::time::Instant;

use paceline_protocol::{
    ApiError, Call, Endpoint, ErrorKind, Event, Object, Part, Reader, Reply, ReplyLimits, Request,
    RequestLimits,
};
use reqwest::Method;
use reqwest::header::{CONNECTION, CONTENT_TYPE};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::backend::Served;
use super::reading::{Reading, TAIL_PATIENCE};
use crate::{Timeouts, network_error};

impl Served {
    /// The whole reply that a client of the gateway would get.
    #[doc(hidden)]
    pub async fn ask(
        &self,
        endpoint: Endpoint,
        body: &Value,
        timeouts: &Timeouts,
    ) -> Result<Value, ApiError> {
        let (text, limits, no_defaults) = (body.to_string(), RequestLimits::default(), Object::default());
        let request =
            Request::new(endpoint, Request::open(text.as_bytes(), &limits)?.0, &no_defaults, &limits)?;
        let (plan, reply) = (self.fit(&request, false).await?.plan, Reply::new(&request, "", &self.name, 0));
        let mut parts = Vec::new();
        for call in (0..plan.call_count()).map(|number| plan.call(number)) {
            let (mut reader, mut part) =
                (Reader::new(&call, Instant::now(), ReplyLimits::default()), Part::new(&call));
            self.send(&call, &mut reader, timeouts, false, |event| {
                part.push(&reply, event, &mut String::new())
            })
            .await?;
            part.set_usage(reader.usage().cloned());
            parts.push(part);
        }
        let unreadable =
            |error| ApiError::new(502, "bad_reply", format!("the reply cannot be read: {error}"));
        serde_json::from_str(&reply.finish(parts))
            .map_err(|error| unreadable(error).with_kind(ErrorKind::BadReply))
    }

    /// Fields that make it always pick the likeliest token. Engines' defaults differ.
    #[doc(hidden)]
    pub fn greedy_settings(&self) -> serde_json::Map<String, Value> {
        let mut settings: serde_json::Map<_, _> =
            serde_json::from_str(self.dialect.quirks.neutral_sampling).unwrap_or_default();
        let standard = [("temperature", 0), ("top_p", 1), ("frequency_penalty", 0), ("presence_penalty", 0)];
        settings.extend(standard.map(|(key, value)| (key.to_owned(), value.into())));
        settings
    }

    /// With `leaves_early`, it hangs up at the first token.
    #[doc(hidden)]
    pub async fn send(
        &self,
        call: &Call,
        reader: &mut Reader,
        timeouts: &Timeouts,
        leaves_early: bool,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let deadline = pin!(sleep(timeouts.first_token));
        let mut reading = Reading::new(reader, timeouts, deadline);
        let mut request = self.link.request(Method::POST, call.wire.path());
        // The next request could take the connection before we see it close, and be counted as failed.
        if self.dialect.quirks.hangs_up {
            request = request.header(CONNECTION, "close");
        }
        let sending = request.header(CONTENT_TYPE, "application/json").body(call.body.clone()).send();
        let mut response =
            reading.head(async { sending.await.map_err(|error| network_error(&error)) }).await?;
        reading.reader.status(response.status().as_u16());
        while reading.next(async { response.chunk().await.ok()? }, &mut sink).await? {
            if leaves_early && reading.reader.has_token() {
                return Err(ApiError::cancelled());
            }
        }
        if reading.reader.is_done() {
            tokio::spawn(timeout(TAIL_PATIENCE, response.bytes()));
        }
        Ok(())
    }
}
