//! A GGUF file, as llama.cpp serves it.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::Path;

use candle_core::Device;
use candle_core::quantized::gguf_file::{Content, TensorInfo, Value};

use super::matrix::byte_count;
use super::{Checkpoint, Name, Part, Source, Stored};
use crate::Result;
use crate::model::Shape;

const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
/// A GGUF names one end token at most, and llama.cpp knows the others by their text.
const END_TOKENS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

struct Gguf {
    file: File,
    content: Content,
    architecture: String,
    head_dim: usize,
}

pub(super) fn open(path: &Path) -> Result<Checkpoint, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let content = Content::read(&mut BufReader::new(&file)).map_err(|error| {
        format!(
            "is not a GGUF file, or is damaged, or is quantized in a way that candle does not read: {error}"
        )
    })?;
    let mut gguf = Gguf { file, content, architecture: String::new(), head_dim: 0 };
    gguf.architecture = gguf.text("general.architecture").unwrap_or("unnamed").to_owned();
    if !ARCHITECTURES.contains(&gguf.architecture.as_str()) {
        let known = ARCHITECTURES.join(", ");
        return Err(format!("the architecture is `{}`; the bundled engine runs {known}", gguf.architecture));
    } else if gguf.number("expert_count").is_ok_and(|experts| experts > 0) {
        return Err("the bundled engine does not run mixtures of experts".to_owned());
    } else if gguf.content.metadata.get("split.count").is_some_and(|count| whole(count) > Some(1)) {
        return Err("is one of several parts; join them with `llama-gguf-split --merge`".to_owned());
    }
    let shape = gguf.shape()?;
    gguf.head_dim = shape.head_dim;
    let has_own_head = gguf.find(Part::Head.of(0)).is_some();
    Ok(Checkpoint { shape, has_own_head, kind: None, source: Box::new(gguf) })
}

fn whole(value: &Value) -> Option<usize> {
    value.to_u64().ok().map_or_else(|| value.to_i32().ok()?.try_into().ok(), |number| number.try_into().ok())
}

impl Gguf {
    fn text(&self, key: &str) -> Option<&str> {
        Some(self.content.metadata.get(key)?.to_string().ok()?)
    }

    fn setting(&self, key: &str) -> Option<&Value> {
        self.content.metadata.get(&format!("{}.{key}", self.architecture))
    }

    fn number(&self, key: &str) -> Result<usize, String> {
        self.setting(key).and_then(whole).ok_or_else(|| format!("has no `{}.{key}`", self.architecture))
    }

    fn fraction(&self, key: &str) -> Option<f32> {
        self.setting(key)?.to_f32().ok()
    }

    fn shape(&self) -> Result<Shape, String> {
        let (hidden, heads) = (self.number("embedding_length")?, self.number("attention.head_count")?);
        let embedding =
            self.find(Part::Embedding.of(0)).and_then(|stored| stored.dimensions.first().copied());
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
        if let Some(info) = self.content.tensor_infos.get("rope_freqs.weight") {
            let stored = || info.read(&mut &self.file, self.content.tensor_data_offset, &Device::Cpu);
            let divisors = || stored()?.dequantize(&Device::Cpu)?.reshape(pairs)?.to_vec1();
            return divisors().map_err(|error| format!("has a damaged `rope_freqs.weight`: {error}"));
        }
        let factor = self.fraction("rope.scaling.factor").or(self.fraction("rope.scale_linear"));
        match self.text(&format!("{}.rope.scaling.type", self.architecture)).unwrap_or("linear") {
            "none" => Ok(vec![1.0; pairs]),
            "linear" => Ok(vec![factor.filter(|&factor| factor > 0.0).unwrap_or(1.0); pairs]),
            other => Err(format!("the bundled engine does not support `{other}` RoPE scaling")),
        }
    }

    fn stop_tokens(&self) -> Vec<u32> {
        let entry = |key: &str| self.content.metadata.get(&format!("tokenizer.ggml.{key}"));
        let named =
            ["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().filter_map(|key| whole(entry(key)?));
        let tokens = entry("tokens").and_then(|tokens| tokens.to_vec().ok()).into_iter().flatten();
        let is_end = |token: &Value| token.to_string().is_ok_and(|text| END_TOKENS.contains(&text.as_str()));
        let by_text = tokens.enumerate().filter(|(_, token)| is_end(token)).map(|(id, _)| id);
        named.chain(by_text).filter_map(|id| id.try_into().ok()).collect()
    }

    fn info(&self, name: Name) -> Option<&TensorInfo> {
        self.content.tensor_infos.get(&name.in_gguf())
    }
}

impl Source for Gguf {
    fn spell(&self, name: Name) -> String {
        name.in_gguf()
    }

    fn find(&self, name: Name) -> Option<Stored> {
        self.info(name).map(|info| Stored { kind: info.ggml_dtype, dimensions: info.shape.dims().to_vec() })
    }

    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let info = &self.content.tensor_infos[&name.in_gguf()];
        let mut bytes = vec![0; byte_count(info.ggml_dtype, info.shape.elem_count())];
        if let Err(error) =
            self.file.read_exact_at(&mut bytes, self.content.tensor_data_offset.saturating_add(info.offset))
        {
            candle_core::bail!("the file is cut short or damaged at `{}`: {error}", name.in_gguf());
        }
        if self.architecture != "llama" || !matches!(name.part, Part::Query | Part::Key) {
            return Ok(bytes);
        }
        // The converter puts the two rows that RoPE turns together side by side. We keep them half a head apart.
        let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / info.shape.dims()[0]).collect();
        let heads = rows.chunks(self.head_dim);
        let reordered = heads.flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
        Ok(reordered.copied().collect::<Vec<_>>().concat())
    }
}
