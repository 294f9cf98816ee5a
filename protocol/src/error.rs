//! The one error envelope, and reading the engines' several.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Engines answer with whole HTML pages and tracebacks; the start says enough.
const MAX_ENGINE_MESSAGE_CHARS: usize = 2000;

/// llama.cpp answers these with a 500, though the request is at fault.
const CLIENTS_MISTAKES: [&str; 8] = [
    "Failed to parse messages",
    "Failed to parse tools",
    "Missing 'role'",
    "Unsupported tool type",
    "[json.exception.",
    "Jinja Exception",
    "Unable to generate parser",
    "Invalid url",
];
/// Likewise, where another backend may have what it takes.
const MISSING_FEATURES: [&str; 3] = [
    "input is not supported",
    "logits computation",
    "too large to process",
];
/// How the engines say that a prompt does not fit.
const TOO_LONG: [&str; 4] = [
    "context length",
    "context size",
    "maximum model length",
    "exceeds the maximum allowed length",
];

/// A 403 that says none of these is about what was asked, and not about who asked.
const ABOUT_KEYS: [&str; 7] = [
    "api key",
    "api_key",
    "api-key",
    "auth",
    "credential",
    "access token",
    "invalid token",
];
const KEY_REFUSED: &str = "the engine refused the API key";

/// Whose failure it was, set where it arose. Retries, health and failure rates read this, and never
/// a code, which an engine can choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong, and would be on any backend.
    Client,
    /// This backend lacks a feature or the room for it; another may not.
    Unsupported,
    /// Whoever sent it stopped waiting.
    Cancelled,
    /// The engine said that it failed.
    Engine,
    /// The engine, or the queue before it, is full.
    Busy,
    /// The engine took too long.
    Timeout,
    /// The engine's reply broke off.
    Truncated,
    /// The engine's reply cannot be read.
    BadReply,
    /// The engine could not be reached.
    Network,
    /// Our own machine ran short of something.
    Local,
}

impl ErrorKind {
    /// Whether it is a sign that the backend is unwell.
    pub fn blames_backend(self) -> bool {
        matches!(
            self,
            Self::Engine | Self::Timeout | Self::Truncated | Self::BadReply | Self::Network
        )
    }

    fn of_status(status: u16) -> Self {
        match status {
            429 => Self::Busy,
            400..500 => Self::Client,
            _ => Self::Engine,
        }
    }
}

/// A failure as an OpenAI client expects to be told of it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    pub kind: ErrorKind,
    pub status: u16,
    pub message: String,
    pub code: String,
    pub param: Option<String>,
    /// The message is an engine's own words, which may quote the prompt.
    pub from_engine: bool,
    /// The engine's `Retry-After`.
    pub retry_after: Option<Box<str>>,
}

impl ApiError {
    pub fn new(status: u16, code: &str, message: impl Into<String>) -> Self {
        let kind = match code {
            "timeout" => ErrorKind::Timeout,
            "truncated" => ErrorKind::Truncated,
            "cancelled" => ErrorKind::Cancelled,
            _ => ErrorKind::of_status(status),
        };
        Self {
            kind,
            status,
            message: message.into(),
            code: code.to_owned(),
            param: None,
            from_engine: false,
            retry_after: None,
        }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// A 400 that blames one field of the request.
    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self::new(400, "invalid_value", message).with_param(param)
    }

    /// A 400 for something that this backend would get wrong without saying so.
    pub fn unsupported(backend: &str, param: &str, feature: &str) -> Self {
        let message = format!("backend `{backend}` does not support {feature}");
        Self::new(400, "unsupported_feature", message)
            .with_param(param)
            .with_kind(ErrorKind::Unsupported)
    }

    pub fn timeout(message: impl Into<String>) -> Self {
        Self::new(504, "timeout", message)
    }

    pub fn truncated(message: impl Into<String>) -> Self {
        Self::new(502, "truncated", message)
    }

    pub fn unreachable(message: impl Into<String>) -> Self {
        Self::new(502, "unreachable", message).with_kind(ErrorKind::Network)
    }

    pub fn cancelled() -> Self {
        Self::new(499, "cancelled", "cancelled before the reply was complete")
    }

    pub(crate) fn bad_reply(message: impl Into<String>) -> Self {
        Self::new(502, "bad_reply", message).with_kind(ErrorKind::BadReply)
    }

    pub fn with_param(mut self, param: &str) -> Self {
        self.param = Some(param.to_owned());
        self
    }

    /// Puts `context` in front of the message.
    pub fn within(mut self, context: impl std::fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Reads an engine's error: nested, flat, a bare string or not JSON at all.
    /// `status` is the reply's; after a 200 the body's own numeric code stands in for it.
    pub fn from_engine(status: u16, body: &[u8]) -> Self {
        let parsed: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = [&parsed["error"], &parsed["response"]["error"], &parsed]
            .into_iter()
            .find(|error| !error.is_null())
            .unwrap_or(&parsed);
        let status = [u64::from(status), error["code"].as_u64().unwrap_or(0)]
            .into_iter()
            .find(|status| (400..600).contains(status))
            .unwrap_or(502) as u16;
        let text = String::from_utf8_lossy(body);
        let message = match [&error["message"], &error["detail"], error].map(Value::as_str) {
            [Some(message), ..] | [_, Some(message), _] | [.., Some(message)] => message,
            _ if text.trim().is_empty() => "the engine failed and gave no reason",
            _ => text.trim(),
        };
        let is_about_keys = || {
            let lowercase = message.to_lowercase();
            text.trim().is_empty() || ABOUT_KEYS.iter().any(|word| lowercase.contains(word))
        };
        // Some servers quote a part of the key that they refused.
        let refuses_key = status == 401 || (status == 403 && is_about_keys());
        let message = if refuses_key { KEY_REFUSED } else { message };

        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        let kind = match status {
            _ if error["code"] == "context_length_exceeded" => ErrorKind::Unsupported,
            400 if says(&TOO_LONG) => ErrorKind::Unsupported,
            500 if says(&CLIENTS_MISTAKES) => ErrorKind::Client,
            500 if says(&MISSING_FEATURES) => ErrorKind::Unsupported,
            501 | 508 => ErrorKind::Unsupported,
            _ => ErrorKind::of_status(status),
        };

        // A code goes into logs, so it must be a word and no quotation.
        let is_word = |code: &&str| code.len() <= 64 && !code.contains(char::is_whitespace);
        Self {
            kind,
            retry_after: None,
            status,
            message: opening_of(message).to_owned(),
            code: error["code"]
                .as_str()
                .filter(is_word)
                .map_or_else(|| format!("engine_{status}"), str::to_owned),
            param: error["param"].as_str().map(str::to_owned),
            from_engine: true,
        }
    }

    /// Whether it is an engine's refusal of the key that it was sent.
    #[doc(hidden)]
    pub fn refuses_key(&self) -> bool {
        self.from_engine && self.message.ends_with(KEY_REFUSED)
    }

    pub fn to_json(&self) -> String {
        json!({"error": self.body()}).to_string()
    }

    /// As the Messages API has its errors.
    pub fn to_anthropic_json(&self) -> String {
        json!({"type": "error", "error": self.anthropic_body()}).to_string()
    }

    pub(crate) fn anthropic_body(&self) -> Value {
        let mut body = self.body();
        match self.status {
            404 => body["type"] = "not_found_error".into(),
            413 => body["type"] = "request_too_large".into(),
            500.. => body["type"] = "api_error".into(),
            _ => {}
        }
        body
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            _ => "server_error",
        };
        json!({"message": self.message, "type": kind, "param": self.param, "code": self.code})
    }
}

/// It ends between words, since half a secret could not be recognized and struck.
fn opening_of(message: &str) -> &str {
    let Some((limit, _)) = message.char_indices().nth(MAX_ENGINE_MESSAGE_CHARS) else {
        return message;
    };
    let is_within_a_word =
        |character: char| !character.is_whitespace() && !"\"',<>".contains(character);
    let opening = message[..limit].trim_end_matches(is_within_a_word);
    if opening.is_empty() {
        &message[..message.floor_char_boundary(limit / 2)]
    } else {
        opening
    }
}
