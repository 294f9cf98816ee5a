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

pub use contender::{Contender, constraints, probe, probe_all};
pub use plan::RunPlan;

pub use progress::{Progress, Throughput, TurnStart};
pub use rounds::Rounds;
pub use runner::{Context, Runner};
pub use sharding::{Sharding, clock_offset_ms};
