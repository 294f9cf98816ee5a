//! The token counts of successful requests, set against what the bench planned.

use paceline_protocol::Record;

/// Random prompts can share their first word or two by chance.
pub(crate) const CACHE_SLACK_TOKENS: u32 = 4;

#[derive(Debug, Default)]
pub(crate) struct TokenCounts {
    /// Requests whose prompt and output both had the planned length.
    pub(crate) exact_requests: u64,
    /// Requests for which the engine gave no count to check.
    pub(crate) unchecked_requests: u64,
    pub(crate) prompt_lengths: Mismatches,
    pub(crate) output_lengths: Mismatches,
    pub(crate) cache_hits: Mismatches,
    /// `None` if no reply told.
    pub(crate) cached_tokens: Option<u64>,
}

/// Requests in which a count was not as planned.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mismatches {
    pub(crate) count: u64,
    /// What was planned for the first of them.
    pub(crate) planned: u32,
    /// What the engine reported for it.
    pub(crate) seen: u32,
}

impl TokenCounts {
    pub(super) fn add(&mut self, record: &Record) {
        let mut is_exact = true;
        let mut is_unchecked = false;
        let lengths = [
            (
                &mut self.prompt_lengths,
                record.prompt_tokens_sent,
                record.prompt_tokens,
            ),
            (
                &mut self.output_lengths,
                record.output_tokens_asked,
                record.output_tokens,
            ),
        ];

        for (mismatches, planned, seen) in lengths {
            let Some(planned) = planned else { continue };
            match seen {
                Some(seen) if seen == planned => continue,
                Some(seen) => mismatches.add(planned, seen),
                None => is_unchecked = true,
            }
            is_exact = false;
        }
        self.exact_requests += u64::from(is_exact);
        self.unchecked_requests += u64::from(is_unchecked);

        let Some(cached) = record.cached_tokens else {
            return;
        };
        *self.cached_tokens.get_or_insert(0) += u64::from(cached);
        if let Some(planned) = record.cached_tokens_planned
            && cached > planned.saturating_add(CACHE_SLACK_TOKENS)
        {
            self.cache_hits.add(planned, cached);
        }
    }
}

impl Mismatches {
    fn add(&mut self, planned: u32, seen: u32) {
        if self.count == 0 {
            self.planned = planned;
            self.seen = seen;
        }
        self.count += 1;
    }
}
