//! The times of one upstream request.

use std::time::Instant;

use super::answer::Answer;
use super::pace::{self, Output};
use crate::Record;

#[derive(Debug)]
pub(super) struct Stopwatch {
    start: Instant,
    first_token: Option<Instant>,
    pub(super) answer: Answer,
    /// Per choice: interleaved samples would otherwise halve each other's gaps.
    last_token: Vec<Option<Instant>>,
    gaps_ms: Vec<f32>,
    decoding_ms: f64,
    /// Chat events with empty content. Only the usage tells whether they were tokens.
    blanks: Vec<Instant>,
    /// When the last finish reason came.
    finish: Option<Instant>,
    end: Option<Instant>,
}

impl Stopwatch {
    pub(super) fn new(start: Instant, choices: usize) -> Self {
        Self {
            start,
            first_token: None,
            answer: Answer::default(),
            last_token: vec![None; choices],
            gaps_ms: Vec::new(),
            decoding_ms: 0.0,
            blanks: Vec::new(),
            finish: None,
            end: None,
        }
    }

    pub(super) fn token(&mut self, choice: usize, now: Instant) {
        self.first_token.get_or_insert(now);
        if let Some(previous) = self.last_token[choice].replace(now) {
            self.gaps_ms.push(Record::millis(now - previous) as f32);
            self.decoding_ms += (now - previous).as_secs_f64() * 1e3;
        }
    }

    pub(super) fn blank(&mut self, now: Instant) {
        self.blanks
            .extend((self.last_token.len() == 1).then_some(now));
    }

    pub(super) fn finish(&mut self, now: Instant) {
        self.finish = Some(now);
    }

    pub(super) fn stop(&mut self, now: Instant) {
        self.end.get_or_insert(now);
    }

    pub(super) fn has_token(&self) -> bool {
        self.first_token.is_some()
    }

    pub(super) fn write_to(&mut self, record: &mut Record, output: &Output, now: Instant) {
        let is_packed = output.is_packed(self.events());
        if !is_packed {
            self.count_blanks(output.tokens.saturating_sub(self.events()));
        }
        record.ttft_ms = self.first_token.map(|at| Record::millis(at - self.start));
        record.first_answer_ms = if self.answer.follows_reasoning {
            self.answer.began.map(|at| Record::millis(at - self.start))
        } else {
            record.ttft_ms
        };
        record.e2e_ms = Some(Record::millis(self.end.unwrap_or(now) - self.start));
        let silence = match self.last_token[..] {
            [Some(last)] => self
                .finish
                .map(|finish| finish.saturating_duration_since(last)),
            _ => None,
        };

        let timing = pace::Timing {
            events: self.events(),
            choices: self.last_token.len() as u32,
            gaps_ms: &self.gaps_ms,
            decoding_ms: self.decoding_ms,
            closing_ms: silence.map_or(0.0, Record::millis),
        };
        record.tpot_ms =
            pace::per_token(&timing, output, is_packed).map(|tpot| (tpot * 1e4).round() / 1e4);
        let unseen = record
            .output_tokens
            .unwrap_or(0)
            .saturating_sub(timing.events);
        record.tokens_without_event =
            Some(unseen).filter(|&unseen| unseen > 0 && timing.events > 0);
        record.gaps_ms = std::mem::take(&mut self.gaps_ms);
    }

    pub(super) fn events(&self) -> u32 {
        (self.gaps_ms.len() + self.last_token.iter().flatten().count()) as u32
    }

    /// Takes the latest blanks for the tokens that no event showed. Earlier ones kept the line open.
    fn count_blanks(&mut self, missing: u32) {
        let mut times = self
            .blanks
            .split_off(self.blanks.len().saturating_sub(missing as usize));
        if times.is_empty() {
            return;
        }
        if let Some(first) = self.first_token.take() {
            times.push(first);
            times.extend(self.gaps_ms.drain(..).scan(first, |at, gap| {
                *at += std::time::Duration::from_micros((f64::from(gap) * 1e3).round() as u64);
                Some(*at)
            }));
        }

        times.sort();
        self.last_token[0] = None;
        self.decoding_ms = 0.0;
        for at in times {
            self.token(0, at);
        }
    }
}
