//! One backend, as it is asked for greedy tokens and their alternatives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paceline_catalog::{Served, Timeouts};
use paceline_protocol::{ApiError, Endpoint, ErrorKind, PromptForm};
use serde_json::{Value, json};

use crate::store::Choice;

/// How many alternatives to ask for, each tried when the one before is refused. OpenAI allows five.
const TOP_LOGPROBS: [usize; 3] = [10, 5, 0];

pub(crate) struct Subject {
    pub(super) served: Arc<Served>,
    timeouts: Timeouts,
    /// The position in [`TOP_LOGPROBS`] that has worked.
    settled: AtomicUsize,
}

pub(super) struct Continuation {
    pub(super) text: String,
    /// Empty without logprobs.
    pub(super) choices: Vec<Choice>,
    pub(super) prompt_tokens: Option<u32>,
}

impl Subject {
    pub(crate) fn new(served: Arc<Served>, timeouts: Timeouts) -> Self {
        Self {
            served,
            timeouts,
            settled: AtomicUsize::new(0),
        }
    }

    pub(super) fn backend(&self) -> &str {
        &self.served.backend
    }

    pub(super) fn form(&self) -> PromptForm {
        self.served.dialect.prompts
    }

    pub(super) async fn ask(&self, endpoint: Endpoint, mut body: Value) -> Result<Value, ApiError> {
        if let Some(fields) = body.as_object_mut().filter(|_| endpoint.generates()) {
            fields.extend(self.served.greedy_settings());
        }
        self.served.ask(endpoint, &body, &self.timeouts).await
    }

    /// `input` is a prompt, or messages.
    pub(super) async fn go_on(
        &self,
        input: &Value,
        tokens: usize,
    ) -> Result<Continuation, ApiError> {
        let endpoint = if input[0].is_object() {
            Endpoint::Chat
        } else {
            Endpoint::Completions
        };
        let mut step = self.settled.load(Relaxed);
        loop {
            let mut body = json!({endpoint.input_key(): input, "max_tokens": tokens});
            match (TOP_LOGPROBS[step], endpoint) {
                (0, _) => {}
                (top, Endpoint::Chat) => {
                    (body["logprobs"], body["top_logprobs"]) = (true.into(), top.into())
                }
                (top, _) => body["logprobs"] = top.into(),
            }
            match self.ask(endpoint, body).await {
                Err(error)
                    if matches!(error.kind, ErrorKind::Client | ErrorKind::Unsupported)
                        && step + 1 < TOP_LOGPROBS.len() =>
                {
                    step += 1
                }
                reply => {
                    return reply
                        .inspect(|_| self.settled.store(step, Relaxed))
                        .map(|reply| Continuation::read(&reply));
                }
            }
        }
    }
}

impl Continuation {
    fn read(reply: &Value) -> Self {
        let (choice, items) = (&reply["choices"][0], |list: &Value| {
            list.as_array().cloned().unwrap_or_default()
        });
        let (logprobs, text) = (&choice["logprobs"], |token: &Value| {
            token.as_str().unwrap_or_default().to_owned()
        });
        let of_chat = items(&logprobs["content"]).into_iter().map(|entry| {
            let top = items(&entry["top_logprobs"])
                .into_iter()
                .map(|it| (text(&it["token"]), it["logprob"].as_f64()));
            scored(text(&entry["token"]), &entry["logprob"], top)
        });
        let of_completion =
            items(&logprobs["tokens"])
                .into_iter()
                .enumerate()
                .map(|(at, token)| {
                    let top = logprobs["top_logprobs"][at]
                        .as_object()
                        .into_iter()
                        .flatten();
                    scored(
                        text(&token),
                        &logprobs["token_logprobs"][at],
                        top.map(|(token, logprob)| (token.clone(), logprob.as_f64())),
                    )
                });
        let message = &choice["message"];
        let said = [
            &choice["text"],
            &message["reasoning_content"],
            &message["reasoning"],
            &message["content"],
        ];
        let mut choices = Vec::from_iter(of_chat.chain(of_completion));
        // llama.cpp lists a character of several tokens as one, with the odds of its last byte.
        if reply["usage"]["completion_tokens"].as_u64() > Some(choices.len() as u64) {
            choices.truncate(
                choices
                    .iter()
                    .take_while(|choice| choice.token.is_ascii())
                    .count(),
            );
        }
        Self {
            text: said
                .into_iter()
                .map(text)
                .find(|text| !text.is_empty())
                .unwrap_or_default(),
            choices,
            prompt_tokens: reply["usage"]["prompt_tokens"]
                .as_u64()
                .map(|tokens| tokens as u32),
        }
    }
}

/// JSON has no NaN, so engines send null in its place.
fn scored(
    token: String,
    logprob: &Value,
    top: impl Iterator<Item = (String, Option<f64>)>,
) -> Choice {
    let mut top = Vec::from_iter(top.filter_map(|(token, logprob)| Some((token, logprob?))));
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    Choice {
        token,
        top,
        is_nan: !logprob.is_number(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_character_that_was_several_tokens_ends_the_list() {
        let entries =
            [" riso", " è"].map(|token| serde_json::json!({"token": token, "logprob": -0.1}));
        let listed = |tokens: u32| {
            let choice = serde_json::json!({"logprobs": {"content": entries}});
            let reply =
                serde_json::json!({"choices": [choice], "usage": {"completion_tokens": tokens}});
            super::Continuation::read(&reply).choices.len()
        };
        assert_eq!([listed(2), listed(3)], [2, 1]);
    }
}
