//! How far two backends' greedy outputs for the same prompts are the same.

use paceline_run::profile::Step;
use serde::Serialize;

use crate::reduce::cell::Cell;

#[derive(Debug, Serialize)]
pub struct Agreement {
    baseline: String,
    backend: String,
    load: Step,
    compared: usize,
    same_opening: usize,
    identical: usize,
}

impl Agreement {
    /// `None` if they have no greedy request in common.
    pub(crate) fn between(baseline: &Cell, other: &Cell) -> Option<Self> {
        let mut agreement = Self {
            baseline: baseline.backend.clone(),
            backend: other.backend.clone(),
            load: other.load,
            compared: 0,
            same_opening: 0,
            identical: 0,
        };
        for (request, digest) in &other.outputs.digests {
            let Some(expected) = baseline.outputs.digests.get(request) else {
                continue;
            };
            agreement.compared += 1;
            agreement.same_opening += usize::from(opening(digest) == opening(expected));
            agreement.identical += usize::from(digest == expected);
        }
        (agreement.compared > 0).then_some(agreement)
    }
}

/// A digest is the hash of an output's opening, a dash, and the hash of all of it.
fn opening(digest: &str) -> Option<&str> {
    digest.split('-').next()
}
