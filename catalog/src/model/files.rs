//! A model's files, from a folder or the Hugging Face hub.

use std::error::Error;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::Cache;
use indicatif::{ProgressBar, ProgressStyle};
use serde::de::DeserializeOwned;

use crate::{SetupError, describe, open_text};

const SILENCE_LIMIT: Duration = Duration::from_secs(120);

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
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        };
        let could_be_hub_id = source.splitn(2, '/').all(is_name)
            && ![".json", ".gguf"].iter().any(|extension| source.ends_with(extension));
        match Path::new(source).metadata() {
            Ok(found) if !found.is_dir() => {
                Err(SetupError::new(source, "is a file; give the model's folder or its hub id"))
            }
            Err(error) if !could_be_hub_id => Err(SetupError::new(source, error)),
            found => Ok(Self { source: source.to_owned(), is_hub_id: found.is_err() }),
        }
    }

    /// A hub file is taken from the cache that Python's tools share, or else downloaded beside it.
    pub async fn get(&self, name: &str) -> Result<PathBuf, SetupError> {
        let missing = |cause: &str| SetupError::new(&self.source, format!("cannot get {name}: {cause}"));
        // The names of shards come from a file of the model's.
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(missing("it is not a plain file name"));
        }
        if !self.is_hub_id {
            return Some(Path::new(&self.source).join(name))
                .filter(|path| path.is_file())
                .ok_or_else(|| missing("no such file"));
        }
        let cache = Cache::from_env();
        let path = cache
            .model(self.source.clone())
            .get(name)
            .unwrap_or_else(|| cache.path().with_file_name("paceline").join(&self.source).join(name));
        if !path.is_file() {
            let token = std::env::var("HF_TOKEN").ok().or_else(|| cache.token());
            let downloaded = self.download(name, token, &path).await;
            downloaded.map_err(|error| {
                missing(&format!("there is no such folder here, and from the hub: {}", describe(&*error)))
            })?;
        }
        Ok(path)
    }

    pub async fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T, SetupError> {
        let path = self.get(name).await?;
        serde_json::from_reader(open_text(&path)?).map_err(|error| SetupError::new(path.display(), error))
    }

    async fn download(
        &self,
        name: &str,
        token: Option<String>,
        path: &Path,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let client =
            reqwest::Client::builder().connect_timeout(SILENCE_LIMIT).read_timeout(SILENCE_LIMIT).build()?;
        let request =
            client.get(format!("{}/{}/resolve/main/{name}", hub.trim_end_matches('/'), self.source));
        let mut response = token
            .into_iter()
            .fold(request, |request, token| request.bearer_auth(token))
            .send()
            .await?
            .error_for_status()?;

        let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(response.content_length().unwrap_or(0))
            .with_style(style)
            .with_prefix(name.to_owned());
        if !std::io::stderr().is_terminal() {
            tracing::info!("downloading {name} of {}", self.source);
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
