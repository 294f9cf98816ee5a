//! An engine's process: starting it, waiting until it answers, metering it and stopping it.
//!
//! A [`Supervisor`] keeps at most one engine running, and [`Readings`] say what that engine used.
//! The crate knows nothing of workloads, runs or requests. It serves Paceline's other crates, and is
//! no stable API.
#![doc(hidden)]

mod descendants;
mod meter;
mod port;
mod power;
mod process;
mod supervisor;

pub use meter::{Readings, Usage};
pub use process::RunningEngine;
pub use supervisor::{LaunchError, Supervisor};
