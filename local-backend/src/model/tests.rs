use std::path::Path;

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device};

use super::*;
use crate::compute::{Cpu, Tensors};
use crate::shape::{Experts, Shape};
use crate::weights::Checkpoint;

const BLOCKS: usize = 120;

/// Sizes that leave a remainder in every tile, with every option on.
fn checkpoint(kind: GgmlDType, heads: usize, window: Option<usize>) -> Checkpoint {
    let mut shape = Shape::llama([2, 96, 256, heads, 2, 48, 101]);
    shape.layers[0].window = window;
    Checkpoint::seeded(shape, true, Some(kind))
}

fn on_cpu(checkpoint: &Checkpoint) -> impl Model + use<> {
    Decoder::load(
        Cpu {
            cache_kind: checkpoint
                .kind
                .filter(|&kind| kind == GgmlDType::F32)
                .unwrap_or(GgmlDType::F16),
        },
        checkpoint,
        BLOCKS,
    )
    .unwrap()
}

fn as_tensors(checkpoint: &Checkpoint) -> impl Model + use<> {
    Decoder::load(
        Tensors::new(Device::Cpu, GgmlDType::F32, &checkpoint.shape).unwrap(),
        checkpoint,
        BLOCKS,
    )
    .unwrap()
}

/// Every position's logits for the first of `sequences`, which all advance by each of `steps` in turn.
fn logits(model: &mut dyn Model, sequences: &[(&[u32], &[usize])]) -> Vec<f32> {
    let mut starts = vec![0; sequences.len()];
    let mut all = Vec::new();
    for pass in 0.. {
        let chunks = sequences.iter().zip(&mut starts).enumerate().filter_map(
            |(number, ((tokens, steps), start))| {
                let range = *start..tokens.len().min(*start + steps[pass % steps.len()]);
                *start = range.end;
                // Backwards and interleaved, as a pool that has been in use hands them out.
                let blocks = (0..BLOCKS as u32)
                    .rev()
                    .skip(number)
                    .step_by(sequences.len())
                    .collect();
                (!range.is_empty()).then(|| Chunk {
                    start: range.start,
                    tokens: &tokens[range],
                    blocks,
                })
            },
        );

        let chunks: Vec<_> = chunks.collect();
        model.forward(&chunks).unwrap();
        let rows: Vec<_> = (0..chunks[0].tokens.len() as u32).collect();
        let logits = model.logits(&rows).unwrap();
        all.extend((0..rows.len()).flat_map(|row| logits.row(row).unwrap()));
        if starts[0] == sequences[0].0.len() {
            break;
        }
    }
    all
}

fn in_one_pass(model: &mut dyn Model, tokens: &[u32]) -> Vec<f32> {
    logits(model, &[(tokens, &[tokens.len()])])
}

fn in_company(model: &mut dyn Model, tokens: &[u32]) -> Vec<f32> {
    logits(
        model,
        &[
            (tokens, &[1, 2, 3, 1, 17, 5, 1]),
            (&tokens[9..], &[20, 1, 1]),
            (&tokens[40..], &[1]),
        ],
    )
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter()
        .zip(b)
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

fn tokens() -> Vec<u32> {
    (0..75).map(|at| at * at % 101).collect()
}

#[test]
fn on_the_cpu_logits_are_the_same_to_the_bit_alone_in_pieces_and_in_a_batch() {
    use GgmlDType::*;
    let mut shape = checkpoint(F32, 6, None).shape;
    shape.layers[0].experts = Some(Experts {
        count: 9,
        used: 3,
        intermediate: 256,
        renormalizes: true,
    });
    for kind in [F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4K, Q5K, Q6K, Q2K] {
        let model = &mut on_cpu(&Checkpoint::seeded(shape.clone(), true, Some(kind)));
        assert!(
            in_one_pass(model, &tokens()) == in_company(model, &tokens()),
            "{kind:?}"
        );
    }
}

#[test]
fn over_several_segments_each_cache_is_the_same_in_any_company_and_close_to_the_truth() {
    use GgmlDType::{F16, F32, Q8_0};
    let tokens: Vec<u32> = (0..600).map(|at| at * at % 101).collect();
    let checkpoint = checkpoint(F32, 14, Some(270));
    let truth = in_one_pass(&mut as_tensors(&checkpoint), &tokens);
    let size = distance(&truth, &vec![0.0; truth.len()]);
    for (cache_kind, allowed) in [(F32, 1e-4), (F16, 5e-3), (Q8_0, 5e-2)] {
        let model = &mut Decoder::load(Cpu { cache_kind }, &checkpoint, BLOCKS).unwrap();
        let found = in_one_pass(model, &tokens);
        let error = distance(&found, &truth) / size;
        assert!(error < allowed, "{cache_kind:?}: {error}");
        assert!(found == in_company(model, &tokens), "{cache_kind:?}");
        assert!(
            found == logits(model, &[(&tokens, &[250, 1, 1, 9, 1])]),
            "{cache_kind:?}"
        );
    }
}

#[test]
fn our_kernels_and_candles_tensor_operations_agree() {
    for (heads, window) in [
        (2, None),
        (4, Some(7)),
        (10, Some(33)),
        (12, None),
        (14, None),
    ] {
        let checkpoint = checkpoint(GgmlDType::F32, heads, window);
        let ours = in_one_pass(&mut on_cpu(&checkpoint), &tokens());
        let gap = distance(&ours, &in_company(&mut as_tensors(&checkpoint), &tokens()));
        assert!(gap < 1e-4, "{heads} heads: {gap}");
        assert!(
            distance(&ours[..101], &ours[101..202]) > 0.5,
            "{heads} heads: {gap}"
        );
    }
}

#[test]
fn each_dtype_is_near_f32_but_not_the_same() {
    let exact = in_one_pass(&mut on_cpu(&checkpoint(GgmlDType::F32, 4, None)), &tokens());
    for (kind, bound) in [
        (GgmlDType::F16, 0.01),
        (GgmlDType::BF16, 0.01),
        (GgmlDType::Q8_0, 0.1),
        (GgmlDType::Q4_0, 1.5),
        (GgmlDType::Q4K, 0.5),
    ] {
        let checkpoint = checkpoint(kind, 4, None);
        let gap = distance(&exact, &in_one_pass(&mut on_cpu(&checkpoint), &tokens()));
        let gap_as_tensors = distance(
            &exact,
            &in_one_pass(&mut as_tensors(&checkpoint), &tokens()),
        );
        assert!(
            (1e-5..bound).contains(&gap),
            "{kind:?}: {gap}, {gap_as_tensors}"
        );
        assert!(gap_as_tensors < bound, "{kind:?}: {gap}, {gap_as_tensors}");
    }
}

/// `file` holds some tokens, and the logits that transformers gives for them.
async fn assert_matches(weights: &Path, file: &Path) {
    let reference = candle_core::safetensors::load(file, &Device::Cpu).unwrap();
    let tokens: Vec<u32> = reference["tokens"]
        .to_dtype(DType::U32)
        .unwrap()
        .to_vec1()
        .unwrap();
    let expected: Vec<f32> = reference["logits"]
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap();
    let mut checkpoint = Checkpoint::open(weights.to_str().unwrap()).await.unwrap();
    let weights = weights.display();
    checkpoint.kind = Some(GgmlDType::F32);
    let ours = distance(&in_company(&mut on_cpu(&checkpoint), &tokens), &expected);
    let tensors = distance(
        &in_company(&mut as_tensors(&checkpoint), &tokens),
        &expected,
    );
    println!(
        "{weights}: logits differ by at most {ours:.1e}, and by {tensors:.1e} with the GPU's code"
    );
    assert!(ours < 1e-3, "{weights}");
    assert!(tensors < 1e-3, "{weights}");
}

#[tokio::test]
async fn each_architecture_matches_transformers_from_safetensors_and_from_gguf() {
    let mut ggufs = 0;
    for folder in Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("references")
        .read_dir()
        .unwrap()
    {
        let folder = folder.unwrap().path();
        let logits = folder.join("logits.safetensors");
        assert_matches(&folder, &logits).await;
        for gguf in ["model.gguf", "model-00001-of-00002.gguf"]
            .map(|name| folder.join(name))
            .into_iter()
            .filter(|path| path.exists())
        {
            assert_matches(&gguf, &logits).await;
            ggufs += 1;
        }
    }
    assert_eq!(ggufs, 9);
}

#[tokio::test]
async fn a_tensor_that_nothing_uses_is_an_error() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("references/gemma3");
    let mut checkpoint = Checkpoint::open(source.to_str().unwrap()).await.unwrap();
    checkpoint.shape.layers[1].has_post_norms = false;
    let error = Decoder::load(Cpu::EXACT, &checkpoint, BLOCKS)
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("2 tensor(s)") && error.contains("layers.1.post_attention"),
        "{error}"
    );
}

#[tokio::test]
async fn settings_or_weights_that_would_give_junk_are_refused() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("references/llama2");
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    let weights = std::fs::read(source.join("model.safetensors")).unwrap();
    let mut spoilt = weights.clone();
    spoilt[weights.len() / 4 * 2..][..2].copy_from_slice(&half::f16::NAN.to_le_bytes());
    for (from, to, weights, expected) in [
        (
            "\"num_hidden_layers\": 2",
            "\"num_hidden_layers\": 1",
            &weights,
            "more than the 1 layers",
        ),
        ("10000.0", "0", &weights, "`rope_theta` is 0"),
        ("", "", &spoilt, "not numbers"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.replace(from, to)).unwrap();
        std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        let opened = Checkpoint::open(folder.path().to_str().unwrap())
            .await
            .map_err(|error| error.to_string());
        let tried = opened.and_then(|checkpoint| {
            on_cpu(&checkpoint)
                .try_out()
                .map_err(|error| error.to_string())
        });
        assert!(
            tried.as_ref().is_err_and(|error| error.contains(expected)),
            "{tried:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs the references that scripts/measure/check_transformers.py makes"]
async fn real_weights_match_transformers() {
    let references = std::env::var("REFERENCES")
        .expect("run this through scripts/measure/check_transformers.py");
    for (weights, file) in references
        .split(' ')
        .map(|pair| pair.split_once('=').unwrap())
    {
        assert_matches(weights.as_ref(), file.as_ref()).await;
    }
}
