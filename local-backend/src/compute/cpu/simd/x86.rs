//! AVX2, AVX-512 and VNNI. The types are private, so only the functions that [`ways`] hands out
//! can name them.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Kernel, LANES, Lanes, Way};

/// The fastest first.
pub(super) fn ways<K: Kernel>() -> [Way<K>; 3] {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    let avx512 = is_x86_feature_detected!("avx512bw");
    [
        (
            "AVX-512 VNNI",
            (avx512 && is_x86_feature_detected!("avx512vnni")).then_some(with_vnni as _),
        ),
        ("AVX-512", avx512.then_some(with_avx512 as _)),
        ("AVX2", avx2.then_some(with_avx2 as _)),
    ]
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2(kernel: impl Kernel) {
    kernel.run::<Avx2>();
}

#[target_feature(enable = "avx512bw")]
fn with_avx512(kernel: impl Kernel) {
    kernel.run::<Avx512<false>>();
}

#[target_feature(enable = "avx512bw,avx512vnni")]
fn with_vnni(kernel: impl Kernel) {
    kernel.run::<Avx512<true>>();
}

#[derive(Clone, Copy)]
struct Avx2([__m256; 2]);

#[derive(Clone, Copy)]
struct Avx512<const VNNI: bool>(__m512);

/// Not a closure, which would not be compiled with its caller's instructions.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

impl Lanes for Avx2 {
    type Products = [__m256i; 2];
    const REGISTERS: usize = 8;

    intrinsics! {
        fn load(words: &[u32; LANES]) -> [__m256i; 2] {
            halves!(half => _mm256_loadu_si256(words.as_ptr().add(8 * half).cast()))
        }
        fn broadcast(word: i32) -> [__m256i; 2] { [_mm256_set1_epi32(word); 2] }
        fn field(words: [__m256i; 2], shift: i32, mask: u32) -> [__m256i; 2] {
            let left = _mm_cvtsi32_si128(shift.max(0));
            let right = _mm_cvtsi32_si128((-shift).max(0));
            let mask = _mm256_set1_epi32(mask as i32);
            halves!(half => _mm256_and_si256(_mm256_srl_epi32(_mm256_sll_epi32(words[half], left), right), mask))
        }
        fn or(words: [__m256i; 2], other: [__m256i; 2]) -> [__m256i; 2] {
            halves!(half => _mm256_or_si256(words[half], other[half]))
        }
        fn add_byte_products(sums: [__m256i; 2], weights: [__m256i; 2], inputs: [i8; 4]) -> [__m256i; 2] {
            let inputs = _mm256_set1_epi32(bytemuck::cast(inputs));
            let ones = _mm256_set1_epi16(1);
            halves!(half => {
                _mm256_add_epi32(sums[half], _mm256_madd_epi16(_mm256_maddubs_epi16(weights[half], inputs), ones))
            })
        }
        fn from_i8(values: &[i8; LANES]) -> Self {
            Self(halves!(half => {
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values.as_ptr().add(8 * half).cast())))
            }))
        }
        fn splat(value: f32) -> Self { Self([_mm256_set1_ps(value); 2]) }
        fn from_f32(values: &[f32; LANES]) -> Self {
            Self(halves!(half => _mm256_loadu_ps(values.as_ptr().add(8 * half))))
        }
        fn from_f16(values: &[f16; LANES]) -> Self {
            Self(halves!(half => _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().add(8 * half).cast()))))
        }
        fn from_bf16(values: &[bf16; LANES]) -> Self {
            Self(halves!(half => {
                let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(values.as_ptr().add(8 * half).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16))
            }))
        }
        fn to_array(self) -> [f32; LANES] { std::mem::transmute::<[__m256; 2], _>(self.0) }
        fn mul(self, other: Self) -> Self {
            Self(halves!(half => _mm256_mul_ps(self.0[half], other.0[half])))
        }
        fn mul_add(self, factor: Self, sum: Self) -> Self {
            Self(halves!(half => _mm256_fmadd_ps(self.0[half], factor.0[half], sum.0[half])))
        }
        fn no_products() -> [__m256i; 2] { [_mm256_setzero_si256(); 2] }
        fn add_products(sums: [__m256i; 2], weights: &[[i8; 2]; LANES], inputs: [i16; 2]) -> [__m256i; 2] {
            let inputs = _mm256_set1_epi32(bytemuck::cast(inputs));
            halves!(half => {
                let weights = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights.as_ptr().add(8 * half).cast()));
                _mm256_add_epi32(sums[half], _mm256_madd_epi16(weights, inputs))
            })
        }
        fn from_products(sums: [__m256i; 2]) -> Self { Self(halves!(half => _mm256_cvtepi32_ps(sums[half]))) }
        fn prefetch(address: *const u8) { _mm_prefetch(address.cast(), _MM_HINT_T0) }
    }
}

impl<const VNNI: bool> Lanes for Avx512<VNNI> {
    type Products = __m512i;
    const REGISTERS: usize = 32;

    intrinsics! {
        fn load(words: &[u32; LANES]) -> __m512i { _mm512_loadu_si512(words.as_ptr().cast()) }
        fn broadcast(word: i32) -> __m512i { _mm512_set1_epi32(word) }
        fn field(words: __m512i, shift: i32, mask: u32) -> __m512i {
            let left = _mm_cvtsi32_si128(shift.max(0));
            let right = _mm_cvtsi32_si128((-shift).max(0));
            _mm512_and_si512(_mm512_srl_epi32(_mm512_sll_epi32(words, left), right), _mm512_set1_epi32(mask as i32))
        }
        fn or(words: __m512i, other: __m512i) -> __m512i { _mm512_or_si512(words, other) }
        fn add_byte_products(sums: __m512i, weights: __m512i, inputs: [i8; 4]) -> __m512i {
            let inputs = _mm512_set1_epi32(bytemuck::cast(inputs));
            let ones = _mm512_set1_epi16(1);
            if VNNI { _mm512_dpbusd_epi32(sums, weights, inputs) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(weights, inputs), ones)) }
        }
        fn from_i8(values: &[i8; LANES]) -> Self {
            Self(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(values.as_ptr().cast()))))
        }
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn from_f32(values: &[f32; LANES]) -> Self { Self(_mm512_loadu_ps(values.as_ptr())) }
        fn from_f16(values: &[f16; LANES]) -> Self {
            Self(_mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast())))
        }
        fn from_bf16(values: &[bf16; LANES]) -> Self {
            let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(values.as_ptr().cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32(bits, 16)))
        }
        fn to_array(self) -> [f32; LANES] { std::mem::transmute::<__m512, _>(self.0) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, sum: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, sum.0)) }
        fn no_products() -> __m512i { _mm512_setzero_si512() }
        fn add_products(sums: __m512i, weights: &[[i8; 2]; LANES], inputs: [i16; 2]) -> __m512i {
            let weights = _mm512_cvtepi8_epi16(_mm256_loadu_si256(weights.as_ptr().cast()));
            let inputs = _mm512_set1_epi32(bytemuck::cast(inputs));
            if VNNI { _mm512_dpwssd_epi32(sums, weights, inputs) } else { _mm512_add_epi32(sums, _mm512_madd_epi16(weights, inputs)) }
        }
        fn from_products(sums: __m512i) -> Self { Self(_mm512_cvtepi32_ps(sums)) }
        fn prefetch(address: *const u8) { _mm_prefetch(address.cast(), _MM_HINT_T0) }
    }
}
