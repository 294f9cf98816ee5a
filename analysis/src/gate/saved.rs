//! What a gate is against: one saved run, or a folder of earlier runs.

use std::fs;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;
use paceline_run::profile::Profile;
use paceline_run::store::{Manifest, REQUESTS, RunKind, SUMMARY, StoredRun};
use serde_json::Value;

use crate::read::run::Run;
use crate::read::shards::shard_folders;

/// Older runs than these say more of the past than of today's noise.
const MOST_RUNS: usize = 20;

pub enum SavedRuns {
    One {
        path: PathBuf,
        manifest: Option<Box<Manifest>>,
    },
    /// The oldest first.
    Folder(Vec<(PathBuf, Manifest)>),
}

impl SavedRuns {
    pub fn open(path: &Path) -> Result<Self, SetupError> {
        let is_one_run = path.join(REQUESTS).exists() || shard_folders(path) != [path];
        let benches = if is_one_run {
            Vec::new()
        } else {
            benches_in(path)
        };
        if !benches.is_empty() {
            return Ok(Self::Folder(benches));
        }
        let manifest = Run::read(path)?.manifest.map(Box::new);
        Ok(Self::One {
            path: path.to_owned(),
            manifest,
        })
    }

    pub fn latest_profile(&self) -> Option<&Profile> {
        match self {
            Self::One { manifest, .. } => Some(&manifest.as_ref()?.profile),
            Self::Folder(benches) => Some(&benches.last()?.1.profile),
        }
    }

    /// The runs to compare `now` with, the oldest first. Of a folder, those are the finished runs of
    /// its workload; or else the latest of another, which the gate will then refuse by name.
    pub(super) fn read_those_before(&self, now: &Run) -> Result<Vec<Run>, SetupError> {
        let benches = match self {
            Self::One { path, .. } => return Ok(vec![Run::read(path)?]),
            Self::Folder(benches) => benches,
        };
        let Some(own) = &now.manifest else {
            return Ok(Vec::new());
        };

        let mut earlier: Vec<_> = benches.iter().collect();
        earlier.retain(|(_, manifest)| manifest.started_at < own.started_at);
        let has_same_workload =
            |(_, manifest): &&(PathBuf, Manifest)| manifest.fingerprint == own.fingerprint;
        let mut wanted = 1;
        if earlier.iter().any(has_same_workload) {
            earlier.retain(has_same_workload);
            wanted = MOST_RUNS;
        }

        let readable = earlier
            .iter()
            .rev()
            .filter_map(|(path, _)| Run::read(path).ok());
        let mut runs: Vec<Run> = readable
            .filter(|run| !run.stopped_early)
            .take(wanted)
            .collect();
        runs.reverse();
        Ok(runs)
    }
}

/// The oldest first. One that failed its own gate is left out, so that a regression never becomes the norm.
fn benches_in(folder: &Path) -> Vec<(PathBuf, Manifest)> {
    let mut benches = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        let stored = StoredRun::open(&shard_folders(&path)[0]);
        if let Ok(StoredRun {
            manifest: Some(manifest),
            ..
        }) = stored
            && manifest.kind == RunKind::Bench
            && !failed_its_gate(&path)
        {
            benches.push((path, manifest));
        }
    }
    benches.sort_by_key(|(_, manifest)| manifest.started_at);
    benches
}

fn failed_its_gate(run: &Path) -> bool {
    let text = fs::read(run.join(SUMMARY)).unwrap_or_default();
    serde_json::from_slice(&text).is_ok_and(|summary: Value| summary["gate"]["outcome"] == "fail")
}
