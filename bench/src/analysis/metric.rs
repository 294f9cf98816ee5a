//! The figures on which backends are compared, each worked out for one round.

use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

use super::cell::Round;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Latency {
    Ttft,
    Itl,
    Tpot,
    E2e,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Metric {
    /// A latency at a percentile.
    Time(Latency, u8),
    OutputTokensPerS,
    RequestsPerS,
    GoodputPerS,
}

impl Latency {
    pub(crate) const ALL: [Self; 4] = [Self::Ttft, Self::Itl, Self::Tpot, Self::E2e];

    pub(crate) fn name(self) -> &'static str {
        ["ttft", "itl", "tpot", "e2e"][self as usize]
    }

    pub(crate) fn label(self) -> &'static str {
        ["TTFT", "ITL", "TPOT", "end-to-end"][self as usize]
    }

    pub(crate) fn of(self, round: &Round) -> Sample<'_> {
        match self {
            Self::Ttft => Sample::Sorted(&round.ttft_ms),
            Self::Itl => Sample::Micros(&round.itl),
            Self::Tpot => Sample::Sorted(&round.tpot_ms),
            Self::E2e => Sample::Sorted(&round.e2e_ms),
        }
    }
}

/// Times in milliseconds.
#[derive(Clone, Copy)]
pub(crate) enum Sample<'a> {
    Sorted(&'a [f32]),
    Micros(&'a Histogram<u64>),
}

impl Sample<'_> {
    pub(crate) fn len(self) -> u64 {
        match self {
            Self::Sorted(times) => times.len() as u64,
            Self::Micros(histogram) => histogram.len(),
        }
    }

    pub(crate) fn mean(self) -> Option<f64> {
        (self.len() > 0).then(|| match self {
            Self::Sorted(times) => {
                times.iter().map(|&time| f64::from(time)).sum::<f64>() / times.len() as f64
            }
            Self::Micros(histogram) => histogram.mean() / 1e3,
        })
    }

    /// Sorted values are interpolated as NumPy does, which is what other benchmarks report.
    pub(crate) fn quantile(self, quantile: f64) -> Option<f64> {
        (self.len() > 0).then(|| match self {
            Self::Sorted(times) => {
                let place = quantile * (times.len() - 1) as f64;
                let [below, above] =
                    [place.floor(), place.ceil()].map(|place| f64::from(times[place as usize]));
                below + (above - below) * place.fract()
            }
            Self::Micros(histogram) => {
                histogram.median_equivalent(histogram.value_at_quantile(quantile)) as f64 / 1e3
            }
        })
    }
}

impl Metric {
    pub(crate) const ALL: [Self; 14] = [
        Self::Time(Latency::Ttft, 50),
        Self::Time(Latency::Ttft, 90),
        Self::Time(Latency::Ttft, 99),
        Self::Time(Latency::Itl, 50),
        Self::Time(Latency::Itl, 99),
        Self::Time(Latency::Tpot, 50),
        Self::Time(Latency::Tpot, 90),
        Self::Time(Latency::Tpot, 99),
        Self::Time(Latency::E2e, 50),
        Self::Time(Latency::E2e, 90),
        Self::Time(Latency::E2e, 99),
        Self::OutputTokensPerS,
        Self::RequestsPerS,
        Self::GoodputPerS,
    ];

    /// What a gate and a precision target look at, and what a report leads with.
    pub(crate) const HEADLINE: [Self; 4] = [
        Self::Time(Latency::Ttft, 50),
        Self::Time(Latency::Tpot, 50),
        Self::Time(Latency::E2e, 50),
        Self::OutputTokensPerS,
    ];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|metric| metric.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> String {
        match self {
            Self::Time(latency, percentile) => format!("{}_p{percentile}", latency.name()),
            Self::OutputTokensPerS => "output_tokens_per_s".to_owned(),
            Self::RequestsPerS => "requests_per_s".to_owned(),
            Self::GoodputPerS => "goodput_per_s".to_owned(),
        }
    }

    pub(crate) fn label(self) -> String {
        match self {
            Self::Time(latency, percentile) => format!("{} p{percentile}", latency.label()),
            Self::OutputTokensPerS => "output tokens/s".to_owned(),
            Self::RequestsPerS => "requests/s".to_owned(),
            Self::GoodputPerS => "goodput/s".to_owned(),
        }
    }

    pub(crate) fn higher_is_better(self) -> bool {
        !matches!(self, Self::Time(..))
    }

    pub(crate) fn of(self, round: &Round) -> Option<f64> {
        match self {
            Self::Time(latency, percentile) => latency.of(round).quantile(f64::from(percentile) / 100.0),
            Self::OutputTokensPerS => round.per_second(round.output_tokens?),
            Self::RequestsPerS => round.per_second(round.ok),
            Self::GoodputPerS => round.per_second(round.within_slo),
        }
    }

    /// A tail percentile needs a sample beyond it, or it is only the maximum by another name.
    pub(crate) fn is_supported_by(self, round: &Round) -> bool {
        match self {
            Self::Time(latency, percentile @ 51..) => {
                latency.of(round).len() * u64::from(100 - percentile) >= 100
            }
            _ => true,
        }
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}
