//! NEON, with and without the dot product instructions. The type is private, so only the functions
//! that [`ways`] hands out can name it.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::array::from_fn;

use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Way};

/// The fastest first. Every 64-bit Arm processor has NEON.
pub(super) fn ways<K: Kernel>() -> [Way<K>; 2] {
    let has_dot_product = is_aarch64_feature_detected!("dotprod");
    [
        (
            "NEON with dot products",
            has_dot_product.then_some(with_dot_product as _),
        ),
        ("NEON", Some(with_neon as _)),
    ]
}

#[target_feature(enable = "dotprod")]
fn with_dot_product(kernel: impl Kernel) {
    kernel.run::<Neon<true>>();
}

fn with_neon(kernel: impl Kernel) {
    kernel.run::<Neon<false>>();
}

#[derive(Clone, Copy)]
struct Neon<const DOT_PRODUCT: bool>([float32x4_t; 4]);

/// Adds to each lane the dot product of its four bytes. Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, weights: int8x16_t, inputs: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {weights:v}.16b, {inputs:v}.16b",
            sums = inout(vreg) sums,
            weights = in(vreg) weights,
            inputs = in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The same from plain NEON.
#[inline]
#[target_feature(enable = "neon")]
fn multiply_and_fold(sums: int32x4_t, weights: int8x16_t, inputs: int8x16_t) -> int32x4_t {
    let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    let high = vmull_high_s8(weights, inputs);
    // No weight is negative, so the sum of two products fits 16 bits.
    vpadalq_s16(sums, vpaddq_s16(low, high))
}

impl<const DOT_PRODUCT: bool> Lanes for Neon<DOT_PRODUCT> {
    type Products = [int32x4_t; 4];
    const REGISTERS: usize = 8;

    intrinsics! {
        fn load(words: &[u32; LANES]) -> [int32x4_t; 4] {
            from_fn(|quarter| vld1q_s32(words.as_ptr().add(4 * quarter).cast()))
        }
        fn broadcast(word: i32) -> [int32x4_t; 4] { [vdupq_n_s32(word); 4] }
        fn field(words: [int32x4_t; 4], shift: i32, mask: u32) -> [int32x4_t; 4] {
            from_fn(|quarter| {
                let shifted = vshlq_u32(vreinterpretq_u32_s32(words[quarter]), vdupq_n_s32(shift));
                vreinterpretq_s32_u32(vandq_u32(shifted, vdupq_n_u32(mask)))
            })
        }
        fn or(words: [int32x4_t; 4], other: [int32x4_t; 4]) -> [int32x4_t; 4] {
            from_fn(|quarter| vorrq_s32(words[quarter], other[quarter]))
        }
        fn add_byte_products(mut sums: [int32x4_t; 4], weights: [int32x4_t; 4], inputs: [i8; 4]) -> [int32x4_t; 4] {
            let inputs = vreinterpretq_s8_s32(vdupq_n_s32(bytemuck::cast(inputs)));
            // Not in a closure, which would not be compiled with its caller's instructions.
            for quarter in 0..4 {
                let weights = vreinterpretq_s8_s32(weights[quarter]);
                sums[quarter] = if DOT_PRODUCT {
                    sdot(sums[quarter], weights, inputs)
                } else {
                    multiply_and_fold(sums[quarter], weights, inputs)
                };
            }
            sums
        }
        fn from_i8(values: &[i8; LANES]) -> Self {
            let bytes = vld1q_s8(values.as_ptr());
            let low = vmovl_s8(vget_low_s8(bytes));
            let high = vmovl_high_s8(bytes);
            Self::from_products([
                vmovl_s16(vget_low_s16(low)),
                vmovl_high_s16(low),
                vmovl_s16(vget_low_s16(high)),
                vmovl_high_s16(high),
            ])
        }
        fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 4]) }
        fn from_f32(values: &[f32; LANES]) -> Self {
            Self(from_fn(|quarter| vld1q_f32(values.as_ptr().add(4 * quarter))))
        }
        fn from_f16(values: &[f16; LANES]) -> Self {
            Self(from_fn(|quarter| {
                vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values.as_ptr().add(4 * quarter).cast())))
            }))
        }
        fn from_bf16(values: &[bf16; LANES]) -> Self {
            Self(from_fn(|quarter| {
                vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(values.as_ptr().add(4 * quarter).cast()), 16))
            }))
        }
        fn to_array(self) -> [f32; LANES] { std::mem::transmute::<[float32x4_t; 4], _>(self.0) }
        fn mul(self, other: Self) -> Self {
            Self(from_fn(|quarter| vmulq_f32(self.0[quarter], other.0[quarter])))
        }
        fn mul_add(self, factor: Self, sum: Self) -> Self {
            Self(from_fn(|quarter| vfmaq_f32(sum.0[quarter], self.0[quarter], factor.0[quarter])))
        }
        fn no_products() -> [int32x4_t; 4] { [vdupq_n_s32(0); 4] }
        fn add_products(mut sums: [int32x4_t; 4], weights: &[[i8; 2]; LANES], inputs: [i16; 2]) -> [int32x4_t; 4] {
            // This load sorts the pairs into their two columns.
            let int8x16x2_t(first, second) = vld2q_s8(weights.as_ptr().cast());
            for (column, input) in [(first, inputs[0]), (second, inputs[1])] {
                let low = vmovl_s8(vget_low_s8(column));
                let high = vmovl_high_s8(column);
                sums = [
                    vmlal_n_s16(sums[0], vget_low_s16(low), input),
                    vmlal_high_n_s16(sums[1], low, input),
                    vmlal_n_s16(sums[2], vget_low_s16(high), input),
                    vmlal_high_n_s16(sums[3], high, input),
                ];
            }
            sums
        }
        fn from_products(sums: [int32x4_t; 4]) -> Self {
            Self(from_fn(|quarter| vcvtq_f32_s32(sums[quarter])))
        }
    }
}
