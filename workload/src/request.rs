//! One request, as a workload writes it.

use indexmap::IndexMap;
use paceline_catalog::Tokenizer;
use paceline_protocol::{Endpoint, Object};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// A request's members, each kept as it was written.
pub(crate) type Fields = IndexMap<String, Box<RawValue>>;

/// All of a request but its output's length and the bench's own settings.
#[derive(Clone)]
pub struct Body {
    pub endpoint: Endpoint,
    pub fields: Fields,
    pub prompt_tokens: Option<u32>,
    /// How much of the prompt an engine may fairly have cached. `None` is any amount.
    pub planned_cache: Option<u32>,
    pub prefix: Prefix,
}

/// The parts of a prompt that other prompts may have too, from its start.
#[derive(Clone, Default)]
pub struct Prefix {
    pub parts: Vec<Part>,
    /// Where positions are not exact counts of tokens, the whole prompt's length in their unit.
    pub rough_length: Option<u32>,
}

/// Two prompts with the same key are the same up to the nearer of their ends.
#[derive(Clone, Copy)]
pub struct Part {
    pub key: u64,
    pub end: u32,
}

impl Body {
    pub(crate) fn new(endpoint: Endpoint, fields: Fields) -> Self {
        Self {
            endpoint,
            fields,
            prompt_tokens: None,
            planned_cache: None,
            prefix: Prefix::default(),
        }
    }
}

pub fn raw(value: &(impl Serialize + ?Sized)) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("our own values have string keys")
}

pub(crate) fn fields<const N: usize>(members: [(&str, Value); N]) -> Fields {
    members
        .into_iter()
        .map(|(key, value)| (key.to_owned(), raw(&value)))
        .collect()
}

/// `None` without a tokenizer that has a template.
pub(crate) async fn count_chat(
    tokenizer: Option<&Tokenizer>,
    messages: &(impl Serialize + Sync),
) -> Option<u32> {
    let mut body = Object::default();
    body.set("messages", messages);
    Some(tokenizer?.encode_chat(&body).await.ok()?.len() as u32)
}
