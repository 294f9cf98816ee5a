//! Turns a profile, and the user's file if it has one, into the conversations that a run sends.
//!
//! A [`DataFile`] is a file that has been read. A [`Workload`] makes each [`Conversation`] from the seed,
//! the round and the conversation's number, and from nothing else. It knows nothing of timing.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod constraints;
mod conversation;
mod corpus;
mod demand;
mod file;
mod images;
mod literal;
mod mark;
mod measure;
mod seed;
mod sharing;
mod synthetic;
mod words;
mod workload;

pub use constraints::Constraints;
pub use conversation::{CacheScope, Conversation, Turn, raw};
pub use corpus::{CORPUS, read_corpus};
pub use demand::WARM_UP_BATCH;
pub use file::DataFile;
pub use literal::Opening;
pub use seed::{RoundSeeds, Seed};
pub use workload::{Place, Workload};
