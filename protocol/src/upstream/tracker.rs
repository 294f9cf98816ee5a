//! Follows a reply's events: which carry tokens, what they count, and whether all choices finished.

use std::time::Instant;

use serde_json::Value;

use super::pace::Output;
use super::stopwatch::Stopwatch;
use super::{Chunk, Event, Piece, Stencil, Usage};
use crate::json::{Object, string_body};
use crate::{ApiError, Call, Endpoint, Record, Wire};

/// Text is kept only to count or compare it, and a stream may flow for ever.
const MAX_KEPT_TEXT_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Default)]
struct Progress {
    has_begun: bool,
    finished: bool,
    escaped_text: String,
}

#[derive(Debug)]
pub(super) struct Tracker {
    pub(super) wire: Wire,
    pub(super) expects_stream: bool,
    /// Of a reply that may be anything.
    pub(super) expects_json: bool,
    pub(super) stopwatch: Stopwatch,
    pub(super) usage: Option<Usage>,
    pub(super) done: bool,
    pub(super) events: u64,
    pub(super) response_id: Option<Box<str>>,
    /// The tokens that speculation drafted, and those of them that were accepted.
    pub(super) drafts: Option<(u32, u32)>,
    choices: Vec<Progress>,
    /// The choice of the first event with a token, and how much text it brought.
    opening: Option<(usize, usize)>,
    shows_reasoning: bool,
    has_phrase: bool,
    kept_text_bytes: usize,
    /// Of the last event, if it carried a token of text and nothing else to take note of.
    stencil: Option<Stencil>,
}

impl Tracker {
    pub(super) fn new(call: &Call, start: Instant) -> Self {
        Self {
            wire: call.wire,
            expects_stream: call.stream,
            expects_json: false,
            stopwatch: Stopwatch::new(start, call.choices),
            usage: None,
            done: false,
            events: 0,
            response_id: None,
            drafts: None,
            opening: None,
            shows_reasoning: false,
            has_phrase: false,
            choices: vec![Progress::default(); call.choices],
            kept_text_bytes: 0,
            stencil: None,
        }
    }

    pub(super) fn event(
        &mut self,
        name: &str,
        data: &str,
        now: Instant,
        sink: impl FnOnce(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        if self.done {
            return Ok(());
        }
        if name == "error" {
            return Err(ApiError::from_engine(200, data.as_bytes()));
        }
        self.events += u64::from(name != "ping");

        // AI Toolkit spells it `[DONE ]`.
        self.done = data.starts_with("[DONE");
        let piece = match self.passes_through() {
            true if self.done => Some(Piece::Verbatim { name, data }),
            true => {
                self.newer_api_event(data, now)?;
                Some(Piece::Verbatim { name, data })
            }
            // Some servers send keep-alives as named events.
            false if self.done || name == "ping" => None,
            false => Some(self.streamed(data, now)?),
        };

        if self.done {
            self.stopwatch.stop(now);
        }
        piece.map_or(Ok(()), |piece| sink(Event(piece)))
    }

    pub(super) fn whole(
        &mut self,
        text: &str,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        if self.wire == Wire::OllamaGenerate {
            return serde_json::Deserializer::from_str(text)
                .into_iter::<Object>()
                .try_for_each(|line| {
                    let line = checked(line)?;
                    sink(Event(Piece::Chunk(self.chunk(line, None)?)))
                });
        }
        if matches!(self.wire, Wire::OpenAi(endpoint) if endpoint.has_opaque_reply()) {
            let parsed = serde_json::from_str::<serde::de::IgnoredAny>(text);
            if self.expects_json && parsed.is_err_and(|error| error.is_eof()) {
                return Err(ApiError::truncated(
                    "the reply broke off in the middle of its JSON",
                ));
            }
            self.choices[0].finished = true;
            return sink(Event(Piece::Opaque(text)));
        }

        // sglang gives its ranking as a bare list.
        let wrapped = (self.wire == Wire::OpenAi(Endpoint::Rerank) && text.starts_with('['))
            .then(|| format!(r#"{{"results":{text}}}"#));
        let body = parse(wrapped.as_deref().unwrap_or(text))?;
        if !self.passes_through() {
            let chunk = self.chunk(body, None)?;
            self.check_complete()
                .map_err(|_| ApiError::bad_reply("the reply lacks a choice that was asked for"))?;
            return sink(Event(Piece::Chunk(chunk)));
        }

        if matches!(self.wire, Wire::OpenAi(endpoint) if !endpoint.generates()) {
            self.usage = body.raw("usage").and_then(Usage::parse);
        } else {
            self.take_note_of(&body);
        }
        self.choices[0].finished = true;
        sink(Event(Piece::Body(body)))
    }

    pub(super) fn check_complete(&self) -> Result<(), ApiError> {
        if self.choices.iter().all(|choice| choice.finished) {
            return Ok(());
        }
        Err(ApiError::truncated(
            "the reply broke off with no finish reason",
        ))
    }

    pub(super) fn texts(&self) -> Option<Vec<String>> {
        let unescape =
            |choice: &Progress| serde_json::from_str(&format!("\"{}\"", choice.escaped_text)).ok();
        let kept = !self.passes_through() && self.kept_text_bytes <= MAX_KEPT_TEXT_BYTES;
        kept.then(|| self.choices.iter().map(unescape).collect())?
    }

    pub(super) fn write_times(&mut self, record: &mut Record, now: Instant) {
        let hidden = self
            .usage
            .as_ref()
            .and_then(Usage::reasoning)
            .filter(|_| !self.shows_reasoning);
        let (choice, bytes) = self.opening.unwrap_or_default();
        let output = Output {
            tokens: record
                .output_tokens
                .unwrap_or(0)
                .saturating_sub(hidden.unwrap_or(0)),
            texts: self
                .choices
                .iter()
                .map(|choice| choice.escaped_text.as_str())
                .collect(),
            opening: &self.choices[choice].escaped_text[..bytes],
            has_phrase: self.has_phrase,
        };
        self.stopwatch.write_to(record, &output, now);
    }

    fn passes_through(&self) -> bool {
        matches!(self.wire, Wire::OpenAi(endpoint) if !endpoint.has_choices())
    }

    fn lone_text(&mut self, text: &str, now: Instant) {
        self.stopwatch.answer.text(text, now);
        self.lone_token(text, now);
    }

    /// An event of the only choice, with its text still escaped.
    fn lone_token(&mut self, text: &str, now: Instant) {
        self.stopwatch.token(0, now);
        if self.kept_text_bytes <= MAX_KEPT_TEXT_BYTES {
            self.choices[0].escaped_text.push_str(text);
            self.kept_text_bytes += text.len();
        }
        self.opening
            .get_or_insert((0, self.choices[0].escaped_text.len()));
        self.has_phrase |= is_phrase(text);
    }

    fn streamed<'a>(&mut self, data: &'a str, now: Instant) -> Result<Piece<'a>, ApiError> {
        if let Some(text) = self.stencil.as_ref().and_then(|stencil| stencil.read(data)) {
            self.lone_text(string_body(text).unwrap_or_default(), now);
            return Ok(Piece::Repeat { data, text });
        }
        let chunk = self.chunk(parse(data)?, Some(now))?;
        let is_lone = self.choices.len() == 1 && self.wire != Wire::OllamaGenerate;
        self.stencil = chunk
            .plain_text()
            .filter(|_| is_lone)
            .and_then(|text| Stencil::cut(data, text));
        Ok(Piece::Chunk(chunk))
    }

    /// `arrival` is `None` for a whole reply, which says nothing of when its tokens were made.
    fn chunk<'a>(
        &mut self,
        body: Object<'a>,
        arrival: Option<Instant>,
    ) -> Result<Chunk<'a>, ApiError> {
        let mut chunk = match self.wire {
            Wire::OllamaGenerate => Chunk::from_ollama(body),
            Wire::OpenAi(_) => Chunk::from_openai(body, arrival.is_none())?,
        };
        for choice in &mut chunk.choices {
            // With one choice the index says nothing, and AI Toolkit's counts chunks.
            if self.choices.len() == 1 {
                choice.index = 0;
            }

            let Some(progress) = self.choices.get_mut(choice.index) else {
                return Err(ApiError::bad_reply(format!(
                    "the reply has a choice {} that was not asked for",
                    choice.index
                )));
            };

            // Some servers say "stop" between the fragments of a tool call.
            if progress.finished && choice.delta.is_set("tool_calls") {
                progress.finished = false;
            }

            // On completions, a closing usage chunk can look like a token without text.
            if progress.finished && !choice.delta.is_set("content") {
                choice.has_token = false;
            }

            let follows_opener =
                std::mem::replace(&mut progress.has_begun, true) && !progress.finished;
            progress.finished |= choice.finish_reason.is_some();
            if self.kept_text_bytes <= MAX_KEPT_TEXT_BYTES {
                let before = progress.escaped_text.len();
                choice.append_text(&mut progress.escaped_text);
                self.kept_text_bytes += progress.escaped_text.len() - before;
                self.has_phrase |= is_phrase(&progress.escaped_text[before..]);
            }

            let Some(now) = arrival else { continue };
            if choice.has_token {
                self.stopwatch.token(choice.index, now);
                self.opening
                    .get_or_insert((choice.index, progress.escaped_text.len()));
                self.shows_reasoning |= choice.has_reasoning();
                choice.add_to(&mut self.stopwatch.answer, now);
            } else if follows_opener && !progress.finished && choice.delta.raw("content").is_some()
            {
                self.stopwatch.blank(now);
            }
            if choice.finish_reason.is_some() && (follows_opener || choice.has_token) {
                self.stopwatch.finish(now);
            }
        }

        if let Some(usage) = chunk.usage.take() {
            self.usage = Some(usage);
            self.drafts = chunk.drafts();
        }
        self.done |= self.wire == Wire::OllamaGenerate && self.choices[0].finished;
        Ok(chunk)
    }

    fn newer_api_event(&mut self, data: &str, now: Instant) -> Result<(), ApiError> {
        let event = parse(data)?;
        match event.get::<&str>("type").unwrap_or_default() {
            "error" | "response.failed" => return Err(ApiError::from_engine(200, data.as_bytes())),
            "response.completed" | "response.incomplete" | "message_stop" => {
                self.choices[0].finished = true;
            }
            kind if kind == "content_block_delta" || kind.ends_with(".delta") => {
                let inner: Object = event.get("delta").unwrap_or_default();
                let texts = ["text", "thinking", "partial_json"].map(|key| inner.raw(key));
                let text = texts
                    .into_iter()
                    .chain([event.raw("delta")])
                    .find_map(|raw| string_body(raw?));
                let is_thought = ["thinking", "signature"]
                    .iter()
                    .any(|key| inner.raw(key).is_some());
                if is_thought || kind.contains("reasoning") {
                    self.stopwatch.answer.follows_reasoning = true;
                    self.lone_token(text.unwrap_or_default(), now);
                } else {
                    self.lone_text(text.unwrap_or_default(), now);
                }
            }
            // llama.cpp's own routes have no types.
            "" => {
                if let Some(stops) = event.get::<bool>("stop") {
                    if !stops || event.is_set("content") {
                        self.lone_text(
                            event
                                .raw("content")
                                .and_then(string_body)
                                .unwrap_or_default(),
                            now,
                        );
                    }
                    self.choices[0].finished = stops;
                    self.done = stops;
                }
            }
            _ => {}
        }
        let holder: Option<Object> = event.get("response").or_else(|| event.get("message"));
        self.take_note_of(holder.as_ref().unwrap_or(&event));
        Ok(())
    }

    /// The counts and the id in a reply that passes through, or in one of its events.
    fn take_note_of(&mut self, body: &Object) {
        if let Some(usage) = body.get::<Value>("usage") {
            self.usage
                .get_or_insert_default()
                .update_from_newer_api(&usage);
        } else if let Some((prompt, output)) = body
            .get("tokens_evaluated")
            .zip(body.get("tokens_predicted"))
        {
            self.usage = Some(Usage::new(prompt, output));
        }
        if self.wire == Wire::OpenAi(Endpoint::Responses) && self.response_id.is_none() {
            self.response_id = body.get("id");
        }
    }
}

fn is_phrase(text: &str) -> bool {
    text.trim_ascii().as_bytes().contains(&b' ')
}

fn parse(text: &str) -> Result<Object<'_>, ApiError> {
    checked(Object::parse(text))
}

fn checked(parsed: serde_json::Result<Object>) -> Result<Object, ApiError> {
    let body = parsed.map_err(|error| {
        if error.is_eof() {
            ApiError::truncated("the reply broke off in the middle of its JSON")
        } else {
            ApiError::bad_reply(format!(
                "the reply is not a JSON object (at column {})",
                error.column()
            ))
        }
    })?;
    if body.is_set("error") || body.raw("object") == Some("\"error\"") {
        return Err(ApiError::from_engine(200, body.to_json().as_bytes()));
    }
    Ok(body)
}
