//! Warms an engine up, by sending one batch again and again until it gets no quicker.

use std::sync::{Arc, Once};

use paceline_protocol::Record;
use paceline_run::BenchError;
use paceline_workload::{Speed, WARM_UP_BATCH};
use parking_lot::Mutex;
use statrs::statistics::Statistics;

use super::measurement::{Halt, Measurement, Purpose};
use super::watch;

const MAX_BATCHES: u64 = 8;
/// The first is slow on any engine, so it takes this many to see whether times level off.
const TELLING_BATCHES: u64 = 3;
/// A batch that takes at least this share of the last one's time is no quicker.
const LEVEL: f64 = 0.9;
/// Nor is one that gains less than this, which is a scheduler's jitter.
const LEVEL_MS: f64 = 2.0;
/// Compiling, capturing graphs and paging in all happen within a reply's first tokens.
const LONGEST_OUTPUT: u32 = 32;

#[derive(Clone, Copy)]
pub(super) struct WarmUp {
    batch_size: u64,
    batches: u64,
    longest_output: Option<u32>,
}

#[derive(Default)]
pub(super) struct Warmed {
    /// What was amiss, if times had not levelled off by the last batch.
    pub(super) complaint: Option<String>,
    /// In the last batch.
    pub(super) speed: Option<Speed>,
}

impl WarmUp {
    pub(super) fn stated(requests: u64) -> Self {
        Self {
            batch_size: requests,
            batches: 1,
            longest_output: None,
        }
    }

    pub(super) fn within(most_requests: u64, users: usize) -> Self {
        let full_batch = users.max(WARM_UP_BATCH) as u64;
        let batch_size = (most_requests / TELLING_BATCHES).clamp(1, full_batch);
        Self {
            batch_size,
            batches: MAX_BATCHES.min(most_requests / batch_size),
            longest_output: Some(LONGEST_OUTPUT),
        }
    }

    /// `measurement(number)` makes a batch at its load.
    pub(super) async fn run(
        self,
        measurement: impl Fn(u64) -> Measurement,
    ) -> Result<Warmed, BenchError> {
        let mut warmed = Warmed::default();
        let mut means: Vec<f64> = Vec::new();
        for number in 0..self.batches {
            let batch = measurement(number);
            let streak = batch.streak.clone();
            let records = self.send(batch).await?;
            warmed.speed = speed(&records);

            let mean = records.iter().filter_map(|record| record.e2e_ms).mean();
            let is_level = means
                .last()
                .is_some_and(|&last| mean >= (last * LEVEL).min(last - LEVEL_MS));
            if is_level || mean.is_nan() || streak.lock().is_stuck() {
                return Ok(warmed);
            }
            means.push(mean);
        }

        let batches = self.batches;
        if let Some([before, last]) = means.last_chunk().filter(|_| batches >= TELLING_BATCHES) {
            warmed.complaint = Some(format!(
                "was still getting quicker after {batches} batches of warm-up, from {before:.0} to {last:.0} ms a request"
            ));
        }
        Ok(warmed)
    }

    /// Returns the records of those that went well.
    async fn send(self, mut batch: Measurement) -> Result<Vec<Record>, BenchError> {
        batch.count = Some(self.batch_size);
        batch.purpose = Purpose::WarmUp {
            longest_output: self.longest_output,
        };

        let records = Arc::new(Mutex::new(Vec::new()));
        let kept = records.clone();
        let complaint = Once::new();
        batch.sink = Arc::new(move |record: &Record, _, _| {
            match &record.error {
                Some(error) => complaint.call_once(|| {
                    tracing::warn!(
                        backend = record.backend,
                        "a warm-up request failed: {error}"
                    );
                }),
                None => kept.lock().push(record.clone()),
            }
            Ok(())
        });

        if let Err(Halt::Run(error)) = watch::run(batch).await {
            return Err(error);
        }
        Ok(std::mem::take(&mut records.lock()))
    }
}

fn speed(records: &[Record]) -> Option<Speed> {
    let mean = |figure: fn(&Record) -> Option<f64>| records.iter().filter_map(figure).mean();
    let prompt_tokens = mean(|record| record.prompt_tokens.map(f64::from));
    let wait_ms = mean(|record| record.ttft_ms.or(record.e2e_ms));
    let speed = Speed {
        prompt_tokens_per_s: 1e3 * prompt_tokens / wait_ms,
        // A reply of one token has no pace, and needs none.
        output_tokens_per_s: 1e3 / mean(|record| record.tpot_ms).max(1e-3),
    };
    (speed.prompt_tokens_per_s > 0.0).then_some(speed)
}
