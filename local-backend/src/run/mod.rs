//! The thread that joins the scheduler, the model and the sampler.

mod metrics;
mod output;
mod runner;

pub(crate) use metrics::Metrics;
pub(crate) use output::{Output, Step, StopRules};
pub(crate) use runner::{Job, Update, start};
