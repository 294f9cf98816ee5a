//! How many digits a figure keeps.

/// Drops the digits that are only floating-point noise.
pub(crate) fn tidy(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}
