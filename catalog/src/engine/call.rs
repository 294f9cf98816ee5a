//! Sends a call straight to an engine, as the bench does. The gateway has connections of its own.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use paceline_protocol::{
    ApiError, Call, Endpoint, Engine, ErrorKind, Event, Object, Part, Reader, Reply, ReplyLimits,
    Request, RequestLimits, SESSION_HEADERS,
};
use reqwest::Method;
use reqwest::header::{CONNECTION, CONTENT_TYPE};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::backend::Served;
use super::quotes;
use super::reading::{Reading, TAIL_PATIENCE};
use crate::{Timeouts, network_error};

/// What a bench puts in a request unasked, for a server of unknown kind.
const ADDED_FIELDS: [&str; 7] = [
    "ignore_eos",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "stream_options",
    "max_tokens",
];

impl Served {
    /// The whole reply that a client of the gateway would get, but with the engine's own logprobs.
    #[doc(hidden)]
    pub async fn ask(
        &self,
        endpoint: Endpoint,
        body: &Value,
        timeouts: &Timeouts,
    ) -> Result<Value, ApiError> {
        let text = body.to_string();
        let limits = RequestLimits::default();
        let no_defaults = Object::default();
        let request = Request::new(
            endpoint,
            Request::open(text.as_bytes(), &limits)?.0,
            &no_defaults,
            &limits,
        )?;

        let plan = self.fit(&request, false).await?.plan;
        let reply = Reply::new(&request, "", &self.name, 0).keeping_logprobs();
        let mut parts = Vec::new();
        for call in (0..plan.call_count()).map(|number| plan.call(number)) {
            let (reader, mut part) = loop {
                let mut reader = Reader::new(&call, Instant::now(), ReplyLimits::default());
                let mut part = Part::new(&call);
                let omitted = self.omitted_fields().len();
                match self
                    .send(&call, &mut reader, timeouts, false, |event| {
                        part.push(&reply, event, &mut String::new())
                    })
                    .await
                {
                    Err(error) if self.omits_after(&error, omitted, |_| true) => {}
                    result => break result.map(|()| (reader, part))?,
                }
            };
            part.set_usage(reader.usage().cloned());
            parts.push(part);
        }

        let unreadable = |error| {
            ApiError::new(
                502,
                "bad_reply",
                format!("the reply cannot be read: {error}"),
            )
        };
        serde_json::from_str(&reply.finish(parts))
            .map_err(|error| unreadable(error).with_kind(ErrorKind::BadReply))
    }

    /// Fields that make it always pick the likeliest token. Engines' defaults differ.
    #[doc(hidden)]
    pub fn greedy_settings(&self) -> serde_json::Map<String, Value> {
        let mut settings: serde_json::Map<_, _> =
            serde_json::from_str(self.dialect.quirks.neutral_sampling).unwrap_or_default();
        let standard = [
            ("temperature", 0),
            ("top_p", 1),
            ("frequency_penalty", 0),
            ("presence_penalty", 0),
        ];
        settings.extend(standard.map(|(key, value)| (key.to_owned(), value.into())));
        settings
    }

    /// Takes note of a refusal that names a field which we add, and `may_omit`. Returns whether to send again,
    /// a call that went out when `omitted` fields were known.
    #[doc(hidden)]
    pub fn omits_after(
        &self,
        error: &ApiError,
        omitted: usize,
        may_omit: impl Fn(&str) -> bool,
    ) -> bool {
        if !error.from_engine
            || !matches!(error.status, 400 | 422)
            || self.dialect.engine != Engine::Openai
        {
            return false;
        }

        let words = || {
            error
                .message
                .split(|character: char| !character.is_alphanumeric() && character != '_')
                .chain(error.param.as_deref())
        };

        // One that only finds the length too large has no newer name to offer.
        let is_named = |field: &str| {
            words().any(|word| word == field)
                && (field != "max_tokens" || error.message.contains("support"))
        };
        for field in ADDED_FIELDS
            .into_iter()
            .filter(|field| is_named(field) && may_omit(field))
        {
            let before = self.omitted.rcu(|all| {
                all.iter()
                    .copied()
                    .filter(|omitted| *omitted != field)
                    .chain([field])
                    .collect::<Vec<_>>()
            });
            if !before.contains(&field) {
                tracing::warn!(
                    backend = self.backend,
                    "it refuses `{field}`, which is left out from now on"
                );
            }
        }
        self.omitted_fields().len() > omitted
    }

    #[doc(hidden)]
    pub fn omitted_fields(&self) -> Arc<Vec<&'static str>> {
        self.omitted.load_full()
    }

    fn without_omitted(&self, call: &Call) -> reqwest::Body {
        let omitted = self.omitted.load();
        let parse = || Object::parse(str::from_utf8(&call.body).ok()?).ok();
        let Some(mut body) = (!omitted.is_empty()).then(parse).flatten() else {
            return call.body.clone().into();
        };
        for &field in omitted.iter() {
            body.rename(
                field,
                (field == "max_tokens").then_some("max_completion_tokens"),
            );
        }
        body.to_json().into()
    }

    /// With `leaves_early`, it hangs up at the first token.
    #[doc(hidden)]
    pub async fn send(
        &self,
        call: &Call,
        reader: &mut Reader,
        timeouts: &Timeouts,
        leaves_early: bool,
        sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let result = self
            .converse(call, reader, timeouts, leaves_early, sink)
            .await;
        result.map_err(|error| {
            let mut error = self.link.without_secrets(error);
            if error.from_engine && !error.refuses_key() {
                error.message = quotes::strike(&error.message, &call.body);
            }
            error
        })
    }

    async fn converse(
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

        if let Some(session) = call.session {
            for name in SESSION_HEADERS {
                request = request.header(name, format!("{session:016x}"));
            }
        }
        let sending = request
            .header(CONTENT_TYPE, "application/json")
            .body(self.without_omitted(call))
            .send();
        let mut response = reading
            .head(async { sending.await.map_err(|error| network_error(&error)) })
            .await?;
        reading.reader.status(response.status().as_u16());
        while reading
            .next(async { response.chunk().await.ok()? }, &mut sink)
            .await?
        {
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
