//! The decoder. One pass takes new tokens of several sequences, each at its own position.

use std::path::PathBuf;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope_thd;

use crate::Dtype;
use crate::config::ModelShape;

/// A cache grows by this many positions at a time.
const CACHE_STEP: usize = 256;

/// One sequence's keys and values, per layer, as (head, position, dimension).
pub(crate) struct Cache(Vec<KvCache>);

impl Cache {
    pub(crate) fn len(&self) -> usize {
        self.0.first().map_or(0, KvCache::current_seq_len)
    }
}

/// The tokens that one sequence adds in this pass.
pub(crate) struct Slice<'a> {
    pub(crate) tokens: &'a [u32],
    pub(crate) cache: &'a mut Cache,
}

struct Layer {
    attention_norm: Tensor,
    /// The three projections stacked, so that they are one multiplication.
    query_key_value: QMatMul,
    attention_out: QMatMul,
    mlp_norm: Tensor,
    gate_up: QMatMul,
    down: QMatMul,
}

pub(crate) struct Model {
    shape: Arc<ModelShape>,
    device: Device,
    embedding: Tensor,
    layers: Vec<Layer>,
    final_norm: Tensor,
    head: QMatMul,
    rope_frequencies: Tensor,
}

impl Model {
    pub(crate) fn load(
        paths: &[PathBuf],
        shape: Arc<ModelShape>,
        dtype: Dtype,
        device: Device,
    ) -> Result<Self> {
        // SAFETY: the map is dropped when loading ends. As with any memory map, the files must not
        // be changed meanwhile.
        let weights = unsafe { VarBuilder::from_mmaped_safetensors(paths, DType::F32, &device)? };
        Self::from_weights(&weights, shape, dtype)
    }

    fn from_weights(weights: &VarBuilder, shape: Arc<ModelShape>, dtype: Dtype) -> Result<Self> {
        let (hidden, inner) = (shape.hidden_size, shape.intermediate_size);
        let (queries, keys) =
            (shape.num_attention_heads * shape.head_dim(), shape.kv_heads() * shape.head_dim());
        let linear = |matrix: Tensor| match dtype {
            Dtype::F32 => Ok(QMatMul::Tensor(matrix)),
            Dtype::Q8_0 => QMatMul::from_qtensor(QTensor::quantize(&matrix, GgmlDType::Q8_0)?),
        };
        let layer = |index: usize| {
            let weights = weights.pp(format!("model.layers.{index}"));
            let stacked = |columns: usize, parts: &[(&str, usize)]| {
                let parts = parts
                    .iter()
                    .map(|(name, rows)| weights.get((*rows, columns), &format!("{name}_proj.weight")));
                linear(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
            };
            Ok(Layer {
                attention_norm: weights.get(hidden, "input_layernorm.weight")?,
                query_key_value: stacked(
                    hidden,
                    &[("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)],
                )?,
                attention_out: stacked(queries, &[("self_attn.o", hidden)])?,
                mlp_norm: weights.get(hidden, "post_attention_layernorm.weight")?,
                gate_up: stacked(hidden, &[("mlp.gate", inner), ("mlp.up", inner)])?,
                down: stacked(inner, &[("mlp.down", hidden)])?,
            })
        };
        let embedding = weights.get((shape.vocab_size, hidden), "model.embed_tokens.weight")?;
        let head = match shape.tie_word_embeddings {
            true => embedding.clone(),
            false => weights.get((shape.vocab_size, hidden), "lm_head.weight")?,
        };
        Ok(Self {
            layers: (0..shape.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_norm: weights.get(hidden, "model.norm.weight")?,
            head: linear(head)?,
            rope_frequencies: Tensor::new(shape.rope_frequencies(), weights.device())?.unsqueeze(0)?,
            device: weights.device().clone(),
            embedding,
            shape,
        })
    }

    pub(crate) fn new_cache(&self) -> Cache {
        Cache(self.layers.iter().map(|_| KvCache::new(1, CACHE_STEP)).collect())
    }

    /// The logits that follow each slice's last token.
    pub(crate) fn forward(&self, slices: &mut [Slice]) -> Result<Vec<Vec<f32>>> {
        let (eps, inner) = (self.shape.rms_norm_eps, self.shape.intermediate_size);
        let tokens: Vec<u32> = slices.iter().flat_map(|slice| slice.tokens).copied().collect();
        let positions = slices.iter().flat_map(|slice| (slice.cache.len()..).take(slice.tokens.len()));
        let positions = Tensor::from_iter(positions.map(|position| position as f32), &self.device)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&self.rope_frequencies)?;
        let rotation = (angles.cos()?, angles.sin()?);
        let masks = slices.iter().map(|slice| self.causal_mask(slice)).collect::<Result<Vec<_>>>()?;

        let mut hidden = self.embedding.index_select(&Tensor::new(tokens, &self.device)?, 0)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let projected = layer.query_key_value.forward(&rms_norm(&hidden, &layer.attention_norm, eps)?)?;
            let attended = self.attend(&projected, &rotation, index, slices, &masks)?;
            hidden = (hidden + layer.attention_out.forward(&attended)?)?;
            let gate_up = layer.gate_up.forward(&rms_norm(&hidden, &layer.mlp_norm, eps)?)?;
            let gated =
                (gate_up.narrow(1, 0, inner)?.silu()? * gate_up.narrow(1, inner, inner)?.contiguous()?)?;
            hidden = (hidden + layer.down.forward(&gated)?)?;
        }
        let last_rows = slices.iter().scan(0, |end, slice| {
            *end += slice.tokens.len() as u32;
            Some(*end - 1)
        });
        let last = hidden.index_select(&Tensor::from_iter(last_rows, &self.device)?, 0)?;
        self.head.forward(&rms_norm(&last, &self.final_norm, eps)?)?.to_vec2()
    }

    fn attend(
        &self,
        projected: &Tensor,
        (cos, sin): &(Tensor, Tensor),
        layer: usize,
        slices: &mut [Slice],
        masks: &[Option<Tensor>],
    ) -> Result<Tensor> {
        let (heads, kv_heads, dim) =
            (self.shape.num_attention_heads, self.shape.kv_heads(), self.shape.head_dim());
        let projected = projected.reshape(((), heads + 2 * kv_heads, dim))?;
        let rotated =
            rope_thd(&projected.narrow(1, 0, heads + kv_heads)?.contiguous()?.unsqueeze(0)?, cos, sin)?
                .squeeze(0)?;
        let mut start = 0;
        let outputs = slices.iter_mut().zip(masks).map(|(slice, mask)| {
            let count = slice.tokens.len();
            let by_head = |all: &Tensor, first, heads| {
                all.narrow(0, start, count)?.narrow(1, first, heads)?.transpose(0, 1)?.contiguous()
            };
            let new = (by_head(&rotated, heads, kv_heads)?, by_head(&projected, heads + kv_heads, kv_heads)?);
            let (keys, values) = slice.cache.0[layer].append(&new.0, &new.1)?;
            // The query heads that share a key head become rows of one matrix, so keys are not repeated.
            let queries =
                (by_head(&rotated, 0, heads)? * (dim as f64).powf(-0.5))?.reshape((kv_heads, (), dim))?;
            let mut scores = queries.matmul(&keys.t()?)?;
            if let Some(mask) = mask {
                scores = scores.reshape((heads, count, ()))?.broadcast_add(mask)?.reshape(scores.shape())?;
            }
            start += count;
            softmax_last_dim(&scores)?
                .matmul(&values)?
                .reshape((heads, count, dim))?
                .transpose(0, 1)?
                .flatten_from(D::Minus2)
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }

    /// A single new token may see everything.
    fn causal_mask(&self, slice: &Slice) -> Result<Option<Tensor>> {
        let (past, count) = (slice.cache.len(), slice.tokens.len());
        let row = |row: usize| {
            (0..past + count).map(move |column| if column > past + row { f32::NEG_INFINITY } else { 0.0 })
        };
        let mask =
            || Tensor::from_iter((0..count).flat_map(row), &self.device)?.reshape((count, past + count));
        (count > 1).then(mask).transpose()
    }
}

#[cfg(test)]
mod tests {
    use candle_nn::var_builder::SimpleBackend;
    use rand::{Rng, SeedableRng};
    use serde_json::json;

    use super::*;

    struct Seeded;

    impl SimpleBackend for Seeded {
        fn get(
            &self,
            shape: candle_core::Shape,
            name: &str,
            _: candle_nn::Init,
            _: DType,
            device: &Device,
        ) -> Result<Tensor> {
            let mut rng = rand::rngs::StdRng::seed_from_u64(
                name.bytes().fold(0, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into())),
            );
            let range = if name.contains("norm") { 0.5f32..1.5 } else { -0.2..0.2 };
            Tensor::from_iter((0..shape.elem_count()).map(|_| rng.random_range(range.clone())), device)?
                .reshape(shape)
        }

        fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
            candle_core::bail!("{name} needs a shape")
        }

        fn contains_tensor(&self, _: &str) -> bool {
            true
        }
    }

    fn model(dtype: Dtype) -> Model {
        let shape = json!({
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "vocab_size": 100, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
        });
        let weights = VarBuilder::from_backend(Box::new(Seeded), DType::F32, Device::Cpu);
        Model::from_weights(&weights, Arc::new(serde_json::from_value(shape).unwrap()), dtype).unwrap()
    }

    fn in_one_pass(model: &Model, tokens: &[u32]) -> Vec<f32> {
        model.forward(&mut [Slice { tokens, cache: &mut model.new_cache() }]).unwrap().remove(0)
    }

    fn distance(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    }

    #[test]
    fn logits_are_the_same_alone_in_pieces_and_in_a_batch() {
        let model = model(Dtype::F32);
        let long: Vec<u32> = (0..CACHE_STEP as u32 + 9).map(|at| at * 7 % 100).collect();
        let short = [3, 1, 4];
        let (mut first, mut second) = (model.new_cache(), model.new_cache());
        model.forward(&mut [Slice { tokens: &long[..200], cache: &mut first }]).unwrap();
        model
            .forward(&mut [
                Slice { tokens: &short[..2], cache: &mut second },
                Slice { tokens: &long[200..long.len() - 1], cache: &mut first },
            ])
            .unwrap();
        let batched = model
            .forward(&mut [
                Slice { tokens: &long[long.len() - 1..], cache: &mut first },
                Slice { tokens: &short[2..], cache: &mut second },
            ])
            .unwrap();
        assert!(distance(&batched[0], &in_one_pass(&model, &long)) < 1e-4);
        assert!(distance(&batched[1], &in_one_pass(&model, &short)) < 1e-4);
        assert!(distance(&batched[0], &batched[1]) > 0.1);
    }

    #[test]
    fn q8_0_is_near_f32_but_not_the_same() {
        let [exact, quantized] =
            [Dtype::F32, Dtype::Q8_0].map(|dtype| in_one_pass(&model(dtype), &[5, 9, 2, 6]));
        assert!((1e-5..0.15).contains(&distance(&exact, &quantized)));
    }
}
