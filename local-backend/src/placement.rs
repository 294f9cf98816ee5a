//! Puts a model on a device, with as large a KV cache as was asked for and fits.

use candle_core::quantized::GgmlDType;
use candle_core::utils::{cuda_is_available, metal_is_available};
use candle_core::{Device, Error};
use sysinfo::System;

use crate::compute::{Cpu, Tensors};
use crate::model::{Decoder, Model};
use crate::schedule::Capacity;
use crate::shape::BLOCK_TOKENS;
use crate::weights::Checkpoint;
use crate::{DeviceChoice, Options, Result};

const DEFAULT_CACHE_TOKENS: usize = 32_768;
const DEFAULT_SEQUENCES: usize = 64;
/// Larger chunks are no faster on a CPU, and keep running streams waiting longer.
const CPU_PREFILL: usize = 192;
const GPU_PREFILL: usize = 1024;
const MIB: usize = 1 << 20;

pub(crate) fn open(choice: DeviceChoice) -> Result<Device> {
    let lacking = |feature| Error::msg(format!("this binary was built without `--features {feature}`"));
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
    let (cpu, gpu) = (Cpu { caches_f32: kind == GgmlDType::F32 }, Tensors::new(device.clone(), kind));
    let value_bytes = if device.is_cpu() { cpu.value_bytes() } else { gpu.value_bytes() };
    let block_bytes = BLOCK_TOKENS * checkpoint.shape.cached_values() * value_bytes;
    let weight_bytes = checkpoint.bytes()?;
    let asked = options.kv_cache_mib.map(|mib| mib.get().saturating_mul(MIB));
    let blocks = cache_blocks(free_memory(device)?, weight_bytes, block_bytes, asked).map_err(Error::msg)?;
    tracing::info!(
        "loading {} MiB of {kind:?} weights on {:?}, with {} MiB of KV cache for {} tokens",
        weight_bytes / MIB,
        device.location(),
        blocks * block_bytes / MIB,
        blocks * BLOCK_TOKENS,
    );
    let sequences = options.max_sequences.map_or(DEFAULT_SEQUENCES, usize::from);
    Ok(match device {
        Device::Cpu => (
            Box::new(Decoder::load(cpu, checkpoint, blocks)?),
            Capacity { blocks, sequences, prefill: CPU_PREFILL },
        ),
        _ => (
            Box::new(Decoder::load(gpu, checkpoint, blocks)?),
            Capacity { blocks, sequences, prefill: GPU_PREFILL },
        ),
    })
}

fn cache_blocks(free: usize, weights: usize, block: usize, asked: Option<usize>) -> Result<usize, String> {
    let by_default =
        (DEFAULT_CACHE_TOKENS / BLOCK_TOKENS * block).min(free.saturating_sub(weights) / 2).max(block);
    match asked.unwrap_or(by_default) {
        cache if weights.saturating_add(cache) > free => Err(format!(
            "there is too little memory: the weights need {} MiB and the KV cache {} MiB, but {} MiB are free; \
             choose a smaller dtype or KV cache",
            weights / MIB,
            cache.div_ceil(MIB),
            free / MIB
        )),
        cache if cache < block => Err(format!("the KV cache must be at least {} MiB", block.div_ceil(MIB))),
        cache => Ok(cache / block),
    }
}

fn free_memory(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(gpu.cuda_stream().context().mem_get_info().map_err(Error::wrap)?.0),
        // Metal shares the host's memory.
        _ => {
            let mut system = System::new();
            system.refresh_memory();
            let in_container =
                system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
            Ok(system.available_memory().min(in_container.unwrap_or(u64::MAX)) as usize)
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
            [blocks(99_000, None), blocks(1200, None), blocks(1200, Some(150))],
            [Ok(2048), Ok(100), Ok(150)]
        );
        assert!(
            blocks(1200, Some(300)).unwrap_err().contains("need 1000 MiB and the KV cache 300 MiB, but 1200")
        );
        assert!(blocks(900, None).unwrap_err().contains("too little memory"));
    }
}
