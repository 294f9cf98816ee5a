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

/// The last is computed again from the settings.
const NO_PART_OF_THE_TEXT_MODEL: [&str; 3] = [
    "vision_tower.",
    "multi_modal_projector.",
    "rotary_emb.inv_freq",
];

pub(super) async fn open(place: &str) -> Result<Checkpoint, SetupError> {
    let files = ModelFiles::locate(place)?;
    let config: Value = files.json("config.json").await?;
    // Chat models list their end-of-turn token only here.
    let generation: Value = files
        .json("generation_config.json")
        .await
        .unwrap_or_default();
    let text = config::of_the_text_model(&config);
    let stop_tokens =
        [&config, &text, &generation]
            .into_iter()
            .flat_map(|file| match &file["eos_token_id"] {
                Value::Array(tokens) => &tokens[..],
                token => std::slice::from_ref(token),
            });

    let shape = config::shape(
        &text,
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
            if NO_PART_OF_THE_TEXT_MODEL
                .iter()
                .any(|part| name.contains(part))
            {
                continue;
            }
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
            let plain = name.replace("language_model.", "");
            let dimensions = view.shape().to_vec();
            tensors.insert(
                plain,
                Located {
                    name,
                    path: path.clone(),
                    stored: Stored { kind, dimensions },
                },
            );
        }
    }

    let architecture = text["model_type"].as_str().unwrap_or_default().to_owned();
    let is_gemma = architecture == "gemma3_text";
    let has_own_head = !text["tie_word_embeddings"].as_bool().unwrap_or(is_gemma);
    let source = Box::new(Shards {
        tensors,
        architecture,
    });
    Ok(Checkpoint {
        norm_offset: if is_gemma { 1.0 } else { 0.0 },
        ..Checkpoint::new(shape, has_own_head, source)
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

struct Located {
    /// As its file has it.
    name: String,
    path: PathBuf,
    stored: Stored,
}

struct Shards {
    /// By their names in a model that takes only text.
    tensors: HashMap<String, Located>,
    architecture: String,
}

impl Shards {
    /// Granite keeps all its experts in one tensor, and a gate before its up projection. Gives how many
    /// equal pieces the tensor has for each expert, or for a dense layer.
    fn pieces(&self, name: Name) -> Option<usize> {
        let is_joined = matches!(&*self.architecture, "granitemoe" | "granitemoehybrid");
        match name.role {
            Role::Gate | Role::Up if is_joined => Some(2),
            Role::Down if is_joined => Some(1),
            _ => None,
        }
    }
}

impl Source for Shards {
    fn names(&self) -> BTreeSet<String> {
        self.tensors.keys().cloned().collect()
    }

    fn spell(&self, name: Name) -> String {
        name.in_safetensors(&self.architecture)
    }

    fn find(&self, name: Name) -> Option<Stored> {
        let Stored { kind, dimensions } = &self.tensors.get(&self.spell(name))?.stored;
        let dimensions = match (self.pieces(name), name.expert, &dimensions[..]) {
            (None, ..) => dimensions.clone(),
            (Some(pieces), None, &[rows, columns]) => vec![rows / pieces, columns],
            (Some(pieces), Some(expert), &[experts, rows, columns]) if expert < experts => {
                vec![rows / pieces, columns]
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
        let located = &self.tensors[&self.spell(name)];
        let file = map(&located.path)?;
        let bytes = file.get(&located.name)?.data();
        let Some(pieces) = self.pieces(name) else {
            return Ok(bytes.to_vec());
        };
        let experts = name.expert.map_or(1, |_| located.stored.dimensions[0]);
        let length = bytes.len() / (experts * pieces);
        let piece = name.expert.unwrap_or(0) * pieces + usize::from(name.role == Role::Up);
        Ok(bytes[piece * length..][..length].to_vec())
    }
}
