//! What a model's `config.json` says about its shape.

use std::collections::{BTreeSet, HashMap};
use std::f64::consts::TAU;
use std::path::PathBuf;

use paceline_catalog::{ModelFiles, SetupError};
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Deserialize)]
pub(crate) struct ModelShape {
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) vocab_size: usize,
    pub(crate) max_position_embeddings: usize,
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f64>,
    #[serde(default, alias = "rope_parameters")]
    rope_scaling: Value,
    #[serde(default)]
    eos_token_id: Value,
}

impl ModelShape {
    pub(crate) async fn read(files: &ModelFiles, source: &str) -> Result<Self, SetupError> {
        let config: Value = files.json("config.json").await?;
        let refused = |problem: String| SetupError::new(format!("{source}/config.json"), problem);
        if config["model_type"] != "llama" {
            return Err(refused(format!(
                "the architecture is {}; the bundled engine runs \"llama\"",
                config["model_type"]
            )));
        }
        if let Some(key) = ["attention_bias", "mlp_bias"].into_iter().find(|key| config[key] == true) {
            return Err(refused(format!("`{key}` is not supported")));
        }
        let mut shape = Self::deserialize(&config).map_err(|error| refused(error.to_string()))?;
        if !matches!(shape.rope_kind(), "default" | "llama3") {
            return Err(refused(format!("RoPE scaling of type `{}` is not supported", shape.rope_kind())));
        }
        if shape.kv_heads() == 0
            || shape.num_attention_heads == 0
            || shape.num_attention_heads % shape.kv_heads() != 0
        {
            return Err(refused("the attention heads do not divide among the key-value heads".to_owned()));
        }
        // Chat models list their end-of-turn token only here.
        if let Ok(generation) = files.json::<Value>("generation_config.json").await
            && !generation["eos_token_id"].is_null()
        {
            shape.eos_token_id = generation["eos_token_id"].clone();
        }
        Ok(shape)
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(crate) fn eos_tokens(&self) -> Vec<u32> {
        let ids =
            self.eos_token_id.as_array().map_or(std::slice::from_ref(&self.eos_token_id), Vec::as_slice);
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub(crate) fn rope_frequencies(&self) -> Vec<f32> {
        let setting = |key: &str, default| self.rope_scaling[key].as_f64().unwrap_or(default);
        let theta = self.rope_theta.unwrap_or(setting("rope_theta", 10_000.0));
        let frequency = |pair: usize| {
            let base = theta.powf(-2.0 * pair as f64 / self.head_dim() as f64);
            if self.rope_kind() != "llama3" {
                return base as f32;
            }
            // Waves longer than the original context are slowed, short ones kept, the rest blended.
            let turns = setting("original_max_position_embeddings", 8192.0) * base / TAU;
            let (low, high) = (setting("low_freq_factor", 1.0), setting("high_freq_factor", 4.0));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (base * (kept + (1.0 - kept) / setting("factor", 8.0))) as f32
        };
        (0..self.head_dim() / 2).map(frequency).collect()
    }

    fn rope_kind(&self) -> &str {
        self.rope_scaling["rope_type"].as_str().or(self.rope_scaling["type"].as_str()).unwrap_or("default")
    }
}

pub(crate) async fn weight_files(files: &ModelFiles) -> Result<Vec<PathBuf>, SetupError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let single = match files.get("model.safetensors").await {
        Ok(path) => return Ok(vec![path]),
        Err(error) => error,
    };
    let index: Index = files.json("model.safetensors.index.json").await.map_err(|_| single)?;
    let mut paths = Vec::new();
    for shard in index.weight_map.into_values().collect::<BTreeSet<_>>() {
        paths.push(files.get(&shard).await?);
    }
    Ok(paths)
}
