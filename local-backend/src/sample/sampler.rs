//! Picks the next token from a row of logits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

/// A request's sampling fields. `null` means the default, as it does to OpenAI.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct SamplingFields {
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
    settings: Arc<SamplingFields>,
    rng: StdRng,
}

/// All that decides one token, beside the logits.
#[derive(Debug, Default)]
pub(crate) struct SamplingParams {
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
    pub(crate) fn new(settings: Arc<SamplingFields>, sample: u64) -> Self {
        let seed = settings
            .seed
            .map_or_else(rand::random, |seed| (seed as u64).wrapping_add(sample));
        Self {
            settings,
            rng: StdRng::seed_from_u64(seed),
        }
    }

    /// As in vLLM, the repetition penalty counts the prompt, and the other two only the output.
    pub(crate) fn params(
        &mut self,
        prompt: &[u32],
        output: &[u32],
        banned: &[u32],
    ) -> SamplingParams {
        let settings = &*self.settings;
        let mut next = SamplingParams {
            adjustments: BTreeMap::new(),
            temperature: settings.temperature.unwrap_or(1.0),
            top_k: settings
                .top_k
                .filter(|&count| count > 0)
                .map(|count| count as usize),
            top_p: settings.top_p.unwrap_or(1.0),
            min_p: settings.min_p.unwrap_or(0.0),
            chance: self.rng.random(),
        };

        if let Some(penalty) = settings.presence_penalty.filter(|&penalty| penalty != 0.0) {
            for &token in output {
                next.adjust(token).change = -penalty;
            }
        }
        if let Some(penalty) = settings.frequency_penalty.filter(|&penalty| penalty != 0.0) {
            for &token in output {
                next.adjust(token).change -= penalty;
            }
        }

        if let Some(penalty) = settings
            .repetition_penalty
            .filter(|&penalty| penalty != 1.0)
        {
            for &token in prompt.iter().chain(output) {
                next.adjust(token).penalty = penalty;
            }
        }
        for (&token, bias) in settings.logit_bias.iter().flatten() {
            next.adjust(token).change += bias;
        }

        for &token in banned {
            next.adjust(token).change = f32::NEG_INFINITY;
        }
        next
    }

    pub(crate) fn draw_again(&mut self, params: SamplingParams, logits: &[f32]) -> u32 {
        let chance = self.rng.random();
        SamplingParams { chance, ..params }.pick(logits)
    }
}

impl SamplingParams {
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k == Some(1) || self.top_p == 0.0
    }

    fn adjust(&mut self, token: u32) -> &mut Adjustment {
        self.adjustments.entry(token).or_insert(Adjustment {
            penalty: 1.0,
            change: 0.0,
        })
    }

    pub(super) fn pick(&self, logits: &[f32]) -> u32 {
        let mut weights = logits.to_vec();
        for (&token, Adjustment { penalty, change }) in &self.adjustments {
            let logit = &mut weights[token as usize];
            *logit = if *logit > 0.0 {
                *logit / penalty
            } else {
                *logit * penalty
            } + change;
        }

        let peak = peak(&weights);
        if self.is_greedy() {
            return weights.iter().position(|&logit| logit == peak).unwrap_or(0) as u32;
        }
        for logit in &mut weights {
            *logit = ((*logit - peak) / self.temperature).exp();
        }

        let floor = self.floor(&weights).max(self.min_p);
        for weight in weights.iter_mut().filter(|weight| **weight < floor) {
            *weight = 0.0;
        }
        land(&weights, self.chance).0 as u32
    }

    /// The least weight that top-k and then top-p let through.
    fn floor(&self, weights: &[f32]) -> f32 {
        if self.top_k.is_none() && self.top_p >= 1.0 {
            return 0.0;
        }
        let mut kept = weights.to_vec();
        keep_largest(&mut kept, self.top_k.unwrap_or(usize::MAX), |&weight| {
            weight
        });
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
    let weights = weights.iter().copied().map(f64::from).enumerate();
    for (index, weight) in weights.filter(|&(_, weight)| weight > 0.0) {
        landing = (index, left / weight);
        left -= weight;
        if left < 0.0 {
            break;
        }
    }
    landing
}

pub(super) fn peak(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Leaves the `count` largest, in descending order.
pub(super) fn keep_largest<T>(entries: &mut Vec<T>, count: usize, key: impl Fn(&T) -> f32) {
    let descending = |a: &T, b: &T| key(b).total_cmp(&key(a));
    if count < entries.len() {
        entries.select_nth_unstable_by(count, descending);
        entries.truncate(count);
    }
    entries.sort_unstable_by(descending);
}
