//! The variables that Python's `huggingface_hub` reads, with the same meanings and defaults.

use std::path::PathBuf;
use std::{env, fs};

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and other variables expanded, since a `.env` file or a container does not do that.
fn path(name: &str) -> Option<PathBuf> {
    let text = variable(name)?;
    let expanded = shellexpand::env_with_context_no_errors(&text, variable);
    Some(shellexpand::tilde(&expanded).into_owned().into())
}

fn default_user_cache() -> PathBuf {
    env::home_dir().unwrap_or_default().join(".cache")
}

fn home() -> PathBuf {
    path("HF_HOME").unwrap_or_else(|| {
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(default_user_cache);
        user_cache.join("huggingface")
    })
}

fn chosen_cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"))
}

/// The cache that Python's tools fill.
pub(super) fn shared_cache() -> PathBuf {
    chosen_cache().unwrap_or_else(|| home().join("hub"))
}

/// Where our own downloads go. The shared cache files them by commit, which mirrors of the hub do not tell.
pub(super) fn downloads() -> PathBuf {
    chosen_cache().unwrap_or_else(home).join("paceline")
}

/// Where earlier releases put them, and where they are still found.
pub(super) fn former_downloads() -> PathBuf {
    match (path("HF_HUB_CACHE"), path("HF_HOME")) {
        (Some(cache), _) => cache.with_file_name("paceline"),
        (None, Some(home)) => home.join("paceline"),
        (None, None) => default_user_cache().join("huggingface/paceline"),
    }
}

pub(super) fn endpoint() -> String {
    let url = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    url.trim_end_matches('/').to_owned()
}

pub(super) fn token() -> Option<String> {
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    let text = variable("HF_TOKEN")
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| fs::read_to_string(file).ok())?;
    Some(text.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) fn is_offline() -> bool {
    let flag = variable("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "true", "yes", "on"].contains(&&*flag.to_lowercase())
}
