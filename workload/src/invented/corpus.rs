//! Real text to cut prompts from.

use std::io::Read;

use paceline_catalog::{SetupError, open_text};
use paceline_run::profile::WorkloadSpec;

/// Plain prose on many subjects, in paragraphs.
pub const CORPUS: &str = include_str!("corpus.txt");

const MAX_CORPUS_BYTES: u64 = 4 << 20;

/// The start of the text that prompts are cut from.
pub fn read_corpus(spec: &WorkloadSpec) -> Result<Option<String>, SetupError> {
    let Some(path) = spec.corpus_file() else {
        return Ok(spec.corpus.as_ref().map(|_| CORPUS.to_owned()));
    };

    let mut bytes = Vec::new();
    open_text(path)?
        .take(MAX_CORPUS_BYTES)
        .read_to_end(&mut bytes)
        .map_err(|error| SetupError::new(path.display(), error))?;
    let text = String::from_utf8_lossy(&bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if text.trim().is_empty() || text.contains('\0') {
        return Err(SetupError::new(path.display(), "is empty, or is not text"));
    }
    Ok(Some(text))
}
