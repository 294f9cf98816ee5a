//! One flat line per upstream request. Every figure that Paceline reports is derived from these.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{ApiError, ErrorKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    #[default]
    Ok,
    Error,
    /// The stream ended with no finish reason.
    Truncated,
    Timeout,
    Cancelled,
}

impl Outcome {
    pub const ALL: [Self; 5] = [
        Self::Ok,
        Self::Error,
        Self::Truncated,
        Self::Timeout,
        Self::Cancelled,
    ];
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Who counted a record's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenSource {
    Engine,
    Tokenizer,
}

/// How hard a bench pressed. With a `rate` or `replay`, `concurrency` is a cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<f64>,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.rate, self.replay, self.concurrency) {
            (Some(rate), ..) => write!(f, "{rate} requests/s")?,
            (_, Some(speed), _) => write!(f, "{speed}× replay")?,
            (.., Some(streams)) => return write!(f, "concurrency {streams}"),
            _ => return f.write_str("live traffic"),
        }
        self.concurrency
            .map_or(Ok(()), |cap| write!(f, ", at most {cap} at once"))
    }
}

/// What is unknown is `None`, never 0. `docs/files.md` describes each field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    pub format: u32,
    pub id: String,
    pub backend: String,
    pub model: String,
    #[serde(serialize_with = "with_microseconds")]
    pub started_at: Timestamp,
    pub outcome: Outcome,
    pub error: Option<String>,
    pub error_code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_kind: Option<ErrorKind>,
    pub prompt_tokens_sent: Option<u32>,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens_asked: Option<u32>,
    pub output_tokens: Option<u32>,
    pub token_source: Option<TokenSource>,
    pub ttft_ms: Option<f64>,
    /// To the first token after any reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_answer_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub e2e_ms: Option<f64>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub gaps_ms: Vec<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_without_event: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_tokens_accepted: Option<u32>,

    // From the gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The name of the client's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<std::borrow::Cow<'static, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mirror: bool,

    // From the bench.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<Load>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round: Option<u32>,
    /// The prompt's and the output's lengths, where those are swept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<[u32; 2]>,
    /// The tokens of context before the prompt, where that is swept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
    /// The engine got the share of the load that one of this many would.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<u32>,
    /// On the last of a session's counted turns to end: the time since the first began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_ms: Option<f64>,
    /// Whether it only put a prefix in the cache, before the measurement began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub primer: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_tokens_planned: Option<u32>,
    /// What a cache without limit would have held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_tokens_possible: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_digest: Option<String>,
    /// Whether the output repeats itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub loops: bool,
    /// The texts that it embedded or ranked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inputs: Option<u32>,
}

impl Record {
    pub const FORMAT: u32 = 1;

    pub fn new(id: String, backend: &str, model: &str, started_at: Timestamp) -> Self {
        let backend = backend.to_owned();
        let model = model.to_owned();
        Self {
            format: Self::FORMAT,
            id,
            backend,
            model,
            started_at,
            ..Self::default()
        }
    }

    /// A duration as records hold it: milliseconds, to the microsecond.
    pub fn millis(duration: Duration) -> f64 {
        duration.as_micros() as f64 / 1e3
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.outcome = match error.kind {
            ErrorKind::Timeout => Outcome::Timeout,
            ErrorKind::Truncated => Outcome::Truncated,
            ErrorKind::Cancelled => Outcome::Cancelled,
            _ => Outcome::Error,
        };
        self.error = Some(error.message.clone());
        self.error_code = Some(error.code.clone());
        self.error_kind = Some(error.kind);
    }
}

fn with_microseconds<S: Serializer>(at: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{at:.6}"))
}

fn empty_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f32>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
