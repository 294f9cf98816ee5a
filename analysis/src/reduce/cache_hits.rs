//! How much of the prompts came from the cache, and how much could have.

use paceline_protocol::Record;

/// A lower share is a BOS or a template's opening.
const NOTABLE_SHARE: f64 = 0.01;

/// In tokens, over some successful requests. A count is `None` if no record told.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheHits {
    pub(crate) prompts: u64,
    pub(crate) cached: Option<u64>,
    pub(crate) possible: Option<u64>,
}

impl CacheHits {
    pub(super) fn add(&mut self, record: &Record) {
        let Some(prompt) = record.prompt_tokens else {
            return;
        };
        self.absorb(Self {
            prompts: prompt.into(),
            cached: record.cached_tokens.map(u64::from),
            possible: record.cached_tokens_possible.map(u64::from),
        });
    }

    pub(super) fn absorb(&mut self, other: Self) {
        let sum = |first: Option<u64>, second| {
            first.into_iter().chain(second).reduce(u64::saturating_add)
        };
        self.prompts += other.prompts;
        self.cached = sum(self.cached, other.cached);
        self.possible = sum(self.possible, other.possible);
    }

    /// For an engine whose replies do not tell. Its own counter covers `all` that it was sent, so the
    /// counted requests are taken to have had the same share of what was possible.
    pub(crate) fn infer_from(&mut self, engine_hits: f64, all: Self) {
        let share = all
            .possible
            .map(|possible| engine_hits / possible.max(1) as f64);
        let inferred = self
            .possible
            .zip(share)
            .map(|(possible, share)| (possible as f64 * share) as u64);
        self.cached = self
            .cached
            .or(inferred.map(|tokens| tokens.min(self.prompts)));
    }

    pub(crate) fn rate(self) -> Option<f64> {
        self.share(self.cached?)
    }

    pub(crate) fn possible_rate(self) -> Option<f64> {
        self.share(self.possible?)
    }

    /// Whether the work has anything to cache.
    pub(crate) fn matter(self) -> bool {
        self.rate() > Some(NOTABLE_SHARE) || self.possible_rate() > Some(NOTABLE_SHARE)
    }

    fn share(self, tokens: u64) -> Option<f64> {
        (self.prompts > 0).then(|| tokens as f64 / self.prompts as f64)
    }
}
