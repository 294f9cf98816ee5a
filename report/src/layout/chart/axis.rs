//! A chart's horizontal axis: its scale and its ticks.

use std::ops::Range;

use jiff::Timestamp;

use crate::layout::table::grouped;

const DAY_SECONDS: f64 = 86_400.0;

#[derive(Clone, Copy)]
pub(crate) enum Axis {
    /// From zero.
    Linear(&'static str),
    /// A few chosen values, each with a tick. It is logarithmic where that spaces them more evenly.
    Steps(&'static str),
    /// Values are percentiles. Counting their nines spreads out the tail.
    Percentile,
    /// Values are seconds since 1970.
    Dates,
}

/// An axis that has been fitted to a chart's values.
pub(super) struct Scale {
    pub(super) label: String,
    /// From a value to its place.
    pub(super) place: fn(f64) -> f64,
    /// In places.
    pub(super) range: Range<f64>,
    /// Values and their texts, the most wanted first. `None` leaves them to plotters.
    pub(super) ticks: Option<Vec<(f64, String)>>,
}

impl Axis {
    /// `None` for no values.
    pub(super) fn fit(self, mut values: Vec<f64>) -> Option<Scale> {
        values.sort_by(f64::total_cmp);
        values.dedup();
        let largest = *values.last()?;
        Some(match self {
            Self::Linear(label) => Scale {
                label: label.to_owned(),
                place: |value| value,
                range: from_zero(largest),
                ticks: None,
            },
            Self::Steps(label) => steps(label, &values),
            Self::Percentile => percentiles(largest),
            Self::Dates => dates(&values),
        })
    }
}

/// So that a small difference does not look like a large one.
pub(super) fn from_zero(largest: f64) -> Range<f64> {
    0.0..largest.max(1e-3) * 1.06
}

fn steps(label: &str, values: &[f64]) -> Scale {
    let linear: fn(f64) -> f64 = |value| value;
    let is_geometric =
        values[0] > 0.0 && widest_gap(values, f64::log2) < 0.9 * widest_gap(values, linear);
    let ticks = Some(ticks_at(values, |value| tick(&value)));
    if is_geometric {
        Scale {
            label: format!("{label} (log scale)"),
            place: f64::log2,
            range: around(values, f64::log2),
            ticks,
        }
    } else {
        Scale {
            label: label.to_owned(),
            place: linear,
            range: from_zero(values[values.len() - 1]),
            ticks,
        }
    }
}

/// As a share of the whole span.
fn widest_gap(values: &[f64], place: fn(f64) -> f64) -> f64 {
    let span = place(values[values.len() - 1]) - place(values[0]);
    let gaps = values
        .windows(2)
        .map(|pair| place(pair[1]) - place(pair[0]));
    gaps.fold(0.0, f64::max) / span
}

fn percentiles(largest: f64) -> Scale {
    let nines = |percentile: f64| -(1.0 - percentile / 100.0).log10();
    let wanted = [50.0, 90.0, 99.0, 99.9, 99.99, 99.999, 0.0, 75.0, 95.0];
    let reached = wanted.into_iter().filter(|&value| value <= largest);
    Scale {
        label: "percentile".to_owned(),
        place: nines,
        range: from_zero(nines(largest)),
        ticks: Some(reached.map(|value| (value, format!("p{value}"))).collect()),
    }
}

fn dates(values: &[f64]) -> Scale {
    let written = |seconds: f64, format: &str| {
        let instant = Timestamp::from_second(seconds as i64).unwrap_or_default();
        instant.strftime(format).to_string()
    };
    let first = values[0];
    let format = match values[values.len() - 1] - first {
        ..600.0 => "%b %-d %T",
        span if span < 2.0 * DAY_SECONDS => "%b %-d %R",
        span if span < 300.0 * DAY_SECONDS => "%b %-d",
        _ => "%F",
    };
    Scale {
        label: format!("start of the run, UTC, from {}", written(first, "%F")),
        place: |value| value,
        range: around(values, |value| value),
        ticks: Some(ticks_at(values, |value| written(value, format))),
    }
}

/// With a margin at each end.
fn around(values: &[f64], place: fn(f64) -> f64) -> Range<f64> {
    let low = place(values[0]);
    let high = place(values[values.len() - 1]);
    let margin = if high > low { (high - low) * 0.06 } else { 1.0 };
    low - margin..high + margin
}

/// The two ends come first.
fn ticks_at(values: &[f64], text: impl Fn(f64) -> String) -> Vec<(f64, String)> {
    let ordered = values.last().into_iter().chain(values);
    ordered.map(|&value| (value, text(value))).collect()
}

pub(super) fn tick(&value: &f64) -> String {
    if value >= 100_000.0 {
        return grouped(&format!("{}k", (value / 100.0).round() / 10.0));
    }
    grouped(&((value * 1e9).round() / 1e9).to_string())
}
