//! The logits of a pass, wherever they lie.

use candle_core::Tensor;

use super::device;
use super::sampler::{SamplingParams, keep_largest, peak};
use crate::Result;
use crate::cuda::Kernels;

/// A token's logprob, and the likeliest tokens with theirs, before any setting is applied.
#[derive(Debug)]
pub(crate) struct Scores {
    pub(crate) chosen: f32,
    pub(crate) top: Vec<(u32, f32)>,
}

/// A row for each position that was asked for.
pub(crate) enum Logits {
    Host {
        values: Vec<f32>,
        vocabulary: usize,
    },
    Device {
        rows: Tensor,
        kernels: Option<Kernels>,
    },
}

impl Logits {
    pub(crate) fn pick(&self, params: &[SamplingParams]) -> Result<Vec<u32>> {
        match self {
            Self::Host { values, vocabulary } => Ok(values
                .chunks(*vocabulary)
                .zip(params)
                .map(|(row, next)| next.pick(row))
                .collect()),
            Self::Device { rows, kernels } => device::pick(rows, params, kernels.as_ref()),
        }
    }

    pub(crate) fn finite_rows(&self) -> Result<Vec<bool>> {
        Ok(match self {
            Self::Host { values, vocabulary } => values
                .chunks(*vocabulary)
                .map(|row| row.iter().fold(true, |all, logit| all & logit.is_finite()))
                .collect(),
            Self::Device { rows, .. } => rows
                .sum(1)?
                .to_vec1()?
                .into_iter()
                .map(f32::is_finite)
                .collect(),
        })
    }

    pub(crate) fn row(&self, row: usize) -> Result<Vec<f32>> {
        match self {
            Self::Host { values, vocabulary } => {
                Ok(values[row * vocabulary..][..*vocabulary].to_vec())
            }
            Self::Device { rows, .. } => rows.get(row)?.to_vec1(),
        }
    }

    pub(crate) fn scores(&self, row: usize, chosen: u32, top: usize) -> Result<Scores> {
        let logits = self.row(row)?;
        let peak = peak(&logits);
        let total = peak
            + logits
                .iter()
                .map(|logit| f64::from((logit - peak).exp()))
                .sum::<f64>()
                .ln() as f32;
        let mut listed: Vec<(u32, f32)> = (0..)
            .zip(logits.iter().map(|logit| logit - total))
            .collect();
        keep_largest(&mut listed, top, |(_, logprob)| *logprob);
        listed.shrink_to_fit();
        Ok(Scores {
            chosen: logits[chosen as usize] - total,
            top: listed,
        })
    }
}
