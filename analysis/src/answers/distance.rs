//! How far one backend's choices are from the baseline's.

use paceline_run::store::Choice;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::sheet::PromptPair;

/// Logprobs come rounded, so a smaller share for all other tokens cannot be told from none.
const SMALLEST_REST: f64 = 1e-6;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Distance {
    pub positions: usize,
    /// Positions whose prefix could not be given to the backend as the same tokens.
    pub skipped: usize,
    /// Those at which it gave no text, or a NaN.
    pub(crate) broken: usize,
    pub top1: Option<f64>,
    pub kl: Option<f64>,
    pub kl_interval: Option<[f64; 2]>,
    /// How many of the positions have a KL divergence, and in how many prompts.
    #[serde(skip)]
    pub(super) scored: usize,
    #[serde(skip)]
    pub(super) scored_prompts: usize,
}

/// The divergences at one prompt's positions.
#[derive(Clone, Copy, Default)]
struct PromptTotal {
    sum: f64,
    positions: usize,
}

impl Distance {
    pub(super) fn of<'a>(prompts: impl IntoIterator<Item = &'a PromptPair<'a>>) -> Self {
        let mut distance = Self::default();
        let mut same_tokens = 0;
        let mut totals = Vec::new();
        for (reference, followed) in prompts {
            let mut total = PromptTotal::default();
            for (position, expected) in reference.choices.iter().enumerate() {
                let Some(Some(own)) = followed.choices.get(position) else {
                    distance.skipped += 1;
                    continue;
                };
                distance.positions += 1;
                distance.broken += usize::from(is_broken(own));
                same_tokens += usize::from(own.token == expected.token);
                if let Some(kl) = divergence(expected, own) {
                    total.sum += kl;
                    total.positions += 1;
                }
            }
            totals.extend((total.positions > 0).then_some(total));
        }

        distance.scored = totals.iter().map(|total| total.positions).sum();
        distance.scored_prompts = totals.len();
        if distance.positions > 0 {
            distance.top1 = Some(six_decimals(same_tokens as f64 / distance.positions as f64));
        }
        if distance.scored > 0 {
            let mean = totals.iter().map(|total| total.sum).sum::<f64>() / distance.scored as f64;
            distance.kl = Some(six_decimals(mean));
            distance.kl_interval = interval(&totals, mean).map(|ends| ends.map(six_decimals));
        }
        distance
    }
}

pub(super) fn six_decimals(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

/// A model that chose to end its reply still has alternatives that are text.
fn is_broken(choice: &Choice) -> bool {
    choice.is_nan
        || (choice.token.is_empty() && choice.top.iter().all(|(token, _)| token.is_empty()))
}

/// 95%, with the prompts as the independent samples.
fn interval(totals: &[PromptTotal], mean: f64) -> Option<[f64; 2]> {
    let prompts = totals.len() as f64;
    let positions: usize = totals.iter().map(|total| total.positions).sum();
    let residual = |total: &PromptTotal| total.sum - mean * total.positions as f64;
    let squares: f64 = totals.iter().map(|total| residual(total).powi(2)).sum();
    let standard_error = (squares * prompts / (prompts - 1.0)).sqrt() / positions as f64;

    let students = StudentsT::new(0.0, 1.0, prompts - 1.0).ok()?;
    let reach = students.inverse_cdf(0.975) * standard_error;
    Some([(mean - reach).max(0.0), mean + reach])
}

/// What tells one token of a list from the others.
#[derive(Clone, Copy, PartialEq)]
enum TokenKey<'a> {
    Id(u32),
    Text(&'a str),
}

/// The keys of the baseline's list and of the other's. sglang decodes each token alone, which drops a
/// SentencePiece token's leading space; so where more tokens match that way, they are matched that way.
fn keys<'a>(baseline: &'a Choice, other: &'a Choice) -> [Vec<TokenKey<'a>>; 2] {
    if !baseline.top_ids.is_empty() && !other.top_ids.is_empty() {
        return [baseline, other]
            .map(|choice| choice.top_ids.iter().copied().map(TokenKey::Id).collect());
    }

    let as_given = |choice: &'a Choice| -> Vec<TokenKey<'a>> {
        choice
            .top
            .iter()
            .map(|(token, _)| TokenKey::Text(token))
            .collect()
    };
    let without_space = |choice: &'a Choice| -> Vec<TokenKey<'a>> {
        let texts = choice
            .top
            .iter()
            .map(|(token, _)| token.strip_prefix(' ').unwrap_or(token));
        texts.map(TokenKey::Text).collect()
    };

    let matches = |[first, second]: &[Vec<TokenKey>; 2]| {
        first.iter().filter(|key| second.contains(key)).count()
    };

    let mut best = [as_given(baseline), as_given(other)];
    for spelling in [
        [without_space(baseline), as_given(other)],
        [as_given(baseline), without_space(other)],
    ] {
        if matches(&spelling) > matches(&best) {
            best = spelling;
        }
    }
    best
}

/// From the baseline's distribution to the other's, in nats, over the tokens that both list and one
/// bucket for the rest. `None` unless both list alternatives.
pub(super) fn divergence(baseline: &Choice, other: &Choice) -> Option<f64> {
    if !baseline.is_scored() || !other.is_scored() {
        return None;
    }

    let [baseline_keys, other_keys] = keys(baseline, other);
    let is_ambiguous = |key: &TokenKey| {
        [&baseline_keys, &other_keys]
            .iter()
            .any(|keys| keys.iter().filter(|own| *own == key).count() > 1)
    };
    let listed: f64 = other.top.iter().map(|(_, logprob)| logprob.exp()).sum();
    let least_listed = other.top.last()?.1.exp();
    let mut unlisted = (1.0 - listed).max(0.0);

    let mut sum = 0.0;
    let mut baseline_rest = 1.0;
    let mut other_rest = 1.0;
    for (key, (token, logprob)) in baseline_keys.iter().zip(&baseline.top) {
        let has_reliable_key = matches!(key, TokenKey::Id(_)) || Choice::is_spelled_alike(token);
        let p = logprob.exp();
        let q = match other_keys.iter().position(|own| own == key) {
            _ if is_ambiguous(key) => continue,
            Some(rank) if has_reliable_key || token.starts_with("bytes:") => {
                other.top[rank].1.exp()
            }
            // In the bucket, lists with nothing in common would look alike. It gets the most that it can have.
            None if has_reliable_key && p > least_listed => {
                let most = least_listed.min(unlisted);
                unlisted -= most;
                most
            }
            _ => continue,
        };
        sum += term(p, q);
        baseline_rest -= p;
        other_rest -= q;
    }
    Some((sum + term(baseline_rest, other_rest)).max(0.0))
}

fn term(p: f64, q: f64) -> f64 {
    let [p, q] = [p, q].map(|share| share.max(SMALLEST_REST));
    p * (p / q).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(top: &[(&str, f64)]) -> Choice {
        Choice {
            token: top[0].0.to_owned(),
            top: top
                .iter()
                .map(|&(token, share)| (token.to_owned(), share.ln()))
                .collect(),
            ..Choice::default()
        }
    }

    #[track_caller]
    fn assert_divergence(baseline: &Choice, other: &Choice, expected: f64) {
        let kl = divergence(baseline, other).unwrap();
        assert!(
            (kl - expected).abs() < 1e-5,
            "{kl} from {baseline:?} to {other:?}"
        );
    }

    #[test]
    fn the_divergence_matches_worked_examples() {
        let baseline = choice(&[("a", 0.5), ("b", 0.3), ("<|end|>", 0.1)]);
        assert_divergence(
            &baseline,
            &choice(&[("a", 0.5), ("b", 0.3), ("", 0.1)]),
            0.0,
        );
        // 0.5 ln(0.5/0.3) + 0.3 ln(0.3/0.4) + 0.2 ln(0.2/0.3)
        assert_divergence(&baseline, &choice(&[("b", 0.4), ("a", 0.3)]), 0.088_015);
        // 0.5 ln(0.5/0.05) + 0.3 ln(0.3/0.05) + 0.2 ln(0.2/0.9)
        assert_divergence(&baseline, &choice(&[("x", 0.8), ("y", 0.05)]), 1.388_005);
    }

    #[test]
    fn tokens_that_lost_their_leading_space_are_still_matched() {
        let spaced = choice(&[(" the", 0.5), (" a", 0.3), (",", 0.1), ("a", 0.01)]);
        // As keys of one JSON object, the two spellings of "a" have become one, with the later's logprob.
        let dropped = choice(&[("the", 0.5), (",", 0.1), ("a", 0.01)]);
        assert_divergence(&spaced, &dropped, 0.0);
        assert_divergence(&dropped, &spaced, 0.0);
    }

    #[test]
    fn ids_tell_apart_tokens_that_are_spelled_alike() {
        let with_ids = |top_ids: [u32; 2]| Choice {
            top_ids: top_ids.into(),
            ..choice(&[("", 0.6), ("", 0.3)])
        };
        assert_divergence(&with_ids([1, 2]), &with_ids([1, 2]), 0.0);
        // 0.6 ln(0.6/0.3) + 0.3 ln(0.3/0.6)
        assert_divergence(&with_ids([1, 2]), &with_ids([2, 1]), 0.207_944);
    }

    #[test]
    fn the_interval_comes_from_the_prompts() {
        // Prompt means of 0.1, 0.2 and 0.3: s is 0.1, and t(2) is 4.3027.
        let totals = [1.0, 2.0, 3.0].map(|sum| PromptTotal { sum, positions: 10 });
        let [low, high] = interval(&totals, 0.2).unwrap();
        assert!(low == 0.0, "{high}");
        assert!((high - 0.448_41).abs() < 1e-4, "{high}");
        assert_eq!(interval(&totals[..1], 0.1), None);
    }
}
