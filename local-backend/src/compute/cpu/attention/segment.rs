//! The attention of a few queries to one segment of a sequence.
//!
//! Each query's arithmetic is the same whichever others it goes with, so a batch changes no bit.

use std::ops::Range;

use super::pages::{Page, Pages, SCALED_TOGETHER};
use crate::compute::cpu::math::exp;
use crate::compute::cpu::simd::{Element, LANES, Lanes};

/// A head's keys and values of this many blocks stay in the processor's cache while a tile's queries read them.
pub(super) const SEGMENT_BLOCKS: usize = 16;
pub(super) const MOST_QUERIES: usize = 6;

/// What a query has gathered so far: its peak score, its weights' total, and then its weighted values.
pub(super) const HEADER: usize = 2;

/// Adds the `later` part of a softmax to the `earlier` one.
#[inline(always)]
pub(super) fn absorb(earlier: &mut [f32], later: &[f32], scale: f32) {
    if earlier[1] == 0.0 {
        return earlier.copy_from_slice(later);
    } else if later[1] == 0.0 {
        return;
    }
    let peak = earlier[0].max(later[0]);
    let of_earlier = exp((earlier[0] - peak) * scale);
    let of_later = exp((later[0] - peak) * scale);
    earlier[0] = peak;
    for (sum, later) in earlier[1..].iter_mut().zip(&later[1..]) {
        *sum = *sum * of_earlier + later * of_later;
    }
}

pub(super) struct Query<'a> {
    pub(super) numbers: &'a [f32],
    /// The positions that it sees, from the segment's first.
    pub(super) visible: Range<usize>,
}

pub(super) struct Segment<'a, E> {
    pub(super) pages: &'a Pages<E>,
    pub(super) blocks: &'a [u32],
    /// Those of the next segment, if nothing has read this one yet, so that memory is the limit.
    pub(super) upcoming: Option<&'a [u32]>,
    pub(super) kv_head: usize,
    pub(super) scale: f32,
}

type Scores<const QUERIES: usize> = [[f32; LANES]; QUERIES];

impl<E: Element> Segment<'_, E> {
    /// Writes what each query gathers into its row of `gathered`.
    #[inline(always)]
    pub(super) fn attend<V: Lanes>(&self, queries: &[Query], gathered: &mut [f32]) {
        match queries.len() {
            1 => self.attend_as::<V, 1>(queries, gathered),
            2 => self.attend_as::<V, 2>(queries, gathered),
            3 => self.attend_as::<V, 3>(queries, gathered),
            4 => self.attend_as::<V, 4>(queries, gathered),
            5 => self.attend_as::<V, 5>(queries, gathered),
            _ => self.attend_as::<V, MOST_QUERIES>(queries, gathered),
        }
    }

    /// With as many sums under way as the registers hold.
    #[inline(always)]
    fn attend_as<V: Lanes, const QUERIES: usize>(&self, queries: &[Query], gathered: &mut [f32]) {
        if const { V::REGISTERS >= 32 } {
            self.attend_in::<V, QUERIES, 4>(queries, gathered);
        } else if const { QUERIES <= 3 } {
            self.attend_in::<V, QUERIES, 2>(queries, gathered);
        } else {
            self.attend_in::<V, QUERIES, 1>(queries, gathered);
        }
    }

    #[inline(always)]
    fn attend_in<V: Lanes, const QUERIES: usize, const WIDTH: usize>(
        &self,
        queries: &[Query],
        gathered: &mut [f32],
    ) {
        let queries = &queries[..QUERIES];
        let seen = queries[0].visible.start..queries[QUERIES - 1].visible.end;
        let blocks = seen.start / LANES..seen.end.div_ceil(LANES);
        let mut scores = [[[0.0; LANES]; QUERIES]; SEGMENT_BLOCKS];
        self.score::<V, QUERIES, WIDTH>(queries, blocks.clone(), &mut scores);

        let row = gathered.len() / QUERIES;
        for (number, query) in queries.iter().enumerate() {
            let header = exponentiate(&mut scores, number, &blocks, &query.visible, self.scale);
            gathered[number * row..][..HEADER].copy_from_slice(&header);
        }
        self.weigh::<V, QUERIES, WIDTH>(&scores, seen, gathered);
    }

    #[inline(always)]
    fn score<V: Lanes, const QUERIES: usize, const WIDTH: usize>(
        &self,
        queries: &[Query],
        blocks: Range<usize>,
        scores: &mut [Scores<QUERIES>; SEGMENT_BLOCKS],
    ) {
        let dim = queries[0].numbers.len();
        let numbers: [&[f32]; QUERIES] =
            std::array::from_fn(|query| &queries[query].numbers[..dim]);
        for first in blocks.clone().step_by(WIDTH) {
            // Past the end, the last block is scored again.
            let own: [usize; WIDTH] =
                std::array::from_fn(|column| (first + column).min(blocks.end - 1));
            let mut pages = [self.pages.keys(self.blocks[first], self.kv_head); WIDTH];
            for column in 0..WIDTH {
                pages[column] = self.pages.keys(self.blocks[own[column]], self.kv_head);
                pages[column].lines = &pages[column].lines[..dim];
                if self.upcoming.is_some() {
                    prefetch::<V, E>(self.pages.values(self.blocks[own[column]], self.kv_head));
                }
            }

            let mut sums = [[V::splat(0.0); WIDTH]; QUERIES];
            #[expect(clippy::needless_range_loop, reason = "it indexes every key and query")]
            for at in 0..dim {
                let mut keys = [V::splat(0.0); WIDTH];
                for column in 0..WIDTH {
                    keys[column] = E::widen(&pages[column].lines[at]);
                    if E::IS_INTEGER {
                        keys[column] = keys[column]
                            .mul(V::from_f32(&pages[column].scales[at / SCALED_TOGETHER]));
                    }
                }
                for query in 0..QUERIES {
                    let number = V::splat(numbers[query][at]);
                    for column in 0..WIDTH {
                        sums[query][column] = keys[column].mul_add(number, sums[query][column]);
                    }
                }
            }
            for column in 0..WIDTH {
                for query in 0..QUERIES {
                    scores[own[column]][query] = sums[query][column].to_array();
                }
            }
        }
    }

    #[inline(always)]
    fn weigh<V: Lanes, const QUERIES: usize, const WIDTH: usize>(
        &self,
        weights: &[Scores<QUERIES>; SEGMENT_BLOCKS],
        seen: Range<usize>,
        gathered: &mut [f32],
    ) {
        let row = gathered.len() / QUERIES;
        let parts = (row - HEADER) / LANES;
        for first in (0..parts).step_by(WIDTH) {
            let own: [usize; WIDTH] = std::array::from_fn(|column| (first + column).min(parts - 1));
            let mut sums = [[V::splat(0.0); WIDTH]; QUERIES];
            let blocks = weights.iter().enumerate().take(seen.end.div_ceil(LANES));
            for (block, weights) in blocks.skip(seen.start / LANES) {
                if let Some(&next) = self
                    .upcoming
                    .and_then(|all| all.get(block))
                    .filter(|_| first == 0)
                {
                    prefetch::<V, E>(self.pages.keys(next, self.kv_head));
                }
                let page = self.pages.values(self.blocks[block], self.kv_head);
                // The other slots may hold anything, and even nought times a NaN is a NaN.
                for slot in
                    seen.start.saturating_sub(block * LANES)..(seen.end - block * LANES).min(LANES)
                {
                    let lines = &page.lines[slot * parts..][..parts];
                    let mut values = [V::splat(0.0); WIDTH];
                    for column in 0..WIDTH {
                        values[column] = E::widen(&lines[own[column]]);
                        if E::IS_INTEGER {
                            let scales = &page.scales[own[column] * LANES / SCALED_TOGETHER];
                            values[column] = values[column].mul(V::splat(scales[slot]));
                        }
                    }
                    for query in 0..QUERIES {
                        let weight = V::splat(weights[query][slot]);
                        for column in 0..WIDTH {
                            sums[query][column] =
                                values[column].mul_add(weight, sums[query][column]);
                        }
                    }
                }
            }
            for query in 0..QUERIES {
                for column in 0..WIDTH {
                    let place =
                        &mut gathered[query * row + HEADER + own[column] * LANES..][..LANES];
                    place.copy_from_slice(&sums[query][column].to_array());
                }
            }
        }
    }
}

#[inline(always)]
fn prefetch<V: Lanes, E>(page: Page<E>) {
    const CACHE_LINE: usize = 64;
    let start = page.lines.as_ptr().cast::<u8>();
    for offset in (0..size_of_val(page.lines) + size_of_val(page.scales)).step_by(CACHE_LINE) {
        V::prefetch(start.wrapping_add(offset));
    }
}

/// Turns one query's scores in `blocks` into weights, which are nought where it does not see. Returns their peak and total.
#[inline(always)]
fn exponentiate<const QUERIES: usize>(
    scores: &mut [Scores<QUERIES>; SEGMENT_BLOCKS],
    query: usize,
    blocks: &Range<usize>,
    visible: &Range<usize>,
    scale: f32,
) -> [f32; HEADER] {
    let unseen = (blocks.start * LANES..visible.start).chain(visible.end..blocks.end * LANES);
    for position in unseen.clone() {
        scores[position / LANES][query][position % LANES] = f32::NEG_INFINITY;
    }
    let mut peaks = [f32::NEG_INFINITY; LANES];
    for block in &scores[blocks.clone()] {
        for (peak, &score) in peaks.iter_mut().zip(&block[query]) {
            *peak = if score > *peak { score } else { *peak };
        }
    }
    let peak = peaks.into_iter().fold(
        f32::NEG_INFINITY,
        |peak, score| if score > peak { score } else { peak },
    );

    for block in &mut scores[blocks.clone()] {
        for score in &mut block[query] {
            *score = exp((*score - peak) * scale);
        }
    }
    for position in unseen {
        scores[position / LANES][query][position % LANES] = 0.0;
    }
    let mut sums = [0.0; LANES];
    for block in &scores[blocks.clone()] {
        for (sum, weight) in sums.iter_mut().zip(&block[query]) {
            *sum += weight;
        }
    }
    [peak, sums.iter().sum()]
}
