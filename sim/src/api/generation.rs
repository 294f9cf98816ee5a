//! Reads a request as the imitated engine would, refusals and misreadings included.

use std::sync::atomic::Ordering::Relaxed;

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::dialect::{Dialect, Refusal, refuse};
use crate::engine::Engine;
use crate::{Fault, Options, language, words};

/// Where the pretend model stops by itself when nothing limits it.
const NATURAL_LENGTH: usize = 40;
/// Ollama cannot be made to go on, so there it stops sooner, whatever was asked.
const OLLAMA_LENGTH: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Api {
    Completions,
    Chat,
    OllamaGenerate,
    Responses,
    Messages,
}

pub(crate) struct Prompt {
    pub(crate) text: String,
    pub(crate) ids: Vec<u32>,
    pub(crate) cached: usize,
}

pub(crate) struct Generation {
    pub(crate) api: Api,
    pub(crate) dialect: Dialect,
    pub(crate) model: String,
    pub(crate) number: u64,
    pub(crate) prompts: Vec<Prompt>,
    pub(crate) n: usize,
    pub(crate) length: usize,
    pub(crate) tokens_per_event: usize,
    pub(crate) reasoning_tokens: usize,
    reports_cache: bool,
    pub(crate) finish_reason: &'static str,
    pub(crate) stream: bool,
    pub(crate) include_usage: bool,
    pub(crate) echo: bool,
    pub(crate) logprobs: bool,
    pub(crate) fault: Option<Fault>,
    /// One per choice: what its tokens are drawn from.
    pub(crate) seeds: Vec<u64>,
    /// For each position, where a real distribution was asked for.
    pub(crate) distributions: Vec<Vec<(u32, f64)>>,
    /// A call of the first tool, or an object of the schema, where the request has one.
    pub(crate) structured: Option<Value>,
}

impl Generation {
    pub(crate) fn read(engine: &Engine, api: Api, body: &Value) -> Result<Self, Refusal> {
        let options = &engine.options;
        let dialect = options.dialect;
        let number = engine.requests.fetch_add(1, Relaxed) + 1;
        let model = body["model"].as_str().unwrap_or(&options.model);
        check_model(engine, model)?;
        check_fields(options, body)?;
        let prompts = read_prompts(engine, api, body)?;
        let n = choice_count(dialect, body)?;
        let fault = fault_of(options, number, &prompts[0]);
        check_refusals(dialect, body, fault, &prompts[0])?;

        let settings = if api == Api::OllamaGenerate {
            &body["options"]
        } else {
            body
        };
        let limit = output_limit(dialect, api, settings);
        let length = match limit {
            None => NATURAL_LENGTH,
            Some(limit) if fault == Some(Fault::ShortOutput) => limit.div_ceil(2),
            Some(limit) if dialect == Dialect::Ollama => limit.min(OLLAMA_LENGTH),
            Some(limit) => limit,
        };

        let mut structured = structured(body, fault);
        let is_still_thinking = structured.is_some() && length < options.think;
        if is_still_thinking {
            structured = Some(
                json!({"role": "assistant", "content": null, "reasoning_content": "Let me think."}),
            );
        }

        let finish_reason = match fault {
            Some(Fault::ToolCall) => "tool_calls",
            _ if is_still_thinking => "length",
            _ if structured.is_none() && limit == Some(length) => "length",
            _ => "stop",
        };
        let stream = match fault {
            Some(Fault::AlwaysStream) => true,
            Some(Fault::NeverStream) => false,
            _ => body["stream"]
                .as_bool()
                .unwrap_or(api == Api::OllamaGenerate),
        };

        Ok(Self {
            api,
            dialect,
            model: model.to_owned(),
            number,
            n,
            length,
            tokens_per_event: options.tokens_per_event.get(),
            reasoning_tokens: options.reasoning,
            reports_cache: !dialect.is_text_only() && !options.no_cache_report,
            finish_reason,
            stream,
            include_usage: body["stream_options"]["include_usage"] == true
                || fault == Some(Fault::AlwaysStream),
            echo: body["echo"] == true && dialect.is_complete(),
            logprobs: gives_logprobs(dialect, api, body),
            fault,
            seeds: seeds(&prompts, n, settings, number),
            distributions: distributions(options, body, &prompts[0], length),
            structured,
            prompts,
        })
    }

    pub(crate) fn token(&self, choice: usize, position: usize) -> String {
        if self.fault == Some(Fault::EmptyOutput)
            || (self.fault == Some(Fault::BlankTokens) && position >= self.length / 4)
        {
            return String::new();
        } else if let Some(next) = self.distributions.get(position) {
            return words::spell(next[0].0);
        }
        let position = if self.fault == Some(Fault::Loop) {
            position % 4
        } else {
            position
        };
        words::spell((words::hash((self.seeds[choice], position)) % 18_000) as u32)
    }

    pub(crate) fn usage(&self) -> Value {
        if self.fault == Some(Fault::NoUsage) || self.dialect == Dialect::AiToolkit {
            return Value::Null;
        }

        let (prompts, n) = if self.dialect.is_llama() {
            (&self.prompts[..1], 1)
        } else {
            (&self.prompts[..], self.n)
        };
        let sum = |count: fn(&Prompt) -> usize| prompts.iter().map(count).sum::<usize>();
        let prompt =
            sum(|prompt| prompt.ids.len()) + usize::from(self.fault == Some(Fault::ExtraToken));
        let output = prompts.len() * n * self.length;
        let mut usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output});
        if self.reports_cache {
            let cached = if self.fault == Some(Fault::Cached) {
                prompt
            } else {
                sum(|prompt| prompt.cached)
            };
            usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
        }
        usage
    }
}

/// Only vLLM and Ollama look at the name.
fn check_model(engine: &Engine, model: &str) -> Result<(), Refusal> {
    let name = model.trim_end_matches(":latest");
    let is_known =
        || name == engine.options.model || engine.pulled.lock().iter().any(|pulled| pulled == name);
    if matches!(engine.options.dialect, Dialect::Vllm | Dialect::Ollama) && !is_known() {
        return refuse(404, "the model does not exist");
    }
    Ok(())
}

fn check_fields(options: &Options, body: &Value) -> Result<(), Refusal> {
    if let Some(field) = options
        .refuses
        .iter()
        .find(|field| body.get(field).is_some())
    {
        let message = format!("Unsupported parameter: '{field}' is not supported with this model");
        return refuse(400, &message);
    }

    // llama.cpp answers these mistakes of the client's with a 500.
    let (Dialect::Llama, Some(messages)) = (options.dialect, body["messages"].as_array()) else {
        return Ok(());
    };
    if let Some(message) = messages.iter().find(|message| message["role"].is_null()) {
        let message = format!("Failed to parse messages: Missing 'role' in message: {message}");
        return refuse(500, &message);
    }

    let has_image = |message: &Value| message["content"].to_string().contains("\"image_url\"");
    if !options.vision && messages.iter().any(has_image) {
        return refuse(500, "image input is not supported");
    }
    Ok(())
}

fn choice_count(dialect: Dialect, body: &Value) -> Result<usize, Refusal> {
    let asked = body["n"].as_u64().unwrap_or(1).clamp(1, 4096) as usize;
    match dialect {
        Dialect::OldLlama if asked > 1 => refuse(500, "only one choice is allowed"),
        Dialect::Ollama | Dialect::AiToolkit => Ok(1),
        _ => Ok(asked),
    }
}

/// The fault that a word of the prompt asks for, such as `!busy`, or else the one that `--fault` gives
/// the request with this `number`.
fn fault_of(options: &Options, number: u64, prompt: &Prompt) -> Option<Fault> {
    let mut words = prompt.text.split_whitespace();
    let asked_for = words.find_map(|word| Fault::from_str(word.strip_prefix('!')?, true).ok());
    let scheduled = options.fault.filter(|_| number % options.fault_every == 0);
    asked_for.or(scheduled)
}

fn check_refusals(
    dialect: Dialect,
    body: &Value,
    fault: Option<Fault>,
    prompt: &Prompt,
) -> Result<(), Refusal> {
    if dialect == Dialect::OldLlama && body["echo"] == true {
        return refuse(500, "echo is not supported");
    }
    match fault {
        Some(Fault::ServerError) => {
            refuse(500, &format!("simulated failure on {:.40}", prompt.text))
        }
        Some(Fault::Forbidden) => refuse(403, "simulated content policy"),
        Some(Fault::Busy) => refuse(429, "simulated overload"),
        _ => Ok(()),
    }
}

/// `settings` is the request, or its `options` in Ollama's own API.
fn output_limit(dialect: Dialect, api: Api, settings: &Value) -> Option<usize> {
    let newer_name = settings["max_completion_tokens"]
        .as_u64()
        .filter(|_| !dialect.is_text_only());
    let older_names = ["max_tokens", "num_predict", "max_output_tokens"];
    let stated = newer_name.or(older_names.iter().find_map(|key| settings[key].as_u64()));

    let has_default =
        api == Api::Completions && dialect.is_complete() && settings.get("max_tokens").is_none();
    stated
        .map(|limit| limit as usize)
        .or(has_default.then_some(16))
}

fn gives_logprobs(dialect: Dialect, api: Api, body: &Value) -> bool {
    let are_asked_for = body["logprobs"] == true || body["logprobs"].is_u64();
    let are_dropped =
        dialect == Dialect::AiToolkit || (dialect == Dialect::Ollama && api == Api::Completions);
    are_asked_for && !are_dropped
}

/// One for each choice. A greedy choice depends on its prompt alone.
fn seeds(prompts: &[Prompt], n: usize, settings: &Value, request_number: u64) -> Vec<u64> {
    let is_sampled = settings["temperature"] != 0.0;
    let seed = settings["seed"].as_u64().unwrap_or(request_number);

    let mut seeds = Vec::new();
    for prompt in prompts {
        for sample in 0..n {
            let luck = is_sampled.then_some((seed, sample));
            seeds.push(words::hash((&prompt.ids, luck)));
        }
    }
    seeds
}

/// Along the greedy reply. Empty unless the request asks for five alternatives or more.
fn distributions(
    options: &Options,
    body: &Value,
    prompt: &Prompt,
    length: usize,
) -> Vec<Vec<(u32, f64)>> {
    let alternatives = body["top_logprobs"].as_u64().or(body["logprobs"].as_u64());
    if alternatives < Some(5) {
        return Vec::new();
    }

    let mut prefix = prompt.ids.clone();
    let mut distributions = Vec::new();
    for _ in 0..length {
        let is_distorted = prefix.len() >= options.distort_from;
        let distortion = if is_distorted { options.distort } else { 0.0 };
        let next = language::next_tokens(&prefix, distortion);
        let (likeliest, _) = next[0];
        prefix.push(likeliest);
        distributions.push(next);
    }
    distributions
}

/// The message of a whole reply to a request with tools or a schema.
fn structured(body: &Value, fault: Option<Fault>) -> Option<Value> {
    fn example(schema: &Value) -> Value {
        match schema["type"].as_str() {
            _ if schema["enum"].is_array() => schema["enum"][0].clone(),
            Some("object") => schema["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, schema)| (key, example(schema)))
                .collect(),
            Some("array") => json!([example(&schema["items"])]),
            Some("string") => "word".into(),
            Some("boolean") => true.into(),
            _ => 1.into(),
        }
    }

    if let Some(schema) = body["response_format"]["json_schema"].get("schema") {
        return Some(json!({"role": "assistant", "content": example(schema).to_string()}));
    }
    let tool = body["tools"][0]
        .get("function")
        .filter(|_| fault != Some(Fault::ToolCall))?;
    let function =
        json!({"name": tool["name"], "arguments": example(&tool["parameters"]).to_string()});
    Some(match fault {
        Some(Fault::UnparsedCall) => {
            json!({"role": "assistant", "content": format!("<tool_call>[{function}]")})
        }
        _ => {
            json!({"role": "assistant", "content": null, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]})
        }
    })
}

fn read_prompts(engine: &Engine, api: Api, body: &Value) -> Result<Vec<Prompt>, Refusal> {
    let dialect = engine.options.dialect;
    let templated =
        |messages: &Value| Value::from(words::render(messages, !dialect.is_text_only()));
    let given = match (api, &body["prompt"]) {
        (Api::Chat | Api::Messages, _) => templated(&body["messages"]),
        (Api::Responses, _) => body["input"].clone(),
        (_, Value::String(text)) if dialect == Dialect::Ollama && body["raw"] != true => {
            templated(&json!([{"role": "user", "content": text}]))
        }
        (_, prompt) => prompt.clone(),
    };

    let mut prompts = split(engine, &given)?;
    for prompt in &mut prompts {
        match engine.options.context {
            Some(context) if prompt.ids.len() < context => {}
            Some(context) if dialect.is_text_only() && body["truncate"] != false => {
                prompt.ids.truncate(context / 2);
            }
            Some(_) => return refuse(400, "the prompt exceeds the context length"),
            None => {}
        }
        // llama.cpp knows no salt, and keeps a prompt even when it is told to reuse none.
        let salt = body["cache_salt"]
            .as_str()
            .filter(|_| !dialect.is_llama() && dialect != Dialect::Ollama);
        let may_reuse = body["cache_prompt"] != false || !dialect.is_llama();
        prompt.cached = engine.cached_tokens(&prompt.ids, salt.unwrap_or_default(), may_reuse);
    }
    Ok(prompts)
}

/// Any of the four forms of a prompt, if the dialect takes it.
pub(crate) fn split(engine: &Engine, given: &Value) -> Result<Vec<Prompt>, Refusal> {
    let dialect = engine.options.dialect;
    let each = match given {
        Value::Array(_)
            if dialect.is_text_only() && (dialect != Dialect::Ollama || !given[0].is_string()) =>
        {
            return refuse(400, "prompt must be a string");
        }
        Value::Array(prompts) if given[0].is_string() || given[0].is_array() => &prompts[..],
        single => std::slice::from_ref(single),
    };

    let read = |prompt: &Value| {
        if let Some(text) = prompt.as_str() {
            return Ok(Prompt {
                text: text.to_owned(),
                ids: words::encode(text),
                cached: 0,
            });
        }

        let ids: Vec<u32> = serde_json::from_value(prompt.clone()).unwrap_or_default();
        if ids.iter().any(|&id| id >= words::VOCABULARY) {
            engine.crashed.fetch_or(dialect == Dialect::Sglang, Relaxed);
            return refuse(400, "a token id is outside the vocabulary");
        }
        if ids.is_empty() {
            return refuse(400, "the prompt is empty or malformed");
        }
        Ok(Prompt {
            text: words::decode(&ids),
            ids,
            cached: 0,
        })
    };
    each.iter().map(read).collect()
}
