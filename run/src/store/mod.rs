//! A run's folder, and the facts that it holds. `docs/files.md` describes each file.

mod answer;
mod candidate;
mod folder;
mod manifest;
mod read;
mod resume;
mod shard;
mod turn;

pub use answer::{Answer, AnswerLine, Choice, Failure, Followed, Reference, Suite};
pub use candidate::{Attempt, Candidate, TrialResult};
pub use folder::{
    ANSWERS, CANDIDATES, Folder, INCIDENTS, INTERRUPTED, MANIFEST, PLANNED_CANCEL, REQUESTS,
    SUMMARY, TURNS, UNCOUNTED, new_folder_name,
};
pub use manifest::{BackendFacts, CacheUse, FORMAT, Job, Manifest};
pub use read::{SetAside, StoredRun, each_line};
pub use shard::Shard;
pub use turn::{EngineLoad, EngineStart, FinishedTurn, Incident, IncidentKind, Resources, Window};
