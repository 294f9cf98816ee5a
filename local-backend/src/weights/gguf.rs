//! A GGUF file, as llama.cpp serves it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use candle_core::quantized::GgmlDType;
use paceline_catalog::{GgufFile, GgufTensor};
use serde_json::Value;

use super::matrix::{Weights, byte_count};
use super::{Checkpoint, Name, Role, Source, Stored};
use crate::Result;
use crate::shape::Shape;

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
const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
/// A GGUF names one end token at most, and llama.cpp knows the others by their text.
const END_TOKENS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

struct Gguf {
    file: File,
    /// Dropped once the shape is known, since the vocabulary in it is large.
    metadata: Value,
    tensors: HashMap<String, (GgmlDType, GgufTensor)>,
    architecture: String,
    head_dim: usize,
}

pub(super) fn open(path: &Path) -> Result<Checkpoint, String> {
    let GgufFile { metadata, tensors } = GgufFile::open(path)?;
    let with_kind = |(name, tensor): (String, GgufTensor)| match KINDS
        .iter()
        .find(|(number, _)| *number == tensor.kind)
    {
        Some(&(_, kind)) => Ok((name, (kind, tensor))),
        None => Err(format!(
            "`{name}` is quantized in a way that the bundled engine does not read (ggml type {})",
            tensor.kind
        )),
    };
    let (file, tensors) = (
        File::open(path).map_err(|error| error.to_string())?,
        tensors.into_iter().map(with_kind).collect::<Result<_, _>>()?,
    );
    let mut gguf = Gguf { file, metadata, tensors, architecture: String::new(), head_dim: 0 };
    gguf.architecture = gguf.text("general.architecture").unwrap_or("unnamed").to_owned();
    if !ARCHITECTURES.contains(&gguf.architecture.as_str()) {
        let known = ARCHITECTURES.join(", ");
        return Err(format!("the architecture is `{}`; the bundled engine runs {known}", gguf.architecture));
    } else if gguf.number("expert_count").is_ok_and(|experts| experts > 0) {
        return Err("the bundled engine does not run mixtures of experts".to_owned());
    } else if whole(&gguf.metadata["split.count"]) > Some(1) {
        return Err("is one of several parts; join them with `llama-gguf-split --merge`".to_owned());
    }
    let shape = gguf.shape()?;
    (gguf.head_dim, gguf.metadata) = (shape.head_dim, Value::Null);
    let has_own_head = gguf.find(Role::Head.of(0)).is_some();
    Ok(Checkpoint { shape, has_own_head, kind: None, source: Box::new(gguf) })
}

fn whole(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

impl Gguf {
    fn text(&self, key: &str) -> Option<&str> {
        self.metadata[key].as_str()
    }

    fn setting(&self, key: &str) -> Option<&Value> {
        self.metadata.get(format!("{}.{key}", self.architecture))
    }

    fn number(&self, key: &str) -> Result<usize, String> {
        self.setting(key).and_then(whole).ok_or_else(|| format!("has no `{}.{key}`", self.architecture))
    }

    fn fraction(&self, key: &str) -> Option<f32> {
        Some(self.setting(key)?.as_f64()? as f32)
    }

    fn shape(&self) -> Result<Shape, String> {
        let (hidden, heads) = (self.number("embedding_length")?, self.number("attention.head_count")?);
        let embedding =
            self.find(Role::Embedding.of(0)).and_then(|stored| stored.dimensions.first().copied());
        let mut shape = Shape {
            layers: self.number("block_count")?,
            hidden,
            intermediate: self.number("feed_forward_length")?,
            heads,
            kv_heads: self.number("attention.head_count_kv").unwrap_or(heads),
            head_dim: self.number("attention.key_length").unwrap_or(hidden / heads.max(1)),
            vocabulary: embedding.ok_or("has no embedding in it")?,
            context: self.number("context_length")?,
            norm_epsilon: self
                .fraction("attention.layer_norm_rms_epsilon")
                .ok_or("has no RMS norm epsilon")?,
            window: None,
            rope_frequencies: Vec::new(),
            stop_tokens: self.stop_tokens(),
        }
        .with_rope(self.fraction("rope.freq_base").unwrap_or(10_000.0))?;
        if self.number("rope.dimension_count").is_ok_and(|rotated| rotated != shape.head_dim) {
            return Err("the bundled engine does not support RoPE on part of a head".to_owned());
        }
        let divisors = self.rope_divisors(shape.head_dim / 2)?;
        shape
            .rope_frequencies
            .iter_mut()
            .zip(divisors)
            .for_each(|(frequency, divisor)| *frequency /= divisor);
        Ok(shape)
    }

    fn rope_divisors(&self, pairs: usize) -> Result<Vec<f32>, String> {
        // Llama 3's scaling is stored ready-made.
        if let Some((kind, tensor)) = self.tensors.get("rope_freqs.weight") {
            if tensor.dimensions != [pairs] {
                return Err("has a `rope_freqs.weight` of the wrong size".to_owned());
            }
            let divisors = || {
                Weights { kind: *kind, columns: pairs, bytes: self.bytes("rope_freqs.weight")? }.to_floats()
            };
            return divisors().map_err(|error| error.to_string());
        }
        let factor = self.fraction("rope.scaling.factor").or(self.fraction("rope.scale_linear"));
        match self.text(&format!("{}.rope.scaling.type", self.architecture)).unwrap_or("linear") {
            "none" => Ok(vec![1.0; pairs]),
            "linear" => Ok(vec![factor.filter(|&factor| factor > 0.0).unwrap_or(1.0); pairs]),
            other => Err(format!("the bundled engine does not support `{other}` RoPE scaling")),
        }
    }

    fn stop_tokens(&self) -> Vec<u32> {
        let entry = |key: &str| self.metadata.get(format!("tokenizer.ggml.{key}"));
        let named =
            ["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().filter_map(|key| whole(entry(key)?));
        let tokens = entry("tokens").and_then(Value::as_array).into_iter().flatten();
        let is_end = |token: &Value| token.as_str().is_some_and(|text| END_TOKENS.contains(&text));
        let by_text = tokens.enumerate().filter(|(_, token)| is_end(token)).map(|(id, _)| id);
        named.chain(by_text).filter_map(|id| id.try_into().ok()).collect()
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (kind, tensor) = &self.tensors[name];
        let mut bytes = vec![0; byte_count(*kind, tensor.dimensions.iter().product())];
        if let Err(error) = self.file.read_exact_at(&mut bytes, tensor.offset) {
            candle_core::bail!("the file is cut short or damaged at `{name}`: {error}");
        }
        Ok(bytes)
    }
}

impl Source for Gguf {
    fn spell(&self, name: Name) -> String {
        name.in_gguf()
    }

    fn find(&self, name: Name) -> Option<Stored> {
        self.tensors
            .get(&name.in_gguf())
            .map(|(kind, tensor)| Stored { kind: *kind, dimensions: tensor.dimensions.clone() })
    }

    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let bytes = self.bytes(&name.in_gguf())?;
        if self.architecture != "llama" || !matches!(name.role, Role::Query | Role::Key) {
            return Ok(bytes);
        }
        // The converter puts the two rows that RoPE turns together side by side. We keep them half a head apart.
        let rows: Vec<&[u8]> =
            bytes.chunks(bytes.len() / self.tensors[&name.in_gguf()].1.dimensions[0]).collect();
        let heads = rows.chunks(self.head_dim);
        let reordered = heads.flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
        Ok(reordered.copied().collect::<Vec<_>>().concat())
    }
}
