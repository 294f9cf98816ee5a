//! Sends identical work to several engines, and says which won and whether that was fair.
//!
//! A [`Profile`] says what to send and how fast. [`Bench::run`] sends it in rotating rounds and
//! writes one record per request into a run folder. A [`Report`] is derived from such folders, or
//! from a gateway's log, and from nothing else: so a run that was cut short still has one.
//!
//! It does not know the gateway or the bundled engine, except as addresses.

mod analysis;
mod contender;
mod folder;
mod load;
mod process;
mod profile;
mod report;
mod rounds;
mod run;
mod search;
mod shard;
mod workload;

use paceline_catalog::SetupError;
use paceline_protocol::ApiError;

pub use folder::new_folder_name;
pub use profile::{Overrides, Profile};
pub use report::Report;
pub use rounds::{Progress, TurnStart};
pub use run::Bench;
pub use shard::Sharding;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BenchError {
    /// The user's input is wrong.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// The input was fine, and the job failed.
    #[error("{0}")]
    Failed(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<ApiError> for BenchError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.message)
    }
}
