//! Sends identical work to several engines, and says which won and whether that was fair.
//!
//! A [`Profile`] says what to send and how fast. [`Bench::run`] sends it in rotating rounds and
//! writes one record per request into a run folder. A [`Report`] is derived from such folders, or
//! from a gateway's log, and from nothing else: so a run that was cut short still has one.
//!
//! It does not know the gateway or the bundled engine, except as addresses.

mod fingerprint;
mod run;
mod tune;
mod verify;

#[doc(hidden)]
pub use paceline_analysis::Period;
pub use paceline_load::drive::{Progress, Sharding, Throughput, TurnStart};
pub use paceline_report::{Report, Trend};
pub use paceline_run::BenchError;
pub use paceline_run::profile::{GateFlags, Overrides, Profile};
pub use paceline_run::store::new_folder_name;
pub use run::Bench;
pub use tune::Tune;
#[doc(hidden)]
pub use tune::{Launch, choose_settings};
pub use verify::Verify;
