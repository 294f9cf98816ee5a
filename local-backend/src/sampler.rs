//! Picks the next token from a row of logits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::Tensor;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

use crate::{Result, device};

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
    #[serde(alias = "repeat_penalty")]
    pub(crate) repetition_penalty: Option<f32>,
    pub(crate) logit_bias: Option<HashMap<u32, f32>>,
}

/// One choice's settings, and its random numbers.
pub(crate) struct Sampler {
    settings: Arc<Sampling>,
    rng: StdRng,
}

/// All that decides one token, beside the logits.
#[derive(Debug, Default)]
pub(crate) struct Draw {
    pub(crate) adjustments: BTreeMap<u32, Adjustment>,
    pub(crate) temperature: f32,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    /// From 0 up to 1.
    pub(crate) chance: f64,
}

#[derive(Debug)]
pub(crate) struct Adjustment {
    /// Divides a positive logit and multiplies a negative one.
    pub(crate) penalty: f32,
    pub(crate) change: f32,
}

impl Sampler {
    /// `sample` tells apart the choices that share a prompt and a seed.
    pub(crate) fn new(settings: Arc<Sampling>, sample: u64) -> Self {
        let seed = settings.seed.map_or_else(rand::random, |seed| (seed as u64).wrapping_add(sample));
        Self { settings, rng: StdRng::seed_from_u64(seed) }
    }

    /// As in vLLM, the repetition penalty counts the prompt, and the other two only the output.
    pub(crate) fn draw(&mut self, prompt: &[u32], output: &[u32], banned: &[u32]) -> Draw {
        let settings = &*self.settings;
        let mut draw = Draw {
            adjustments: BTreeMap::new(),
            temperature: settings.temperature.unwrap_or(1.0),
            top_k: settings.top_k.filter(|&count| count > 0).map(|count| count as usize),
            top_p: settings.top_p.unwrap_or(1.0),
            min_p: settings.min_p.unwrap_or(0.0),
            chance: self.rng.random(),
        };
        if let Some(penalty) = settings.presence_penalty.filter(|&penalty| penalty != 0.0) {
            output.iter().for_each(|&token| draw.adjust(token).change = -penalty);
        }
        if let Some(penalty) = settings.frequency_penalty.filter(|&penalty| penalty != 0.0) {
            output.iter().for_each(|&token| draw.adjust(token).change -= penalty);
        }
        if let Some(penalty) = settings.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            prompt.iter().chain(output).for_each(|&token| draw.adjust(token).penalty = penalty);
        }
        settings.logit_bias.iter().flatten().for_each(|(&token, bias)| draw.adjust(token).change += bias);
        banned.iter().for_each(|&token| draw.adjust(token).change = f32::NEG_INFINITY);
        draw
    }
}

impl Draw {
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k == Some(1) || self.top_p == 0.0
    }

    fn adjust(&mut self, token: u32) -> &mut Adjustment {
        self.adjustments.entry(token).or_insert(Adjustment { penalty: 1.0, change: 0.0 })
    }

    fn pick(&self, logits: &[f32]) -> u32 {
        let mut weights = logits.to_vec();
        for (&token, Adjustment { penalty, change }) in &self.adjustments {
            let logit = &mut weights[token as usize];
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty } + change;
        }
        let peak = peak(&weights);
        if self.is_greedy() {
            return weights.iter().position(|&logit| logit == peak).unwrap_or(0) as u32;
        }
        weights.iter_mut().for_each(|logit| *logit = ((*logit - peak) / self.temperature).exp());
        let floor = self.floor(&weights).max(self.min_p);
        weights.iter_mut().filter(|weight| **weight < floor).for_each(|weight| *weight = 0.0);
        land(&weights, self.chance).0 as u32
    }

    /// The least weight that top-k and then top-p let through.
    fn floor(&self, weights: &[f32]) -> f32 {
        if self.top_k.is_none() && self.top_p >= 1.0 {
            return 0.0;
        }
        let mut kept = weights.to_vec();
        keep_largest(&mut kept, self.top_k.unwrap_or(usize::MAX), |&weight| weight);
        let mut wanted = f64::from(self.top_p) * kept.iter().copied().map(f64::from).sum::<f64>();
        let enough = kept.iter().find(|&&weight| {
            wanted -= f64::from(weight);
            wanted <= 0.0
        });
        enough.or(kept.last()).copied().unwrap_or(0.0)
    }
}

/// Which of `weights` a point `chance` of the way through their total falls in, and how far into it.
pub(crate) fn land(weights: &[f32], chance: f64) -> (usize, f64) {
    let mut left = chance * weights.iter().copied().map(f64::from).sum::<f64>();
    let mut landing = (0, 0.0);
    for (index, weight) in
        weights.iter().copied().map(f64::from).enumerate().filter(|(_, weight)| *weight > 0.0)
    {
        landing = (index, left / weight);
        left -= weight;
        if left < 0.0 {
            break;
        }
    }
    landing
}

fn peak(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Leaves the `count` largest, in descending order.
fn keep_largest<T>(entries: &mut Vec<T>, count: usize, key: impl Fn(&T) -> f32) {
    let descending = |a: &T, b: &T| key(b).total_cmp(&key(a));
    if count < entries.len() {
        entries.select_nth_unstable_by(count, descending);
        entries.truncate(count);
    }
    entries.sort_unstable_by(descending);
}

/// A token's logprob, and the likeliest tokens with theirs, before any setting is applied.
#[derive(Debug)]
pub(crate) struct Scores {
    pub(crate) chosen: f32,
    pub(crate) top: Vec<(u32, f32)>,
}

/// A row for each position that was asked for.
pub(crate) enum Logits {
    Host { values: Vec<f32>, vocabulary: usize },
    Device(Tensor),
}

impl Logits {
    pub(crate) fn pick(&self, draws: &[Draw]) -> Result<Vec<u32>> {
        match self {
            Self::Host { values, vocabulary } => {
                Ok(values.chunks(*vocabulary).zip(draws).map(|(row, draw)| draw.pick(row)).collect())
            }
            Self::Device(logits) => device::pick(logits, draws),
        }
    }

    pub(crate) fn row(&self, row: usize) -> Result<Vec<f32>> {
        match self {
            Self::Host { values, vocabulary } => Ok(values[row * vocabulary..][..*vocabulary].to_vec()),
            Self::Device(logits) => logits.get(row)?.to_vec1(),
        }
    }

    pub(crate) fn scores(&self, row: usize, chosen: u32, top: usize) -> Result<Scores> {
        let logits = self.row(row)?;
        let peak = peak(&logits);
        let total =
            peak + logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32;
        let mut listed: Vec<(u32, f32)> = (0..).zip(logits.iter().map(|logit| logit - total)).collect();
        keep_largest(&mut listed, top, |(_, logprob)| *logprob);
        listed.shrink_to_fit();
        Ok(Scores { chosen: logits[chosen as usize] - total, top: listed })
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use serde_json::{Value, json};

    use super::*;

    fn sampler(settings: &Value) -> Sampler {
        let settings: Sampling = serde_json::from_str(&settings.to_string()).unwrap();
        Sampler::new(Sampling { seed: Some(1), ..settings }.into(), 0)
    }

    #[test]
    fn each_setting_shapes_the_distribution_as_defined() {
        let logits = [0.5, 0.3, 0.15, 0.05].map(f32::ln);
        for (settings, expected) in [
            (json!({}), [0.5, 0.3, 0.15, 0.05]),
            (json!({"temperature": 0}), [1.0, 0.0, 0.0, 0.0]),
            (json!({"temperature": 0.5}), [0.685, 0.247, 0.062, 0.007]),
            (json!({"top_k": 2}), [0.625, 0.375, 0.0, 0.0]),
            (json!({"top_p": 0.9}), [0.526, 0.316, 0.158, 0.0]),
            (json!({"min_p": 0.5}), [0.625, 0.375, 0.0, 0.0]),
            (json!({"logit_bias": {"3": 100}}), [0.0, 0.0, 0.0, 1.0]),
            // The prompt is token 0, and the output so far is token 1, twice.
            (json!({"presence_penalty": 2f32.ln()}), [0.588, 0.176, 0.176, 0.059]),
            (json!({"frequency_penalty": 2f32.ln()}), [0.645, 0.097, 0.194, 0.065]),
            (json!({"repetition_penalty": 2}), [0.463, 0.167, 0.278, 0.093]),
        ] {
            let (mut sampler, mut shares) = (sampler(&settings), [0.0f32; 4]);
            for _ in 0..4000 {
                shares[sampler.draw(&[0], &[1, 1], &[]).pick(&logits) as usize] += 1.0 / 4000.0;
            }
            let is_close =
                shares.iter().zip(expected).all(|(seen, expected)| (seen - expected).abs() < 0.025);
            assert!(is_close, "{settings}: {shares:?}");
        }
    }

    #[test]
    fn the_device_picks_what_the_host_picks() {
        let settings = [
            json!({}),
            json!({"temperature": 0, "repetition_penalty": 1.5}),
            json!({"temperature": 1.7, "top_k": 20}),
            json!({"top_p": 0.6, "frequency_penalty": 1}),
            json!({"top_k": 50, "top_p": 0.9, "min_p": 0.3, "logit_bias": {"699": 4}}),
        ];
        let (mut samplers, vocabulary) = (settings.each_ref().map(sampler), 700);
        let (mut rng, seen) = (StdRng::seed_from_u64(3), Vec::from_iter(100..400));
        for _ in 0..40 {
            let values: Vec<f32> =
                (0..settings.len() * vocabulary).map(|_| rng.random_range(-6.0..6.0)).collect();
            let draws = samplers.each_mut().map(|sampler| sampler.draw(&[1, 2], &seen, &[5]));
            let device = Logits::Device(Tensor::from_slice(&values, ((), vocabulary), &Device::Cpu).unwrap());
            assert_eq!(
                device.pick(&draws).unwrap(),
                Logits::Host { values, vocabulary }.pick(&draws).unwrap()
            );
        }
    }
}
