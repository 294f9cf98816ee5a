//! Paged attention from tensor operations: gather each sequence's keys, and multiply in batches.

use candle_core::{DType, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope_thd;

use super::Tensors;
use crate::Result;
use crate::shape::{BLOCK_TOKENS, Chunk, Shape};

/// Sequences are padded to the longest of their batch. This bounds the padded positions in one.
const MAX_BATCH_POSITIONS: usize = 1 << 17;

/// One layer's keys and values, a row for each slot and head.
pub(crate) struct Cache([Tensor; 2]);

pub(crate) struct Layout {
    cosines: Tensor,
    sines: Tensor,
    /// The cache row of each number in the new keys.
    targets: Tensor,
    batches: Vec<Batch>,
}

/// Neighbouring chunks with the same number of new tokens: most often, all that are decoding.
struct Batch {
    sequences: usize,
    new_tokens: usize,
    /// Cache rows, by sequence, head and position.
    sources: Tensor,
    /// Added to the scores: minus infinity for the future and for padding.
    mask: Tensor,
}

fn cache_row(shape: &Shape, chunk: &Chunk, position: usize, head: usize) -> u32 {
    let slot = chunk.blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS;
    (slot * shape.kv_heads + head) as u32
}

impl Layout {
    pub(super) fn new(on: &Tensors, shape: &Shape, chunks: &[Chunk]) -> Result<Self> {
        let angles =
            Tensor::from_iter(shape.angles(chunks), &on.device)?.reshape(((), shape.head_dim / 2))?;
        let targets = chunks.iter().flat_map(|chunk| {
            let heads =
                move |position| (0..shape.kv_heads).map(move |head| cache_row(shape, chunk, position, head));
            chunk.positions().flat_map(heads)
        });
        let targets = Tensor::from_iter(targets, &on.device)?;
        let batches = chunks.chunk_by(|a, b| a.tokens.len() == b.tokens.len()).flat_map(|alike| {
            alike
                .chunks((MAX_BATCH_POSITIONS / longest(alike)).max(1))
                .map(|batch| Batch::new(on, shape, batch))
        });
        Ok(Self {
            cosines: angles.cos()?.to_dtype(on.dtype)?,
            sines: angles.sin()?.to_dtype(on.dtype)?,
            targets: targets
                .unsqueeze(1)?
                .broadcast_as((targets.elem_count(), shape.head_dim))?
                .contiguous()?,
            batches: batches.collect::<Result<_>>()?,
        })
    }
}

fn longest(chunks: &[Chunk]) -> usize {
    chunks.iter().map(|chunk| chunk.positions().end).max().unwrap_or(1)
}

impl Batch {
    fn new(on: &Tensors, shape: &Shape, chunks: &[Chunk]) -> Result<Self> {
        let (length, new_tokens) = (longest(chunks), chunks[0].tokens.len());
        let (mut sources, mut mask) = (Vec::new(), Vec::new());
        for chunk in chunks {
            // Padding repeats the last position, because an unwritten slot could hold anything.
            let last = chunk.positions().end - 1;
            for head in 0..shape.kv_heads {
                sources.extend((0..length).map(|position| cache_row(shape, chunk, position.min(last), head)));
            }
            for visible in chunk.positions().map(|position| shape.visible_from(position)) {
                mask.extend(
                    (0..length).map(|at| if visible.contains(&at) { 0.0 } else { f32::NEG_INFINITY }),
                );
            }
        }
        Ok(Self {
            sequences: chunks.len(),
            new_tokens,
            sources: Tensor::new(sources, &on.device)?,
            mask: Tensor::from_vec(mask, (chunks.len(), 1, new_tokens, length), &on.device)?,
        })
    }

    fn attend(&self, shape: &Shape, queries: &Tensor, Cache([keys, values]): &Cache) -> Result<Tensor> {
        let by_key_head = (self.sequences, shape.kv_heads, (), shape.head_dim);
        let gather = |cache: &Tensor| cache.index_select(&self.sources, 0)?.reshape(by_key_head);
        // The query heads that share a key head become rows of one matrix, so keys are not repeated.
        let queries = queries.reshape((self.sequences, self.new_tokens, shape.heads, ()))?.transpose(1, 2)?;
        let scores = queries.reshape(by_key_head)?.matmul(&gather(keys)?.t()?)?;
        let by_head = (self.sequences, shape.heads, self.new_tokens, ());
        let masked = scores.to_dtype(DType::F32)?.reshape(by_head)?.broadcast_add(&self.mask)?;
        let weights = softmax_last_dim(&masked)?.to_dtype(scores.dtype())?.reshape(scores.shape())?;
        let attended = weights.matmul(&gather(values)?)?.reshape(by_head)?;
        attended.transpose(1, 2)?.reshape(((), shape.heads * shape.head_dim))
    }
}

impl Cache {
    pub(super) fn new(on: &Tensors, shape: &Shape, blocks: usize) -> Result<Self> {
        let zeros =
            || Tensor::zeros((blocks * BLOCK_TOKENS * shape.kv_heads, shape.head_dim), on.dtype, &on.device);
        Ok(Self([zeros()?, zeros()?]))
    }

    pub(super) fn attend(
        &mut self,
        shape: &Shape,
        projected: &Tensor,
        head_norms: Option<&[Tensor; 2]>,
        layout: &Layout,
    ) -> Result<Tensor> {
        let Shape { heads, kv_heads, head_dim, .. } = *shape;
        let projected = projected.reshape((1, (), heads + 2 * kv_heads, head_dim))?;
        let rotated = |first, count, norm: usize| {
            let mut part = projected.narrow(2, first, count)?.contiguous()?;
            if let Some(norms) = head_norms {
                part = rms_norm(&part, &norms[norm], shape.norm_epsilon)?;
            }
            rope_thd(&part, &layout.cosines, &layout.sines)
        };
        let new = [rotated(heads, kv_heads, 1)?, projected.narrow(2, heads + kv_heads, kv_heads)?];
        for (cache, new) in self.0.iter().zip(new) {
            cache.scatter_set(&layout.targets, &new.reshape(((), head_dim))?, 0)?;
        }
        let (queries, mut start) = ((rotated(0, heads, 0)? / (head_dim as f64).sqrt())?, 0);
        let outputs = layout.batches.iter().map(|batch| {
            let count = batch.sequences * batch.new_tokens;
            start += count;
            batch.attend(shape, &queries.narrow(1, start - count, count)?, self)
        });
        Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)
    }
}
