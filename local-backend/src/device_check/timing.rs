//! How fast a device prefills and decodes, without a scheduler or HTTP.

use std::time::Instant;

use candle_core::{DType, Device, Tensor};

use crate::model::Model;
use crate::sample::SamplingParams;
use crate::shape::{BLOCK_TOKENS, Chunk};
use crate::weights::{Checkpoint, byte_count};
use crate::{Options, Result, placement};

const SHORT_CONTEXT: usize = 160;
const OUTPUT_TOKENS: usize = 32;
const STREAMS: usize = 32;

pub(super) fn run(checkpoint: &Checkpoint, device: &Device, say: &dyn Fn(String)) -> Result<()> {
    let context = checkpoint.shape.context;
    let bandwidth = copy_bandwidth(device)?;
    let (mut model, capacity) = placement::load(checkpoint, device, &Options::default())?;
    let model = &mut *model;
    let needed = context.max(STREAMS * SHORT_CONTEXT);
    if capacity.blocks * BLOCK_TOKENS < needed {
        candle_core::bail!("the default KV cache does not hold {needed} tokens");
    }

    let prefill = prefill(model, context, capacity.prefill)?;
    say(format!(
        "prefill: {prefill:.0} tokens/s, to {context} tokens"
    ));
    let deep = decode(model, 1, context, SamplingParams::default)?;

    let alone = decode(model, 1, SHORT_CONTEXT, SamplingParams::default)?;
    // Of the embedding, which comes first, a token reads only its own row.
    let matrices = &checkpoint.matrices()?[1..];
    let bytes: usize = matrices
        .iter()
        .map(|&(kind, numbers)| byte_count(kind, numbers))
        .sum();
    say(format!(
        "1 stream: {alone:.1} tokens/s, which reads {:.1} GB/s; a plain copy moves {:.1} GB/s",
        alone * bytes as f64 / 1e9,
        bandwidth / 1e9
    ));
    say(format!("1 stream at {context} tokens: {deep:.1} tokens/s"));

    let together = decode(model, STREAMS, SHORT_CONTEXT, SamplingParams::default)?;
    say(format!(
        "{STREAMS} streams: {together:.1} tokens/s, {:.1} times one stream",
        together / alone
    ));
    let sampled = decode(model, STREAMS, SHORT_CONTEXT, top_p)?;
    say(format!(
        "{STREAMS} streams with top-p: {sampled:.1} tokens/s"
    ));
    Ok(())
}

fn top_p() -> SamplingParams {
    SamplingParams {
        temperature: 1.0,
        top_p: 0.9,
        ..SamplingParams::default()
    }
}

/// In tokens a second.
fn prefill(model: &mut dyn Model, context: usize, at_once: usize) -> Result<f64> {
    let prompt: Vec<_> = (0..context as u32).map(|at| at % 1000).collect();
    let mut add = |start, tokens| {
        let chunk = chunk(0, context, start, tokens);
        step(model, &[chunk], SamplingParams::default)
    };
    // The first pass of a size loads kernels and maps memory.
    add(0, &prompt[..at_once.min(context)])?;

    let started = Instant::now();
    for (number, tokens) in prompt.chunks(at_once).enumerate() {
        add(number * at_once, tokens)?;
    }
    Ok(context as f64 / started.elapsed().as_secs_f64())
}

/// In tokens a second, over the last positions of `context`.
fn decode(
    model: &mut dyn Model,
    streams: usize,
    context: usize,
    params: fn() -> SamplingParams,
) -> Result<f64> {
    let mut add = |position| {
        let chunk = |stream| chunk(stream, context, position, &[7]);
        let chunks: Vec<_> = (0..streams).map(chunk).collect();
        step(model, &chunks, params)
    };
    let first = context - OUTPUT_TOKENS;
    add(first - 1)?;

    let started = Instant::now();
    (first..context).try_for_each(add)?;
    Ok((streams * OUTPUT_TOKENS) as f64 / started.elapsed().as_secs_f64())
}

fn chunk(stream: usize, context: usize, start: usize, tokens: &[u32]) -> Chunk<'_> {
    let blocks_each = context.div_ceil(BLOCK_TOKENS) as u32;
    let first = stream as u32 * blocks_each;
    Chunk {
        tokens,
        start,
        blocks: (first..first + blocks_each).collect(),
    }
}

/// Ends with sampling, which waits for the device.
fn step(model: &mut dyn Model, chunks: &[Chunk], params: fn() -> SamplingParams) -> Result<()> {
    model.forward(chunks)?;
    let rows: Vec<_> = (0..chunks.len() as u32).collect();
    let params: Vec<_> = chunks.iter().map(|_| params()).collect();
    model.logits(&rows)?.pick(&params).map(drop)
}

/// Bytes read and written in a second.
fn copy_bandwidth(device: &Device) -> Result<f64> {
    const NUMBERS: usize = 1 << 27;
    const COPIES: usize = 8;
    let from = Tensor::ones(NUMBERS, DType::F32, device)?;
    let to = Tensor::ones(NUMBERS, DType::F32, device)?;
    to.slice_set(&from, 0, 0)?;
    device.synchronize()?;

    let started = Instant::now();
    (0..COPIES).try_for_each(|_| to.slice_set(&from, 0, 0))?;
    device.synchronize()?;
    Ok((2 * COPIES * NUMBERS * size_of::<f32>()) as f64 / started.elapsed().as_secs_f64())
}
