//! What the doctor finds.

use paceline_protocol::Engine;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Works,
    /// The engine gets it wrong, and the gateway puts it right.
    Mended,
    /// The gateway or the engine answers with an error.
    Refused,
    /// The engine gets it wrong, and with this config the gateway does not step in.
    Unmended,
    NotTried,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub feature: &'static str,
    pub status: Health,
    /// What the engine did.
    pub seen: String,
}

#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    pub backend: String,
    pub error: Option<String>,
    pub engine: Option<Engine>,
    pub version: Option<String>,
    pub model: Option<String>,
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    pub findings: Vec<Finding>,
    /// How many tokens the engine makes of a fixed sample.
    pub sample_tokens: Option<u64>,
    /// How many it makes of the chat message "Hi".
    pub chat_tokens: Option<u64>,
    pub greedy_output: Option<String>,
}

/// `None` where fewer than two backends gave an answer.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Agreement {
    pub tokenizer: Option<bool>,
    pub template: Option<bool>,
    pub greedy_output: Option<bool>,
}
