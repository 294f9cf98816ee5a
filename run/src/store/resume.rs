//! Takes up a folder that a job left unfinished.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use paceline_catalog::SetupError;
use paceline_protocol::Record;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::answer::AnswerLine;
use super::folder::{
    ANSWERS, CANDIDATES, Folder, INCIDENTS, MEASUREMENTS, REQUESTS, SET_ASIDE, UNCOUNTED,
};
use super::measurement::{Incident, IncidentKind};
use super::read::StoredRun;

impl Folder {
    /// Leaves only what finished measurements and attempts wrote, and returns that.
    pub fn resume(path: &Path) -> Result<(Self, StoredRun), SetupError> {
        let folder = Self::take(path, false)?;
        let stored = StoredRun::open(path)?;

        let is_of_a_finished_measurement = |record: Record| {
            stored
                .measurements
                .iter()
                .any(|measurement| measurement.has(&record))
        };
        keep_lines(&path.join(REQUESTS), is_of_a_finished_measurement)?;
        keep_lines(&path.join(UNCOUNTED), is_of_a_finished_measurement)?;
        keep_lines(&path.join(ANSWERS), |line: AnswerLine| {
            stored.has_all_answers_of(&line.backend)
        })?;
        keep_lines(&path.join(INCIDENTS), |incident: Incident| {
            incident.kind != IncidentKind::GaveUp
        })?;
        for name in [MEASUREMENTS, CANDIDATES] {
            keep_lines(&path.join(name), |_: IgnoredAny| true)?;
        }
        Ok((folder, StoredRun::open(path)?))
    }
}

impl StoredRun {
    /// A backend is asked before its first trial or measurement, or if it is alone before its second round.
    fn has_all_answers_of(&self, backend: &str) -> bool {
        let is_alone = self
            .manifest
            .as_ref()
            .is_some_and(|manifest| manifest.backends.len() == 1);
        let mut measurements = self
            .measurements
            .iter()
            .filter(|measurement| measurement.backend == backend);
        self.attempts.iter().any(|attempt| attempt.name == backend)
            || measurements.any(|measurement| measurement.round > 0 || !is_alone)
    }
}

/// The other lines, and any that were cut short, are moved to the file of those set aside.
fn keep_lines<T: DeserializeOwned>(
    path: &Path,
    stays: impl Fn(T) -> bool,
) -> Result<(), SetupError> {
    if !path.exists() {
        return Ok(());
    }

    let sift = || -> io::Result<()> {
        let partial = path.with_extension("partial");
        let mut kept = BufWriter::new(File::create(&partial)?);
        let mut set_aside = Vec::new();
        for line in BufReader::new(File::open(path)?).split(b'\n') {
            let mut line = line?;
            line.push(b'\n');
            if serde_json::from_slice(&line).is_ok_and(&stays) {
                kept.write_all(&line)?;
            } else {
                set_aside.extend(line);
            }
        }

        kept.flush()?;
        if !set_aside.is_empty() {
            let mut file = File::options()
                .create(true)
                .append(true)
                .open(path.with_file_name(SET_ASIDE))?;
            file.write_all(&set_aside)?;
        }
        fs::rename(partial, path)
    };
    sift().map_err(|error| SetupError::unwritable(path.display(), &error))
}
