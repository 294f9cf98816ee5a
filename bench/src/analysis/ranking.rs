//! All backends at one load on one metric, in order, and whether the first is shown to be first.

use serde::Serialize;
use statrs::statistics::Statistics;

use super::audit;
use super::source::Entry;
use super::verdict::{self, Verdict};
use crate::metric::{Better, Metric};
use crate::profile::Step;

#[derive(Debug, Serialize)]
pub(crate) struct Ranking {
    pub(crate) load: Step,
    pub(crate) metric: Metric,
    pub(crate) order: Vec<String>,
    pub(crate) winner: Option<String>,
    /// The first's figure over the second's.
    pub(crate) ratio: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    /// Those that the first is not shown to beat.
    pub(crate) tied: Vec<String>,
    pub(crate) left_out: Vec<LeftOut>,
}

#[derive(Debug, Serialize)]
pub(crate) struct LeftOut {
    pub(crate) backend: String,
    pub(crate) why: &'static str,
}

/// A winner must beat every other backend at 5%, two-sided. That needs no correction for their number:
/// with more equal backends, it only gets rarer for one to beat them all.
pub(super) fn rank(entries: &[Entry], metric: Metric) -> Option<Ranking> {
    let level = |entry: &Entry| {
        let rounds = entry
            .cell
            .rounds
            .values()
            .filter(|round| round.is_complete && round.supports(metric));
        Some(
            rounds
                .filter_map(|round| round.value(metric))
                .geometric_mean(),
        )
        .filter(|level| !level.is_nan())
    };
    let applies =
        |entry: &Entry| level(entry).is_some() && verdict::applies(metric, *entry, *entry);
    entries.iter().find(|entry| applies(entry))?;
    let (mut ranked, mut left_out) = (Vec::<(Entry, f64)>::new(), Vec::new());
    for &entry in entries {
        // The first sound backend stands for the work that all were meant to do.
        let objection = ranked.first().map_or_else(
            || audit::own_objection(entry, metric),
            |&(first, _)| audit::objection(first, entry, metric),
        );
        match (objection, level(&entry)) {
            (None, Some(level)) => ranked.push((entry, level)),
            (objection, _) => {
                let why = objection.map_or("it finished no round with this figure", |warning| {
                    warning.kind.reason()
                });
                left_out.push(LeftOut {
                    backend: entry.cell.backend.clone(),
                    why,
                });
            }
        }
    }
    ranked.sort_by(|a, b| {
        if metric.better == Better::Lower {
            a.1.total_cmp(&b.1)
        } else {
            b.1.total_cmp(&a.1)
        }
    });
    let name = |entry: Entry| entry.cell.backend.clone();
    let duels = Vec::from_iter(
        ranked
            .iter()
            .skip(1)
            .map(|&(other, _)| (other, verdict::compare(other, ranked[0].0, metric))),
    );
    let unbeaten = duels.iter().filter(|(_, duel)| {
        duel.as_ref()
            .is_none_or(|duel| duel.verdict != Verdict::Better)
    });
    let (tied, closest) = (
        Vec::from_iter(unbeaten.map(|(other, _)| name(*other))),
        duels.first().and_then(|(_, duel)| duel.as_ref()),
    );
    Some(Ranking {
        load: entries[0].cell.load,
        metric,
        order: ranked.iter().map(|&(entry, _)| name(entry)).collect(),
        winner: (ranked.len() > 1 && tied.is_empty()).then(|| name(ranked[0].0)),
        ratio: closest.and_then(|duel| duel.ratio),
        interval: closest.and_then(|duel| duel.interval),
        tied,
        left_out,
    })
}
