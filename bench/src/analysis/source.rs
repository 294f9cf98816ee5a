//! A run or a request log, reduced to a cell for each backend and load.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;
use paceline_protocol::Record;

use super::cell::Cell;
use super::mirror::Pairing;
use super::shards;
use super::warning::{Kind, Warning};
use crate::profile::{Slo, Step};
use crate::store::{
    AnswerLine, Attempt, BackendFacts, EngineLoad, FinishedTurn, Incident, IncidentKind, Job,
    Manifest, StoredRun, Window, each_line,
};

#[derive(Debug, Default)]
pub(crate) struct Run {
    pub(crate) label: String,
    pub(crate) manifest: Option<Manifest>,
    /// In the order of the loads, then of the backends.
    pub(crate) cells: Vec<Cell>,
    /// False for live traffic.
    pub(crate) has_rounds: bool,
    pub(super) mirrored: Vec<[Cell; 2]>,
    /// What is missing from the files, or amiss between shards.
    pub(super) faults: Vec<Warning>,
    pub(crate) incidents: Vec<Incident>,
    pub(crate) answers: Vec<AnswerLine>,
    pub(super) attempts: Vec<Attempt>,
}

/// One backend at one load, in one run.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) run: &'a Run,
    pub(crate) cell: &'a Cell,
}

impl Run {
    pub(crate) fn read(path: &Path) -> Result<Self, SetupError> {
        Ok(Self::read_all(&[path.to_owned()])?.swap_remove(0))
    }

    /// The shards of one run become one, record by record.
    pub(crate) fn read_all(paths: &[PathBuf]) -> Result<Vec<Self>, SetupError> {
        shards::group(paths)?
            .iter()
            .map(|(path, parts)| Self::merge(path, parts))
            .collect()
    }

    fn merge(path: &Path, parts: &[StoredRun]) -> Result<Self, SetupError> {
        let (manifest, faults) = (parts[0].manifest.clone(), shards::audit(parts));
        let mut run = Self {
            label: path.display().to_string(),
            manifest,
            faults,
            ..Self::default()
        };
        let mut pairing = Pairing::default();
        for part in parts {
            let mut windows: HashMap<u32, Vec<&FinishedTurn>> = HashMap::new();
            part.turns
                .iter()
                .for_each(|turn| windows.entry(turn.round).or_default().push(turn));
            let window = |record: &Record| {
                let mut turns = windows.get(&record.round?)?.iter();
                let turn = turns
                    .find(|turn| turn.backend == record.backend && turn.load == Step::of(record))?;
                Some((part.shard().index, turn.window?))
            };
            let mut unreadable = each_line(&part.log, |record: Record| {
                run.add(&record, window(&record));
                pairing.add_copy(record);
            })?;
            if let Some(uncounted) = &part.uncounted {
                unreadable = unreadable.or(each_line(uncounted, |record| {
                    run.add_uncounted(&record, window(&record))
                })?);
            }
            run.faults.extend(
                unreadable.map(|message| Warning::of_run(Kind::Incomplete, message, false)),
            );
            run.answers.extend(part.answers.iter().cloned());
            run.attempts.extend(part.attempts.iter().cloned());
            run.incidents.extend(part.incidents.iter().cloned());
        }
        // Only a gateway's log has mirrors, and it has no shards.
        if !pairing.is_empty() {
            each_line(&parts[0].log, |record| pairing.add_live(record))?;
            run.mirrored = pairing.into_cells();
        }
        if run.cells.is_empty() && run.answers.is_empty() && run.attempts.is_empty() {
            return Err(SetupError::new(
                parts[0].log.display(),
                "holds no record of a request",
            ));
        }
        if run
            .manifest
            .as_ref()
            .is_some_and(|manifest| manifest.job != Job::Verify)
        {
            run.mark_finished_turns(parts);
        }
        run.finish();
        Ok(run)
    }

    fn add_uncounted(&mut self, record: &Record, window: Option<(u32, Window)>) {
        let cell = self
            .cells
            .iter_mut()
            .rfind(|cell| cell.backend == record.backend && cell.load == Step::of(record));
        if let Some(round) = cell
            .zip(record.round)
            .and_then(|(cell, round)| cell.rounds.get_mut(&round))
            .filter(|_| window.is_some())
        {
            round.add_work(record, window);
        }
    }

    pub(super) fn add(&mut self, record: &Record, window: Option<(u32, Window)>) {
        let (load, slo) = (Step::of(record), self.slo());
        self.has_rounds |= record.round.is_some();
        let position = self
            .cells
            .iter()
            .rposition(|cell| cell.backend == record.backend && cell.load == load)
            .unwrap_or_else(|| {
                self.cells.push(Cell::new(&record.backend, load));
                self.cells.len() - 1
            });
        self.cells[position].add(record, slo, window);
    }

    pub(super) fn finish(&mut self) {
        let spec = self
            .manifest
            .as_ref()
            .map(|manifest| &manifest.profile.load);
        self.cells.iter_mut().for_each(|cell| cell.finish(spec));
        let names = self.backend_names();
        let place = |cell: &Cell| names.iter().position(|name| *name == cell.backend);
        self.cells.sort_by(|a, b| {
            a.load
                .shape
                .cmp(&b.load.shape)
                .then(a.load.size().total_cmp(&b.load.size()))
                .then(place(a).cmp(&place(b)))
        });
    }

    /// A turn is finished when every shard has finished it.
    fn mark_finished_turns(&mut self, parts: &[StoredRun]) {
        for cell in &mut self.cells {
            let mut by_round: HashMap<u32, Vec<&FinishedTurn>> = HashMap::new();
            let turns = parts.iter().flat_map(|part| &part.turns);
            for turn in turns.filter(|turn| turn.backend == cell.backend && turn.load == cell.load)
            {
                by_round.entry(turn.round).or_default().push(turn);
            }
            for (number, round) in &mut cell.rounds {
                let seen = by_round
                    .remove(number)
                    .filter(|shards| shards.len() == parts.len());
                round.is_complete = seen.is_some();
                let seen = seen.unwrap_or_default();
                cell.engine = cell
                    .engine
                    .into_iter()
                    .chain(seen.iter().filter_map(|turn| turn.engine))
                    .reduce(EngineLoad::merge);
                cell.resources
                    .extend(seen.iter().map(|turn| turn.resources));
            }
        }
        let Some(Manifest {
            profile,
            backends,
            job,
            ..
        }) = &self.manifest
        else {
            return;
        };
        // A tune's final rounds are at the loads that suited its finalists.
        let steps = if *job == Job::Tune {
            1
        } else {
            profile.load.steps().len()
        };
        let stayed = Vec::from_iter(
            backends
                .iter()
                .map(|facts| &facts.name)
                .filter(|name| !self.gave_up_on(name)),
        );
        let rounds = self
            .cells
            .iter()
            .filter(|cell| stayed.contains(&&cell.backend))
            .flat_map(|cell| cell.rounds.values());
        let finished = rounds.clone().filter(|round| round.is_complete).count();
        if finished
            < rounds
                .count()
                .max(stayed.len() * profile.rounds as usize * steps)
        {
            let message = format!(
                "the run stopped early, after {finished} turns; only finished rounds are compared"
            );
            self.faults
                .push(Warning::of_run(Kind::Incomplete, message, false));
        }
    }

    fn gave_up_on(&self, backend: &str) -> bool {
        self.incidents
            .iter()
            .any(|incident| incident.kind == IncidentKind::GaveUp && incident.backend == backend)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.cells.iter().map(|cell| Entry { run: self, cell })
    }

    /// The baseline first.
    pub(crate) fn backend_names(&self) -> Vec<String> {
        let listed = self
            .manifest
            .iter()
            .flat_map(|manifest| &manifest.backends)
            .map(|facts| &facts.name);
        let names: indexmap::IndexSet<&String> = listed
            .chain(self.cells.iter().map(|cell| &cell.backend))
            .collect();
        names.into_iter().cloned().collect()
    }

    /// Those whose answers are compared, the baseline first. A tune's are all the candidates that gave any.
    pub(super) fn examined(&self) -> Vec<String> {
        if self.attempts.is_empty() {
            return self.backend_names();
        }
        let lines = self.answers.iter().skip_while(|line| !line.is_baseline());
        lines
            .map(|line| line.backend.clone())
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect()
    }

    /// Tells this run's backend apart from another run's of the same name.
    pub(crate) fn rename(&mut self, from: &str, to: &str) {
        let cells = self
            .cells
            .iter_mut()
            .chain(self.mirrored.iter_mut().flatten())
            .map(|cell| &mut cell.backend);
        let listed = self
            .manifest
            .iter_mut()
            .flat_map(|manifest| &mut manifest.backends)
            .map(|facts| &mut facts.name);
        let involved = self
            .incidents
            .iter_mut()
            .map(|incident| &mut incident.backend);
        let answering = self.answers.iter_mut().map(|line| &mut line.backend);
        cells
            .chain(listed)
            .chain(involved)
            .chain(answering)
            .filter(|name| *name == from)
            .for_each(|name| to.clone_into(name));
    }

    pub(crate) fn facts(&self, backend: &str) -> Option<&BackendFacts> {
        self.manifest
            .as_ref()?
            .backends
            .iter()
            .find(|facts| facts.name == backend)
    }

    pub(crate) fn slo(&self) -> Option<Slo> {
        self.manifest.as_ref()?.profile.slo
    }
}
