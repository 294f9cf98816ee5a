//! Sends identical work to several engines, and says which won and whether that was fair.
//!
//! A [`Profile`] says what to send and how fast. [`Bench::run`] sends it in rotating rounds and
//! writes one record per request into a run folder. A [`Report`] is derived from such folders, or
//! from a gateway's log, and from nothing else: so a run that was cut short still has one.
//!
//! It does not know the gateway or the bundled engine, except as addresses.

mod analysis;
mod drive;
mod error;
mod fidelity;
mod fingerprint;
mod metric;
mod profile;
mod report;
mod run;
mod store;
mod tune;
mod verify;
mod workload;

pub use drive::{Progress, Sharding, Throughput, TurnStart};
pub use error::BenchError;
pub use profile::{GateFlags, Overrides, Profile};
pub use report::{Report, Trend};
pub use run::Bench;
pub use store::new_folder_name;
pub use tune::Tune;
pub use verify::Verify;
