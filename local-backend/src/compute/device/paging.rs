//! Where each token of a pass stands in the paged cache, as the attention kernel reads it.

use crate::shape::Chunk;

/// For each token its position, then for each where its sequence's blocks begin in this list, and then those blocks.
pub(in crate::compute) struct Paging(pub(in crate::compute) Vec<u32>);

impl Paging {
    pub(in crate::compute) fn new(chunks: &[Chunk]) -> Self {
        let mut numbers: Vec<_> = chunks
            .iter()
            .flat_map(Chunk::positions)
            .map(|position| position as u32)
            .collect();
        let mut start = 2 * numbers.len();
        for chunk in chunks {
            numbers.extend(std::iter::repeat_n(start as u32, chunk.tokens.len()));
            start += chunk.blocks.len();
        }
        numbers.extend(chunks.iter().flat_map(|chunk| &chunk.blocks));
        Self(numbers)
    }
}
