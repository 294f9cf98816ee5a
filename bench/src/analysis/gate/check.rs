//! One line of a gate's result.

use serde::Serialize;

use crate::analysis::compare::Coverage;
use crate::analysis::source::Entry;
use crate::metric::Metric;
use crate::profile::Step;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GateStatus {
    Pass,
    Inconclusive,
    Fail,
}

#[derive(Debug, Serialize)]
pub(crate) struct GateCheck {
    #[serde(rename = "outcome")]
    pub(crate) status: GateStatus,
    pub(crate) backend: Option<String>,
    pub(crate) load: Option<Step>,
    pub(crate) metric: Option<Metric>,
    /// What `before`, `after` and `limit` are figures of, with their unit.
    pub(crate) subject: Option<String>,
    pub(crate) before: Option<f64>,
    pub(crate) after: Option<f64>,
    pub(crate) limit: Option<f64>,
    /// This run's figure over the saved run's.
    pub(crate) ratio: Option<f64>,
    /// Each end holds with 95% confidence.
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) covers: Option<Coverage>,
    pub(crate) sentence: String,
}

impl GateCheck {
    pub(super) fn of_run(status: GateStatus, sentence: impl Into<String>) -> Self {
        Self {
            status,
            backend: None,
            load: None,
            metric: None,
            subject: None,
            before: None,
            after: None,
            limit: None,
            ratio: None,
            interval: None,
            covers: None,
            sentence: sentence.into(),
        }
    }

    /// `rest` ends a sentence that begins with the entry's backend and load.
    pub(super) fn of_entry(status: GateStatus, entry: Entry, rest: &str) -> Self {
        let backend = &entry.cell.backend;
        let load = entry.cell.load;
        Self {
            backend: Some(backend.clone()),
            load: Some(load),
            ..Self::of_run(status, format!("`{backend}` at {load}{rest}"))
        }
    }
}
