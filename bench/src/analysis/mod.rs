//! From records to figures, an audit and verdicts. `docs/method.md` gives the reasoning.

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

pub(crate) use answers::{
    Distance, Fidelity, Grade, Graded, Part, Position, Tally, Task, TaskResults, assess,
    is_thinking,
};
pub(crate) use capacity::{Capacity, Extent};
pub(crate) use cell::{Cell, Point};
pub(crate) use compare::{Coverage, EQUAL_WITHIN, Margin, Verdict};
pub(crate) use comparison::Comparison;
pub(crate) use figures::Figures;
pub(crate) use flow::Flow;
pub(crate) use gate::{GateCheck, GateResult, GateStatus, SavedRuns};
pub(crate) use ranking::{Ranking, Standing};
pub(crate) use sample::Sample;
pub(crate) use source::{Entry, Run, entries};
pub(crate) use summary::{Summary, rounds_needed};
pub(crate) use tuning::{CandidateStatus, TrialStanding, Tuning, trial_result, trial_standings};
pub(crate) use warning::Warning;
