//! The CUDA kernels, in the emulator, against the CPU.

use candle_core::Device;
use candle_core::quantized::GgmlDType;
use half::bf16;

use super::{AttentionCase, Compute, Cpu, Tensors, relative_error};
use crate::shape::{Activation, Shape};
use crate::weights::Weights;

/// Long enough for the plan to split both a decode and a chunk's last tile.
const CONTEXT: usize = 700;
const PLAIN: AttentionCase = AttentionCase {
    heads: 2,
    kv_heads: 1,
    head_dim: 64,
    window: None,
    has_head_norms: false,
};

fn assert_agrees(case: AttentionCase, device: &Tensors) {
    let found = case.disagreement(device, CONTEXT).unwrap();
    assert!(found.is_allowed(), "off by {}", found.error);
    assert!(found.error > 0.0);
}

#[test]
fn the_kernels_attend_as_the_cpu_does() {
    let case = AttentionCase {
        heads: 6,
        kv_heads: 2,
        ..PLAIN
    };
    assert_agrees(case, &Tensors::emulated(case.head_dim));
}

#[test]
fn the_kernels_norm_and_pad_a_head_of_an_odd_size() {
    let case = AttentionCase {
        head_dim: 80,
        has_head_norms: true,
        ..PLAIN
    };
    assert_agrees(case, &Tensors::emulated(case.head_dim));
}

#[test]
fn the_kernels_keep_to_a_window_with_the_largest_heads() {
    let case = AttentionCase {
        heads: 1,
        head_dim: 256,
        window: Some(300),
        ..PLAIN
    };
    assert_agrees(case, &Tensors::emulated(case.head_dim));
}

#[test]
fn tensor_operations_attend_as_the_cpu_does() {
    let shape = Shape::llama([1; 7]);
    let case = AttentionCase {
        window: Some(20),
        has_head_norms: true,
        ..PLAIN
    };
    let device = Tensors::new(Device::Cpu, GgmlDType::F32, &shape).unwrap();
    assert_agrees(case, &device);
}

fn gated<C: Compute>(on: &C, activation: Activation) -> Vec<f32> {
    let columns = 2 * 736;
    let number = |at: usize| bf16::from_f32((at * at % 97) as f32 / 16.0 - 3.0);
    let numbers: Vec<_> = (0..3 * columns).map(number).collect();
    let table = on.matrix(&Weights {
        kind: GgmlDType::BF16,
        columns,
        bytes: bytemuck::cast_slice(&numbers).to_vec(),
    });
    let rows = on.look_up(&table.unwrap(), &[2, 0, 1]).unwrap();
    on.to_host(on.gate(&rows, activation).unwrap()).unwrap()
}

#[test]
fn the_kernel_gates_as_the_cpu_does() {
    let device = Tensors::emulated(64);
    for activation in [Activation::Silu, Activation::Gelu] {
        let expected = gated(&Cpu::EXACT, activation);
        let error = relative_error(&gated(&device, activation), &expected);
        assert!(error < 3e-3, "{activation:?}: {error}");
    }
}

#[test]
fn gemma_is_never_computed_in_f16() {
    let mut shape = Shape::llama([1; 7]);
    let held_as = |shape: &Shape| {
        let device = Tensors::new(Device::Cpu, GgmlDType::F16, shape).unwrap();
        device.held_as(GgmlDType::F16)
    };
    assert_eq!(held_as(&shape), GgmlDType::F16);
    shape.layers[0].has_post_norms = true;
    assert_eq!(held_as(&shape), GgmlDType::F32);
}
