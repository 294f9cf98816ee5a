//! Writes a generation's output in its dialect, on time.

use std::future::pending;
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::generation::{Api, Generation};
use crate::dialect::{Dialect, refuse};
use crate::engine::{Engine, Slot};
use crate::{Fault, words};

/// Faults that break a stream do so after this many tokens.
const TOKENS_BEFORE_FAULT: usize = 2;

pub(crate) async fn respond(
    engine: Arc<Engine>,
    generation: Generation,
    arrived: Instant,
) -> Response {
    let uncached = generation
        .prompts
        .iter()
        .map(|prompt| prompt.ids.len() - prompt.cached)
        .sum();
    let mut slot = engine
        .admit(arrived, generation.number, uncached, generation.length)
        .await;
    if generation.fault == Some(Fault::LateError) {
        slot.wait_for_token(0).await;
        return generation
            .dialect
            .answer(refuse::<()>(500, "simulated failure"));
    }

    if !generation.stream {
        if matches!(generation.fault, Some(Fault::Hang | Fault::Stall)) {
            pending::<()>().await;
        }
        slot.wait_for_token(generation.length.saturating_sub(1))
            .await;
        slot.count_generated(generation.length * generation.seeds.len());
        return Json(generation.whole()).into_response();
    }

    let content_type = if generation.api == Api::OllamaGenerate {
        "application/x-ndjson"
    } else {
        "text/event-stream"
    };
    let piece_size = if generation.fault == Some(Fault::OddFraming) {
        3
    } else {
        usize::MAX
    };
    let opening = stream::iter([Ok(generation.opening())]);
    let steps = stream::unfold(
        (generation, slot, Some(0)),
        |(generation, mut slot, position)| async move {
            let (text, next) = step(&generation, &mut slot, position?).await;
            Some((text, (generation, slot, next)))
        },
    );

    let pieces = opening.chain(steps).flat_map(move |text| {
        stream::iter(match text {
            Ok(text) => text
                .as_bytes()
                .chunks(piece_size)
                .map(|piece| Ok(Bytes::copy_from_slice(piece)))
                .collect(),
            Err(error) => vec![Err(error)],
        })
    });
    ([(CONTENT_TYPE, content_type)], Body::from_stream(pieces)).into_response()
}

/// The event that opens with the token at `position`, and the position of the next event's.
async fn step(
    generation: &Generation,
    slot: &mut Slot,
    position: usize,
) -> (io::Result<String>, Option<usize>) {
    let tokens = if position == 0 {
        1
    } else {
        generation.tokens_per_event
    };
    let end = (position + tokens).min(generation.length);
    slot.wait_for_token(end.saturating_sub(1)).await;
    slot.count_generated((end - position) * generation.seeds.len());
    match generation.fault {
        Some(Fault::Hang) => return pending().await,
        _ if position < TOKENS_BEFORE_FAULT => {}
        Some(Fault::Stall) => return pending().await,
        Some(Fault::Ping) => {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            return (Ok(": ping\n\n".to_owned()), Some(position));
        }
        Some(Fault::Truncate) => return (Ok(String::new()), None),
        Some(Fault::Disconnect) => return (Err(io::ErrorKind::ConnectionReset.into()), None),
        Some(Fault::ErrorEvent) => {
            let error = generation
                .dialect
                .error_body(&(500, "simulated failure".to_owned()));
            return (Ok(generation.frame(&error) + generation.done()), None);
        }
        _ => {}
    }

    let mut text: String = (0..generation.seeds.len())
        .filter(|_| generation.length > 0)
        .map(|choice| generation.token_event(choice, position..end))
        .collect();
    let next = Some(end).filter(|&next| next < generation.length);
    if next.is_none() {
        text += &generation.closing();
    }
    (Ok(text), next)
}

impl Generation {
    fn whole(&self) -> Value {
        let text = |choice| {
            (0..self.length)
                .map(|position| self.token(choice, position))
                .collect::<String>()
        };
        match self.api {
            Api::OllamaGenerate => return self.ollama_end(&text(0)),
            Api::Responses => {
                return json!({"id": format!("resp_{}", std::process::id()), "object": "response", "output_text": text(0), "usage": self.newer_usage()});
            }
            Api::Messages => {
                return json!({"type": "message", "content": [{"text": text(0)}], "usage": self.newer_usage()});
            }
            _ => {}
        }

        let choices = (0..self.seeds.len()).map(|index| {
            let mut choice = self.choice(index, &text(index), true, Some(self.finish_reason));
            if self.fault == Some(Fault::ToolCall) {
                let arguments: String = (1..self.length).map(|at| self.token(index, at)).collect();
                let function = json!({"name": "look_up", "arguments": arguments});
                let calls = json!([{"id": "call_1", "type": "function", "function": function}]);
                choice["message"] = json!({"role": "assistant", "content": null, "reasoning": self.token(index, 0), "tool_calls": calls});
            }
            if let Some(message) = &self.structured {choice["message"] = message.clone();}
            choice
        });
        let mut reply = self.envelope(choices.collect(), 0);
        reply["usage"] = self.usage();
        reply
    }

    fn opening(&self) -> String {
        if self.api != Api::Chat || matches!(self.dialect, Dialect::Ollama | Dialect::AiToolkit) {
            return String::new();
        }
        let content = if self.dialect.is_llama() {
            Value::Null
        } else {
            "".into()
        };
        let role = |index| json!({"index": index, "delta": {"role": "assistant", "content": content}, "finish_reason": null});
        (0..self.seeds.len())
            .map(|index| self.frame(&self.envelope(vec![role(index)], 0)))
            .collect()
    }

    fn token_event(&self, index: usize, positions: std::ops::Range<usize>) -> String {
        let position = positions.start;
        let is_last = positions.end == self.length;
        let token: String = positions
            .map(|position| self.token(index, position))
            .collect();
        let event = match self.api {
            Api::OllamaGenerate => {
                json!({"response": token, "done": false, "logprobs": self.scores(&token, false)["content"]})
            }
            Api::Responses => json!({"type": "response.output_text.delta", "delta": token}),
            Api::Messages => json!({"type": "content_block_delta", "delta": {"text": token}}),
            Api::Completions | Api::Chat => {
                let finish = (self.finishes_with_token() && is_last).then_some(self.finish_reason);
                let mut choice = self.choice(index, &token, position == 0, finish);
                if self.api == Api::Chat && position < self.reasoning_tokens {
                    choice["delta"] = json!({"reasoning_content": token});
                } else if self.fault == Some(Fault::ToolCall) {
                    choice["delta"] = match position {
                        0 => json!({"reasoning": token}),
                        1 => {
                            let function = json!({"name": "look_up", "arguments": token});
                            json!({"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]})
                        }
                        _ => {
                            json!({"tool_calls": [{"index": 0, "function": {"arguments": token}}]})
                        }
                    };
                }
                self.envelope(vec![choice], position)
            }
        };
        self.frame(&event)
    }

    fn closing(&self) -> String {
        let mut events = match self.api {
            Api::OllamaGenerate => return self.frame(&self.ollama_end("")),
            Api::Responses => {
                return self.frame(
                    &json!({"type": "response.completed", "response": {"usage": self.newer_usage()}}),
                );
            }
            Api::Messages => {
                return self.frame(&json!({"type": "message_delta", "usage": self.newer_usage()}))
                    + &self.frame(&json!({"type": "message_stop"}));
            }
            _ if self.finishes_with_token() => Vec::new(),
            _ => (0..self.seeds.len())
                .map(|index| {
                    self.envelope(
                        vec![self.choice(index, "", self.length == 0, Some(self.finish_reason))],
                        self.length,
                    )
                })
                .collect(),
        };

        let usage_rides_along = self.dialect == Dialect::OldLlama
            || (self.dialect, self.api) == (Dialect::Llama, Api::Completions);
        if !usage_rides_along && self.include_usage && !self.usage().is_null() {
            events.push(self.envelope(Vec::new(), 0));
        }
        for event in events
            .iter_mut()
            .filter(|event| usage_rides_along || event["choices"][0].is_null())
        {
            event["usage"] = self.usage();
            if self.fault == Some(Fault::Loop) {
                event["timings"] =
                    json!({"draft_n": self.length, "draft_n_accepted": self.length / 2});
            }
        }

        events
            .iter()
            .map(|event| self.frame(event))
            .collect::<String>()
            + self.done()
    }

    fn finishes_with_token(&self) -> bool {
        self.length > 0
            && (self.dialect == Dialect::Vllm
                || (self.dialect, self.api) == (Dialect::Sglang, Api::Completions))
    }

    fn choice(
        &self,
        index: usize,
        text: &str,
        is_first: bool,
        finish_reason: Option<&str>,
    ) -> Value {
        let echoed = self.echo && is_first;
        let text = [
            if echoed {
                &self.prompts[index / self.n].text
            } else {
                ""
            },
            text,
        ]
        .concat();

        let mut choice = json!({"index": index, "logprobs": self.scores(&text, echoed), "finish_reason": finish_reason});
        let message = json!({"role": "assistant", "content": text});
        match (self.api, self.dialect) {
            (Api::Completions, _) => choice["text"] = text.into(),
            (_, Dialect::AiToolkit) => {
                choice["message"] = json!({"role": "assistant", "content": text, "tool_calls": []});
                choice["delta"] = choice["message"].clone();
            }
            _ if !self.stream => choice["message"] = message,
            (_, Dialect::Ollama) => choice["delta"] = message,
            _ => choice["delta"] = json!({"content": text}),
        }
        choice
    }

    /// The `logprobs` of a piece of text, in the shape that the API and the dialect have.
    fn scores(&self, text: &str, from_prompt: bool) -> Value {
        if !self.logprobs || text.is_empty() {
            return Value::Null;
        }

        let tokens: Vec<String> = text
            .split_whitespace()
            .map(|word| format!(" {word}"))
            .collect();
        if self.api != Api::Completions || self.dialect.is_llama() {
            self.chat_scores(&tokens)
        } else {
            self.legacy_scores(&tokens, from_prompt)
        }
    }

    fn chat_scores(&self, tokens: &[String]) -> Value {
        let entry = |(token, logprob): &(String, f64)| json!({"token": token, "logprob": logprob, "bytes": token.as_bytes()});
        let mut content = Vec::new();
        for token in tokens {
            let alternatives = self.alternatives(token);
            let mut chosen = entry(&alternatives[0]);
            chosen["top_logprobs"] = alternatives.iter().map(entry).collect();
            content.push(chosen);
        }
        json!({"content": content})
    }

    fn legacy_scores(&self, tokens: &[String], from_prompt: bool) -> Value {
        let mut logprobs = Vec::new();
        let mut top_logprobs = Vec::new();
        let mut offsets = Vec::new();
        let mut offset = 0;
        for (position, token) in tokens.iter().enumerate() {
            // Nothing comes before a prompt's first token to predict it.
            let is_scored = position > 0 || !from_prompt;
            let alternatives = self.alternatives(token);
            let (_, logprob) = alternatives[0];
            logprobs.push(is_scored.then_some(logprob));
            top_logprobs.push(is_scored.then(|| alternatives.into_iter().collect::<Value>()));

            offsets.push(if self.dialect == Dialect::Sglang {
                -1
            } else {
                offset
            });
            offset += token.len() as i64;
        }

        let listed: Vec<_> = tokens.iter().map(|token| self.as_listed(token)).collect();
        json!({"tokens": listed, "token_logprobs": logprobs, "top_logprobs": top_logprobs, "text_offset": offsets})
    }

    /// The token itself comes first. A word tells its position, since no two of a reply are likely to be alike.
    fn alternatives(&self, token: &str) -> Vec<(String, f64)> {
        let position = self
            .distributions
            .iter()
            .position(|next| words::spell(next[0].0) == token);
        match position {
            Some(position) if self.fault == Some(Fault::DraftedLogprobs) && position % 3 != 0 => {
                vec![(token.to_owned(), 0.0)]
            }
            Some(position) => {
                let spelled =
                    |&(id, logprob): &(u32, f64)| (self.as_listed(&words::spell(id)), logprob);
                self.distributions[position].iter().map(spelled).collect()
            }
            None => vec![(self.as_listed(token), -1.5)],
        }
    }

    fn as_listed(&self, token: &str) -> String {
        match self.fault {
            Some(Fault::DroppedSpaces) => token.trim_start().to_owned(),
            _ => token.to_owned(),
        }
    }

    fn envelope(&self, mut choices: Vec<Value>, position: usize) -> Value {
        if self.dialect == Dialect::AiToolkit {
            for choice in &mut choices {
                choice["index"] = position.into();
            }
            return json!({"id": format!("chat.id.{position}"), "created": 1, "choices": choices, "usage": null});
        }

        let object = match (self.api, self.stream) {
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        let id = format!("sim-{}", self.number);
        let mut envelope = json!({"id": id, "object": object, "created": 1, "model": self.model, "choices": choices});
        if (self.dialect, self.api) == (Dialect::Ollama, Api::Completions) {
            envelope["usage"] =
                json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0});
        }
        envelope
    }

    fn ollama_end(&self, text: &str) -> Value {
        let usage = self.usage();
        json!({
            "response": text, "done": true, "done_reason": self.finish_reason, "logprobs": self.scores(text, false)["content"],
            "prompt_eval_count": usage["prompt_tokens"], "eval_count": usage["completion_tokens"],
        })
    }

    fn newer_usage(&self) -> Value {
        json!({"input_tokens": self.prompts[0].ids.len(), "output_tokens": self.length})
    }

    fn frame(&self, event: &Value) -> String {
        match (self.api, event["type"].as_str()) {
            (Api::OllamaGenerate, _) => format!("{event}\n"),
            (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
            _ if self.fault == Some(Fault::OddFraming) => {
                format!(
                    ": still here\r\n\r\ndata:{{\r\ndata:{}\r\n\r\n",
                    &event.to_string()[1..]
                )
            }
            _ => format!("data: {event}\n\n"),
        }
    }

    fn done(&self) -> &'static str {
        match (self.api, self.dialect) {
            (Api::Completions | Api::Chat, Dialect::AiToolkit) => "data: [DONE ]\n\n",
            (Api::Completions | Api::Chat, _) => "data: [DONE]\n\n",
            _ => "",
        }
    }
}
