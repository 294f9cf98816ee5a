//! How far one backend's choices are from the baseline's.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::store::Choice;

/// Logprobs come rounded, so a smaller share for all other tokens cannot be told from none.
const SMALLEST_REST: f64 = 1e-6;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Distance {
    pub(crate) positions: usize,
    /// Positions whose prefix could not be given to the backend as the same tokens.
    pub(crate) skipped: usize,
    /// Those at which it gave no text, or a NaN.
    pub(crate) broken: usize,
    pub(crate) top1: Option<f64>,
    pub(crate) kl: Option<f64>,
    pub(crate) kl_interval: Option<[f64; 2]>,
    /// How many of the positions have a KL divergence.
    #[serde(skip)]
    pub(super) scored: usize,
}

impl Distance {
    /// Of prompts, each with the baseline's choices and the backend's.
    pub(super) fn of<'a>(
        prompts: impl Iterator<Item = (&'a [Choice], &'a [Option<Choice>])>,
    ) -> Self {
        let (mut all, mut alike, mut sums) = (Self::default(), 0, Vec::new());
        for (baseline, other) in prompts {
            let pairs = Vec::from_iter(
                baseline
                    .iter()
                    .zip(other)
                    .filter_map(|(a, b)| Some((a, b.as_ref()?))),
            );
            all.positions += pairs.len();
            all.skipped += baseline.len() - pairs.len();
            all.broken += pairs.iter().filter(|(_, own)| is_broken(own)).count();
            alike += pairs.iter().filter(|(a, b)| a.token == b.token).count();
            let divergences = Vec::from_iter(pairs.iter().filter_map(|(a, b)| divergence(a, b)));
            sums.extend(
                (!divergences.is_empty())
                    .then(|| (divergences.iter().sum::<f64>(), divergences.len())),
            );
        }
        all.scored = sums.iter().map(|(_, count)| count).sum();
        let kl = (all.scored > 0)
            .then(|| sums.iter().map(|(sum, _)| sum).sum::<f64>() / all.scored as f64);
        let rounded = |value: f64| (value * 1e6).round() / 1e6;
        all.top1 = (all.positions > 0).then(|| rounded(alike as f64 / all.positions as f64));
        all.kl_interval = kl
            .and_then(|kl| interval(&sums, kl))
            .map(|ends| ends.map(rounded));
        all.kl = kl.map(rounded);
        all
    }
}

/// A model that chose to end its reply still has alternatives that are text.
fn is_broken(choice: &Choice) -> bool {
    choice.is_nan
        || (choice.token.is_empty() && choice.top.iter().all(|(token, _)| token.is_empty()))
}

/// 95%, with the prompts as the independent samples. Each has its sum and its number of positions.
fn interval(sums: &[(f64, usize)], mean: f64) -> Option<[f64; 2]> {
    let (prompts, positions) = (
        sums.len() as f64,
        sums.iter().map(|(_, count)| count).sum::<usize>() as f64,
    );
    let squares: f64 = sums
        .iter()
        .map(|&(sum, count)| (sum - mean * count as f64).powi(2))
        .sum();
    let students = StudentsT::new(0.0, 1.0, prompts - 1.0).ok()?;
    let reach =
        students.inverse_cdf(0.975) * (squares * prompts / (prompts - 1.0)).sqrt() / positions;
    Some([(mean - reach).max(0.0), mean + reach])
}

/// From the baseline's distribution to the other's, in nats, over the tokens that both list and one
/// bucket for the rest. `None` unless both list alternatives.
pub(super) fn divergence(baseline: &Choice, other: &Choice) -> Option<f64> {
    if baseline.top.len() < 2 || other.top.len() < 2 {
        return None;
    }
    let mut unlisted = (1.0
        - other
            .top
            .iter()
            .map(|(_, logprob)| logprob.exp())
            .sum::<f64>())
    .max(0.0);
    let least_listed = other.top.last()?.1.exp();
    let (mut sum, mut rest) = (0.0, (1.0, 1.0));
    for (token, logprob) in baseline
        .top
        .iter()
        .filter(|(token, _)| Choice::is_spelled_alike(token))
    {
        let p = logprob.exp();
        let q = match other.top.iter().find(|(own, _)| own == token) {
            Some((_, logprob)) => logprob.exp(),
            None if p <= least_listed => continue,
            // In the bucket, lists with nothing in common would look alike. It gets the most that it can have.
            None => {
                let most = least_listed.min(unlisted);
                unlisted -= most;
                most
            }
        };
        sum += term(p, q);
        rest = (rest.0 - p, rest.1 - q);
    }
    Some((sum + term(rest.0, rest.1)).max(0.0))
}

fn term(p: f64, q: f64) -> f64 {
    let [p, q] = [p, q].map(|share| share.max(SMALLEST_REST));
    p * (p / q).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(top: &[(&str, f64)]) -> Choice {
        let top = Vec::from_iter(
            top.iter()
                .map(|&(token, share)| (token.to_owned(), share.ln())),
        );
        Choice {
            token: top[0].0.clone(),
            top,
            is_nan: false,
        }
    }

    #[test]
    fn the_divergence_matches_worked_examples() {
        let baseline = choice(&[("a", 0.5), ("b", 0.3), ("<|end|>", 0.1)]);
        for (other, expected) in [
            (choice(&[("a", 0.5), ("b", 0.3), ("", 0.1)]), 0.0),
            // 0.5 ln(0.5/0.3) + 0.3 ln(0.3/0.4) + 0.2 ln(0.2/0.3)
            (choice(&[("b", 0.4), ("a", 0.3)]), 0.088_015),
            // 0.5 ln(0.5/0.05) + 0.3 ln(0.3/0.05) + 0.2 ln(0.2/0.9)
            (choice(&[("x", 0.8), ("y", 0.05)]), 1.388_005),
        ] {
            assert!(
                (divergence(&baseline, &other).unwrap() - expected).abs() < 1e-5,
                "{other:?}"
            );
        }
    }

    #[test]
    fn the_interval_comes_from_the_prompts() {
        // Prompt means of 0.1, 0.2 and 0.3: s is 0.1, and t(2) is 4.3027.
        let [low, high] = interval(&[(1.0, 10), (2.0, 10), (3.0, 10)], 0.2).unwrap();
        assert!(low == 0.0 && (high - 0.448_41).abs() < 1e-4, "{high}");
        assert_eq!(interval(&[(1.0, 10)], 0.1), None);
    }
}
