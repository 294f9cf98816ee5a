//! What the records tell of the outputs themselves: how they were drafted, streamed and worded.

use std::collections::HashMap;

use paceline_protocol::Record;

/// Enough to tell how well two engines agree.
const MAX_DIGESTS: usize = 2000;

/// A request's round, its conversation's number and its turn. Every backend gets the same ones.
type RequestKey = (u32, u64, u32);

#[derive(Debug, Default)]
pub(crate) struct Outputs {
    /// How many of them repeat themselves.
    pub(crate) looping: u64,
    /// Hashes of the greedy ones.
    pub(crate) digests: HashMap<RequestKey, String>,
    drafted_tokens: u64,
    accepted_drafts: u64,
    streamed_tokens: u64,
    streamed_events: u64,
}

impl Outputs {
    pub(super) fn add(&mut self, record: &Record) {
        self.looping += u64::from(record.loops);

        if let Some((drafted, accepted)) = record.draft_tokens.zip(record.draft_tokens_accepted) {
            self.drafted_tokens += u64::from(drafted);
            self.accepted_drafts += u64::from(accepted);
        }

        let is_streamed = !record.gaps_ms.is_empty();
        if is_streamed && let Some(tokens) = record.output_tokens {
            let events = tokens.saturating_sub(record.tokens_without_event.unwrap_or(0));
            self.streamed_tokens += u64::from(tokens);
            self.streamed_events += u64::from(events);
        }

        if self.digests.len() < MAX_DIGESTS
            && let Some(digest) = &record.output_digest
            && let Some((round, conversation)) = record.round.zip(record.seq)
        {
            let request = (round, conversation, record.turn.unwrap_or(0));
            self.digests.insert(request, digest.clone());
        }
    }

    pub(crate) fn tokens_per_event(&self) -> Option<f64> {
        ratio(self.streamed_tokens, self.streamed_events)
    }

    /// The share of speculation's drafted tokens that were kept.
    pub(super) fn acceptance(&self) -> Option<f64> {
        ratio(self.accepted_drafts, self.drafted_tokens)
    }
}

fn ratio(numerator: u64, denominator: u64) -> Option<f64> {
    (denominator > 0).then(|| numerator as f64 / denominator as f64)
}
