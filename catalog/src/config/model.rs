//! A `[models.NAME]` table.

use std::num::NonZero;

use serde::Deserialize;

use super::any_case;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    #[default]
    LeastLoaded,
    RoundRobin,
    Weighted,
    Prefix,
    Failover,
}

/// Who renders chat messages into a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TemplateOwner {
    #[default]
    Engine,
    Gateway,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelConfig {
    pub tokenizer: Option<String>,
    #[serde(deserialize_with = "any_case")]
    pub policy: Policy,
    #[serde(deserialize_with = "any_case")]
    pub template: TemplateOwner,
    pub aliases: Vec<String>,
    pub mirror: Vec<String>,
    pub mirror_share: Option<f64>,
    pub prefix_tokens: Option<NonZero<usize>>,
    pub strict_tokens: bool,
    pub defaults: serde_json::Map<String, serde_json::Value>,
}
