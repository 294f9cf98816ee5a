//! Our own CUDA kernels, for the steps that candle's tensor operations make slow.
//!
//! `source/` holds the kernels, `plan` shares out attention among them, and `driver` launches them.

#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
#[cfg(test)]
mod emulator;
mod plan;

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Tensor};

use crate::Result;
use crate::shape::{Activation, Chunk, LayerShape, Shape};
pub(crate) use driver::{describe, free_memory, open};
use plan::Plan;

/// The build script compiles the kernels for each. A smaller head is padded with zeros.
const MAX_HEAD_DIMS: [usize; 3] = [64, 128, 256];
// As in the kernels.
const LANES: usize = 32;
const TILE_THREADS: usize = 128;
const GATE_THREADS: usize = 256;
const ROW_THREADS: usize = 1024;

pub(crate) struct Gpu {
    pub(crate) name: String,
    /// From Ampere on. Our kernels need that generation too.
    pub(crate) has_bf16: bool,
    multiprocessors: usize,
}

/// The kernels for one type of number and one size of head.
#[derive(Clone)]
pub(crate) struct Kernels {
    device: Device,
    dtype: DType,
    max_head_dim: usize,
    multiprocessors: usize,
    #[cfg(test)]
    emulator: Option<std::sync::Arc<emulator::Emulator>>,
}

#[cfg_attr(
    not(any(test, feature = "cuda")),
    expect(dead_code, reason = "only a driver reads it")
)]
struct Launch<'a> {
    kernel: &'static str,
    blocks: usize,
    threads: usize,
    /// The kernel's first argument.
    settings: &'a [u8],
    tensors: &'a [&'a Tensor],
}

/// What the kernels need to know of a pass, on the GPU.
pub(crate) struct Pass {
    places: Tensor,
    /// Of one chunk after another.
    blocks: Tensor,
    /// Of each RoPE.
    frequencies: Vec<Tensor>,
    /// Layers with the same window share one.
    plans: Vec<PlanOnGpu>,
}

struct PlanOnGpu {
    window: Option<usize>,
    tiles: Tensor,
    merges: Option<Tensor>,
    partials: Tensor,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    window: u32,
    scale: f32,
    rope_magnitude: f32,
    norm_epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gate {
    row_size: u32,
    total_size: u32,
    is_gelu: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Bisection {
    pub(crate) vocabulary: u32,
    pub(crate) counts_tokens: u32,
    pub(crate) halvings: u32,
    pub(crate) deepest: f32,
}

impl Heads {
    fn new(shape: &Shape, layer: &LayerShape) -> Self {
        Self {
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            head_dim: shape.head_dim as u32,
            window: layer.window.map_or(u32::MAX, |window| window as u32),
            scale: shape.scales.attention,
            rope_magnitude: shape.ropes[layer.rope].magnitude,
            norm_epsilon: shape.norm_epsilon,
        }
    }
}

fn max_head_dim(head_dim: usize) -> Option<usize> {
    MAX_HEAD_DIMS.into_iter().find(|&most| head_dim <= most)
}

impl Kernels {
    /// `None` where they cannot serve, and tensor operations must.
    pub(crate) fn new(device: &Device, gpu: &Gpu, dtype: DType, head_dim: usize) -> Option<Self> {
        let can_serve = gpu.has_bf16 && dtype != DType::F32;
        Some(Self {
            device: device.clone(),
            dtype,
            max_head_dim: max_head_dim(head_dim).filter(|_| can_serve)?,
            multiprocessors: gpu.multiprocessors,
            #[cfg(test)]
            emulator: None,
        })
    }

    #[cfg(test)]
    pub(crate) fn emulated(head_dim: usize) -> Self {
        let max_head_dim = max_head_dim(head_dim).unwrap();
        Self {
            device: Device::Cpu,
            dtype: DType::BF16,
            max_head_dim,
            multiprocessors: 132,
            emulator: Some(emulator::Emulator::compile(max_head_dim).into()),
        }
    }

    pub(crate) fn lay_out(&self, shape: &Shape, chunks: &[Chunk]) -> Result<Pass> {
        let mut plans: Vec<PlanOnGpu> = Vec::new();
        for layer in &shape.layers {
            if plans.iter().all(|plan| plan.window != layer.window) {
                plans.push(self.plan(shape, layer, chunks)?);
            }
        }

        let blocks = chunks.iter().flat_map(|chunk| &chunk.blocks).copied();
        let frequencies = shape
            .ropes
            .iter()
            .map(|rope| Tensor::new(&*rope.frequencies, &self.device));
        Ok(Pass {
            places: self.upload(&plan::places(chunks))?,
            blocks: Tensor::from_iter(blocks, &self.device)?,
            frequencies: frequencies.collect::<Result<_>>()?,
            plans,
        })
    }

    fn plan(&self, shape: &Shape, layer: &LayerShape, chunks: &[Chunk]) -> Result<PlanOnGpu> {
        let plan = Plan::new(shape, layer, chunks, self.multiprocessors);
        let partials = plan.partials.max(1) * shape.kv_heads;
        let merges = (!plan.merges.is_empty()).then(|| self.upload(&plan.merges));
        Ok(PlanOnGpu {
            window: layer.window,
            tiles: self.upload(&plan.tiles)?,
            merges: merges.transpose()?,
            partials: self.output(partials, self.max_head_dim + 1, DType::F32)?,
        })
    }

    /// From queries, keys and values side by side: rotates, stores and attends.
    pub(crate) fn attend(
        &self,
        (shape, layer): (&Shape, &LayerShape),
        projected: &Tensor,
        head_norms: Option<&[Tensor; 2]>,
        pass: &Pass,
        [keys, values]: &[Tensor; 2],
    ) -> Result<Tensor> {
        let heads = Heads::new(shape, layer);
        let settings = bytemuck::bytes_of(&heads);
        let tokens = projected.dim(0)?;
        let queries = self.output(tokens, shape.heads * shape.head_dim, self.dtype)?;
        let frequencies = &pass.frequencies[layer.rope];
        let mut tensors = vec![&pass.places, frequencies, projected, &queries, keys, values];
        tensors.extend(head_norms.into_iter().flatten());
        self.run(&Launch {
            kernel: "rotate_and_store",
            blocks: tokens * (shape.heads + 2 * shape.kv_heads),
            threads: LANES,
            settings,
            tensors: &tensors,
        })?;

        let plan = pass.plans.iter().find(|plan| plan.window == layer.window);
        let plan = plan.expect("the pass was laid out for this shape");
        let attended = self.output(tokens, shape.heads * shape.head_dim, self.dtype)?;
        self.run(&Launch {
            kernel: "attend",
            blocks: plan.tiles.dim(0)? * shape.kv_heads,
            threads: TILE_THREADS,
            settings,
            tensors: &[
                &plan.tiles,
                &pass.places,
                &pass.blocks,
                &queries,
                keys,
                values,
                &attended,
                &plan.partials,
            ],
        })?;

        if let Some(merges) = &plan.merges {
            self.run(&Launch {
                kernel: "merge",
                blocks: merges.dim(0)? * shape.kv_heads,
                threads: self.max_head_dim,
                settings,
                tensors: &[merges, &plan.partials, &attended],
            })?;
        }
        Ok(attended)
    }

    pub(crate) fn gate(&self, rows: &Tensor, activation: Activation) -> Result<Tensor> {
        let (tokens, both_halves) = rows.dims2()?;
        let gated = self.output(tokens, both_halves / 2, self.dtype)?;
        let eights = gated.elem_count() / 8;
        let gate = Gate {
            row_size: (eights / tokens) as u32,
            total_size: eights as u32,
            is_gelu: (activation == Activation::Gelu).into(),
        };
        self.run(&Launch {
            kernel: "gate",
            blocks: eights.div_ceil(GATE_THREADS),
            threads: GATE_THREADS,
            settings: bytemuck::bytes_of(&gate),
            tensors: &[rows, &gated],
        })?;
        Ok(gated)
    }

    /// Zeroes all but the heaviest of each row's `weights`, as many as that row's `wanted` asks for.
    pub(crate) fn keep_enough(
        &self,
        search: Bisection,
        weights: &Tensor,
        wanted: &Tensor,
    ) -> Result<Tensor> {
        let (rows, vocabulary) = weights.dims2()?;
        let kept = self.output(rows, vocabulary, DType::F32)?;
        self.run(&Launch {
            kernel: "keep_enough",
            blocks: rows,
            threads: ROW_THREADS,
            settings: bytemuck::bytes_of(&search),
            tensors: &[weights, wanted, &kept],
        })?;
        Ok(kept)
    }

    /// A row of words for each item.
    fn upload<T: Pod>(&self, items: &[T]) -> Result<Tensor> {
        let words: &[u32] = bytemuck::cast_slice(items);
        Tensor::from_slice(words, (items.len(), ()), &self.device)
    }

    fn output(&self, rows: usize, columns: usize, dtype: DType) -> Result<Tensor> {
        // A number that the emulated kernel fails to write must show.
        if cfg!(test) {
            return Tensor::from_vec(vec![f32::NAN; rows * columns], (rows, ()), &self.device)?
                .to_dtype(dtype);
        }
        // SAFETY: a kernel writes each number before anything reads it.
        unsafe { Tensor::empty((rows, columns), dtype, &self.device) }
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        #[cfg(test)]
        if let Some(emulator) = &self.emulator {
            return emulator.run(launch);
        }
        let module = format!("{}-{}", self.dtype.as_str(), self.max_head_dim);
        driver::run(&self.device, &module, launch)
    }
}
