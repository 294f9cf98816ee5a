//! What a run says of itself.

use std::fs;
use std::time::Duration;

use indexmap::IndexMap;
use jiff::Timestamp;
use paceline_catalog::Price;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::{Candidate, FORMAT, Shard, TrialLength};
use crate::profile::Profile;

/// `run.json`: all that is needed to judge and repeat a run. No keys, and no commands, which may hold keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub paceline: String,
    #[serde(default, rename = "job")]
    pub kind: RunKind,
    pub started_at: Timestamp,
    /// Equal for runs of the same workload and schedule, whatever their seeds.
    pub fingerprint: String,
    pub profile: Profile,
    pub backends: Vec<BackendFacts>,
    /// All that a tune chose among. `backends` has its finalists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Candidate>,
    /// For each table with too many combinations to try them all, the one that its screening starts from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub screened_from: Vec<String>,
    /// Where a tune's budget had no room for trials of half a round.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shortened_trials: Option<TrialLength>,
    /// Whether a tune was cut off at the end of its budget.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ran_out_of_budget: bool,
    /// The arguments that said which backends there are.
    #[serde(default)]
    pub arguments: Vec<String>,
    /// Those of `paceline verify`, which has no profile to hold them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub verify_flags: Vec<String>,
    /// By backend: a hash of its `command`, or of a bundled engine's settings. A resumed run must match it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launch_digests: Option<IndexMap<String, String>>,
    pub through_gateway: bool,
    pub hardware: Hardware,
    pub skipped_rows: u64,
    /// Whether a file's own text is sent more than once.
    pub repeats_prompts: bool,
    /// What became of the prefix caches, where a file's own text was sent.
    pub cache_use: Option<CacheUse>,
    /// Between a conversation's turns, where a file has delays of its own.
    #[serde(
        default,
        with = "humantime_serde",
        skip_serializing_if = "Option::is_none"
    )]
    pub mean_pause: Option<Duration>,
    /// Whether the sessions are a trace's or an agent's, with pauses of very different lengths.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_recorded_sessions: bool,
    /// Where a file's rows name several models.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_mix: Option<ModelMix>,
    pub shard: Shard,
    /// Of a shard's machine, ahead of the first backend that tells its time.
    pub clock_offset_ms: Option<f64>,
}

impl Manifest {
    /// Of a job that has begun just now on this machine, with no workload yet.
    pub fn new(
        kind: RunKind,
        profile: Profile,
        backends: Vec<BackendFacts>,
        through_gateway: bool,
    ) -> Self {
        Self {
            format: FORMAT,
            paceline: env!("CARGO_PKG_VERSION").to_owned(),
            kind,
            started_at: Timestamp::now(),
            fingerprint: String::new(),
            profile,
            backends,
            candidates: Vec::new(),
            screened_from: Vec::new(),
            shortened_trials: None,
            ran_out_of_budget: false,
            arguments: Vec::new(),
            verify_flags: Vec::new(),
            launch_digests: None,
            through_gateway,
            hardware: Hardware::here(),
            skipped_rows: 0,
            repeats_prompts: false,
            cache_use: None,
            mean_pause: None,
            has_recorded_sessions: false,
            model_mix: None,
            shard: Shard::WHOLE,
            clock_offset_ms: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelMix {
    /// The first few, in words.
    pub names: String,
    /// Otherwise every request went to the run's one model.
    pub is_kept: bool,
}

impl ModelMix {
    /// What to say where it is not kept.
    pub fn loss(&self) -> String {
        format!(
            "the file's rows name several models ({}), and all go to one. The mix is kept only in a bench \
             whose backends all serve each of them, without --model",
            self.names
        )
    }
}

/// The command that made a folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunKind {
    #[default]
    Bench,
    Verify,
    Tune,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CacheUse {
    /// The rows share nothing, so there is nothing to keep.
    Unneeded,
    /// The rows share text, and no request could reuse it.
    Off,
    /// What the rows share could be reused within a round.
    WithinRounds,
    /// The same, with the round's own prefix before each prompt, for an engine that takes no salt.
    #[serde(rename = "within-marked-rounds")]
    WithinPrefixedRounds,
    Untouched,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BackendFacts {
    pub name: String,
    pub url: String,
    pub engine: String,
    pub version: Option<String>,
    pub model: String,
    pub upstream_model: String,
    pub prompts: String,
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    pub parameters: Option<u64>,
    pub ignores_eos_setting: bool,
    pub always_caches: bool,
    /// The name of its table in the config, where that has `vary`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant_of: Option<String>,
    /// Its values of `vary`.
    #[serde(default)]
    pub settings: IndexMap<String, toml::Value>,
    /// What the engine told of itself.
    #[serde(default)]
    pub reported: IndexMap<String, serde_json::Value>,
    pub cost_per_hour: Option<f64>,
    pub price: Option<Price>,
}

impl BackendFacts {
    /// As far as what it tells of itself shows.
    pub fn is_same_engine_as(&self, other: &Self) -> bool {
        self.engine == other.engine
            && self.version == other.version
            && self.upstream_model == other.upstream_model
            && self.context == other.context
            && self.parameters == other.parameters
            && self.reported == other.reported
    }

    pub fn has_cost(&self) -> bool {
        self.cost_per_hour > Some(0.0) || self.price.is_some()
    }
}

/// Of the machine that ran the bench, which need not be the engines'.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hardware {
    pub(crate) os: Option<String>,
    pub(crate) cpu: Option<String>,
    pub(crate) cores: usize,
    pub(crate) memory_gib: f64,
    pub(crate) gpus: Vec<String>,
}

impl Hardware {
    fn here() -> Self {
        let system = System::new_with_specifics(
            RefreshKind::nothing()
                .with_cpu(CpuRefreshKind::nothing())
                .with_memory(MemoryRefreshKind::nothing().with_ram()),
        );
        let cards = fs::read_dir("/proc/driver/nvidia/gpus")
            .into_iter()
            .flatten()
            .flatten();
        let gpus = cards.filter_map(|card| {
            let facts = fs::read_to_string(card.path().join("information")).ok()?;
            facts
                .lines()
                .find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
        });

        Self {
            os: System::long_os_version(),
            cpu: system
                .cpus()
                .first()
                .map(|cpu| cpu.brand().trim().to_owned()),
            cores: system.cpus().len(),
            memory_gib: (system.total_memory() as f64 / f64::from(1 << 30) * 10.0).round() / 10.0,
            gpus: gpus.collect(),
        }
    }
}
