//! The range within which each model's waits usually are, and which requests were beyond it.

use std::collections::HashMap;

use super::traffic::{Try, Wait};

/// The log is cut into stretches of this many requests, to find those that were calm.
const STRETCH: usize = 20;
const FEWEST_STRETCHES: usize = 2;
/// The share of the time that must have been calm. Time and not requests, since a burst has many.
const CALM_SHARE: f64 = 0.35;
/// A stretch is left out if its p90 is this many times that of a calm one.
const UNCALM: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Usual {
    pub(super) p50_ms: f64,
    pub(super) p95_ms: f64,
}

/// By model and wait, for those with enough requests to tell.
pub(super) struct UsualRanges(HashMap<u32, [Option<Usual>; 3]>);

impl UsualRanges {
    /// `tries` are in the order of their starts.
    pub(super) fn of(tries: &[Try]) -> Self {
        let mut by_model = HashMap::<u32, Vec<&Try>>::new();
        for one in tries {
            by_model.entry(one.model).or_default().push(one);
        }
        let ranges = by_model.into_iter();
        let ranges = ranges.map(|(model, own)| (model, Wait::ALL.map(|wait| usual(&own, wait))));
        Self(ranges.collect())
    }

    pub(super) fn get(&self, one: &Try, wait: Wait) -> Option<Usual> {
        self.0.get(&one.model)?[wait as usize]
    }

    /// Its wait over the top of the usual range. Above 1 is slow.
    pub(super) fn excess(&self, one: &Try, wait: Wait) -> Option<f64> {
        Some(one.wait_ms(wait)? / self.get(one, wait)?.p95_ms)
    }

    pub(super) fn is_slow(&self, one: &Try, wait: Wait) -> bool {
        self.excess(one, wait) > Some(1.0)
    }
}

fn usual(tries: &[&Try], wait: Wait) -> Option<Usual> {
    let timed = tries
        .iter()
        .filter_map(|one| Some((one.at_s, one.wait_ms(wait)?)));
    let timed: Vec<(f64, f64)> = timed.collect();
    if timed.len() < FEWEST_STRETCHES * STRETCH {
        return None;
    }

    let waits_of = |stretch: &[(f64, f64)]| stretch.iter().map(|(_, ms)| *ms).collect();
    let with_p90 = |stretch| (quantile(waits_of(stretch), 0.9), stretch);
    let mut stretches: Vec<_> = timed.chunks_exact(STRETCH).map(with_p90).collect();
    stretches.sort_by(|(first, _), (second, _)| first.total_cmp(second));

    let seconds = |stretch: &[(f64, f64)]| stretch[STRETCH - 1].0 - stretch[0].0;
    let all_seconds: f64 = stretches.iter().map(|(_, stretch)| seconds(stretch)).sum();
    let mut so_far = 0.0;
    let (calm_p90, _) = stretches.iter().find(|(_, stretch)| {
        so_far += seconds(stretch);
        so_far >= CALM_SHARE * all_seconds
    })?;

    let calm = stretches
        .iter()
        .filter(|(p90, _)| *p90 <= UNCALM * calm_p90);
    let waits: Vec<f64> = calm.flat_map(|(_, stretch)| waits_of(stretch)).collect();
    Some(Usual {
        p50_ms: quantile(waits.clone(), 0.5),
        p95_ms: quantile(waits, 0.95).max(f64::MIN_POSITIVE),
    })
}

/// NaN if there are no values.
pub(super) fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else {
        return f64::NAN;
    };
    let rank = (last as f64 * share).round() as usize;
    *values.select_nth_unstable_by(rank, f64::total_cmp).1
}
