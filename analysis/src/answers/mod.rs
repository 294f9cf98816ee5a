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

pub(crate) use across_runs::across_runs;
pub use distance::Distance;
pub use fidelity::{Fidelity, assess};
pub(crate) use grade::SAME_KL;
pub use grade::{Grade, Part};
pub use positions::{Graded, Position};
pub use tally::{Tally, TaskResults};
pub use tasks::{Task, is_thinking};
