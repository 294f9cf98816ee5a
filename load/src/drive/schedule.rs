//! When each request of a rate is due. The schedule never looks at how the engine is doing.

use std::time::Duration;

use paceline_run::profile::LoadSpec;
use paceline_workload::Seed;
use rand::Rng;
use rand_distr::Gamma;

/// Longer rounds are scaled piece by piece, which bounds the memory.
const MAX_BLOCK: u64 = 100_000;

pub(super) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX / 4)
}

/// How many arrivals a round has. `None` where chance decides how many its duration holds.
pub(super) fn count(spec: &LoadSpec, rate: f64, requests: Option<u64>) -> Option<u64> {
    let is_exact = spec.gap_spread() == 0.0 || spec.exact_rate != Some(false);
    // Without the allowance, 3 × 0.1 would count as more than 0.3.
    let in_duration =
        |duration: Duration| (rate * duration.as_secs_f64() - 1e-9).ceil().max(1.0) as u64;
    requests
        .into_iter()
        .chain(spec.duration.filter(|_| is_exact).map(in_duration))
        .min()
}

/// Arrivals from time zero, without end. A few random gaps can be far from their mean, so they are
/// scaled until each `count` arrivals span just the time that evenly spaced ones would.
pub(super) fn arrivals(
    spec: &LoadSpec,
    rate: f64,
    seed: Seed,
    count: u64,
) -> Box<dyn Iterator<Item = Duration> + Send> {
    let spread = spec.gap_spread();
    if spread == 0.0 {
        return Box::new((0u64..).map(move |seq| seconds(seq as f64 / rate)));
    }

    let gaps = Gamma::new(spread.powi(-2), spread.powi(2) / rate)
        .expect("the profile's check keeps both above zero");
    let mut gaps = seed.with("arrivals", 0).rng().sample_iter(gaps);
    if spec.exact_rate == Some(false) {
        return Box::new(gaps.scan(0.0, |elapsed, gap| {
            Some(seconds(std::mem::replace(elapsed, *elapsed + gap)))
        }));
    }

    let size = count.div_ceil(count.div_ceil(MAX_BLOCK).max(1)).max(1);
    Box::new((0u64..).flat_map(move |block| {
        let drawn = gaps
            .by_ref()
            .take(size as usize - 1)
            .map(|gap: f64| gap.max(f64::MIN_POSITIVE));
        let offsets: Vec<_> = [0.0]
            .into_iter()
            .chain(drawn)
            .scan(0.0, |sum, gap| {
                *sum += gap;
                Some(*sum)
            })
            .collect();

        let span = offsets[offsets.len() - 1].max(f64::MIN_POSITIVE);
        offsets.into_iter().map(move |offset| {
            seconds(((block * size) as f64 + offset / span * (size - 1) as f64) / rate)
        })
    }))
}

#[cfg(test)]
mod tests {
    use statrs::statistics::Statistics;

    use super::*;
    use paceline_run::profile::Arrivals;

    fn times(arrivals: Arrivals, seed: u64, count: u64) -> Vec<f64> {
        let spec = LoadSpec {
            arrivals,
            ..LoadSpec::default()
        };
        super::arrivals(&spec, 50.0, Seed(seed), count)
            .take(count as usize)
            .map(|at| at.as_secs_f64())
            .collect()
    }

    #[test]
    fn each_kind_of_arrivals_keeps_the_rate_and_has_its_spread() {
        for (arrivals, spread) in [
            (Arrivals::Constant, 0.0),
            (Arrivals::Poisson, 1.0),
            (Arrivals::Bursty, 3.0),
        ] {
            let gaps: Vec<_> = times(arrivals, 1, 50_000)
                .windows(2)
                .map(|pair| (pair[1] - pair[0]) * 50.0)
                .collect();
            assert!((gaps.iter().mean() - 1.0).abs() < 0.04, "{arrivals:?}");
            assert!(
                (gaps.iter().std_dev() - spread).abs() < 0.15,
                "{arrivals:?}"
            );
        }
    }

    #[test]
    fn a_short_random_round_has_just_its_rate() {
        for (arrivals, seed) in
            (0..20).flat_map(|seed| [(Arrivals::Poisson, seed), (Arrivals::Bursty, seed)])
        {
            let times = times(arrivals, seed, 11);
            assert!(times.is_sorted(), "{times:?}");
            assert!(times[0] == 0.0, "{times:?}");
            assert!((times[10] - 0.2).abs() < 1e-6, "{times:?}");
        }
    }
}
