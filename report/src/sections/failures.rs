//! All that went wrong in a run: requests, engines that were given up on, and a tune's candidates.

use indexmap::IndexSet;
use paceline_analysis::{CandidateStatus, Run, Summary};
use paceline_run::store::IncidentKind;
use serde::Serialize;

use crate::layout::table::count;

/// For each backend and load.
const MOST_CAUSES: usize = 20;

#[derive(Serialize)]
pub(crate) struct Failure {
    backend: String,
    /// Follows the backend's name.
    what: String,
    detail: String,
}

pub(crate) fn failures(runs: &[Run], summary: &Summary) -> Vec<Failure> {
    let mut failures = Vec::new();
    let mut add = |backend: &String, what: String, detail: String| {
        failures.push(Failure {
            backend: backend.clone(),
            what,
            detail,
        });
    };

    let mut given_up = IndexSet::new();
    for incident in runs.iter().flat_map(|run| &run.incidents) {
        if incident.kind == IncidentKind::GaveUp {
            let what = format!("was given up on at {}.", incident.load);
            add(&incident.backend, what, incident.message.clone());
            given_up.insert(&incident.backend);
        }
    }
    for result in summary.tune.iter().flat_map(|tune| &tune.candidates) {
        let name = &result.candidate.name;
        if result.status == CandidateStatus::Failed && !given_up.contains(name) {
            let why = result.why.clone().unwrap_or_default();
            add(name, "failed.".to_owned(), why);
        }
    }
    for cell in runs.iter().flat_map(|run| &run.cells) {
        for (name, cause) in cell.failures.by_cause.iter().take(MOST_CAUSES) {
            let what = format!("at {}: {} × {name}.", cell.load, count(cause.count));
            let detail = format!("The first said: {}", cause.first_message);
            add(&cell.backend, what, detail);
        }
    }
    failures
}
