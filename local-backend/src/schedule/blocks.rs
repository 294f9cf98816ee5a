//! The KV cache's blocks: who holds them, and which prefixes the idle ones still contain.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

/// Stands for a full block's tokens and all that came before them.
pub(super) type Prefix = u128;

#[derive(Clone, Copy, Default)]
struct Block {
    holders: usize,
    prefix: Option<Prefix>,
    /// 0 for a block with nothing worth keeping, so that those are reused first.
    idle_since: u64,
}

struct State {
    blocks: Vec<Block>,
    idle: BTreeSet<(u64, u32)>,
    by_prefix: HashMap<Prefix, u32>,
    clock: u64,
}

#[derive(Clone)]
pub(super) struct Pool(Rc<RefCell<State>>);

/// One sequence's blocks, in order. Dropping it gives them back.
pub(super) struct Table {
    pool: Pool,
    blocks: Vec<u32>,
}

impl Pool {
    pub(super) fn new(size: usize) -> Self {
        let idle = (0..size as u32).map(|block| (0, block)).collect();
        let state = State {
            blocks: vec![Block::default(); size],
            idle,
            by_prefix: HashMap::new(),
            clock: 0,
        };
        Self(Rc::new(RefCell::new(state)))
    }

    pub(super) fn share_held(&self) -> f64 {
        let state = self.0.borrow();
        1.0 - state.idle.len() as f64 / state.blocks.len() as f64
    }

    /// Holds the blocks of as many of `prefixes` as are still cached.
    pub(super) fn table(&self, prefixes: &[Prefix]) -> Table {
        let state = &mut *self.0.borrow_mut();
        let blocks: Vec<u32> = prefixes
            .iter()
            .map_while(|prefix| state.by_prefix.get(prefix).copied())
            .collect();
        for &id in &blocks {
            let block = &mut state.blocks[id as usize];
            block.holders += 1;
            state.idle.remove(&(block.idle_since, id));
        }
        Table {
            pool: self.clone(),
            blocks,
        }
    }
}

impl Table {
    pub(super) fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// Takes all the blocks that it lacks, or none.
    pub(super) fn grow_to(&mut self, length: usize) -> bool {
        let state = &mut *self.pool.0.borrow_mut();
        if self.blocks.len() + state.idle.len() < length {
            return false;
        }
        while self.blocks.len() < length
            && let Some((_, id)) = state.idle.pop_first()
        {
            let evicted = std::mem::replace(
                &mut state.blocks[id as usize],
                Block {
                    holders: 1,
                    ..Block::default()
                },
            );
            evicted
                .prefix
                .inspect(|prefix| _ = state.by_prefix.remove(prefix));
            self.blocks.push(id);
        }
        true
    }

    /// Offers a block that has been filled to later sequences.
    pub(super) fn publish(&self, index: usize, prefix: Prefix) {
        let state = &mut *self.pool.0.borrow_mut();
        let id = self.blocks[index];
        if *state.by_prefix.entry(prefix).or_insert(id) == id {
            state.blocks[id as usize].prefix = Some(prefix);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let state = &mut *self.pool.0.borrow_mut();
        // The end goes idle first, and so is evicted first: it is useless without the start.
        for &id in self.blocks.iter().rev() {
            let block = &mut state.blocks[id as usize];
            block.holders -= 1;
            if block.holders == 0 {
                state.clock += 1;
                block.idle_since = block.prefix.map_or(0, |_| state.clock);
                state.idle.insert((block.idle_since, id));
            }
        }
    }
}
