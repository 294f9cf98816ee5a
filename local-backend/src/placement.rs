//! Puts a model on a device, with as large a KV cache as was asked for and fits.

use std::collections::BTreeSet;

use candle_core::quantized::GgmlDType;
use candle_core::utils::{cuda_is_available, metal_is_available};
use candle_core::{Device, Error};
use sysinfo::System;

use crate::compute::{AttentionCase, Cpu, Tensors};
use crate::model::{Decoder, Model};
use crate::schedule::Capacity;
use crate::shape::{BLOCK_TOKENS, Shape};
use crate::weights::{Checkpoint, byte_count};
use crate::{DeviceChoice, Options, Result, cuda};

/// The default where the cache shares the host's memory.
const HOST_CACHE_TOKENS: usize = 32_768;
const DEFAULT_SEQUENCES: usize = 64;
/// Larger chunks are no faster on a CPU, and keep running streams waiting longer.
const CPU_PREFILL: usize = 192;
const GPU_PREFILL: usize = 2048;
/// Long enough for the kernels to split a sequence.
const SELF_CHECK_CONTEXT: usize = 700;
const MIB: usize = 1 << 20;

/// Sizes in bytes.
struct Memory {
    free: usize,
    weights: usize,
    block: usize,
}

pub(crate) fn open(choice: DeviceChoice) -> Result<Device> {
    match choice {
        DeviceChoice::Metal if !metal_is_available() => Err(Error::msg(
            "this binary was built without `--features metal`",
        )),
        DeviceChoice::Cuda(number) => cuda::open(number),
        DeviceChoice::Metal => Device::new_metal(0),
        DeviceChoice::Auto if metal_is_available() => Device::new_metal(0),
        DeviceChoice::Auto if cuda_is_available() => cuda::open(0).or_else(|error| {
            tracing::warn!("running on the CPU, because no GPU could be opened: {error}");
            Ok(Device::Cpu)
        }),
        DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Device::Cpu),
    }
}

pub(crate) fn load(
    checkpoint: &Checkpoint,
    device: &Device,
    options: &Options,
) -> Result<(Box<dyn Model>, Capacity)> {
    let shape = &checkpoint.shape;
    let kind = checkpoint.main_kind()?;
    let by_default = if kind == GgmlDType::F32 {
        kind
    } else {
        GgmlDType::F16
    };
    let cpu = Cpu {
        cache_kind: options.kv_dtype.0.unwrap_or(by_default),
    };
    if options.kv_dtype.0.is_some() && !device.is_cpu() {
        return Err(Error::msg(
            "the KV cache's dtype can be chosen only on the CPU",
        ));
    }
    let gpu = Tensors::new(device.clone(), kind, shape)?;

    let matrices = checkpoint.matrices()?;
    let mut block = BLOCK_TOKENS * shape.cached_values() * gpu.dtype().size_in_bytes();
    let mut weights = weight_bytes(&matrices, |kind| gpu.held_as(kind));
    if device.is_cpu() {
        warn_of_widening(&matrices);
        block = cpu.block_bytes(shape);
        weights = weight_bytes(&matrices, Cpu::held_as);
    }
    let memory = Memory {
        free: free_memory(device)?,
        weights,
        block,
    };

    let sequences = options.max_sequences.map_or(DEFAULT_SEQUENCES, usize::from);
    let cache_bytes = match options.kv_cache_mib {
        Some(mib) => mib.get().saturating_mul(MIB),
        None if device.is_cuda() => memory.gpu_cache(sequences.saturating_mul(shape.context)),
        None => memory.host_cache(),
    };
    let blocks = memory.blocks(cache_bytes).map_err(Error::msg)?;
    tracing::info!(
        "loading {} MiB of {kind:?} weights on {:?}, with {} MiB of KV cache for {} tokens",
        weights / MIB,
        device.location(),
        blocks * memory.block / MIB,
        blocks * BLOCK_TOKENS,
    );

    let mut model: Box<dyn Model> = if device.is_cpu() {
        Box::new(Decoder::load(cpu, checkpoint, blocks)?)
    } else {
        let gpu = with_sound_kernels(gpu, shape);
        Box::new(Decoder::load(gpu, checkpoint, blocks)?)
    };
    model.try_out()?;

    let capacity = Capacity {
        blocks,
        sequences,
        prefill: if device.is_cpu() {
            CPU_PREFILL
        } else {
            GPU_PREFILL
        },
    };
    Ok((model, capacity))
}

fn weight_bytes(
    matrices: &[(GgmlDType, usize)],
    held_as: impl Fn(GgmlDType) -> GgmlDType,
) -> usize {
    let bytes = |&(kind, numbers)| byte_count(held_as(kind), numbers);
    matrices.iter().map(bytes).sum()
}

fn warn_of_widening(matrices: &[(GgmlDType, usize)]) {
    let widened: BTreeSet<_> = matrices
        .iter()
        .filter(|(kind, _)| Cpu::held_as(*kind) != *kind)
        .map(|(kind, _)| format!("{kind:?}"))
        .collect();
    if !widened.is_empty() {
        tracing::warn!(
            "the CPU has no kernel for {}, so those weights are widened to Q8_0",
            widened.into_iter().collect::<Vec<_>>().join(" or ")
        );
    }
}

/// Keeps our kernels only if, on this GPU and with this model's heads, they attend as the CPU does.
fn with_sound_kernels(mut gpu: Tensors, shape: &Shape) -> Tensors {
    if gpu.kernels.is_none() {
        return gpu;
    }
    let case = AttentionCase {
        heads: shape.heads,
        kv_heads: shape.kv_heads,
        head_dim: shape.head_dim,
        window: None,
        has_head_norms: true,
    };
    let fault = match case.disagreement(&gpu, SELF_CHECK_CONTEXT) {
        Ok(found) if found.is_allowed() => return gpu,
        Ok(found) => format!("is off by {:.1e}", found.error),
        Err(error) => format!("failed ({error})"),
    };
    tracing::warn!("the attention kernel {fault}, so the slower tensor operations are used");
    gpu.kernels = None;
    gpu
}

impl Memory {
    fn host_cache(&self) -> usize {
        self.cache_for(HOST_CACHE_TOKENS, self.spare() / 2)
    }

    /// A fifth is left for each pass's activations.
    fn gpu_cache(&self, most_tokens: usize) -> usize {
        self.cache_for(most_tokens, self.spare() / 5 * 4)
    }

    fn cache_for(&self, tokens: usize, most_bytes: usize) -> usize {
        let wanted = tokens.div_ceil(BLOCK_TOKENS).saturating_mul(self.block);
        wanted.min(most_bytes).max(self.block)
    }

    fn spare(&self) -> usize {
        self.free.saturating_sub(self.weights)
    }

    fn blocks(&self, cache: usize) -> Result<usize, String> {
        if self.weights.saturating_add(cache) > self.free {
            return Err(format!(
                "there is too little memory: the weights need {} MiB and the KV cache {} MiB, but {} MiB are free; \
                 choose a smaller dtype or KV cache",
                self.weights / MIB,
                cache.div_ceil(MIB),
                self.free / MIB
            ));
        }
        if cache < self.block {
            let least = self.block.div_ceil(MIB);
            return Err(format!("the KV cache must be at least {least} MiB"));
        }
        Ok(cache / self.block)
    }
}

fn free_memory(device: &Device) -> Result<usize> {
    if device.is_cuda() {
        return cuda::free_memory(device);
    }

    // Metal shares the host's memory.
    let mut system = System::new();
    system.refresh_memory();
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    Ok(system.available_memory().min(in_container) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(free_mib: usize) -> Memory {
        Memory {
            free: free_mib * MIB,
            weights: 1000 * MIB,
            block: MIB,
        }
    }

    #[test]
    fn the_default_cache_shrinks_to_fit() {
        assert_eq!(memory(99_000).host_cache(), 2048 * MIB);
        assert_eq!(memory(1200).host_cache(), 100 * MIB);
    }

    #[test]
    fn on_a_gpu_the_default_cache_is_most_of_what_is_free_but_no_more_than_can_be_used() {
        assert_eq!(memory(81_000).gpu_cache(usize::MAX), 64_000 * MIB);
        assert_eq!(memory(81_000).gpu_cache(64 * 8192), 32_768 * MIB);
    }

    #[test]
    fn a_cache_that_does_not_fit_is_refused() {
        assert_eq!(memory(1200).blocks(150 * MIB), Ok(150));
        let refusal = memory(1200).blocks(300 * MIB).unwrap_err();
        assert!(refusal.contains("need 1000 MiB and the KV cache 300 MiB, but 1200"));

        let too_small = memory(900);
        let refusal = too_small.blocks(too_small.host_cache()).unwrap_err();
        assert!(refusal.contains("too little memory"));
    }
}
