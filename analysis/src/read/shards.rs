//! Finds the folders that are shards of one run, and what went wrong between them.

use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;
use paceline_run::store::{FinishedMeasurement, REQUESTS, StoredRun};

use crate::warning::{Kind, Warning};

/// Clocks or starts that are closer than this are as good as the same.
const TOLERANCE_MS: f64 = 250.0;

/// One list of parts for each run, with the path that names it.
pub(crate) fn group(paths: &[PathBuf]) -> Result<Vec<(&Path, Vec<StoredRun>)>, SetupError> {
    let mut runs: Vec<(&Path, Vec<StoredRun>)> = Vec::new();
    for path in paths {
        for part in shard_folders(path)
            .iter()
            .map(|folder| StoredRun::open(folder))
        {
            let part = part?;
            let is_same_run = |(named, parts): &&mut (&Path, Vec<StoredRun>)| {
                // Two folders of shards are two runs, even with one seed.
                part.is_shard_of(&parts[0]) && (*named == path || part.log.parent() == Some(path))
            };
            match runs.iter_mut().find(is_same_run) {
                Some((_, parts)) if parts.iter().any(|other| other.shard() == part.shard()) => {
                    let problem = "is a shard that was given already; to compare sharded runs, give the folder above each one's shards";
                    return Err(SetupError::new(path.display(), problem));
                }
                Some((_, parts)) => parts.push(part),
                None => runs.push((path, vec![part])),
            }
        }
    }
    Ok(runs)
}

/// The `shard-N` folders in `path`, or else `path` itself.
pub(crate) fn shard_folders(path: &Path) -> Vec<PathBuf> {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let shards = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("shard-"));
    let mut folders: Vec<_> = shards
        .map(|entry| entry.path())
        .filter(|folder| folder.join(REQUESTS).exists())
        .collect();
    folders.sort();
    if folders.is_empty() || path.join(REQUESTS).exists() {
        vec![path.to_owned()]
    } else {
        folders
    }
}

pub(crate) fn audit(parts: &[StoredRun]) -> Vec<Warning> {
    let count = parts[0].shard().count.get();
    let mut warnings = Vec::new();
    let missing = (0..count).filter(|&index| parts.iter().all(|part| part.shard().index != index));
    let missing: Vec<_> = missing.map(|index| index.to_string()).collect();
    if !missing.is_empty() {
        let message = format!(
            "{} of {count} shards missing ({:.200}), so the figures cover only part of the load; give \
             `paceline report` all of their folders",
            missing.len(),
            missing.join(", ")
        );
        warnings.push(Warning::of_run(Kind::MissingShard, message, true));
    }

    let clocks = spread(
        parts
            .iter()
            .filter_map(|part| part.manifest.as_ref()?.clock_offset_ms),
    );
    if clocks > TOLERANCE_MS {
        let message = format!(
            "clock skew: the shards' clocks differ by {clocks:.0} ms, so their measurements were out of step"
        );
        warnings.push(Warning::of_run(Kind::ClockSkew, message, true));
    }

    let starts = parts[0].measurements.iter().map(|measurement| {
        let is_same = |other: &&FinishedMeasurement| {
            (&other.backend, other.load, other.round)
                == (&measurement.backend, measurement.load, measurement.round)
        };
        let same = parts
            .iter()
            .filter_map(|part| part.measurements.iter().find(is_same));
        spread(same.map(|measurement| measurement.started_at.as_millisecond() as f64))
    });

    let starts = starts.fold(0.0, f64::max);
    if starts > TOLERANCE_MS {
        let message = format!(
            "the shards began a measurement {starts:.0} ms apart, so their load did not add up as planned: use \
             --start-at with a --turn-every that every measurement fits in, and look for clock skew"
        );
        warnings.push(Warning::of_run(Kind::ClockSkew, message, true));
    }
    warnings
}

fn spread(values: impl Iterator<Item = f64> + Clone) -> f64 {
    values.clone().fold(f64::NEG_INFINITY, f64::max) - values.fold(f64::INFINITY, f64::min)
}
