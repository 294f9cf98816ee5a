//! What is kept of a measurement, beside its requests.

use std::ops::Add;

use jiff::Timestamp;
use paceline_protocol::Record;
use serde::{Deserialize, Serialize};

use crate::profile::Step;

/// A line of `turns.jsonl`: one backend got through one round.
#[derive(Debug, Serialize, Deserialize)]
pub struct FinishedMeasurement {
    pub format: u32,
    pub backend: String,
    pub load: Step,
    pub round: u32,
    pub started_at: Timestamp,
    /// Where the bench started the engine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine_start: Option<EngineStart>,
    pub engine: Option<EngineLoad>,
    /// Where uncounted requests kept the load steady.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    #[serde(default)]
    pub resources: Resources,
}

impl FinishedMeasurement {
    pub fn has(&self, record: &Record) -> bool {
        record.round == Some(self.round)
            && record.backend == self.backend
            && Step::of(record) == self.load
    }

    /// Where it was not written down, the time that the engine took to be ready tells its starts apart.
    pub fn engine_start(&self) -> Option<EngineStart> {
        let from_time_to_ready = |seconds: f64| EngineStart((seconds * 1e9) as u64 as u32);
        self.engine_start
            .or(self.resources.ready_s.map(from_time_to_ready))
    }
}

/// A number that the measurements of one start of an engine share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EngineStart(pub u32);

/// What an engine used in a measurement. All but the power are known only of one that we started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub ready_s: Option<f64>,
    pub peak_memory_mib: Option<f64>,
    pub cpu_cores: Option<f64>,
    pub power_watts: Option<f64>,
}

/// The time over which throughput is counted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// A line of `incidents.jsonl`: something that happened to a backend, and that no record shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    pub format: u32,
    pub kind: IncidentKind,
    pub backend: String,
    pub load: Step,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IncidentKind {
    GaveUp,
    StillWarming,
    RefusedFields,
}

/// The peaks of the gauges, and the rise of the counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineLoad {
    pub running_max: Option<f64>,
    pub waiting_max: Option<f64>,
    pub kv_use_max: Option<f64>,
    pub cache_hit_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    pub draft_tokens: Option<f64>,
    pub draft_tokens_accepted: Option<f64>,
    /// From a gauge, where there are no counters of drafts.
    pub acceptance: Option<f64>,
    /// How many more requests the engine had than we had sent, at most of the looks.
    pub other_requests: Option<f64>,
}

impl EngineLoad {
    pub fn merge(self, other: Self) -> Self {
        let either = |a: Option<f64>, b: Option<f64>, join: fn(f64, f64) -> f64| {
            a.into_iter().chain(b).reduce(join)
        };
        Self {
            running_max: either(self.running_max, other.running_max, f64::max),
            waiting_max: either(self.waiting_max, other.waiting_max, f64::max),
            kv_use_max: either(self.kv_use_max, other.kv_use_max, f64::max),
            cache_hit_tokens: either(self.cache_hit_tokens, other.cache_hit_tokens, f64::add),
            output_tokens: either(self.output_tokens, other.output_tokens, f64::add),
            draft_tokens: either(self.draft_tokens, other.draft_tokens, f64::add),
            draft_tokens_accepted: either(
                self.draft_tokens_accepted,
                other.draft_tokens_accepted,
                f64::add,
            ),
            acceptance: other.acceptance.or(self.acceptance),
            other_requests: either(self.other_requests, other.other_requests, f64::max),
        }
    }
}
