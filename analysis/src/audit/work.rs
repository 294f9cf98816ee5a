//! Whether one backend did the work that it was sent.

use paceline_run::metric::{Flaw, Latency};
use paceline_run::profile::users;

use super::WITHHOLD_ONE_IN;
use crate::read::run::Entry;
use crate::reduce::cell::Cell;
use crate::reduce::counts::Mismatches;
use crate::warning::{Kind, Warning};

/// From this share of looping outputs, speculation gains noticeably by them.
const LOOPING_ONE_IN: u64 = 10;
/// Engines cache whole blocks, and compute a few tokens again.
const UNCACHED_TOKENS: u64 = 64;
/// A p99 needs this many samples to have one beyond it.
const SAMPLES_FOR_P99: u64 = 100;

pub(super) fn warnings(entry: Entry) -> Vec<Warning> {
    let cell = entry.cell;
    let mut found = vec![failures(cell), prompt_lengths(cell)];
    // Live traffic stops when it likes, and is meant to hit caches.
    if entry.run.has_rounds {
        found.extend([
            output_lengths(entry),
            unchecked_lengths(cell),
            cache_hits(cell),
            lost_context(cell),
            unanswered(cell),
        ]);
    }
    found.extend([unseen_cache_hits(entry), looping_outputs(cell)]);
    found.into_iter().flatten().collect()
}

fn failures(cell: &Cell) -> Option<Warning> {
    let causes: Vec<String> = cell
        .failures
        .by_cause
        .iter()
        .map(|(name, cause)| format!("{}× {name}: {:.200}", cause.count, cause.first_message))
        .collect();
    let what = format!("failed ({})", causes.join("; "));
    about_requests(cell, Kind::Failures, cell.failed(), &what)
}

fn prompt_lengths(cell: &Cell) -> Option<Warning> {
    let Mismatches {
        count,
        planned,
        seen,
    } = cell.counts.prompt_lengths;
    let what = format!(
        "had another prompt length than was sent, such as {seen} tokens for {planned}: a template, a BOS \
         or another tokenizer changed the prompt"
    );
    about_requests(cell, Kind::PromptLength, count, &what)
}

fn output_lengths(Entry { run, cell }: Entry) -> Option<Warning> {
    let Mismatches {
        count,
        planned,
        seen,
    } = cell.counts.output_lengths;
    let mut what = format!(
        "had another output length than was asked for, such as {seen} tokens for {planned}"
    );
    if run
        .facts(&cell.backend)
        .is_some_and(|facts| facts.ignores_eos_setting)
    {
        what += ": this engine ignores `ignore_eos`, and stops where the model does";
    }
    about_requests(cell, Kind::OutputLength, count, &what)
}

fn unchecked_lengths(cell: &Cell) -> Option<Warning> {
    let what = "came with no token counts, so their lengths are unchecked; pass --tokenizer";
    about_requests(
        cell,
        Kind::OutputLength,
        cell.counts.unchecked_requests,
        what,
    )
}

fn cache_hits(cell: &Cell) -> Option<Warning> {
    let Mismatches {
        count,
        planned,
        seen,
    } = cell.counts.cache_hits;
    let what = format!(
        "hit the prefix cache unplanned, such as {seen} tokens where {planned} could be shared: \
         has this engine seen this seed or file before?"
    );
    about_requests(cell, Kind::CacheHits, count, &what)
}

/// At a depth, a prompt is meant to follow a context that is cached.
fn lost_context(cell: &Cell) -> Option<Warning> {
    let hits = cell.cache_hits();
    let possible = hits.possible.filter(|_| cell.load.depth > Some(0))?;
    let cached = hits.cached?;
    if 10 * (cached + UNCACHED_TOKENS * cell.ok()) >= 9 * possible {
        return None;
    }
    let message = format!(
        "{} ({}): only {:.0}% of the context came from its cache, so its TTFT and prefill speed include \
         computing the rest again",
        cell.backend,
        cell.load,
        100.0 * cached as f64 / possible as f64
    );
    Some(Warning::new(Kind::CacheMisses, cell, message, false))
}

/// The first answers that are left are those of the replies that reasoned least.
fn unanswered(cell: &Cell) -> Option<Warning> {
    let count = |latency| -> u64 {
        cell.rounds
            .values()
            .map(|round| round.sample(latency).count())
            .sum()
    };
    let answered = Some(count(Latency::FirstAnswer)).filter(|&answered| answered > 0)?;
    let what = "ended while they were still reasoning, so they have no first answer; ask for longer outputs";
    about_requests(
        cell,
        Kind::Unanswered,
        count(Latency::Ttft).saturating_sub(answered),
        what,
    )
}

/// Warns that `count` requests did `what`, if any did. It withholds verdicts unless they are very few.
fn about_requests(cell: &Cell, kind: Kind, count: u64, what: &str) -> Option<Warning> {
    if count == 0 {
        return None;
    }

    let all = if kind == Kind::Failures {
        cell.requests
    } else {
        cell.ok()
    };
    let message = format!(
        "{} ({}): {count} of {all} requests {what}",
        cell.backend, cell.load
    );
    let warning = Warning::new(kind, cell, message, false);
    if count * WITHHOLD_ONE_IN < all {
        return Some(warning);
    }

    let flaw = match kind {
        Kind::OutputLength if users(&cell.load) == Some(1) => Flaw::OutputLengths,
        Kind::Unanswered => Flaw::Unanswered,
        _ => Flaw::UnequalWork,
    };
    Some(warning.voiding(flaw))
}

fn unseen_cache_hits(Entry { run, cell }: Entry) -> Option<Warning> {
    let always_caches = run.facts(&cell.backend)?.always_caches;
    if !always_caches || !run.manifest.as_ref()?.repeats_prompts {
        return None;
    }

    let message = format!(
        "{} gets the file's prompts more than once, and its prefix cache can be neither turned off \
         nor seen; set `requests` so that rounds × requests fits the file",
        cell.backend
    );
    Some(Warning::new(Kind::CacheHits, cell, message, true).at_any_load())
}

fn looping_outputs(cell: &Cell) -> Option<Warning> {
    let looping = cell.outputs.looping;
    let ok = cell.ok();
    let speculates = cell.acceptance().is_some();
    if !speculates || looping == 0 || looping * LOOPING_ONE_IN < ok {
        return None;
    }

    let message = format!(
        "{} ({}) speculates, and {looping} of its {ok} outputs repeat themselves, which makes drafts easy \
         and flatters it; try `corpus`, or a file of real prompts",
        cell.backend, cell.load
    );
    Some(Warning::new(Kind::LoopingOutput, cell, message, false))
}

pub(super) fn few_samples(cell: &Cell) -> Option<Warning> {
    if !(1..SAMPLES_FOR_P99).contains(&cell.ok()) {
        return None;
    }

    let message = format!(
        "{}: too few samples for a p99, which needs {SAMPLES_FOR_P99} at a load",
        cell.backend
    );
    Some(Warning::new(Kind::FewSamples, cell, message, false).at_any_load())
}
