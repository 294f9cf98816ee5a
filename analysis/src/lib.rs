//! Reads a run's folder, and draws the conclusions. `docs/method.md` gives the reasoning.
//!
//! A [`Run`] is a folder that has been read. A [`Summary`] holds all the figures, warnings and verdicts
//! of some runs. The crate opens no socket and reads no clock, so a folder always gives the same result.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod agreement;
mod answers;
mod audit;
mod capacity;
mod cell;
mod compare;
mod comparison;
mod eligibility;
mod figures;
mod flow;
mod gate;
mod mirror;
mod queue_growth;
mod ranking;
mod round;
mod sample;
mod shards;
mod source;
mod summary;
mod tuning;
mod warning;

#[cfg(test)]
mod tests;

pub use answers::{
    Distance, Fidelity, Grade, Graded, Part, Position, Tally, Task, TaskResults, assess,
    is_thinking,
};
pub use capacity::{Capacity, Extent};
pub use cell::{Cell, Point};
pub use compare::{Coverage, EQUAL_WITHIN, Margin, Verdict};
pub use comparison::Comparison;
pub use figures::Figures;
pub use flow::Flow;
pub use gate::{GateCheck, GateResult, GateStatus, SavedRuns};
pub use ranking::{Ranking, Standing};
pub use sample::Sample;
pub use source::{Entry, Run, entries};
pub use summary::{Summary, rounds_needed};
pub use tuning::{CandidateStatus, TrialStanding, Tuning, trial_result, trial_standings};
pub use warning::Warning;
