//! One file of a repository on the Hugging Face hub.

use std::env;
use std::error::Error;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo, RepoType};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{SetupError, describe};

const SILENCE_LIMIT: Duration = Duration::from_secs(120);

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

    /// In the cache that Python's tools share, or else beside it, where a download goes.
    pub fn path(&self) -> PathBuf {
        let cache = env::var_os("HF_HUB_CACHE")
            .map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
        cache
            .repo(self.repo.clone())
            .get(&self.name)
            .unwrap_or_else(|| {
                let revision = Some(self.repo.revision()).filter(|&revision| revision != "main");
                let folder = self.source.clone()
                    + &revision.map_or(String::new(), |revision| format!("@{revision}"));
                cache
                    .path()
                    .with_file_name("paceline")
                    .join(folder)
                    .join(&self.name)
            })
    }

    pub async fn fetch(&self) -> Result<PathBuf, String> {
        let path = self.path();
        if path.is_file() {
            return Ok(path);
        }
        if env::var("HF_HUB_OFFLINE")
            .is_ok_and(|flag| ["1", "true", "yes", "on"].contains(&&*flag.to_lowercase()))
        {
            return Err("it is not in the hub's cache, and HF_HUB_OFFLINE is set".to_owned());
        }
        self.download(&path)
            .await
            .map(|()| path)
            .map_err(|error| format!("from the hub: {}", describe(&*error)))
    }

    async fn download(&self, path: &Path) -> Result<(), Box<dyn Error + Send + Sync>> {
        let name = &self.name;
        let source = &self.source;
        let from_file = || {
            Some(
                std::fs::read_to_string(env::var_os("HF_TOKEN_PATH")?)
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };

        let token = env::var("HF_TOKEN")
            .ok()
            .or_else(from_file)
            .or_else(|| Cache::from_env().token());
        let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let client = reqwest::Client::builder()
            .connect_timeout(SILENCE_LIMIT)
            .read_timeout(SILENCE_LIMIT)
            .build()?;
        let request = client.get(format!(
            "{}/{source}/resolve/{}/{name}",
            hub.trim_end_matches('/'),
            self.repo.revision()
        ));
        let mut response = token
            .into_iter()
            .fold(request, |request, token| request.bearer_auth(token))
            .send()
            .await?
            .error_for_status()?;

        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(response.content_length().unwrap_or(0))
            .with_style(style)
            .with_prefix(name.to_owned());
        if !std::io::stderr().is_terminal() {
            tracing::info!("downloading {name} of {source}");
        }

        let folder = path.with_file_name("");
        std::fs::create_dir_all(&folder)?;
        // Under another name until it is whole, so that a broken download is never taken for the file.
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        while let Some(bytes) = response.chunk().await? {
            partial.write_all(&bytes)?;
            bar.inc(bytes.len() as u64);
        }
        bar.finish();
        partial.persist(path)?;
        Ok(())
    }
}
