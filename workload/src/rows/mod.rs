//! Which of a file's rows a run uses.

pub(crate) mod constraints;
pub(crate) mod usable;
