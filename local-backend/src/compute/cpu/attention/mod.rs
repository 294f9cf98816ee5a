//! Attention that reads keys and values where they lie in the paged cache.
//!
//! A sequence is cut into segments at fixed positions, whose softmaxes are joined in order. A tile of a prompt's
//! tokens goes through the segments together, and a lone token's segments are shared among the threads.

mod pages;
mod segment;

use std::ops::Range;

use super::parallel::{Disjoint, THREADS, even_pieces, share};
use super::simd::{Element, Kernel, Lanes, dispatch};
use crate::shape::{BLOCK_TOKENS, LayerShape, Shape};
pub(crate) use pages::Pages;
use segment::{HEADER, MOST_QUERIES, Query, SEGMENT_BLOCKS, Segment, absorb};

const SEGMENT_TOKENS: usize = SEGMENT_BLOCKS * BLOCK_TOKENS;
const TILE_TOKENS: usize = 24;
/// With fewer tiles than this for each thread, some would wait while others finish.
const TILES_PER_THREAD: usize = 4;

/// Where a token stands, and which blocks its sequence has.
pub(crate) struct Place<'a> {
    pub(crate) position: usize,
    pub(crate) blocks: &'a [u32],
}

/// Neighbouring tokens of one sequence, with the query heads that share one key head.
struct Tile {
    tokens: Range<usize>,
    kv_head: usize,
    segments: Range<usize>,
    /// Where what its queries gather lies.
    gathered: Range<usize>,
}

struct Pass<'a, E> {
    pages: &'a Pages<E>,
    shape: &'a Shape,
    layer: &'a LayerShape,
    projected: &'a [f32],
    places: &'a [Place<'a>],
}

impl<E: Element> Pages<E> {
    /// Each row of `projected` is a token's queries, keys and values.
    pub(crate) fn attend(
        &mut self,
        shape: &Shape,
        layer: &LayerShape,
        projected: &[f32],
        places: &[Place],
    ) -> Vec<f32> {
        let queries = shape.heads * shape.head_dim;
        let rows = projected.chunks_exact(projected.len() / places.len());
        for (row, &Place { position, blocks }) in rows.zip(places) {
            self.store(
                &row[queries..],
                blocks[position / BLOCK_TOKENS],
                position % BLOCK_TOKENS,
            );
        }

        let pass = &Pass {
            pages: self,
            shape,
            layer,
            projected,
            places,
        };
        let tiles = pass.tiles();
        let mut gathered = vec![0.0; tiles.last().map_or(0, |tile| tile.gathered.end)];
        let shared = &Disjoint::new(&mut gathered);
        let positions: usize = places.iter().map(|place| place.position + 1).sum();
        share(tiles.len(), positions * queries, |own| {
            dispatch(Attend {
                pass,
                tiles: &tiles[own],
                gathered: shared,
            });
        });
        pass.conclude(&tiles, &mut gathered)
    }
}

impl<E: Element> Pass<'_, E> {
    fn sharing(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    fn row_length(&self) -> usize {
        HEADER + self.shape.head_dim
    }

    /// Head by head, so that neighbouring tiles find the same keys in the processor's cache.
    fn tiles(&self) -> Vec<Tile> {
        let mut runs = Vec::new();
        let mut start = 0;
        for sequence in self
            .places
            .chunk_by(|one, next| std::ptr::eq(one.blocks, next.blocks))
        {
            let pieces = even_pieces(sequence.len(), TILE_TOKENS);
            runs.extend(pieces.map(|piece| start + piece.start..start + piece.end));
            start += sequence.len();
        }

        let splits = runs.len() * self.shape.kv_heads < TILES_PER_THREAD * *THREADS;
        let mut tiles: Vec<Tile> = Vec::new();
        for kv_head in 0..self.shape.kv_heads {
            for tokens in &runs {
                let first = self.visible(tokens.start).start / SEGMENT_TOKENS;
                let end = self.visible(tokens.end - 1).end.div_ceil(SEGMENT_TOKENS);
                let at_once = if splits { 1 } else { end - first };
                for segment in (first..end).step_by(at_once) {
                    let start = tiles.last().map_or(0, |tile| tile.gathered.end);
                    tiles.push(Tile {
                        tokens: tokens.clone(),
                        kv_head,
                        segments: segment..segment + at_once,
                        gathered: start..start + tokens.len() * self.sharing() * self.row_length(),
                    });
                }
            }
        }
        tiles
    }

    fn visible(&self, token: usize) -> Range<usize> {
        self.layer.visible_from(self.places[token].position)
    }

    /// The tile's queries that see any of the segment, and the number of the first of them.
    fn queries<'a>(&'a self, tile: &Tile, segment: usize, into: &mut Vec<Query<'a>>) -> usize {
        let dim = self.shape.head_dim;
        let width = self.projected.len() / self.places.len();
        let within = |position: usize| {
            position
                .saturating_sub(segment * SEGMENT_TOKENS)
                .min(SEGMENT_TOKENS)
        };
        let mut first = None;
        into.clear();
        for token in tile.tokens.clone() {
            let visible = within(self.visible(token).start)..within(self.visible(token).end);
            if visible.is_empty() {
                continue;
            }
            first.get_or_insert(token - tile.tokens.start);
            let heads = &self.projected[token * width..][tile.kv_head * self.sharing() * dim..];
            let heads = heads.chunks_exact(dim).take(self.sharing());
            into.extend(heads.map(|numbers| Query {
                numbers,
                visible: visible.clone(),
            }));
        }
        first.unwrap_or(0) * self.sharing()
    }

    /// Joins the segments that were attended to apart, and divides by each softmax's total.
    fn conclude(&self, tiles: &[Tile], gathered: &mut [f32]) -> Vec<f32> {
        let dim = self.shape.head_dim;
        let mut output = vec![0.0; self.places.len() * self.shape.heads * dim];
        for parts in
            tiles.chunk_by(|one, next| one.tokens == next.tokens && one.kv_head == next.kv_head)
        {
            let tile = &parts[0];
            let (whole, others) = gathered[tile.gathered.start..].split_at_mut(tile.gathered.len());
            for later in others.chunks_exact(whole.len()).take(parts.len() - 1) {
                let rows = whole.chunks_exact_mut(self.row_length());
                for (row, later) in rows.zip(later.chunks_exact(self.row_length())) {
                    absorb(row, later, self.shape.scales.attention);
                }
            }

            for (number, row) in whole.chunks_exact(self.row_length()).enumerate() {
                let token = tile.tokens.start + number / self.sharing();
                let head = tile.kv_head * self.sharing() + number % self.sharing();
                let factor = row[1].recip();
                let places = &mut output[(token * self.shape.heads + head) * dim..];
                for (place, sum) in places.iter_mut().zip(&row[HEADER..]) {
                    *place = sum * factor;
                }
            }
        }
        output
    }
}

struct Attend<'a, E> {
    pass: &'a Pass<'a, E>,
    tiles: &'a [Tile],
    gathered: &'a Disjoint<'a>,
}

impl<E: Element> Kernel for Attend<'_, E> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let pass = self.pass;
        let row = pass.row_length();
        let mut queries = Vec::new();
        let mut of_segment = vec![0.0; MOST_QUERIES * row];
        for tile in self.tiles {
            // SAFETY: no two tiles have the same range.
            let gathered = unsafe { self.gathered.part(tile.gathered.clone()) };
            for number in tile.segments.clone() {
                let first = pass.queries(tile, number, &mut queries);
                let blocks = &pass.places[tile.tokens.start].blocks[number * SEGMENT_BLOCKS..];
                let mut segment = Segment {
                    pages: pass.pages,
                    blocks,
                    upcoming: Some(blocks.get(SEGMENT_BLOCKS..).unwrap_or_default()),
                    kv_head: tile.kv_head,
                    scale: pass.shape.scales.attention,
                };
                for piece in even_pieces(queries.len(), MOST_QUERIES) {
                    let found = &mut of_segment[..piece.len() * row];
                    segment.attend::<V>(&queries[piece.clone()], found);
                    segment.upcoming = None;

                    let rows = gathered[(first + piece.start) * row..].chunks_exact_mut(row);
                    for (so_far, found) in rows.zip(found.chunks_exact(row)) {
                        absorb(so_far, found, segment.scale);
                    }
                }
            }
        }
    }
}
