//! Checks a device's logits against the CPU's and times it, on seeded weights in real shapes.

use std::time::Instant;

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Error, Tensor};
use paceline_catalog::SetupError;

use crate::compute::{Cpu, Tensors};
use crate::model::{Decoder, Model};
use crate::sample::SamplingParams;
use crate::shape::{BLOCK_TOKENS, Chunk, Shape};
use crate::weights::{Checkpoint, byte_count};
use crate::{DeviceChoice, Dtype, Options, Result, placement};

const PROMPT_TOKENS: usize = 128;
const OUTPUT_TOKENS: usize = 32;
const BLOCKS_EACH: usize = (PROMPT_TOKENS + OUTPUT_TOKENS).div_ceil(BLOCK_TOKENS);
const STREAMS: usize = 32;
/// Every layer has the same kernels, and the CPU is slow.
const COMPARED_LAYERS: usize = 2;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Size {
    #[value(name = "smollm2-135m")]
    SmolLm2,
    #[value(name = "qwen3-0.6b")]
    Qwen3,
    #[value(name = "llama3-8b")]
    Llama3,
}

#[derive(Debug, clap::Args)]
pub struct DeviceCheck {
    /// The model whose shape the weights take
    #[arg(long, value_enum, default_value = "llama3-8b")]
    shape: Size,
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// With cpu, the GPU's code is run on the CPU for the comparison
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

impl DeviceCheck {
    /// Says each finding as it is made, and returns whether the logits agree.
    pub fn run(&self, say: impl Fn(String)) -> Result<bool, SetupError> {
        let checking = || {
            let device = placement::open(self.device)?;
            say(format!("device: {:?}", device.location()));
            let agrees = self.compare(&device, &say)?;
            self.time(&device, &say).map(|()| agrees)
        };
        checking().map_err(|error| SetupError::new("device", error))
    }

    fn checkpoint(&self, most_layers: usize) -> Result<Checkpoint> {
        let [
            layers,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            vocabulary,
        ] = match self.shape {
            Size::SmolLm2 => [30, 576, 1536, 9, 3, 64, 49_152],
            Size::Qwen3 => [28, 1024, 3072, 16, 8, 128, 151_936],
            Size::Llama3 => [32, 4096, 14_336, 32, 8, 128, 128_256],
        };

        let shape = Shape::llama([
            most_layers.min(layers),
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            vocabulary,
        ]);
        Ok(Checkpoint::seeded(
            shape,
            matches!(self.shape, Size::Qwen3),
            self.dtype.0,
        ))
    }

    fn compare(&self, device: &Device, say: impl Fn(String)) -> Result<bool> {
        let checkpoint = self.checkpoint(COMPARED_LAYERS)?;
        let kind = checkpoint.main_kind()?;
        let blocks = 3 * BLOCKS_EACH;
        let expected = mixed_batch(&mut Decoder::load(
            Cpu { caches_f32: true },
            &checkpoint,
            blocks,
        )?)?;
        let found = mixed_batch(&mut Decoder::load(
            Tensors::new(device.clone(), kind),
            &checkpoint,
            blocks,
        )?)?;
        let squares = |numbers: &mut dyn Iterator<Item = f32>| {
            numbers.map(|number| f64::from(number).powi(2)).sum::<f64>()
        };
        let differences = squares(
            &mut found
                .iter()
                .zip(&expected)
                .map(|(found, expected)| found - expected),
        );

        let error = (differences / squares(&mut expected.into_iter())).sqrt();
        let allowed = if kind == GgmlDType::F32 { 1e-4 } else { 5e-2 };
        say(format!(
            "logits: off by {error:.1e} of their size, beside the CPU's; {allowed:.0e} is allowed"
        ));
        Ok(error < allowed)
    }

    fn time(&self, device: &Device, say: impl Fn(String)) -> Result<()> {
        let checkpoint = self.checkpoint(usize::MAX)?;
        let bandwidth = copy_bandwidth(device)?;
        let (mut model, capacity) = placement::load(&checkpoint, device, &Options::default())?;
        if capacity.blocks < STREAMS * BLOCKS_EACH {
            candle_core::bail!("there is too little memory for the KV cache of {STREAMS} streams");
        }

        let prompt: Vec<_> = (0..PROMPT_TOKENS as u32).collect();
        let started = Instant::now();
        (0..STREAMS).try_for_each(|stream| step(&mut *model, &[chunk(stream, 0, &prompt)]))?;
        say(format!(
            "prefill: {:.0} tokens/s",
            (STREAMS * PROMPT_TOKENS) as f64 / started.elapsed().as_secs_f64()
        ));
        let mut decode = |streams: usize| {
            let started = Instant::now();
            for position in PROMPT_TOKENS..PROMPT_TOKENS + OUTPUT_TOKENS {
                step(
                    &mut *model,
                    &(0..streams)
                        .map(|stream| chunk(stream, position, &[7]))
                        .collect::<Vec<_>>(),
                )?;
            }
            Ok::<_, Error>((streams * OUTPUT_TOKENS) as f64 / started.elapsed().as_secs_f64())
        };

        let alone = decode(1)?;
        let together = decode(STREAMS)?;
        // Of the embedding, which comes first, a token reads only its own row.
        let bytes: usize = checkpoint.matrices()?[1..]
            .iter()
            .map(|&(kind, numbers)| byte_count(kind, numbers))
            .sum();
        let reading = alone * bytes as f64;
        say(format!(
            "1 stream: {alone:.1} tokens/s, which reads {:.1} GB/s; a plain copy moves {:.1} GB/s",
            reading / 1e9,
            bandwidth / 1e9
        ));
        say(format!(
            "{STREAMS} streams: {together:.1} tokens/s, {:.1} times one stream",
            together / alone
        ));
        Ok(())
    }
}

fn chunk(stream: usize, start: usize, tokens: &[u32]) -> Chunk<'_> {
    Chunk {
        tokens,
        start,
        blocks: (stream * BLOCKS_EACH..)
            .take(BLOCKS_EACH)
            .map(|block| block as u32)
            .collect(),
    }
}

/// Ends with sampling, which waits for the device.
fn step(model: &mut dyn Model, chunks: &[Chunk]) -> Result<()> {
    model.forward(chunks)?;
    let greedy: Vec<_> = chunks.iter().map(|_| SamplingParams::default()).collect();
    model
        .logits(&(0..chunks.len() as u32).collect::<Vec<_>>())?
        .pick(&greedy)
        .map(drop)
}

/// The logits of a pass that decodes two sequences of different lengths and prefills a third.
fn mixed_batch(model: &mut dyn Model) -> Result<Vec<f32>> {
    let tokens: Vec<_> = (100..150).collect();
    model.forward(&[chunk(0, 0, &tokens), chunk(1, 0, &tokens[30..])])?;
    model.forward(&[
        chunk(0, 50, &[1]),
        chunk(1, 20, &[2]),
        chunk(2, 0, &tokens[40..]),
    ])?;
    let logits = model.logits(&[0, 1, 11])?;
    Ok((0..3)
        .map(|row| logits.row(row))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// Bytes read and written in a second.
fn copy_bandwidth(device: &Device) -> Result<f64> {
    const NUMBERS: usize = 1 << 27;
    const COPIES: usize = 8;
    let from = Tensor::ones(NUMBERS, DType::F32, device)?;
    let to = Tensor::ones(NUMBERS, DType::F32, device)?;
    device.synchronize()?;
    let started = Instant::now();
    (0..COPIES).try_for_each(|_| to.slice_set(&from, 0, 0))?;
    device.synchronize()?;
    Ok((2 * COPIES * NUMBERS * size_of::<f32>()) as f64 / started.elapsed().as_secs_f64())
}
