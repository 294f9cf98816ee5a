//! The decoder's steps on the CPU, in F32 whatever the weights are stored as.
//!
//! candle's tensor operations allocate and copy more than a small model computes, so these work on
//! plain slices. Its kernels serve the quantized kinds other than Q8_0.

mod attention;
mod math;
mod panels;
mod parallel;
mod q8_0;
mod simd;
mod strips;

use candle_core::quantized::GgmlDType;
use half::{bf16, f16};

use super::Compute;
use crate::Result;
use crate::sample::Logits;
use crate::shape::{Chunk, Shape};
use crate::weights::Weights;
use attention::{Pages, Place};
use panels::{Floats, Panels};
use parallel::each_row;
use q8_0::Q8_0;
use strips::Strips;

pub(crate) trait Matrix: Send + Sync {
    fn rows(&self) -> usize;
    fn multiply(&self, input: &[f32]) -> Result<Vec<f32>>;
    fn look_up(&self, row: usize) -> Result<Vec<f32>>;
}

pub(crate) struct Cpu {
    /// Otherwise the KV cache is F16.
    pub(crate) caches_f32: bool,
}

impl Cpu {
    pub(crate) fn value_bytes(&self) -> usize {
        if self.caches_f32 { size_of::<f32>() } else { size_of::<f16>() }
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
}

pub(crate) struct Layout<'a> {
    places: Vec<Place<'a>>,
    cosines: Rows,
    sines: Rows,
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
            _ => Box::new(Strips::cut(weights)?),
        })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Rows> {
        Ok(Rows { width: values.len(), values })
    }

    fn cache(&self, shape: &Shape, blocks: usize) -> Result<Cache> {
        Ok(match self.caches_f32 {
            true => Cache::F32(Pages::new(shape, blocks)),
            false => Cache::F16(Pages::new(shape, blocks)),
        })
    }

    fn lay_out<'a>(&self, shape: &Shape, chunks: &'a [Chunk]) -> Result<Layout<'a>> {
        let places = chunks
            .iter()
            .flat_map(|chunk| chunk.positions().map(|position| Place { position, blocks: &chunk.blocks }));
        let table = |function: fn(f32) -> f32| Rows {
            values: shape.angles(chunks).map(function).collect(),
            width: shape.head_dim / 2,
        };
        Ok(Layout { places: places.collect(), cosines: table(f32::cos), sines: table(f32::sin) })
    }

    fn look_up(&self, matrix: &Box<dyn Matrix>, tokens: &[u32]) -> Result<Rows> {
        let values =
            tokens.iter().map(|&token| matrix.look_up(token as usize)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Rows { width: values.len() / tokens.len(), values })
    }

    fn multiply(&self, parts: &[Box<dyn Matrix>], input: &Rows) -> Result<Rows> {
        let product =
            |part: &dyn Matrix| Ok(Rows { values: part.multiply(&input.values)?, width: part.rows() });
        if let [only] = parts {
            return product(&**only);
        }
        let products = parts.iter().map(|part| product(&**part)).collect::<Result<Vec<_>>>()?;
        let pieces = (0..input.count()).flat_map(|row| products.iter().map(move |product| product.row(row)));
        Ok(Rows {
            values: pieces.collect::<Vec<_>>().concat(),
            width: parts.iter().map(|part| part.rows()).sum(),
        })
    }

    fn add(&self, mut rows: Rows, other: &Rows) -> Result<Rows> {
        each_row(&mut rows.values, rows.width, |row, values| {
            values.iter_mut().zip(other.row(row % other.count())).for_each(|(value, other)| *value += other)
        });
        Ok(rows)
    }

    fn normalize(&self, rows: &Rows, weights: &Rows, epsilon: f32) -> Result<Rows> {
        let mut values = rows.values.clone();
        each_row(&mut values, rows.width, |_, row| math::rms_norm(row, &weights.values, epsilon));
        Ok(Rows { values, width: rows.width })
    }

    fn attend(
        &self,
        shape: &Shape,
        mut projected: Rows,
        head_norms: Option<&[Rows; 2]>,
        layout: &Layout,
        cache: &mut Cache,
    ) -> Result<Rows> {
        each_row(&mut projected.values, projected.width, |token, row| {
            for (number, head) in
                row.chunks_exact_mut(shape.head_dim).take(shape.heads + shape.kv_heads).enumerate()
            {
                if let Some(norms) = head_norms {
                    math::rms_norm(
                        head,
                        &norms[usize::from(number >= shape.heads)].values,
                        shape.norm_epsilon,
                    );
                }
                math::rotate(head, layout.cosines.row(token), layout.sines.row(token));
            }
        });
        let values = match cache {
            Cache::F32(pages) => pages.attend(shape, &projected.values, &layout.places),
            Cache::F16(pages) => pages.attend(shape, &projected.values, &layout.places),
        };
        Ok(Rows { values, width: shape.heads * shape.head_dim })
    }

    fn gate(&self, rows: &Rows) -> Result<Rows> {
        let (mut values, width) = (vec![0.0; rows.values.len() / 2], rows.width / 2);
        each_row(&mut values, width, |row, output| {
            simd::dispatch(math::Gate { input: rows.row(row), output })
        });
        Ok(Rows { values, width })
    }

    fn select(&self, rows: &Rows, wanted: &[u32]) -> Result<Rows> {
        let values = wanted.iter().flat_map(|&row| rows.row(row as usize)).copied().collect();
        Ok(Rows { values, width: rows.width })
    }

    fn logits(&self, rows: Rows) -> Result<Logits> {
        Ok(Logits::Host { values: rows.values, vocabulary: rows.width })
    }
}
