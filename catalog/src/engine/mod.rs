//! An engine at an address: finding out what it is, adapting requests to it, and reading its replies.
//!
//! What is known of each kind of engine beforehand is data, in `paceline_protocol::Dialect`.

mod adapt;
mod backend;
mod call;
mod doctor;
mod metrics_page;
mod probe;
mod quotes;
mod reading;
mod settings;

pub use adapt::Fitted;
pub use backend::{Backend, Details, Identity, Served};
pub use doctor::{Agreement, Diagnosis, Finding, Health, diagnose};
pub use metrics_page::{MetricsPage, Series};
pub(crate) use probe::backends_behind;
pub use reading::{Reading, TAIL_PATIENCE, block_in_place_if_large};
