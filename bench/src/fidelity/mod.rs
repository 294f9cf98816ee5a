//! Whether backends give the baseline's answers: position by position, on the same prefix.
//!
//! An [`Exam`] asks the questions and writes down what each backend said. [`assess`] makes figures
//! of that, and of nothing else. `docs/verify.md` gives the method.

mod assess;
mod compare;
mod distance;
mod exam;
mod prompts;
mod reference;
mod subject;
mod tasks;

pub(crate) use assess::{Fidelity, Grade, Graded, Parting, Tally, assess};
pub(crate) use distance::Distance;
pub(crate) use exam::{Exam, Scope};
pub(crate) use prompts::Question;
pub(crate) use subject::Subject;
