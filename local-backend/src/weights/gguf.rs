//! A GGUF file, as llama.cpp serves it.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::quantized::GgmlDType;
use paceline_catalog::{GgufFile, GgufTensor};
use serde_json::{Value, json};

use super::matrix::{Weights, byte_count};
use super::{Checkpoint, Name, Role, Source, Stored, config};
use crate::Result;

/// ggml's numbers for the ways of storing a tensor that candle reads.
const KINDS: [(u32, GgmlDType); 13] = {
    use GgmlDType::*;
    [
        (0, F32),
        (1, F16),
        (2, Q4_0),
        (3, Q4_1),
        (6, Q5_0),
        (7, Q5_1),
        (8, Q8_0),
        (10, Q2K),
        (11, Q3K),
        (12, Q4K),
        (13, Q5K),
        (14, Q6K),
        (30, BF16),
    ]
};
/// Each with transformers' name for it, and whether its converter interleaves the rows of queries and keys.
const ARCHITECTURES: [(&str, &str, bool); 7] = [
    ("llama", "llama", true),
    ("qwen2", "qwen2", false),
    ("qwen3", "qwen3", false),
    ("qwen3moe", "qwen3_moe", false),
    ("granite", "granite", true),
    ("granitemoe", "granitemoe", true),
    ("gemma3", "gemma3_text", false),
];
/// A GGUF's settings, with their names in `config.json`.
const SETTINGS: [(&str, &str); 19] = [
    ("block_count", "num_hidden_layers"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];
/// Only its number of layers tells Gemma 3 27B, which scales attention by its hidden size.
const GEMMA_27B_LAYERS: u64 = 62;
/// A GGUF names one end token at most, and llama.cpp knows the others by their text.
const END_TOKENS: [&str; 6] = [
    "<end_of_turn>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
];
const DIVISORS: &str = "rope_freqs.weight";

struct Gguf {
    /// More than one for a model that is split.
    files: Vec<File>,
    /// Each with the number of its file.
    tensors: HashMap<String, (GgmlDType, GgufTensor, usize)>,
    /// Where rows are interleaved.
    head_dim: Option<usize>,
}

pub(super) fn open(path: &Path) -> Result<Checkpoint, String> {
    let GgufFile { metadata, tensors } = GgufFile::open(path)?;
    let mut gguf = Gguf {
        files: Vec::new(),
        tensors: HashMap::new(),
        head_dim: None,
    };
    gguf.add(path, tensors)?;
    for part in later_parts(path, &metadata)? {
        GgufFile::open(&part)
            .and_then(|file| gguf.add(&part, file.tensors))
            .map_err(|problem| format!("{}: {problem}", part.display()))?;
    }

    let architecture = metadata["general.architecture"]
        .as_str()
        .unwrap_or("unnamed");
    let Some(&(_, model_type, is_interleaved)) = ARCHITECTURES
        .iter()
        .find(|(name, ..)| *name == architecture)
    else {
        let known = ARCHITECTURES.map(|(name, ..)| name).join(", ");
        return Err(format!(
            "the architecture is `{architecture}`; the bundled engine runs {known}"
        ));
    };

    let setting = |key: &str| &metadata[format!("{architecture}.{key}")];
    let mut config: Value = SETTINGS
        .into_iter()
        .filter(|(key, _)| !setting(key).is_null())
        .map(|(key, name)| (name, setting(key).clone()))
        .collect();
    let embedding = gguf
        .find(Role::Embedding.of(0))
        .and_then(|stored| stored.dimensions.first().copied());
    config["model_type"] = model_type.into();
    config["norm_topk_prob"] = true.into();
    config["vocab_size"] = embedding.ok_or("has no embedding in it")?.into();
    let factor = ["rope.scaling.factor", "rope.scale_linear"]
        .into_iter()
        .filter_map(|key| setting(key).as_f64())
        .find(|&factor| factor > 0.0);
    config["rope_scaling"] = json!({
        "rope_type": setting("rope.scaling.type").as_str().unwrap_or("linear"), "factor": factor.unwrap_or(1.0),
        "original_max_position_embeddings": setting("rope.scaling.original_context_length"),
        "beta_fast": setting("rope.scaling.yarn_beta_fast"), "beta_slow": setting("rope.scaling.yarn_beta_slow"),
    });
    if architecture == "gemma3" && config["num_hidden_layers"] == GEMMA_27B_LAYERS {
        config["query_pre_attn_scalar"] = config["hidden_size"]
            .as_f64()
            .zip(config["num_attention_heads"].as_f64())
            .map(|(all, heads)| all / heads)
            .into();
    }

    // For Granite 4, this says whether it has RoPE at all.
    if architecture.starts_with("granite") && setting("rope.scaling.finetuned") == false {
        return Err("the bundled engine does not support a Granite without RoPE".to_owned());
    }

    let mut shape = config::shape(&config, stop_tokens(&metadata))?;
    if whole(setting("rope.dimension_count")).is_some_and(|rotated| rotated != shape.head_dim) {
        return Err("the bundled engine does not support RoPE on part of a head".to_owned());
    }
    gguf.scale_rope(&mut shape.ropes[0].frequencies)?;
    gguf.head_dim = is_interleaved.then_some(shape.head_dim);
    let has_own_head = gguf.find(Role::Head.of(0)).is_some();
    Ok(Checkpoint::new(shape, has_own_head, Box::new(gguf)))
}

/// Parts are named as `model-00001-of-00003.gguf` is.
fn later_parts(first: &Path, metadata: &Value) -> Result<Vec<PathBuf>, String> {
    let count = metadata["split.count"]
        .as_u64()
        .unwrap_or(1)
        .min(u16::MAX.into());
    let ending = |number: u64| format!("-{number:05}-of-{count:05}.gguf");
    let part = |number| {
        let stem = first
            .to_str()
            .and_then(|name| name.strip_suffix(&ending(1)));
        stem.map(|stem| PathBuf::from(stem.to_owned() + &ending(number)))
            .ok_or(format!(
                "is one of {count} parts; give the first, whose name ends in {}",
                ending(1)
            ))
    };
    (2..=count).map(part).collect()
}

fn whole(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn stop_tokens(metadata: &Value) -> Vec<u32> {
    let entry = |key: &str| metadata.get(format!("tokenizer.ggml.{key}"));
    let named = ["eos_token_id", "eot_token_id", "eom_token_id"]
        .into_iter()
        .filter_map(|key| whole(entry(key)?));
    let tokens = entry("tokens")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let is_end = |token: &Value| {
        token
            .as_str()
            .is_some_and(|text| END_TOKENS.contains(&text))
    };
    let by_text = tokens
        .enumerate()
        .filter(|(_, token)| is_end(token))
        .map(|(id, _)| id);
    named
        .chain(by_text)
        .filter_map(|id| id.try_into().ok())
        .collect()
}

impl Gguf {
    fn add(&mut self, path: &Path, tensors: HashMap<String, GgufTensor>) -> Result<(), String> {
        for (name, tensor) in tensors {
            let Some(&(_, kind)) = KINDS.iter().find(|(number, _)| *number == tensor.kind) else {
                return Err(format!(
                    "`{name}` is quantized in a way that the bundled engine does not read (ggml type {})",
                    tensor.kind
                ));
            };
            self.tensors.insert(name, (kind, tensor, self.files.len()));
        }
        self.files
            .push(File::open(path).map_err(|error| error.to_string())?);
        Ok(())
    }

    /// Llama 3's scaling is stored ready-made.
    fn scale_rope(&self, frequencies: &mut [f32]) -> Result<(), String> {
        let Some((kind, tensor, _)) = self.tensors.get(DIVISORS) else {
            return Ok(());
        };
        if tensor.dimensions != [frequencies.len()] {
            return Err(format!("has a `{DIVISORS}` of the wrong size"));
        }

        let divisors = self.bytes(DIVISORS, None).and_then(|bytes| {
            Weights {
                kind: *kind,
                columns: frequencies.len(),
                bytes,
            }
            .to_floats()
        });
        for (frequency, divisor) in frequencies
            .iter_mut()
            .zip(divisors.map_err(|error| error.to_string())?)
        {
            *frequency /= divisor;
        }
        Ok(())
    }

    fn bytes(&self, name: &str, expert: Option<usize>) -> Result<Vec<u8>> {
        let (kind, tensor, file) = &self.tensors[name];
        let mut bytes = vec![
            0;
            byte_count(
                *kind,
                tensor.dimensions[usize::from(expert.is_some())..]
                    .iter()
                    .product()
            )
        ];

        let offset = tensor
            .offset
            .saturating_add((expert.unwrap_or(0) * bytes.len()) as u64);
        if let Err(error) = self.files[*file].read_exact_at(&mut bytes, offset) {
            candle_core::bail!("the file is cut short or damaged at `{name}`: {error}");
        }
        Ok(bytes)
    }
}

impl Source for Gguf {
    fn names(&self) -> BTreeSet<String> {
        self.tensors
            .keys()
            .filter(|name| *name != DIVISORS)
            .cloned()
            .collect()
    }

    fn spell(&self, name: Name) -> String {
        name.in_gguf()
    }

    fn find(&self, name: Name) -> Option<Stored> {
        let (kind, tensor, _) = self.tensors.get(&name.in_gguf())?;
        let own = tensor
            .dimensions
            .get(usize::from(name.expert.is_some())..)?;
        (name.expert < tensor.dimensions.first().copied()).then(|| Stored {
            kind: *kind,
            dimensions: own.to_vec(),
        })
    }

    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let bytes = self.bytes(&name.in_gguf(), name.expert)?;
        let Some(head_dim) = self
            .head_dim
            .filter(|_| matches!(name.role, Role::Query | Role::Key))
        else {
            return Ok(bytes);
        };

        // The converter puts the two rows that RoPE turns together side by side. We keep them half a head apart.
        let rows: Vec<&[u8]> = bytes
            .chunks(bytes.len() / self.tensors[&name.in_gguf()].1.dimensions[0])
            .collect();
        let reordered = rows
            .chunks(head_dim)
            .flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
        Ok(reordered.copied().collect::<Vec<_>>().concat())
    }
}
