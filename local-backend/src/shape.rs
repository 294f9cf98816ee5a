//! The options that tell one architecture and size from another, and the shape of a pass.

use std::ops::Range;

/// Columns to a block of a matrix.
pub(crate) const BLOCK_COLUMNS: usize = 32;
/// Far beyond any real model. It keeps the arithmetic on a damaged file's numbers from overflowing.
const MAX_DIMENSION: usize = 1 << 24;

/// Positions to a block of the KV cache.
pub(crate) const BLOCK_TOKENS: usize = 16;

/// The tokens that one sequence adds in a pass.
pub(crate) struct Chunk<'a> {
    pub(crate) tokens: &'a [u32],
    /// The first token's position. The cache holds all before it.
    pub(crate) start: usize,
    pub(crate) blocks: Vec<u32>,
}

impl Chunk<'_> {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) norm_epsilon: f32,
    /// Mistral's sliding window.
    pub(crate) window: Option<usize>,
    /// Radians per position, for each pair of a head's dimensions.
    pub(crate) rope_frequencies: Vec<f32>,
    pub(crate) stop_tokens: Vec<u32>,
}

impl Shape {
    /// Checks the sizes, and fills in RoPE's frequencies before any scaling.
    pub(crate) fn with_rope(mut self, theta: f32) -> Result<Self, String> {
        for (name, size, multiple) in [
            ("number of layers", self.layers, 1),
            ("number of key-value heads", self.kv_heads, 1),
            ("number of heads", self.heads, self.kv_heads),
            ("head size", self.head_dim, BLOCK_TOKENS),
            ("hidden size", self.hidden, BLOCK_COLUMNS),
            ("intermediate size", self.intermediate, BLOCK_COLUMNS),
            ("size of all heads", self.heads.saturating_mul(self.head_dim), BLOCK_COLUMNS),
            ("vocabulary", self.vocabulary, 1),
            ("context length", self.context, 1),
            ("sliding window", self.window.unwrap_or(1), 1),
        ] {
            if !(1..=MAX_DIMENSION).contains(&size) {
                return Err(format!("the {name} is {size}, which cannot be right"));
            } else if !size.is_multiple_of(multiple) {
                return Err(format!(
                    "the {name} is {size}; the bundled engine needs a multiple of {multiple}"
                ));
            }
        }
        let frequency = |pair: usize| theta.powf((2 * pair) as f32 / self.head_dim as f32).recip();
        self.rope_frequencies = (0..self.head_dim / 2).map(frequency).collect();
        self.stop_tokens.retain(|&token| (token as usize) < self.vocabulary);
        Ok(self)
    }

    /// The positions that a token attends to.
    #[inline(always)]
    pub(crate) fn visible_from(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// For each new token, the angle of each pair of dimensions.
    pub(crate) fn angles(&self, chunks: &[Chunk]) -> impl Iterator<Item = f32> {
        let turn = |position| self.rope_frequencies.iter().map(move |frequency| position as f32 * frequency);
        chunks.iter().flat_map(Chunk::positions).flat_map(turn)
    }

    /// How many numbers a token leaves in the KV cache.
    pub(crate) fn cached_values(&self) -> usize {
        2 * self.layers * self.kv_heads * self.head_dim
    }
}
