//! A Hugging Face model: `config.json`, and safetensors in one file or several.

use std::collections::{BTreeSet, HashMap};
use std::f32::consts::TAU;
use std::path::{Path, PathBuf};

use candle_core::DType;
use candle_core::quantized::GgmlDType;
use candle_core::safetensors::MmapedSafetensors;
use paceline_catalog::{ModelFiles, SetupError};
use serde::Deserialize;
use serde_json::Value;

use super::{Checkpoint, Name, Source, Stored};
use crate::Result;
use crate::shape::Shape;

const ARCHITECTURES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

#[derive(Deserialize)]
struct Config {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    sliding_window: Option<usize>,
    rope_theta: Option<f32>,
}

pub(super) async fn open(place: &str) -> Result<Checkpoint, SetupError> {
    let files = ModelFiles::locate(place)?;
    let config: Value = files.json("config.json").await?;
    // Chat models list their end-of-turn token only here.
    let generation: Value = files.json("generation_config.json").await.unwrap_or_default();
    let shape = shape(&config, &generation)
        .map_err(|problem| SetupError::new(format!("{place}/config.json"), problem))?;
    let mut tensors = HashMap::new();
    for path in shards(&files).await? {
        let refused = |problem| SetupError::new(path.display(), problem);
        let file = map(&path).map_err(|error| refused(format!("is a damaged safetensors file: {error}")))?;
        for (name, view) in file.tensors() {
            let kind = match view.dtype().try_into() {
                Ok(DType::F32) => GgmlDType::F32,
                Ok(DType::F16) => GgmlDType::F16,
                Ok(DType::BF16) => GgmlDType::BF16,
                _ => {
                    return Err(refused(format!(
                        "`{name}` is {:?}; only F32, F16 and BF16 are read",
                        view.dtype()
                    )));
                }
            };
            tensors.insert(name, (path.clone(), kind, view.shape().to_vec()));
        }
    }
    let has_own_head = config["tie_word_embeddings"] != true;
    Ok(Checkpoint { shape, has_own_head, kind: None, source: Box::new(Shards(tensors)) })
}

fn shape(config: &Value, generation: &Value) -> Result<Shape, String> {
    let architecture = config["model_type"].as_str().unwrap_or("unnamed");
    if !ARCHITECTURES.contains(&architecture) {
        let known = ARCHITECTURES.join(", ");
        return Err(format!("the architecture is `{architecture}`; the bundled engine runs {known}"));
    }
    for (key, is_asked) in [
        ("hidden_act", config["hidden_act"].as_str().is_some_and(|name| name != "silu")),
        ("quantization_config", config["quantization_config"].is_object()),
        ("use_sliding_window", config["use_sliding_window"] == true),
    ] {
        if is_asked {
            return Err(format!("the bundled engine does not support this `{key}`"));
        }
    }
    let sizes = Config::deserialize(config).map_err(|error| error.to_string())?;
    let stop_tokens = [config, generation].into_iter().flat_map(|file| match &file["eos_token_id"] {
        Value::Array(tokens) => &tokens[..],
        token => std::slice::from_ref(token),
    });
    let rope =
        if config["rope_scaling"].is_null() { &config["rope_parameters"] } else { &config["rope_scaling"] };
    let mut shape = Shape {
        layers: sizes.num_hidden_layers,
        hidden: sizes.hidden_size,
        intermediate: sizes.intermediate_size,
        heads: sizes.num_attention_heads,
        kv_heads: sizes.num_key_value_heads.unwrap_or(sizes.num_attention_heads),
        head_dim: sizes.head_dim.unwrap_or(sizes.hidden_size / sizes.num_attention_heads.max(1)),
        vocabulary: sizes.vocab_size,
        context: sizes.max_position_embeddings,
        norm_epsilon: sizes.rms_norm_eps,
        window: sizes.sliding_window.filter(|_| architecture == "mistral"),
        rope_frequencies: Vec::new(),
        stop_tokens: stop_tokens.filter_map(|token| token.as_u64()?.try_into().ok()).collect(),
    }
    .with_rope(sizes.rope_theta.unwrap_or(rope["rope_theta"].as_f64().unwrap_or(10_000.0) as f32))?;
    for frequency in &mut shape.rope_frequencies {
        *frequency = scaled(*frequency, rope)?;
    }
    Ok(shape)
}

fn scaled(frequency: f32, rope: &Value) -> Result<f32, String> {
    let setting =
        |key: &str| rope[key].as_f64().map(|value| value as f32).ok_or(format!("RoPE scaling lacks `{key}`"));
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        // Dynamic scaling begins only beyond the context length.
        "default" | "dynamic" => Ok(frequency),
        "linear" => Ok(frequency / setting("factor")?),
        "llama3" => {
            // Waves longer than the original context are slowed, short ones kept, the rest blended.
            let turns = setting("original_max_position_embeddings")? * frequency / TAU;
            let (low, high) = (setting("low_freq_factor")?, setting("high_freq_factor")?);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            Ok(frequency * (kept + (1.0 - kept) / setting("factor")?))
        }
        other => Err(format!("the bundled engine does not support `{other}` RoPE scaling")),
    }
}

async fn shards(files: &ModelFiles) -> Result<Vec<PathBuf>, SetupError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    const INDEX: &str = "model.safetensors.index.json";
    match files.get("model.safetensors").await {
        Ok(path) => return Ok(vec![path]),
        Err(no_single_file) => files.get(INDEX).await.map_err(|_| no_single_file)?,
    };
    let mut paths = Vec::new();
    for shard in files.json::<Index>(INDEX).await?.weight_map.into_values().collect::<BTreeSet<_>>() {
        paths.push(files.get(&shard).await?);
    }
    Ok(paths)
}

fn map(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: as with any memory map, the file must not be changed while the model loads.
    unsafe { MmapedSafetensors::new(path) }
}

struct Shards(HashMap<String, (PathBuf, GgmlDType, Vec<usize>)>);

impl Source for Shards {
    fn spell(&self, name: Name) -> String {
        name.in_safetensors()
    }

    fn find(&self, name: Name) -> Option<Stored> {
        self.0
            .get(&self.spell(name))
            .map(|(_, kind, dimensions)| Stored { kind: *kind, dimensions: dimensions.clone() })
    }

    /// Maps the file anew, so that no more of it is resident than one tensor.
    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let name = self.spell(name);
        Ok(map(&self.0[&name].0)?.get(&name)?.data().to_vec())
    }
}
