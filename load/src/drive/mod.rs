//! Puts engines under load, and writes down what happens.

mod client;
mod failures;
mod lead_in;
mod sender;

mod order;
mod pace;
mod participation;
mod plan;

mod lookahead;
mod measurement;
mod progress;
mod rounds;
mod runner;
mod schedule;
mod scrape;
mod search;
mod send;
mod sharding;
mod warm_up;

pub use client::{BackendClient, constraints, probe, probe_all};
pub use plan::RunPlan;

pub use progress::{Progress, Throughput, TurnStart};
pub use rounds::Rounds;
pub use runner::{Context, Runner};
pub use sharding::{Sharding, clock_offset_ms};
