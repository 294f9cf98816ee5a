//! Decides what each pass computes: first come, first served, with the places shared evenly among requests.
//! It knows nothing of the model.
//!
//! A sequence is let in when there are blocks for all that it has so far. When one that is running
//! finds no block, the newest gives up its own and waits to be computed again. The oldest is never
//! the one, and fits alone, so every sequence finishes.

mod blocks;
mod sequence;

#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};

use crate::shape::BLOCK_TOKENS;
use blocks::Pool;
pub(crate) use sequence::Sequence;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    /// No sequence may need more.
    pub(crate) blocks: usize,
    pub(crate) sequences: usize,
    /// Prompt tokens to a pass. Running streams wait for one such chunk, not for a whole prompt.
    pub(crate) prefill: usize,
}

pub(crate) struct Scheduler<J> {
    capacity: Capacity,
    pool: Pool,
    /// Both in order of arrival.
    running: Vec<Sequence<J>>,
    waiting: VecDeque<Sequence<J>>,
    requests: u64,
    pub(crate) preemptions: u64,
}

impl<J> Scheduler<J> {
    pub(crate) fn new(capacity: Capacity) -> Self {
        let pool = Pool::new(capacity.blocks);
        Self {
            capacity,
            pool,
            running: Vec::new(),
            waiting: VecDeque::new(),
            requests: 0,
            preemptions: 0,
        }
    }

    /// The choices of one request.
    pub(crate) fn add(&mut self, choices: impl IntoIterator<Item = Sequence<J>>) {
        self.requests += 1;
        for mut sequence in choices {
            sequence.request = self.requests;
            self.waiting.push_back(sequence);
        }
    }

    /// The others' blocks are free at once.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&J) -> bool) {
        self.running.retain(|sequence| is_wanted(&sequence.state));
        self.waiting.retain(|sequence| is_wanted(&sequence.state));
    }

    /// How many are running and how many waiting.
    pub(crate) fn counts(&self) -> (usize, usize) {
        (self.running.len(), self.waiting.len())
    }

    pub(crate) fn cache_use(&self) -> f64 {
        self.pool.share_held()
    }

    /// The sequences of the next pass. Their new tokens are pushed before [`Self::finish_pass`].
    pub(crate) fn plan(&mut self) -> Vec<&mut Sequence<J>> {
        let was_short = self.make_room();
        let mut budget = self.capacity.prefill;
        for sequence in &mut self.running {
            spend(&mut budget, sequence);
        }
        while !was_short
            && budget > 0
            && let Some(sequence) = self.admit()
        {
            spend(&mut budget, sequence);
        }

        self.running
            .iter_mut()
            .filter(|sequence| sequence.scheduled > 0)
            .collect()
    }

    /// Only for a pass that succeeded, since its blocks are now shared.
    pub(crate) fn finish_pass(&mut self) {
        self.running.iter_mut().for_each(Sequence::finish_pass);
    }

    /// Returns whether anything had to be preempted.
    fn make_room(&mut self) -> bool {
        let before = self.preemptions;
        let mut served = 0;
        while let Some(sequence) = self.running.get_mut(served) {
            let needed = sequence.blocks_needed();
            if sequence
                .table
                .as_mut()
                .is_some_and(|table| table.grow_to(needed))
            {
                served += 1;
            } else if let Some(mut newest) = self.running.pop() {
                newest.table = None;
                self.waiting.push_front(newest);
                self.preemptions += 1;
            }
        }
        self.preemptions > before
    }

    /// Puts first a choice of the request that has the fewest running. Where that leaves no place for it,
    /// a request with many gives up its newest.
    fn even_out(&mut self) -> Option<()> {
        let mut counts = HashMap::<u64, usize>::new();
        self.waiting.front()?;
        for sequence in &self.running {
            *counts.entry(sequence.request).or_default() += 1;
        }

        let count = |sequence: &Sequence<J>| counts.get(&sequence.request).copied().unwrap_or(0);
        let (neediest, fewest) = self
            .waiting
            .iter()
            .map(count)
            .enumerate()
            .min_by_key(|&(_, count)| count)?;
        let next = self.waiting.remove(neediest)?;
        let richest = self
            .running
            .iter()
            .map(count)
            .enumerate()
            .max_by_key(|&(_, count)| count);

        if let Some((position, _)) = richest
            .filter(|&(_, most)| self.running.len() >= self.capacity.sequences && most > fewest + 1)
        {
            let mut newest = self.running.remove(position);
            newest.table = None;
            newest.scheduled = 0;
            self.waiting.push_front(newest);
            self.preemptions += 1;
        }
        self.waiting.push_front(next);
        Some(())
    }

    fn admit(&mut self) -> Option<&mut Sequence<J>> {
        self.even_out()?;
        let next = self
            .waiting
            .front_mut()
            .filter(|_| self.running.len() < self.capacity.sequences)?;

        // The last token is always computed, for its logits.
        let mut table = self.pool.table(next.prefixes(next.tokens.len() - 1));
        next.computed = table.blocks().len() * BLOCK_TOKENS;
        if !table.grow_to(next.blocks_needed()) {
            return None;
        }
        next.cached.get_or_insert(next.computed);
        next.table = Some(table);
        self.running.extend(self.waiting.pop_front());
        self.running.last_mut()
    }
}

/// Decoding is free, so that a long prompt never stops the streams.
fn spend<J>(budget: &mut usize, sequence: &mut Sequence<J>) {
    sequence.scheduled = sequence
        .pending()
        .min(*budget)
        .max(usize::from(sequence.pending() == 1));
    if sequence.pending() > 1 {
        *budget -= sequence.scheduled;
    }
}
