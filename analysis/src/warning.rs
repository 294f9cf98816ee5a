//! What the audit has to say, and which verdicts that costs.

use paceline_run::metric::{Flaw, Metric, Prominence};
use paceline_run::profile::Step;
use serde::Serialize;

use crate::reduce::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    PromptLength,
    OutputLength,
    CacheHits,
    Failures,
    ClientLag,
    ModelMismatch,
    FewSamples,
    WorkloadMismatch,
    Incomplete,
    MissingShard,
    ClockSkew,
    LoadNotReached,
    Overloaded,
    StillWarming,
    OtherTraffic,
    TokenPacking,
    Fidelity,
    LoopingOutput,
    RefusedFields,
    CacheMisses,
    Unanswered,
    ModelMix,
}

impl Kind {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::PromptLength => "the prompts were not of the same length",
            Self::OutputLength => "the outputs were not of the length asked for",
            Self::CacheHits => "a prefix cache spared an engine some of the work",
            Self::Failures => "requests failed",
            Self::ClientLag => "the bench fell behind its schedule",
            Self::ModelMismatch => "the models differ",
            Self::WorkloadMismatch => "the workloads differ",
            Self::MissingShard => "a shard is missing",
            Self::ClockSkew => "the shards were out of step",
            Self::LoadNotReached => "the load was not reached",
            Self::Overloaded => "a queue grew through the round",
            Self::StillWarming => "an engine was still warming up",
            Self::Fidelity => "the answers differ",
            Self::LoopingOutput => "outputs repeat themselves",
            Self::RefusedFields => "a server refused some settings",
            Self::CacheMisses => "an engine did not keep the context in its cache",
            Self::Unanswered => "replies ended while they were still reasoning",
            Self::ModelMix => "a mix of models went to one model",
            Self::OtherTraffic => "an engine had other work",
            Self::TokenPacking => "the engines put different numbers of tokens in an event",
            Self::FewSamples | Self::Incomplete => "there are too few samples",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Warning {
    pub kind: Kind,
    pub backend: Option<String>,
    pub load: Option<Step>,
    pub message: String,
    /// On any headline metric.
    pub withholds_verdict: bool,
    pub(crate) withholds: Vec<Metric>,
    #[serde(skip)]
    pub(crate) flaw: Option<Flaw>,
}

impl Warning {
    pub(crate) fn new(kind: Kind, cell: &Cell, message: String, withholds_all: bool) -> Self {
        Self {
            backend: Some(cell.backend.clone()),
            load: Some(cell.load),
            ..Self::of_run(kind, message, withholds_all)
        }
    }

    pub(crate) fn of_run(kind: Kind, message: String, withholds_all: bool) -> Self {
        let harmless = Self {
            kind,
            backend: None,
            load: None,
            message,
            withholds_verdict: false,
            withholds: Vec::new(),
            flaw: None,
        };
        if withholds_all {
            harmless.voiding(Flaw::UnequalWork)
        } else {
            harmless
        }
    }

    /// Withholds the verdicts that this flaw voids, and no others.
    pub(crate) fn voiding(self, flaw: Flaw) -> Self {
        let voided =
            |prominence| Metric::at_least(prominence).filter(|metric| metric.is_voided_by(flaw));
        Self {
            withholds_verdict: voided(Prominence::Headline).next().is_some(),
            withholds: voided(Prominence::Compared).collect(),
            flaw: Some(flaw),
            ..self
        }
    }

    pub(crate) fn voids(&self, metric: Metric) -> bool {
        self.flaw.is_some_and(|flaw| metric.is_voided_by(flaw))
    }

    /// For one that holds at every load, and so is said once.
    pub(crate) fn at_any_load(self) -> Self {
        Self { load: None, ..self }
    }
}
