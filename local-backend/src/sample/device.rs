//! Sampling that leaves the logits on the device: about a thousand numbers a row come down.
//!
//! candle cannot sort or accumulate a row as long as a vocabulary. So top-k and top-p become a
//! floor on the weights, found by bisection, and the draw picks a run of tokens and then a token.

use candle_core::{DType, Tensor};

use super::sampler::{SamplingParams, land};
use crate::Result;
use crate::cuda::{Bisection, Kernels};

const RUN: usize = 256;
/// Floors are sought between e to the minus this, and 1.
const DEEPEST: f64 = 64.0;
const HALVINGS: i32 = 26;

/// What each token adds towards the amount that must be kept.
#[derive(Clone, Copy, PartialEq)]
enum Worth {
    /// For top-k.
    One,
    /// For top-p.
    Weight,
}

pub(crate) fn pick(
    logits: &Tensor,
    params: &[SamplingParams],
    kernels: Option<&Kernels>,
) -> Result<Vec<u32>> {
    let logits = adjusted(logits, params)?;
    let mut tokens: Vec<u32> = logits.argmax(1)?.to_vec1()?;
    if params.iter().all(SamplingParams::is_greedy) {
        return Ok(tokens);
    }

    let (rows, vocabulary) = logits.dims2()?;
    let runs = vocabulary.div_ceil(RUN);
    let weights = weigh(&logits, params, kernels)?
        .pad_with_zeros(1, 0, runs * RUN - vocabulary)?
        .reshape(((), RUN))?;
    let totals: Vec<Vec<f32>> = weights.sum(1)?.reshape((rows, runs))?.to_vec2()?;
    let landings: Vec<_> = totals
        .iter()
        .zip(params)
        .map(|(totals, next)| land(totals, next.chance))
        .collect();
    let chosen = landings
        .iter()
        .enumerate()
        .map(|(row, (run, _))| (row * runs + run) as u32);
    let chosen: Vec<Vec<f32>> = weights
        .index_select(&Tensor::from_iter(chosen, logits.device())?, 0)?
        .to_vec2()?;
    for (row, &(run, rest)) in landings
        .iter()
        .enumerate()
        .filter(|(row, _)| !params[*row].is_greedy())
    {
        tokens[row] = (run * RUN + land(&chosen[row], rest).0) as u32;
    }
    Ok(tokens)
}

fn adjusted(logits: &Tensor, params: &[SamplingParams]) -> Result<Tensor> {
    let device = logits.device();
    let vocabulary = logits.dim(1)? as u32;
    let mut places = Vec::new();
    let mut penalties = Vec::new();
    let mut changes = Vec::new();
    for (row, next) in (0..).zip(params) {
        for (token, adjustment) in &next.adjustments {
            places.push(row * vocabulary + token);
            penalties.push(adjustment.penalty);
            changes.push(adjustment.change);
        }
    }

    if places.is_empty() {
        return Ok(logits.clone());
    }
    let flat = logits.flatten_all()?;
    let places = Tensor::new(places, device)?;
    let penalties = Tensor::new(penalties, device)?;
    let old = flat.index_select(&places, 0)?;
    let penalized = old
        .gt(0.0)?
        .where_cond(&(&old / &penalties)?, &(&old * &penalties)?)?;
    let new = (penalized + Tensor::new(changes, device)?)?;
    flat.scatter(&places, &new, 0)?.reshape(logits.shape())
}

/// Each token's weight beside the likeliest one's, or 0 if a setting rules it out.
fn weigh(logits: &Tensor, params: &[SamplingParams], kernels: Option<&Kernels>) -> Result<Tensor> {
    let column = |value: fn(&SamplingParams) -> f32| {
        Tensor::from_iter(params.iter().map(value), logits.device())?.unsqueeze(1)
    };
    let temperatures = column(|next| {
        if next.is_greedy() {
            1.0
        } else {
            next.temperature
        }
    })?;

    let mut weights = logits
        .broadcast_sub(&logits.max_keepdim(1)?)?
        .broadcast_div(&temperatures)?
        .exp()?;
    if params.iter().any(|next| next.top_k.is_some()) {
        let wanted = column(|next| next.top_k.map_or(f32::INFINITY, |count| count as f32))?;
        weights = keep_enough(&weights, Worth::One, &wanted, kernels)?;
    }
    if params.iter().any(|next| next.top_p < 1.0) {
        let shares = column(|next| {
            if next.top_p < 1.0 {
                next.top_p
            } else {
                f32::INFINITY
            }
        })?;
        let wanted = (weights.sum_keepdim(1)? * shares)?;
        weights = keep_enough(&weights, Worth::Weight, &wanted, kernels)?;
    }
    weights.mul(&at_least(&weights, &column(|next| next.min_p)?)?)
}

/// Keeps the fewest of the heaviest tokens whose `worth` adds up to `wanted`, and zeroes the rest.
///
/// It bisects for the highest floor on the weights that still keeps enough, so that nothing is sorted.
fn keep_enough(
    weights: &Tensor,
    worth: Worth,
    wanted: &Tensor,
    kernels: Option<&Kernels>,
) -> Result<Tensor> {
    if let Some(kernels) = kernels {
        let search = Bisection {
            vocabulary: weights.dim(1)? as u32,
            counts_tokens: (worth == Worth::One).into(),
            halvings: HALVINGS as u32,
            deepest: DEEPEST as f32,
        };
        return kernels.keep_enough(search, weights, wanted);
    }

    let worth = &match worth {
        Worth::One => weights.ones_like()?,
        Worth::Weight => weights.clone(),
    };
    let mut log_floor = (weights.max_keepdim(1)?.zeros_like()? - DEEPEST)?;
    for halving in 1..=HALVINGS {
        let higher = (&log_floor + DEEPEST * 0.5f64.powi(halving))?;
        let kept = (at_least(weights, &higher.exp()?)? * worth)?.sum_keepdim(1)?;
        log_floor = kept.ge(wanted)?.where_cond(&higher, &log_floor)?;
    }
    weights * at_least(weights, &log_floor.exp()?)?
}

fn at_least(weights: &Tensor, floors: &Tensor) -> Result<Tensor> {
    weights.broadcast_ge(floors)?.to_dtype(DType::F32)
}
