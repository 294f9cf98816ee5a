//! A 95% interval for a ratio, from the logarithms of its value in each round.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// t × s: the interval's half-width is this over the root of the number of rounds.
fn scatter(logs: &[f64]) -> Option<f64> {
    let students = StudentsT::new(0.0, 1.0, logs.len().checked_sub(1)? as f64).ok()?;
    Some(students.inverse_cdf(0.975) * logs.std_dev())
}

/// The geometric mean, and its interval if there are two rounds or more.
///
/// Where rounds were added until the interval was narrow enough, the spread comes from the first
/// `pilot` rounds alone. That is Stein's two-stage procedure, and it keeps the 95% exact; using
/// all rounds would favour runs that stopped on a lucky, narrow start.
pub(super) fn ratio(logs: &[f64], pilot: Option<usize>) -> Option<(f64, Option<[f64; 2]>)> {
    let mean = (!logs.is_empty()).then(|| logs.mean())?;
    let reach = scatter(&logs[..pilot.unwrap_or(usize::MAX).min(logs.len())])
        .map(|scatter| scatter / (logs.len() as f64).sqrt());
    Some((
        mean.exp(),
        reach.map(|reach| [(mean - reach).exp(), (mean + reach).exp()]),
    ))
}

pub(super) fn rounds_for(pilot: &[f64], precision: f64) -> u32 {
    scatter(pilot).map_or(0, |scatter| {
        (scatter / precision.ln_1p()).powi(2).ceil() as u32
    })
}

/// The bounds that the ratio is above, and below, each with 95% confidence.
pub(super) fn one_sided(logs: &[f64]) -> Option<[f64; 2]> {
    let reach = one_sided_reach(logs.len(), logs.std_dev())?;
    Some([(logs.mean() - reach).exp(), (logs.mean() + reach).exp()])
}

/// How many rounds like these would bring a one-sided bound within `distance` of the mean.
pub(super) fn rounds_to_settle(logs: &[f64], distance: f64) -> Option<usize> {
    (logs.len() + 1..=1000).find(|&rounds| {
        one_sided_reach(rounds, logs.std_dev()).is_some_and(|reach| reach < distance)
    })
}

fn one_sided_reach(rounds: usize, deviation: f64) -> Option<f64> {
    let students = StudentsT::new(0.0, 1.0, rounds.checked_sub(1)? as f64).ok()?;
    Some(students.inverse_cdf(0.95) * deviation / (rounds as f64).sqrt())
}

/// The mean, and how far to either side it is known, such that all of `claims` like it hold with 95% confidence.
pub(super) fn among(values: &[f64], claims: usize) -> Option<(f64, f64)> {
    let students = StudentsT::new(0.0, 1.0, values.len().checked_sub(1)? as f64).ok()?;
    let quantile = students.inverse_cdf(1.0 - 0.025 / claims.max(1) as f64);
    Some((
        values.mean(),
        quantile * values.std_dev() / (values.len() as f64).sqrt(),
    ))
}
