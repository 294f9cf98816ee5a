//! Whether two backends were given the same work.

use paceline_run::metric::Flaw;
use paceline_run::store::{CacheUse, Manifest};

use super::{WITHHOLD_ONE_IN, models};
use crate::read::run::Entry;
use crate::reduce::cell::Cell;
use crate::reduce::round::Round;
use crate::warning::{Kind, Warning};

/// Engines merge the odd event under load, and differ on whether an end-of-sequence token has one.
const SAME_PACKING: f64 = 1.1;

/// Whether requests with the same numbers had the same words.
pub(crate) fn have_same_prompts(baseline: Entry, other: Entry) -> bool {
    let source = |entry: Entry| {
        let Manifest {
            fingerprint,
            profile,
            skipped_rows,
            cache_use,
            ..
        } = entry.run.manifest.as_ref()?;
        let step = profile
            .load
            .steps()
            .iter()
            .position(|&load| load == entry.cell.load)?;
        (*cache_use != Some(CacheUse::WithinPrefixedRounds))
            .then(|| (fingerprint.clone(), *skipped_rows, profile.seed, step))
    };
    std::ptr::eq(baseline.run, other.run)
        || source(baseline).is_some_and(|first| Some(first) == source(other))
}

/// The warnings about a backend and its baseline at one load.
pub(crate) fn together(baseline: Entry, other: Entry) -> Vec<Warning> {
    let checks = [
        other_workload,
        other_model,
        other_prompt_total,
        few_shared_rounds,
    ];
    let found = checks.iter().filter_map(|check| check(baseline, other));
    found
        .map(Warning::at_any_load)
        .chain(other_packing(baseline, other))
        .collect()
}

fn other_workload(baseline: Entry, other: Entry) -> Option<Warning> {
    if std::ptr::eq(baseline.run, other.run) {
        return None;
    }

    let warn = |what: &str, withholds| {
        let message = format!("{} and {} {what}", baseline.run.label, other.run.label);
        Some(Warning::new(
            Kind::WorkloadMismatch,
            other.cell,
            message,
            withholds,
        ))
    };

    let (Some(first), Some(second)) = (&baseline.run.manifest, &other.run.manifest) else {
        return warn(
            "cannot be paired: without run.json there is no workload fingerprint",
            true,
        );
    };
    if first.fingerprint != second.fingerprint || first.skipped_rows != second.skipped_rows {
        let what = "are not paired: their workload fingerprints or skipped rows differ, so they did \
                    different work";
        return warn(what, true);
    }

    if baseline.cell.is_steady != other.cell.is_steady {
        let what =
            "are not paired: one measured a steady load and the other a cold burst (`load.steady`)";
        return warn(what, true);
    }
    if reuses_shared_text(first) != reuses_shared_text(second) {
        let what =
            "are not paired: only one let the engine reuse what the rows share (`workload.cache`)";
        return warn(what, true);
    }

    let keeps_mix = |manifest: &Manifest| manifest.model_mix.as_ref().map(|mix| mix.is_kept);
    if keeps_mix(first)
        .zip(keeps_mix(second))
        .is_some_and(|(first, second)| first != second)
    {
        return warn(
            "are not paired: only one kept the file's mix of models",
            true,
        );
    }
    if first.profile.seed != second.profile.seed {
        let what = "have the same workload fingerprint but different seeds, so their prompts are alike \
                    and not the same";
        return warn(what, false);
    }
    None
}

fn reuses_shared_text(manifest: &Manifest) -> bool {
    matches!(
        manifest.cache_use,
        Some(CacheUse::WithinRounds | CacheUse::WithinPrefixedRounds)
    )
}

fn other_model(baseline: Entry, other: Entry) -> Option<Warning> {
    let first = &baseline.cell.backend;
    let second = &other.cell.backend;
    let difference = models::difference(baseline.run.facts(first)?, other.run.facts(second)?)?;
    let message = format!("{first} and {second} seem to serve different models: {difference}");
    Some(Warning::new(Kind::ModelMismatch, other.cell, message, true))
}

/// Catches a difference where the bench could not know the length that it sent.
fn other_prompt_total(baseline: Entry, other: Entry) -> Option<Warning> {
    // Within a time, each backend's users get to other turns.
    let load = &baseline.run.manifest.as_ref()?.profile.load;
    if load.is_windowed(baseline.cell.load) && load.duration.is_some() {
        return None;
    }
    let explains_it =
        |cell: &Cell| cell.counts.prompt_lengths.count + cell.failed() + cell.cancelled > 0;
    if !have_same_prompts(baseline, other) || explains_it(baseline.cell) || explains_it(other.cell)
    {
        return None;
    }

    let (expected, counted) = shared_rounds(baseline.cell, other.cell)
        .filter(|(first, second)| first.ok == second.ok)
        .filter_map(|(first, second)| first.prompt_tokens.zip(second.prompt_tokens))
        .max_by_key(|&(expected, counted)| expected.abs_diff(counted))?;
    if counted == expected {
        return None;
    }

    let message = format!(
        "{} counted {counted} prompt tokens in a round where {} counted {expected}: their templates or \
         tokenizers differ",
        other.cell.backend, baseline.cell.backend
    );
    let withholds = expected.abs_diff(counted) * WITHHOLD_ONE_IN >= expected;
    Some(Warning::new(
        Kind::PromptLength,
        other.cell,
        message,
        withholds,
    ))
}

fn few_shared_rounds(baseline: Entry, other: Entry) -> Option<Warning> {
    if shared_rounds(baseline.cell, other.cell).count() >= 2 {
        return None;
    }

    let message = format!(
        "{} and {} have fewer than two rounds in common, which gives no interval",
        baseline.cell.backend, other.cell.backend
    );
    Some(Warning::new(Kind::FewSamples, other.cell, message, false))
}

/// The rounds that both finished, in pairs.
fn shared_rounds<'a>(
    first: &'a Cell,
    second: &'a Cell,
) -> impl Iterator<Item = (&'a Round, &'a Round)> {
    let numbers = first.rounds.keys();
    numbers.filter_map(|&number| {
        first
            .finished_round(number)
            .zip(second.finished_round(number))
    })
}

fn other_packing(baseline: Entry, other: Entry) -> Option<Warning> {
    let expected = baseline.cell.outputs.tokens_per_event()?;
    let packed = other.cell.outputs.tokens_per_event()?;
    if expected.max(packed) <= SAME_PACKING * expected.min(packed) {
        return None;
    }

    let message = format!(
        "{} sends {packed:.1} tokens an event and {} {expected:.1} ({}), so their ITLs are not compared; see TPOT",
        other.cell.backend, baseline.cell.backend, other.cell.load
    );
    Some(Warning::new(Kind::TokenPacking, other.cell, message, false).voiding(Flaw::TokenPacking))
}
