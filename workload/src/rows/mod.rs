//! Which of a file's rows a run uses.

pub(crate) mod constraints;
mod lengths;
pub(crate) mod usable;
