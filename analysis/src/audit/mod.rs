//! Whether the backends did the same work, and whether the figures can be taken at face value.

mod load;
mod models;
mod pair;
mod work;

pub(crate) use load::shortfall;
pub(crate) use pair::{have_same_prompts, together};

use paceline_run::metric::Metric;
use paceline_run::store::IncidentKind;

use crate::read::run::{Entry, Run};
use crate::warning::{Kind, Warning};

/// Any fault is warned of. From one request in this many, the verdict is withheld too.
const WITHHOLD_ONE_IN: u64 = 100;

/// The first reason why these two cannot be given a verdict on this metric.
pub(crate) fn objection(baseline: Entry, other: Entry, metric: Metric) -> Option<Warning> {
    together(baseline, other)
        .into_iter()
        .chain(alone(other))
        .chain(alone(baseline))
        .chain(
            [baseline, other]
                .into_iter()
                .flat_map(|entry| whole_run(entry.run)),
        )
        .find(|warning| warning.voids(metric))
}

/// The first reason why this backend cannot be given a verdict on this metric, whatever it is compared with.
pub(crate) fn own_objection(entry: Entry, metric: Metric) -> Option<Warning> {
    alone(entry)
        .into_iter()
        .chain(whole_run(entry.run))
        .find(|warning| warning.voids(metric))
}

/// The warnings that are about no one backend and load, or that no record shows.
pub(crate) fn whole_run(run: &Run) -> Vec<Warning> {
    let named = |fault: &Warning| Warning {
        message: format!("{}: {}", run.label, fault.message),
        ..fault.clone()
    };
    let incidents = run.incidents.iter().map(|incident| {
        let kind = match incident.kind {
            IncidentKind::GaveUp => Kind::Failures,
            IncidentKind::StillWarming => Kind::StillWarming,
            IncidentKind::RefusedFields => Kind::RefusedFields,
        };
        // The failures themselves withhold the verdicts that they touch.
        let warning = Warning::of_run(kind, incident.message.clone(), false);
        Warning {
            backend: Some(incident.backend.clone()),
            load: Some(incident.load),
            ..warning
        }
    });
    let mix = run
        .manifest
        .as_ref()
        .and_then(|manifest| manifest.model_mix.as_ref());
    let lost_mix = mix.filter(|mix| !mix.is_kept);
    let lost_mix = lost_mix.map(|mix| Warning::of_run(Kind::ModelMix, mix.loss(), false));
    run.faults
        .iter()
        .map(named)
        .chain(incidents)
        .chain(lost_mix)
        .collect()
}

/// The warnings about one backend at one load.
pub(crate) fn alone(entry: Entry) -> Vec<Warning> {
    let mut warnings = work::warnings(entry);
    warnings.extend(load::warnings(entry));
    warnings.extend(work::few_samples(entry.cell));
    warnings
}
