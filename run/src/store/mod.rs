//! A run's folder, and the facts that it holds. `docs/files.md` describes each file.

mod answer;
mod candidate;
mod folder;
mod manifest;
mod measurement;
mod read;
mod resume;
mod shard;

pub use answer::{Answer, AnswerLine, Choice, Failure, Followed, Reference, Suite};
pub use candidate::{Attempt, Candidate, TrialLength, TrialResult};
pub use folder::{
    ANSWERS, CANDIDATES, Folder, INCIDENTS, INTERRUPTED, MANIFEST, MEASUREMENTS, PLANNED_CANCEL,
    REQUESTS, SUMMARY, UNCOUNTED, new_folder_name, replace,
};
pub use manifest::{BackendFacts, CacheUse, Manifest, ModelMix, RunKind};
pub use measurement::{
    EngineLoad, EngineStart, FinishedMeasurement, Incident, IncidentKind, Resources, Window,
};
pub use read::{SetAside, StoredRun, each_line};
pub use shard::Shard;

pub const FORMAT: u32 = 1;
