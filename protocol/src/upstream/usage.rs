//! Token counts, as reported by an engine or counted for it.

use serde_json::{Map, Value, json};

use crate::TokenSource;

/// Added to a usage object that the engine did not supply, so that a bench downstream can tell.
const COUNTED_BY: &str = "counted_by";

/// An OpenAI `usage` object, with whatever details the engine added.
#[derive(Clone, Debug, Default)]
pub struct Usage(Map<String, Value>);

impl Usage {
    pub fn new(prompt: u32, output: u32) -> Self {
        let mut usage = Self::default();
        usage.0.insert("prompt_tokens".into(), prompt.into());
        usage.0.insert("completion_tokens".into(), output.into());
        usage
            .0
            .insert("total_tokens".into(), prompt.saturating_add(output).into());
        usage
    }

    pub fn with_cached(mut self, tokens: u32) -> Self {
        self.0.insert(
            "prompt_tokens_details".into(),
            json!({"cached_tokens": tokens}),
        );
        self
    }

    pub(super) fn counted(prompt: u32, output: u32) -> Self {
        let mut usage = Self::new(prompt, output);
        usage
            .0
            .insert(COUNTED_BY.into(), json!(TokenSource::Tokenizer));
        usage
    }

    /// Zeros are Ollama's placeholder on every chunk, not a count.
    pub(super) fn parse(raw: &str) -> Option<Self> {
        let mut usage = Self(serde_json::from_str(raw).ok()?);
        // A reranker may give only a total.
        if usage.prompt().is_none()
            && usage.output().is_none()
            && let Some(total) = usage.0.get("total_tokens").cloned()
        {
            usage.0.insert("prompt_tokens".into(), total);
        }
        (usage.prompt() > Some(0) || usage.output() > Some(0)).then_some(usage)
    }

    /// Takes in the Responses or Messages API's counts, which arrive over several events.
    pub(super) fn update_from_newer_api(&mut self, theirs: &Value) {
        let count = |key: &str| theirs[key].as_u64();
        let cache_read = count("cache_read_input_tokens");
        if let Some(input) = count("input_tokens") {
            // The Messages API leaves cached tokens out of `input_tokens`.
            let cached = [cache_read, count("cache_creation_input_tokens")]
                .into_iter()
                .flatten();
            self.0.insert(
                "prompt_tokens".into(),
                cached.fold(input, u64::saturating_add).into(),
            );
        }

        if let Some(output) = count("output_tokens") {
            self.0.insert("completion_tokens".into(), output.into());
        }
        if let Some(cached) =
            cache_read.or(theirs["input_tokens_details"]["cached_tokens"].as_u64())
        {
            self.0.insert(
                "prompt_tokens_details".into(),
                json!({"cached_tokens": cached}),
            );
        }
    }

    pub(crate) fn prompt(&self) -> Option<u32> {
        count(self.0.get("prompt_tokens")?)
    }

    pub(crate) fn output(&self) -> Option<u32> {
        count(self.0.get("completion_tokens")?)
    }

    pub(crate) fn cached(&self) -> Option<u32> {
        count(&self.0.get("prompt_tokens_details")?["cached_tokens"])
    }

    pub(crate) fn reasoning(&self) -> Option<u32> {
        count(&self.0.get("completion_tokens_details")?["reasoning_tokens"])
    }

    pub(super) fn source(&self) -> TokenSource {
        if self.0.contains_key(COUNTED_BY) {
            TokenSource::Tokenizer
        } else {
            TokenSource::Engine
        }
    }

    /// Adds another call's usage, leaving out its prompt if that was counted already.
    pub(crate) fn add(&mut self, mut other: Self, with_prompt: bool) {
        if !with_prompt {
            other.0.retain(|key, _| !key.starts_with("prompt"));
        }
        add_members(&mut self.0, other.0);
    }

    pub(crate) fn into_json(mut self) -> String {
        if let (Some(prompt), Some(output)) = (self.prompt(), self.output()) {
            self.0.insert(
                "total_tokens".into(),
                (u64::from(prompt) + u64::from(output)).into(),
            );
        }
        Value::Object(self.0).to_string()
    }
}

fn count(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn add_members(sum: &mut Map<String, Value>, other: Map<String, Value>) {
    for (key, value) in other {
        match (sum.entry(key).or_insert(Value::Null), value) {
            (Value::Object(sum), Value::Object(other)) => add_members(sum, other),
            (sum @ Value::Null, value) => *sum = value,
            (sum, value) => {
                if let (Some(left), Some(right)) = (sum.as_u64(), value.as_u64()) {
                    *sum = left.saturating_add(right).into();
                }
            }
        }
    }
}
