//! Shares out a pass's attention among blocks of threads. `source/attention.cuh` reads these types.
//!
//! A row is one of a token's query heads among those that share a key head. Rows are counted across
//! the pass, and the plan is the same for every key head.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use crate::shape::{BLOCK_TOKENS, Chunk, LayerShape, Shape};

/// Four warps of sixteen.
const TILE_ROWS: usize = 64;
/// A stretch is a whole number of the kernel's steps.
const STEP: usize = 64;
/// Several times what a multiprocessor runs at once, so that the last blocks do not leave the GPU idle.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
const NOT_SPLIT: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Place {
    position: u32,
    slot: u32,
}

/// Some rows of one sequence, and a stretch of what they see.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tile {
    first_row: u32,
    rows: u32,
    /// Where the sequence's blocks begin, among those of all the chunks.
    first_block: u32,
    from: u32,
    to: u32,
    /// Where the rows' results go, if there are other stretches to merge them with.
    first_partial: u32,
}

/// A row whose result comes in `parts` partials, `stride` apart.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Merge {
    row: u32,
    first_partial: u32,
    stride: u32,
    parts: u32,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) tiles: Vec<Tile>,
    pub(super) merges: Vec<Merge>,
    pub(super) partials: usize,
}

pub(super) fn places(chunks: &[Chunk]) -> Vec<Place> {
    let mut places = Vec::new();
    for chunk in chunks {
        places.extend(chunk.positions().map(|position| Place {
            position: position as u32,
            slot: chunk.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS as u32
                + (position % BLOCK_TOKENS) as u32,
        }));
    }
    places
}

impl Tile {
    fn length(&self) -> usize {
        (self.to - self.from) as usize
    }

    /// Each stretch writes a partial for every row, which must stay small beside the keys that it reads.
    fn shortest_stretch(&self) -> usize {
        128 + 32 * self.rows as usize
    }
}

impl Plan {
    pub(super) fn new(
        shape: &Shape,
        layer: &LayerShape,
        chunks: &[Chunk],
        multiprocessors: usize,
    ) -> Self {
        let whole = whole_tiles(shape, layer, chunks);
        let work = whole.iter().map(Tile::length).sum::<usize>() * shape.kv_heads;
        let even_share = work.div_ceil(multiprocessors * BLOCKS_PER_MULTIPROCESSOR);

        let mut plan = Self::default();
        for tile in whole {
            plan.add(tile, even_share.max(tile.shortest_stretch()));
        }
        // The GPU starts them in this order, so it ends on the short ones.
        plan.tiles.sort_by_key(|tile| Reverse(tile.length()));
        plan
    }

    fn add(&mut self, tile: Tile, longest_stretch: usize) {
        let parts = tile.length().div_ceil(longest_stretch);
        if parts == 1 {
            return self.tiles.push(tile);
        }

        let stretch = tile.length().div_ceil(parts).next_multiple_of(STEP);
        let starts = (tile.from..tile.to).step_by(stretch);
        self.merges.extend((0..tile.rows).map(|row| Merge {
            row: tile.first_row + row,
            first_partial: self.partials as u32 + row,
            stride: tile.rows,
            parts: starts.len() as u32,
        }));
        for from in starts {
            self.tiles.push(Tile {
                from,
                to: tile.to.min(from + stretch as u32),
                first_partial: self.partials as u32,
                ..tile
            });
            self.partials += tile.rows as usize;
        }
    }
}

/// Each with all that any of its rows sees.
fn whole_tiles(shape: &Shape, layer: &LayerShape, chunks: &[Chunk]) -> Vec<Tile> {
    let group = shape.heads / shape.kv_heads;
    let mut tiles = Vec::new();
    let mut earlier_rows = 0;
    let mut earlier_blocks = 0;
    for chunk in chunks {
        let chunk_rows = chunk.tokens.len() * group;
        let seen_by = |row: usize| layer.visible_from(chunk.start + row / group);
        for first in (0..chunk_rows).step_by(TILE_ROWS) {
            let rows = TILE_ROWS.min(chunk_rows - first);
            tiles.push(Tile {
                first_row: (earlier_rows + first) as u32,
                rows: rows as u32,
                first_block: earlier_blocks as u32,
                from: seen_by(first).start as u32,
                to: seen_by(first + rows - 1).end as u32,
                first_partial: NOT_SPLIT,
            });
        }
        earlier_rows += chunk_rows;
        earlier_blocks += chunk.blocks.len();
    }
    tiles
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(start: usize, tokens: &[u32]) -> Plan {
        let shape = Shape::llama([1, 32, 32, 32, 8, 128, 1]);
        let chunk = Chunk {
            tokens,
            start,
            blocks: Vec::new(),
        };
        Plan::new(&shape, &shape.layers[0], &[chunk], 132)
    }

    #[test]
    fn a_lone_long_decode_is_spread_over_the_gpu_and_a_prefill_is_left_whole() {
        let decode = plan(99_999, &[0]);
        assert!((100..=132).contains(&decode.tiles.len()));
        assert_eq!(
            decode.tiles.iter().map(Tile::length).sum::<usize>(),
            100_000
        );
        assert_eq!(decode.merges.len(), 4);

        let prefill = plan(0, &[0; 2048]);
        assert_eq!(prefill.tiles.len(), 128);
        assert_eq!(prefill.partials, 0);
    }
}
