//! Puts a model on a device, with as large a KV cache as was asked for and fits.

use std::collections::BTreeSet;
use std::ops::Range;

use candle_core::quantized::GgmlDType;
use candle_core::utils::{cuda_is_available, metal_is_available};
use candle_core::{Device, Error};
use sysinfo::System;

use crate::compute::{Cpu, Tensors};
use crate::model::{Decoder, Model};
use crate::schedule::Capacity;
use crate::shape::{BLOCK_TOKENS, Chunk, Shape};
use crate::weights::{Checkpoint, byte_count};
use crate::{DeviceChoice, Options, Result};

const DEFAULT_CACHE_TOKENS: usize = 32_768;
const DEFAULT_SEQUENCES: usize = 64;
/// Larger chunks are no faster on a CPU, and keep running streams waiting longer.
const CPU_PREFILL: usize = 192;
const GPU_PREFILL: usize = 1024;
/// In the mean, for logits of about 1. It leaves room for BF16's rounding.
const MAX_KERNEL_GAP: f32 = 0.05;
const MIB: usize = 1 << 20;

pub(crate) fn open(choice: DeviceChoice) -> Result<Device> {
    let lacking = |feature| {
        Error::msg(format!(
            "this binary was built without `--features {feature}`"
        ))
    };
    match choice {
        DeviceChoice::Cuda(_) if !cuda_is_available() => Err(lacking("cuda")),
        DeviceChoice::Metal if !metal_is_available() => Err(lacking("metal")),
        DeviceChoice::Cuda(number) => Device::new_cuda(number),
        DeviceChoice::Metal => Device::new_metal(0),
        DeviceChoice::Cpu => Ok(Device::Cpu),
        DeviceChoice::Auto if metal_is_available() => Device::new_metal(0),
        DeviceChoice::Auto => Device::cuda_if_available(0).or_else(|error| {
            tracing::warn!("running on the CPU, because no GPU could be opened: {error}");
            Ok(Device::Cpu)
        }),
    }
}

pub(crate) fn load(
    checkpoint: &Checkpoint,
    device: &Device,
    options: &Options,
) -> Result<(Box<dyn Model>, Capacity)> {
    let kind = checkpoint.main_kind()?;
    let cpu = Cpu {
        caches_f32: kind == GgmlDType::F32,
    };
    let gpu = Tensors::new(device.clone(), kind);
    let value_bytes = if device.is_cpu() {
        cpu.value_bytes()
    } else {
        gpu.value_bytes()
    };
    let block_bytes = BLOCK_TOKENS * checkpoint.shape.cached_values() * value_bytes;
    let matrices = checkpoint.matrices()?;
    let held_as = |kind| {
        if device.is_cpu() {
            Cpu::held_as(kind)
        } else {
            kind
        }
    };

    let weight_bytes = matrices
        .iter()
        .map(|&(kind, numbers)| byte_count(held_as(kind), numbers))
        .sum();
    let widened: BTreeSet<_> = matrices
        .iter()
        .filter(|(kind, _)| held_as(*kind) != *kind)
        .map(|(kind, _)| format!("{kind:?}"))
        .collect();
    if !widened.is_empty() {
        tracing::warn!(
            "the CPU has no kernel for {}, so those weights are widened to Q8_0",
            widened.into_iter().collect::<Vec<_>>().join(" or ")
        );
    }

    let asked = options
        .kv_cache_mib
        .map(|mib| mib.get().saturating_mul(MIB));
    let blocks =
        cache_blocks(free_memory(device)?, weight_bytes, block_bytes, asked).map_err(Error::msg)?;
    tracing::info!(
        "loading {} MiB of {kind:?} weights on {:?}, with {} MiB of KV cache for {} tokens",
        weight_bytes / MIB,
        device.location(),
        blocks * block_bytes / MIB,
        blocks * BLOCK_TOKENS,
    );

    let sequences = options.max_sequences.map_or(DEFAULT_SEQUENCES, usize::from);
    let (mut model, prefill): (Box<dyn Model>, _) = match device {
        Device::Cpu => (
            Box::new(Decoder::load(cpu, checkpoint, blocks)?),
            CPU_PREFILL,
        ),
        _ => (
            Box::new(Decoder::load(
                with_sound_kernel(gpu, &checkpoint.shape, kind),
                checkpoint,
                blocks,
            )?),
            GPU_PREFILL,
        ),
    };

    model.try_out()?;
    Ok((
        model,
        Capacity {
            blocks,
            sequences,
            prefill,
        },
    ))
}

/// Keeps our attention kernel only if it agrees with the tensor operations, on seeded weights with this model's heads.
fn with_sound_kernel(mut gpu: Tensors, shape: &Shape, kind: GgmlDType) -> Tensors {
    let mut small = Shape::llama([
        2,
        256,
        256,
        shape.heads,
        shape.kv_heads,
        shape.head_dim,
        256,
    ]);

    small.layers[1].window = Some(150);
    let checkpoint = Checkpoint::seeded(small, false, Some(kind));
    let tokens: Vec<_> = (0..200).collect();
    let logits = |has_kernel| {
        let mut on = gpu.clone();
        on.has_kernel = has_kernel;
        let chunk = |range: Range<usize>, first: u32| Chunk {
            start: range.start,
            tokens: &tokens[range],
            blocks: (first..first + 13).rev().collect(),
        };
        let mut model = Decoder::load(on, &checkpoint, 26)?;
        model.forward(&[chunk(0..199, 0)])?;
        model.forward(&[chunk(199..200, 0), chunk(0..20, 13)])?;
        let logits = model.logits(&[0, 20])?;
        Ok::<_, Error>([logits.row(0)?, logits.row(1)?].concat())
    };

    let gap = || {
        Ok::<_, Error>(
            logits(true)?
                .iter()
                .zip(logits(false)?)
                .map(|(a, b)| (a - b).abs())
                .sum::<f32>()
                / 512.0,
        )
    };

    let fault = match gpu.has_kernel.then(gap) {
        None | Some(Ok(..MAX_KERNEL_GAP)) => return gpu,
        Some(Ok(gap)) => format!("is off by {gap:.1e} in the logits"),
        Some(Err(error)) => format!("failed ({error})"),
    };
    tracing::warn!("the attention kernel {fault}, so the slower tensor operations are used");
    gpu.has_kernel = false;
    gpu
}

fn cache_blocks(
    free: usize,
    weights: usize,
    block: usize,
    asked: Option<usize>,
) -> Result<usize, String> {
    let by_default = (DEFAULT_CACHE_TOKENS / BLOCK_TOKENS * block)
        .min(free.saturating_sub(weights) / 2)
        .max(block);
    match asked.unwrap_or(by_default) {
        cache if weights.saturating_add(cache) > free => Err(format!(
            "there is too little memory: the weights need {} MiB and the KV cache {} MiB, but {} MiB are free; \
             choose a smaller dtype or KV cache",
            weights / MIB,
            cache.div_ceil(MIB),
            free / MIB
        )),
        cache if cache < block => Err(format!(
            "the KV cache must be at least {} MiB",
            block.div_ceil(MIB)
        )),
        cache => Ok(cache / block),
    }
}

fn free_memory(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(gpu
            .cuda_stream()
            .context()
            .mem_get_info()
            .map_err(Error::wrap)?
            .0),
        // Metal shares the host's memory.
        _ => {
            let mut system = System::new();
            system.refresh_memory();
            let in_container = system
                .cgroup_limits()
                .map(|limits| limits.total_memory.saturating_sub(limits.rss));
            Ok(system
                .available_memory()
                .min(in_container.unwrap_or(u64::MAX)) as usize)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_shrinks_to_fit_unless_its_size_was_asked_for() {
        let blocks = |free, asked: Option<usize>| {
            cache_blocks(free * MIB, 1000 * MIB, MIB, asked.map(|mib| mib * MIB))
        };
        assert_eq!(
            [
                blocks(99_000, None),
                blocks(1200, None),
                blocks(1200, Some(150))
            ],
            [Ok(2048), Ok(100), Ok(150)]
        );

        assert!(
            blocks(1200, Some(300))
                .unwrap_err()
                .contains("need 1000 MiB and the KV cache 300 MiB, but 1200")
        );
        assert!(blocks(900, None).unwrap_err().contains("too little memory"));
    }
}
