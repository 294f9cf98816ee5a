//! The one answer that a client gets, however many calls and whichever engine produced it.

mod from_chat;
mod gather;
mod logprobs;
mod part;

use std::fmt::Write;

use serde_json::json;

use from_chat::Heading;
pub use logprobs::TokenLogprob;
pub use part::Part;
use part::{ChoiceState, STOP};

use crate::json::{Object, to_raw};
use crate::upstream::Choice;
use crate::{ApiError, Endpoint, Request};

const TYPICAL_CHOICE_BYTES: usize = 256;
const DONE: &str = "data: [DONE]\n\n";

#[derive(Debug)]
pub struct Reply {
    endpoint: Endpoint,
    stream: bool,
    include_usage: bool,
    scores_prompt: bool,
    top_logprobs: Option<usize>,
    keeps_logprobs: bool,
    /// As a JSON string.
    model: String,
    /// Everything up to the first choice, which is the same in every chunk.
    opening: String,
    /// Where the engine may be asked for a chat in its place.
    heading: Option<Heading>,
}

impl Reply {
    /// `created` is in seconds since 1970.
    pub fn new(request: &Request, id: &str, model: &str, created: i64) -> Self {
        let (prefix, object) = match (request.endpoint, request.stream) {
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            _ => ("cmpl", "text_completion"),
        };
        let heading = request.endpoint.can_be_chat().then(|| Heading {
            id: id.to_owned(),
            model: model.to_owned(),
            created,
        });
        let id = to_raw(format!("{prefix}-{id}"));
        let model = to_raw(model);
        Self {
            endpoint: request.endpoint,
            stream: request.stream,
            include_usage: request.include_usage,
            scores_prompt: request.scores_prompt(),
            top_logprobs: request.top_logprobs,
            keeps_logprobs: false,
            heading,
            opening: format!(
                r#"{{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#
            ),
            model,
        }
    }

    /// Leaves a completion's logprobs in the engine's own shape, which may have tokens' ids and bytes.
    #[doc(hidden)]
    pub fn keeping_logprobs(mut self) -> Self {
        self.keeps_logprobs = true;
        self
    }

    /// The end of a stream, or all of a whole reply.
    pub fn finish(&self, mut parts: Vec<Part>) -> String {
        if !self.endpoint.has_choices() {
            let Some(part) = parts.pop() else {
                return String::new();
            };
            return match part.translation.zip(self.heading.as_ref()) {
                Some((translation, heading)) => translation.finish(heading, part.usage),
                None => part.body.unwrap_or_default(),
            };
        }
        parts.sort_by_key(|part| part.first_choice);

        // A sum with a part missing would be a wrong number, so then there is none.
        let usages: Option<Vec<_>> = parts
            .iter_mut()
            .map(|part| Some((part.usage.take()?, part.counts_prompt)))
            .collect();
        let usage = usages
            .into_iter()
            .flatten()
            .reduce(|(mut sum, _), (usage, counts_prompt)| {
                sum.add(usage, counts_prompt);
                (sum, true)
            });

        let mut extra = parts
            .first_mut()
            .map(|part| std::mem::take(&mut part.extra))
            .unwrap_or_default();
        if parts.len() > 1 {
            // llama.cpp's account of one call would be read as that of all.
            extra.remove("timings");
        }

        let sends_usage = usage.is_some() && self.include_usage;
        let closing = |out: &mut String| {
            if let Some((usage, _)) = usage {
                out.extend([",\"usage\":", &usage.into_json()]);
            }
            extra.write_members(out);
        };
        let mut out = String::new();
        if self.stream {
            let choices = parts.iter().flat_map(|part| &part.choices).enumerate();
            for (index, _) in choices.filter(|(_, state)| state.owes_a_stop) {
                let last = Choice {
                    index,
                    delta: Object::default(),
                    logprobs: None,
                    finish_reason: Some(STOP.into()),
                    extra: Object::default(),
                    has_token: false,
                };
                self.write_event(&mut out, [last], |_| {});
            }
            if sends_usage {
                self.write_event(&mut out, [], closing);
            }
            out.push_str(DONE);
        } else {
            let choices = parts.into_iter().flat_map(|part| part.choices).enumerate();
            let write_choice =
                |out: &mut String, (index, state): (usize, ChoiceState)| match state.written {
                    Some(written) => out.push_str(&written),
                    None => self.write_choice(out, state.gathered.into_choice(index)),
                };
            self.write(&mut out, choices, write_choice, closing);
        }
        out
    }

    /// The end of a stream that failed after it began.
    pub fn error_event(&self, error: &ApiError) -> String {
        if self.endpoint.has_choices() {
            return format!("data: {}\n\n{DONE}", error.to_json());
        }
        if self.endpoint.is_llama_cpps() {
            return format!("data: {}\n\n", error.to_json());
        }
        if self.endpoint.has_opaque_reply() {
            // The engine's last event may be unfinished.
            return format!("\n\ndata: {}\n\n", error.to_json());
        }

        let body = if self.endpoint == Endpoint::Messages {
            error.anthropic_body()
        } else {
            error.body()
        };

        // The Messages API nests the error and the Responses API does not; this reads as either.
        let event = json!({
            "type": "error", "error": body,
            "message": error.message, "code": error.code, "param": error.param,
        });
        format!("event: error\ndata: {event}\n\n")
    }

    /// An event that passes through, if it names the model: the engine's name for that may be a path.
    fn with_own_model(&self, data: &str) -> Option<String> {
        let mut event = Object::parse(data.contains("\"model\"").then_some(data)?).ok()?;
        let Some(key) = ["message", "response"]
            .into_iter()
            .find(|key| event.raw(key).is_some())
        else {
            event.replace("model", &self.model);
            return Some(event.to_json());
        };
        let mut inner: Object = event.get(key)?;
        inner.replace("model", &self.model);
        let inner = inner.to_json();
        event.set_raw(key, inner);
        Some(event.to_json())
    }

    fn write_event<'a>(
        &self,
        out: &mut String,
        choices: impl IntoIterator<Item = Choice<'a>>,
        closing: impl FnOnce(&mut String),
    ) {
        out.push_str("data: ");
        let start = out.len();
        self.write(
            out,
            choices,
            |out, choice| self.write_choice(out, choice),
            closing,
        );
        // Values from a pretty-printed whole reply would break the event across lines.
        if memchr::memchr2(b'\n', b'\r', &out.as_bytes()[start..]).is_some() {
            let one_line = out[start..].replace(['\n', '\r'], " ");
            out.replace_range(start.., &one_line);
        }
        out.push_str("\n\n");
    }

    fn write<C>(
        &self,
        out: &mut String,
        choices: impl IntoIterator<Item = C>,
        write_choice: impl Fn(&mut String, C),
        closing: impl FnOnce(&mut String),
    ) {
        out.reserve(self.opening.len() + TYPICAL_CHOICE_BYTES);
        out.push_str(&self.opening);
        for (position, choice) in choices.into_iter().enumerate() {
            out.push_str(if position > 0 { "," } else { "" });
            write_choice(out, choice);
        }
        out.push(']');
        closing(out);
        out.push('}');
    }

    fn write_choice(&self, out: &mut String, mut choice: Choice) {
        out.reserve(TYPICAL_CHOICE_BYTES);
        let _ = write!(out, "{{\"index\":{}", choice.index);
        if self.endpoint == Endpoint::Chat {
            out.push_str(if self.stream {
                ",\"delta\":"
            } else {
                ",\"message\":"
            });
            choice.delta.write(out);
        } else {
            out.extend([
                ",\"text\":",
                choice.delta.take("content").as_deref().unwrap_or("\"\""),
            ]);
            choice.delta.write_members(out);
        }

        out.extend([
            ",\"logprobs\":",
            choice.logprobs.as_deref().unwrap_or("null"),
        ]);
        out.extend([
            ",\"finish_reason\":",
            choice.finish_reason.as_deref().unwrap_or("null"),
        ]);
        choice.extra.write_members(out);
        out.push('}');
    }
}
