//! Two ways to compute a decoder's steps, each the other's test.

mod cpu;
mod device;

use crate::Result;
use crate::sample::Logits;
use crate::shape::{Chunk, Shape};
use crate::weights::Weights;
pub(crate) use cpu::Cpu;
pub(crate) use device::Tensors;

/// The steps of a decoder, on one kind of device.
pub(crate) trait Compute: Send {
    type Matrix: Send;
    /// A row for each token. A bias or a norm's weights are one row.
    type Rows: Send;
    /// One layer's keys and values.
    type Cache: Send;
    /// What every layer of a pass needs to know of positions and blocks.
    type Layout<'a>;

    fn matrix(&self, weights: &Weights) -> Result<Self::Matrix>;
    fn vector(&self, values: Vec<f32>) -> Result<Self::Rows>;
    fn cache(&self, shape: &Shape, blocks: usize) -> Result<Self::Cache>;
    fn lay_out<'a>(&self, shape: &Shape, chunks: &'a [Chunk]) -> Result<Self::Layout<'a>>;

    fn look_up(&self, matrix: &Self::Matrix, tokens: &[u32]) -> Result<Self::Rows>;
    /// The products with each of `parts`, side by side.
    fn multiply(&self, parts: &[Self::Matrix], input: &Self::Rows) -> Result<Self::Rows>;
    fn add(&self, rows: Self::Rows, other: &Self::Rows) -> Result<Self::Rows>;
    fn normalize(&self, rows: &Self::Rows, weights: &Self::Rows, epsilon: f32) -> Result<Self::Rows>;
    /// From queries, keys and values side by side: rotates, stores and attends.
    fn attend(
        &self,
        shape: &Shape,
        projected: Self::Rows,
        head_norms: Option<&[Self::Rows; 2]>,
        layout: &Self::Layout<'_>,
        cache: &mut Self::Cache,
    ) -> Result<Self::Rows>;
    /// SiLU of each row's first half, times its second half.
    fn gate(&self, rows: &Self::Rows) -> Result<Self::Rows>;
    fn select(&self, rows: &Self::Rows, wanted: &[u32]) -> Result<Self::Rows>;
    fn logits(&self, rows: Self::Rows) -> Result<Logits>;
}
