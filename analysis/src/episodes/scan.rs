//! Finds the times in which far more requests were slow than chance explains.
//!
//! Each request adds to a running sum if it was slow, and takes from it if not. That is Page's CUSUM, with the
//! log-likelihood ratio of two in five being slow against the usual one in twenty.

use std::collections::BTreeMap;

use super::traffic::{Try, Wait};
use super::usual::{UsualRanges, quantile};

const FOR_A_SLOW_ONE: f64 = 2.1;
const FOR_A_USUAL_ONE: f64 = -0.46;
/// One that waited this many times the top of the usual range counts twice.
const VERY_SLOW: f64 = 3.0;
/// What the sum must reach, beyond the logarithm of the number of requests.
const EVIDENCE: f64 = 10.0;
/// It falls by this much from its peak when an episode is over.
const CALM_AGAIN: f64 = 25.0;
/// The median slow request must have waited this many times the usual p95, and the usual median.
const OVER_P95: f64 = 1.5;
const OVER_P50: f64 = 2.0;
/// Requests that share a queue are slow together by chance, so as few as this must be twice as slow again.
const BLIP: f64 = 12.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) wait: Wait,
    /// The starts of its first and last slow requests.
    pub(super) first_s: f64,
    pub(super) last_s: f64,
    evidence: f64,
}

/// In order, and apart from each other.
pub(super) fn spans(tries: &[Try], usual: &UsualRanges) -> Vec<Span> {
    // What one backend's requests show can be lost among all of them.
    let mut by_backend = BTreeMap::<u32, Vec<&Try>>::new();
    for one in tries {
        by_backend.entry(one.backend).or_default().push(one);
    }
    let all = (by_backend.len() > 1).then(|| tries.iter().collect());

    let needed = EVIDENCE + (tries.len() as f64).ln();
    let mut spans = Vec::new();
    for lane in by_backend.into_values().chain(all) {
        for wait in Wait::ALL {
            spans.extend(scan(&lane, wait, usual, needed));
        }
    }
    merge(spans)
}

fn scan(lane: &[&Try], wait: Wait, usual: &UsualRanges, needed: f64) -> Vec<Span> {
    let scored = lane
        .iter()
        .filter_map(|&one| Some((one, usual.excess(one, wait)?)));
    let scored: Vec<(&Try, f64)> = scored.collect();
    let mut spans = Vec::new();
    let mut first = 0;
    while first < scored.len() {
        let (length, evidence) = rise(&scored[first..]);
        let stretch = &scored[first..first + length];
        if evidence >= needed && is_felt(stretch, wait, usual) {
            spans.push(Span {
                wait,
                first_s: stretch[0].0.at_s,
                last_s: stretch[length - 1].0.at_s,
                evidence,
            });
        }
        first += length;
    }
    spans
}

/// How many requests from the first on bring the sum to its peak, and that peak.
fn rise(scored: &[(&Try, f64)]) -> (usize, f64) {
    let mut sum = 0.0;
    let mut peak = (1, 0.0);
    for (count, (_, excess)) in (1..).zip(scored) {
        sum += match excess {
            ..=1.0 => FOR_A_USUAL_ONE,
            ..VERY_SLOW => FOR_A_SLOW_ONE,
            _ => 2.0 * FOR_A_SLOW_ONE,
        };
        if sum > peak.1 {
            peak = (count, sum);
        } else if sum <= 0.0 || sum < peak.1 - CALM_AGAIN {
            break;
        }
    }
    peak
}

/// Whether the slow ones were slow enough for anyone to care.
fn is_felt(stretch: &[(&Try, f64)], wait: Wait, usual: &UsualRanges) -> bool {
    let least_ms = if wait == Wait::Tpot { 5.0 } else { 100.0 };
    let slow = stretch.iter().filter(|(_, excess)| *excess > 1.0);
    let margins = slow.filter_map(|(one, _)| {
        let usual = usual.get(one, wait)?;
        let felt_ms = (OVER_P95 * usual.p95_ms).max(OVER_P50 * usual.p50_ms);
        Some(one.wait_ms(wait)? / felt_ms.max(usual.p50_ms + least_ms))
    });
    let margins: Vec<f64> = margins.collect();
    let needed = 1.0 + BLIP / margins.len() as f64;
    quantile(margins, 0.5) >= needed
}

/// Two that are closer than half the length of the shorter one become one, on the wait with most evidence.
fn merge(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by(|first, second| first.first_s.total_cmp(&second.first_s));
    let length = |span: &Span| span.last_s - span.first_s;
    let mut merged: Vec<Span> = Vec::new();
    for span in spans {
        match merged.last_mut() {
            Some(last) if span.first_s - last.last_s <= length(last).min(length(&span)) / 2.0 => {
                last.last_s = last.last_s.max(span.last_s);
                if span.evidence > last.evidence {
                    last.wait = span.wait;
                    last.evidence = span.evidence;
                }
            }
            _ => merged.push(span),
        }
    }
    merged
}
