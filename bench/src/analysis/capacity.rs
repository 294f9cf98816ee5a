//! The most load that each backend carries within the SLOs.

use paceline_protocol::Load;
use serde::Serialize;

use super::audit;
use super::source::{Entry, Run};

/// The highest rate tried that met the SLOs, with every lower one meeting them too.
#[derive(Debug, Serialize)]
pub(crate) struct Capacity {
    pub(crate) backend: String,
    pub(crate) rate: Option<f64>,
    /// The lowest rate that did not.
    pub(crate) failed_at: Option<f64>,
}

impl Run {
    pub(crate) fn meets_slo(&self, backend: &str, load: Load) -> bool {
        self.entries()
            .any(|entry| entry.cell.backend == backend && entry.cell.load == load && entry.meets_slo())
    }
}

impl Entry<'_> {
    /// A queue that grows would miss them in a longer round, and a load that was not reached shows nothing.
    pub(super) fn meets_slo(self) -> bool {
        self.cell
            .attainment()
            .zip(self.run.slo())
            .is_some_and(|(attainment, slo)| attainment >= slo.attainment)
            && !self.cell.is_overloaded()
            && audit::shortfall(self).is_none()
    }
}

pub(super) fn capacities(run: &Run) -> Vec<Capacity> {
    let capacity = |backend: &String| {
        let own = run.entries().filter(|entry| entry.cell.backend == *backend);
        let tried = Vec::from_iter(own.filter_map(|entry| Some((entry.cell.load.rate?, entry.meets_slo()))));
        let rates = |passed: bool| tried.iter().filter(move |tried| tried.1 == passed).map(|tried| tried.0);
        let failed_at = rates(false).reduce(f64::min);
        let rate = rates(true).filter(|&rate| failed_at.is_none_or(|failed| rate < failed)).reduce(f64::max);
        (!tried.is_empty() && run.slo().is_some()).then(|| Capacity {
            backend: backend.clone(),
            rate,
            failed_at,
        })
    };
    run.backend_names().iter().filter_map(capacity).collect()
}
