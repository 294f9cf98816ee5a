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
use crate::shape::BLOCK_COLUMNS;
use crate::weights::Weights;

const CACHE_LINE: usize = 64;
const PREFETCH_BYTES: usize = 3072;

/// 16 rows by some columns.
pub(super) trait Block: Pod + Send + Sync {
    /// As many of a token's activations, in the form that this block multiplies.
    type Input: Clone + Sync;
    const COLUMNS: usize = BLOCK_COLUMNS;
    /// As many as leave every sum in a register, with few registers and with many: 8 at most.
    const TOKENS_AT_ONCE: [usize; 2];

    /// `source` is the row's columns as the file has them.
    fn set_row(&mut self, lane: usize, source: &[u8]);
    fn get(&self, lane: usize, column: usize) -> f32;
    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Self::Input]>;
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    );

    /// The processor's own prefetching stops at the end of each page. A wide block asks piece by piece,
    /// since a burst would wait for room among the loads under way.
    #[inline(always)]
    fn prefetch_part<V: Lanes>(&self, part: usize, parts: usize) {
        let size = size_of::<Self>() / parts;
        let ahead = std::ptr::from_ref(self)
            .cast::<u8>()
            .wrapping_add(PREFETCH_BYTES + part * size);
        for line in 0..size.div_ceil(CACHE_LINE) {
            V::prefetch(ahead.wrapping_add(line * CACHE_LINE));
        }
    }
}

/// Widened to F32 in registers.
pub(super) type Floats<E> = [[E; LANES]; BLOCK_COLUMNS];

impl<E: Element> Block for Floats<E> {
    type Input = [f32; BLOCK_COLUMNS];
    const TOKENS_AT_ONCE: [usize; 2] = [6, 8];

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
        let rows = weights.rows();
        let blocks_per_panel = weights.columns / B::COLUMNS;
        let mut blocks = vec![B::zeroed(); rows.div_ceil(LANES) * blocks_per_panel];
        for (row, bytes) in weights.bytes.chunks_exact(weights.row_bytes()).enumerate() {
            let panel = &mut blocks[row / LANES * blocks_per_panel..];
            for (block, source) in panel
                .iter_mut()
                .zip(bytes.chunks_exact(size_of::<B>() / LANES))
            {
                block.set_row(row % LANES, source);
            }
        }

        Self {
            blocks,
            blocks_per_panel,
            rows,
        }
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

    fn multiply(&self, input: &[f32]) -> Vec<f32> {
        let cost = input.len() * self.rows;
        let input = &*B::prepare(input.as_chunks().0, self.blocks_per_panel);
        let length = input.len() / self.blocks_per_panel * self.rows;
        // Not zeroed, which one thread would do while the others wait.
        let mut values = Vec::with_capacity(length);
        let output = &Disjoint::new(values.spare_capacity_mut());
        share(self.rows.div_ceil(LANES), cost, |panels| {
            dispatch(Multiply {
                matrix: self,
                input,
                output,
                panels,
            });
        });
        // SAFETY: the panels cover every row, and each has been written for every token.
        unsafe { values.set_len(length) };
        values
    }

    fn look_up(&self, row: usize) -> Vec<f32> {
        let blocks = self.panel(row / LANES).iter();
        blocks
            .flat_map(|block| (0..B::COLUMNS).map(move |column| block.get(row % LANES, column)))
            .collect()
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
        let pieces: Vec<_> = even_pieces(
            self.input.len() / self.matrix.blocks_per_panel,
            B::TOKENS_AT_ONCE[usize::from(V::REGISTERS > 8)],
        )
        .collect();
        for panel in self.panels.clone() {
            for tokens in &pieces {
                match tokens.len() {
                    1 => self.tile::<V, 1>(panel, tokens.start),
                    2 => self.tile::<V, 2>(panel, tokens.start),
                    3 => self.tile::<V, 3>(panel, tokens.start),
                    4 => self.tile::<V, 4>(panel, tokens.start),
                    5 => self.tile::<V, 5>(panel, tokens.start),
                    6 => self.tile::<V, 6>(panel, tokens.start),
                    7 => self.tile::<V, 7>(panel, tokens.start),
                    _ => self.tile::<V, 8>(panel, tokens.start),
                }
            }
        }
    }
}

impl<B: Block> Multiply<'_, B> {
    #[inline(always)]
    fn tile<V: Lanes, const TOKENS: usize>(&self, panel: usize, first_token: usize) {
        let Panels {
            blocks_per_panel: length,
            rows,
            ..
        } = *self.matrix;
        let inputs: [_; TOKENS] =
            std::array::from_fn(|token| &self.input[(first_token + token) * length..][..length]);
        let mut sums = [V::splat(0.0); TOKENS];
        for (at, block) in self.matrix.panel(panel).iter().enumerate() {
            if first_token == 0 && B::COLUMNS == BLOCK_COLUMNS {
                block.prefetch_part::<V>(0, 1);
            }
            block.accumulate(std::array::from_fn(|token| &inputs[token][at]), &mut sums);
        }

        for (token, sum) in (first_token..).zip(sums) {
            let start = token * rows + panel * LANES;
            let values = sum.to_array();
            // SAFETY: these are rows of this panel, which no other thread has.
            let output = unsafe {
                self.output
                    .part(start..start + LANES.min(rows - panel * LANES))
            };
            match output.first_chunk_mut() {
                Some(whole) => *whole = values.map(MaybeUninit::new),
                None => _ = output.write_copy_of_slice(&values[..output.len()]),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::{GgmlDType, QTensor};
    use candle_core::{Device, Tensor};

    use super::super::low_bit::{Plain, Q6K, WithMinimums};
    use super::super::simd::in_every_way;
    use super::super::{Matrix, q8_0::Q8_0};
    use super::*;

    const ROWS: usize = 21;
    const COLUMNS: usize = 512;
    const TOKENS: usize = 15;

    fn check<B: Block>(kind: GgmlDType) {
        let numbers = |count: usize| {
            (0..count)
                .map(|at| (at as f32).powf(1.3).sin() * (1 + at / 16 % 7) as f32 + 0.3)
                .collect::<Vec<_>>()
        };
        let quantized = QTensor::quantize(
            &Tensor::from_vec(numbers(ROWS * COLUMNS), (ROWS, COLUMNS), &Device::Cpu).unwrap(),
            kind,
        )
        .unwrap();
        let truth: Vec<Vec<f32>> = quantized
            .dequantize(&Device::Cpu)
            .unwrap()
            .to_vec2()
            .unwrap();
        let matrix = &Panels::<B>::pack(&Weights {
            kind,
            columns: COLUMNS,
            bytes: quantized.data().unwrap().into(),
        });
        assert_eq!(size_of::<B>(), LANES * kind.type_size());
        assert!(
            (0..ROWS).all(|row| matrix
                .look_up(row)
                .iter()
                .zip(&truth[row])
                .all(|(ours, theirs)| (ours - theirs).abs() < 1e-5)),
            "{kind:?}"
        );

        // Whole numbers up to 127 are not rounded as bytes, so the products must be exact.
        let activations: Vec<_> = (0..TOKENS * COLUMNS)
            .map(|at| {
                if at % 32 == 0 {
                    127.0
                } else {
                    (at * at % 255) as f32 - 127.0
                }
            })
            .collect();

        let input = &*B::prepare(activations.as_chunks().0, matrix.blocks_per_panel);
        let mut values = [MaybeUninit::new(0.0); ROWS * TOKENS];
        let output = &Disjoint::new(&mut values);
        let results = in_every_way(|run| {
            run(Multiply {
                matrix,
                input,
                output,
                panels: 0..2,
            });
            // SAFETY: the kernel has ended, and every value was set at the start.
            unsafe {
                output
                    .part(0..ROWS * TOKENS)
                    .iter()
                    .map(|value| value.assume_init())
                    .collect::<Vec<_>>()
            }
        });

        for (way, products) in results {
            for (at, product) in products.into_iter().enumerate() {
                let expected: f32 = truth[at % ROWS]
                    .iter()
                    .zip(&activations[at / ROWS * COLUMNS..])
                    .map(|(a, b)| a * b)
                    .sum();
                assert!(
                    (product - expected).abs() < 0.5,
                    "{kind:?} in {way}: {product} for {expected}"
                );
            }
        }
    }

    #[test]
    fn each_kind_keeps_its_size_and_multiplies_as_its_dequantized_weights_do() {
        check::<Q8_0>(GgmlDType::Q8_0);
        check::<Plain<0>>(GgmlDType::Q4_0);
        check::<Plain<1>>(GgmlDType::Q5_0);
        check::<WithMinimums<0>>(GgmlDType::Q4K);
        check::<WithMinimums<1>>(GgmlDType::Q5K);
        check::<Q6K>(GgmlDType::Q6K);
    }
}
