//! The small steps between multiplications, written so that the compiler vectorises them.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use super::simd::{Kernel, LANES, Lanes, ROUNDER};
use crate::shape::Activation;

/// 2 √(2 / π).
const GELU_SLOPE: f32 = SQRT_2 * FRAC_2_SQRT_PI;

/// Within 3e-7 of the true value, for arguments within ±80, to which it clamps. `f32::exp` is a
/// library call for each number.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // ln 2 in two parts, of which the first multiplies exactly.
    const LN_2: (f32, f32) = (
        355.0 / 512.0,
        (std::f64::consts::LN_2 - 355.0 / 512.0) as f32,
    );
    let x = x.clamp(-80.0, 80.0);
    let shifted = x * LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let rest = x - doublings * LN_2.0 - doublings * LN_2.1;
    let mut series = 1.0 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + term;
    }
    f32::from_bits(series.to_bits().wrapping_add(shifted.to_bits() << 23))
}

/// The largest magnitude, never zero, and a NaN if any is.
#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    // Positive floats sort as their bits do, and integers vectorise.
    f32::from_bits(values.iter().fold(1e-30f32.to_bits(), |most, value| {
        value.abs().to_bits().max(most)
    }))
}

pub(super) fn rms_norm(row: &mut [f32], weights: &[f32], epsilon: f32) {
    let mut squares = [0.0; LANES];
    for part in row.as_chunks::<LANES>().0 {
        squares
            .iter_mut()
            .zip(part)
            .for_each(|(sum, value)| *sum += value * value);
    }
    let scale = (squares.iter().sum::<f32>() / row.len() as f32 + epsilon)
        .sqrt()
        .recip();
    row.iter_mut()
        .zip(weights)
        .for_each(|(value, weight)| *value = *value * scale * weight);
}

/// Turns each pair of a head's dimensions, half a head apart, by its angle.
pub(super) fn rotate(head: &mut [f32], cosines: &[f32], sines: &[f32]) {
    let (first, second) = head.split_at_mut(cosines.len());
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// The activation of the first half of `input`, times its second half.
pub(super) struct Gate<'a> {
    pub(super) input: &'a [f32],
    pub(super) output: &'a mut [f32],
    pub(super) activation: Activation,
}

impl Kernel for Gate<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (gates, ups) = self.input.split_at(self.output.len());
        // GELU's tanh is a sigmoid of twice its argument, so both are x times a sigmoid.
        let (linear, cubic) = match self.activation {
            Activation::Silu => (1.0, 0.0),
            Activation::Gelu => (GELU_SLOPE, GELU_SLOPE * 0.044_715),
        };
        for (output, (&gate, up)) in self.output.iter_mut().zip(gates.iter().zip(ups)) {
            *output = gate / (1.0 + exp(-gate * (linear + cubic * gate * gate))) * up;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_as_close_as_it_says() {
        for x in (-80_000..=80_000).map(|step| step as f32 / 1000.0) {
            assert!(
                (f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7,
                "{x}"
            );
        }
    }
}
