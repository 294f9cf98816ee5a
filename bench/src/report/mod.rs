//! The forms in which a result is shown and saved.

mod answers;
mod chart;
mod charts;
mod export;
mod glance;
mod grid;
mod page;
mod plan;
mod setup;
mod terminal;
mod trend;

use std::fs;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;

pub(crate) use plan::plan;
pub use trend::Trend;

use crate::analysis::{self, GateResult, Run, Summary};
use crate::profile::GateFlags;
use crate::store::{IncidentKind, MANIFEST, REQUESTS};

/// The figures, audit and verdicts of one or more runs or request logs.
pub struct Report {
    paths: Vec<PathBuf>,
    runs: Vec<Run>,
    summary: Summary,
    /// A gate from before reports applied them is shown, and changes no exit status.
    enforces_gate: bool,
}

impl Report {
    /// The first backend of the first path is the baseline.
    pub fn read(paths: &[PathBuf]) -> Result<Self, SetupError> {
        Self::read_with_gate(paths, &GateFlags::default())
    }

    /// `flags` set a gate, in place of any that a lone run has in its profile.
    pub fn read_with_gate(paths: &[PathBuf], flags: &GateFlags) -> Result<Self, SetupError> {
        let mut runs = Run::read_all(paths)?;
        let own = match &runs[..] {
            [only] => only.manifest.as_ref().map(|manifest| &manifest.profile),
            _ => None,
        };
        let enforces_gate =
            flags.are_given() || own.is_some_and(|profile| !profile.predates_steady_state());
        let gate = flags.over(own.and_then(|profile| profile.gate.clone()));
        let saved = match gate
            .as_ref()
            .and_then(|gate| gate.against.as_deref())
            .map(Run::read)
        {
            Some(Err(error)) if flags.are_given() => return Err(error),
            saved => saved,
        };
        let gate = gate.map(|gate| GateResult::new(&gate, saved.as_ref(), &runs));
        let names: Vec<Vec<String>> = runs.iter().map(Run::backend_names).collect();
        let stem = |run: &Run| {
            Path::new(&run.label)
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let stems: indexmap::IndexSet<String> = runs.iter().map(stem).collect();
        for (position, run) in runs.iter_mut().enumerate() {
            let tag = if stems.len() == names.len() {
                stems[position].clone()
            } else {
                (position + 1).to_string()
            };
            for name in names[position]
                .iter()
                .filter(|name| names.iter().filter(|others| others.contains(name)).count() > 1)
            {
                run.rename(name, &format!("{name}@{tag}"));
            }
        }
        Ok(Self {
            paths: paths.to_vec(),
            summary: Summary {
                gate,
                ..analysis::summarize(&runs)
            },
            runs,
            enforces_gate,
        })
    }

    /// Writes `summary.json` and the other forms. Another run's folder is refused.
    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        let own = [folder, &folder.join(REQUESTS)].map(|path| fs::canonicalize(path).ok());
        let is_own =
            matches!(&self.paths[..], [only] if own.contains(&fs::canonicalize(only).ok()));
        if folder.join(MANIFEST).exists() && !is_own {
            return Err(SetupError::new(
                folder.display(),
                "holds a run, whose own report this would replace; choose another --out",
            ));
        }
        let write = || -> Result<(), Box<dyn std::error::Error>> {
            fs::create_dir_all(folder.join("charts"))?;
            fs::write(
                folder.join("summary.json"),
                serde_json::to_string_pretty(&self.summary)? + "\n",
            )?;
            fs::write(folder.join("results.csv"), export::csv(&self.summary)?)?;
            fs::write(
                folder.join("latencies.hlog"),
                export::histogram_log(&analysis::entries(&self.runs))?,
            )?;
            for (name, text) in page::files(&self.runs, &self.summary)? {
                fs::write(folder.join(name), text)?;
            }
            Ok(())
        };
        write().map_err(|error| SetupError::new(folder.display(), error))
    }

    /// Tables and sentences that fit 100 columns.
    pub fn to_terminal(&self, colour: bool) -> String {
        terminal::render(&self.runs, &self.summary, colour)
    }

    /// Why the job counts as failed: a backend that answered nothing or was given up on, or a gate that was missed.
    /// If every backend refused every request, the workload is at fault, and that is the error.
    pub fn failures(&self) -> Result<Vec<String>, SetupError> {
        // A candidate that fails is a result, not a failure of the tune.
        if self.summary.tune.is_some() {
            return Ok(Vec::new());
        }
        let mut cells = self.runs.iter().flat_map(|run| &run.cells);
        if cells
            .clone()
            .all(|cell| cell.ok() == 0 && cell.refused > 0 && cell.refused == cell.failed())
            && let Some((backend, (_, why))) =
                cells.find_map(|cell| Some((&cell.backend, cell.failures.values().next()?)))
        {
            return Err(SetupError::new(
                format!("backend `{backend}` answered nothing, and refuses this workload"),
                why,
            ));
        }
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
                    .filter(|name| !run.cells.is_empty() && is_silent(name))
                    .map(|name| format!("backend `{name}` answered nothing")),
            );
            let given_up = run
                .incidents
                .iter()
                .filter(|incident| incident.kind == IncidentKind::GaveUp);
            failures.extend(given_up.map(|incident| format!("backend {}", incident.message)));
        }
        failures.extend(self.gate_misses());
        Ok(failures)
    }

    pub fn gate_misses(&self) -> Vec<String> {
        let gate = self.summary.gate.iter().filter(|_| self.enforces_gate);
        let slower = gate
            .flat_map(GateResult::misses)
            .map(|check| format!("gate missed: {}", check.sentence));
        let max_kl = self
            .runs
            .iter()
            .find_map(|run| run.manifest.as_ref()?.profile.fidelity.max_kl)
            .filter(|_| self.summary.tune.is_none());
        let differing = self.summary.fidelity.iter().filter_map(|fidelity| {
            Some(format!(
                "`{}` is not shown to give the baseline's answers: {}",
                fidelity.backend,
                fidelity.excess(max_kl?)?
            ))
        });
        slower.chain(differing).collect()
    }
}
