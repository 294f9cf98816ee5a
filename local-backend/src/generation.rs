//! Turns a request into jobs, and their steps into OpenAI's shapes.

use std::hash::BuildHasher;
use std::sync::Arc;

use paceline_catalog::LocalTokenizer;
use paceline_protocol::{ApiError, Endpoint, Object, Prompt, Request, RequestLimits};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::output::{Output, Step};
use crate::runner::{Job, Update};
use crate::sampler::{Sampler, Scores};
use crate::{Engine, MAX_QUEUED, request};

/// A request that is being generated. Dropping it cancels what is left.
pub(crate) struct Generation {
    pub(crate) request: Request,
    prompts: Vec<Arc<[u32]>>,
    updates: UnboundedReceiver<Result<(usize, Update), ApiError>>,
    tokenizer: Arc<LocalTokenizer>,
    envelope: Value,
    cached_tokens: usize,
    output_tokens: usize,
    unfinished: usize,
    /// Per choice: `None` until it has begun, then the characters that its logprobs have covered.
    offsets: Vec<Option<usize>>,
}

fn stopped() -> ApiError {
    ApiError::new(500, "engine_stopped", "the model's thread has stopped")
}

impl Generation {
    pub(crate) async fn start(engine: &Engine, endpoint: Endpoint, body: &[u8]) -> Result<Self, ApiError> {
        let (limits, no_defaults) = (RequestLimits::default(), Object::default());
        let request = Request::new(endpoint, Request::open(body, &limits)?.0, &no_defaults, &limits)?;
        let (sampling, rules) = request::settings(engine, &request)?;
        let full = |_| ApiError::new(429, "overloaded", format!("the queue of {MAX_QUEUED} choices is full"));
        let mut places =
            engine.queue.clone().try_acquire_many_owned(request.choices() as u32).map_err(full)?;
        let prompts = request::tokenize(engine, &request).await?;

        // A cached prefix has no logits left to score.
        let scores_prompt = request.scores_prompt();
        let salts = engine.cache_salts.as_ref().filter(|_| !scores_prompt);
        let (sender, updates) = unbounded_channel();
        let job = |choice: usize| {
            let prompt = &prompts[choice / request.n];
            let room = engine.shape.context - prompt.len();
            let max_tokens = request.max_tokens.map_or(room, |asked| room.min(asked as usize));
            Job {
                choice,
                prompt: prompt.clone(),
                cache_salt: salts.map(|salts| salts.hash_one(request.fields.raw("cache_salt"))),
                sampler: Sampler::new(sampling.clone(), (choice % request.n) as u64),
                output: Output::new(engine.tokenizer.clone(), rules.clone(), prompt, max_tokens),
                top_logprobs: request.top_logprobs,
                prompt_scores: scores_prompt.then(Vec::new),
                updates: sender.clone(),
                _place_in_queue: places.split(1),
            }
        };
        engine.jobs.send((0..request.choices()).map(job).collect()).map_err(|_| stopped())?;

        let object = match (endpoint, request.stream) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        let (id, created) =
            (format!("local-{:016x}", rand::random::<u64>()), jiff::Timestamp::now().as_second());
        Ok(Self {
            prompts,
            updates,
            tokenizer: engine.tokenizer.clone(),
            envelope: json!({"id": id, "object": object, "created": created, "model": engine.name}),
            cached_tokens: 0,
            output_tokens: 0,
            unfinished: request.choices(),
            offsets: vec![None; request.choices()],
            request,
        })
    }

    /// The next token of any choice, or its echoed prompt. `None` when all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<(usize, Vec<Step>)>, ApiError> {
        while self.unfinished > 0 {
            let (choice, update) = self.updates.recv().await.ok_or_else(stopped)??;
            let steps = match update {
                Update::Step(step) => {
                    self.output_tokens += 1;
                    vec![step]
                }
                Update::Prefilled { cached, scores } => {
                    // Usage counts each prompt once.
                    self.cached_tokens += if choice % self.request.n == 0 { cached } else { 0 };
                    self.echo(choice / self.request.n, scores)?
                }
            };
            if let Some(last) = steps.last() {
                self.unfinished -= usize::from(last.finish_reason.is_some());
                return Ok(Some((choice, steps)));
            }
        }
        Ok(None)
    }

    fn echo(&self, prompt: usize, scores: Vec<Scores>) -> Result<Vec<Step>, ApiError> {
        if !self.request.echo {
            return Ok(Vec::new());
        }
        let tokens = &self.prompts[prompt];
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        let step = |&token| Step {
            token,
            text: String::new(),
            scores: scores.next().flatten(),
            finish_reason: None,
        };
        let mut steps: Vec<Step> = tokens.iter().map(step).collect();
        steps[0].text = match &self.request.prompts[prompt] {
            Prompt::Text(text) => text.clone(),
            Prompt::Tokens(_) => self.tokenizer.decode(tokens)?,
        };
        steps[tokens.len() - 1].finish_reason = (self.request.max_tokens == Some(0)).then_some("length");
        Ok(steps)
    }

    pub(crate) fn reply(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply = self.envelope.clone();
        reply["choices"] = choices.into();
        if with_usage {
            let (prompt, output) =
                (self.prompts.iter().map(|prompt| prompt.len()).sum::<usize>(), self.output_tokens);
            reply["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
                "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            });
        }
        reply
    }

    pub(crate) fn choice(&mut self, index: usize, steps: &[Step]) -> Value {
        let is_first = self.offsets[index].is_none();
        let text: String = steps.iter().map(|step| step.text.as_str()).collect();
        let finish_reason = steps.last().and_then(|step| step.finish_reason);
        let mut choice =
            json!({"index": index, "logprobs": self.logprobs(index, steps), "finish_reason": finish_reason});
        match (self.request.endpoint, self.request.stream) {
            (Endpoint::Chat, true) if !is_first => choice["delta"] = json!({"content": text}),
            (Endpoint::Chat, stream) => {
                choice[if stream { "delta" } else { "message" }] =
                    json!({"role": "assistant", "content": text})
            }
            _ => choice["text"] = text.into(),
        }
        choice
    }

    fn logprobs(&mut self, index: usize, steps: &[Step]) -> Value {
        let offset = self.offsets[index].get_or_insert(0);
        if self.request.top_logprobs.is_none() {
            return Value::Null;
        }
        let spell = |id: u32| self.tokenizer.decode(&[id]).unwrap_or_default();
        let scored = || steps.iter().map(|step| (step.token, step.scores.as_ref()));
        if self.request.endpoint == Endpoint::Chat {
            let entry = |&(id, logprob): &(u32, f32)| json!({"token": spell(id), "logprob": logprob, "bytes": spell(id).as_bytes()});
            let entries = scored().filter_map(|(id, scores)| {
                let mut chosen = entry(&(id, scores?.chosen));
                chosen["top_logprobs"] = scores?.top.iter().map(entry).collect();
                Some(chosen)
            });
            return json!({"content": entries.collect::<Value>()});
        }
        let alternatives = scored().map(|(id, scores)| -> Option<Map<String, Value>> {
            let listed = scores?.top.iter().copied().chain([(id, scores?.chosen)]);
            Some(listed.map(|(id, logprob)| (spell(id), logprob.into())).collect())
        });
        let mut advance = |id| std::mem::replace(offset, *offset + spell(id).chars().count());
        json!({
            "tokens": scored().map(|(id, _)| spell(id)).collect::<Value>(),
            "token_logprobs": scored().map(|(_, scores)| Some(scores?.chosen)).collect::<Value>(),
            "top_logprobs": alternatives.collect::<Value>(),
            "text_offset": scored().map(|(id, _)| advance(id)).collect::<Value>(),
        })
    }
}
