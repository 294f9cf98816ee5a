//! When each request is due. The schedule never looks at how the engine is doing.

use std::time::Duration;

use paceline_protocol::Load;
use rand::Rng;
use rand_distr::Gamma;

use crate::profile::{Arrivals, LoadSpec};
use crate::workload::Seed;

/// The gaps' standard deviation over their mean. Poisson arrivals have 1.
const DEFAULT_BURSTINESS: f64 = 3.0;

/// Times from the start of the round, or `None` for "as soon as there is room".
pub(super) fn due_times<'a>(
    spec: &LoadSpec,
    load: Load,
    seed: Seed,
    trace_time: impl Fn(u64) -> Option<Duration> + 'a,
) -> Box<dyn Iterator<Item = Option<Duration>> + 'a> {
    let seconds = |seconds: f64| Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    if let Some(speed) = load.replay {
        return Box::new((0..).map_while(trace_time).map(move |at| seconds(at.as_secs_f64() / speed)));
    }
    let Some(rate) = load.rate else { return Box::new(std::iter::repeat(None)) };
    let spread = match spec.arrivals {
        Arrivals::Constant => return Box::new((0u64..).map(move |seq| seconds(seq as f64 / rate))),
        Arrivals::Poisson => 1.0,
        Arrivals::Bursty => spec.burstiness.unwrap_or(DEFAULT_BURSTINESS),
    };
    let gaps = Gamma::new(spread.powi(-2), spread.powi(2) / rate)
        .expect("the profile's check keeps both above zero");
    let gaps = seed.with("arrivals", 0).rng().sample_iter(gaps);
    Box::new(gaps.scan(0.0, move |elapsed, gap| Some(seconds(std::mem::replace(elapsed, *elapsed + gap)))))
}

#[cfg(test)]
mod tests {
    use statrs::statistics::Statistics;

    use super::*;

    #[test]
    fn each_kind_of_arrivals_keeps_the_rate_and_has_its_spread() {
        for (arrivals, spread) in
            [(Arrivals::Constant, 0.0), (Arrivals::Poisson, 1.0), (Arrivals::Bursty, 3.0)]
        {
            let spec = LoadSpec { arrivals, ..LoadSpec::default() };
            let times: Vec<Duration> =
                due_times(&spec, spec.at_rate(50.0), Seed(1), |_| None).flatten().take(50_000).collect();
            let gaps: Vec<f64> =
                times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 50.0).collect();
            assert!((gaps.iter().mean() - 1.0).abs() < 0.04, "{arrivals:?}");
            assert!((gaps.iter().std_dev() - spread).abs() < 0.15, "{arrivals:?}");
        }
    }
}
