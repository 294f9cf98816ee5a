//! One line of a gate's result.

use paceline_run::metric::Metric;
use paceline_run::profile::Step;
use serde::Serialize;

use crate::compare::Coverage;
use crate::read::run::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GateStatus {
    Pass,
    Inconclusive,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct GateCheck {
    #[serde(rename = "outcome")]
    pub status: GateStatus,
    pub backend: Option<String>,
    pub load: Option<Step>,
    pub(crate) metric: Option<Metric>,
    /// What `before`, `after` and `limit` are figures of, with their unit.
    pub subject: Option<String>,
    pub before: Option<f64>,
    pub after: Option<f64>,
    pub limit: Option<f64>,
    /// This run's figure over the saved run's.
    pub ratio: Option<f64>,
    /// Each end holds with 95% confidence.
    pub interval: Option<[f64; 2]>,
    pub(crate) covers: Option<Coverage>,
    pub sentence: String,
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
