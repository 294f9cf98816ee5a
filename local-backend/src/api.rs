//! Turns a request into jobs, and their steps into OpenAI's shapes.

use std::sync::Arc;

use paceline_catalog::{LocalTokenizer, Tokenizer};
use paceline_protocol::{ApiError, Endpoint, Object, Prompt, Request, RequestLimits, check_vocabulary};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::Engine;
use crate::output::{Output, Step, StopRules};
use crate::sampler::{Sampler, Sampling};
use crate::scheduler::Job;

const UNSUPPORTED: [&str; 5] = ["tools", "functions", "suffix", "guided_json", "grammar"];
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;

#[derive(Deserialize)]
struct Stopping {
    stop: Option<Stops>,
    ignore_eos: Option<bool>,
    min_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop` to be a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

/// A request that is being generated. Dropping it cancels what is left.
pub(crate) struct Generation {
    pub(crate) request: Request,
    steps: UnboundedReceiver<Result<(usize, Step), ApiError>>,
    tokenizer: Arc<LocalTokenizer>,
    envelope: Value,
    prompt_tokens: usize,
    output_tokens: usize,
    unfinished: usize,
    /// Per choice: `None` until it has begun, then the characters that its logprobs have covered.
    offsets: Vec<Option<usize>>,
}

impl Generation {
    pub(crate) async fn start(engine: &Engine, endpoint: Endpoint, body: &[u8]) -> Result<Self, ApiError> {
        let (limits, no_defaults) = (RequestLimits::default(), Object::default());
        let request = Request::new(endpoint, Request::open(body, &limits)?.0, &no_defaults, &limits)?;
        let (sampling, rules) = read_settings(engine, &request)?;
        let prompts = tokenize(engine, &request).await?;
        let (sender, steps) = unbounded_channel();
        for choice in 0..request.choices() {
            let prompt = &prompts[choice / request.n];
            let room = engine.shape.max_position_embeddings - prompt.len();
            let max_tokens = request.max_tokens.map_or(room, |asked| room.min(asked as usize));
            engine.scheduler.submit(Job {
                choice,
                prompt: prompt.clone(),
                sampler: Sampler::new(sampling.clone(), (choice % request.n) as u64),
                output: Output::new(engine.tokenizer.clone(), rules.clone(), prompt, max_tokens),
                top_logprobs: request.top_logprobs,
                steps: sender.clone(),
            })?;
        }
        let object = match (endpoint, request.stream) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        let (id, created) =
            (format!("local-{:016x}", rand::random::<u64>()), jiff::Timestamp::now().as_second());
        Ok(Self {
            steps,
            tokenizer: engine.tokenizer.clone(),
            envelope: json!({"id": id, "object": object, "created": created, "model": engine.name}),
            prompt_tokens: prompts.iter().map(|prompt| prompt.len()).sum(),
            output_tokens: 0,
            unfinished: request.choices(),
            offsets: vec![None; request.choices()],
            request,
        })
    }

    /// The next token of any choice, or `None` when all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<(usize, Step)>, ApiError> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let stopped = || ApiError::new(500, "engine_stopped", "the model's thread has stopped");
        let (choice, step) = self.steps.recv().await.ok_or_else(stopped)??;
        self.output_tokens += 1;
        self.unfinished -= usize::from(step.finish_reason.is_some());
        Ok(Some((choice, step)))
    }

    pub(crate) fn reply(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply = self.envelope.clone();
        reply["choices"] = choices.into();
        if with_usage {
            let (prompt, output) = (self.prompt_tokens, self.output_tokens);
            reply["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output});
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
        let scored = || steps.iter().filter_map(|step| Some((step.token, step.scores.as_ref()?)));
        if self.request.endpoint == Endpoint::Chat {
            let entry = |&(id, logprob): &(u32, f32)| json!({"token": spell(id), "logprob": logprob, "bytes": spell(id).as_bytes()});
            let entries = scored().map(|(id, scores)| {
                let mut chosen = entry(&(id, scores.chosen));
                chosen["top_logprobs"] = scores.top.iter().map(entry).collect();
                chosen
            });
            return json!({"content": entries.collect::<Value>()});
        }
        let alternatives = scored().map(|(id, scores)| -> Map<String, Value> {
            scores
                .top
                .iter()
                .chain([&(id, scores.chosen)])
                .map(|&(id, logprob)| (spell(id), logprob.into()))
                .collect()
        });
        let mut advance = |id| std::mem::replace(offset, *offset + spell(id).chars().count());
        json!({
            "tokens": scored().map(|(id, _)| spell(id)).collect::<Value>(),
            "token_logprobs": scored().map(|(_, scores)| scores.chosen).collect::<Value>(),
            "top_logprobs": alternatives.collect::<Value>(),
            "text_offset": scored().map(|(id, _)| advance(id)).collect::<Value>(),
        })
    }
}

fn read_settings(engine: &Engine, request: &Request) -> Result<(Arc<Sampling>, Arc<StopRules>), ApiError> {
    let fields = &request.fields;
    let wants_format = fields.get::<Value>("response_format").is_some_and(|format| format["type"] != "text");
    let unsupported = [("echo", request.echo), ("response_format", wants_format)]
        .into_iter()
        .chain(UNSUPPORTED.map(|key| (key, fields.is_set(key))));
    if let Some((key, _)) = unsupported.into_iter().find(|(_, asked)| *asked) {
        return Err(ApiError::new(
            400,
            "unsupported_feature",
            format!("the bundled engine does not support `{key}`"),
        )
        .with_param(key));
    }
    let json = fields.to_json();
    let mistyped = |error| {
        ApiError::new(400, "invalid_value", format!("a sampling setting has the wrong type: {error}"))
    };
    let (sampling, stopping): (Sampling, Stopping) =
        (serde_json::from_str(&json).map_err(mistyped)?, serde_json::from_str(&json).map_err(mistyped)?);
    let mut strings = match stopping.stop {
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
        None => Vec::new(),
    };
    strings.retain(|stop| !stop.is_empty());
    let is_fraction = |value: Option<f32>| value.is_none_or(|value| (0.0..=1.0).contains(&value));
    for (key, holds, rule) in [
        ("max_tokens", request.max_tokens != Some(0), "1 or more".to_owned()),
        ("temperature", sampling.temperature.is_none_or(|value| value >= 0.0), "0 or more".to_owned()),
        ("top_p", is_fraction(sampling.top_p), "between 0 and 1".to_owned()),
        ("min_p", is_fraction(sampling.min_p), "between 0 and 1".to_owned()),
        ("logprobs", request.top_logprobs <= Some(MAX_TOP_LOGPROBS), format!("at most {MAX_TOP_LOGPROBS}")),
        ("stop", strings.len() <= MAX_STOP_STRINGS, format!("at most {MAX_STOP_STRINGS} strings")),
    ] {
        if !holds {
            return Err(ApiError::invalid(key, format!("`{key}` must be {rule}")));
        }
    }
    let tokens = if stopping.ignore_eos == Some(true) { Vec::new() } else { engine.shape.eos_tokens() };
    Ok((sampling.into(), StopRules { strings, tokens, min_tokens: stopping.min_tokens.unwrap_or(0) }.into()))
}

async fn tokenize(engine: &Engine, request: &Request) -> Result<Vec<Arc<[u32]>>, ApiError> {
    let (tokenizer, key) = (Tokenizer::Local(engine.tokenizer.clone()), request.endpoint.input_key());
    check_vocabulary(key, &request.prompts, engine.shape.vocab_size as u32)?;
    let mut prompts: Vec<Arc<[u32]>> = Vec::new();
    for prompt in &request.prompts {
        prompts.push(match prompt {
            Prompt::Text(text) => tokenizer.encode(text, true).await?.into(),
            Prompt::Tokens(ids) => ids[..].into(),
        });
    }
    if request.endpoint == Endpoint::Chat {
        prompts.push(tokenizer.encode_chat(&request.fields).await?.into());
    }
    let context = engine.shape.max_position_embeddings;
    match prompts.iter().map(|prompt| prompt.len()).find(|length| !(1..context).contains(length)) {
        Some(length) => {
            let message = format!(
                "the prompt has {length} tokens; the context length of {context} allows 1 to {}",
                context - 1
            );
            Err(ApiError::new(400, "context_length_exceeded", message).with_param(key))
        }
        None => Ok(prompts),
    }
}
