//! Writes a report's files into a folder.

use std::error::Error;
use std::fs;
use std::path::Path;

use paceline_catalog::SetupError;
use paceline_run::store::{MANIFEST, SUMMARY};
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
    let write_all = || -> Result<(), Box<dyn Error>> {
        fs::create_dir_all(folder.join("charts"))?;
        fs::write(
            folder.join(SUMMARY),
            serde_json::to_string_pretty(summary)? + "\n",
        )?;
        for (name, text) in other_files()? {
            fs::write(folder.join(name), text)?;
        }
        Ok(())
    };
    write_all().map_err(|error| SetupError::new(folder.display(), error))
}
