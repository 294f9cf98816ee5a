//! Asks one backend for greedy tokens and their alternatives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paceline_analysis::{Task, is_thinking};
use paceline_catalog::{Served, Timeouts};
use paceline_protocol::{ApiError, Endpoint, ErrorKind, PromptForm};
use paceline_run::store::Answer;
use serde_json::{Value, json};

use super::continuation::Continuation;

/// How many alternatives to ask for, each tried when the one before is refused. OpenAI allows five.
const TOP_LOGPROBS: [usize; 3] = [10, 5, 0];
/// Enough for a call or an object. A model that rambles is not waited for.
const TASK_TOKENS: u32 = 128;
/// For a model that thinks first, as far as three quarters of its context allow.
const THINKING_TOKENS: u32 = 8192;

pub struct GreedyClient {
    served: Arc<Served>,
    timeouts: Timeouts,
    /// The position in [`TOP_LOGPROBS`] that has worked.
    accepted_logprobs: AtomicUsize,
}

impl GreedyClient {
    pub(crate) fn new(served: Arc<Served>, timeouts: Timeouts) -> Self {
        Self {
            served,
            timeouts,
            accepted_logprobs: AtomicUsize::new(0),
        }
    }

    pub(super) fn backend(&self) -> &str {
        &self.served.backend
    }

    pub(super) fn form(&self) -> PromptForm {
        self.served.dialect.prompts
    }

    pub(super) fn vocabulary(&self) -> Option<u32> {
        self.served.known_details().vocabulary
    }

    /// `input` is a prompt, or messages.
    pub(super) async fn continue_from(
        &self,
        input: &Value,
        tokens: usize,
    ) -> Result<Continuation, ApiError> {
        let endpoint = if input[0].is_object() {
            Endpoint::Chat
        } else {
            Endpoint::Completions
        };
        let mut attempt = self.accepted_logprobs.load(Relaxed);
        loop {
            let mut body = json!({endpoint.input_key(): input, "max_tokens": tokens});
            match (TOP_LOGPROBS[attempt], endpoint) {
                (0, _) => {}
                (top, Endpoint::Chat) => {
                    body["logprobs"] = true.into();
                    body["top_logprobs"] = top.into();
                }
                (top, _) => body["logprobs"] = top.into(),
            }

            match self.ask(endpoint, body).await {
                Ok(reply) => {
                    self.accepted_logprobs.store(attempt, Relaxed);
                    return Ok(Continuation::read(&reply));
                }
                Err(error) if is_refusal(&error) && attempt + 1 < TOP_LOGPROBS.len() => {
                    attempt += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// A model that was still thinking at the limit is asked again, with room to finish.
    pub(super) async fn do_task(&self, task: &Task) -> Result<Answer, ApiError> {
        let is_cut_short = |choice: &Value| choice["finish_reason"] == "length";
        let mut reply = self.ask(Endpoint::Chat, task.request(TASK_TOKENS)).await?;
        let first_try = &reply["choices"][0];
        if is_cut_short(first_try) && is_thinking(&first_try["message"]) {
            let context = self.served.known_details().context.unwrap_or(u32::MAX);
            let room = THINKING_TOKENS.min(context / 4 * 3);
            reply = self.ask(Endpoint::Chat, task.request(room)).await?;
        }
        let choice = &reply["choices"][0];
        Ok(Answer::Message {
            task: task.name.to_owned(),
            message: choice["message"].clone(),
            is_cut_short: is_cut_short(choice),
        })
    }

    pub(super) async fn embed(&self, text: &str) -> Result<Vec<f32>, ApiError> {
        let mut reply = self
            .ask(Endpoint::Embeddings, json!({"input": text}))
            .await?;
        let vector = reply.pointer_mut("/data/0/embedding").map(Value::take);
        Ok(serde_json::from_value(vector.unwrap_or_default()).unwrap_or_default())
    }

    async fn ask(&self, endpoint: Endpoint, mut body: Value) -> Result<Value, ApiError> {
        if let Some(fields) = body.as_object_mut().filter(|_| endpoint.generates()) {
            fields.extend(self.served.greedy_settings());
        }
        self.served.ask(endpoint, &body, &self.timeouts).await
    }
}

fn is_refusal(error: &ApiError) -> bool {
    matches!(error.kind, ErrorKind::Client | ErrorKind::Unsupported)
}
