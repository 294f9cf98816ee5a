//! The options that tell one architecture and size from another, and the shape of a pass.

use std::ops::Range;

/// Columns to a block of a matrix.
pub(crate) const BLOCK_COLUMNS: usize = 32;
/// Far beyond any real model. It keeps the arithmetic on a damaged file's numbers from overflowing.
const MAX_DIMENSION: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;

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
    pub(crate) layers: Vec<LayerShape>,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) norm_epsilon: f32,
    pub(crate) activation: Activation,
    pub(crate) scales: Scales,
    pub(crate) ropes: Vec<Rope>,
    pub(crate) stop_tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerShape {
    /// How far back a token sees.
    pub(crate) window: Option<usize>,
    /// Its place among the model's.
    pub(crate) rope: usize,
    /// Whether attention and the MLP each have a norm after them too.
    pub(crate) has_post_norms: bool,
    /// `None` for a dense MLP.
    pub(crate) experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    /// By each token.
    pub(crate) used: usize,
    pub(crate) intermediate: usize,
    /// Whether the weights of those used are made to sum to one.
    pub(crate) renormalizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Silu,
    /// With the tanh.
    Gelu,
}

/// What these are multiplied by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub(crate) embedding: f32,
    pub(crate) attention: f32,
    pub(crate) residual: f32,
    pub(crate) logits: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's dimensions.
    pub(crate) frequencies: Vec<f32>,
    /// YaRN lengthens queries and keys by this.
    pub(crate) magnitude: f32,
}

impl Rope {
    pub(crate) fn unscaled(theta: f32, head_dim: usize) -> Self {
        let frequency = |pair: usize| theta.powf((2 * pair) as f32 / head_dim as f32).recip();
        Self {
            frequencies: (0..head_dim.min(MAX_DIMENSION) / 2)
                .map(frequency)
                .collect(),
            magnitude: 1.0,
        }
    }

    /// For each new token, the cosine of each pair's angle; and likewise the sines.
    pub(crate) fn turns(&self, chunks: &[Chunk]) -> [Vec<f32>; 2] {
        let angles = |position| {
            self.frequencies
                .iter()
                .map(move |frequency| position as f32 * frequency)
        };
        [f32::cos, f32::sin].map(|turn| {
            chunks
                .iter()
                .flat_map(Chunk::positions)
                .flat_map(angles)
                .map(|angle| turn(angle) * self.magnitude)
                .collect()
        })
    }
}

impl LayerShape {
    /// The positions that a token attends to.
    #[inline(always)]
    pub(crate) fn visible_from(&self, position: usize) -> Range<usize> {
        self.window
            .map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

impl Shape {
    /// The plainest model of these sizes, from which the others differ in a few fields.
    pub(crate) fn llama(
        [
            layers,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            vocabulary,
        ]: [usize; 7],
    ) -> Self {
        Self {
            layers: vec![LayerShape::default(); layers.min(MAX_LAYERS + 1)],
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            vocabulary,
            context: 8192,
            norm_epsilon: 1e-5,
            activation: Activation::Silu,
            scales: Scales {
                embedding: 1.0,
                attention: (head_dim as f32).sqrt().recip(),
                residual: 1.0,
                logits: 1.0,
            },
            ropes: vec![Rope::unscaled(10_000.0, head_dim)],
            stop_tokens: Vec::new(),
        }
    }

    pub(crate) fn checked(mut self) -> Result<Self, String> {
        let Scales {
            embedding,
            attention,
            residual,
            logits,
        } = self.scales;
        let of_rope = self
            .ropes
            .iter()
            .flat_map(|rope| rope.frequencies.iter().chain([&rope.magnitude]));
        if !of_rope
            .chain(&[embedding, attention, residual, logits])
            .all(|number| number.is_finite() && *number > 0.0)
            || self.norm_epsilon < 0.0
        {
            return Err("a multiplier, a RoPE factor or the norms' epsilon is zero or negative, which cannot be right".to_owned());
        } else if self.layers.len() > MAX_LAYERS {
            return Err(format!(
                "the number of layers is over {MAX_LAYERS}, which cannot be right"
            ));
        }

        let of_experts = self
            .layers
            .iter()
            .flat_map(|layer| layer.experts)
            .flat_map(|experts| {
                let used = if experts.used <= experts.count {
                    experts.used
                } else {
                    0
                };
                [
                    ("number of experts", experts.count, 1),
                    ("number of experts used", used, 1),
                    ("experts' size", experts.intermediate, BLOCK_COLUMNS),
                ]
            });

        let windows = self
            .layers
            .iter()
            .filter_map(|layer| Some(("sliding window", layer.window?, 1)));
        let sizes = [
            ("number of layers", self.layers.len(), 1),
            ("number of key-value heads", self.kv_heads, 1),
            ("number of heads", self.heads, self.kv_heads),
            ("head size", self.head_dim, BLOCK_TOKENS),
            ("hidden size", self.hidden, BLOCK_COLUMNS),
            ("intermediate size", self.intermediate, BLOCK_COLUMNS),
            (
                "size of all heads",
                self.heads.saturating_mul(self.head_dim),
                BLOCK_COLUMNS,
            ),
            ("vocabulary", self.vocabulary, 1),
            ("context length", self.context, 1),
        ];

        for (name, size, multiple) in sizes.into_iter().chain(of_experts).chain(windows) {
            if !(1..=MAX_DIMENSION).contains(&size) {
                return Err(format!("the {name} is {size}, which cannot be right"));
            } else if !size.is_multiple_of(multiple) {
                return Err(format!(
                    "the {name} is {size}; the bundled engine needs a multiple of {multiple}"
                ));
            }
        }
        self.stop_tokens
            .retain(|&token| (token as usize) < self.vocabulary);
        Ok(self)
    }

    /// How many numbers a token leaves in the KV cache.
    pub(crate) fn cached_values(&self) -> usize {
        2 * self.layers.len() * self.kv_heads * self.head_dim
    }
}
