//! What each engine takes and what it gets wrong, as data. A new engine is a new row.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Engine {
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    Vllm,
    Sglang,
    Ollama,
    AiToolkit,
    Openai,
    Local,
}

impl Engine {
    /// The engine that signs its `/v1/models` entries with this `owned_by`.
    pub fn from_owner(owner: &str) -> Option<Self> {
        match owner {
            "llamacpp" => Some(Self::LlamaCpp),
            "vllm" => Some(Self::Vllm),
            "sglang" => Some(Self::Sglang),
            "library" => Some(Self::Ollama),
            "paceline-local" => Some(Self::Local),
            _ => None,
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The most exact form of prompt that an engine takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PromptForm {
    Tokens,
    Text,
    Chat,
}

impl fmt::Display for PromptForm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The field in which `/tokenize` takes its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenizeApi {
    Content,
    Prompt,
}

/// How one request is kept out of the prefix cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSwitch {
    /// `cache_prompt: false`
    CachePrompt,
    /// A `cache_salt` that no other request has.
    Salt,
    /// It caches, and a request cannot ask it not to.
    Missing,
    /// Nothing is known of a cache.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quirks {
    /// `n` works, and usage counts every sample.
    pub samples: bool,
    pub echo: bool,
    /// `echo` with `logprobs` scores the prompt, and `max_tokens: 0` generates nothing.
    pub scores_prompts: bool,
    /// A prompt past the context is refused rather than cut.
    pub guards_context: bool,
    /// Completions go to `/api/generate`, because `/v1/completions` adds a chat template.
    pub raw_generate: bool,
    pub stream_options: bool,
    /// It closes the connection after a stream, though its headers promise to keep it.
    pub hangs_up: bool,
    /// By default it renders chat with a built-in template, not the model's.
    pub own_template: bool,
    /// Serves `/v1/responses` and `/v1/messages`.
    pub newer_apis: bool,
    /// Fields that it accepts and then ignores.
    pub ignores: &'static [&'static str],
    /// A JSON object that switches off the sampling which the engine applies unasked.
    pub neutral_sampling: &'static str,
    pub tokenize: Option<TokenizeApi>,
    pub cache: CacheSwitch,
    /// Answers without generating.
    pub health_path: &'static str,
}

const OPENAI: Quirks = Quirks {
    samples: false,
    echo: false,
    // Taken on trust, and checked in the reply.
    scores_prompts: true,
    guards_context: false,
    raw_generate: false,
    stream_options: true,
    hangs_up: false,
    own_template: false,
    newer_apis: true,
    ignores: &[],
    neutral_sampling: "{}",
    tokenize: None,
    cache: CacheSwitch::Unknown,
    health_path: "/v1/models",
};

const LLAMA_CPP: Quirks = Quirks {
    scores_prompts: false,
    guards_context: true,
    neutral_sampling: r#"{"top_k": 0, "min_p": 0, "repeat_penalty": 1}"#,
    hangs_up: true,
    tokenize: Some(TokenizeApi::Content),
    cache: CacheSwitch::CachePrompt,
    health_path: "/health",
    ..OPENAI
};

const LLAMA_CPP_BEFORE_IDS: Quirks =
    Quirks { guards_context: false, own_template: true, newer_apis: false, ..LLAMA_CPP };

const VLLM: Quirks = Quirks {
    samples: true,
    echo: true,
    guards_context: true,
    neutral_sampling: r#"{"top_k": -1, "min_p": 0, "repetition_penalty": 1}"#,
    tokenize: Some(TokenizeApi::Prompt),
    cache: CacheSwitch::Salt,
    health_path: "/health",
    ..OPENAI
};

// Its `/health` generates a token.
const SGLANG: Quirks = Quirks { health_path: "/v1/models", ..VLLM };

const OLLAMA: Quirks = Quirks {
    scores_prompts: false,
    raw_generate: true,
    own_template: true,
    ignores: &["ignore_eos", "min_tokens", "logit_bias", "suffix"],
    neutral_sampling: LLAMA_CPP.neutral_sampling,
    cache: CacheSwitch::Missing,
    ..OPENAI
};

const AI_TOOLKIT: Quirks = Quirks {
    scores_prompts: false,
    stream_options: false,
    newer_apis: false,
    ignores: &["ignore_eos", "min_tokens", "logprobs"],
    ..OPENAI
};

const LOCAL: Quirks = Quirks { newer_apis: false, neutral_sampling: "{}", ..VLLM };

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub engine: Engine,
    pub prompts: PromptForm,
    pub quirks: Quirks,
}

impl Dialect {
    /// The engine's row. `prompts` is what it was seen, or is configured, to take.
    pub fn new(engine: Engine, prompts: Option<PromptForm>) -> Self {
        let prompts = prompts.unwrap_or(match engine {
            Engine::Ollama => PromptForm::Text,
            Engine::AiToolkit => PromptForm::Chat,
            _ => PromptForm::Tokens,
        });
        let quirks = match engine {
            Engine::LlamaCpp if prompts == PromptForm::Tokens => LLAMA_CPP,
            Engine::LlamaCpp => LLAMA_CPP_BEFORE_IDS,
            Engine::Vllm => VLLM,
            Engine::Sglang => SGLANG,
            Engine::Ollama => OLLAMA,
            Engine::AiToolkit => AI_TOOLKIT,
            Engine::Openai => OPENAI,
            Engine::Local => LOCAL,
        };
        Self { engine, prompts, quirks }
    }

    /// A Paceline gateway that fronts this engine: what it mends counts as working.
    pub fn behind_gateway(self) -> Self {
        let prompts = match self.prompts {
            PromptForm::Chat => PromptForm::Chat,
            _ => PromptForm::Tokens,
        };
        let quirks = Quirks {
            ignores: self.quirks.ignores,
            neutral_sampling: self.quirks.neutral_sampling,
            cache: self.quirks.cache,
            own_template: self.quirks.own_template,
            ..VLLM
        };
        Self { prompts, quirks, ..self }
    }
}
