//! The most load that each backend carries within the SLOs.

use serde::Serialize;

use super::figures::Figures;
use super::source::Run;
use crate::profile::{Shape, Step, users};
use crate::store::Job;

/// The heaviest load tried that met the SLOs, with every lighter one meeting them too.
#[derive(Debug, Serialize)]
pub(crate) struct Capacity {
    pub(crate) backend: String,
    pub(crate) rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) users: Option<usize>,
    /// The lowest rate, or the fewest users, that did not.
    pub(crate) failed_at: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shape: Option<Shape>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cost_per_million_output_tokens: Option<f64>,
    #[serde(skip)]
    pub(crate) counts_users: bool,
}

impl Run {
    pub(crate) fn meets_slo(&self, backend: &str, load: Step) -> bool {
        self.entries().any(|entry| {
            entry.cell.backend == backend && entry.cell.load == load && entry.meets_slo()
        })
    }
}

pub(super) fn capacities(run: &Run) -> Vec<Capacity> {
    let Some(manifest) = run
        .manifest
        .as_ref()
        .filter(|it| it.profile.slo.is_some() && it.job == Job::Bench)
    else {
        return Vec::new();
    };
    let spec = &manifest.profile.load;
    let capacity = |backend: &String, shape| {
        // Lightest first.
        let own = run
            .entries()
            .filter(|entry| entry.cell.backend == *backend && entry.cell.load.shape == shape);
        let tried = Vec::from_iter(own.filter(|entry| entry.cell.load.replay.is_none()));
        let counts_users = users(&tried.first()?.cell.load).is_some();
        let passes = tried.iter().take_while(|entry| entry.meets_slo()).count();
        let best = tried[..passes].last();
        // One number of users is no sweep.
        (!counts_users || spec.search.is_some() || spec.concurrency.len() > 1).then(|| Capacity {
            backend: backend.clone(),
            rate: best.and_then(|entry| entry.cell.load.rate),
            users: best.and_then(|entry| users(&entry.cell.load)),
            failed_at: tried.get(passes).map(|entry| entry.cell.load.size()),
            shape,
            cost_per_million_output_tokens: best
                .and_then(|&entry| Figures::of(entry).cost_per_million_output_tokens),
            counts_users,
        })
    };
    let names = run.backend_names();
    spec.each_shape()
        .flat_map(|shape| names.iter().filter_map(move |name| capacity(name, shape)))
        .collect()
}
