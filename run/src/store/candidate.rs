//! What a tune tried, and what it decided on the way.

use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::profile::Step;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub name: String,
    pub backend: String,
    pub settings: IndexMap<String, toml::Value>,
}

impl Candidate {
    /// Whether it is `start`, or `start` with one setting changed.
    pub fn is_next_to(&self, start: &Self) -> bool {
        let is_changed =
            |(name, value): &(&String, &toml::Value)| start.settings.get(*name) != Some(value);
        self.backend == start.backend && self.settings.iter().filter(is_changed).count() <= 1
    }
}

/// A line of `candidates.jsonl`: one candidate's part in one stage of the search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub format: u32,
    pub name: String,
    pub stage: u32,
    /// With its start.
    pub seconds: f64,
    /// The part of those that went to checking its answers.
    #[serde(default)]
    pub seconds_for_answers: f64,
    /// What starts it, with secrets struck.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(flatten)]
    pub result: TrialResult,
}

impl Attempt {
    /// One of the first stage that took no time.
    pub fn new(name: &str, result: TrialResult) -> Self {
        Self {
            format: super::FORMAT,
            name: name.to_owned(),
            stage: 0,
            seconds: 0.0,
            seconds_for_answers: 0.0,
            command: None,
            result,
        }
    }
}

/// The limits of a trial at each load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialLength {
    pub requests: Option<u64>,
    #[serde(default, with = "humantime_serde")]
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
pub enum TrialResult {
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
