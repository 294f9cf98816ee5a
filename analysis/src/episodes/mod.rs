//! The times in a gateway's log when requests waited longer than usual, and what else differed then.

mod causes;
mod scan;
mod totals;
mod traffic;
mod usual;
mod words;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::Serialize;

use crate::digits::tidy;
use causes::{Cause, Contrast};
use scan::Span;
use totals::Breakdown;
pub(crate) use traffic::Traffic;
use traffic::{Try, Wait};
use usual::{UsualRanges, quantile};
use words::duration;
pub use words::period;

/// What set an episode off arrived at most this many usual gaps, or seconds, before its first slow request.
const LEAD: f64 = 3.0;
const MOST_NAMES: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Episode {
    pub(crate) start: Timestamp,
    /// When the last slow request's wait was over.
    pub(crate) end: Timestamp,
    metric: Wait,
    requests: usize,
    pub slow_requests: usize,
    /// The medians of the slow requests, and of their models at other times.
    slow_ms: f64,
    usual_ms: f64,
    /// How many of the slow requests each had, the most first.
    keys: IndexMap<String, usize>,
    models: IndexMap<String, usize>,
    backends: IndexMap<String, usize>,
    /// The likeliest first.
    causes: Vec<Cause>,
    pub sentence: String,
}

/// In the order of their times.
pub(crate) fn find(mut traffic: Traffic) -> Vec<Episode> {
    traffic
        .tries
        .sort_by(|first, second| first.at_s.total_cmp(&second.at_s));
    let tries = &traffic.tries;
    let ranges = UsualRanges::of(tries);
    let spans = scan::spans(tries, &ranges);
    if spans.is_empty() {
        return Vec::new();
    }

    let gaps = tries.windows(2).map(|pair| pair[1].at_s - pair[0].at_s);
    let lead_s = LEAD * quantile(gaps.collect(), 0.75).max(1.0);
    let with_lead = |span: &Span| traffic.between(span.first_s - lead_s, span.last_s);
    let mut is_calm = vec![true; tries.len()];
    for span in &spans {
        is_calm[with_lead(span)].fill(false);
    }
    let calm = tries
        .iter()
        .zip(&is_calm)
        .filter_map(|(one, &is_calm)| is_calm.then_some(one));
    let usual = Breakdown::of(calm, busy_seconds(tries, &is_calm));

    let describe = |span: &Span| {
        let seconds = span.last_s - span.first_s + lead_s;
        let contrast = Contrast {
            traffic: &traffic,
            ranges: &ranges,
            wait: span.wait,
            tries: &tries[traffic.between(span.first_s, span.last_s)],
            during: Breakdown::of(tries[with_lead(span)].iter(), seconds),
            usual: &usual,
        };
        Episode::new(span, &contrast)
    };
    spans.iter().map(describe).collect()
}

/// The calm time, without long pauses: a night with no requests must not make any day look like a burst.
fn busy_seconds(tries: &[Try], is_calm: &[bool]) -> f64 {
    const LONGEST_GAP_IN_P95S: f64 = 5.0;
    let pairs = tries.windows(2).zip(is_calm.windows(2));
    let calm = pairs.filter(|(_, are_calm)| are_calm[0] && are_calm[1]);
    let gaps: Vec<f64> = calm.map(|(pair, _)| pair[1].at_s - pair[0].at_s).collect();
    let longest = (LONGEST_GAP_IN_P95S * quantile(gaps.clone(), 0.95)).max(60.0);
    gaps.iter().map(|gap| gap.min(longest)).sum()
}

impl Episode {
    fn new(span: &Span, contrast: &Contrast) -> Self {
        let wait = span.wait;
        let slow: Vec<&Try> = contrast.slow().collect();
        let waits_ms = slow.iter().filter_map(|one| one.wait_ms(wait));
        let usual_ms = slow
            .iter()
            .filter_map(|one| Some(contrast.ranges.get(one, wait)?.p50_ms));
        let ends_s = slow
            .iter()
            .filter_map(|one| Some(one.at_s + one.wait_ms(wait)? / 1e3));
        let count_by = |pick: fn(&Try) -> Option<u32>| {
            let mut counts = BTreeMap::<String, usize>::new();
            for number in slow.iter().copied().filter_map(pick) {
                *counts
                    .entry(contrast.traffic.name(number).to_owned())
                    .or_default() += 1;
            }
            let mut counts: IndexMap<_, _> = counts.into_iter().collect();
            counts.sort_by(|_, first, _, second| second.cmp(first));
            counts
        };
        let timed = contrast
            .tries
            .iter()
            .filter(|one| one.wait_ms(wait).is_some());
        let time = |seconds: f64| {
            Timestamp::from_millisecond((seconds * 1e3) as i64).unwrap_or(Timestamp::MAX)
        };

        let mut episode = Self {
            start: time(span.first_s),
            end: time(ends_s.fold(span.last_s, f64::max)),
            metric: wait,
            requests: timed.count(),
            slow_requests: slow.len(),
            slow_ms: tidy(quantile(waits_ms.collect(), 0.5)),
            usual_ms: tidy(quantile(usual_ms.collect(), 0.5)),
            keys: count_by(|one| one.key),
            models: count_by(|one| Some(one.model)),
            backends: count_by(|one| Some(one.backend)),
            causes: contrast.causes(),
            sentence: String::new(),
        };
        episode.sentence = episode.in_words();
        episode
    }

    fn in_words(&self) -> String {
        let what = match self.metric {
            Wait::Ttft => "to their first token",
            Wait::Tpot => "for each token",
            Wait::E2e => "for their whole reply",
        };
        let (kind, names) = if self.keys.is_empty() {
            ("model", &self.models)
        } else {
            ("key", &self.keys)
        };
        let named = names.iter().take(MOST_NAMES);
        let who: Vec<String> = named
            .map(|(name, count)| format!("{count} of {kind} `{name}`"))
            .collect();

        let causes: Vec<&str> = self.causes.iter().map(|it| it.sentence.as_str()).collect();
        let meanwhile = match &causes[..] {
            [] => {
                "Nothing else in the log differed then, so look at the engines and their machines"
                    .to_owned()
            }
            causes => format!("At the same time, {}", causes.join("; ")),
        };
        format!(
            "From {}, {} of {} requests were slow ({}): they took {} {what} in the median, against {} usually. {meanwhile}.",
            period(self.start, self.end),
            self.slow_requests,
            self.requests,
            who.join(", "),
            duration(self.slow_ms),
            duration(self.usual_ms),
        )
    }
}
