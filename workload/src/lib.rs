//! Turns a profile, and the user's file if it has one, into the sessions that a run sends.
//!
//! A [`DataFile`] is a file that has been read. A [`Workload`] makes each [`Session`] from the seed,
//! the round and the session's number, and from nothing else. It never reads a clock.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod file;
mod invented;
mod own;
mod plan;
mod request;
mod rows;
mod seed;
mod session;
mod tree;
mod workload;

pub use file::DataFile;
pub use file::demand::WARM_UP_BATCH;
pub use invented::agent::fit_agents;
pub use invented::corpus::{CORPUS, read_corpus};
pub use own::literal::Opening;
pub use plan::{Forecast, Speed};
pub use request::{Body, Prefix, raw};
pub use rows::constraints::Constraints;
pub use seed::{RoundSeeds, Seed};
pub use session::{CacheScope, Link, Session, Turn};
pub use workload::{Place, Workload};
