//! A model's files, from a folder or the Hugging Face hub.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::HubFile;
use crate::{SetupError, open_text};

#[derive(Debug)]
pub struct ModelFiles {
    source: String,
    is_hub_id: bool,
}

impl ModelFiles {
    /// A folder if there is one by that name, or else a hub id.
    pub fn locate(source: &str) -> Result<Self, SetupError> {
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
        };
        let could_be_hub_id = source.splitn(2, '/').all(is_name)
            && ![".json", ".gguf"]
                .iter()
                .any(|extension| source.ends_with(extension));
        match Path::new(source).metadata() {
            Ok(found) if !found.is_dir() => Err(SetupError::new(
                source,
                "is a file; give the model's folder or its hub id",
            )),
            Err(error) if !could_be_hub_id => Err(SetupError::new(source, error)),
            found => Ok(Self {
                source: source.to_owned(),
                is_hub_id: found.is_err(),
            }),
        }
    }

    pub async fn get(&self, name: &str) -> Result<PathBuf, SetupError> {
        let missing =
            |cause: &str| SetupError::new(&self.source, format!("cannot get {name}: {cause}"));
        // The names of shards come from a file of the model's.
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(missing("it is not a plain file name"));
        }
        if !self.is_hub_id {
            return Some(Path::new(&self.source).join(name))
                .filter(|path| path.is_file())
                .ok_or_else(|| missing("no such file"));
        }
        let fetched = HubFile::of_model(&self.source, name).fetch().await;
        fetched.map_err(|problem| missing(&format!("there is no such folder here, and {problem}")))
    }

    /// Whether it can be had without a download.
    pub(crate) fn is_here(&self, name: &str) -> bool {
        if self.is_hub_id {
            HubFile::of_model(&self.source, name).path()
        } else {
            Path::new(&self.source).join(name)
        }
        .is_file()
    }

    pub async fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T, SetupError> {
        let path = self.get(name).await?;
        serde_json::from_reader(open_text(&path)?)
            .map_err(|error| SetupError::new(path.display(), error))
    }
}
