//! The decoder's steps on the CPU, in F32 whatever the weights are stored as.
//!
//! candle's tensor operations allocate and copy more than a small model computes, so these work on
//! plain slices.

mod attention;
mod low_bit;
mod math;
mod nibbles;
mod panels;
mod parallel;
mod q8_0;
mod simd;

use std::sync::OnceLock;

use candle_core::quantized::GgmlDType;
use half::{bf16, f16};

use super::{Compute, Load};
use crate::Result;
use crate::sample::Logits;
use crate::shape::{Activation, Chunk, LayerShape, Shape};
use crate::weights::Weights;
use attention::{Pages, Place};
use low_bit::{Plain, Q6K, WithMinimums};
use panels::{Floats, Panels};
use parallel::{THREADS, each_row, share};
use q8_0::Q8_0;

pub(crate) trait Matrix: Send + Sync {
    fn rows(&self) -> usize;
    fn multiply(&self, input: &[f32]) -> Vec<f32>;
    fn look_up(&self, row: usize) -> Vec<f32>;
}

pub(crate) struct Cpu {
    /// F32, F16 or Q8_0.
    pub(crate) cache_kind: GgmlDType,
}

impl Cpu {
    /// What the other ways to compute are held to.
    pub(crate) const EXACT: Self = Self {
        cache_kind: GgmlDType::F32,
    };

    /// A kind that has no kernel here is widened.
    pub(crate) fn held_as(kind: GgmlDType) -> GgmlDType {
        use GgmlDType::*;
        if matches!(kind, F32 | F16 | BF16 | Q4_0 | Q5_0 | Q4K | Q5K | Q6K) {
            kind
        } else {
            Q8_0
        }
    }

    /// Of the KV cache.
    pub(crate) fn block_bytes(&self, shape: &Shape) -> usize {
        match self.cache_kind {
            GgmlDType::F32 => Pages::<f32>::block_bytes(shape),
            GgmlDType::Q8_0 => Pages::<i8>::block_bytes(shape),
            _ => Pages::<f16>::block_bytes(shape),
        }
    }
}

pub(crate) struct Rows {
    values: Vec<f32>,
    width: usize,
}

impl Rows {
    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    fn count(&self) -> usize {
        self.values.len() / self.width
    }
}

pub(crate) enum Cache {
    F32(Pages<f32>),
    F16(Pages<f16>),
    Q8_0(Pages<i8>),
}

pub(crate) struct Layout<'a> {
    places: Vec<Place<'a>>,
    /// The cosines and the sines of each RoPE.
    turns: Vec<[Rows; 2]>,
}

impl Compute for Cpu {
    type Matrix = Box<dyn Matrix>;
    type Rows = Rows;
    type Cache = Cache;
    type Layout<'a> = Layout<'a>;

    fn matrix(&self, weights: &Weights) -> Result<Box<dyn Matrix>> {
        Ok(match weights.kind {
            GgmlDType::F32 => Box::new(Panels::<Floats<f32>>::pack(weights)),
            GgmlDType::F16 => Box::new(Panels::<Floats<f16>>::pack(weights)),
            GgmlDType::BF16 => Box::new(Panels::<Floats<bf16>>::pack(weights)),
            GgmlDType::Q8_0 => Box::new(Panels::<Q8_0>::pack(weights)),
            GgmlDType::Q4_0 => Box::new(Panels::<Plain<0>>::pack(weights)),
            GgmlDType::Q5_0 => Box::new(Panels::<Plain<1>>::pack(weights)),
            GgmlDType::Q4K => Box::new(Panels::<WithMinimums<0>>::pack(weights)),
            GgmlDType::Q5K => Box::new(Panels::<WithMinimums<1>>::pack(weights)),
            GgmlDType::Q6K => Box::new(Panels::<Q6K>::pack(weights)),
            _ => Box::new(Panels::<Q8_0>::pack(&weights.converted(GgmlDType::Q8_0)?)),
        })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Rows> {
        Ok(Rows {
            width: values.len(),
            values,
        })
    }

    fn cache(&self, shape: &Shape, blocks: usize) -> Result<Cache> {
        Ok(match self.cache_kind {
            GgmlDType::F32 => Cache::F32(Pages::new(shape, blocks)),
            GgmlDType::Q8_0 => Cache::Q8_0(Pages::new(shape, blocks)),
            _ => Cache::F16(Pages::new(shape, blocks)),
        })
    }

    fn lay_out<'a>(&self, shape: &Shape, chunks: &'a [Chunk]) -> Result<Layout<'a>> {
        let places = chunks.iter().flat_map(|chunk| {
            chunk.positions().map(|position| Place {
                position,
                blocks: &chunk.blocks,
            })
        });
        let turns = shape.ropes.iter().map(|rope| {
            rope.turns(chunks).map(|values| Rows {
                values,
                width: shape.head_dim / 2,
            })
        });

        Ok(Layout {
            places: places.collect(),
            turns: turns.collect(),
        })
    }

    fn look_up(&self, matrix: &Box<dyn Matrix>, tokens: &[u32]) -> Result<Rows> {
        let values: Vec<_> = tokens
            .iter()
            .flat_map(|&token| matrix.look_up(token as usize))
            .collect();
        Ok(Rows {
            width: values.len() / tokens.len(),
            values,
        })
    }

    fn multiply(&self, parts: &[Box<dyn Matrix>], input: &Rows) -> Result<Rows> {
        let product = |part: &dyn Matrix| Rows {
            values: part.multiply(&input.values),
            width: part.rows(),
        };
        if let [only] = parts {
            return Ok(product(&**only));
        }
        let products: Vec<_> = parts.iter().map(|part| product(&**part)).collect();
        let pieces =
            (0..input.count()).flat_map(|row| products.iter().map(move |product| product.row(row)));
        Ok(Rows {
            values: pieces.collect::<Vec<_>>().concat(),
            width: parts.iter().map(|part| part.rows()).sum(),
        })
    }

    fn scale(&self, mut rows: Rows, factor: f32) -> Result<Rows> {
        rows.values.iter_mut().for_each(|value| *value *= factor);
        Ok(rows)
    }

    fn to_host(&self, rows: Rows) -> Result<Vec<f32>> {
        Ok(rows.values)
    }

    /// With enough experts to go round, a thread takes whole ones, and so waits for no other between their steps.
    fn mix(
        &self,
        like: &Rows,
        loads: &[Load],
        run: impl Fn(&Load) -> Result<Rows> + Sync,
    ) -> Result<Rows> {
        let outputs: Vec<_> = loads.iter().map(|_| OnceLock::new()).collect();
        let cost = if loads.len() >= 2 * *THREADS {
            usize::MAX
        } else {
            0
        };
        share(loads.len(), cost, |range| {
            range.for_each(|at| _ = outputs[at].set(run(&loads[at])));
        });
        let mut values = vec![0.0; like.values.len()];
        let outputs = outputs.into_iter().filter_map(OnceLock::into_inner);
        for (load, output) in loads.iter().zip(outputs) {
            let output: Rows = output?;
            let weighted_tokens = load.tokens.iter().zip(&load.weights);
            for ((&token, weight), row) in
                weighted_tokens.zip(output.values.chunks_exact(like.width))
            {
                let sums = &mut values[token as usize * like.width..];
                for (sum, value) in sums.iter_mut().zip(row) {
                    *sum += weight * value;
                }
            }
        }
        Ok(Rows {
            values,
            width: like.width,
        })
    }

    fn add(&self, mut rows: Rows, other: &Rows) -> Result<Rows> {
        each_row(&mut rows.values, rows.width, |row, values| {
            values
                .iter_mut()
                .zip(other.row(row % other.count()))
                .for_each(|(value, other)| *value += other);
        });
        Ok(rows)
    }

    fn normalize(&self, rows: &Rows, weights: &Rows, epsilon: f32) -> Result<Rows> {
        let mut values = rows.values.clone();
        each_row(&mut values, rows.width, |_, row| {
            math::rms_norm(row, &weights.values, epsilon);
        });
        Ok(Rows {
            values,
            width: rows.width,
        })
    }

    fn attend(
        &self,
        (shape, layer): (&Shape, &LayerShape),
        mut projected: Rows,
        head_norms: Option<&[Rows; 2]>,
        layout: &Layout,
        cache: &mut Cache,
    ) -> Result<Rows> {
        let [cosines, sines] = &layout.turns[layer.rope];
        each_row(&mut projected.values, projected.width, |token, row| {
            for (number, head) in row
                .chunks_exact_mut(shape.head_dim)
                .take(shape.heads + shape.kv_heads)
                .enumerate()
            {
                if let Some(norms) = head_norms {
                    math::rms_norm(
                        head,
                        &norms[usize::from(number >= shape.heads)].values,
                        shape.norm_epsilon,
                    );
                }
                math::rotate(head, cosines.row(token), sines.row(token));
            }
        });

        let values = match cache {
            Cache::F32(pages) => pages.attend(shape, layer, &projected.values, &layout.places),
            Cache::Q8_0(pages) => pages.attend(shape, layer, &projected.values, &layout.places),
            Cache::F16(pages) => pages.attend(shape, layer, &projected.values, &layout.places),
        };
        Ok(Rows {
            values,
            width: shape.heads * shape.head_dim,
        })
    }

    fn gate(&self, rows: &Rows, activation: Activation) -> Result<Rows> {
        let mut values = vec![0.0; rows.values.len() / 2];
        let width = rows.width / 2;
        each_row(&mut values, width, |row, output| {
            simd::dispatch(math::Gate {
                input: rows.row(row),
                output,
                activation,
            });
        });
        Ok(Rows { values, width })
    }

    fn select(&self, rows: &Rows, wanted: &[u32]) -> Result<Rows> {
        let values = wanted
            .iter()
            .map(|&row| rows.row(row as usize))
            .collect::<Vec<_>>()
            .concat();
        Ok(Rows {
            values,
            width: rows.width,
        })
    }

    fn logits(&self, rows: Rows) -> Result<Logits> {
        Ok(Logits::Host {
            values: rows.values,
            vocabulary: rows.width,
        })
    }
}
