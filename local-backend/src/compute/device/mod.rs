//! The decoder's steps as candle tensor operations, for a GPU. Only token ids and indices go up,
//! once a pass. They run on the CPU too, which is how they are tested where there is no GPU.

mod attention;

use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::ops::rms_norm;

use super::{Compute, Load};
use crate::Result;
use crate::cuda::{self, Kernels, Pass};
use crate::sample::Logits;
use crate::shape::{Activation, Chunk, LayerShape, Shape};
use crate::weights::Weights;
use attention::{Cache, Gathering};

#[derive(Clone)]
pub(crate) struct Tensors {
    device: Device,
    /// Of activations, the KV cache and weights that are not quantized.
    dtype: DType,
    /// Without them, tensor operations do their work.
    pub(crate) kernels: Option<Kernels>,
}

pub(crate) enum Layout {
    Kernels(Kernels, Pass),
    Tensors(Gathering),
}

impl Tensors {
    /// `kind` is what most of the weights are.
    pub(crate) fn new(device: Device, kind: GgmlDType, shape: &Shape) -> Result<Self> {
        let gpu = device.is_cuda().then(|| cuda::describe(&device));
        let gpu = gpu.transpose()?;
        let cuda_has_bf16 = gpu.as_ref().is_some_and(|gpu| gpu.has_bf16);
        // Gemma's residual stream grows far past F16's largest number.
        let outgrows_f16 = shape.layers.iter().any(|layer| layer.has_post_norms);
        let dtype = match kind {
            GgmlDType::F32 => DType::F32,
            GgmlDType::F16 if !outgrows_f16 => DType::F16,
            GgmlDType::F16 | GgmlDType::BF16 if device.is_metal() => DType::BF16,
            _ if cuda_has_bf16 => DType::BF16,
            _ => DType::F32,
        };

        Ok(Self {
            kernels: gpu.and_then(|gpu| Kernels::new(&device, &gpu, dtype, shape.head_dim)),
            device,
            dtype,
        })
    }

    #[cfg(test)]
    pub(crate) fn emulated(head_dim: usize) -> Self {
        Self {
            device: Device::Cpu,
            dtype: DType::BF16,
            kernels: Some(Kernels::emulated(head_dim)),
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    /// Weights that are not quantized take the activations' type.
    pub(crate) fn held_as(&self, kind: GgmlDType) -> GgmlDType {
        match self.dtype {
            _ if kind.block_size() > 1 => kind,
            DType::BF16 => GgmlDType::BF16,
            DType::F16 => GgmlDType::F16,
            _ => GgmlDType::F32,
        }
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
        Ok(match &self.kernels {
            Some(kernels) => Layout::Kernels(kernels.clone(), kernels.lay_out(shape, chunks)?),
            None => Layout::Tensors(Gathering::new(self, shape, chunks)?),
        })
    }

    fn look_up(&self, matrix: &QMatMul, tokens: &[u32]) -> Result<Tensor> {
        matrix
            .embedding(&Tensor::new(tokens, &self.device)?)?
            .to_dtype(self.dtype)
    }

    fn multiply(&self, parts: &[QMatMul], input: &Tensor) -> Result<Tensor> {
        let products = parts.iter().map(|part| match part {
            // Only on CUDA does candle take other inputs than F32.
            QMatMul::QTensor(_) if !self.device.is_cuda() => part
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
        match layout {
            Layout::Kernels(kernels, pass) => {
                kernels.attend((shape, layer), &projected, head_norms, pass, &cache.0)
            }
            Layout::Tensors(gathering) => {
                cache.attend(shape, layer, &projected, head_norms, gathering)
            }
        }
    }

    fn gate(&self, rows: &Tensor, activation: Activation) -> Result<Tensor> {
        if let Some(kernels) = &self.kernels {
            return kernels.gate(rows, activation);
        }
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
        Ok(Logits::Device {
            rows: rows.to_dtype(DType::F32)?,
            kernels: self.kernels.clone(),
        })
    }
}
