//! What a prefix cache without limit would hold, after the prompts that a measurement has sent.

use std::collections::HashMap;

use paceline_protocol::Record;
use paceline_workload::Prefix;

#[derive(Default)]
pub(super) struct IdealCache {
    /// By a part's key: the furthest that any prompt has gone in it.
    reached: HashMap<u64, u32>,
    /// By the key of a prompt's last part: how many tokens the engine made of that prompt.
    counted: HashMap<u64, u32>,
}

/// How much of a prompt had been sent before, in the unit of its parts.
#[derive(Clone, Copy, Default)]
pub(super) struct Hit {
    length: u32,
    last_key: u64,
}

impl IdealCache {
    /// From now on it holds all of the prompt.
    pub(super) fn admit(&mut self, prefix: &Prefix) -> Hit {
        let mut hit = Hit::default();
        let mut is_unbroken = true;
        for part in &prefix.parts {
            let reached = self.reached.entry(part.key).or_default();
            if is_unbroken && *reached > hit.length {
                hit.length = part.end.min(*reached);
                hit.last_key = part.key;
            }
            is_unbroken &= *reached >= part.end;
            *reached = part.end.max(*reached);
        }
        hit
    }

    /// The hit in tokens, once the engine has answered.
    pub(super) fn tokens(&mut self, prefix: &Prefix, hit: Hit, record: &Record) -> Option<u32> {
        let Some(length) = prefix.rough_length else {
            return Some(hit.length);
        };

        // A hit that is a whole earlier prompt has a known length. Any other is taken in proportion.
        let prompt_tokens = record.prompt_tokens?;
        let share = f64::from(hit.length) / f64::from(length.max(1));
        let in_proportion = (share * f64::from(prompt_tokens)) as u32;
        let estimate = self
            .counted
            .get(&hit.last_key)
            .copied()
            .unwrap_or(in_proportion);
        if let Some(last) = prefix.parts.last() {
            self.counted.insert(last.key, prompt_tokens);
        }
        Some(
            estimate
                .min(prompt_tokens)
                .max(record.cached_tokens.unwrap_or(0)),
        )
    }
}
