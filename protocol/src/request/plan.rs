//! Expands one request into the upstream calls that do its work on one backend.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;

use super::ollama;
use crate::json::Object;
use crate::{Dialect, Endpoint, Engine, Prompt, Request, Target, Wire};

/// Seeds that we make up stay below this, since some engines keep a seed in 32 signed bits.
const SEED_RANGE: u64 = 1 << 30;

/// One prompt, in a form that the backend takes.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// `None` where the request carries it as written, as it does chat messages.
    pub prompt: Option<Prompt>,
    /// How many tokens the client meant it to be, where that is known.
    pub tokens: Option<u32>,
    /// The prompt as text, where [`Plan::mends_echo`].
    pub echo: Option<String>,
}

/// One upstream request, and how its reply fits into the client's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    pub wire: Wire,
    pub body: Bytes,
    /// Which of the request's prompts this is.
    pub input: usize,
    pub prompt_tokens_sent: Option<u32>,
    pub output_tokens_asked: Option<u32>,
    /// Goes in [`SESSION_HEADERS`](crate::SESSION_HEADERS).
    #[doc(hidden)]
    pub session: Option<u64>,
    pub(crate) stream: bool,
    pub(crate) first_choice: usize,
    pub(crate) choices: usize,
    /// Usage counts each prompt once, however many calls sample it.
    pub(crate) counts_prompt: bool,
    pub(crate) echo: Option<String>,
}

/// Calls are built on demand: thousands of copies of a large body would not fit in memory.
#[derive(Debug)]
pub struct Plan {
    wire: Wire,
    shared: Object<'static>,
    inputs: Vec<Input>,
    /// Ids that go on unchanged are not written out again.
    ids_json: Option<Arc<str>>,
    calls_per_input: usize,
    choices_per_call: usize,
    max_tokens: Option<u32>,
    first_seed: i128,
}

impl Plan {
    /// Whether the prompt has to be put in front of the output here, since the engine will not.
    pub fn mends_echo(request: &Request, wire: Wire, dialect: &Dialect) -> bool {
        let engine_echoes = dialect.quirks.echo || request.scores_prompt();
        request.echo && (wire.is_chat() || !engine_echoes)
    }

    /// `entropy` seeds expanded samples where the client gave no seed.
    pub fn new(
        request: &Request,
        target: &Target,
        wire: Wire,
        inputs: Vec<Input>,
        max_tokens: Option<u32>,
        entropy: u64,
    ) -> Self {
        let mut shared = request.fields.clone();
        shared.set("model", target.upstream_model);
        let choices_per_call = if target.dialect.quirks.samples {
            request.n
        } else {
            1
        };
        if request.endpoint.has_choices() {
            fit_streaming(&mut shared, request, target, wire);
            fit_generation(&mut shared, request, target, wire);
            if choices_per_call > 1 {
                shared.set("n", choices_per_call);
            }

            // A rendered chat with no limit must say so, or it gets the completions default of 16.
            if max_tokens.is_some() || !wire.is_chat() {
                // Every known engine takes the older name, and some hosted models only the newer.
                let keeps_name = wire.is_chat() && target.dialect.engine == Engine::Openai;
                let key = if keeps_name {
                    request.length_key
                } else {
                    "max_tokens"
                };
                shared.set(key, max_tokens);
            }
        } else if request.stream {
            shared.set("stream", true);
        }

        // To llama.cpp, -1 means "any seed".
        let seed = request
            .fields
            .get::<i128>("seed")
            .filter(|&seed| seed != -1);
        Self {
            wire,
            shared,
            ids_json: request.ids_json.clone().filter(|_| {
                inputs[0].prompt.is_none() || inputs[0].prompt.as_ref() == request.prompts.first()
            }),
            inputs,
            calls_per_input: request.n / choices_per_call,
            choices_per_call,
            max_tokens,
            first_seed: seed.unwrap_or((entropy % SEED_RANGE).into()),
        }
    }

    pub fn wire(&self) -> Wire {
        self.wire
    }

    pub fn call_count(&self) -> usize {
        if self.keeps_batch_whole() {
            1
        } else {
            self.inputs.len() * self.calls_per_input
        }
    }

    /// Returns the prompt's length, where that is known.
    fn put_prompt<'a>(&'a self, input: &Input, body: &mut Object<'a>) -> Option<u32> {
        // An embedding batch is one forward pass upstream; splitting it would only slow it.
        if self.keeps_batch_whole() && self.inputs.len() > 1 {
            let prompts: Vec<_> = self.inputs.iter().map(|input| &input.prompt).collect();
            body.set("input", prompts);
            return self.inputs.iter().map(|input| input.tokens).sum();
        }

        let key = if self.keeps_batch_whole() {
            "input"
        } else {
            "prompt"
        };
        match (&input.prompt, &self.ids_json) {
            (Some(prompt), _) if self.keeps_batch_whole() => body.set(key, prompt),
            (Some(prompt), _) if self.wire.is_chat() => {
                body.set("messages", [json!({"role": "user", "content": prompt})]);
            }
            // The client's own text of its ids is quicker to copy than to write again.
            (_, Some(ids)) => body.set_raw(key, &**ids),
            (Some(prompt), None) => body.set(key, prompt),
            (None, None) => {}
        }
        input.tokens
    }

    pub fn call(&self, number: usize) -> Call {
        let position = number / self.calls_per_input;
        let sample = number % self.calls_per_input;
        let input = &self.inputs[position];
        let mut body = Object::default();
        body.extend_from(&self.shared);
        let prompt_tokens_sent = self.put_prompt(input, &mut body);
        if self.calls_per_input > 1 {
            // Negative and huge seeds count down, to stay clear of -1 and inside 64 bits.
            let step = if self.first_seed < 0 || self.first_seed > i64::MAX as i128 / 2 {
                -1
            } else {
                1
            };
            body.set(
                "seed",
                self.first_seed.saturating_add(step * sample as i128),
            );
        }

        if self.wire == Wire::OllamaGenerate {
            ollama::rewrite(&mut body);
        }
        Call {
            wire: self.wire,
            body: body.to_json().into(),
            input: position,
            session: None,
            prompt_tokens_sent,
            output_tokens_asked: self
                .max_tokens
                .map(|each| each.saturating_mul(self.choices_per_call as u32)),
            stream: self.shared.is_set("stream"),
            first_choice: number * self.choices_per_call,
            choices: self.choices_per_call,
            counts_prompt: sample == 0,
            echo: input.echo.clone(),
        }
    }

    fn keeps_batch_whole(&self) -> bool {
        matches!(self.wire, Wire::OpenAi(endpoint) if !endpoint.generates())
    }
}

fn fit_streaming(body: &mut Object, request: &Request, target: &Target, wire: Wire) {
    // Engines will not stream these.
    let needs_whole =
        request.scores_prompt() || body.is_set("best_of") || body.raw("prompt_logprobs").is_some();
    let stream = request.stream || (target.always_stream && !needs_whole);
    let client_options = body.take("stream_options").unwrap_or_default();
    if stream || wire == Wire::OllamaGenerate {
        body.set("stream", stream);
    }
    if stream && target.dialect.quirks.stream_options && wire != Wire::OllamaGenerate {
        let mut options = Object::parse(&client_options).unwrap_or_default();
        options.set("include_usage", true);
        body.set_raw("stream_options", options.to_json());
    }
}

fn fit_generation(body: &mut Object, request: &Request, target: &Target, wire: Wire) {
    if request.echo && !Plan::mends_echo(request, wire, target.dialect) {
        body.set("echo", true);
    }
    if request.endpoint == Endpoint::Chat && wire.is_chat() {
        return;
    }
    if request.endpoint == Endpoint::Chat {
        for key in [
            "messages",
            "add_generation_prompt",
            "chat_template_kwargs",
            "top_logprobs",
        ] {
            body.remove(key);
        }
    }

    body.remove("logprobs");
    match request.top_logprobs {
        Some(top) if wire != Wire::OpenAi(Endpoint::Completions) => {
            body.set("logprobs", true);
            body.set("top_logprobs", top);
        }
        // llama.cpp reads 0 as "none at all"; the extra alternative is cut from the reply.
        Some(0) if !target.dialect.quirks.scores_prompts => body.set("logprobs", 1),
        Some(top) => body.set("logprobs", top),
        None => {}
    }
}
