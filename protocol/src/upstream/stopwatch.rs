//! The times of one upstream request.

use std::time::Instant;

use crate::Record;

#[derive(Debug)]
pub(super) struct Stopwatch {
    start: Instant,
    first_token: Option<Instant>,
    /// Per choice: interleaved samples would otherwise halve each other's gaps.
    last_token: Vec<Option<Instant>>,
    gaps_ms: Vec<f32>,
    decoding_ms: f64,
    end: Option<Instant>,
}

impl Stopwatch {
    pub(super) fn new(start: Instant, choices: usize) -> Self {
        let last_token = vec![None; choices];
        Self { start, first_token: None, last_token, gaps_ms: Vec::new(), decoding_ms: 0.0, end: None }
    }

    pub(super) fn token(&mut self, choice: usize, now: Instant) {
        self.first_token.get_or_insert(now);
        if let Some(previous) = self.last_token[choice].replace(now) {
            self.gaps_ms.push(Record::millis(now - previous) as f32);
            self.decoding_ms += (now - previous).as_secs_f64() * 1e3;
        }
    }

    pub(super) fn stop(&mut self, now: Instant) {
        self.end.get_or_insert(now);
    }

    pub(super) fn has_token(&self) -> bool {
        self.first_token.is_some()
    }

    /// Needs `record.output_tokens`, since an event can hold several tokens.
    pub(super) fn write_to(&mut self, record: &mut Record, now: Instant) {
        record.ttft_ms = self.first_token.map(|at| Record::millis(at - self.start));
        record.e2e_ms = Some(Record::millis(self.end.unwrap_or(now) - self.start));
        let later_tokens = record.output_tokens.unwrap_or(0).saturating_sub(self.last_token.len() as u32);
        record.tpot_ms = (later_tokens > 0 && !self.gaps_ms.is_empty())
            .then(|| (self.decoding_ms / f64::from(later_tokens) * 1e4).round() / 1e4);
        record.gaps_ms = std::mem::take(&mut self.gaps_ms);
    }
}
