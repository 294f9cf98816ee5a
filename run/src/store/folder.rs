//! A run's folder. Each line is written as soon as it is known, so a killed run loses nothing.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use paceline_catalog::SetupError;
use parking_lot::Mutex;
use serde::Serialize;

use super::Manifest;
use crate::BenchError;

pub const REQUESTS: &str = "requests.jsonl";
pub const UNCOUNTED: &str = "uncounted.jsonl";
pub const INCIDENTS: &str = "incidents.jsonl";
pub const ANSWERS: &str = "answers.jsonl";
pub const CANDIDATES: &str = "candidates.jsonl";
pub const MEASUREMENTS: &str = "turns.jsonl";
pub const MANIFEST: &str = "run.json";
/// Where a resumed run puts the lines of unfinished measurements, since those measurements are taken again.
pub(crate) const SET_ASIDE: &str = "interrupted.jsonl";
pub const SUMMARY: &str = "summary.json";
const PROFILE: &str = "profile.toml";

/// The error codes of requests that the bench itself ended. They are no engine's failures.
pub const PLANNED_CANCEL: &str = "planned_cancel";
pub const INTERRUPTED: &str = "interrupted";

pub struct Folder {
    pub path: PathBuf,
    /// The files of lines that have been opened, by name.
    logs: Mutex<HashMap<&'static str, File>>,
    was_created: bool,
    /// Held while a job writes here. The system frees it however the job ends.
    _lock: File,
}

/// A path under `runs/` that is not taken.
pub fn new_folder_name() -> PathBuf {
    let stamp = Timestamp::now().strftime("%Y-%m-%d_%H-%M-%S").to_string();
    let numbered = (2..).map(|number| format!("{stamp}_{number}"));
    let mut paths = std::iter::once(stamp.clone())
        .chain(numbered)
        .map(|name| Path::new("runs").join(name));
    paths.find(|path| !path.exists()).unwrap_or_default()
}

impl Folder {
    pub fn create(path: &Path) -> Result<Self, SetupError> {
        let was_created = !path.exists();
        let taken = [REQUESTS, MANIFEST, MEASUREMENTS, SUMMARY]
            .into_iter()
            .find(|name| path.join(name).exists());
        if let Some(name) = taken {
            return Err(SetupError::new(
                path.display(),
                format!(
                    "already holds a run ({name}), which is never overwritten; choose another --out"
                ),
            ));
        }

        let requests =
            fs::create_dir_all(path).and_then(|()| File::create_new(path.join(REQUESTS)));
        requests.map_err(|error| SetupError::unwritable(path.display(), &error))?;
        Self::take(path, was_created)
    }

    pub(super) fn take(path: &Path, was_created: bool) -> Result<Self, SetupError> {
        let lock = File::open(path).map_err(|error| SetupError::new(path.display(), error))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(SetupError::new(
                path.display(),
                "is being written by a run that is still going",
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            logs: Mutex::default(),
            was_created,
            _lock: lock,
        })
    }

    pub fn describe(&self, manifest: &Manifest) -> Result<(), BenchError> {
        let write = || {
            replace(
                &self.path.join(MANIFEST),
                (serde_json::to_string_pretty(manifest)? + "\n").as_bytes(),
            )?;
            let profile = toml::to_string(&manifest.profile).map_err(io::Error::other)?;
            // The user's own profile may be here under this name; `run.json` has the resolved one too.
            match File::create_new(self.path.join(PROFILE)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                file => file?.write_all(profile.as_bytes()),
            }
        };
        write().map_err(|error| self.unwritable(&error))
    }

    /// Adds a line to one of the files of lines.
    pub fn append(&self, name: &'static str, value: &impl Serialize) -> Result<(), BenchError> {
        let append = || {
            let line = line(value)?;
            let mut logs = self.logs.lock();
            match logs.entry(name) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(new) => new.insert(
                    File::options()
                        .create(true)
                        .append(true)
                        .open(self.path.join(name))?,
                ),
            }
            .write_all(&line)
        };
        append().map_err(|error| self.unwritable(&error))
    }

    fn unwritable(&self, error: &io::Error) -> BenchError {
        BenchError::Failed(format!("cannot write to {}: {error}", self.path.display()))
    }
}

impl Drop for Folder {
    /// A run that never began leaves its `--out` free for the next try.
    fn drop(&mut self) {
        if !self.path.join(MANIFEST).exists() {
            let _ = fs::remove_file(self.path.join(REQUESTS));
            if self.was_created {
                let _ = fs::remove_dir(&self.path);
            }
        }
    }
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// Whole or not at all, even if we are killed or the disk is full.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written
}
