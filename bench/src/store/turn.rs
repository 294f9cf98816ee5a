//! What is kept of a turn, beside its requests.

use jiff::Timestamp;
use paceline_protocol::Load;
use serde::{Deserialize, Serialize};

/// A line of `turns.jsonl`: one backend got through one round.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FinishedTurn {
    pub(crate) format: u32,
    pub(crate) backend: String,
    pub(crate) load: Load,
    pub(crate) round: u32,
    pub(crate) started_at: Timestamp,
    pub(crate) engine: Option<EngineLoad>,
}

/// The peaks of the gauges, and the rise of the counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EngineLoad {
    pub(crate) running_max: Option<f64>,
    pub(crate) waiting_max: Option<f64>,
    pub(crate) kv_use_max: Option<f64>,
    pub(crate) cache_hit_tokens: Option<f64>,
}

impl EngineLoad {
    pub(crate) fn merge(self, other: Self) -> Self {
        let either =
            |a: Option<f64>, b: Option<f64>, join: fn(f64, f64) -> f64| a.into_iter().chain(b).reduce(join);
        Self {
            running_max: either(self.running_max, other.running_max, f64::max),
            waiting_max: either(self.waiting_max, other.waiting_max, f64::max),
            kv_use_max: either(self.kv_use_max, other.kv_use_max, f64::max),
            cache_hit_tokens: either(self.cache_hit_tokens, other.cache_hit_tokens, |a, b| a + b),
        }
    }
}
