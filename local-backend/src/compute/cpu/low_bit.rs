//! Panels of Q4_0, Q5_0, Q4_K, Q5_K and Q6_K, each just as large as the rows that it was made from.

use std::array::from_fn;
use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use half::f16;

use super::nibbles::{Bytes, Nibbles, ZeroPoint, quantize};
use super::panels::Block;
use super::simd::{LANES, Lanes};
use crate::shape::BLOCK_COLUMNS;

/// Blocks of 32 columns in a K kind's 256.
const PARTS: usize = 8;

/// Q4_0, or with a high bit Q5_0: a scale for each 32 columns.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Plain<const HIGH: usize> {
    weights: Nibbles<HIGH>,
    scales: [f16; LANES],
}

/// Q4_K, or with a high bit Q5_K: a scale and a minimum of six bits for each 32 columns.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct WithMinimums<const HIGH: usize> {
    parts: [Nibbles<HIGH>; PARTS],
    /// Those 16 numbers, packed as the file has them.
    packed: [[u32; LANES]; 3],
    /// What a scale counts, and what a minimum does.
    units: [[f16; LANES]; 2],
}

/// A scale of eight bits for each 16 columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q6K {
    parts: [Nibbles<2>; PARTS],
    scales: [[[i8; LANES]; 2]; PARTS],
    unit: [f16; LANES],
}

// SAFETY, for all four: their members are plain numbers, in arrays whose sizes leave no padding.
unsafe impl<const HIGH: usize> Zeroable for Plain<HIGH> {}
unsafe impl<const HIGH: usize> Pod for Plain<HIGH> {}
unsafe impl<const HIGH: usize> Zeroable for WithMinimums<HIGH> {}
unsafe impl<const HIGH: usize> Pod for WithMinimums<HIGH> {}

impl<const HIGH: usize> Block for Plain<HIGH> {
    type Input = [Bytes; 1];
    const TOKENS_AT_ONCE: [usize; 2] = [3, 8];

    fn set_row(&mut self, lane: usize, source: &[u8]) {
        let (fifths, low) = source[2..].split_at(4 * HIGH);
        let fifths: u32 = fifths
            .first_chunk()
            .map_or(0, |&bits| u32::from_le_bytes(bits));
        let low: [u8; 16] = pod_read_unaligned(low);
        self.scales[lane] = pod_read_unaligned(&source[..2]);
        self.weights.set_row(
            lane,
            from_fn(|column| {
                (low[column % 16] >> (column / 16 * 4) & 15) | ((fifths >> column & 1) as u8) << 4
            }),
        );
    }

    fn get(&self, lane: usize, column: usize) -> f32 {
        (self.weights.get(lane, column) - (8 << HIGH) as f32) * self.scales[lane].to_f32()
    }

    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Self::Input]> {
        quantize(input, blocks_per_token, ZeroPoint::Whole(8 << HIGH))
    }

    #[inline(always)]
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let inputs = from_fn(|token| &inputs[token][0]);
        let products = self.weights.dot::<V, TOKENS, 0, 8>(inputs);
        let scales = V::from_f16(&self.scales);
        for token in 0..TOKENS {
            sums[token] = V::from_products(products[token])
                .mul_add(scales.mul(V::splat(inputs[token].scale)), sums[token]);
        }
    }
}

impl<const HIGH: usize> Block for WithMinimums<HIGH> {
    type Input = [Bytes; PARTS];
    const COLUMNS: usize = PARTS * BLOCK_COLUMNS;
    const TOKENS_AT_ONCE: [usize; 2] = [3, 8];

    fn set_row(&mut self, lane: usize, source: &[u8]) {
        let head = &source[..16];
        let (fifths, low) = source[16..].split_at(32 * HIGH);
        let fifths: [u8; 32] = fifths.first_chunk().copied().unwrap_or_default();
        [self.units[0][lane], self.units[1][lane]] = pod_read_unaligned::<[f16; 2]>(&head[..4]);
        self.packed
            .iter_mut()
            .zip(head[4..].as_chunks().0)
            .for_each(|(words, &bytes)| words[lane] = u32::from_le_bytes(bytes));
        for (part, weights) in self.parts.iter_mut().enumerate() {
            let low = &low.as_chunks::<32>().0[part / 2];
            weights.set_row(
                lane,
                from_fn(|column| {
                    (low[column] >> (part % 2 * 4) & 15) | (fifths[column] >> part & 1) << 4
                }),
            );
        }
    }

    fn get(&self, lane: usize, column: usize) -> f32 {
        let part = column / BLOCK_COLUMNS;
        let byte = |word: usize| self.packed[word][lane] >> (part % 4 * 8) & 0xFF;
        let [scale, minimum] = [0, 1].map(|which| {
            let number = if part < 4 {
                byte(which) & 63
            } else {
                (byte(2) >> (4 * which) & 15) | byte(which) >> 6 << 4
            };
            number as f32 * self.units[which][lane].to_f32()
        });
        self.parts[part].get(lane, column % BLOCK_COLUMNS) * scale - minimum
    }

    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Self::Input]> {
        quantize(input, blocks_per_token, ZeroPoint::Whole(0))
    }

    #[inline(always)]
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let unit = V::from_f16(&self.units[0]);
        let unit_of_minimums = V::from_f16(&self.units[1]).mul(V::splat(-1.0));
        let mut scales = V::load(&self.packed[0]);
        let mut minimums = V::load(&self.packed[1]);
        for (part, weights) in self.parts.iter().enumerate() {
            if part == 4 {
                // The later four have their low bits in the third word, and their high ones above the earlier four.
                let low = V::load(&self.packed[2]);
                let [first, second] = [V::load(&self.packed[0]), V::load(&self.packed[1])];
                scales = V::or(
                    V::field(low, 0, 0x0F0F_0F0F),
                    V::field(first, -2, 0x3030_3030),
                );
                minimums = V::or(
                    V::field(low, -4, 0x0F0F_0F0F),
                    V::field(second, -2, 0x3030_3030),
                );
            }

            self.prefetch_part::<V>(part, PARTS);
            let inputs = from_fn(|token| &inputs[token][part]);
            let products = weights.dot::<V, TOKENS, 0, 8>(inputs);
            let scale = V::from_products(V::field(scales, 0, 63)).mul(unit);
            let minimum = V::from_products(V::field(minimums, 0, 63)).mul(unit_of_minimums);
            scales = V::field(scales, -8, !0);
            minimums = V::field(minimums, -8, !0);
            for token in 0..TOKENS {
                let sum = minimum.mul_add(V::splat(inputs[token].sum), sums[token]);
                sums[token] = V::from_products(products[token])
                    .mul_add(scale.mul(V::splat(inputs[token].scale)), sum);
            }
        }
    }
}

impl Block for Q6K {
    type Input = [Bytes; PARTS];
    const COLUMNS: usize = PARTS * BLOCK_COLUMNS;
    const TOKENS_AT_ONCE: [usize; 2] = [3, 8];

    fn set_row(&mut self, lane: usize, source: &[u8]) {
        let (runs, _) = source.as_chunks::<32>();
        for (part, weights) in self.parts.iter_mut().enumerate() {
            let half = part / 4;
            let quarter = part % 4;
            let low = &runs[2 * half + quarter % 2];
            let high = &runs[4 + half];
            weights.set_row(
                lane,
                from_fn(|column| {
                    (low[column] >> (quarter / 2 * 4) & 15)
                        | (high[column] >> (2 * quarter) & 3) << 4
                }),
            );
        }

        self.scales
            .as_flattened_mut()
            .iter_mut()
            .zip(&source[192..])
            .for_each(|(scales, scale)| scales[lane] = scale.cast_signed());
        self.unit[lane] = pod_read_unaligned(&source[208..]);
    }

    fn get(&self, lane: usize, column: usize) -> f32 {
        let scale =
            f32::from(self.scales.as_flattened()[column / 16][lane]) * self.unit[lane].to_f32();
        (self.parts[column / BLOCK_COLUMNS].get(lane, column % BLOCK_COLUMNS) - 32.0) * scale
    }

    fn prepare(input: &[[f32; BLOCK_COLUMNS]], blocks_per_token: usize) -> Cow<'_, [Self::Input]> {
        quantize(input, blocks_per_token, ZeroPoint::ByHalves(32))
    }

    #[inline(always)]
    fn accumulate<V: Lanes, const TOKENS: usize>(
        &self,
        inputs: [&Self::Input; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let unit = V::from_f16(&self.unit);
        for (part, (weights, scales)) in self.parts.iter().zip(&self.scales).enumerate() {
            self.prefetch_part::<V>(part, PARTS);
            let inputs = from_fn(|token| &inputs[token][part]);
            let first = weights.dot::<V, TOKENS, 0, 4>(inputs);
            let second = weights.dot::<V, TOKENS, 4, 8>(inputs);
            let scales = [
                V::from_i8(&scales[0]).mul(unit),
                V::from_i8(&scales[1]).mul(unit),
            ];
            for token in 0..TOKENS {
                let both = V::from_products(first[token])
                    .mul_add(scales[0], V::from_products(second[token]).mul(scales[1]));
                sums[token] = both.mul_add(V::splat(inputs[token].scale), sums[token]);
            }
        }
    }
}
