//! One layer's keys and values, in a page for each block and head.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::compute::cpu::math::largest;
use crate::compute::cpu::simd::{Element, LANES};
use crate::shape::{BLOCK_TOKENS, Shape};

/// As in Q8_0, this many of a head's dimensions share a scale.
pub(super) const SCALED_TOGETHER: usize = 32;
const _: () = assert!(
    BLOCK_TOKENS == LANES,
    "a block's keys lie one position to a lane"
);

pub(crate) struct Pages<E> {
    /// Plain integers, whose zeros the allocator leaves out of memory until they are written.
    keys: Vec<u32>,
    values: Vec<u32>,
    blocks: usize,
    head_dim: usize,
    element: PhantomData<E>,
}

/// A line of keys is one dimension of every position. A line of values is some dimensions of one position.
#[derive(Clone, Copy)]
pub(super) struct Page<'a, E> {
    pub(super) lines: &'a [[E; LANES]],
    /// For each group of dimensions, by position. Empty unless the elements are integers.
    pub(super) scales: &'a [[f32; LANES]],
}

impl<E: Element> Pages<E> {
    pub(crate) fn new(shape: &Shape, blocks: usize) -> Self {
        let words = blocks * shape.kv_heads * Self::page_words(shape.head_dim);
        Self {
            keys: vec![0; words],
            values: vec![0; words],
            blocks,
            head_dim: shape.head_dim,
            element: PhantomData,
        }
    }

    /// Of the keys and values of all layers.
    pub(crate) fn block_bytes(shape: &Shape) -> usize {
        shape.cached_values() / shape.head_dim * Self::page_words(shape.head_dim) * size_of::<u32>()
    }

    #[inline(always)]
    fn line_words(head_dim: usize) -> usize {
        head_dim * size_of::<[E; LANES]>() / size_of::<u32>()
    }

    #[inline(always)]
    fn page_words(head_dim: usize) -> usize {
        let groups = usize::from(E::IS_INTEGER) * head_dim.div_ceil(SCALED_TOGETHER);
        Self::line_words(head_dim) + groups * LANES
    }

    /// A head's pages lie together, so that a long sequence is mostly one run of memory.
    #[inline(always)]
    fn words(&self, block: u32, head: usize) -> std::ops::Range<usize> {
        let length = Self::page_words(self.head_dim);
        let start = (head * self.blocks + block as usize) * length;
        start..start + length
    }

    #[inline(always)]
    pub(super) fn keys(&self, block: u32, head: usize) -> Page<'_, E> {
        self.page(&self.keys[self.words(block, head)])
    }

    #[inline(always)]
    pub(super) fn values(&self, block: u32, head: usize) -> Page<'_, E> {
        self.page(&self.values[self.words(block, head)])
    }

    #[inline(always)]
    fn page<'a>(&self, words: &'a [u32]) -> Page<'a, E> {
        let (lines, scales) = words.split_at(Self::line_words(self.head_dim));
        Page {
            lines: &cast_slice(lines).as_chunks().0[..self.head_dim],
            scales: cast_slice(scales).as_chunks().0,
        }
    }

    /// `row` has one token's keys for every head, and then its values.
    pub(super) fn store(&mut self, row: &[f32], block: u32, slot: usize) {
        let dim = self.head_dim;
        let heads = row.len() / dim / 2;
        let mut narrowed = vec![E::zeroed(); dim];
        for (number, numbers) in row.chunks_exact(dim).enumerate() {
            let words = self.words(block, number % heads);
            let is_key = number < heads;
            let all = if is_key {
                &mut self.keys
            } else {
                &mut self.values
            };
            let (lines, scales) = all[words].split_at_mut(Self::line_words(dim));
            let scales = scales.iter_mut().skip(slot).step_by(LANES);
            narrow(numbers, &mut narrowed, scales);

            let lines: &mut [E] = cast_slice_mut(lines);
            if is_key {
                for (place, &key) in lines[slot..].iter_mut().step_by(LANES).zip(&narrowed) {
                    *place = key;
                }
            } else {
                lines[slot * dim..][..dim].copy_from_slice(&narrowed);
            }
        }
    }
}

fn narrow<'a, E: Element>(
    numbers: &[f32],
    into: &mut [E],
    scales: impl Iterator<Item = &'a mut u32>,
) {
    if !E::IS_INTEGER {
        return E::narrow(into, numbers);
    }
    let groups = numbers
        .chunks(SCALED_TOGETHER)
        .zip(into.chunks_mut(SCALED_TOGETHER));
    for ((group, into), stored_scale) in groups.zip(scales) {
        let scale = largest(group) / f32::from(i8::MAX);
        *stored_scale = scale.to_bits();
        let mut scaled = [0.0; SCALED_TOGETHER];
        for (scaled, number) in scaled.iter_mut().zip(group) {
            *scaled = number / scale;
        }
        E::narrow(into, &scaled[..group.len()]);
    }
}
