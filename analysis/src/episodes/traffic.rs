//! A gateway's log, cut down to what it takes to find episodes.

use indexmap::IndexSet;
use paceline_protocol::{Outcome, Record};
use serde::Serialize;

/// A kind of time that clients wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Wait {
    Ttft,
    Tpot,
    /// Of a whole reply.
    E2e,
}

impl Wait {
    pub(super) const ALL: [Self; 3] = [Self::Ttft, Self::Tpot, Self::E2e];
}

/// One try at a request. Its names are positions in [`Traffic::names`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Try {
    /// Since 1970.
    pub(super) at_s: f64,
    pub(super) backend: u32,
    pub(super) model: u32,
    pub(super) key: Option<u32>,
    /// For each of [`Wait::ALL`], as its client saw it.
    waits_ms: [Option<f32>; 3],
    pub(super) queue_ms: f32,
    pub(super) prompt_tokens: Option<u32>,
    pub(super) cached_tokens: Option<u32>,
    pub(super) output_tokens: Option<u32>,
    pub(super) is_retry: bool,
    pub(super) has_failed: bool,
}

impl Try {
    pub(super) fn wait_ms(&self, wait: Wait) -> Option<f64> {
        self.waits_ms[wait as usize].map(f64::from)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    pub(super) tries: Vec<Try>,
    names: IndexSet<String>,
}

impl Traffic {
    /// Passes over a bench's requests, and a mirror's copies.
    pub(crate) fn add(&mut self, record: &Record) {
        if record.round.is_some() || record.mirror {
            return;
        }

        // A retry's times count from its own start, and its time in the queue from its client's.
        let is_retry = record.retry.is_some_and(|retry| retry > 0);
        let queue_ms = record.queue_ms.unwrap_or(0.0);
        let (earlier_ms, queue_ms) = if is_retry {
            (queue_ms, 0.0)
        } else {
            (0.0, queue_ms)
        };
        let is_whole = record.ttft_ms.is_none() && record.outcome == Outcome::Ok;
        let in_vain = record.e2e_ms.filter(|_| record.outcome == Outcome::Timeout);
        let waits_ms = [
            record.ttft_ms.or(in_vain).map(|ms| earlier_ms + ms),
            record.tpot_ms,
            record.e2e_ms.filter(|_| is_whole).map(|ms| earlier_ms + ms),
        ];

        let added = Try {
            at_s: record.started_at.as_microsecond() as f64 / 1e6,
            backend: self.number(&record.backend),
            model: self.number(&record.model),
            key: record.key.as_deref().map(|key| self.number(key)),
            waits_ms: waits_ms.map(|wait| wait.map(|ms| ms as f32)),
            queue_ms: queue_ms as f32,
            prompt_tokens: record.prompt_tokens.or(record.prompt_tokens_sent),
            cached_tokens: record.cached_tokens,
            output_tokens: record.output_tokens,
            is_retry,
            has_failed: !matches!(record.outcome, Outcome::Ok | Outcome::Cancelled),
        };
        self.tries.push(added);
    }

    pub(super) fn name(&self, number: u32) -> &str {
        &self.names[number as usize]
    }

    /// The positions of the tries that began in this time, once they are sorted.
    pub(super) fn between(&self, from_s: f64, until_s: f64) -> std::ops::Range<usize> {
        let first = self.tries.partition_point(|it| it.at_s < from_s);
        first..self.tries.partition_point(|it| it.at_s <= until_s)
    }

    fn number(&mut self, name: &str) -> u32 {
        let known = self.names.get_index_of(name);
        known.unwrap_or_else(|| self.names.insert_full(name.to_owned()).0) as u32
    }
}
