//! Reduces records as they are read, to what the figures and the audit need.

pub(crate) mod cell;
pub(crate) mod flow;
pub(crate) mod mirror;
pub(crate) mod queue_growth;
pub(crate) mod round;
pub(crate) mod sample;
