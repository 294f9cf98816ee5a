//! The engines that can be imitated.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use clap::ValueEnum;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Dialect {
    /// Does everything as OpenAI's API describes
    #[default]
    Openai,
    #[value(name = "llama.cpp")]
    Llama,
    /// llama.cpp before it took token ids
    #[value(name = "llama.cpp-old")]
    OldLlama,
    Vllm,
    Sglang,
    Ollama,
    AiToolkit,
}

/// A status and a message.
pub(crate) type Refusal = (u16, String);

pub(crate) fn refuse<T>(status: u16, message: &str) -> Result<T, Refusal> {
    Err((status, message.to_owned()))
}

impl Dialect {
    pub(crate) fn is_llama(self) -> bool {
        matches!(self, Self::Llama | Self::OldLlama)
    }

    /// Echoes, counts every choice, and stops completions at 16 tokens.
    pub(crate) fn is_complete(self) -> bool {
        matches!(self, Self::Openai | Self::Vllm | Self::Sglang)
    }

    /// Takes one string, cuts it to fit, and has a chat template of its own.
    pub(crate) fn is_text_only(self) -> bool {
        matches!(self, Self::OldLlama | Self::Ollama | Self::AiToolkit)
    }

    pub(crate) fn owner(self) -> &'static str {
        match self {
            Self::Openai => "paceline-sim",
            Self::Llama | Self::OldLlama => "llamacpp",
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::Ollama => "library",
            Self::AiToolkit => "",
        }
    }

    pub(crate) fn error_body(self, (status, message): &Refusal) -> Value {
        match self {
            Self::Sglang => {
                json!({"object": "error", "message": message, "type": "BadRequestError", "code": status})
            }
            Self::Llama | Self::OldLlama | Self::Vllm => {
                json!({"error": {"message": message, "code": status}})
            }
            _ => {
                json!({"error": {"message": message, "type": "invalid_request_error", "param": null, "code": null}})
            }
        }
    }

    pub(crate) fn answer(self, result: Result<impl IntoResponse, Refusal>) -> Response {
        match result {
            Ok(response) => response.into_response(),
            Err(refusal) => {
                let status = StatusCode::from_u16(refusal.0).unwrap_or_default();
                let wait =
                    (status == StatusCode::TOO_MANY_REQUESTS).then_some([("retry-after", "7")]);
                (status, wait, Json(self.error_body(&refusal))).into_response()
            }
        }
    }
}
