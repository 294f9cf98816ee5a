//! The `[workload]` table.

use std::borrow::Cow;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use paceline_catalog::any_case;
use paceline_protocol::Endpoint;
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Lengths, Shape};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkloadSpec {
    #[serde(deserialize_with = "maybe_any_case")]
    pub endpoint: Option<Api>,
    pub prompt_tokens: Option<Lengths>,
    pub output_tokens: Option<Lengths>,
    pub file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    #[serde(
        deserialize_with = "maybe_any_case",
        skip_serializing_if = "Option::is_none"
    )]
    pub time_unit: Option<TimeUnit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_tokens: Option<NonZero<u32>>,
    /// `builtin`, or a text file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub corpus: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<ImageSpec>,
    #[serde(alias = "batch", skip_serializing_if = "Option::is_none")]
    pub(crate) batch_size: Option<NonZero<u32>>,
    pub prefix_tokens: u32,
    pub prefix_hit_rate: Option<f64>,
    pub prefix_groups: Option<NonZero<u64>>,
    pub(crate) turns: Option<NonZero<u32>>,
    #[serde(with = "humantime_serde")]
    pub think_time: Duration,
    /// Makes up coding agents' sessions.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub agent: bool,
    /// A cap on each pause of a session.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub max_wait: Option<Duration>,
    /// Multiplies a trace's lengths.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    /// `false` replays a capture's requests one by one, even where they continue each other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_sessions: Option<bool>,
    /// `true` leaves the engines' prefix caches alone, and `false` keeps a file's text out of them.
    /// `None` lets them keep what the workload shares within a round.
    pub cache: Option<bool>,
    pub extra: serde_json::Map<String, serde_json::Value>,
}

impl WorkloadSpec {
    pub fn turn_count(&self) -> u32 {
        self.turns.map_or(1, u32::from)
    }

    pub fn shaped(&self, shape: Option<Shape>) -> Cow<'_, Self> {
        let Some(Shape { prompt, output }) = shape else {
            return Cow::Borrowed(self);
        };
        Cow::Owned(Self {
            prompt_tokens: Some(Lengths::Fixed(prompt)),
            output_tokens: Some(Lengths::Fixed(output)),
            ..self.clone()
        })
    }

    pub fn capped(&self, pause: Duration) -> Duration {
        pause.min(self.max_wait.unwrap_or(Duration::MAX))
    }

    pub fn batch_size(&self) -> u32 {
        self.batch_size.map_or(1, u32::from)
    }

    pub fn corpus_file(&self) -> Option<&Path> {
        self.corpus
            .as_deref()
            .filter(|path| !path.as_os_str().eq_ignore_ascii_case("builtin"))
    }

    pub fn default_endpoint(&self) -> Endpoint {
        match self.endpoint {
            Some(Api::Embeddings) => Endpoint::Embeddings,
            Some(Api::Chat) => Endpoint::Chat,
            Some(Api::Rerank) => Endpoint::Rerank,
            None if self.turn_count() > 1 || self.images.is_some() => Endpoint::Chat,
            Some(Api::Completions) | None => Endpoint::Completions,
        }
    }

    pub fn prompt_lengths(&self) -> &Lengths {
        self.prompt_tokens.as_ref().unwrap_or(&Lengths::Fixed(128))
    }

    pub fn output_lengths(&self) -> &Lengths {
        self.output_tokens.as_ref().unwrap_or(&Lengths::Fixed(32))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Completions,
    Chat,
    Embeddings,
    Rerank,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSpec {
    pub count: u32,
    pub width: u32,
    pub height: u32,
}

impl Default for ImageSpec {
    fn default() -> Self {
        Self {
            count: 1,
            width: 512,
            height: 512,
        }
    }
}

/// What a trace's times count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TimeUnit {
    #[serde(alias = "sec", alias = "second", alias = "seconds")]
    S,
    #[serde(alias = "millisecond", alias = "milliseconds")]
    Ms,
    #[serde(alias = "µs", alias = "microseconds")]
    Us,
    #[serde(alias = "nanoseconds")]
    Ns,
}

impl TimeUnit {
    pub const ALL: [Self; 4] = [Self::S, Self::Ms, Self::Us, Self::Ns];

    pub fn micros(self) -> f64 {
        [1e6, 1e3, 1.0, 1e-3][self as usize]
    }
}

impl FromStr for TimeUnit {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        any_case(name.into_deserializer())
    }
}

/// `run.json` holds a null where a profile has no key.
fn maybe_any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(deserializer)?
        .map(|name| any_case(name.into_deserializer()))
        .transpose()
}
