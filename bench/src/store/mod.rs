//! A run's folder, and the facts that it holds. `docs/files.md` describes each file.

mod folder;
mod manifest;
mod shard;
mod turn;

pub use folder::new_folder_name;
pub(crate) use folder::{FORMAT, Folder, INTERRUPTED, MANIFEST, PLANNED_CANCEL, REQUESTS, TURNS};
pub(crate) use manifest::{BackendFacts, Hardware, Manifest};
pub(crate) use shard::Shard;
pub(crate) use turn::{EngineLoad, FinishedTurn};
