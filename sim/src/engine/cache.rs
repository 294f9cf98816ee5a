//! A prefix cache of whole blocks, which drops the least recently used when it is full.

use std::collections::{BTreeMap, HashMap};

use crate::words;

const BLOCK_TOKENS: usize = 16;

#[derive(Default)]
pub(crate) struct Cache {
    /// By the hash of each block with all that precedes it.
    last_used: HashMap<u64, u64>,
    by_age: BTreeMap<u64, u64>,
    clock: u64,
}

impl Cache {
    /// How many of the prompt's tokens it held. It then holds as many as `capacity` allows.
    pub(crate) fn admit(&mut self, ids: &[u32], salt: &str, capacity: Option<usize>) -> usize {
        let extend = |prefix: &mut u64, block| {
            *prefix = words::hash((*prefix, block));
            Some(*prefix)
        };
        let prefixes: Vec<u64> = ids
            .chunks_exact(BLOCK_TOKENS)
            .scan(words::hash(salt), extend)
            .collect();
        let is_held = |prefix: &&u64| self.last_used.contains_key(prefix);
        let hits = prefixes.iter().take_while(is_held).count();

        // A prompt's end is dropped first, since it is useless without the start.
        for &prefix in prefixes.iter().rev() {
            self.clock += 1;
            let earlier = self.last_used.insert(prefix, self.clock);
            if capacity.is_some() {
                self.by_age.remove(&earlier.unwrap_or(0));
                self.by_age.insert(self.clock, prefix);
            }
        }
        while capacity.is_some_and(|tokens| self.by_age.len() * BLOCK_TOKENS > tokens)
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.last_used.remove(&oldest);
        }
        hits * BLOCK_TOKENS
    }
}
