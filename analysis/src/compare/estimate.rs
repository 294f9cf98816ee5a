//! The ratio of two backends' figures, and how well independent samples pin it down.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::samples::{Samples, Side};

/// Advice to take more samples than this is no use.
const MOST_SAMPLES: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The other's figure over the baseline's. `None` where the baseline's is zero.
    pub(super) ratio: Option<f64>,
    pub(super) samples: usize,
    pub(super) scale: Scale,
    /// The other's mean less the baseline's, on the scale.
    difference: f64,
    /// `None` with a single sample.
    error: Option<StandardError>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scale {
    Logarithm,
    /// Shares of this figure. A round with no good request has no logarithm, and leaving that round
    /// out would flatter its backend.
    ShareOf(f64),
}

#[derive(Clone, Copy, Debug)]
struct StandardError {
    size: f64,
    degrees_of_freedom: f64,
}

impl Scale {
    fn apply(self, values: &[f64]) -> Vec<f64> {
        let scaled = |&value: &f64| match self {
            Self::Logarithm => value.ln(),
            Self::ShareOf(whole) => value / whole,
        };
        values.iter().map(scaled).collect()
    }
}

impl Estimate {
    /// `None` without samples, or with nothing but zeros.
    pub(super) fn from_samples(samples: &Samples) -> Option<Self> {
        let (baseline, other): (Vec<f64>, Vec<f64>) = match samples {
            Samples::Paired { pairs, .. } => pairs.iter().copied().unzip(),
            Samples::Unpaired { baseline, other } => {
                (baseline.values().to_vec(), other.values().to_vec())
            }
        };
        let larger_mean = baseline.iter().mean().max(other.iter().mean());
        if baseline.is_empty() || other.is_empty() || larger_mean == 0.0 {
            return None;
        }

        let has_zero = baseline.iter().chain(&other).any(|&value| value == 0.0);
        let scale = if has_zero {
            Scale::ShareOf(larger_mean)
        } else {
            Scale::Logarithm
        };
        let difference = scale.apply(&other).mean() - scale.apply(&baseline).mean();
        let ratio = match scale {
            Scale::Logarithm => difference.exp(),
            Scale::ShareOf(_) => other.iter().mean() / baseline.iter().mean(),
        };
        let error = match samples {
            Samples::Paired { pilot, .. } => {
                paired_error(&scale.apply(&baseline), &scale.apply(&other), *pilot)
            }
            Samples::Unpaired { baseline, other } => unpaired_error(baseline, other, scale),
        };

        Some(Self {
            ratio: ratio.is_finite().then_some(ratio),
            samples: baseline.len().min(other.len()),
            scale,
            difference,
            error,
        })
    }

    /// Bounds on the ratio, each of which is wrong with this probability.
    pub(super) fn bounds(&self, risk: f64) -> Option<[f64; 2]> {
        let error = self.error?;
        let reach = students_t(error.degrees_of_freedom, risk)? * error.size;
        Some([
            (self.difference - reach).exp(),
            (self.difference + reach).exp(),
        ])
    }

    /// The fewest samples like these whose bounds `are_enough`.
    pub(super) fn samples_until(
        &self,
        risk: f64,
        are_enough: impl Fn([f64; 2]) -> bool,
    ) -> Option<usize> {
        let size = self.error?.size;
        (self.samples + 1..=MOST_SAMPLES).find(|&samples| {
            let error = StandardError {
                size: size * (self.samples as f64 / samples as f64).sqrt(),
                degrees_of_freedom: (samples - 1) as f64,
            };
            let with_more = Self {
                error: Some(error),
                ..*self
            };
            with_more.bounds(risk).is_some_and(&are_enough)
        })
    }

    /// How many samples in all bring a 95% interval within this share of the ratio.
    pub(super) fn samples_for_precision(&self, precision: f64) -> u32 {
        let Some([_, high]) = self.bounds(0.025) else {
            return 0;
        };
        let reach = high.ln() - self.difference;
        (self.samples as f64 * (reach / precision.ln_1p()).powi(2)).ceil() as u32
    }
}

/// The value that Student's t exceeds with probability `risk`.
fn students_t(degrees_of_freedom: f64, risk: f64) -> Option<f64> {
    let distribution = StudentsT::new(0.0, 1.0, degrees_of_freedom).ok()?;
    Some(distribution.inverse_cdf(1.0 - risk))
}

/// Where rounds were added until the interval was narrow enough, the spread comes from the first
/// `pilot` rounds alone. That is Stein's two-stage procedure, and it keeps the 95% exact; using all
/// rounds would favour runs that stopped on a lucky, narrow start.
fn paired_error(baseline: &[f64], other: &[f64], pilot: Option<usize>) -> Option<StandardError> {
    let differences = baseline
        .iter()
        .zip(other)
        .map(|(baseline, other)| other - baseline);
    let first_stage: Vec<f64> = differences.take(pilot.unwrap_or(usize::MAX)).collect();
    (first_stage.len() > 1).then(|| StandardError {
        size: first_stage.iter().std_dev() / (baseline.len() as f64).sqrt(),
        degrees_of_freedom: (first_stage.len() - 1) as f64,
    })
}

fn unpaired_error(baseline: &Side, other: &Side, scale: Scale) -> Option<StandardError> {
    match (baseline, other) {
        (Side::Several(first), Side::Several(second)) => {
            Some(welch_error(&scale.apply(first), &scale.apply(second)))
        }
        (Side::Several(several), Side::Single(rounds))
        | (Side::Single(rounds), Side::Several(several)) => Some(prediction_error(
            &scale.apply(several),
            &scale.apply(rounds),
        )),
        (Side::Single(_), Side::Single(_)) => None,
    }
}

fn variance_of_mean(values: &[f64]) -> f64 {
    values.variance() / values.len() as f64
}

/// Welch's, with Satterthwaite's degrees of freedom.
fn welch_error(first: &[f64], second: &[f64]) -> StandardError {
    let variance = variance_of_mean(first) + variance_of_mean(second);
    let term = |values: &[f64]| variance_of_mean(values).powi(2) / (values.len() - 1) as f64;
    let degrees_of_freedom = variance.powi(2) / (term(first) + term(second));
    StandardError {
        size: variance.sqrt(),
        // With no spread at all, that is 0/0.
        degrees_of_freedom: degrees_of_freedom.max(1.0),
    }
}

/// That of a prediction interval for one more value like `several`. The newcomer's own `rounds`
/// count where they show it to be less certain than that.
fn prediction_error(several: &[f64], rounds: &[f64]) -> StandardError {
    let newcomer_variance = several.variance().max(variance_of_mean(rounds));
    StandardError {
        size: (variance_of_mean(several) + newcomer_variance).sqrt(),
        degrees_of_freedom: (several.len() - 1) as f64,
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_distr::StandardNormal;

    use super::*;

    fn paired(log_ratios: &[f64], pilot: Option<usize>) -> Estimate {
        let pairs = log_ratios.iter().map(|log| (1.0, log.exp())).collect();
        Estimate::from_samples(&Samples::Paired { pairs, pilot }).unwrap()
    }

    fn exponentials(logs: &[f64]) -> Vec<f64> {
        logs.iter().map(|log| log.exp()).collect()
    }

    #[track_caller]
    fn assert_bounds(estimate: Estimate, expected: [f64; 2]) {
        let [low, high] = estimate.bounds(0.025).unwrap();
        let miss = (low - expected[0]).abs() + (high - expected[1]).abs();
        assert!(miss < 2e-4, "{low} to {high}");
    }

    #[test]
    fn a_paired_interval_matches_a_worked_example() {
        // The mean log is -0.2, s is 0.1 and t(4) is 2.7764, which gives exp(-0.2 ± 0.12417).
        assert_bounds(
            paired(&[-0.3, -0.3, -0.2, -0.1, -0.1], None),
            [0.72313, 0.92697],
        );
        assert_eq!(paired(&[-0.3], None).bounds(0.025), None);
    }

    #[test]
    fn unpaired_intervals_match_worked_examples() {
        let estimate = |other| {
            let baseline = Side::Several(exponentials(&[-0.1, 0.0, 0.1]));
            Estimate::from_samples(&Samples::Unpaired { baseline, other }).unwrap()
        };
        // Both sides have an s of 0.1, so Welch gives exp(0.5 ± 2.7764 × 0.1 × √(2/3)).
        assert_bounds(
            estimate(Side::Several(exponentials(&[0.4, 0.5, 0.6]))),
            [1.31430, 2.06824],
        );
        // A prediction from three values gives exp(0.5 ± 4.3027 × 0.1 × √(4/3)).
        assert_bounds(
            estimate(Side::Single(exponentials(&[0.5]))),
            [1.00317, 2.70968],
        );
    }

    #[test]
    fn going_on_until_the_interval_is_narrow_reaches_it_and_keeps_its_95_percent() {
        let mut misses = 0;
        for seed in 0..1000 {
            let rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
            let mut logs = rng
                .sample_iter(StandardNormal)
                .map(|noise: f64| 0.04 * noise);
            let mut seen: Vec<f64> = logs.by_ref().take(5).collect();
            let needed = paired(&seen, Some(5)).samples_for_precision(0.02) as usize;
            seen.extend(logs.take(needed.saturating_sub(5)));

            let estimate = paired(&seen, Some(5));
            let [low, high] = estimate.bounds(0.025).unwrap();
            assert!(high / estimate.ratio.unwrap() <= 1.02 + 1e-9);
            misses += u32::from(!(low..=high).contains(&1.0));
        }
        // 5%, and two standard errors.
        assert!(misses <= 64, "{misses} of 1000");
    }
}
