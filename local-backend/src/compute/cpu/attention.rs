//! Attention that reads keys and values where they lie in the paged cache.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::math::exp;
use super::parallel::{Disjoint, even_pieces, share};
use super::simd::{Element, Kernel, LANES, Lanes, dispatch};
use crate::shape::{BLOCK_TOKENS, LayerShape, Shape};

const HEADS_AT_ONCE: usize = 6;
const _: () = assert!(
    BLOCK_TOKENS == LANES,
    "a block's keys lie one position to a lane"
);

/// Where a token stands, and which blocks its sequence has.
pub(crate) struct Place<'a> {
    pub(crate) position: usize,
    pub(crate) blocks: &'a [u32],
}

/// One layer's cache. Within a block and head, keys go by dimension and values by position.
pub(crate) struct Pages<E> {
    /// Plain integers, whose zeros the allocator leaves out of memory until they are written.
    keys: Vec<u32>,
    values: Vec<u32>,
    element: PhantomData<E>,
}

impl<E: Element> Pages<E> {
    pub(crate) fn new(shape: &Shape, blocks: usize) -> Self {
        let words = blocks * BLOCK_TOKENS * shape.kv_heads * shape.head_dim * size_of::<E>()
            / size_of::<u32>();
        Self {
            keys: vec![0; words],
            values: vec![0; words],
            element: PhantomData,
        }
    }

    /// Each row of `projected` is a token's queries, keys and values.
    pub(crate) fn attend(
        &mut self,
        shape: &Shape,
        layer: &LayerShape,
        projected: &[f32],
        places: &[Place],
    ) -> Vec<f32> {
        for (row, place) in projected
            .chunks_exact(projected.len() / places.len())
            .zip(places)
        {
            self.store(shape, &row[shape.heads * shape.head_dim..], place);
        }

        let mut values = vec![0.0; places.len() * shape.heads * shape.head_dim];
        let pages = &*self;
        let output = &Disjoint::new(&mut values);
        let cost = places.iter().map(|place| place.position + 1).sum::<usize>()
            * shape.heads
            * shape.head_dim;
        share(places.len() * shape.kv_heads, cost, |units| {
            dispatch(Attend {
                pages,
                shape,
                layer,
                projected,
                places,
                output,
                units,
            });
        });
        values
    }

    fn store(&mut self, shape: &Shape, keys_and_values: &[f32], place: &Place) {
        let mut narrowed = vec![E::zeroed(); keys_and_values.len()];
        E::narrow(&mut narrowed, keys_and_values);
        let (keys, values) = narrowed.split_at(shape.kv_heads * shape.head_dim);
        let block = place.blocks[place.position / BLOCK_TOKENS];
        let slot = place.position % BLOCK_TOKENS;
        let heads = keys
            .chunks_exact(shape.head_dim)
            .zip(values.chunks_exact(shape.head_dim));
        for (head, (key, value)) in heads.enumerate() {
            let page = page(shape, block, head);
            let key_places = cast_slice_mut::<_, E>(&mut self.keys)[page.clone()][slot..]
                .iter_mut()
                .step_by(BLOCK_TOKENS);
            key_places.zip(key).for_each(|(to, &from)| *to = from);
            cast_slice_mut(&mut self.values)[page][slot * shape.head_dim..][..shape.head_dim]
                .copy_from_slice(value);
        }
    }
}

#[inline(always)]
fn page(shape: &Shape, block: u32, head: usize) -> Range<usize> {
    let start = (block as usize * shape.kv_heads + head) * BLOCK_TOKENS * shape.head_dim;
    start..start + BLOCK_TOKENS * shape.head_dim
}

struct Attend<'a, E> {
    pages: &'a Pages<E>,
    shape: &'a Shape,
    layer: &'a LayerShape,
    projected: &'a [f32],
    places: &'a [Place<'a>],
    output: &'a Disjoint<'a>,
    /// A unit is one token with the query heads that share one key head.
    units: Range<usize>,
}

impl<E: Element> Kernel for Attend<'_, E> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let sharing = self.shape.heads / self.shape.kv_heads;
        let scores = &mut Vec::new();
        for unit in self.units.clone() {
            // Head-major, so that neighbouring units find the same keys in the cache.
            let kv_head = unit / self.places.len();
            let token = unit % self.places.len();
            for piece in even_pieces(sharing, HEADS_AT_ONCE) {
                let first = kv_head * sharing + piece.start;
                match piece.len() {
                    1 => self.heads::<V, 1>(token, kv_head, first, scores),
                    2 => self.heads::<V, 2>(token, kv_head, first, scores),
                    3 => self.heads::<V, 3>(token, kv_head, first, scores),
                    4 => self.heads::<V, 4>(token, kv_head, first, scores),
                    5 => self.heads::<V, 5>(token, kv_head, first, scores),
                    _ => self.heads::<V, 6>(token, kv_head, first, scores),
                }
            }
        }
    }
}

impl<E: Element> Attend<'_, E> {
    #[inline(always)]
    fn heads<V: Lanes, const HEADS: usize>(
        &self,
        token: usize,
        kv_head: usize,
        first_head: usize,
        scratch: &mut Vec<[f32; LANES]>,
    ) {
        let shape = self.shape;
        let dim = self.shape.head_dim;
        let place = &self.places[token];
        let visible = self.layer.visible_from(place.position);
        let blocks =
            &place.blocks[visible.start / BLOCK_TOKENS..visible.end.div_ceil(BLOCK_TOKENS)];
        let skipped = visible.start % BLOCK_TOKENS;
        let visible = skipped..skipped + visible.len();
        let row = &self.projected[token * (shape.heads + 2 * shape.kv_heads) * dim..];
        let queries: [_; HEADS] =
            std::array::from_fn(|head| &row[(first_head + head) * dim..][..dim]);

        scratch.resize(blocks.len() * HEADS, [0.0; LANES]);
        let scores = scratch.as_chunks_mut::<HEADS>().0;
        for (&block, scores) in blocks.iter().zip(&mut *scores) {
            let keys = &cast_slice(&self.pages.keys)[page(shape, block, kv_head)]
                .as_chunks()
                .0[..dim];
            let mut sums = [V::splat(0.0); HEADS];
            for at in 0..dim {
                let keys: V = E::widen(&keys[at]);
                for head in 0..HEADS {
                    sums[head] = keys.mul_add(V::splat(queries[head][at]), sums[head]);
                }
            }
            for head in 0..HEADS {
                scores[head] = sums[head].to_array();
            }
        }

        let totals = exponentiate(scores, &visible, shape.scales.attention);

        for part in 0..dim / LANES {
            let mut sums = [V::splat(0.0); HEADS];
            for (number, (&block, weights)) in blocks.iter().zip(&*scores).enumerate() {
                let values = cast_slice(&self.pages.values)[page(shape, block, kv_head)]
                    .as_chunks()
                    .0;
                let first = number * BLOCK_TOKENS;
                for slot in
                    visible.start.saturating_sub(first)..(visible.end - first).min(BLOCK_TOKENS)
                {
                    let values: V = E::widen(&values[slot * (dim / LANES) + part]);
                    for head in 0..HEADS {
                        sums[head] = values.mul_add(V::splat(weights[head][slot]), sums[head]);
                    }
                }
            }

            for head in 0..HEADS {
                let start = (token * shape.heads + first_head + head) * dim + part * LANES;
                // SAFETY: this token's head belongs to this unit alone.
                let output = unsafe { self.output.part(start..start + LANES) };
                output.copy_from_slice(&sums[head].mul(V::splat(totals[head].recip())).to_array());
            }
        }
    }
}

/// The first half of a softmax over the `visible` positions. Returns each head's total.
#[inline(always)]
fn exponentiate<const HEADS: usize>(
    scores: &mut [[[f32; LANES]; HEADS]],
    visible: &Range<usize>,
    scale: f32,
) -> [f32; HEADS] {
    let mut totals = [0.0; HEADS];
    for (head, total) in totals.iter_mut().enumerate() {
        let last = scores.len() - 1;
        scores[0][head][..visible.start].fill(f32::NEG_INFINITY);
        scores[last][head][visible.end - last * LANES..].fill(f32::NEG_INFINITY);
        let mut peaks = [f32::NEG_INFINITY; LANES];
        let mut sums = [0.0; LANES];
        for block in &*scores {
            for (peak, &score) in peaks.iter_mut().zip(&block[head]) {
                *peak = if score > *peak { score } else { *peak };
            }
        }

        let peak = peaks.into_iter().fold(f32::NEG_INFINITY, f32::max);
        for block in &mut *scores {
            for (sum, score) in sums.iter_mut().zip(&mut block[head]) {
                *score = exp((*score - peak) * scale);
                *sum += *score;
            }
        }
        *total = sums.iter().sum();
    }
    totals
}
