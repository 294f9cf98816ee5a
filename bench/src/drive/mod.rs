//! Puts engines under load, and writes down what happens.

mod contender;
mod failures;
mod flight;
mod lead_in;

mod order;
mod pace;
mod participation;
mod plan;

mod progress;
mod rounds;
mod runner;
mod schedule;
mod scrape;
mod search;
mod send;
mod sharding;
mod supply;
mod trial;
mod warm_up;

pub(crate) use contender::{Contender, constraints, probe, probe_all};
pub(crate) use plan::RunPlan;

pub use progress::{Progress, Throughput, TurnStart};
pub(crate) use rounds::Rounds;
pub(crate) use runner::{Context, Runner};
pub use sharding::Sharding;
pub(crate) use sharding::clock_offset_ms;
