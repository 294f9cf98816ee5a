//! Logprobs in the shape that the client's endpoint promises, whichever shape the engine used.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ApiError;
use crate::json::{Object, Raw, to_raw};

/// Chat's shape: one entry per token.
#[derive(Deserialize, Serialize)]
#[doc(hidden)]
pub struct TokenLogprob {
    token: String,
    logprob: Option<f64>,
    bytes: Option<Vec<u8>>,
    #[serde(default)]
    pub top_logprobs: Vec<TokenLogprob>,
}

impl TokenLogprob {
    /// A prompt's first token has no logprob.
    pub fn new(token: String, logprob: Option<f64>) -> Self {
        Self {
            bytes: Some(token.clone().into_bytes()),
            token,
            logprob,
            top_logprobs: Vec::new(),
        }
    }
}

/// The completions shape: parallel lists. `offset` counts the characters sent so far.
pub(super) fn as_legacy<'a>(
    raw: Raw<'a>,
    top: usize,
    offset: &mut usize,
) -> Result<Raw<'a>, ApiError> {
    let mut logprobs = Object::parse(&raw).map_err(|_| malformed())?;
    let mut offsets = |tokens: &[String]| -> Vec<usize> {
        let advance = |token: &String| std::mem::replace(offset, *offset + token.chars().count());
        tokens.iter().map(advance).collect()
    };
    if let Some(entries) = logprobs.take("content") {
        let entries: Vec<TokenLogprob> = serde_json::from_str(&entries).map_err(|_| malformed())?;
        let tokens: Vec<String> = entries.iter().map(|entry| entry.token.clone()).collect();
        let alternatives = entries.iter().map(|entry| -> Option<Map<String, Value>> {
            // The sampled token is always among them.
            let listed = entry.top_logprobs.iter().take(top).chain([entry]);
            entry.logprob.map(|_| {
                listed
                    .map(|entry| (entry.token.clone(), entry.logprob.into()))
                    .collect()
            })
        });

        logprobs.remove("refusal");
        logprobs.set("text_offset", offsets(&tokens));
        logprobs.set(
            "token_logprobs",
            entries
                .iter()
                .map(|entry| entry.logprob)
                .collect::<Vec<_>>(),
        );
        logprobs.set("top_logprobs", alternatives.collect::<Vec<_>>());
        logprobs.set("tokens", tokens);
    } else {
        let counted = offsets(&logprobs.get::<Vec<String>>("tokens").unwrap_or_default());
        // sglang fills this with -1.
        if logprobs.get::<Vec<usize>>("text_offset").is_some() {
            return Ok(raw);
        }
        logprobs.set("text_offset", counted);
    }
    Ok(logprobs.to_json().into())
}

pub(super) fn as_chat(raw: Raw<'_>, top: usize) -> Result<Raw<'_>, ApiError> {
    let mut logprobs = Object::parse(&raw).map_err(|_| malformed())?;
    if let Some(tokens) = logprobs.get::<Vec<String>>("tokens") {
        let scores: Vec<Option<f64>> = logprobs.get("token_logprobs").ok_or_else(malformed)?;
        let alternatives: Vec<Option<Map<String, Value>>> =
            logprobs.get("top_logprobs").unwrap_or_default();
        let mut alternatives = alternatives.into_iter();
        let entries = tokens.into_iter().zip(scores).map(|(token, logprob)| {
            let listed = alternatives.next().flatten().into_iter().flatten();
            let mut listed: Vec<TokenLogprob> = listed
                .map(|(token, score)| TokenLogprob::new(token, score.as_f64()))
                .collect();
            listed.sort_by(|a, b| {
                b.logprob
                    .unwrap_or(f64::MIN)
                    .total_cmp(&a.logprob.unwrap_or(f64::MIN))
            });
            listed.truncate(top);
            TokenLogprob {
                top_logprobs: listed,
                ..TokenLogprob::new(token, logprob)
            }
        });
        return Ok(format!("{{\"content\":{}}}", to_raw(entries.collect::<Vec<_>>())).into());
    }

    // Ollama leaves out an empty `top_logprobs`, and llama.cpp lists more than was asked.
    let content = logprobs.take("content").unwrap_or("[]".into());
    let mut entries: Vec<Map<String, Value>> =
        serde_json::from_str(&content).map_err(|_| malformed())?;
    for entry in &mut entries {
        if let Value::Array(listed) = entry
            .entry("top_logprobs")
            .or_insert(Value::Array(Vec::new()))
        {
            listed.truncate(top);
        }
    }
    logprobs.set("content", entries);
    Ok(logprobs.to_json().into())
}

/// A scored prompt starts with a token that has no logprob, since nothing came before it.
pub(super) fn covers_prompt(raw: &str) -> bool {
    let logprobs = Object::parse(raw).unwrap_or_default();
    let from_entries = || {
        Some(
            logprobs
                .get::<Vec<Object>>("content")?
                .first()?
                .get("logprob"),
        )
    };
    let first = logprobs
        .get::<Vec<Option<f64>>>("token_logprobs")
        .and_then(|scores| scores.first().copied());
    first.or_else(from_entries) == Some(None)
}

fn malformed() -> ApiError {
    ApiError::bad_reply("the reply's `logprobs` has an unknown shape")
}
