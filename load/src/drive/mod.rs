//! Puts engines under load, and writes down what happens.

mod client;
mod counting;
mod failures;
mod ideal_cache;
mod lead_in;
mod lookahead;
mod measurement;
mod order;
mod pace;
mod participation;
mod plan;
mod prepared;
mod progress;
mod ready;
mod rounds;
mod runner;
mod schedule;
mod scrape;
mod search;
mod send;
mod sender;
mod session;
mod sharding;
mod warm_up;
mod watch;
mod window;

pub use client::{BackendClient, constraints, needed_to_tokenize, probe, probe_all};
pub use plan::RunPlan;
pub use progress::{Progress, Throughput, TurnStart};
pub use rounds::{Deadline, Rounds};
pub use runner::{Context, Runner};
pub use sharding::{Sharding, clock_offset_ms};
