//! The report on one or more runs: what it shows, where it is saved, and whether the job failed.

use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use paceline_catalog::SetupError;

use crate::forms::{export, output, page, terminal};
use crate::sections::gate;

use paceline_analysis::{Cell, GateResult, Period, Run, SavedRuns, Summary};
use paceline_run::profile::GateFlags;
use paceline_run::store::{IncidentKind, REQUESTS};

/// The figures, audit and verdicts of one or more runs or request logs.
pub struct Report {
    paths: Vec<PathBuf>,
    runs: Vec<Run>,
    summary: Summary,
    /// A gate from before reports applied them is shown, and changes no exit status.
    enforces_gate: bool,
}

impl Report {
    /// The first backend of the first path is the baseline. A backend that several paths have is compared with itself.
    pub fn read(paths: &[PathBuf]) -> Result<Self, SetupError> {
        Self::read_with_gate(paths, &GateFlags::default())
    }

    /// `flags` set a gate, in place of any that a lone run has in its profile.
    pub fn read_with_gate(paths: &[PathBuf], flags: &GateFlags) -> Result<Self, SetupError> {
        Self::read_during(paths, flags, Period::default())
    }

    #[doc(hidden)]
    pub fn read_during(
        paths: &[PathBuf],
        flags: &GateFlags,
        period: Period,
    ) -> Result<Self, SetupError> {
        let mut runs = Run::read_during(paths, period)?;
        let own_profile = match &runs[..] {
            [only] => only.manifest.as_ref().map(|manifest| &manifest.profile),
            _ => None,
        };
        let enforces_gate = flags.are_given()
            || own_profile.is_some_and(|profile| !profile.predates_steady_state());

        let gate = flags.over(own_profile.and_then(|profile| profile.gate.clone()));
        let against = gate.as_ref().and_then(|gate| gate.against.as_deref());
        let saved = match against.map(SavedRuns::open) {
            Some(Err(error)) if flags.are_given() => return Err(error),
            saved => saved,
        };
        let gate = gate.map(|gate| GateResult::new(&gate, saved.as_ref(), &runs));

        tell_backends_apart(&mut runs);
        let summary = Summary {
            gate,
            ..Summary::of(&runs)
        };
        Ok(Self {
            paths: paths.to_vec(),
            runs,
            summary,
            enforces_gate,
        })
    }

    /// Writes `summary.json` and the other forms. Another run's folder is refused.
    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        if !self.is_of_the_run_in(folder) {
            output::refuse_a_runs_folder(folder)?;
        }
        output::write(folder, &self.summary, || {
            let table = export::csv(&self.summary)?;
            let histograms = export::histogram_log(&paceline_analysis::entries(&self.runs))?;
            let mut files = page::files(&self.runs, &self.summary)?;
            files.push(("results.csv".to_owned(), String::from_utf8(table)?));
            files.push(("latencies.hlog".to_owned(), String::from_utf8(histograms)?));
            Ok(files)
        })
    }

    fn is_of_the_run_in(&self, folder: &Path) -> bool {
        let [source] = &self.paths[..] else {
            return false;
        };
        let source = fs::canonicalize(source).ok();
        [folder, &folder.join(REQUESTS)]
            .iter()
            .any(|path| fs::canonicalize(path).ok() == source)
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
        if let Some(error) = self.refusal_of_the_workload() {
            return Err(error);
        }
        let mut failures: Vec<String> = self.runs.iter().flat_map(failed_backends).collect();
        failures.extend(self.gate_misses());
        Ok(failures)
    }

    fn refusal_of_the_workload(&self) -> Option<SetupError> {
        let cells: Vec<&Cell> = self.runs.iter().flat_map(|run| &run.cells).collect();
        let refused_all = |cell: &&Cell| cell.ok() == 0 && cell.failures.refusal().is_some();
        if !cells.iter().all(refused_all) {
            return None;
        }

        let first = cells.first()?;
        let place = format!(
            "backend `{}` answered nothing, and refuses this workload",
            first.backend
        );
        Some(SetupError::new(place, first.failures.refusal()?))
    }

    pub fn gate_misses(&self) -> Vec<String> {
        let mut misses = Vec::new();
        if let Some(gate) = self.summary.gate.as_ref().filter(|_| self.enforces_gate) {
            misses.extend(
                gate.misses()
                    .map(|check| format!("gate missed: {}", check.sentence)),
            );
        }

        if let Some((_, beyond)) = gate::answer_limit(&self.runs, &self.summary) {
            misses.extend(beyond);
        }
        misses
    }
}

/// A name that several runs have gets its run's name after it, or its run's number where those repeat too.
fn tell_backends_apart(runs: &mut [Run]) {
    let names_by_run: Vec<Vec<String>> = runs.iter().map(Run::backend_names).collect();
    let is_shared = |name: &&String| {
        names_by_run
            .iter()
            .filter(|names| names.contains(name))
            .count()
            > 1
    };
    let run_names: IndexSet<String> = runs.iter().map(Run::short_name).collect();
    let are_distinct = run_names.len() == runs.len();

    for (position, run) in runs.iter_mut().enumerate() {
        let tag = if are_distinct {
            run.short_name()
        } else {
            (position + 1).to_string()
        };
        for name in names_by_run[position].iter().filter(is_shared) {
            run.rename(name, &format!("{name}@{tag}"));
        }
    }
}

fn failed_backends(run: &Run) -> Vec<String> {
    let mut failures = Vec::new();
    for name in run.backend_names() {
        let mut own_cells = run.cells.iter().filter(|cell| cell.backend == name);
        if !run.cells.is_empty() && own_cells.all(|cell| cell.ok() == 0 && cell.failed() > 0) {
            failures.push(format!("backend `{name}` answered nothing"));
        }
    }
    let given_up = run
        .incidents
        .iter()
        .filter(|incident| incident.kind == IncidentKind::GaveUp);
    failures.extend(given_up.map(|incident| format!("backend {}", incident.message)));
    failures
}
