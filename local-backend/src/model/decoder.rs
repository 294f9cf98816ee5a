//! The Llama decoder, with whatever biases, norms, windows and experts each layer's shape and weights add.

use candle_core::Error;

use super::Model;
use super::mlp::{Linear, Mlp};
use crate::Result;
use crate::compute::Compute;
use crate::sample::Logits;
use crate::shape::{Chunk, LayerShape, Shape};
use crate::weights::{Checkpoint, Role};

struct Layer<C: Compute> {
    attention_norm: C::Rows,
    query_key_value: Linear<C>,
    head_norms: Option<[C::Rows; 2]>,
    cache: C::Cache,
    attention_out: Linear<C>,
    mlp_norm: C::Rows,
    mlp: Mlp<C>,
    /// After attention, and after the MLP.
    post_norms: Option<[C::Rows; 2]>,
    shape: LayerShape,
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

impl<C: Compute> Layer<C> {
    fn load(on: &C, checkpoint: &Checkpoint, layer: usize, blocks: usize) -> Result<Self> {
        let vector = |role: Role| on.vector(checkpoint.vector(role.of(layer))?);
        let linear = |roles: &[Role]| {
            Linear::load(
                on,
                checkpoint,
                &roles.iter().map(|role| role.of(layer)).collect::<Vec<_>>(),
            )
        };
        Ok(Self {
            attention_norm: vector(Role::AttentionNorm)?,
            query_key_value: linear(&[Role::Query, Role::Key, Role::Value])?,
            head_norms: if checkpoint.has(Role::QueryNorm.of(layer)) {
                Some([vector(Role::QueryNorm)?, vector(Role::KeyNorm)?])
            } else {
                None
            },
            cache: on.cache(&checkpoint.shape, blocks)?,
            attention_out: linear(&[Role::AttentionOut])?,
            mlp_norm: vector(Role::MlpNorm)?,
            mlp: Mlp::load(on, checkpoint, layer)?,
            post_norms: if checkpoint.shape.layers[layer].has_post_norms {
                Some([vector(Role::PostAttentionNorm)?, vector(Role::PostMlpNorm)?])
            } else {
                None
            },
            shape: checkpoint.shape.layers[layer],
        })
    }

    fn attend(
        &mut self,
        on: &C,
        shape: &Shape,
        layout: &C::Layout<'_>,
        hidden: C::Rows,
    ) -> Result<C::Rows> {
        let normed = on.normalize(&hidden, &self.attention_norm, shape.norm_epsilon)?;
        let projected = self.query_key_value.apply(on, &normed)?;
        let attended = on.attend(
            (shape, &self.shape),
            projected,
            self.head_norms.as_ref(),
            layout,
            &mut self.cache,
        )?;

        self.add_back(
            on,
            shape,
            hidden,
            self.attention_out.apply(on, &attended)?,
            0,
        )
    }

    fn feed_forward(&self, on: &C, shape: &Shape, hidden: C::Rows) -> Result<C::Rows> {
        let normed = on.normalize(&hidden, &self.mlp_norm, shape.norm_epsilon)?;
        self.add_back(on, shape, hidden, self.mlp.apply(on, &normed)?, 1)
    }

    fn add_back(
        &self,
        on: &C,
        shape: &Shape,
        hidden: C::Rows,
        mut change: C::Rows,
        post_norm: usize,
    ) -> Result<C::Rows> {
        if let Some(norms) = &self.post_norms {
            change = on.normalize(&change, &norms[post_norm], shape.norm_epsilon)?;
        }
        on.add(hidden, &scaled(on, change, shape.scales.residual)?)
    }
}

fn scaled<C: Compute>(on: &C, rows: C::Rows, factor: f32) -> Result<C::Rows> {
    if factor == 1.0 {
        Ok(rows)
    } else {
        on.scale(rows, factor)
    }
}

impl<C: Compute> Decoder<C> {
    /// `blocks` is the size of the KV cache.
    pub(crate) fn load(on: C, checkpoint: &Checkpoint, blocks: usize) -> Result<Self> {
        let matrix = |role: Role| Ok::<_, Error>([on.matrix(&checkpoint.matrix(role.of(0))?)?]);
        let layer = |layer| Layer::load(&on, checkpoint, layer, blocks);
        let decoder = Self {
            // The largest go first, while there is room for their second copy.
            embedding: matrix(Role::Embedding)?,
            head: checkpoint
                .has_own_head
                .then(|| matrix(Role::Head))
                .transpose()?,
            layers: (0..checkpoint.shape.layers.len())
                .map(layer)
                .collect::<Result<_>>()?,
            final_norm: on.vector(checkpoint.vector(Role::FinalNorm.of(0))?)?,
            shape: checkpoint.shape.clone(),
            last_pass: None,
            on,
        };
        checkpoint.check_all_are_used()?;
        Ok(decoder)
    }
}

impl<C: Compute> Model for Decoder<C> {
    fn forward(&mut self, chunks: &[Chunk]) -> Result<()> {
        let on = &self.on;
        let shape = &self.shape;
        let tokens: Vec<u32> = chunks
            .iter()
            .flat_map(|chunk| chunk.tokens)
            .copied()
            .collect();
        let layout = on.lay_out(shape, chunks)?;
        let mut hidden = scaled(
            on,
            on.look_up(&self.embedding[0], &tokens)?,
            shape.scales.embedding,
        )?;
        for (number, layer) in (1..).zip(&mut self.layers) {
            hidden = layer.attend(on, shape, &layout, hidden)?;
            if number < shape.layers.len() {
                hidden = layer.feed_forward(on, shape, hidden)?;
            }
        }
        self.last_pass = Some(hidden);
        Ok(())
    }

    fn logits(&self, rows: &[u32]) -> Result<Logits> {
        let hidden = self
            .last_pass
            .as_ref()
            .ok_or_else(|| Error::msg("no pass has been run"))?;
        let on = &self.on;
        let shape = &self.shape;
        let hidden =
            self.layers[self.layers.len() - 1].feed_forward(on, shape, on.select(hidden, rows)?)?;
        let normed = scaled(
            on,
            on.normalize(&hidden, &self.final_norm, shape.norm_epsilon)?,
            shape.scales.logits,
        )?;
        on.logits(on.multiply(self.head.as_ref().unwrap_or(&self.embedding), &normed)?)
    }
}
