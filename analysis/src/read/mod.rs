//! Opens runs and request logs, and joins the shards of one run.

pub(crate) mod period;
mod reader;
pub(crate) mod run;
pub(crate) mod shards;
