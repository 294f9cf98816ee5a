//! Whether a device computes what the CPU does.

use candle_core::Device;
use candle_core::quantized::GgmlDType;

use crate::Result;
use crate::compute::{AttentionCase, Cpu, Tensors, relative_error};
use crate::model::{Decoder, Model};
use crate::shape::Chunk;
use crate::weights::Checkpoint;

const BLOCKS_EACH: u32 = 4;

const fn heads(heads: usize, kv_heads: usize, head_dim: usize) -> AttentionCase {
    AttentionCase {
        heads,
        kv_heads,
        head_dim,
        window: None,
        has_head_norms: false,
    }
}

/// Between them, they take every way through the kernels.
const CASES: [(&str, AttentionCase); 5] = [
    ("SmolLM2", heads(9, 3, 64)),
    ("Qwen2", heads(28, 4, 128)),
    (
        "Qwen3",
        AttentionCase {
            has_head_norms: true,
            ..heads(32, 8, 128)
        },
    ),
    (
        "Gemma 3",
        AttentionCase {
            window: Some(1024),
            has_head_norms: true,
            ..heads(8, 4, 256)
        },
    ),
    ("heads of 80", heads(4, 4, 80)),
];

pub(super) fn of_logits(
    checkpoint: &Checkpoint,
    device: &Device,
    say: &dyn Fn(String),
) -> Result<bool> {
    let kind = checkpoint.main_kind()?;
    let blocks = 3 * BLOCKS_EACH as usize;
    let cpu = Cpu::EXACT;
    let expected = mixed_batch(&mut Decoder::load(cpu, checkpoint, blocks)?)?;
    let gpu = Tensors::new(device.clone(), kind, &checkpoint.shape)?;
    let found = mixed_batch(&mut Decoder::load(gpu, checkpoint, blocks)?)?;

    let error = relative_error(&found, &expected);
    let allowed = if kind == GgmlDType::F32 { 1e-4 } else { 5e-2 };
    say(format!(
        "logits: off by {error:.1e} of their size, beside the CPU's; {allowed:.0e} is allowed"
    ));
    Ok(error < allowed)
}

pub(super) fn of_attention(
    checkpoint: &Checkpoint,
    device: &Device,
    context: usize,
    say: &dyn Fn(String),
) -> Result<bool> {
    let mut shape = checkpoint.shape.clone();
    let mut agrees = true;
    for (name, case) in CASES {
        shape.head_dim = case.head_dim;
        let gpu = Tensors::new(device.clone(), checkpoint.main_kind()?, &shape)?;
        let way = if gpu.kernels.is_some() {
            "our kernels"
        } else {
            "tensor operations"
        };
        let found = case.disagreement(&gpu, context)?;
        say(format!(
            "attention at {context} tokens, {name}, by {way}: the worst head is off by {:.1e}; {:.0e} is allowed",
            found.error, found.allowed
        ));
        agrees &= found.is_allowed();
    }
    Ok(agrees)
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
    let rows: Result<Vec<_>> = (0..3).map(|row| logits.row(row)).collect();
    Ok(rows?.concat())
}

fn chunk(sequence: u32, start: usize, tokens: &[u32]) -> Chunk<'_> {
    Chunk {
        tokens,
        start,
        blocks: (sequence * BLOCKS_EACH..(sequence + 1) * BLOCKS_EACH).collect(),
    }
}
