//! Asks backends for the answers that `analysis` then compares: position by position, on the same prefix.
//!
//! An [`AnswerCheck`] puts the questions and writes down what each backend said. `docs/verify.md`
//! gives the method.

mod check;
mod client;
mod continuation;
mod follow;
mod prompts;
mod recorder;
mod reference;

pub use check::{AnswerCheck, Scope};
pub(crate) use client::GreedyClient;
pub use prompts::Question;
