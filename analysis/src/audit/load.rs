//! Whether an engine was under the load that its figures are labelled with, and under no other.

use paceline_run::metric::Flaw;
use paceline_run::profile::users;

use crate::read::run::Entry;
use crate::reduce::cell::Cell;
use crate::reduce::counts::CACHE_SLACK_TOKENS;
use crate::reduce::round::{Round, Sent, Timing};
use crate::reduce::sample::Sample;
use crate::warning::{Kind, Warning};

/// Lag matters when it is above this, and above a tenth of the shortest time that it inflates.
const LAG_FLOOR_MS: f64 = 10.0;
/// A load counts as reached from this share of it.
const REACHED: f64 = 0.9;
/// A user who is idle for less between requests is as busy as one can be.
const IDLE_FLOOR_MS: f64 = 5.0;

pub(super) fn warnings(entry: Entry) -> impl Iterator<Item = Warning> {
    let cell = entry.cell;
    let warning = |kind, withholds, what: Option<String>| {
        what.map(|what| {
            Warning::new(
                kind,
                cell,
                format!("{} ({}): {what}", cell.backend, cell.load),
                withholds,
            )
        })
    };

    let growth = "its queue grew through the round, so its latencies depend on the round's length";
    [
        client_lag(cell),
        warning(Kind::LoadNotReached, true, shortfall(entry)),
        warning(
            Kind::Overloaded,
            false,
            cell.is_overloaded().then(|| growth.to_owned()),
        )
        .map(|warning| warning.voiding(Flaw::GrowingQueue)),
        warning(Kind::Overloaded, false, growing_at_the_end(cell)),
        warning(Kind::StillWarming, false, slow_start(cell)),
        warning(Kind::OtherTraffic, true, other_traffic(cell)),
        warning(Kind::CacheHits, true, scraped_cache_hits(cell)),
    ]
    .into_iter()
    .flatten()
}

/// A trace is the same work for every backend, so the verdicts stand. But they flatter an engine that is falling behind.
fn growing_at_the_end(cell: &Cell) -> Option<String> {
    let advice = "its queue was still growing when the replay ended, so a longer one would be slower; \
                  loop the trace with --duration or --requests";
    cell.ends_with_growing_queue().then(|| advice.to_owned())
}

/// By how much the load was not reached, if it was not.
pub(crate) fn shortfall(Entry { run, cell }: Entry) -> Option<String> {
    // Either explains a shortfall by itself.
    if cell.failed() > 0 || run.faults.iter().any(|fault| fault.withholds_verdict) {
        return None;
    }
    if let Some(rate) = cell.load.own_rate() {
        let is_late = Sample::Sorted(&cell.lags_ms).quantile(0.5)? > IDLE_FLOOR_MS;
        let offered = cell
            .offered_per_s()
            .filter(|&offered| is_late && offered < REACHED * rate)?;
        return Some(format!("only {offered:.1} requests a second went out"));
    }

    let users = users(&cell.load).filter(|&users| users > 1)? as f64;
    let flow = cell.flow();
    let is_windowed = run
        .manifest
        .as_ref()
        .is_some_and(|manifest| manifest.profile.load.is_windowed(cell.load));
    if !cell.is_steady {
        let most = cell
            .rounds
            .values()
            .filter(|round| round.is_complete)
            .map(|round| {
                if is_windowed {
                    round.ok as f64
                } else {
                    round.flow.arrivals
                }
            })
            .reduce(f64::max)?;
        return (most < users).then(|| {
            format!("a round had only {most} requests, so no more ran at once; raise `requests`")
        });
    }

    // Their pauses are too uneven to reckon with. The lag of each turn tells instead.
    let manifest = run
        .manifest
        .as_ref()
        .filter(|manifest| !manifest.has_recorded_sessions)?;
    let pauses = if manifest.profile.thinks_between_conversations(cell.load) {
        flow.requests
    } else {
        flow.later_turns
    };
    let workload = &manifest.profile.workload;
    let pause = manifest
        .mean_pause
        .unwrap_or(workload.capped(workload.think_time));
    let thinking = pause.as_secs_f64() * pauses;

    // In a short window, how many pauses fall inside is chance.
    let busy = flow
        .rate_of(flow.busy_seconds + thinking)
        .filter(|_| thinking < flow.busy_seconds)?;
    let idle_ms = (users - busy) * flow.seconds() / flow.requests * 1e3;
    (busy < REACHED * users && idle_ms > IDLE_FLOOR_MS).then(|| {
        format!("only {busy:.1} users were busy on average: the bench could not keep up, so share the load with --shard")
    })
}

/// Whether the first few requests were far slower than any that came much later.
fn slow_start(cell: &Cell) -> Option<String> {
    let mut rounds = cell.rounds.values();
    let [opening, closing] = rounds.next()?.ends()?;
    // A cold burst or a cold cache slows the start of every round.
    let starts_cold =
        cell.counts.cached_tokens > Some(0) || !(cell.is_steady || users(&cell.load) == Some(1));
    if cell.rounds.len() == 1 && starts_cold {
        return None;
    }

    let later = closing
        .iter()
        .chain(rounds.filter_map(Round::ends).flatten().flatten());
    let slower = |name: &str, time: fn(&Timing) -> f32| {
        let early = opening.iter().map(time).reduce(f32::min)?;
        let late = later.clone().map(time).reduce(f32::max)?;
        (early > 2.0 * late + LAG_FLOOR_MS as f32).then(|| {
            format!("its first requests had a {name} of {early:.0} ms or more, and later ones at most {late:.0}; raise `warmup`")
        })
    };
    slower("TTFT", |timing| timing.first_ms).or(slower("TPOT", |timing| timing.tpot_ms))
}

/// What the measurements that the engine's metrics cover were sent.
fn sent(cell: &Cell) -> impl Iterator<Item = Sent> {
    cell.rounds
        .values()
        .filter(|round| round.is_complete)
        .map(|round| round.sent)
}

fn other_traffic(cell: &Cell) -> Option<String> {
    let engine = cell.engine?;
    if let Some(others) = engine.other_requests.filter(|&others| others >= 1.0) {
        return Some(format!(
            "its own metrics showed {others:.0} more requests than the bench had sent"
        ));
    }
    let all = engine.output_tokens?;
    let ours = sent(cell)
        .map(|sent| sent.output_tokens)
        .sum::<Option<u64>>()?;
    (all > 1.1 * ours as f64).then(|| {
        format!("its own metrics counted {all:.0} output tokens, of which the bench got {ours}")
    })
}

/// For an engine whose replies do not tell.
fn scraped_cache_hits(cell: &Cell) -> Option<String> {
    let hits = cell
        .engine?
        .cache_hit_tokens
        .filter(|_| cell.counts.cached_tokens.is_none() && other_traffic(cell).is_none())?;
    let allowance = |sent: Sent| {
        Some(
            sent.planned_cache?
                + sent.requests * u64::from(CACHE_SLACK_TOKENS)
                + sent.prompt_tokens / 100,
        )
    };

    let planned = sent(cell)
        .map(|sent| sent.planned_cache)
        .sum::<Option<u64>>()?;
    (hits > sent(cell).map(allowance).sum::<Option<u64>>()? as f64).then(|| {
        format!("its own metrics counted {hits:.0} cached tokens, where {planned} could be shared")
    })
}

fn client_lag(cell: &Cell) -> Option<Warning> {
    let lags = Sample::Sorted(&cell.lags_ms);
    let typical = cell.typical_wait_ms();
    let median = lags.quantile(0.5)?;
    let tail = lags.quantile(0.99)?;
    let limit = LAG_FLOOR_MS.max(typical / 10.0);
    let is_capped = cell.load.concurrency.is_some();
    let has_users = users(&cell.load).is_some();
    let effect = if has_users {
        "lengthened the users' pauses"
    } else {
        "the latencies include"
    };
    let cause = if is_capped && !has_users {
        "waiting for room under the concurrency cap, or for the bench"
    } else {
        "because the bench or its machine fell behind"
    };
    let message = format!(
        "{} ({}): requests went out late, {cause}: by {median:.1} ms at p50 and {tail:.1} ms at p99, which \
         {effect}",
        cell.backend, cell.load
    );
    (tail > limit)
        .then(|| Warning::new(Kind::ClientLag, cell, message, median > limit && !is_capped))
}
