//! Weights of four to six bits, for 16 rows by 32 columns, and the 8-bit activations that they multiply.
//!
//! A lane's word holds four neighbouring columns of its row, a byte each, as one instruction multiplies them.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};

use super::parallel::each_row;
use super::simd::{Kernel, LANES, Lanes, ROUNDER, dispatch};
use crate::shape::BLOCK_COLUMNS;

const QUADS: usize = BLOCK_COLUMNS / 4;
/// The lowest bit of each byte.
const ONES: u32 = 0x0101_0101;

/// `HIGH` is the number of bits beyond four.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Nibbles<const HIGH: usize> {
    /// The first four quads in the low halves of the bytes, and the others in the high.
    low: [[u32; LANES]; QUADS / 2],
    /// For each further bit: a byte's bit n belongs to quad n.
    high: [[u32; LANES]; HIGH],
}

// SAFETY: it is only arrays of `u32`, with no padding.
unsafe impl<const HIGH: usize> Zeroable for Nibbles<HIGH> {}
// SAFETY: likewise.
unsafe impl<const HIGH: usize> Pod for Nibbles<HIGH> {}

impl<const HIGH: usize> Nibbles<HIGH> {
    pub(super) fn set_row(&mut self, lane: usize, values: [u8; BLOCK_COLUMNS]) {
        let quads = bytemuck::cast::<_, [u32; QUADS]>(values).map(u32::from_le);
        for (pair, words) in self.low.iter_mut().enumerate() {
            words[lane] =
                (quads[pair] & (15 * ONES)) | (quads[pair + QUADS / 2] & (15 * ONES)) << 4;
        }
        for (bit, words) in self.high.iter_mut().enumerate() {
            words[lane] = (0..QUADS)
                .map(|quad| (quads[quad] >> (4 + bit) & ONES) << quad)
                .sum();
        }
    }

    pub(super) fn get(&self, lane: usize, column: usize) -> f32 {
        let quad = column / 4;
        let byte = 8 * (column % 4);
        let high = (0..HIGH).map(|bit| (self.high[bit][lane] >> (byte + quad) & 1) << (4 + bit));
        ((self.low[quad % 4][lane] >> (byte + quad / 4 * 4) & 15) + high.sum::<u32>()) as f32
    }

    /// For each token, the dot products of these quads' columns, corrected for the zero point.
    #[inline(always)]
    pub(super) fn dot<V: Lanes, const TOKENS: usize, const FIRST: usize, const END: usize>(
        &self,
        inputs: [&Bytes; TOKENS],
    ) -> [V::Products; TOKENS] {
        let mut sums = [V::no_products(); TOKENS];
        for token in 0..TOKENS {
            sums[token] = V::broadcast(inputs[token].offsets[FIRST / 4]);
        }

        // Written out, since every shift must be a constant.
        macro_rules! quads {
            ($($quad:literal)*) => {$(
                if (FIRST..END).contains(&$quad) {
                    let mut weights = V::field(V::load(&self.low[$quad % 4]), -($quad / 4 * 4), 15 * ONES);
                    for bit in 0..HIGH {
                        weights = V::or(weights, V::field(V::load(&self.high[bit]), 4 + bit as i32 - $quad, ONES << (4 + bit)));
                    }
                    for token in 0..TOKENS {
                        sums[token] = V::add_byte_products(sums[token], weights, inputs[token].quads[$quad]);
                    }
                }
            )*};
        }
        quads!(0 1 2 3 4 5 6 7);
        sums
    }
}

/// 32 of a token's activations.
#[derive(Clone, Copy, Default)]
pub(super) struct Bytes {
    quads: [[i8; 4]; QUADS],
    /// What makes up for weights that are stored too large by their zero point: for the whole, or for each half.
    offsets: [i32; 2],
    pub(super) scale: f32,
    /// Of the activations, as rounded.
    pub(super) sum: f32,
}

/// How a kind's weights stand for negative numbers.
#[derive(Clone, Copy)]
pub(super) enum ZeroPoint {
    Whole(i32),
    ByHalves(i32),
}

/// In groups of `N`, of which a token has `groups_per_token`.
pub(super) fn quantize<const N: usize>(
    input: &[[f32; BLOCK_COLUMNS]],
    groups_per_token: usize,
    zero: ZeroPoint,
) -> Cow<'static, [[Bytes; N]]> {
    let mut output = vec![[Bytes::default(); N]; input.len() / N];
    let width = groups_per_token * N;
    each_row(output.as_flattened_mut(), width, |token, output| {
        dispatch(Quantize {
            input: &input[token * width..],
            output,
            zero,
        });
    });
    output.into()
}

struct Quantize<'a> {
    input: &'a [[f32; BLOCK_COLUMNS]],
    output: &'a mut [Bytes],
    zero: ZeroPoint,
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (values, output) in self.input.iter().zip(self.output) {
            output.scale = super::math::largest(values) / f32::from(i8::MAX);
            let inverse = output.scale.recip();
            let mut halves = [0; 2];
            for ((bytes, values), sum) in output
                .quads
                .as_flattened_mut()
                .chunks_exact_mut(LANES)
                .zip(values.as_chunks::<LANES>().0)
                .zip(&mut halves)
            {
                for (byte, value) in bytes.iter_mut().zip(values) {
                    *byte = (value * inverse + ROUNDER).to_bits() as i8;
                    *sum += i32::from(*byte);
                }
            }

            output.sum = (halves[0] + halves[1]) as f32 * output.scale;
            output.offsets = match self.zero {
                ZeroPoint::Whole(zero) => [-zero * (halves[0] + halves[1]), 0],
                ZeroPoint::ByHalves(zero) => [-zero * halves[0], -zero * halves[1]],
            };
        }
    }
}
