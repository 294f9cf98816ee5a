//! One file of a repository on the Hugging Face hub.

mod download;
mod environment;
mod partial;

use std::path::{Path, PathBuf};

use hf_hub::{Cache, Repo, RepoType};

use crate::SetupError;

pub struct HubFile {
    repo: Repo,
    /// Its path on the hub.
    source: String,
    name: String,
}

impl HubFile {
    pub(super) fn of_model(id: &str, name: &str) -> Self {
        Self {
            source: id.to_owned(),
            repo: Repo::model(id.to_owned()),
            name: name.to_owned(),
        }
    }

    pub fn names_one(path: &Path) -> bool {
        path.to_string_lossy().starts_with("hf://")
    }

    /// Reads `hf://datasets/OWNER/NAME[@REVISION]/PATH`. `None` for a local path.
    pub fn of_dataset(path: &Path) -> Result<Option<Self>, SetupError> {
        let text = path.to_string_lossy();
        let is_plain = |part: &str| {
            !part.is_empty() && !part.starts_with('.') && !part.contains(['?', '#', '\\'])
        };
        match text.splitn(6, '/').collect::<Vec<_>>()[..] {
            ["hf:", "", "datasets", owner, dataset, name]
                if text[5..].split(['/', '@']).all(is_plain) =>
            {
                let (dataset, revision) = dataset.split_once('@').unwrap_or((dataset, "main"));
                let repo = Repo::with_revision(
                    format!("{owner}/{dataset}"),
                    RepoType::Dataset,
                    revision.to_owned(),
                );
                Ok(Some(Self {
                    source: format!("datasets/{owner}/{dataset}"),
                    repo,
                    name: name.to_owned(),
                }))
            }
            _ if Self::names_one(path) => Err(SetupError::new(
                text,
                "must be written as hf://datasets/OWNER/NAME/PATH",
            )),
            _ => Ok(None),
        }
    }

    /// Where it is, in the cache that Python's tools share or among our own downloads, or else where it would go.
    pub fn path(&self) -> PathBuf {
        let shared = Cache::new(environment::shared_cache()).repo(self.repo.clone());
        let folder = match self.repo.revision() {
            "main" => self.source.clone(),
            revision => format!("{}@{revision}", self.source),
        };
        let among = |downloads: PathBuf| downloads.join(&folder).join(&self.name);
        let former = Some(among(environment::former_downloads())).filter(|path| path.is_file());
        let found = shared.get(&self.name).or(former);
        found.unwrap_or_else(|| among(environment::downloads()))
    }

    pub async fn fetch(&self) -> Result<PathBuf, String> {
        let path = self.path();
        if path.is_file() {
            return Ok(path);
        }
        if environment::is_offline() {
            return Err("it is not in the hub's cache, and HF_HUB_OFFLINE is set".to_owned());
        }

        let Self { source, name, repo } = self;
        let hub = environment::endpoint();
        let url = format!("{hub}/{source}/resolve/{}/{name}", repo.revision());
        download::download(&url, &format!("{name} of {source}"), &path)
            .await
            .map_err(|problem| format!("the download from the hub failed: {problem}"))?;
        Ok(path)
    }
}
