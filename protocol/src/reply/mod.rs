//! The one answer that a client gets, however many calls and whichever engine produced it.

mod gather;
mod logprobs;
mod part;

use std::fmt::Write;

use serde_json::json;

pub use part::Part;

use crate::json::to_raw;
use crate::upstream::Choice;
use crate::{ApiError, Endpoint, Request, Usage};

const DONE: &str = "data: [DONE]\n\n";

#[derive(Debug)]
pub struct Reply {
    endpoint: Endpoint,
    stream: bool,
    include_usage: bool,
    scores_prompt: bool,
    top_logprobs: Option<usize>,
    /// As a JSON string.
    model: String,
    /// Everything up to the first choice, which is the same in every chunk.
    opening: String,
}

impl Reply {
    /// `created` is in seconds since 1970.
    pub fn new(request: &Request, id: &str, model: &str, created: i64) -> Self {
        let (prefix, object) = match (request.endpoint, request.stream) {
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            _ => ("cmpl", "text_completion"),
        };
        let (id, model) = (to_raw(format!("{prefix}-{id}")), to_raw(model));
        Self {
            endpoint: request.endpoint,
            stream: request.stream,
            include_usage: request.include_usage,
            scores_prompt: request.scores_prompt(),
            top_logprobs: request.top_logprobs,
            opening: format!(
                r#"{{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#
            ),
            model,
        }
    }

    /// The end of a stream, or all of a whole reply.
    pub fn finish(&self, mut parts: Vec<Part>) -> String {
        if !self.endpoint.has_choices() {
            return parts.pop().and_then(|part| part.body).unwrap_or_default();
        }
        parts.sort_by_key(|part| part.first_choice);
        // A sum with a part missing would be a wrong number, so then there is none.
        let usage = parts.iter_mut().try_fold(Usage::default(), |mut sum, part| {
            sum.add(part.usage.take()?, part.counts_prompt);
            Some(sum)
        });
        let mut extra = parts.first_mut().map(|part| std::mem::take(&mut part.extra)).unwrap_or_default();
        if parts.len() > 1 {
            // llama.cpp's account of one call would be read as that of all.
            extra.remove("timings");
        }
        let sends_usage = usage.is_some() && self.include_usage;
        let closing = |out: &mut String| {
            if let Some(usage) = usage {
                out.extend([",\"usage\":", &usage.into_json()]);
            }
            extra.write_members(out);
        };
        let mut out = String::new();
        if self.stream {
            if sends_usage {
                self.write_event(&mut out, [], closing);
            }
            out.push_str(DONE);
        } else {
            let choices = parts.into_iter().flat_map(|part| part.choices).enumerate();
            self.write(&mut out, choices.map(|(index, state)| state.gathered.into_choice(index)), closing);
        }
        out
    }

    /// The end of a stream that failed after it began.
    pub fn error_event(&self, error: &ApiError) -> String {
        if self.endpoint.has_choices() {
            return format!("data: {}\n\n{DONE}", error.to_json());
        }
        // The Messages API nests the error and the Responses API does not; this reads as either.
        let event = json!({
            "type": "error", "error": error.body(),
            "message": error.message, "code": error.code, "param": error.param,
        });
        format!("event: error\ndata: {event}\n\n")
    }

    fn write_event<'a>(
        &self,
        out: &mut String,
        choices: impl IntoIterator<Item = Choice<'a>>,
        closing: impl FnOnce(&mut String),
    ) {
        out.push_str("data: ");
        let start = out.len();
        self.write(out, choices, closing);
        // Values from a pretty-printed whole reply would break the event across lines.
        if memchr::memchr2(b'\n', b'\r', &out.as_bytes()[start..]).is_some() {
            let one_line = out[start..].replace(['\n', '\r'], " ");
            out.replace_range(start.., &one_line);
        }
        out.push_str("\n\n");
    }

    fn write<'a>(
        &self,
        out: &mut String,
        choices: impl IntoIterator<Item = Choice<'a>>,
        closing: impl FnOnce(&mut String),
    ) {
        out.push_str(&self.opening);
        for (position, mut choice) in choices.into_iter().enumerate() {
            let comma = if position > 0 { "," } else { "" };
            let _ = write!(out, "{comma}{{\"index\":{}", choice.index);
            if self.endpoint == Endpoint::Chat {
                out.push_str(if self.stream { ",\"delta\":" } else { ",\"message\":" });
                choice.delta.write(out);
            } else {
                out.extend([",\"text\":", choice.delta.take("content").as_deref().unwrap_or("\"\"")]);
                choice.delta.write_members(out);
            }
            out.extend([",\"logprobs\":", choice.logprobs.as_deref().unwrap_or("null")]);
            out.extend([",\"finish_reason\":", choice.finish_reason.as_deref().unwrap_or("null")]);
            choice.extra.write_members(out);
            out.push('}');
        }
        out.push(']');
        closing(out);
        out.push('}');
    }
}
