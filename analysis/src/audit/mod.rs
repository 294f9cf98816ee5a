//! Whether the backends did the same work, and whether the figures can be taken at face value.

mod load;
mod models;
mod pair;

pub(crate) use load::shortfall;
pub(crate) use pair::{have_same_prompts, together};

use paceline_run::metric::{Flaw, Metric};
use paceline_run::profile::users;
use paceline_run::store::IncidentKind;

use crate::read::run::{Entry, Run};
use crate::reduce::cell::Mismatches;
use crate::warning::{Kind, Warning};

/// Any fault is warned of. From one request in this many, the verdict is withheld too.
const WITHHOLD_ONE_IN: u64 = 100;
/// From this share of looping outputs, speculation gains noticeably by them.
const LOOPING_ONE_IN: u64 = 10;
/// A p99 needs this many samples to have one beyond it.
const SAMPLES_FOR_P99: u64 = 100;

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

/// Likewise, of one backend by itself.
pub(crate) fn own_objection(entry: Entry, metric: Metric) -> Option<Warning> {
    alone(entry)
        .into_iter()
        .chain(whole_run(entry.run))
        .find(|warning| warning.voids(metric))
}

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
    run.faults.iter().map(named).chain(incidents).collect()
}

pub(crate) fn alone(entry: Entry) -> Vec<Warning> {
    let Entry { run, cell } = entry;
    let name = &cell.backend;
    let load = cell.load;
    let ok = cell.ok();
    let facts = run.facts(name);
    let mut warnings = Vec::new();
    let mut warn = |kind, count: u64, of: u64, what: String| {
        let warning = Warning::new(
            kind,
            cell,
            format!("{name} ({load}): {count} of {of} requests {what}"),
            false,
        );
        let flaw = match kind {
            Kind::OutputLength if users(&load) == Some(1) => Flaw::OutputLengths,
            _ => Flaw::UnequalWork,
        };
        if count > 0 {
            warnings.push(if count * WITHHOLD_ONE_IN >= of {
                warning.voiding(flaw)
            } else {
                warning
            });
        }
    };
    let causes = cell
        .failures
        .iter()
        .map(|(cause, (count, message))| format!("{count}× {cause}: {message:.200}"));
    warn(
        Kind::Failures,
        cell.failed(),
        cell.requests,
        format!("failed ({})", causes.collect::<Vec<_>>().join("; ")),
    );
    let Mismatches {
        count,
        example: (sent, seen),
    } = cell.prompt_lengths;
    warn(
        Kind::PromptLength,
        count,
        ok,
        format!(
            "had another prompt length than was sent, such as {seen} tokens for {sent}: a template, a BOS \
             or another tokenizer changed the prompt"
        ),
    );
    // Live traffic stops when it likes and is meant to hit caches.
    if run.has_rounds {
        let Mismatches {
            count,
            example: (asked, seen),
        } = cell.output_lengths;
        let hint = if facts.is_some_and(|facts| facts.ignores_eos_setting) {
            ": this engine ignores `ignore_eos`, and stops where the model does"
        } else {
            ""
        };
        warn(
            Kind::OutputLength,
            count,
            ok,
            format!(
                "had another output length than was asked for, such as {seen} tokens for {asked}{hint}"
            ),
        );
        let uncounted =
            "came with no token counts, so their lengths are unchecked; pass --tokenizer";
        warn(Kind::OutputLength, cell.uncounted, ok, uncounted.to_owned());
        let Mismatches {
            count,
            example: (planned, seen),
        } = cell.cache_hits;
        warn(
            Kind::CacheHits,
            count,
            ok,
            format!(
                "hit the prefix cache unplanned, such as {seen} tokens where {planned} could be shared: \
                 has this engine seen this seed or file before?"
            ),
        );
    }
    if facts.is_some_and(|facts| facts.always_caches)
        && run
            .manifest
            .as_ref()
            .is_some_and(|manifest| manifest.repeats_prompts)
    {
        let message = format!(
            "{name} gets the file's prompts more than once, and its prefix cache can be neither turned off \
             nor seen; set `requests` so that rounds × requests fits the file"
        );
        warnings.push(Warning::new(Kind::CacheHits, cell, message, true).at_any_load());
    }
    if cell.acceptance().is_some() && cell.looping > 0 && cell.looping * LOOPING_ONE_IN >= ok {
        let message = format!(
            "{name} ({load}) speculates, and {} of its {ok} outputs repeat themselves, which makes drafts easy \
             and flatters it; try `corpus`, or a file of real prompts",
            cell.looping
        );
        warnings.push(Warning::new(Kind::LoopingOutput, cell, message, false));
    }
    warnings.extend(load::warnings(entry));
    if (1..SAMPLES_FOR_P99).contains(&ok) {
        let message =
            format!("{name}: too few samples for a p99, which needs {SAMPLES_FOR_P99} at a load");
        warnings.push(Warning::new(Kind::FewSamples, cell, message, false).at_any_load());
    }
    warnings
}
