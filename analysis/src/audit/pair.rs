//! Whether two backends were given the same work.

use paceline_run::metric::Flaw;
use paceline_run::store::{CacheUse, Manifest};

use super::{WITHHOLD_ONE_IN, models};
use crate::read::run::Entry;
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

/// Of two runs with one fingerprint.
fn method_difference(baseline: Entry, other: Entry) -> Option<&'static str> {
    let reuses = |entry: Entry| {
        let cache_use = entry
            .run
            .manifest
            .as_ref()
            .and_then(|manifest| manifest.cache_use);
        matches!(
            cache_use,
            Some(CacheUse::WithinRounds | CacheUse::WithinPrefixedRounds)
        )
    };
    [
        (
            baseline.cell.is_steady != other.cell.is_steady,
            "one measured a steady load and the other a cold burst (`load.steady`)",
        ),
        (
            reuses(baseline) != reuses(other),
            "only one let the engine reuse what the rows share (`workload.cache`)",
        ),
    ]
    .into_iter()
    .find_map(|(differs, how)| differs.then_some(how))
}

pub(crate) fn together(baseline: Entry, other: Entry) -> Vec<Warning> {
    let first = &baseline.cell.backend;
    let second = &other.cell.backend;
    let mut warnings = Vec::new();
    let mut warn = |kind, message, withholds| {
        warnings.push(Warning::new(kind, other.cell, message, withholds).at_any_load())
    };
    if !std::ptr::eq(baseline.run, other.run) {
        let a = &baseline.run.label;
        let b = &other.run.label;
        match baseline
            .run
            .manifest
            .as_ref()
            .zip(other.run.manifest.as_ref())
        {
            None => warn(
                Kind::WorkloadMismatch,
                format!(
                    "{a} and {b} cannot be paired: without run.json there is no workload fingerprint"
                ),
                true,
            ),
            Some((x, y))
                if (&x.fingerprint, x.skipped_rows) != (&y.fingerprint, y.skipped_rows) =>
            {
                warn(
                    Kind::WorkloadMismatch,
                    format!(
                        "{a} and {b} are not paired: their workload fingerprints or skipped rows differ, \
                         so they did different work"
                    ),
                    true,
                );
            }
            Some(_) if let Some(how) = method_difference(baseline, other) => {
                warn(
                    Kind::WorkloadMismatch,
                    format!("{a} and {b} are not paired: {how}"),
                    true,
                );
            }
            Some((x, y)) if x.profile.seed != y.profile.seed => {
                warn(
                    Kind::WorkloadMismatch,
                    format!(
                        "{a} and {b} have the same workload fingerprint but different seeds, so their \
                         prompts are alike and not the same"
                    ),
                    false,
                );
            }
            Some(_) => {}
        }
    }
    if let Some((a, b)) = baseline.run.facts(first).zip(other.run.facts(second))
        && let Some(difference) = models::difference(a, b)
    {
        warn(
            Kind::ModelMismatch,
            format!("{first} and {second} seem to serve different models: {difference}"),
            true,
        );
    }
    // Catches a difference where the bench could not know the length that it sent.
    let totals = baseline.cell.rounds.iter().filter_map(|(number, a)| {
        let b = other
            .cell
            .rounds
            .get(number)
            .filter(|b| a.ok == b.ok && a.is_complete && b.is_complete)?;
        a.prompt_tokens.zip(b.prompt_tokens).filter(|(a, b)| a != b)
    });
    let is_unexplained = [baseline, other].iter().all(|entry| {
        entry.cell.prompt_lengths.count + entry.cell.failed() + entry.cell.cancelled == 0
    });
    if have_same_prompts(baseline, other)
        && is_unexplained
        && let Some((a, b)) = totals.max_by_key(|(a, b)| a.abs_diff(*b))
    {
        let message = format!(
            "{second} counted {b} prompt tokens in a round where {first} counted {a}: their templates or \
             tokenizers differ"
        );
        warn(
            Kind::PromptLength,
            message,
            a.abs_diff(b) * WITHHOLD_ONE_IN >= a,
        );
    }
    let shared_rounds = other.cell.rounds.iter().filter(|(number, round)| {
        round.is_complete
            && baseline
                .cell
                .rounds
                .get(number)
                .is_some_and(|round| round.is_complete)
    });
    if shared_rounds.count() < 2 {
        warn(
            Kind::FewSamples,
            format!(
                "{first} and {second} have fewer than two rounds in common, which gives no interval"
            ),
            false,
        );
    }
    let packing = baseline
        .cell
        .tokens_per_event()
        .zip(other.cell.tokens_per_event());
    if let Some((a, b)) = packing.filter(|(a, b)| a.max(*b) > SAME_PACKING * a.min(*b)) {
        let message = format!(
            "{second} sends {b:.1} tokens an event and {first} {a:.1} ({}), so their ITLs are not compared; see TPOT",
            other.cell.load
        );
        warnings.push(
            Warning::new(Kind::TokenPacking, other.cell, message, false)
                .voiding(Flaw::TokenPacking),
        );
    }
    warnings
}
