//! A `[backends.NAME]` table.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use paceline_protocol::{Engine, PromptForm};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Secret, any_case};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BackendConfig {
    /// `None` is `auto`.
    #[serde(deserialize_with = "engine_or_auto")]
    pub engine: Option<Engine>,
    pub url: Option<String>,
    /// In place of `url`, for an API that is not below `/v1`.
    pub api_base: Option<String>,
    pub headers: IndexMap<String, Secret>,
    /// Each address that the URL's host resolves to is an engine.
    pub discover: bool,
    pub model: Option<String>,
    pub upstream_model: Option<String>,
    #[serde(deserialize_with = "some_any_case")]
    pub prompts: Option<PromptForm>,
    pub context: Option<u32>,
    pub api_key_env: Option<String>,
    pub forward_client_key: bool,
    pub weight: Option<NonZero<u32>>,
    pub max_in_flight: Option<NonZero<usize>>,
    pub weights: Option<String>,
    pub dtype: Option<String>,
    pub device: Option<String>,
    pub kv_dtype: Option<String>,
    pub kv_cache_mib: Option<NonZero<usize>>,
    pub max_sequences: Option<NonZero<usize>>,
    pub prefix_cache: Option<bool>,
    #[serde(deserialize_with = "command_line")]
    pub command: Vec<String>,
    /// Where `command` runs.
    pub directory: Option<PathBuf>,
    #[serde(deserialize_with = "some_any_case")]
    pub start: Option<Start>,
    /// How long an engine that was started on demand may be idle.
    #[serde(with = "humantime_serde")]
    pub stop_after: Option<Duration>,
    /// `serve` runs one backend of a group at a time.
    pub group: Option<String>,
    #[serde(with = "humantime_serde")]
    pub start_timeout: Option<Duration>,
    pub cost_per_hour: Option<f64>,
    pub price: Option<Price>,
    /// `nvml`, `nvml:0,1`, `rapl`, a powercap folder, a DCGM exporter's URL, or `none`.
    pub power: Option<String>,
    /// Where it has `vary`: every combination, the first of which it is itself.
    #[doc(hidden)]
    #[serde(skip)]
    pub variants: Vec<(String, BackendConfig)>,
    #[doc(hidden)]
    #[serde(skip)]
    pub written: Written,
    /// Whether we chose the port in `url`.
    #[serde(skip)]
    pub(crate) has_free_port: bool,
}

/// When `serve` starts a backend's engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Start {
    Never,
    Always,
    #[serde(alias = "on_demand", alias = "on demand")]
    OnDemand,
}

impl BackendConfig {
    #[doc(hidden)]
    pub fn is_started_by_serve(&self) -> bool {
        matches!(self.start, Some(Start::Always | Start::OnDemand))
    }
}

/// Per million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    pub input: f64,
    pub output: f64,
}

/// What a backend's table said.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Written {
    /// The table's own name.
    pub name: String,
    /// This combination's values of `vary`.
    pub settings: IndexMap<String, toml::Value>,
    /// With those filled in.
    pub table: toml::Table,
    /// Whether `vary` is `"auto"`.
    pub is_auto: bool,
}

fn engine_or_auto<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Engine>, D::Error> {
    match any_case::<_, String>(deserializer)?.as_str() {
        "auto" => Ok(None),
        name => Engine::deserialize(name.into_deserializer()).map(Some),
    }
}

fn some_any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    any_case(deserializer).map(Some)
}

/// A list is a program and its arguments; a string is a line for the shell.
fn command_line<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a command, as a string or a list of strings")]
    enum Command {
        Line(String),
        Words(Vec<String>),
    }
    Ok(match Command::deserialize(deserializer)? {
        Command::Line(line) => vec!["sh".to_owned(), "-c".to_owned(), line],
        Command::Words(words) => words,
    })
}
