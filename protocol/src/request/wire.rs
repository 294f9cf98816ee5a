//! Which of an engine's APIs can carry a request, or why none can.

use crate::{ApiError, Dialect, Endpoint, Engine, PromptForm, Request};

/// Chat features that live in the engine's chat handler, which a rendered prompt goes around.
const NEEDS_ENGINE_CHAT: [&str; 3] = ["tools", "functions", "response_format"];

/// The backend that a request is being fitted to.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub backend: &'a str,
    pub upstream_model: &'a str,
    pub dialect: &'a Dialect,
    /// Chat is rendered here and sent as a completion.
    pub render_chat: bool,
    /// Ask for a stream even when the client did not, so that there is a first token to time.
    pub always_stream: bool,
}

/// The API that is spoken upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wire {
    OpenAi(Endpoint),
    OllamaGenerate,
}

impl Wire {
    /// Refuses whatever the engine would get wrong in silence and we cannot repair.
    pub fn choose(request: &Request, target: &Target) -> Result<Self, ApiError> {
        let dialect = target.dialect;
        let fields = &request.fields;
        let quirks = &dialect.quirks;
        let refuse =
            |param, feature: &str| Err(ApiError::unsupported(target.backend, param, feature));
        let chat_only = dialect.prompts == PromptForm::Chat;

        if !request.endpoint.has_choices() {
            let is_served = match request.endpoint {
                Endpoint::Responses
                | Endpoint::Messages
                | Endpoint::CountTokens
                | Endpoint::InputTokens
                | Endpoint::Compact
                | Endpoint::StoredResponse => quirks.newer_apis,
                // A server of unknown kind may be a gateway before one.
                native if native.is_llama_cpps() => {
                    matches!(dialect.engine, Engine::LlamaCpp | Engine::Openai)
                }
                _ => true,
            };

            if !is_served {
                return refuse("model", request.endpoint.path());
            }
            return Ok(Self::OpenAi(request.endpoint));
        }

        let asks_for = |key: &str| match key {
            "logprobs" => request.top_logprobs.is_some(),
            "tool_choice" => {
                fields.is_set(key) && fields.raw(key) != Some("\"auto\"") && fields.is_set("tools")
            }
            "min_tokens" if !quirks.ignores.contains(&"ignore_eos") => {
                fields.is_set(key) && !fields.is_set("ignore_eos")
            }
            _ => fields.is_set(key),
        };

        if let Some(key) = quirks.ignores.iter().find(|key| asks_for(key)) {
            return refuse(key, &format!("`{key}`: {} would ignore it", dialect.engine));
        }
        if chat_only || !quirks.scores_prompts {
            if request.scores_prompt() {
                return refuse("echo", "prompt logprobs (`echo` with `logprobs`)");
            }
            if request.max_tokens == Some(0) {
                return refuse(
                    "max_tokens",
                    "`max_tokens: 0`: it would generate all the same",
                );
            }
        }

        if request.endpoint == Endpoint::Chat && target.render_chat {
            if chat_only {
                return refuse("messages", "`template = \"gateway\"`: it takes only chat");
            }
            if let Some(key) = NEEDS_ENGINE_CHAT.iter().find(|key| fields.is_set(key)) {
                return refuse(
                    key,
                    &format!("`{key}` while `template = \"gateway\"` is set"),
                );
            }
        } else if request.endpoint == Endpoint::Chat || chat_only {
            return Ok(Self::OpenAi(Endpoint::Chat));
        }

        Ok(if quirks.raw_generate {
            Self::OllamaGenerate
        } else {
            Self::OpenAi(Endpoint::Completions)
        })
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::OpenAi(endpoint) => endpoint.path(),
            Self::OllamaGenerate => "/api/generate",
        }
    }

    /// Whether the engine renders the messages into a prompt itself.
    pub fn is_chat(self) -> bool {
        self == Self::OpenAi(Endpoint::Chat)
    }
}
