//! What a tune tried, and what it decided on the way.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::profile::Step;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub(crate) name: String,
    pub(crate) backend: String,
    pub(crate) settings: IndexMap<String, toml::Value>,
}

/// A line of `candidates.jsonl`: one candidate's part in one stage of the search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) format: u32,
    pub(crate) name: String,
    pub(crate) stage: u32,
    /// With its start.
    pub(crate) seconds: f64,
    #[serde(flatten)]
    pub(crate) result: TrialResult,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
pub(crate) enum TrialResult {
    /// At the load that suited it best.
    Measured {
        score: f64,
        load: Step,
        /// It missed the SLO or was overloaded, even there.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_ineligible: bool,
    },
    Failed {
        why: String,
    },
    FarAnswers {
        why: String,
    },
}
