//! The other quantized kinds, by candle's kernels, in strips of rows that our threads share out.

use std::sync::OnceLock;

use candle_core::quantized::QTensor;
use candle_core::{Device, Tensor};

use super::parallel::{Disjoint, THREADS, share};
use crate::Result;
use crate::weights::Weights;

/// candle's fastest kernels take rows in tiles that divide this.
const ROW_MULTIPLE: usize = 32;

pub(super) struct Strips {
    strips: Vec<QTensor>,
    rows_each: usize,
    rows: usize,
    columns: usize,
}

impl Strips {
    pub(super) fn cut(weights: &Weights) -> Result<Self> {
        // Few, since candle quantizes the activations anew for each.
        let rows_each = weights.rows().div_ceil(2 * *THREADS).next_multiple_of(ROW_MULTIPLE);
        let strip = |bytes: &[u8]| Weights { bytes: bytes.to_vec(), ..*weights }.to_quantized(&Device::Cpu);
        let strips =
            weights.bytes.chunks(rows_each * weights.row_bytes()).map(strip).collect::<Result<_>>()?;
        Ok(Self { strips, rows_each, rows: weights.rows(), columns: weights.columns })
    }
}

impl super::Matrix for Strips {
    fn rows(&self) -> usize {
        self.rows
    }

    fn multiply(&self, input: &[f32]) -> Result<Vec<f32>> {
        let (cost, input) =
            (input.len() * self.rows, Tensor::from_slice(input, ((), self.columns), &Device::Cpu)?);
        let (mut values, failure) = (vec![0.0; input.dim(0)? * self.rows], OnceLock::new());
        let output = Disjoint::new(&mut values);
        let multiply = |strip: usize| {
            for (token, product) in input.apply_op1_no_bwd(&self.strips[strip])?.to_vec2()?.iter().enumerate()
            {
                let start = token * self.rows + strip * self.rows_each;
                // SAFETY: these are rows of this strip, which no other thread has.
                unsafe { output.part(start..start + product.len()) }.copy_from_slice(product);
            }
            Ok(())
        };
        share(self.strips.len(), cost, |mut strips| {
            _ = strips.try_for_each(multiply).map_err(|error| failure.set(error))
        });
        failure.into_inner().map_or(Ok(values), Err)
    }

    fn look_up(&self, row: usize) -> Result<Vec<f32>> {
        let within = Tensor::new((row % self.rows_each) as u32, &Device::Cpu)?;
        self.strips[row / self.rows_each].embedding(&within)?.to_vec1()
    }
}
