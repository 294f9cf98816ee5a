//! The calls to CUDA's driver that candle does not make for us.

use candle_core::cuda_backend::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda_backend::cudarc::driver::sys::{
    CUdevice_attribute, CUmemPool_attribute, CUmemoryPool,
};
use candle_core::cuda_backend::cudarc::driver::{
    CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use candle_core::cuda_backend::{CudaDevice, WrapErr};
use candle_core::{DType, Device, Storage, Tensor};
use half::{bf16, f16};

use super::{Gpu, Launch};
use crate::Result;

/// Each module's name and PTX, from the build script.
const MODULES: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/modules.rs"));
/// The most that a kernel takes. Those that are not passed are null.
const TENSORS: usize = 8;

/// The driver copies only as much as the kernel's own struct holds.
#[repr(C)]
struct Settings([u32; 8]);

// SAFETY: it is plain numbers.
unsafe impl DeviceRepr for Settings {}

pub(crate) fn open(number: usize) -> Result<Device> {
    // By default each thread has its own stream, but one thread loads a model and another runs it.
    let gpu = CudaDevice::new_with_stream(number)?;
    // SAFETY: all of our work is on that one stream, which orders it without an event for each tensor.
    unsafe { gpu.disable_event_tracking() };

    // Otherwise the pool gives its spare memory back after each pass, and maps it again for the next.
    if let Some(pool) = pool_of(&gpu)? {
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut bytes = u64::MAX;
        // SAFETY: this attribute is a `u64`.
        unsafe { mem_pool::set_attribute(pool, threshold, (&raw mut bytes).cast()) }.w()?;
    }
    Ok(Device::Cuda(gpu))
}

fn pool_of(gpu: &CudaDevice) -> Result<Option<CUmemoryPool>> {
    let context = gpu.cuda_stream().context().clone();
    context.bind_to_thread().w()?;
    // SAFETY: the context keeps its device open.
    let find = || unsafe { device::get_mem_pool(context.cu_device()) }.w();
    context.has_async_alloc().then(find).transpose()
}

pub(crate) fn free_memory(device: &Device) -> Result<usize> {
    let gpu = device.as_cuda_device()?;
    device.synchronize()?;
    if let Some(pool) = pool_of(gpu)? {
        // SAFETY: it gives back only what nothing uses.
        unsafe { mem_pool::trim_to(pool, 0) }.w()?;
    }
    let (free, _) = gpu.cuda_stream().context().mem_get_info().w()?;
    Ok(free)
}

pub(crate) fn describe(device: &Device) -> Result<Gpu> {
    let context = device.as_cuda_device()?.cuda_stream().context().clone();
    let (generation, _) = context.compute_capability().w()?;
    let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    Ok(Gpu {
        name: context.name().w()?,
        has_bf16: generation >= 8,
        multiprocessors: context.attribute(count).w()? as usize,
    })
}

pub(super) fn run(device: &Device, module: &str, launch: &Launch) -> Result<()> {
    let gpu = device.as_cuda_device()?;
    let Some((_, ptx)) = MODULES.iter().find(|(name, _)| *name == module) else {
        candle_core::bail!("the kernels were not compiled for {module}");
    };
    let function = gpu.get_or_load_custom_func(launch.kernel, module, ptx)?;

    let mut settings = Settings([0; _]);
    bytemuck::bytes_of_mut(&mut settings.0)[..launch.settings.len()]
        .copy_from_slice(launch.settings);
    let stream = gpu.cuda_stream();
    let mut addresses = [0; TENSORS];
    for (address, tensor) in addresses.iter_mut().zip(launch.tensors) {
        *address = address_of(tensor, &stream)?;
    }

    let mut call = function.builder();
    call.arg(&settings);
    for address in &addresses {
        call.arg(address);
    }
    let config = LaunchConfig {
        grid_dim: (launch.blocks as u32, 1, 1),
        block_dim: (launch.threads as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: `Kernels` passes what each kernel declares, and sizes the tensors for the grid.
    unsafe { call.launch(config) }.w().map(drop)
}

fn address_of(tensor: &Tensor, stream: &CudaStream) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), Some((offset, _))) = (&*storage, layout.contiguous_offsets())
    else {
        candle_core::bail!("the kernels take contiguous tensors on the GPU");
    };
    let (start, _) = match tensor.dtype() {
        DType::BF16 => storage.as_cuda_slice::<bf16>()?.device_ptr(stream),
        DType::F16 => storage.as_cuda_slice::<f16>()?.device_ptr(stream),
        DType::F32 => storage.as_cuda_slice::<f32>()?.device_ptr(stream),
        _ => storage.as_cuda_slice::<u32>()?.device_ptr(stream),
    };
    Ok(start + (offset * tensor.dtype().size_in_bytes()) as u64)
}
