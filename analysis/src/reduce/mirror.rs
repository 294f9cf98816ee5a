//! Compares engines on mirrored traffic, where each copy has a live request to be paired with.

use std::collections::{BTreeMap, HashMap};

use paceline_protocol::{Outcome, Record};
use paceline_run::metric::{Latency, Metric};
use paceline_run::profile::Step;

use super::cell::Cell;

/// Throughput is the clients' doing here, not the engines'.
pub(crate) fn metrics() -> impl Iterator<Item = Metric> {
    [Latency::Ttft, Latency::Tpot, Latency::E2e]
        .into_iter()
        .map(Metric::median)
}

/// Neighbouring requests share a queue, so stretches of time stand in for rounds.
const STRETCHES: usize = 10;
/// The earliest this many mirrored requests are paired, which bounds memory.
const MAX_REQUESTS: usize = 100_000;

/// Filled in two passes over a log: copies first, then the live requests that have one.
#[derive(Default)]
pub(crate) struct Pairing(HashMap<String, Vec<Record>>);

impl Pairing {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add_copy(&mut self, record: Record) {
        if record.mirror
            && self.0.len() < MAX_REQUESTS
            && let Some(id) = record.request_id.clone()
        {
            self.0.entry(id).or_default().push(without_gaps(record));
        }
    }

    pub(crate) fn add_live(&mut self, record: Record) {
        if !record.mirror
            && let Some(id) = &record.request_id
            && let Some(group) = self.0.get_mut(id)
        {
            group.push(without_gaps(record));
        }
    }

    /// For each live backend and mirror, the two sides of the requests that both got.
    pub(crate) fn into_cells(self) -> Vec<[Cell; 2]> {
        let mut by_backends: BTreeMap<_, Vec<[Record; 2]>> = BTreeMap::new();
        for group in self.0.into_values() {
            let (copies, live): (Vec<_>, Vec<_>) =
                group.into_iter().partition(|record| record.mirror);
            // A batch, a retry or a reused id has several, and no one of them is the copy's twin.
            let [live] = &live[..] else { continue };

            for copy in copies {
                // A client that hung up says nothing about either engine.
                if live.outcome != Outcome::Cancelled && copy.outcome != Outcome::Cancelled {
                    let backends = (live.backend.clone(), copy.backend.clone());
                    by_backends
                        .entry(backends)
                        .or_default()
                        .push([live.clone(), copy]);
                }
            }
        }
        by_backends.into_values().map(cells).collect()
    }
}

fn cells(mut pairs: Vec<[Record; 2]>) -> [Cell; 2] {
    pairs.sort_by_key(|[live, _]| live.started_at);
    let count = pairs.len();
    let mut cells = pairs[0]
        .each_ref()
        .map(|record| Cell::new(&record.backend, Step::default()));
    for (position, mut pair) in pairs.into_iter().enumerate() {
        let live_prompt = pair[0].prompt_tokens;
        for (cell, record) in cells.iter_mut().zip(&mut pair) {
            record.round = Some((position * STRETCHES / count) as u32);
            record.prompt_tokens_sent = live_prompt;
            cell.add(record, None, None);
        }
    }

    for cell in &mut cells {
        cell.finish(None);
    }
    cells
}

fn without_gaps(mut record: Record) -> Record {
    record.gaps_ms = Vec::new();
    record
}
