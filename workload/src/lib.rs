//! Turns a profile, and the user's file if it has one, into the conversations that a run sends.
//!
//! A [`DataFile`] is a file that has been read. A [`Workload`] makes each [`Conversation`] from the seed,
//! the round and the conversation's number, and from nothing else. It knows nothing of timing.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod conversation;
mod file;
mod invented;
mod own;
mod rows;
mod seed;
mod workload;

pub use conversation::{CacheScope, Conversation, Turn, raw};
pub use file::DataFile;
pub use file::demand::WARM_UP_BATCH;
pub use invented::corpus::{CORPUS, read_corpus};
pub use own::literal::Opening;
pub use rows::constraints::Constraints;
pub use seed::{RoundSeeds, Seed};
pub use workload::{Place, Workload};
