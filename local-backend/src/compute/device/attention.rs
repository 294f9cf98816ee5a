//! Paged attention from tensor operations, where our kernels cannot serve. It gathers each sequence's
//! keys, and multiplies in batches of a bounded size.

use std::ops::Range;

use candle_core::{DType, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope_thd;

use super::Tensors;
use crate::Result;
use crate::shape::{BLOCK_TOKENS, Chunk, LayerShape, Shape};

/// The most scores, and the most gathered numbers, in a batch of more than one token. Tests split sooner.
const MAX_BATCH_NUMBERS: usize = if cfg!(test) { 1 << 13 } else { 1 << 25 };

/// One layer's keys and values, a row for each slot and head.
pub(crate) struct Cache(pub(super) [Tensor; 2]);

/// Which rows of the cache a pass writes and reads.
pub(crate) struct Gathering {
    /// The cosines and the sines of each RoPE.
    turns: Vec<[Tensor; 2]>,
    /// The cache row of each number in the new keys.
    targets: Tensor,
    batches: Vec<Batch>,
}

/// Some new tokens of one sequence.
type Piece<'a> = (&'a Chunk<'a>, Range<usize>);

/// Neighbouring pieces with the same number of new tokens: most often, all that are decoding.
struct Batch {
    /// Cache rows, by sequence, head and position.
    sources: Tensor,
    /// Of the new tokens, by sequence.
    positions: Tensor,
    length: usize,
}

fn cache_row(shape: &Shape, chunk: &Chunk, position: usize, head: usize) -> u32 {
    let slot =
        chunk.blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS;
    (slot * shape.kv_heads + head) as u32
}

impl Gathering {
    pub(super) fn new(on: &Tensors, shape: &Shape, chunks: &[Chunk]) -> Result<Self> {
        let table = |values: Vec<f32>| {
            Tensor::from_vec(values, ((), shape.head_dim / 2), &on.device)?.to_dtype(on.dtype)
        };
        let turns = shape.ropes.iter().map(|rope| {
            let [cosines, sines] = rope.turns(chunks).map(table);
            Ok([cosines?, sines?])
        });
        let targets = chunks.iter().flat_map(|chunk| {
            let heads = move |position| {
                (0..shape.kv_heads).map(move |head| cache_row(shape, chunk, position, head))
            };
            chunk.positions().flat_map(heads)
        });

        let targets = Tensor::from_iter(targets, &on.device)?;
        Ok(Self {
            turns: turns.collect::<Result<_>>()?,
            targets: targets
                .unsqueeze(1)?
                .broadcast_as((targets.elem_count(), shape.head_dim))?
                .contiguous()?,
            batches: batches(on, shape, chunks)?,
        })
    }
}

/// Cuts the chunks into pieces, and joins pieces of one length, so that no batch needs too much memory.
fn batches(on: &Tensors, shape: &Shape, chunks: &[Chunk]) -> Result<Vec<Batch>> {
    let mut pieces = Vec::new();
    for chunk in chunks {
        let Range { start, end } = chunk.positions();
        let most_tokens = (MAX_BATCH_NUMBERS / (end * shape.heads)).max(1);
        for first in (start..end).step_by(most_tokens) {
            pieces.push((chunk, first..end.min(first + most_tokens)));
        }
    }

    let mut batches = Vec::new();
    for alike in pieces.chunk_by(|(_, first), (_, second)| first.len() == second.len()) {
        let (_, positions) = &alike[0];
        let scores_per_position = positions.len() * shape.heads;
        let numbers_per_piece =
            longest(alike) * scores_per_position.max(shape.kv_heads * shape.head_dim);
        for batch in alike.chunks((MAX_BATCH_NUMBERS / numbers_per_piece).max(1)) {
            batches.push(Batch::new(on, shape, batch)?);
        }
    }
    Ok(batches)
}

fn longest(pieces: &[Piece]) -> usize {
    pieces
        .iter()
        .map(|(_, positions)| positions.end)
        .max()
        .unwrap_or(1)
}

impl Batch {
    fn new(on: &Tensors, shape: &Shape, pieces: &[Piece]) -> Result<Self> {
        let length = longest(pieces);
        let mut sources = Vec::new();
        for (chunk, positions) in pieces {
            // Padding repeats the last position, because an unwritten slot could hold anything.
            for head in 0..shape.kv_heads {
                sources.extend((0..length).map(|position| {
                    cache_row(shape, chunk, position.min(positions.end - 1), head)
                }));
            }
        }

        let positions: Vec<_> = pieces
            .iter()
            .flat_map(|(_, positions)| positions.clone().map(|position| position as f32))
            .collect();
        let positions = Tensor::from_vec(positions, (pieces.len(), 1, (), 1), &on.device)?;
        Ok(Self {
            sources: Tensor::new(sources, &on.device)?,
            positions,
            length,
        })
    }

    /// Added to the scores: far below any for the future, for padding, and for what a window has left behind.
    fn mask(&self, layer: &LayerShape) -> Result<Tensor> {
        let back = self.positions.broadcast_sub(
            &Tensor::arange(0, self.length as u32, self.positions.device())?
                .to_dtype(DType::F32)?,
        )?;
        let is_hidden = back.lt(0.0)?.maximum(
            &back.ge(layer
                .window
                .map_or(f64::from(f32::MAX), |window| window as f64))?,
        )?;
        is_hidden.to_dtype(DType::F32)? * -1e30
    }

    fn attend(
        &self,
        shape: &Shape,
        layer: &LayerShape,
        queries: &Tensor,
        Cache([keys, values]): &Cache,
    ) -> Result<Tensor> {
        let (sequences, _, new_tokens, _) = self.positions.dims4()?;
        let by_key_head = (sequences, shape.kv_heads, (), shape.head_dim);
        let gather = |cache: &Tensor| cache.index_select(&self.sources, 0)?.reshape(by_key_head);
        // The query heads that share a key head become rows of one matrix, so keys are not repeated.
        let queries = queries
            .reshape((sequences, new_tokens, shape.heads, ()))?
            .transpose(1, 2)?;
        let scores = queries.reshape(by_key_head)?.matmul(&gather(keys)?.t()?)?;
        let by_head = (sequences, shape.heads, new_tokens, ());
        let masked = scores
            .to_dtype(DType::F32)?
            .reshape(by_head)?
            .broadcast_add(&self.mask(layer)?)?;
        let weights = softmax_last_dim(&masked)?
            .to_dtype(scores.dtype())?
            .reshape(scores.shape())?;
        let attended = weights.matmul(&gather(values)?)?.reshape(by_head)?;
        attended
            .transpose(1, 2)?
            .reshape(((), shape.heads * shape.head_dim))
    }
}

impl Cache {
    pub(super) fn new(on: &Tensors, shape: &Shape, blocks: usize) -> Result<Self> {
        let zeros = || {
            Tensor::zeros(
                (blocks * BLOCK_TOKENS * shape.kv_heads, shape.head_dim),
                on.dtype,
                &on.device,
            )
        };
        Ok(Self([zeros()?, zeros()?]))
    }

    pub(super) fn attend(
        &mut self,
        shape: &Shape,
        layer: &LayerShape,
        projected: &Tensor,
        head_norms: Option<&[Tensor; 2]>,
        layout: &Gathering,
    ) -> Result<Tensor> {
        let Shape {
            heads,
            kv_heads,
            head_dim,
            ..
        } = shape;
        let [cosines, sines] = &layout.turns[layer.rope];
        let projected = projected.reshape((1, (), heads + 2 * kv_heads, *head_dim))?;
        let rotated = |first, count, norm: usize| {
            let mut part = projected.narrow(2, first, count)?.contiguous()?;
            if let Some(norms) = head_norms {
                part = rms_norm(&part, &norms[norm], shape.norm_epsilon)?;
            }
            rope_thd(&part, cosines, sines)
        };

        let new = [
            rotated(*heads, *kv_heads, 1)?,
            projected.narrow(2, heads + kv_heads, *kv_heads)?,
        ];
        for (cache, new) in self.0.iter().zip(new) {
            cache.scatter_set(&layout.targets, &new.reshape(((), *head_dim))?, 0)?;
        }

        let queries = (rotated(0, *heads, 0)? * f64::from(shape.scales.attention))?;
        let mut start = 0;
        let mut outputs = Vec::new();
        for batch in &layout.batches {
            let count = batch.positions.elem_count();
            outputs.push(batch.attend(shape, layer, &queries.narrow(1, start, count)?, self)?);
            start += count;
        }
        Tensor::cat(&outputs, 0)
    }
}
