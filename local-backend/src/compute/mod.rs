//! Two ways to compute a decoder's steps, each the other's test.

mod agreement;
mod cpu;
mod device;

#[cfg(test)]
mod tests;

use crate::Result;
use crate::sample::Logits;
use crate::shape::{Activation, Chunk, LayerShape, Shape};
use crate::weights::Weights;
pub(crate) use agreement::{AttentionCase, relative_error};
pub(crate) use cpu::Cpu;
pub(crate) use device::Tensors;

/// The tokens that go to one expert, and the weight that each gives it.
#[derive(Default)]
pub(crate) struct Load {
    pub(crate) expert: usize,
    pub(crate) tokens: Vec<u32>,
    pub(crate) weights: Vec<f32>,
}

/// The steps of a decoder, on one kind of device.
pub(crate) trait Compute: Send + Sync {
    type Matrix: Send + Sync;
    /// A row for each token. A bias or a norm's weights are one row.
    type Rows: Send + Sync;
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
    fn normalize(
        &self,
        rows: &Self::Rows,
        weights: &Self::Rows,
        epsilon: f32,
    ) -> Result<Self::Rows>;
    /// From queries, keys and values side by side: rotates, stores and attends.
    fn attend(
        &self,
        shapes: (&Shape, &LayerShape),
        projected: Self::Rows,
        head_norms: Option<&[Self::Rows; 2]>,
        layout: &Self::Layout<'_>,
        cache: &mut Self::Cache,
    ) -> Result<Self::Rows>;
    /// The activation of each row's first half, times its second half.
    fn gate(&self, rows: &Self::Rows, activation: Activation) -> Result<Self::Rows>;
    fn scale(&self, rows: Self::Rows, factor: f32) -> Result<Self::Rows>;
    fn to_host(&self, rows: Self::Rows) -> Result<Vec<f32>>;
    /// Rows as large as `like`: the weighted sum, in the order of `loads`, of what `run` gives for their tokens.
    fn mix(
        &self,
        like: &Self::Rows,
        loads: &[Load],
        run: impl Fn(&Load) -> Result<Self::Rows> + Sync,
    ) -> Result<Self::Rows>;
    fn select(&self, rows: &Self::Rows, wanted: &[u32]) -> Result<Self::Rows>;
    fn logits(&self, rows: Self::Rows) -> Result<Logits>;
}
