//! Sixteen floats at a time, in the best instructions that this processor has.
//!
//! Every width does the same arithmetic in the same order.

/// Defines methods of [`Lanes`] whose bodies are a processor's intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name($($argument)*) $(-> $result)? {
            // SAFETY: `ways` has seen the instructions, each load stays within the array that it is
            // given, and a prefetch may name any address.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
use arm::ways;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
#[cfg(target_arch = "x86_64")]
use x86::ways;

pub(super) const LANES: usize = 16;
/// Adding this leaves a number's nearest integer in its low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub(crate) trait Lanes: Copy {
    /// Sixteen 32-bit integers.
    type Products: Copy;
    /// How many of these the processor's registers hold.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn from_f32(values: &[f32; LANES]) -> Self;
    fn from_f16(values: &[f16; LANES]) -> Self;
    fn from_bf16(values: &[bf16; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    fn mul(self, other: Self) -> Self;
    fn mul_add(self, factor: Self, sum: Self) -> Self;

    fn no_products() -> Self::Products;
    /// Adds to each lane the dot product of its two weights with `inputs`.
    fn add_products(
        sums: Self::Products,
        weights: &[[i8; 2]; LANES],
        inputs: [i16; 2],
    ) -> Self::Products;
    fn from_products(sums: Self::Products) -> Self;

    fn load(words: &[u32; LANES]) -> Self::Products;
    fn broadcast(word: i32) -> Self::Products;
    /// Shifts each lane left, or for a negative count right, and keeps the bits of `mask`.
    fn field(words: Self::Products, shift: i32, mask: u32) -> Self::Products;
    fn or(words: Self::Products, other: Self::Products) -> Self::Products;
    /// Adds to each lane the dot product of its four bytes, each under 128, with `inputs`.
    fn add_byte_products(
        sums: Self::Products,
        weights: Self::Products,
        inputs: [i8; 4],
    ) -> Self::Products;
    fn from_i8(values: &[i8; LANES]) -> Self;

    fn prefetch(_address: *const u8) {}
}

/// A number as weights and the KV cache store it.
pub(crate) trait Element: bytemuck::Pod + Into<f32> + Send + Sync {
    /// Then it needs a scale.
    const IS_INTEGER: bool = false;

    fn widen<V: Lanes>(values: &[Self; LANES]) -> V;
    fn narrow(into: &mut [Self], values: &[f32]);
}

macro_rules! element {
    ($type:ty, $widen:ident, $narrow:ident) => {
        impl Element for $type {
            #[inline(always)]
            fn widen<V: Lanes>(values: &[Self; LANES]) -> V {
                V::$widen(values)
            }

            fn narrow(into: &mut [Self], values: &[f32]) {
                into.$narrow(values)
            }
        }
    };
}

element!(f32, from_f32, copy_from_slice);
element!(f16, from_f16, convert_from_f32_slice);
element!(bf16, from_bf16, convert_from_f32_slice);

impl Element for i8 {
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn widen<V: Lanes>(values: &[Self; LANES]) -> V {
        V::from_i8(values)
    }

    fn narrow(into: &mut [Self], values: &[f32]) {
        for (integer, value) in into.iter_mut().zip(values) {
            *integer = (value + ROUNDER).to_bits() as i8;
        }
    }
}

/// `run` and all that it calls must be `#[inline(always)]`, to be compiled with `V`'s instructions.
pub(super) trait Kernel {
    fn run<V: Lanes>(self);
}

/// A way to run a kernel, with the name of its instructions. `None` if this processor lacks them.
type Way<K> = (&'static str, Option<unsafe fn(K)>);

#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
fn ways<K>() -> [Way<K>; 0] {
    []
}

pub(super) fn dispatch(kernel: impl Kernel) {
    if let Some(run) = ways().into_iter().find_map(|(_, way)| way) {
        // SAFETY: the processor has the instructions.
        return unsafe { run(kernel) };
    }
    kernel.run::<Portable>();
}

/// Runs a kernel in each way that this processor can, and gives each result with the way's name.
#[cfg(test)]
pub(super) fn in_every_way<T, K: Kernel>(run: impl Fn(&dyn Fn(K)) -> T) -> Vec<(&'static str, T)> {
    use std::io::Write;

    let mut results = vec![("portable code", run(&|kernel| kernel.run::<Portable>()))];
    for (name, way) in ways() {
        match way {
            // SAFETY: the processor has the instructions.
            Some(way) => results.push((name, run(&|kernel| unsafe { way(kernel) }))),
            // Past the test harness, which shows only what a failing test prints.
            None => {
                _ = writeln!(
                    std::io::stderr(),
                    "SKIPPED: this processor has no {name}, so that is not tested"
                );
            }
        }
    }
    results
}

/// Plain arithmetic, for any processor. The others are tested against it.
#[derive(Clone, Copy)]
struct Portable([f32; LANES]);

impl Lanes for Portable {
    type Products = [i32; LANES];
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn load(words: &[u32; LANES]) -> [i32; LANES] {
        words.map(u32::cast_signed)
    }

    #[inline(always)]
    fn broadcast(word: i32) -> [i32; LANES] {
        [word; LANES]
    }

    #[inline(always)]
    fn field(words: [i32; LANES], shift: i32, mask: u32) -> [i32; LANES] {
        words.map(|word| ((word as u32) << shift.max(0) >> (-shift).max(0) & mask) as i32)
    }

    #[inline(always)]
    fn or(words: [i32; LANES], other: [i32; LANES]) -> [i32; LANES] {
        std::array::from_fn(|lane| words[lane] | other[lane])
    }

    #[inline(always)]
    fn add_byte_products(
        sums: [i32; LANES],
        weights: [i32; LANES],
        inputs: [i8; 4],
    ) -> [i32; LANES] {
        let product =
            |lane: usize, at: usize| (weights[lane] >> (8 * at) & 0xFF) * i32::from(inputs[at]);
        std::array::from_fn(|lane| {
            sums[lane] + product(lane, 0) + product(lane, 1) + product(lane, 2) + product(lane, 3)
        })
    }

    #[inline(always)]
    fn from_i8(values: &[i8; LANES]) -> Self {
        Self(values.map(f32::from))
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn from_f32(values: &[f32; LANES]) -> Self {
        Self(*values)
    }

    #[inline(always)]
    fn from_f16(values: &[f16; LANES]) -> Self {
        let mut wide = [0.0; LANES];
        values.convert_to_f32_slice(&mut wide);
        Self(wide)
    }

    #[inline(always)]
    fn from_bf16(values: &[bf16; LANES]) -> Self {
        Self(values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16)))
    }

    #[inline(always)]
    fn no_products() -> [i32; LANES] {
        [0; LANES]
    }

    #[inline(always)]
    fn add_products(
        sums: [i32; LANES],
        weights: &[[i8; 2]; LANES],
        inputs: [i16; 2],
    ) -> [i32; LANES] {
        let product = |lane: usize, at: usize| i32::from(weights[lane][at]) * i32::from(inputs[at]);
        std::array::from_fn(|lane| sums[lane] + product(lane, 0) + product(lane, 1))
    }

    #[inline(always)]
    fn from_products(sums: [i32; LANES]) -> Self {
        Self(sums.map(|sum| sum as f32))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, sum: Self) -> Self {
        // Without the instruction, a fused multiply-add is a slow library call.
        Self(std::array::from_fn(|lane| {
            if cfg!(target_arch = "aarch64") {
                self.0[lane].mul_add(factor.0[lane], sum.0[lane])
            } else {
                self.0[lane] * factor.0[lane] + sum.0[lane]
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;

    /// Uses every operation once.
    struct Probe(Rc<Cell<[f32; LANES]>>);

    impl Kernel for Probe {
        #[inline(always)]
        fn run<V: Lanes>(self) {
            let lanes: [f32; LANES] = std::array::from_fn(|lane| lane as f32);
            let weights = lanes.map(|lane| [lane as i8, -128]);
            let products = (0..2).fold(V::no_products(), |sums, _| {
                V::add_products(sums, &weights, [-3, 1000])
            });

            // Bytes of 16 + the lane, 1, 1 and 1.
            let bytes = V::or(
                V::field(V::load(&lanes.map(|lane| (lane as u32) << 4)), -4, 15),
                V::field(V::broadcast(0x0080_8088), 1, !0),
            );
            let extra = V::from_products(V::add_byte_products(
                V::broadcast(-9),
                bytes,
                [-127, 2, 3, 4],
            ));
            let products = extra.mul_add(V::from_i8(&[-1; LANES]), V::from_products(products));
            let square = V::from_f16(&lanes.map(f16::from_f32))
                .mul(V::from_bf16(&lanes.map(bf16::from_f32)));
            self.0.set(
                square
                    .mul_add(V::from_f32(&lanes), products)
                    .mul(V::splat(0.5))
                    .to_array(),
            );
        }
    }

    #[test]
    fn every_width_that_this_processor_has_does_the_same_arithmetic() {
        let expected: [f32; LANES] = std::array::from_fn(|lane| {
            (lane.pow(3) as f32 - 6.0 * lane as f32 - 256e3 + 127.0 * (16 + lane) as f32) / 2.0
        });
        let probe = |run: &dyn Fn(Probe)| {
            let found = Rc::new(Cell::default());
            run(Probe(found.clone()));
            found.get()
        };
        for (way, found) in in_every_way(probe) {
            assert_eq!(found, expected, "{way}");
        }
    }
}
