//! Matrix multiplication on weights repacked into panels of 16 rows, one row to a lane.
//!
//! Each output is summed in column order, so a token's result does not depend on what else is in
//! the batch. No sum is taken across lanes.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, pod_read_unaligned};

use super::parallel::{Disjoint, even_pieces, share};
use super::simd::{Element, Kernel, LANES, Lanes, dispatch};
use crate::Result;
use crate::shape::BLOCK_COLUMNS;
use crate::weights::Weights;

const CACHE_LINE: usize = 64;
const PREFETCH_BYTES: usize = 3072;

/// 16 rows by 32 columns.
pub(super) trait Block: Pod + Send + Sync {
    /// 32 of a token's activations, in the form that this block multiplies.
    type Input: Clone + Sync;
    /// As many as leave every sum in a register: 6 at most.
    const TOKENS_AT_ONCE: usize;

    /// `source` is the row's 32 columns as the file has them.
    fn set_row(&mut self, lane: usize, source: &[u8]);
    fn get(&self, lane: usize, column: usize) -> f32;
    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Self::Input]>;
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    );
}

/// Widened to F32 in registers.
pub(super) type Floats<E> = [[E; LANES]; BLOCK_COLUMNS];

impl<E: Element> Block for Floats<E> {
    type Input = [f32; BLOCK_COLUMNS];
    const TOKENS_AT_ONCE: usize = 6;

    fn set_row(&mut self, lane: usize, source: &[u8]) {
        for (column, bytes) in self.iter_mut().zip(source.chunks_exact(size_of::<E>())) {
            column[lane] = pod_read_unaligned(bytes);
        }
    }

    fn get(&self, lane: usize, column: usize) -> f32 {
        self[column][lane].into()
    }

    fn prepare(input: &[[f32; BLOCK_COLUMNS]], _: usize) -> Cow<'_, [Self::Input]> {
        input.into()
    }

    #[inline(always)]
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        for (column, weights) in self.iter().enumerate() {
            let weights: V = E::widen(weights);
            for token in 0..TOKENS {
                sums[token] = weights.mul_add(V::splat(inputs[token][column]), sums[token]);
            }
        }
    }
}

pub(super) struct Panels<B> {
    /// Panel after panel. The last is padded with rows of zeros.
    blocks: Vec<B>,
    blocks_per_panel: usize,
    rows: usize,
}

impl<B: Block> Panels<B> {
    pub(super) fn pack(weights: &Weights) -> Self {
        let (rows, blocks_per_panel) = (weights.rows(), weights.columns / BLOCK_COLUMNS);
        let mut blocks = vec![B::zeroed(); rows.div_ceil(LANES) * blocks_per_panel];
        for (row, bytes) in weights.bytes.chunks_exact(weights.row_bytes()).enumerate() {
            let panel = &mut blocks[row / LANES * blocks_per_panel..];
            for (block, source) in panel.iter_mut().zip(bytes.chunks_exact(size_of::<B>() / LANES)) {
                block.set_row(row % LANES, source);
            }
        }
        Self { blocks, blocks_per_panel, rows }
    }

    #[inline(always)]
    fn panel(&self, panel: usize) -> &[B] {
        &self.blocks[panel * self.blocks_per_panel..][..self.blocks_per_panel]
    }
}

impl<B: Block> super::Matrix for Panels<B> {
    fn rows(&self) -> usize {
        self.rows
    }

    fn multiply(&self, input: &[f32]) -> Result<Vec<f32>> {
        let (cost, input) =
            (input.len() * self.rows, &*B::prepare(input.as_chunks().0, self.blocks_per_panel));
        let length = input.len() / self.blocks_per_panel * self.rows;
        // Not zeroed, which one thread would do while the others wait.
        let mut values = Vec::with_capacity(length);
        let output = &Disjoint::new(values.spare_capacity_mut());
        share(self.rows.div_ceil(LANES), cost, |panels| {
            dispatch(Multiply { matrix: self, input, output, panels })
        });
        // SAFETY: the panels cover every row, and each has been written for every token.
        unsafe { values.set_len(length) };
        Ok(values)
    }

    fn look_up(&self, row: usize) -> Result<Vec<f32>> {
        let blocks = self.panel(row / LANES).iter();
        Ok(blocks
            .flat_map(|block| (0..BLOCK_COLUMNS).map(move |column| block.get(row % LANES, column)))
            .collect())
    }
}

struct Multiply<'a, B: Block> {
    matrix: &'a Panels<B>,
    input: &'a [B::Input],
    output: &'a Disjoint<'a, MaybeUninit<f32>>,
    panels: Range<usize>,
}

impl<B: Block> Kernel for Multiply<'_, B> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let pieces =
            Vec::from_iter(even_pieces(self.input.len() / self.matrix.blocks_per_panel, B::TOKENS_AT_ONCE));
        for panel in self.panels.clone() {
            for tokens in &pieces {
                match tokens.len() {
                    1 => self.tile::<V, 1>(panel, tokens.start),
                    2 => self.tile::<V, 2>(panel, tokens.start),
                    3 => self.tile::<V, 3>(panel, tokens.start),
                    4 => self.tile::<V, 4>(panel, tokens.start),
                    5 => self.tile::<V, 5>(panel, tokens.start),
                    _ => self.tile::<V, 6>(panel, tokens.start),
                }
            }
        }
    }
}

impl<B: Block> Multiply<'_, B> {
    #[inline(always)]
    fn tile<V: Lanes, const TOKENS: usize>(&self, panel: usize, first_token: usize) {
        let Panels { blocks_per_panel: length, rows, .. } = *self.matrix;
        let inputs: [_; TOKENS] =
            std::array::from_fn(|token| &self.input[(first_token + token) * length..][..length]);
        let mut sums = [V::splat(0.0); TOKENS];
        for (at, block) in self.matrix.panel(panel).iter().enumerate() {
            if first_token == 0 {
                // The processor's own prefetching stops at the end of each page.
                let ahead = std::ptr::from_ref(block).cast::<u8>().wrapping_add(PREFETCH_BYTES);
                for line in 0..size_of::<B>().div_ceil(CACHE_LINE) {
                    V::prefetch(ahead.wrapping_add(line * CACHE_LINE));
                }
            }
            block.accumulate(std::array::from_fn(|token| &inputs[token][at]), &mut sums);
        }
        for (token, sum) in (first_token..).zip(sums) {
            let (start, values) = (token * rows + panel * LANES, sum.to_array());
            // SAFETY: these are rows of this panel, which no other thread has.
            let output = unsafe { self.output.part(start..start + LANES.min(rows - panel * LANES)) };
            match output.first_chunk_mut() {
                Some(whole) => *whole = values.map(MaybeUninit::new),
                None => _ = output.write_copy_of_slice(&values[..output.len()]),
            }
        }
    }
}
