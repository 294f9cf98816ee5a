//! Opens a run's folder or a gateway's request log, as much of it as was written.

use std::io::BufRead;
use std::path::{Path, PathBuf};

use paceline_catalog::{SetupError, open_text};
use paceline_protocol::Record;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::FORMAT;
use super::answer::AnswerLine;
use super::candidate::Attempt;
use super::folder::{ANSWERS, CANDIDATES, INCIDENTS, MANIFEST, REQUESTS, TURNS, UNCOUNTED};
use super::manifest::Manifest;
use super::shard::Shard;
use super::turn::{FinishedTurn, Incident};

/// One folder or log: a whole run, or one shard of it.
#[derive(Default)]
pub(crate) struct StoredRun {
    pub(crate) log: PathBuf,
    pub(crate) manifest: Option<Manifest>,
    pub(crate) turns: Vec<FinishedTurn>,
    pub(crate) incidents: Vec<Incident>,
    pub(crate) answers: Vec<AnswerLine>,
    pub(crate) attempts: Vec<Attempt>,
    pub(crate) uncounted: Option<PathBuf>,
}

impl StoredRun {
    pub(crate) fn open(path: &Path) -> Result<Self, SetupError> {
        let log = if path.is_dir() {
            path.join(REQUESTS)
        } else {
            path.to_owned()
        };
        let beside = |name: &str| {
            Some(log.with_file_name(name)).filter(|file| log.ends_with(REQUESTS) && file.exists())
        };
        let read = |file: PathBuf| {
            let text =
                std::io::read_to_string(open_text(&file)?).map_err(|error| error.to_string());
            text.and_then(|text| parse(&text))
                .map_err(|problem| SetupError::new(file.display(), problem))
        };
        let (manifest, mut turns) = (beside(MANIFEST).map(read).transpose()?, Vec::new());
        beside(TURNS)
            .map(|file| each_line(&file, |turn| turns.push(turn)))
            .transpose()?;
        let (mut incidents, mut answers, mut attempts) = (Vec::new(), Vec::new(), Vec::new());
        beside(CANDIDATES)
            .map(|file| each_line(&file, |attempt| attempts.push(attempt)))
            .transpose()?;
        beside(ANSWERS)
            .map(|file| each_line(&file, |answer| answers.push(answer)))
            .transpose()?;
        beside(INCIDENTS)
            .map(|file| each_line(&file, |incident| incidents.push(incident)))
            .transpose()?;
        Ok(Self {
            uncounted: beside(UNCOUNTED),
            log,
            manifest,
            turns,
            incidents,
            answers,
            attempts,
        })
    }

    pub(crate) fn shard(&self) -> Shard {
        self.manifest
            .as_ref()
            .map_or(Shard::WHOLE, |manifest| manifest.shard)
    }

    pub(crate) fn is_shard_of(&self, other: &Self) -> bool {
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

pub(crate) trait HasFormat {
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
    FinishedTurn,
    Incident,
    AnswerLine,
    Attempt
);

/// A line that was cut short, by a kill or a full disk, is passed over and told of.
pub(crate) fn each_line<T: DeserializeOwned + HasFormat>(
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
                broken.push(index + 1)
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
