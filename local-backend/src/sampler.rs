//! Picks the next token from a row of logits.

use std::collections::HashMap;

use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

/// A request's sampling fields. `null` means the default, as it does to OpenAI.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Sampling {
    pub(crate) temperature: Option<f32>,
    pub(crate) top_p: Option<f32>,
    pub(crate) min_p: Option<f32>,
    /// 0 and -1 both mean no limit.
    pub(crate) top_k: Option<i64>,
    pub(crate) seed: Option<i128>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    pub(crate) logit_bias: Option<HashMap<u32, f32>>,
}

/// A token with its logprob, and the likeliest tokens with theirs.
#[derive(Debug)]
pub(crate) struct Scores {
    pub(crate) chosen: f32,
    pub(crate) top: Vec<(u32, f32)>,
}

pub(crate) struct Sampler {
    settings: std::sync::Arc<Sampling>,
    rng: StdRng,
    counts: HashMap<u32, f32>,
}

impl Sampler {
    /// `sample` tells apart the choices that share a prompt and a seed.
    pub(crate) fn new(settings: std::sync::Arc<Sampling>, sample: u64) -> Self {
        let seed = settings.seed.map_or_else(rand::random, |seed| (seed as u64).wrapping_add(sample));
        Self { settings, rng: StdRng::seed_from_u64(seed), counts: HashMap::new() }
    }

    pub(crate) fn pick(&mut self, logits: &[f32], banned: &[u32]) -> u32 {
        let settings = &self.settings;
        let mut candidates: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        let (presence, frequency) =
            (settings.presence_penalty.unwrap_or(0.0), settings.frequency_penalty.unwrap_or(0.0));
        let penalties = self.counts.iter().map(|(&id, count)| (id, -presence - frequency * count));
        let biases = settings.logit_bias.iter().flatten().map(|(&id, &bias)| (id, bias));
        for (id, change) in penalties.chain(biases).chain(banned.iter().map(|&id| (id, f32::NEG_INFINITY))) {
            if let Some((_, logit)) = candidates.get_mut(id as usize) {
                *logit += change;
            }
        }
        let best = candidates.iter().copied().reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (best, best_logit) = best.unwrap_or_default();
        let temperature = settings.temperature.unwrap_or(1.0);
        let token = if temperature > 0.0 {
            candidates.iter_mut().for_each(|(_, logit)| *logit = ((*logit - best_logit) / temperature).exp());
            self.draw(candidates).unwrap_or(best)
        } else {
            best
        };
        *self.counts.entry(token).or_default() += 1.0;
        token
    }

    /// Weights are relative to the likeliest token's, which is 1.
    fn draw(&mut self, mut weighted: Vec<(u32, f32)>) -> Option<u32> {
        let settings = &self.settings;
        if let Some(top_k) = settings.top_k.filter(|&top_k| top_k > 0) {
            keep_largest(&mut weighted, top_k as usize);
        }
        if let Some(top_p) = settings.top_p.filter(|&top_p| top_p < 1.0) {
            keep_largest(&mut weighted, usize::MAX);
            let mut wanted = top_p * weighted.iter().map(|(_, weight)| weight).sum::<f32>();
            let enough = weighted.iter().position(|(_, weight)| {
                wanted -= weight;
                wanted <= 0.0
            });
            weighted.truncate(enough.map_or(usize::MAX, |last| last + 1));
        }
        weighted.retain(|&(_, weight)| weight >= settings.min_p.unwrap_or(0.0));
        let distribution = WeightedIndex::new(weighted.iter().map(|(_, weight)| weight)).ok()?;
        Some(weighted[self.rng.sample(distribution)].0)
    }
}

/// The model's own logprobs, before any sampling setting.
pub(crate) fn scores(logits: &[f32], chosen: u32, top: usize) -> Scores {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total =
        largest + logits.iter().map(|logit| f64::from(logit - largest).exp()).sum::<f64>().ln() as f32;
    let mut listed: Vec<(u32, f32)> = (0..).zip(logits.iter().map(|logit| logit - total)).collect();
    keep_largest(&mut listed, top);
    Scores { chosen: logits[chosen as usize] - total, top: listed }
}

/// Leaves the `count` largest, in descending order.
fn keep_largest(entries: &mut Vec<(u32, f32)>, count: usize) {
    let descending = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1);
    if count < entries.len() {
        entries.select_nth_unstable_by(count, descending);
        entries.truncate(count);
    }
    entries.sort_unstable_by(descending);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// How often each of four tokens, of probability 0.5, 0.3, 0.15 and 0.05, comes up.
    fn shares(settings: serde_json::Value) -> [f32; 4] {
        let mut settings: Sampling = serde_json::from_str(&settings.to_string()).unwrap();
        settings.seed = Some(1);
        let (mut sampler, mut shares) = (Sampler::new(settings.into(), 0), [0.0; 4]);
        for _ in 0..4000 {
            shares[sampler.pick(&[0.5, 0.3, 0.15, 0.05].map(f32::ln), &[]) as usize] += 1.0 / 4000.0;
        }
        shares
    }

    #[test]
    fn each_setting_shapes_the_distribution_as_defined() {
        for (settings, expected) in [
            (json!({}), [0.5, 0.3, 0.15, 0.05]),
            (json!({"temperature": 0}), [1.0, 0.0, 0.0, 0.0]),
            (json!({"temperature": 0.5}), [0.685, 0.247, 0.062, 0.007]),
            (json!({"top_k": 2}), [0.625, 0.375, 0.0, 0.0]),
            (json!({"top_p": 0.9}), [0.526, 0.316, 0.158, 0.0]),
            (json!({"min_p": 0.5}), [0.625, 0.375, 0.0, 0.0]),
            (json!({"logit_bias": {"3": 100}}), [0.0, 0.0, 0.0, 1.0]),
            (json!({"temperature": 0, "frequency_penalty": 2}), [0.25; 4]),
        ] {
            let seen = shares(settings.clone());
            assert!(
                seen.iter().zip(expected).all(|(seen, expected)| (seen - expected).abs() < 0.025),
                "{settings}: {seen:?}"
            );
        }
    }
}
