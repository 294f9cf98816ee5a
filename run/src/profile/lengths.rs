//! How long prompts and outputs are.

use std::fmt;

use rand::Rng;
use rand::seq::IndexedRandom;
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

/// Ten times the longest context in use; a slipped digit should not fill the memory.
pub const MAX_TOKENS: u32 = 10_000_000;
/// A normal distribution is cut off this many deviations out, so that it has a longest length.
const NORMAL_REACH: f64 = 4.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "must be a whole number, { min, max }, { mean, stddev }, or a list of { tokens, weight }"
)]
pub enum Lengths {
    Fixed(u32),
    Mixed(Vec<Weighted>),
    Uniform { min: u32, max: u32 },
    Normal { mean: f64, stddev: f64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Weighted {
    tokens: Lengths,
    weight: f64,
}

impl Lengths {
    pub(crate) fn check(&self) -> Result<(), String> {
        let problem = match self {
            Self::Mixed(shares)
                if shares.is_empty()
                    || shares
                        .iter()
                        .any(|share| !(share.weight > 0.0 && share.weight.is_finite())) =>
            {
                "needs parts with weights above 0"
            }
            Self::Mixed(shares) => return shares.iter().try_for_each(|share| share.tokens.check()),
            Self::Uniform { min, max } if min > max => "has `min` above `max`",
            Self::Normal { mean, stddev } if !(*mean >= 1.0 && *stddev >= 0.0) => {
                "needs a `mean` of 1 or more and a `stddev` of 0 or more"
            }
            Self::Fixed(0) | Self::Uniform { min: 0, .. } => "must be 1 or more",
            _ if self.longest() > MAX_TOKENS => {
                return Err(format!("must be at most {MAX_TOKENS}"));
            }
            _ => return Ok(()),
        };
        Err(problem.to_owned())
    }

    pub fn longest(&self) -> u32 {
        match *self {
            Self::Fixed(max) | Self::Uniform { max, .. } => max,
            Self::Normal { mean, stddev } => (mean + NORMAL_REACH * stddev).round() as u32,
            Self::Mixed(ref shares) => shares
                .iter()
                .map(|share| share.tokens.longest())
                .max()
                .unwrap_or(0),
        }
    }

    pub fn draw(&self, rng: &mut impl Rng) -> u32 {
        match *self {
            Self::Fixed(tokens) => tokens,
            Self::Uniform { min, max } => rng.random_range(min..=max),
            Self::Normal { mean, stddev } => {
                let deviations = rng
                    .sample::<f64, _>(StandardNormal)
                    .clamp(-NORMAL_REACH, NORMAL_REACH);
                ((mean + deviations * stddev).round() as u32).max(1)
            }
            Self::Mixed(ref shares) => shares
                .choose_weighted(rng, |share| share.weight)
                .map_or(1, |share| share.tokens.draw(rng)),
        }
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(tokens) => write!(f, "{tokens}"),
            Self::Uniform { min, max } => write!(f, "{min}–{max}"),
            Self::Normal { mean, stddev } => write!(f, "{mean}±{stddev}"),
            Self::Mixed(shares) => f.write_str(
                &shares
                    .iter()
                    .map(|share| share.tokens.to_string())
                    .collect::<Vec<_>>()
                    .join(" or "),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use statrs::statistics::Statistics;

    use super::*;

    #[test]
    fn each_distribution_has_its_mean_and_spread() {
        for (spec, mean, deviation) in [
            ("7", 7.0, 0.0),
            (r#"{"min": 100, "max": 200}"#, 150.0, 29.2),
            (r#"{"mean": 500, "stddev": 50}"#, 500.0, 50.0),
            (
                r#"[{"tokens": 10, "weight": 3}, {"tokens": 110, "weight": 1}]"#,
                35.0,
                43.3,
            ),
        ] {
            let lengths = serde_json::from_str::<Lengths>(spec).unwrap();
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
            let drawn: Vec<f64> = (0..10_000).map(|_| lengths.draw(&mut rng).into()).collect();
            assert!((drawn.iter().mean() - mean).abs() < 1.5, "{spec}");
            assert!((drawn.iter().std_dev() - deviation).abs() < 1.5, "{spec}");
            assert!(
                drawn
                    .iter()
                    .all(|&length| length <= lengths.longest().into()),
                "{spec}"
            );
        }
    }
}
