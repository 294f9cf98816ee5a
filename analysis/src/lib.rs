//! Reads a run's folder, and draws the conclusions. `docs/method.md` gives the reasoning.
//!
//! A [`Run`] is a folder that has been read. A [`Summary`] holds all the figures, warnings and verdicts
//! of some runs. The crate opens no socket and reads no clock, so a folder always gives the same result.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod answers;
mod audit;
mod compare;
mod digits;
mod eligibility;
mod episodes;
mod gate;
mod read;
mod reduce;
mod results;
mod summary;
mod tuning;
mod warning;

#[cfg(test)]
mod tests;

pub use answers::{
    Distance, Fidelity, Grade, Graded, Part, Position, Tally, Task, TaskResults, assess,
    is_thinking,
};
pub use compare::{Coverage, EQUAL_WITHIN, Margin, Verdict};
pub use episodes::{Episode, period};
pub use gate::{GateCheck, GateResult, GateStatus, SavedRuns};
pub use read::period::Period;
pub use read::run::{Entry, Run, entries};
pub use reduce::cell::Cell;
pub use reduce::flow::Flow;
pub use reduce::sample::Sample;
pub use reduce::scatter::Point;
pub use results::capacity::{Capacity, Extent, Fleet};
pub use results::comparison::Comparison;
pub use results::figures::Figures;
pub use results::ranking::{Ranking, Standing};
pub use results::shift::{SMALLEST_SHIFT, Shift, shifts};
pub use summary::{Summary, rounds_needed};
pub use tuning::{
    CandidateStatus, Effect, TrialStanding, Tuning, effects, trial_noise, trial_result,
    trial_standings,
};
pub use warning::Warning;
