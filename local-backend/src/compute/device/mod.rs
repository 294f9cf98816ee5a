//! The decoder's steps as candle tensor operations, for a GPU. Only token ids and indices go up,
//! once a pass. They run on the CPU too, which is how they are tested where there is no GPU.

mod attention;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(test, feature = "cuda"))]
mod paging;

use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::ops::rms_norm;

use super::{Compute, Load};
use crate::Result;
use crate::sample::Logits;
use crate::shape::{Activation, Chunk, LayerShape, Shape};
use crate::weights::Weights;
use attention::{Cache, Layout};
#[cfg(test)]
pub(super) use paging::Paging;

#[derive(Clone)]
pub(crate) struct Tensors {
    device: Device,
    /// Of activations, the KV cache and weights that are not quantized.
    dtype: DType,
    /// Whether attention is our CUDA kernel, or else tensor operations.
    pub(crate) has_kernel: bool,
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
        Self {
            has_kernel: device.is_cuda(),
            device,
            dtype,
        }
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
            1 => Ok(QMatMul::Tensor(
                weights.to_tensor(&self.device)?.to_dtype(self.dtype)?,
            )),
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
        matrix
            .embedding(&Tensor::new(tokens, &self.device)?)?
            .to_dtype(self.dtype)
    }

    fn multiply(&self, parts: &[QMatMul], input: &Tensor) -> Result<Tensor> {
        let products = parts.iter().map(|part| match part {
            QMatMul::QTensor(_) => part
                .forward(&input.to_dtype(DType::F32)?)?
                .to_dtype(self.dtype),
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
        (shape, layer): (&Shape, &LayerShape),
        projected: Tensor,
        head_norms: Option<&[Tensor; 2]>,
        layout: &Layout,
        cache: &mut Cache,
    ) -> Result<Tensor> {
        cache.attend(shape, layer, &projected, head_norms, layout)
    }

    fn gate(&self, rows: &Tensor, activation: Activation) -> Result<Tensor> {
        match activation {
            Activation::Silu => candle_nn::ops::swiglu(rows),
            Activation::Gelu => rows
                .chunk(2, 1)
                .and_then(|halves| halves[0].gelu()? * &halves[1]),
        }
    }

    fn scale(&self, rows: Tensor, factor: f32) -> Result<Tensor> {
        rows * f64::from(factor)
    }

    fn to_host(&self, rows: Tensor) -> Result<Vec<f32>> {
        rows.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
    }

    fn mix(
        &self,
        like: &Tensor,
        loads: &[Load],
        run: impl Fn(&Load) -> Result<Tensor> + Sync,
    ) -> Result<Tensor> {
        loads.iter().try_fold(like.zeros_like()?, |sum, load| {
            let weights = Tensor::new(&*load.weights, &self.device)?
                .to_dtype(self.dtype)?
                .unsqueeze(1)?;
            sum.index_add(
                &Tensor::new(&*load.tokens, &self.device)?,
                &run(load)?.broadcast_mul(&weights)?,
                0,
            )
        })
    }

    fn select(&self, rows: &Tensor, wanted: &[u32]) -> Result<Tensor> {
        rows.index_select(&Tensor::new(wanted, &self.device)?, 0)
    }

    fn logits(&self, rows: Tensor) -> Result<Logits> {
        rows.to_dtype(DType::F32).map(Logits::Device)
    }
}
