//! Writes a report's files into a folder.

use std::error::Error;
use std::fs;
use std::io;
use std::path::Path;

use paceline_catalog::SetupError;
use paceline_run::store::{MANIFEST, SUMMARY, replace};
use serde::Serialize;

/// Each file's path within the folder, and its text.
pub(crate) type Files = Vec<(String, String)>;

pub(crate) fn refuse_a_runs_folder(folder: &Path) -> Result<(), SetupError> {
    if folder.join(MANIFEST).exists() {
        let problem = "holds a run, whose own report this would replace; choose another --out";
        return Err(SetupError::new(folder.display(), problem));
    }
    Ok(())
}

/// The summary comes first, so that it is there even if another form cannot be made.
pub(crate) fn write(
    folder: &Path,
    summary: &impl Serialize,
    other_files: impl FnOnce() -> Result<Files, Box<dyn Error>>,
) -> Result<(), SetupError> {
    let write_all = || -> io::Result<()> {
        fs::create_dir_all(folder.join("charts"))?;
        let summary = serde_json::to_string_pretty(summary)? + "\n";
        replace(&folder.join(SUMMARY), summary.as_bytes())?;
        let others = other_files().map_err(|error| io::Error::other(error.to_string()))?;
        for (name, text) in others {
            replace(&folder.join(name), text.as_bytes())?;
        }
        Ok(())
    };
    write_all().map_err(|error| SetupError::unwritable(folder.display(), &error))
}
