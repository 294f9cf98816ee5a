//! A Hugging Face model: `config.json`, and safetensors in one file or several.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use candle_core::DType;
use candle_core::quantized::GgmlDType;
use candle_core::safetensors::MmapedSafetensors;
use paceline_catalog::{ModelFiles, SetupError};
use serde::Deserialize;
use serde_json::Value;

use super::{Checkpoint, Name, Role, Source, Stored, config};
use crate::Result;

pub(super) async fn open(place: &str) -> Result<Checkpoint, SetupError> {
    let files = ModelFiles::locate(place)?;
    let config: Value = files.json("config.json").await?;
    // Chat models list their end-of-turn token only here.
    let generation: Value = files
        .json("generation_config.json")
        .await
        .unwrap_or_default();
    let stop_tokens =
        [&config, &generation]
            .into_iter()
            .flat_map(|file| match &file["eos_token_id"] {
                Value::Array(tokens) => &tokens[..],
                token => std::slice::from_ref(token),
            });

    let shape = config::shape(
        &config,
        stop_tokens
            .filter_map(|token| token.as_u64()?.try_into().ok())
            .collect(),
    )
    .map_err(|problem| SetupError::new(format!("{place}/config.json"), problem))?;
    let mut tensors = HashMap::new();
    for path in shards(&files).await? {
        let refused = |problem| SetupError::new(path.display(), problem);
        let file = map(&path)
            .map_err(|error| refused(format!("is a damaged safetensors file: {error}")))?;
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

    let architecture = config["model_type"].as_str().unwrap_or_default().to_owned();
    let is_gemma = architecture == "gemma3_text";
    let has_own_head = !config["tie_word_embeddings"].as_bool().unwrap_or(is_gemma);
    let source = Box::new(Shards {
        tensors,
        architecture,
    });
    Ok(Checkpoint {
        shape,
        has_own_head,
        kind: None,
        norm_offset: if is_gemma { 1.0 } else { 0.0 },
        source,
    })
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
    let index: Index = files.json(INDEX).await?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    let mut paths = Vec::new();
    for shard in shards {
        paths.push(files.get(&shard).await?);
    }
    Ok(paths)
}

fn map(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: as with any memory map, the file must not be changed while the model loads.
    unsafe { MmapedSafetensors::new(path) }
}

struct Shards {
    tensors: HashMap<String, (PathBuf, GgmlDType, Vec<usize>)>,
    architecture: String,
}

impl Shards {
    /// Granite keeps all its experts in one tensor, each one's gate before its up projection.
    /// Gives which of how many equal pieces of an expert is meant.
    fn half(&self, name: Name) -> Option<(usize, usize)> {
        name.expert.filter(|_| self.architecture == "granitemoe")?;
        Some((
            usize::from(name.role == Role::Up),
            if name.role == Role::Down { 1 } else { 2 },
        ))
    }
}

impl Source for Shards {
    fn spell(&self, name: Name) -> String {
        name.in_safetensors(&self.architecture)
    }

    fn find(&self, name: Name) -> Option<Stored> {
        let (_, kind, dimensions) = self.tensors.get(&self.spell(name))?;
        let dimensions = match (self.half(name), &dimensions[..]) {
            (None, _) => dimensions.clone(),
            (Some((_, halves)), &[experts, rows, columns]) if name.expert < Some(experts) => {
                vec![rows / halves, columns]
            }
            _ => return None,
        };
        Some(Stored {
            kind: *kind,
            dimensions,
        })
    }

    /// Maps the file anew, so that no more of it is resident than one tensor.
    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let spelt = self.spell(name);
        let (half, halves) = self.half(name).unwrap_or((0, 0));
        let file = map(&self.tensors[&spelt].0)?;
        let experts = self.tensors[&spelt].2[0];
        let bytes = file.get(&spelt)?.data();
        let length = bytes.len() / (experts * halves).max(1);
        Ok(bytes[(name.expert.unwrap_or(0) * halves + half) * length..][..length].to_vec())
    }
}
