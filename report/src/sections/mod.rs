//! The parts of a report, as tables, sentences and charts that any of its forms can show.

pub(crate) mod answers;
pub(crate) mod capacity;
pub(crate) mod charts;
pub(crate) mod eligibility;
mod episodes;
pub(crate) mod failures;
pub(crate) mod figures;
pub(crate) mod gate;
pub(crate) mod lead;
pub(crate) mod notes;
pub(crate) mod overview;
pub(crate) mod repeat;
pub(crate) mod setup;
mod sweeps;
pub(crate) mod warnings;
