//! The times of one latency, and their percentiles.

use hdrhistogram::Histogram;

/// Times in milliseconds.
#[derive(Clone, Copy)]
pub enum Sample<'a> {
    Sorted(&'a [f32]),
    Micros(&'a Histogram<u64>),
}

impl Sample<'_> {
    pub fn count(self) -> u64 {
        match self {
            Self::Sorted(times) => times.len() as u64,
            Self::Micros(histogram) => histogram.len(),
        }
    }

    pub(crate) fn mean(self) -> Option<f64> {
        (self.count() > 0).then(|| match self {
            Self::Sorted(times) => {
                times.iter().map(|&time| f64::from(time)).sum::<f64>() / times.len() as f64
            }
            Self::Micros(histogram) => histogram.mean() / 1e3,
        })
    }

    /// Sorted values are interpolated as NumPy does, which is what other benchmarks report.
    pub fn quantile(self, quantile: f64) -> Option<f64> {
        (self.count() > 0).then(|| match self {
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
