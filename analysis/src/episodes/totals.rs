//! What a gateway was sent over some time, and how that went.

use std::collections::BTreeMap;

use super::traffic::Try;

#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub(super) count: f64,
    sum: f64,
    pub(super) squares: f64,
}

impl Moments {
    fn add(&mut self, value: Option<impl Into<f64>>) {
        if let Some(value) = value.map(Into::into) {
            self.count += 1.0;
            self.sum += value;
            self.squares += value * value;
        }
    }

    /// NaN if there were no values.
    pub(super) fn mean(self) -> f64 {
        self.sum / self.count
    }

    pub(super) fn root_mean_square(self) -> f64 {
        (self.squares / self.count).sqrt()
    }

    /// Of the mean of `count` values like these.
    pub(super) fn standard_error(self, count: f64) -> f64 {
        let variance = self.squares / self.count - self.mean().powi(2);
        (variance.max(0.0) / count).sqrt()
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    /// First tries.
    pub(super) requests: f64,
    pub(super) retries: f64,
    pub(super) queue_ms: Moments,
    pub(super) prompt_tokens: Moments,
    pub(super) output_tokens: Moments,
    /// Each request counts alike, so that a few long prompts do not pass for a failing cache.
    pub(super) cached_share: Moments,
}

/// Who sent requests, or what they asked for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Key(u32),
    Model(u32),
}

#[derive(Default)]
pub(super) struct Breakdown {
    pub(super) seconds: f64,
    pub(super) all: Totals,
    pub(super) by_source: BTreeMap<Source, Totals>,
}

impl Breakdown {
    pub(super) fn of<'a>(tries: impl Iterator<Item = &'a Try>, seconds: f64) -> Self {
        let mut breakdown = Self {
            seconds,
            ..Self::default()
        };
        for one in tries {
            breakdown.all.add(one);
            for source in one
                .key
                .map(Source::Key)
                .into_iter()
                .chain([Source::Model(one.model)])
            {
                breakdown.by_source.entry(source).or_default().add(one);
            }
        }
        breakdown
    }

    pub(super) fn of_source(&self, source: Source) -> Totals {
        self.by_source.get(&source).copied().unwrap_or_default()
    }
}

impl Totals {
    fn add(&mut self, one: &Try) {
        self.requests += f64::from(!one.is_retry);
        self.retries += f64::from(one.is_retry);
        self.queue_ms.add(Some(one.queue_ms));
        self.prompt_tokens.add(one.prompt_tokens);
        self.output_tokens.add(one.output_tokens);
        let counts = one.cached_tokens.zip(one.prompt_tokens);
        let share = counts.map(|(cached, all)| f64::from(cached) / f64::from(all.max(1)));
        self.cached_share.add(share);
    }
}
