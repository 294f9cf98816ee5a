//! What is kept of requests: Prometheus metrics, percentiles and logs.

mod families;
mod journal;
mod metrics;
mod output;
mod stats;

pub(crate) use journal::{Destination, Journal};
pub(crate) use metrics::{BackendGauges, Metrics, Series};
