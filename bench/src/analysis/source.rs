//! Reads a run's folder or a gateway's request log, as much of it as was written.

use std::io::BufRead;
use std::path::{Path, PathBuf};

use paceline_catalog::{SetupError, open_text};
use paceline_protocol::{Load, Record};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::audit::{Kind, Warning};
use super::mirror::Pairing;
use super::{Cell, shards};
use crate::profile::Slo;
use crate::store::EngineLoad;
use crate::store::Shard;
use crate::store::{BackendFacts, FORMAT, FinishedTurn, MANIFEST, Manifest, REQUESTS, TURNS};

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
}

/// One folder or log: a whole run, or one shard of it.
pub(super) struct Part {
    pub(super) log: PathBuf,
    pub(super) manifest: Option<Manifest>,
    pub(super) turns: Vec<FinishedTurn>,
}

impl Part {
    pub(super) fn open(path: &Path) -> Result<Self, SetupError> {
        let log = if path.is_dir() { path.join(REQUESTS) } else { path.to_owned() };
        let beside = |name: &str| {
            Some(log.with_file_name(name)).filter(|file| log.ends_with(REQUESTS) && file.exists())
        };
        let read = |file: PathBuf| {
            let text = std::io::read_to_string(open_text(&file)?).map_err(|error| error.to_string());
            text.and_then(|text| parse(&text)).map_err(|problem| SetupError::new(file.display(), problem))
        };
        let (manifest, mut turns) = (beside(MANIFEST).map(read).transpose()?, Vec::new());
        beside(TURNS).map(|file| each_line(&file, |turn| turns.push(turn))).transpose()?;
        Ok(Self { log, manifest, turns })
    }

    pub(super) fn shard(&self) -> Shard {
        self.manifest.as_ref().map_or(Shard::WHOLE, |manifest| manifest.shard)
    }

    pub(super) fn is_shard_of(&self, other: &Self) -> bool {
        let plan = |part: &Self| {
            let Manifest { fingerprint, profile, shard, .. } = part.manifest.as_ref()?;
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

impl Run {
    pub(crate) fn read(path: &Path) -> Result<Self, SetupError> {
        Ok(Self::read_all(&[path.to_owned()])?.swap_remove(0))
    }

    /// The shards of one run become one, record by record.
    pub(crate) fn read_all(paths: &[PathBuf]) -> Result<Vec<Self>, SetupError> {
        shards::group(paths)?.iter().map(|(path, parts)| Self::merge(path, parts)).collect()
    }

    fn merge(path: &Path, parts: &[Part]) -> Result<Self, SetupError> {
        let (manifest, faults) = (parts[0].manifest.clone(), shards::audit(parts));
        let mut run = Self { label: path.display().to_string(), manifest, faults, ..Self::default() };
        let mut pairing = Pairing::default();
        for Part { log, .. } in parts {
            let unreadable = each_line(log, |record: Record| {
                run.add(&record);
                pairing.add_copy(record);
            })?;
            run.faults.extend(unreadable.map(|message| Warning::of_run(Kind::Incomplete, message, false)));
        }
        // Only a gateway's log has mirrors, and it has no shards.
        if !pairing.is_empty() {
            each_line(&parts[0].log, |record| pairing.add_live(record))?;
            run.mirrored = pairing.into_cells();
        }
        if run.cells.is_empty() {
            return Err(SetupError::new(parts[0].log.display(), "holds no record of a request"));
        }
        if run.manifest.is_some() {
            run.mark_finished_turns(parts);
        }
        run.finish();
        Ok(run)
    }

    pub(super) fn add(&mut self, record: &Record) {
        let (load, slo) = (record.load.unwrap_or_default(), self.slo());
        self.has_rounds |= record.round.is_some();
        let position = self
            .cells
            .iter()
            .rposition(|cell| cell.backend == record.backend && cell.load == load)
            .unwrap_or_else(|| {
                self.cells.push(Cell::new(&record.backend, load));
                self.cells.len() - 1
            });
        self.cells[position].add(record, slo);
    }

    pub(super) fn finish(&mut self) {
        self.cells.iter_mut().for_each(Cell::finish);
        let names = self.backend_names();
        let size = |load: Load| {
            load.rate.or(load.replay).or(load.concurrency.map(|streams| streams as f64)).unwrap_or(0.0)
        };
        let place = |cell: &Cell| names.iter().position(|name| *name == cell.backend);
        self.cells.sort_by(|a, b| size(a.load).total_cmp(&size(b.load)).then(place(a).cmp(&place(b))));
    }

    /// A turn is finished when every shard has finished it, and all take their turns in one order.
    fn mark_finished_turns(&mut self, parts: &[Part]) {
        self.cells
            .iter_mut()
            .flat_map(|cell| cell.rounds.values_mut())
            .for_each(|round| round.is_complete = false);
        let finished = parts.iter().map(|part| part.turns.len()).min().unwrap_or(0);
        for turn in parts.iter().flat_map(|part| &part.turns[..finished]) {
            for cell in
                self.cells.iter_mut().filter(|cell| cell.backend == turn.backend && cell.load == turn.load)
            {
                cell.rounds.entry(turn.round).and_modify(|round| round.is_complete = true);
                cell.engine = cell.engine.into_iter().chain(turn.engine).reduce(EngineLoad::merge);
            }
        }
        let planned = self.manifest.as_ref().map_or(0, |manifest| {
            manifest.backends.len() * manifest.profile.rounds as usize * manifest.profile.load.steps().len()
        });
        let is_cut = self.cells.iter().flat_map(|cell| cell.rounds.values()).any(|round| !round.is_complete);
        if is_cut || finished < planned {
            let message =
                format!("the run stopped early, after {finished} turns; only finished rounds are compared");
            self.faults.push(Warning::of_run(Kind::Incomplete, message, false));
        }
    }

    /// The baseline first.
    pub(crate) fn backend_names(&self) -> Vec<String> {
        let listed = self.manifest.iter().flat_map(|manifest| &manifest.backends).map(|facts| &facts.name);
        let names: indexmap::IndexSet<&String> =
            listed.chain(self.cells.iter().map(|cell| &cell.backend)).collect();
        names.into_iter().cloned().collect()
    }

    /// Tells this run's backend apart from another run's of the same name.
    pub(crate) fn rename(&mut self, from: &str, to: &str) {
        let cells =
            self.cells.iter_mut().chain(self.mirrored.iter_mut().flatten()).map(|cell| &mut cell.backend);
        let listed =
            self.manifest.iter_mut().flat_map(|manifest| &mut manifest.backends).map(|facts| &mut facts.name);
        cells.chain(listed).filter(|name| *name == from).for_each(|name| to.clone_into(name));
    }

    pub(crate) fn facts(&self, backend: &str) -> Option<&BackendFacts> {
        self.manifest.as_ref()?.backends.iter().find(|facts| facts.name == backend)
    }

    pub(crate) fn slo(&self) -> Option<Slo> {
        self.manifest.as_ref()?.profile.slo
    }

    pub(crate) fn meets_slo(&self, backend: &str, load: Load) -> bool {
        let attainment = self
            .cells
            .iter()
            .find(|cell| cell.backend == backend && cell.load == load)
            .and_then(Cell::attainment);
        attainment.zip(self.slo()).is_some_and(|(attainment, slo)| attainment >= slo.attainment)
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
        Some(format) if format > FORMAT => {
            Err(format!("has format {format}, from a newer Paceline; this one reads up to {FORMAT}"))
        }
        _ => parsed.map_err(|error| format!("is not as Paceline wrote it: {error}")),
    }
}

trait HasFormat {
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
has_format!(Record, Manifest, FinishedTurn);

/// A line that was cut short, by a kill or a full disk, is passed over and told of.
fn each_line<T: DeserializeOwned + HasFormat>(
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
                if line.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(&line).is_err() =>
            {
                broken.push(index + 1)
            }
            Err(problem) => return Err(at_line(&problem)),
        }
    }
    Ok(broken.first().map(|first| {
        format!("{} incomplete line(s) were passed over, the first being line {first}", broken.len())
    }))
}
