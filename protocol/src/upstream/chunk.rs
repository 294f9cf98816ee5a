//! One shape for every piece of output: a stream's event or a whole reply, in any dialect.

use std::time::Instant;

use super::answer::Answer;
use crate::json::{Object, Raw, string_body, to_raw};
use crate::{ApiError, Usage};

const TEXT_KEYS: [&str; 3] = ["content", "reasoning", "reasoning_content"];

#[derive(Debug)]
pub(crate) struct Chunk<'a> {
    /// The members around `choices` that are the engine's own.
    pub(crate) extra: Object<'a>,
    pub(crate) choices: Vec<Choice<'a>>,
    pub(crate) usage: Option<Usage>,
    /// No other chunk adds to its choices.
    pub(crate) is_whole: bool,
}

#[derive(Debug)]
pub(crate) struct Choice<'a> {
    pub(crate) index: usize,
    /// As in chat. A completion's text is its `content`.
    pub(crate) delta: Object<'a>,
    pub(crate) logprobs: Option<Raw<'a>>,
    pub(crate) finish_reason: Option<Raw<'a>>,
    pub(crate) extra: Object<'a>,
    /// Whether it shows that the engine produced a token.
    pub(crate) has_token: bool,
}

impl<'a> Chunk<'a> {
    pub(crate) fn from_openai(mut body: Object<'a>, whole: bool) -> Result<Self, ApiError> {
        let choices: Vec<Object> = parse_or_default(body.take_borrowed("choices"), "choices")?;
        let choices = choices.into_iter().enumerate();
        let choices =
            choices.map(|(position, choice)| Choice::from_openai(choice, position, whole));
        let usage = body.take("usage").and_then(|raw| Usage::parse(&raw));
        for key in ["id", "object", "created", "model"] {
            body.remove(key);
        }
        stringify_metadata(&mut body);
        Ok(Self {
            extra: body,
            choices: choices.collect::<Result<_, _>>()?,
            usage,
            is_whole: whole,
        })
    }

    /// Its text as JSON, if it has one choice with text, and no reasoning, tool call, logprobs or end.
    pub(super) fn plain_text(&self) -> Option<&str> {
        let [choice] = &self.choices[..] else {
            return None;
        };

        let says_more = [
            "tool_calls",
            "function_call",
            "reasoning",
            "reasoning_content",
        ]
        .iter()
        .any(|key| choice.delta.is_set(key));
        choice
            .delta
            .raw("content")
            .filter(|_| !says_more && choice.logprobs.is_none() && choice.finish_reason.is_none())
    }

    /// llama.cpp's count of the tokens that speculation drafted, and of those that it accepted.
    pub(super) fn drafts(&self) -> Option<(u32, u32)> {
        let timings: Object = self.extra.get("timings")?;
        timings.get("draft_n").zip(timings.get("draft_n_accepted"))
    }

    pub(super) fn from_ollama(mut line: Object<'a>) -> Self {
        let done = line.is_set("done");
        let counts = line
            .get("prompt_eval_count")
            .zip(line.get("eval_count").or(Some(0)));
        let reason = if line.raw("done_reason") == Some("\"length\"") {
            "\"length\""
        } else {
            "\"stop\""
        };
        let has_token = !done || line.is_set("response");
        let mut delta = Object::default();
        delta.set_raw("content", line.take("response").unwrap_or("\"\"".into()));
        let choice = Choice {
            index: 0,
            delta,
            logprobs: line
                .take("logprobs")
                .map(|tokens| format!("{{\"content\":{tokens}}}").into()),
            finish_reason: done.then_some(reason.into()),
            extra: Object::default(),
            has_token,
        };

        let usage = counts.map(|(prompt, output)| Usage::new(prompt, output));
        Self {
            extra: Object::default(),
            choices: vec![choice],
            usage,
            is_whole: false,
        }
    }
}

impl<'a> Choice<'a> {
    fn from_openai(mut choice: Object<'a>, position: usize, whole: bool) -> Result<Self, ApiError> {
        // AI Toolkit sends both of these, everywhere.
        let delta = choice.take_borrowed("delta");
        let message = choice.take_borrowed("message");
        let delta = if whole {
            message.or(delta)
        } else {
            delta.or(message)
        };
        let mut delta: Object = parse_or_default(delta, "delta")?;
        if !delta.is_set("tool_calls") {
            delta.remove("tool_calls");
        }

        let finish_reason = choice
            .take("finish_reason")
            .filter(|reason| reason != "\"\"");
        let mut has_token = ["tool_calls", "function_call"]
            .iter()
            .chain(&TEXT_KEYS)
            .any(|key| delta.is_set(key));
        if let Some(text) = choice.take("text") {
            // Empty text in mid-stream is a special token, or half a character.
            has_token |= text != "\"\"" || finish_reason.is_none();
            delta.set_raw("content", text);
        }

        if let Some(reason @ ("\"abort\"" | "\"error\"")) = finish_reason.as_deref() {
            return Err(ApiError::new(
                502,
                "engine_aborted",
                format!("the engine gave up with finish reason {reason}"),
            ));
        }
        Ok(Self {
            index: choice
                .take("index")
                .and_then(|raw| raw.parse().ok())
                .unwrap_or(position),
            delta,
            logprobs: choice.take("logprobs"),
            finish_reason: finish_reason.or(whole.then_some("\"stop\"".into())),
            extra: choice,
            has_token,
        })
    }

    pub(super) fn has_reasoning(&self) -> bool {
        TEXT_KEYS[1..].iter().any(|key| self.delta.is_set(key))
    }

    pub(super) fn add_to(&self, answer: &mut Answer, now: Instant) {
        answer.follows_reasoning |= self.has_reasoning();
        if let Some(text) = self.delta.raw("content").and_then(string_body) {
            answer.text(text, now);
        }
        if self.delta.is_set("tool_calls") || self.delta.is_set("function_call") {
            answer.tool_call(now);
        }
    }

    /// Appends what the model wrote, still JSON-escaped.
    pub(super) fn append_text(&self, escaped: &mut String) {
        if let Some(text) = self.delta.raw("content").and_then(string_body) {
            escaped.push_str(text);
        }

        // Some engines give the same reasoning under both names.
        let reasoning = self
            .delta
            .raw("reasoning")
            .or(self.delta.raw("reasoning_content"));
        escaped.extend(reasoning.and_then(string_body));
        for call in self
            .delta
            .get::<Vec<Object>>("tool_calls")
            .unwrap_or_default()
        {
            let function: Object = call.get("function").unwrap_or_default();
            escaped.extend(
                ["name", "arguments"]
                    .into_iter()
                    .filter_map(|key| string_body(function.raw(key)?)),
            );
        }
    }
}

/// OpenAI's `metadata` holds only strings, and sglang puts a list there.
fn stringify_metadata(body: &mut Object) {
    let Some(metadata) = body.get::<Object>("metadata") else {
        return;
    };

    let mut strings = Object::default();
    for (key, raw) in metadata.members() {
        strings.set_raw(
            key,
            if raw.starts_with('"') {
                raw.to_owned()
            } else {
                to_raw(raw)
            },
        );
    }
    body.set_raw("metadata", strings.to_json());
}

fn parse_or_default<'a, T>(raw: Option<&'a str>, what: &str) -> Result<T, ApiError>
where
    T: serde::Deserialize<'a> + Default,
{
    let parsed = raw.map_or(Ok(T::default()), serde_json::from_str);
    parsed.map_err(|_| ApiError::bad_reply(format!("the reply's `{what}` has the wrong shape")))
}
