//! Launches `paged_attention.cu`, which the build script has compiled for each type of number.

use candle_core::cuda_backend::cudarc::driver::{DeviceRepr, LaunchConfig, PushKernelArg};
use candle_core::cuda_backend::{CudaDType, CudaStorage, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{DType, Storage, Tensor};
use half::{bf16, f16};

use crate::Result;
use crate::shape::{LayerShape, Shape};

/// As in the kernel.
const THREADS: u32 = 128;
const MAX_HEAD_DIM: usize = 256;

macro_rules! ptx {
    ($element:literal) => {
        (
            $element,
            include_str!(concat!(env!("OUT_DIR"), "/", $element, ".ptx")),
        )
    };
}

/// `inputs` are the scaled queries, the cached keys and values, and the paging.
pub(super) fn attend(shape: &Shape, layer: &LayerShape, inputs: [&Tensor; 4]) -> Result<Tensor> {
    match inputs[0].dtype() {
        _ if shape.head_dim > MAX_HEAD_DIM => {
            candle_core::bail!("it takes heads of at most {MAX_HEAD_DIM} dimensions")
        }
        DType::BF16 => launch::<bf16>(ptx!("__nv_bfloat16"), shape, layer, inputs),
        DType::F16 => launch::<f16>(ptx!("__half"), shape, layer, inputs),
        _ => launch::<f32>(ptx!("float"), shape, layer, inputs),
    }
}

fn launch<T: CudaDType + DeviceRepr>(
    (module, ptx): (&str, &str),
    shape: &Shape,
    layer: &LayerShape,
    inputs: [&Tensor; 4],
) -> Result<Tensor> {
    let device = inputs[0].device().as_cuda_device()?;
    let length = inputs[0].elem_count();
    let stored = inputs.map(Tensor::storage_and_layout);
    let whole = |number: usize| match (&*stored[number].0, stored[number].1.contiguous_offsets()) {
        (Storage::Cuda(storage), Some((0, _))) => Ok(storage),
        _ => Err(candle_core::Error::msg(
            "the kernel takes whole tensors on the GPU",
        )),
    };

    let width = shape.heads * shape.head_dim;
    let function = device.get_or_load_custom_func("paged_attention", module, ptx)?;
    // SAFETY: the kernel writes every number of it.
    let mut output = unsafe { device.alloc::<T>(length) }?;
    let [kv_heads, head_dim, window] =
        [shape.kv_heads, shape.head_dim, layer.window.unwrap_or(0)].map(|size| size as u32);
    let mut call = function.builder();
    for number in 0..3 {
        call.arg(whole(number)?.as_cuda_slice::<T>()?);
    }

    call.arg(whole(3)?.as_cuda_slice::<u32>()?)
        .arg(&mut output)
        .arg(&kv_heads)
        .arg(&head_dim)
        .arg(&window);
    let grid_dim = ((length / width) as u32, shape.heads as u32, 1);

    // SAFETY: these are the kernel's arguments, and the paging names only blocks of the cache.
    unsafe {
        call.launch(LaunchConfig {
            grid_dim,
            block_dim: (THREADS, 1, 1),
            shared_mem_bytes: 0,
        })
    }
    .w()?;
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(output, device.clone()));
    Ok(Tensor::from_storage(
        storage,
        (length / width, width),
        BackpropOp::none(),
        false,
    ))
}
