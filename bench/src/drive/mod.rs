//! Puts engines under load, and writes down what happens.

mod contender;
mod process;
mod rounds;
mod schedule;
mod scrape;
mod search;
mod send;
mod sharding;
mod trial;

pub(crate) use contender::{Contender, constraints};
pub(crate) use process::Supervisor;
pub use rounds::{Progress, TurnStart};
pub(crate) use rounds::{Rounds, Setting};
pub use sharding::Sharding;
pub(crate) use sharding::clock_offset_ms;
