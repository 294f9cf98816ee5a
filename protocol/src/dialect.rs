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
        Dialect::all()
            .find(|row| row.quirks.owner == Some(owner))
            .map(|row| row.engine)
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

/// The series in an engine's own `/metrics`. Each list has the names that its versions have used.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MetricNames {
    pub running: &'static [&'static str],
    pub waiting: &'static [&'static str],
    pub kv_use: &'static [&'static str],
    pub cache_hit_tokens: &'static [&'static str],
    pub output_tokens: &'static [&'static str],
    pub draft_tokens: &'static [&'static str],
    pub accepted_tokens: &'static [&'static str],
    /// A gauge, where there are no counters of drafted and accepted tokens.
    pub acceptance: &'static [&'static str],
}

const NO_METRICS: MetricNames = MetricNames {
    running: &[],
    waiting: &[],
    kv_use: &[],
    cache_hit_tokens: &[],
    output_tokens: &[],
    draft_tokens: &[],
    accepted_tokens: &[],
    acceptance: &[],
};

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quirks {
    /// What it puts in `owned_by` at `/v1/models`.
    pub owner: Option<&'static str>,
    /// A route, and the member of its reply that holds the engine's version.
    pub version: Option<(&'static str, &'static str)>,
    /// A route, and a JSON pointer to the context length, where `/v1/models` may lack it.
    pub context: Option<(&'static str, &'static str)>,
    /// What it tells of how it is set up: a name, a route, and a JSON pointer or a metric's label.
    pub settings: &'static [(&'static str, &'static str, &'static str)],
    pub metrics: MetricNames,
    /// A token id outside the vocabulary brings it down.
    pub trusts_ids: bool,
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
    owner: None,
    version: None,
    context: None,
    settings: &[],
    metrics: NO_METRICS,
    trusts_ids: false,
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
    owner: Some("llamacpp"),
    version: Some(("/props", "build_info")),
    context: Some(("/props", "/default_generation_settings/n_ctx")),
    // Its `speculative.types` says "none" even when it speculates.
    settings: &[
        ("quantization", "/props", "/model_ftype"),
        ("slots", "/props", "/total_slots"),
    ],
    metrics: MetricNames {
        running: &["llamacpp:requests_processing"],
        waiting: &["llamacpp:requests_deferred"],
        kv_use: &["llamacpp:kv_cache_usage_ratio"],
        cache_hit_tokens: &["llamacpp:prompt_tokens_cached_total"],
        output_tokens: &["llamacpp:tokens_predicted_total"],
        draft_tokens: &["llamacpp:spec_decode_num_draft_tokens_total"],
        accepted_tokens: &["llamacpp:spec_decode_num_accepted_tokens_total"],
        ..NO_METRICS
    },
    scores_prompts: false,
    guards_context: true,
    neutral_sampling: r#"{"top_k": 0, "min_p": 0, "repeat_penalty": 1}"#,
    hangs_up: true,
    ignores: &["min_tokens"],
    tokenize: Some(TokenizeApi::Content),
    cache: CacheSwitch::CachePrompt,
    health_path: "/health",
    ..OPENAI
};

const LLAMA_CPP_BEFORE_IDS: Quirks = Quirks {
    guards_context: false,
    own_template: true,
    newer_apis: false,
    ..LLAMA_CPP
};

const VLLM: Quirks = Quirks {
    owner: Some("vllm"),
    version: Some(("/version", "version")),
    settings: &[
        ("KV type", "/metrics", "cache_dtype"),
        ("prefix cache", "/metrics", "enable_prefix_caching"),
    ],
    metrics: MetricNames {
        running: &["vllm:num_requests_running"],
        waiting: &["vllm:num_requests_waiting"],
        kv_use: &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
        cache_hit_tokens: &["vllm:prefix_cache_hits_total"],
        output_tokens: &["vllm:generation_tokens_total"],
        draft_tokens: &["vllm:spec_decode_num_draft_tokens_total"],
        accepted_tokens: &["vllm:spec_decode_num_accepted_tokens_total"],
        ..NO_METRICS
    },
    samples: true,
    echo: true,
    guards_context: true,
    neutral_sampling: r#"{"top_k": -1, "min_p": 0, "repetition_penalty": 1}"#,
    tokenize: Some(TokenizeApi::Prompt),
    cache: CacheSwitch::Salt,
    health_path: "/health",
    ..OPENAI
};

const SGLANG: Quirks = Quirks {
    owner: Some("sglang"),
    version: Some(("/server_info", "version")),
    settings: &[
        ("dtype", "/server_info", "/dtype"),
        ("quantization", "/server_info", "/quantization"),
        ("slots", "/server_info", "/max_running_requests"),
        ("KV type", "/server_info", "/kv_cache_dtype"),
        ("tensor parallel", "/server_info", "/tp_size"),
        ("data parallel", "/server_info", "/dp_size"),
        ("speculation", "/server_info", "/speculative_algorithm"),
    ],
    metrics: MetricNames {
        running: &["sglang:num_running_reqs"],
        waiting: &["sglang:num_queue_reqs"],
        kv_use: &["sglang:token_usage"],
        cache_hit_tokens: &["sglang:cached_tokens_total"],
        output_tokens: &["sglang:generation_tokens_total"],
        acceptance: &["sglang:spec_accept_rate"],
        ..NO_METRICS
    },
    trusts_ids: true,
    // Its `/health` generates a token.
    health_path: "/v1/models",
    ..VLLM
};

const OLLAMA: Quirks = Quirks {
    owner: Some("library"),
    version: Some(("/api/version", "version")),
    settings: &[("quantization", "/api/show", "/details/quantization_level")],
    scores_prompts: false,
    raw_generate: true,
    own_template: true,
    ignores: &[
        "ignore_eos",
        "min_tokens",
        "logit_bias",
        "suffix",
        "tool_choice",
    ],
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

const LOCAL: Quirks = Quirks {
    owner: Some("paceline-local"),
    settings: LLAMA_CPP.settings,
    metrics: MetricNames {
        running: &["paceline_local_sequences_running"],
        waiting: &["paceline_local_sequences_waiting"],
        kv_use: &["paceline_local_kv_cache_usage_ratio"],
        cache_hit_tokens: &["paceline_local_cached_tokens_total"],
        output_tokens: &["paceline_local_output_tokens_total"],
        ..NO_METRICS
    },
    newer_apis: false,
    neutral_sampling: "{}",
    ..VLLM
};

/// An engine with two rows is asked which prompts it takes. Its first row is its usual one.
const DIALECTS: [(Engine, PromptForm, Quirks); 8] = [
    (Engine::LlamaCpp, PromptForm::Tokens, LLAMA_CPP),
    (Engine::LlamaCpp, PromptForm::Text, LLAMA_CPP_BEFORE_IDS),
    (Engine::Vllm, PromptForm::Tokens, VLLM),
    (Engine::Sglang, PromptForm::Tokens, SGLANG),
    (Engine::Ollama, PromptForm::Text, OLLAMA),
    (Engine::AiToolkit, PromptForm::Chat, AI_TOOLKIT),
    (Engine::Openai, PromptForm::Tokens, OPENAI),
    (Engine::Local, PromptForm::Tokens, LOCAL),
];

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub engine: Engine,
    pub prompts: PromptForm,
    pub quirks: Quirks,
}

impl Dialect {
    /// The engine's row. `prompts` is what it was seen, or is configured, to take.
    pub fn new(engine: Engine, prompts: Option<PromptForm>) -> Self {
        let rows = || Self::all().filter(|row| row.engine == engine);
        let row = rows()
            .find(|row| prompts.is_none_or(|prompts| prompts == row.prompts))
            .or(rows().last());
        let row = row.expect("every engine has a row");
        Self {
            prompts: prompts.unwrap_or(row.prompts),
            ..row
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        DIALECTS.into_iter().map(|(engine, prompts, quirks)| Self {
            engine,
            prompts,
            quirks,
        })
    }

    /// A Paceline gateway that fronts this engine: what it repairs counts as working.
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
            settings: &[],
            ..VLLM
        };

        Self {
            prompts,
            quirks,
            ..self
        }
    }
}
