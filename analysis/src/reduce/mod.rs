//! Reduces records as they are read, to what the figures and the audit need.

pub(crate) mod cache_hits;
pub(crate) mod cell;
pub(crate) mod counts;
mod failures;
pub(crate) mod flow;
pub(crate) mod mirror;
mod outputs;
pub(crate) mod queue_growth;
pub(crate) mod round;
pub(crate) mod sample;
pub(crate) mod scatter;
