//! Sends work to engines, and writes what happened into a run's folder.
//!
//! [`drive::Rounds`] measures speed, and [`fidelity::AnswerCheck`] collects the answers that are
//! compared. The crate draws no conclusions. Where the next step depends on one, it asks `analysis`.
//!
//! Only what `paceline-bench` re-exports is a stable API.

pub mod drive;
pub mod fidelity;
