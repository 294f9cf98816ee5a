//! Compares a device's attention with the CPU's, on a pass that is made to show faults.
//!
//! Seeded weights attend almost evenly, so their logits hardly change when a position is missed. Here the scores
//! are sharp, the blocks are scattered, and every slot past a sequence's end holds NaN.

use candle_core::DType;
use candle_core::quantized::GgmlDType;
use half::bf16;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::{Compute, Cpu, Tensors};
use crate::Result;
use crate::shape::{BLOCK_TOKENS, Chunk, LayerShape, Shape};
use crate::weights::Weights;

/// Each token stands for a row of queries, keys and values.
const TOKENS: u32 = 1024;
const NAN_TOKEN: u32 = 0;
/// The standard deviation of the scores.
const SHARPNESS: f32 = 3.0;
const FILLED_AT_ONCE: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct AttentionCase {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) window: Option<usize>,
    pub(crate) has_head_norms: bool,
}

/// The largest error in any head's output, as a share of that output's size.
pub(crate) struct Disagreement {
    pub(crate) error: f32,
    pub(crate) allowed: f32,
}

struct Sequence {
    /// What the cache is filled with, to the end of the last block.
    earlier: Vec<u32>,
    start: usize,
    new: Vec<u32>,
    blocks: Vec<u32>,
}

impl Disagreement {
    pub(crate) fn is_allowed(&self) -> bool {
        self.error < self.allowed
    }
}

impl AttentionCase {
    /// `context` is the length of the longest sequence.
    pub(crate) fn disagreement(&self, device: &Tensors, context: usize) -> Result<Disagreement> {
        let sequences = sequences(context);
        let expected = self.attend(&Cpu::EXACT, &sequences)?;
        let found = self.attend(device, &sequences)?;

        let mut error = 0.0f32;
        let heads = expected.chunks(self.head_dim);
        for (expected, found) in heads.zip(found.chunks(self.head_dim)) {
            let of_head = relative_error(found, expected);
            error = error.max(if of_head.is_nan() {
                f32::INFINITY
            } else {
                of_head
            });
        }
        let allowed = match device.dtype() {
            DType::F32 => 1e-3,
            DType::F16 => 2e-2,
            _ => 1e-1,
        };
        Ok(Disagreement { error, allowed })
    }

    /// Its first layer sees one position, and so fills the cache at little cost. The second is the case's.
    fn shape(&self) -> Shape {
        let mut shape = Shape::llama([0, 1, 1, self.heads, self.kv_heads, self.head_dim, 1]);
        let layer = |window| LayerShape {
            window,
            ..LayerShape::default()
        };
        shape.layers = vec![layer(Some(1)), layer(self.window)];
        shape.scales.attention *= SHARPNESS;
        shape
    }

    fn attend<C: Compute>(&self, on: &C, sequences: &[Sequence]) -> Result<Vec<f32>> {
        let shape = self.shape();
        let table = on.matrix(&self.table())?;
        // BF16 holds these exactly.
        let norm = |period: usize| {
            let weight = |dim| 0.75 + (dim % period) as f32 / 8.0;
            on.vector((0..self.head_dim).map(weight).collect())
        };
        let norms = [norm(5)?, norm(3)?];
        let norms = self.has_head_norms.then_some(&norms);
        let blocks = sequences.iter().map(|sequence| sequence.blocks.len());
        let mut cache = on.cache(&shape, blocks.sum())?;

        let mut pass = |layer: &LayerShape, chunks: &[Chunk]| {
            let tokens: Vec<_> = chunks.iter().map(|chunk| chunk.tokens).collect();
            let projected = on.look_up(&table, &tokens.concat())?;
            let layout = on.lay_out(&shape, chunks)?;
            on.attend((&shape, layer), projected, norms, &layout, &mut cache)
        };
        for sequence in sequences {
            for (number, tokens) in sequence.earlier.chunks(FILLED_AT_ONCE).enumerate() {
                let chunk = sequence.chunk(number * FILLED_AT_ONCE, tokens);
                pass(&shape.layers[0], &[chunk])?;
            }
        }

        let chunks: Vec<_> = sequences
            .iter()
            .map(|sequence| sequence.chunk(sequence.start, &sequence.new))
            .collect();
        on.to_host(pass(&shape.layers[1], &chunks)?)
    }

    fn table(&self) -> Weights {
        let columns = (self.heads + 2 * self.kv_heads) * self.head_dim;
        let mut rng = SmallRng::seed_from_u64(1);
        let mut numbers = vec![bf16::NAN; columns];
        // This range has a variance of 1.
        let number = || bf16::from_f32(3f32.sqrt() * rng.random_range(-1.0..1.0));
        numbers.resize_with(TOKENS as usize * columns, number);
        Weights {
            kind: GgmlDType::BF16,
            columns,
            bytes: bytemuck::cast_slice(&numbers).to_vec(),
        }
    }
}

impl Sequence {
    fn chunk<'a>(&self, start: usize, tokens: &'a [u32]) -> Chunk<'a> {
        Chunk {
            tokens,
            start,
            blocks: self.blocks.clone(),
        }
    }
}

/// A long decode, a chunk of a long prompt, a first token, and two short prompts.
fn sequences(context: usize) -> Vec<Sequence> {
    let lengths = [
        (context - 1, 1),
        (context * 3 / 4, 37),
        (0, 1),
        (30, 3),
        (0, 70),
    ];
    let block_count = |(start, new): (usize, usize)| (start + new).div_ceil(BLOCK_TOKENS);
    let mut rng = SmallRng::seed_from_u64(2);
    let all_blocks: usize = lengths.map(block_count).iter().sum();
    let mut free: Vec<_> = (0..all_blocks as u32).collect();
    free.shuffle(&mut rng);

    let mut tokens = |count| -> Vec<u32> {
        let token = |_| rng.random_range(NAN_TOKEN + 1..TOKENS);
        (0..count).map(token).collect()
    };
    let sequence = |(start, new)| {
        let blocks = free.split_off(free.len() - block_count((start, new)));
        let mut earlier = tokens(start);
        earlier.resize(blocks.len() * BLOCK_TOKENS, NAN_TOKEN);
        Sequence {
            earlier,
            start,
            new: tokens(new),
            blocks,
        }
    };
    lengths.map(sequence).into()
}

/// The length of the difference, over that of what was expected.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let mut differences = 0.0;
    let mut size = 0.0;
    for (&found, &expected) in found.iter().zip(expected) {
        differences += f64::from(found - expected).powi(2);
        size += f64::from(expected).powi(2);
    }
    (differences / size).sqrt() as f32
}
