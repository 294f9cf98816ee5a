//! A run's folder, and the facts that it holds. `docs/files.md` describes each file.

mod answer;
mod candidate;
mod folder;
mod manifest;
mod read;
mod resume;
mod shard;
mod turn;

pub(crate) use answer::{Answer, AnswerLine, Choice, Failure, Followed, Reference, Suite};
pub(crate) use candidate::{Attempt, Candidate, TrialResult};
pub use folder::new_folder_name;
pub(crate) use folder::{
    ANSWERS, CANDIDATES, Folder, INCIDENTS, INTERRUPTED, MANIFEST, PLANNED_CANCEL, REQUESTS,
    SUMMARY, TURNS, UNCOUNTED,
};
pub(crate) use manifest::{BackendFacts, CacheUse, FORMAT, Job, Manifest};
pub(crate) use read::{SetAside, StoredRun, each_line};
pub(crate) use shard::Shard;
pub(crate) use turn::{
    EngineLoad, EngineStart, FinishedTurn, Incident, IncidentKind, Resources, Window,
};
