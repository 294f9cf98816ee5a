//! One choice's tokens, and how far the KV cache has come with them.

use std::ops::Range;

use xxhash_rust::xxh3::Xxh3;

use super::blocks::{Prefix, Table};
use crate::shape::{BLOCK_TOKENS, Chunk};

pub(crate) struct Sequence<J> {
    pub(crate) state: J,
    /// The prompt, then the output.
    pub(crate) tokens: Vec<u32>,
    /// How many prompt tokens came from the prefix cache.
    pub(crate) cached: Option<usize>,
    /// The same for all of a request's choices.
    pub(super) request: u64,
    pub(super) computed: usize,
    /// How many more the pass under way computes.
    pub(super) scheduled: usize,
    pub(super) table: Option<Table>,
    /// Only sequences with the same salt share blocks. `None` shares with nobody.
    salt: Option<u64>,
    prefixes: Vec<Prefix>,
}

impl<J> Sequence<J> {
    pub(crate) fn new(state: J, prompt: Vec<u32>, salt: Option<u64>) -> Self {
        Self {
            state,
            tokens: prompt,
            cached: None,
            request: 0,
            computed: 0,
            scheduled: 0,
            table: None,
            salt,
            prefixes: Vec::new(),
        }
    }

    /// What the pass under way computes.
    pub(crate) fn positions(&self) -> Range<usize> {
        self.computed..self.computed + self.scheduled
    }

    pub(crate) fn chunk(&self) -> Chunk<'_> {
        let blocks = self.table.as_ref().map_or(&[][..], Table::blocks).to_vec();
        Chunk {
            tokens: &self.tokens[self.positions()],
            start: self.computed,
            blocks,
        }
    }

    /// Whether the pass under way reaches its last token, so that the next can be sampled.
    pub(crate) fn is_due(&self) -> bool {
        self.scheduled == self.pending()
    }

    pub(super) fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(super) fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS)
    }

    /// The prefixes of the full blocks among the first `tokens`.
    pub(super) fn prefixes(&mut self, tokens: usize) -> &[Prefix] {
        let Some(salt) = self.salt else { return &[] };
        let blocks = self.tokens[..tokens].as_chunks::<BLOCK_TOKENS>().0;
        for block in blocks.iter().skip(self.prefixes.len()) {
            let mut hasher = Xxh3::with_seed(salt);
            hasher.update(&self.prefixes.last().unwrap_or(&0).to_le_bytes());
            hasher.update(bytemuck::cast_slice(block));
            self.prefixes.push(hasher.digest128());
        }
        &self.prefixes[..blocks.len()]
    }

    pub(super) fn finish_pass(&mut self) {
        let already_full = self.computed / BLOCK_TOKENS;
        self.computed += std::mem::take(&mut self.scheduled);
        for index in already_full..self.prefixes(self.computed).len() {
            if let Some(table) = self.table.as_ref() {
                table.publish(index, self.prefixes[index]);
            }
        }
    }
}
