//! Q8_0 panels, multiplied in integers.
//!
//! Activations become 16-bit integers, not llama.cpp's 8. Without VNNI that costs no more, since
//! x86 needs two multiplications to widen a product of bytes, and it loses next to no precision.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use half::f16;

use super::math::largest;
use super::panels::Block;
use super::parallel::each_row;
use super::simd::{Kernel, LANES, Lanes, ROUNDER, dispatch};
use crate::shape::BLOCK_COLUMNS;

/// One instruction multiplies two neighbouring columns and adds the products.
const PAIRS: usize = BLOCK_COLUMNS / 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q8_0 {
    scales: [f16; LANES],
    pairs: [[[i8; 2]; LANES]; PAIRS],
}

#[derive(Clone, Copy, Default)]
pub(super) struct Activations {
    pairs: [[i16; 2]; PAIRS],
    scale: f32,
}

impl Block for Q8_0 {
    type Input = Activations;
    const TOKENS_AT_ONCE: [usize; 2] = [4, 8];

    fn set_row(&mut self, lane: usize, source: &[u8]) {
        let (scale, values) = source.split_at(size_of::<f16>());
        self.scales[lane] = pod_read_unaligned(scale);
        for (pairs, pair) in self.pairs.iter_mut().zip(values.as_chunks::<2>().0) {
            pairs[lane] = pair.map(u8::cast_signed);
        }
    }

    fn get(&self, lane: usize, column: usize) -> f32 {
        f32::from(self.pairs[column / 2][lane][column % 2]) * self.scales[lane].to_f32()
    }

    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Activations]> {
        let mut output = vec![Activations::default(); input.len()];
        each_row(&mut output, blocks_per_token, |token, output| {
            dispatch(Quantize {
                input: &input[token * blocks_per_token..],
                output,
            });
        });
        output.into()
    }

    #[inline(always)]
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Activations; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let mut products = [V::no_products(); TOKENS];
        for (pair, weights) in self.pairs.iter().enumerate() {
            for token in 0..TOKENS {
                products[token] =
                    V::add_products(products[token], weights, inputs[token].pairs[pair]);
            }
        }
        let scales = V::from_f16(&self.scales);
        for token in 0..TOKENS {
            let scales = scales.mul(V::splat(inputs[token].scale));
            sums[token] = V::from_products(products[token]).mul_add(scales, sums[token]);
        }
    }
}

struct Quantize<'a> {
    input: &'a [[f32; BLOCK_COLUMNS]],
    output: &'a mut [Activations],
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (values, output) in self.input.iter().zip(self.output) {
            output.scale = largest(values) / f32::from(i16::MAX);
            let inverse = output.scale.recip();
            for (whole, value) in output.pairs.as_flattened_mut().iter_mut().zip(values) {
                *whole = (value * inverse + ROUNDER).to_bits() as i16;
            }
        }
    }
}
