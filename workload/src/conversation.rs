//! What a workload gives the bench to send.

use std::time::Duration;

use indexmap::IndexMap;
use paceline_catalog::Tokenizer;
use paceline_protocol::{Endpoint, Object};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::seed::Seed;

/// A request's members, each kept as it was written.
pub(crate) type Fields = IndexMap<String, Box<RawValue>>;

/// One request of a conversation. Most conversations have just one.
pub struct Turn {
    pub endpoint: Endpoint,
    pub fields: Fields,
    pub prompt_tokens: Option<u32>,
    pub output_tokens: u32,
    /// How much of the prompt an engine may fairly have cached. `None` is any amount.
    pub planned_cache: Option<u32>,
    /// Its position among the models that a capture names.
    pub model: Option<usize>,
    /// Before it is sent, in place of the think time.
    pub pause: Option<Duration>,
}

impl Turn {
    pub(crate) fn new(endpoint: Endpoint, fields: Fields) -> Self {
        Self {
            endpoint,
            fields,
            prompt_tokens: None,
            output_tokens: 0,
            planned_cache: None,
            model: None,
            pause: None,
        }
    }
}

pub struct Conversation {
    pub turns: Vec<Turn>,
    /// For each turn. `None` leaves the engine's cache alone.
    pub cache_scopes: Vec<Option<CacheScope>>,
}

/// Which earlier requests one may find in a prefix cache: those of the same scope.
#[derive(Clone, Copy)]
pub struct CacheScope {
    pub id: Seed,
    /// Whether any other request that came before can be in it.
    pub is_shared: bool,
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
