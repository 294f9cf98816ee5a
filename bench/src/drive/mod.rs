//! Puts engines under load, and writes down what happens.

mod contender;
mod failures;
mod flight;
mod lead_in;
mod meter;
mod pace;
mod power;
mod process;
mod progress;
mod rounds;
mod schedule;
mod scrape;
mod search;
mod send;
mod sharding;
mod supply;
mod trial;
mod warm_up;

pub(crate) use contender::{Contender, constraints, meet};
pub(crate) use process::Supervisor;
pub use progress::{Progress, Throughput, TurnStart};
pub(crate) use rounds::{Rounds, RunPlan};
pub use sharding::Sharding;
pub(crate) use sharding::clock_offset_ms;
