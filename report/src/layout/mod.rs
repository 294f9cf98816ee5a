//! Tables and charts, which know nothing of what they show.

pub(crate) mod chart;
pub(crate) mod table;
