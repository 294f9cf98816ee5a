//! Whether backends give the baseline's answers, from what each was recorded to have said.
//! `docs/verify.md` gives the method.

mod across_runs;
mod distance;
mod fidelity;
mod grade;
mod positions;
mod sheet;
mod tally;
mod tasks;

pub(super) use across_runs::across_runs;
pub(crate) use distance::Distance;
pub(crate) use fidelity::{Fidelity, assess};
pub(crate) use grade::{Grade, Part, SAME_KL};
pub(crate) use positions::{Graded, Position};
pub(crate) use tally::{Tally, TaskResults};
pub(crate) use tasks::{Task, is_thinking};
