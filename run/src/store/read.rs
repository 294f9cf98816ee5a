//! Opens a run's folder or a gateway's request log, as much of it as was written.

use std::io::BufRead;
use std::path::{Path, PathBuf};

use paceline_catalog::{SetupError, open_text};
use paceline_protocol::{Outcome, Record};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::FORMAT;
use super::answer::AnswerLine;
use super::candidate::Attempt;
use super::folder::{
    ANSWERS, CANDIDATES, INCIDENTS, MANIFEST, MEASUREMENTS, REQUESTS, SET_ASIDE, UNCOUNTED,
};
use super::manifest::Manifest;
use super::measurement::{FinishedMeasurement, Incident};
use super::shard::Shard;

/// One folder or log: a whole run, or one shard of it.
#[derive(Default)]
pub struct StoredRun {
    pub log: PathBuf,
    pub manifest: Option<Manifest>,
    pub measurements: Vec<FinishedMeasurement>,
    pub incidents: Vec<Incident>,
    pub answers: Vec<AnswerLine>,
    pub attempts: Vec<Attempt>,
    pub uncounted: Option<PathBuf>,
    pub set_aside: SetAside,
}

/// What is left of the measurements that a resumed run took again.
#[derive(Default)]
pub struct SetAside {
    /// The counted requests that did not end well.
    pub unsuccessful: Vec<Record>,
    pub incidents: Vec<Incident>,
}

impl SetAside {
    fn read(path: &Path) -> Result<Self, SetupError> {
        let mut set_aside = Self::default();
        for line in open_text(path)?.split(b'\n') {
            let line = line.map_err(|error| SetupError::new(path.display(), error))?;
            if let Ok(incident) = serde_json::from_slice(&line) {
                set_aside.incidents.push(incident);
            } else if let Ok(record) = serde_json::from_slice::<Record>(&line) {
                // The id of an uncounted request is such as `t3-u12`.
                let is_counted = !record.id.contains("-u");
                set_aside
                    .unsuccessful
                    .extend((is_counted && record.outcome != Outcome::Ok).then_some(record));
            }
        }
        Ok(set_aside)
    }
}

impl StoredRun {
    pub fn open(path: &Path) -> Result<Self, SetupError> {
        let log = if path.is_dir() {
            path.join(REQUESTS)
        } else {
            path.to_owned()
        };

        // A gateway's log of another name has nothing to do with the files beside it.
        let beside = |name: &str| {
            let file = log.with_file_name(name);
            (log.ends_with(REQUESTS) && file.exists()).then_some(file)
        };
        let set_aside = beside(SET_ASIDE).map(|file| SetAside::read(&file));
        Ok(Self {
            manifest: beside(MANIFEST)
                .map(|file| read_manifest(&file))
                .transpose()?,
            measurements: read_lines(beside(MEASUREMENTS))?,
            incidents: read_lines(beside(INCIDENTS))?,
            answers: read_lines(beside(ANSWERS))?,
            attempts: read_lines(beside(CANDIDATES))?,
            uncounted: beside(UNCOUNTED),
            set_aside: set_aside.transpose()?.unwrap_or_default(),
            log,
        })
    }

    pub fn shard(&self) -> Shard {
        self.manifest
            .as_ref()
            .map_or(Shard::WHOLE, |manifest| manifest.shard)
    }

    pub fn is_shard_of(&self, other: &Self) -> bool {
        let plan = |part: &Self| {
            let Manifest {
                fingerprint,
                profile,
                shard,
                ..
            } = part.manifest.as_ref()?;
            Some((
                fingerprint.clone(),
                profile.seed,
                profile.backends.clone(),
                profile.load.steps(),
                profile.rounds,
                shard.count,
            ))
        };
        self.shard() != Shard::WHOLE && plan(self) == plan(other)
    }
}

fn read_manifest(path: &Path) -> Result<Manifest, SetupError> {
    let text = std::io::read_to_string(open_text(path)?)
        .map_err(|error| SetupError::new(path.display(), error))?;
    parse(&text).map_err(|problem| SetupError::new(path.display(), problem))
}

/// None for a file that is not there.
fn read_lines<T: DeserializeOwned + HasFormat>(
    path: Option<PathBuf>,
) -> Result<Vec<T>, SetupError> {
    let mut lines = Vec::new();
    if let Some(path) = path {
        each_line(&path, |line| lines.push(line))?;
    }
    Ok(lines)
}

fn parse<T: DeserializeOwned + HasFormat>(text: &str) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }

    let parsed = serde_json::from_str::<T>(text);
    let format = parsed
        .as_ref()
        .map(T::format)
        .ok()
        .or_else(|| Some(serde_json::from_str::<Versioned>(text).ok()?.format));
    match format {
        Some(format) if format > FORMAT => Err(format!(
            "has format {format}, from a newer Paceline; this one reads up to {FORMAT}"
        )),
        _ => parsed.map_err(|error| format!("is not as Paceline wrote it: {error}")),
    }
}

pub trait HasFormat {
    fn format(&self) -> u32;
}

macro_rules! has_format {
    ($($name:ty),*) => {$(
        impl HasFormat for $name {
            fn format(&self) -> u32 {
                self.format
            }
        }
    )*};
}
has_format!(
    Record,
    Manifest,
    FinishedMeasurement,
    Incident,
    AnswerLine,
    Attempt
);

/// A line that was cut short, by a kill or a full disk, is passed over and told of.
pub fn each_line<T: DeserializeOwned + HasFormat>(
    path: &Path,
    mut visit: impl FnMut(T),
) -> Result<Option<String>, SetupError> {
    let mut broken = Vec::new();
    for (index, line) in open_text(path)?.split(b'\n').enumerate() {
        let at_line = |problem: &dyn std::fmt::Display| {
            SetupError::new(format!("{}:{}", path.display(), index + 1), problem)
        };
        let line = line.map_err(|error| at_line(&error))?;
        let line = String::from_utf8_lossy(line.trim_ascii());
        match parse(&line) {
            Ok(value) => visit(value),
            Err(_) if line.is_empty() => {}
            Err(_)
                if line.starts_with('{')
                    && serde_json::from_str::<serde::de::IgnoredAny>(&line).is_err() =>
            {
                broken.push(index + 1);
            }
            Err(problem) => return Err(at_line(&problem)),
        }
    }

    Ok(broken.first().map(|first| {
        format!(
            "{} incomplete line(s) were passed over, the first being line {first}",
            broken.len()
        )
    }))
}
