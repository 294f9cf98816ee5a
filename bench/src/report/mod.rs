//! The forms in which a result is shown and saved.

mod chart;
mod charts;
mod export;
mod grid;
mod page;
mod plan;
mod terminal;

use std::fs;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;

pub(crate) use plan::plan;

use crate::analysis::{self, Metric, Run, Summary};
use crate::store::{MANIFEST, REQUESTS};

/// The figures, audit and verdicts of one or more runs or request logs.
pub struct Report {
    paths: Vec<PathBuf>,
    runs: Vec<Run>,
    summary: Summary,
}

impl Report {
    /// The first backend of the first path is the baseline.
    pub fn read(paths: &[PathBuf]) -> Result<Self, SetupError> {
        let mut runs = Run::read_all(paths)?;
        let names: Vec<Vec<String>> = runs.iter().map(Run::backend_names).collect();
        let stem =
            |run: &Run| Path::new(&run.label).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let stems: indexmap::IndexSet<String> = runs.iter().map(stem).collect();
        for (position, run) in runs.iter_mut().enumerate() {
            let tag =
                if stems.len() == names.len() { stems[position].clone() } else { (position + 1).to_string() };
            for name in names[position]
                .iter()
                .filter(|name| names.iter().filter(|others| others.contains(name)).count() > 1)
            {
                run.rename(name, &format!("{name}@{tag}"));
            }
        }
        Ok(Self { paths: paths.to_vec(), summary: analysis::summarize(&runs), runs })
    }

    /// Writes `summary.json` and the other forms. Another run's folder is refused.
    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        let own = [folder, &folder.join(REQUESTS)].map(|path| fs::canonicalize(path).ok());
        let is_own = matches!(&self.paths[..], [only] if own.contains(&fs::canonicalize(only).ok()));
        if folder.join(MANIFEST).exists() && !is_own {
            return Err(SetupError::new(
                folder.display(),
                "holds a run, whose own report this would replace; choose another --out",
            ));
        }
        let write = || -> Result<(), Box<dyn std::error::Error>> {
            fs::create_dir_all(folder.join("charts"))?;
            fs::write(folder.join("summary.json"), serde_json::to_string_pretty(&self.summary)? + "\n")?;
            fs::write(folder.join("results.csv"), export::csv(&self.summary)?)?;
            fs::write(folder.join("latencies.hlog"), export::histogram_log(&analysis::entries(&self.runs))?)?;
            for (name, text) in page::files(&self.runs, &self.summary)? {
                fs::write(folder.join(name), text)?;
            }
            Ok(())
        };
        write().map_err(|error| SetupError::new(folder.display(), error))
    }

    /// Tables and sentences that fit 100 columns.
    pub fn to_terminal(&self, colour: bool) -> String {
        terminal::render(&self.summary, colour)
    }

    /// Why the job counts as failed: a backend that answered nothing, or a gate that was missed.
    pub fn failures(&self) -> Result<Vec<String>, SetupError> {
        let mut failures = Vec::new();
        for run in &self.runs {
            let is_silent = |name: &String| {
                run.cells
                    .iter()
                    .filter(|cell| cell.backend == *name)
                    .all(|cell| cell.ok() == 0 && cell.failed() > 0)
            };
            failures.extend(
                run.backend_names()
                    .into_iter()
                    .filter(is_silent)
                    .map(|name| format!("backend `{name}` answered nothing")),
            );
            if let Some(gate) = run.manifest.as_ref().and_then(|manifest| manifest.profile.gate.as_ref()) {
                let named: Vec<Metric> = gate.metrics.iter().filter_map(|name| Metric::named(name)).collect();
                let metrics = if named.is_empty() { &Metric::HEADLINE } else { &named[..] };
                let misses = analysis::regressions(&Run::read(&gate.against)?, run, gate.margin, metrics);
                failures.extend(misses.into_iter().map(|miss| format!("gate missed: {miss}")));
            }
        }
        Ok(failures)
    }
}
