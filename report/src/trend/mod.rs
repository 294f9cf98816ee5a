//! A folder of runs, as each backend's figures over time.

mod headlines;
mod track;

use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use paceline_analysis::Run;
use paceline_catalog::SetupError;
use paceline_run::store::{FORMAT, MANIFEST, REQUESTS, Shard};
use serde::Serialize;

use crate::forms::page::TrendSection;
use crate::forms::terminal::Screen;
use crate::forms::{output, page};
use track::Track;

const LEGEND: &str = "Ratios are to the backend's run before. Their intervals do not count how much whole runs \
    differ: `paceline report NEW --gate FOLDER` does. ✗ marks a run in which the backend was not eligible.";

/// The runs in one folder. Only those of the same workload and load are set side by side.
#[derive(Serialize)]
pub struct Trend {
    format: u32,
    trend: Vec<Track>,
    /// Folders that could not be read.
    skipped: Vec<String>,
}

impl Trend {
    /// `None` for a path that is not a folder of runs.
    pub fn read(folder: &Path) -> Result<Option<Self>, SetupError> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let paths: Vec<PathBuf> = entries
            .map(|entry| entry.path())
            .filter(|path| path.join(MANIFEST).exists())
            .collect();
        if paths.is_empty() || folder.join(REQUESTS).exists() {
            return Ok(None);
        }

        let (mut runs, skipped) = read_what_can_be(&paths);
        let is_sharded = |run: &Run| {
            run.manifest
                .as_ref()
                .is_some_and(|manifest| manifest.shard != Shard::WHOLE)
        };
        if runs.len() == 1 && is_sharded(&runs[0]) {
            return Ok(None);
        }
        runs.sort_by_key(|run| run.manifest.as_ref().map(|manifest| manifest.started_at));

        let trend = tracks(&runs);
        if trend.is_empty() {
            return Err(SetupError::new(
                folder.display(),
                "holds no run that measured anything",
            ));
        }
        Ok(Some(Self {
            format: FORMAT,
            trend,
            skipped,
        }))
    }

    pub fn to_terminal(&self) -> String {
        let mut screen = Screen::default();
        for track in &self.trend {
            screen.paragraph(&track.workload);
            screen.paragraphs(&track.headlines);
            screen.paragraphs(&track.steady);
            screen.section(&track.table());
        }
        screen.paragraphs(&self.notes());
        screen.text
    }

    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        output::refuse_a_runs_folder(folder)?;
        let backends: IndexSet<&String> = self.trend.iter().flat_map(Track::backends).collect();
        let section = |(number, track): (usize, &Track)| TrendSection {
            title: track.workload.clone(),
            headlines: track.headlines.clone(),
            steady: track.steady.clone(),
            table: track.table(),
            charts: track.charts(number, &backends),
        };
        let sections = self.trend.iter().enumerate().map(section);
        output::write(folder, self, || {
            Ok(page::trend_files(sections.collect(), self.notes())?)
        })
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![LEGEND.to_owned()];
        notes.extend(self.skipped.iter().map(|why| format!("Passed over {why}")));
        notes
    }
}

/// The runs, and why any could not be read. They are read together if they can be, which joins shards.
fn read_what_can_be(paths: &[PathBuf]) -> (Vec<Run>, Vec<String>) {
    if let Ok(runs) = Run::read_all(paths) {
        return (runs, Vec::new());
    }
    let mut runs = Vec::new();
    let mut errors = Vec::new();
    for path in paths {
        match Run::read(path) {
            Ok(run) => runs.push(run),
            Err(error) => errors.push(error.to_string()),
        }
    }
    (runs, errors)
}

/// `runs` has the oldest first.
fn tracks(runs: &[Run]) -> Vec<Track> {
    let mut by_work = IndexMap::<_, Vec<_>>::new();
    for entry in runs.iter().flat_map(Run::entries) {
        let Some(manifest) = &entry.run.manifest else {
            continue;
        };

        let load = entry.cell.load;
        let is_steady = manifest.profile.load.is_steady(load);
        let work = (&manifest.fingerprint, load.to_string(), is_steady);
        by_work.entry(work).or_default().push((entry, manifest));
    }
    by_work
        .values()
        .map(|entries| Track::new(entries))
        .collect()
}
