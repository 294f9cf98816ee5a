//! The decoder's steps as candle tensor operations, for a GPU. Only token ids and indices go up,
//! once a pass. They run on the CPU too, which is how they are tested where there is no GPU.

mod attention;

use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::ops::rms_norm;

use super::Compute;
use crate::Result;
use crate::sample::Logits;
use crate::shape::{Chunk, Shape};
use crate::weights::Weights;
use attention::{Cache, Layout};

pub(crate) struct Tensors {
    device: Device,
    /// Of activations, the KV cache and weights that are not quantized.
    dtype: DType,
}

impl Tensors {
    /// `kind` is what most of the weights are.
    pub(crate) fn new(device: Device, kind: GgmlDType) -> Self {
        let dtype = match kind {
            // candle multiplies BF16 only on a GPU.
            GgmlDType::BF16 if !device.is_cpu() => DType::BF16,
            GgmlDType::F16 => DType::F16,
            _ => DType::F32,
        };
        Self { device, dtype }
    }

    pub(crate) fn value_bytes(&self) -> usize {
        self.dtype.size_in_bytes()
    }
}

impl Compute for Tensors {
    type Matrix = QMatMul;
    type Rows = Tensor;
    type Cache = Cache;
    type Layout<'a> = Layout;

    fn matrix(&self, weights: &Weights) -> Result<QMatMul> {
        match weights.kind.block_size() {
            1 => Ok(QMatMul::Tensor(weights.to_tensor(&self.device)?.to_dtype(self.dtype)?)),
            _ => QMatMul::from_qtensor(weights.to_quantized(&self.device)?),
        }
    }

    fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Tensor::new(values, &self.device)?.to_dtype(self.dtype)
    }

    fn cache(&self, shape: &Shape, blocks: usize) -> Result<Cache> {
        Cache::new(self, shape, blocks)
    }

    fn lay_out(&self, shape: &Shape, chunks: &[Chunk]) -> Result<Layout> {
        Layout::new(self, shape, chunks)
    }

    fn look_up(&self, matrix: &QMatMul, tokens: &[u32]) -> Result<Tensor> {
        matrix.embedding(&Tensor::new(tokens, &self.device)?)?.to_dtype(self.dtype)
    }

    fn multiply(&self, parts: &[QMatMul], input: &Tensor) -> Result<Tensor> {
        let products = parts.iter().map(|part| match part {
            QMatMul::QTensor(_) => part.forward(&input.to_dtype(DType::F32)?)?.to_dtype(self.dtype),
            _ => part.forward(input),
        });
        Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 1)
    }

    fn add(&self, rows: Tensor, other: &Tensor) -> Result<Tensor> {
        rows.broadcast_add(other)
    }

    fn normalize(&self, rows: &Tensor, weights: &Tensor, epsilon: f32) -> Result<Tensor> {
        rms_norm(rows, weights, epsilon)
    }

    fn attend(
        &self,
        shape: &Shape,
        projected: Tensor,
        head_norms: Option<&[Tensor; 2]>,
        layout: &Layout,
        cache: &mut Cache,
    ) -> Result<Tensor> {
        cache.attend(shape, &projected, head_norms, layout)
    }

    fn gate(&self, rows: &Tensor) -> Result<Tensor> {
        candle_nn::ops::swiglu(rows)
    }

    fn select(&self, rows: &Tensor, wanted: &[u32]) -> Result<Tensor> {
        rows.index_select(&Tensor::new(wanted, &self.device)?, 0)
    }

    fn logits(&self, rows: Tensor) -> Result<Logits> {
        rows.to_dtype(DType::F32).map(Logits::Device)
    }
}
