//! The Llama decoder, with Qwen2's biases and Qwen3's head norms where the weights have them.

use candle_core::Error;

use super::Model;
use crate::Result;
use crate::compute::Compute;
use crate::sample::Logits;
use crate::shape::{Chunk, Shape};
use crate::weights::{Checkpoint, Name, Role, Weights};

/// Projections of one input, stacked so that they are one multiplication.
struct Linear<C: Compute> {
    /// More than one only where the projections are quantized differently.
    parts: Vec<C::Matrix>,
    bias: Option<C::Rows>,
}

struct Layer<C: Compute> {
    attention_norm: C::Rows,
    query_key_value: Linear<C>,
    head_norms: Option<[C::Rows; 2]>,
    cache: C::Cache,
    attention_out: Linear<C>,
    mlp_norm: C::Rows,
    gate_up: Linear<C>,
    down: Linear<C>,
}

pub(crate) struct Decoder<C: Compute> {
    on: C,
    shape: Shape,
    embedding: [C::Matrix; 1],
    layers: Vec<Layer<C>>,
    final_norm: C::Rows,
    /// `None` where the embedding serves as the head too.
    head: Option<[C::Matrix; 1]>,
    /// Before the last layer's MLP, which only the rows that become logits need.
    last_pass: Option<C::Rows>,
}

impl<C: Compute> Linear<C> {
    fn load(on: &C, checkpoint: &Checkpoint, names: &[Name]) -> Result<Self> {
        let parts = Weights::stack(names.iter().map(|&name| checkpoint.matrix(name)).collect::<Result<_>>()?);
        let biases = || names.iter().map(|name| checkpoint.vector(name.bias())).collect::<Result<Vec<_>>>();
        Ok(Self {
            parts: parts.iter().map(|part| on.matrix(part)).collect::<Result<_>>()?,
            bias: checkpoint.has(names[0].bias()).then(|| on.vector(biases()?.concat())).transpose()?,
        })
    }

    fn apply(&self, on: &C, input: &C::Rows) -> Result<C::Rows> {
        self.bias.iter().try_fold(on.multiply(&self.parts, input)?, |product, bias| on.add(product, bias))
    }
}

impl<C: Compute> Layer<C> {
    fn load(on: &C, checkpoint: &Checkpoint, layer: usize, blocks: usize) -> Result<Self> {
        let vector = |role: Role| on.vector(checkpoint.vector(role.of(layer))?);
        let linear = |roles: &[Role]| {
            Linear::load(on, checkpoint, &Vec::from_iter(roles.iter().map(|role| role.of(layer))))
        };
        Ok(Self {
            attention_norm: vector(Role::AttentionNorm)?,
            query_key_value: linear(&[Role::Query, Role::Key, Role::Value])?,
            head_norms: match checkpoint.has(Role::QueryNorm.of(layer)) {
                true => Some([vector(Role::QueryNorm)?, vector(Role::KeyNorm)?]),
                false => None,
            },
            cache: on.cache(&checkpoint.shape, blocks)?,
            attention_out: linear(&[Role::AttentionOut])?,
            mlp_norm: vector(Role::MlpNorm)?,
            gate_up: linear(&[Role::Gate, Role::Up])?,
            down: linear(&[Role::Down])?,
        })
    }

    fn attend(&mut self, on: &C, shape: &Shape, layout: &C::Layout<'_>, hidden: C::Rows) -> Result<C::Rows> {
        let normed = on.normalize(&hidden, &self.attention_norm, shape.norm_epsilon)?;
        let projected = self.query_key_value.apply(on, &normed)?;
        let attended = on.attend(shape, projected, self.head_norms.as_ref(), layout, &mut self.cache)?;
        on.add(hidden, &self.attention_out.apply(on, &attended)?)
    }

    fn feed_forward(&self, on: &C, shape: &Shape, hidden: C::Rows) -> Result<C::Rows> {
        let normed = on.normalize(&hidden, &self.mlp_norm, shape.norm_epsilon)?;
        let gated = on.gate(&self.gate_up.apply(on, &normed)?)?;
        on.add(hidden, &self.down.apply(on, &gated)?)
    }
}

impl<C: Compute> Decoder<C> {
    /// `blocks` is the size of the KV cache.
    pub(crate) fn load(on: C, checkpoint: &Checkpoint, blocks: usize) -> Result<Self> {
        let matrix = |role: Role| Ok::<_, Error>([on.matrix(&checkpoint.matrix(role.of(0))?)?]);
        let layer = |layer| Layer::load(&on, checkpoint, layer, blocks);
        Ok(Self {
            // The largest go first, while there is room for their second copy.
            embedding: matrix(Role::Embedding)?,
            head: checkpoint.has_own_head.then(|| matrix(Role::Head)).transpose()?,
            layers: (0..checkpoint.shape.layers).map(layer).collect::<Result<_>>()?,
            final_norm: on.vector(checkpoint.vector(Role::FinalNorm.of(0))?)?,
            shape: checkpoint.shape.clone(),
            last_pass: None,
            on,
        })
    }
}

impl<C: Compute> Model for Decoder<C> {
    fn forward(&mut self, chunks: &[Chunk]) -> Result<()> {
        let (on, shape) = (&self.on, &self.shape);
        let tokens: Vec<u32> = chunks.iter().flat_map(|chunk| chunk.tokens).copied().collect();
        let layout = on.lay_out(shape, chunks)?;
        let mut hidden = on.look_up(&self.embedding[0], &tokens)?;
        for (number, layer) in (1..).zip(&mut self.layers) {
            hidden = layer.attend(on, shape, &layout, hidden)?;
            if number < shape.layers {
                hidden = layer.feed_forward(on, shape, hidden)?;
            }
        }
        self.last_pass = Some(hidden);
        Ok(())
    }

    fn logits(&self, rows: &[u32]) -> Result<Logits> {
        let hidden = self.last_pass.as_ref().ok_or_else(|| Error::msg("no pass has been run"))?;
        let (on, shape) = (&self.on, &self.shape);
        let hidden = self.layers[shape.layers - 1].feed_forward(on, shape, on.select(hidden, rows)?)?;
        let normed = on.normalize(&hidden, &self.final_norm, shape.norm_epsilon)?;
        on.logits(on.multiply(self.head.as_ref().unwrap_or(&self.embedding), &normed)?)
    }
}
