//! Opens runs and request logs, and joins the shards of one run.

mod reader;
pub(crate) mod run;
pub(crate) mod shards;
