//! Warms an engine up, by sending one batch again and again until it gets no quicker.

use std::sync::Arc;

use paceline_protocol::Record;
use paceline_run::BenchError;
use paceline_workload::WARM_UP_BATCH;
use parking_lot::Mutex;
use statrs::statistics::Statistics;

use super::measurement::{Halt, Measurement, Purpose};
use super::watch;

const MAX_BATCHES: u64 = 8;
/// A batch that takes at least this share of the last one's time is no quicker.
const LEVEL: f64 = 0.9;
/// Nor is one that gains less than this, which is a scheduler's jitter.
const LEVEL_MS: f64 = 2.0;
/// Compiling, capturing graphs and paging in all happen within a reply's first tokens.
const LONGEST_OUTPUT: u32 = 32;

/// `measurement(number)` makes a batch at its load. `requests` fixes the length of a single one.
/// Returns what was amiss, if times had not levelled off by the last.
pub(super) async fn run(
    requests: Option<u64>,
    measurement: impl Fn(u64) -> Measurement,
) -> Result<Option<String>, BenchError> {
    let mut means: Vec<f64> = Vec::new();
    for number in 0..if requests.is_some() { 1 } else { MAX_BATCHES } {
        let mut batch = measurement(number);
        let times = Arc::new(Mutex::new(Vec::new()));
        let kept = times.clone();
        let streak = batch.streak.clone();
        batch.conversations = requests.or(Some(
            batch.own_users().unwrap_or(0).max(WARM_UP_BATCH) as u64
        ));
        batch.purpose = Purpose::WarmUp {
            longest_output: requests.is_none().then_some(LONGEST_OUTPUT),
        };
        let complaint = std::sync::Once::new();
        batch.sink = Arc::new(move |record: &Record, _, _| {
            match &record.error {
                Some(error) => complaint.call_once(|| {
                    tracing::warn!(
                        backend = record.backend,
                        "a warm-up request failed: {error}"
                    );
                }),
                None => kept.lock().extend(record.e2e_ms),
            }
            Ok(())
        });

        if let Err(Halt::Run(error)) = watch::run(batch).await {
            return Err(error);
        }
        let mean = times.lock().iter().mean();
        let is_level = means
            .last()
            .is_some_and(|&last| mean >= (last * LEVEL).min(last - LEVEL_MS));
        if is_level || mean.is_nan() || streak.lock().is_stuck() {
            return Ok(None);
        }
        means.push(mean);
    }
    Ok(means.last_chunk().map(|[before, last]| {
        format!("was still getting quicker after {MAX_BATCHES} batches of warm-up, from {before:.0} to {last:.0} ms a request")
    }))
}
