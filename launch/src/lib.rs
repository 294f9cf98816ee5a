//! An engine's process: starting it, waiting until it answers, metering it and stopping it.
//!
//! A [`Supervisor`] keeps at most one engine running, and [`Readings`] say what that engine used.
//! A [`Group`] takes turns among engines for a gateway. The crate knows nothing of workloads or runs.
//! It serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod descendants;
mod group;
mod meter;
mod port;
mod power;
mod process;
mod supervisor;

pub use group::{Group, Lease, Phase};
pub use meter::{Readings, Usage};
pub use process::RunningEngine;
pub use supervisor::{DEFAULT_START_TIMEOUT, LaunchError, Supervisor};
