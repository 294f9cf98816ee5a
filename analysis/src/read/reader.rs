//! Makes a [`Run`] of what its folder holds.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use paceline_catalog::SetupError;
use paceline_protocol::Record;
use paceline_run::profile::Step;
use paceline_run::store::{
    EngineLoad, FinishedMeasurement, IncidentKind, RunKind, SetAside, StoredRun, each_line,
};

use super::period::Period;
use super::run::Run;
use super::shards;
use crate::answers::assess;
use crate::episodes::{self, Traffic};
use crate::reduce::cell::Cell;
use crate::reduce::mirror::Pairing;
use crate::reduce::round::ShardWindow;
use crate::warning::{Kind, Warning};

impl Run {
    pub fn read(path: &Path) -> Result<Self, SetupError> {
        Ok(Self::read_all(&[path.to_owned()])?.swap_remove(0))
    }

    /// The shards of one run become one, record by record.
    pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Self>, SetupError> {
        Self::read_during(paths, Period::default())
    }

    /// Only gateways' logs can be cut to a period.
    pub fn read_during(paths: &[PathBuf], period: Period) -> Result<Vec<Self>, SetupError> {
        shards::group(paths)?
            .iter()
            .map(|(path, parts)| Self::merge(path, parts, period))
            .collect()
    }

    /// `parts` are the shards of one run, or a run that has none.
    fn merge(path: &Path, parts: &[StoredRun], period: Period) -> Result<Self, SetupError> {
        let is_cut = period != Period::default();
        if is_cut && parts[0].manifest.is_some() {
            let problem = "is a run, whose rounds belong together; --since and --until are for a gateway's log";
            return Err(SetupError::new(path.display(), problem));
        }

        let mut run = Self {
            label: path.display().to_string(),
            manifest: parts[0].manifest.clone(),
            faults: shards::audit(parts),
            ..Self::default()
        };
        let mut pairing = Pairing::default();
        let mut traffic = Traffic::default();
        for part in parts {
            run.add_requests(part, period, &mut pairing, &mut traffic)?;
            run.answers.extend(part.answers.iter().cloned());
            run.attempts.extend(part.attempts.iter().cloned());
            run.incidents.extend(part.incidents.iter().cloned());
            run.add_set_aside(&part.set_aside);
        }

        // Only a gateway's log has mirrors, and it has no shards.
        let log = &parts[0].log;
        if !pairing.is_empty() {
            each_line(log, |record| pairing.add_live(record))?;
            run.mirrored = pairing.into_cells();
        }
        if run.cells.is_empty() && run.answers.is_empty() && run.attempts.is_empty() {
            let when = if is_cut {
                " between --since and --until"
            } else {
                ""
            };
            let problem = format!("holds no record of a request{when}");
            return Err(SetupError::new(log.display(), problem));
        }

        // The usual range is that of the whole log, whatever part is asked about.
        run.episodes = episodes::find(traffic);
        run.episodes
            .retain(|episode| period.overlaps(episode.start, episode.end));

        let kind = run.manifest.as_ref().map(|manifest| manifest.kind);
        if matches!(kind, Some(RunKind::Bench | RunKind::Tune)) {
            run.add_finished_measurements(parts);
            run.note_an_early_stop();
        }
        run.finish();
        run.fidelity = assess(&run.answers, &run.examined());
        Ok(run)
    }

    /// Also gives `pairing` the requests that were a mirror's copies.
    fn add_requests(
        &mut self,
        part: &StoredRun,
        period: Period,
        pairing: &mut Pairing,
        traffic: &mut Traffic,
    ) -> Result<(), SetupError> {
        let measurements = by_round(part.measurements.iter());
        let window_of = |record: &Record| {
            let mut of_its_round = measurements.get(&record.round?)?.iter();
            let measurement = of_its_round.find(|measurement| measurement.has(record))?;
            Some(ShardWindow {
                shard: part.shard().index,
                window: measurement.window?,
            })
        };

        let mut unreadable = each_line(&part.log, |record: Record| {
            traffic.add(&record);
            if period.contains(record.started_at) {
                self.add(&record, window_of(&record));
                pairing.add_copy(record);
            }
        })?;
        if let Some(uncounted) = &part.uncounted {
            let also_unreadable = each_line(uncounted, |record: Record| {
                if let Some(window) = window_of(&record).filter(|_| !record.primer) {
                    self.add_uncounted(&record, window);
                }
            })?;
            unreadable = unreadable.or(also_unreadable);
        }

        if let Some(message) = unreadable {
            self.faults
                .push(Warning::of_run(Kind::Incomplete, message, false));
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, record: &Record, window: Option<ShardWindow>) {
        self.has_rounds |= record.round.is_some();
        let [first, last] = self.span.unwrap_or([record.started_at; 2]);
        self.span = Some([first.min(record.started_at), last.max(record.started_at)]);

        let known = self.cells.iter().rposition(|cell| cell.owns(record));
        let position = known.unwrap_or_else(|| {
            self.cells
                .push(Cell::new(&record.backend, Step::of(record)));
            self.cells.len() - 1
        });
        let slo = self.slo();
        self.cells[position].add(record, slo, window);
    }

    fn add_uncounted(&mut self, record: &Record, window: ShardWindow) {
        if let Some(cell) = self.cells.iter_mut().rfind(|cell| cell.owns(record))
            && let Some(round) = record.round.and_then(|number| cell.rounds.get_mut(&number))
        {
            round.add_work(record, Some(window));
        }
    }

    fn add_set_aside(&mut self, set_aside: &SetAside) {
        for record in &set_aside.unsuccessful {
            if let Some(cell) = self.cells.iter_mut().find(|cell| cell.owns(record)) {
                cell.add_set_aside(record);
            }
        }
        for incident in &set_aside.incidents {
            let message = format!("before the run was resumed, {}", incident.message);
            self.faults
                .push(Warning::of_run(Kind::Failures, message, false));
        }
    }

    /// A round is complete when every shard has finished it.
    fn add_finished_measurements(&mut self, parts: &[StoredRun]) {
        for cell in &mut self.cells {
            let all = parts.iter().flat_map(|part| &part.measurements);
            let own = all.filter(|line| line.backend == cell.backend && line.load == cell.load);
            let mut measurements = by_round(own);

            for (number, round) in &mut cell.rounds {
                let of_shards = measurements.remove(number).unwrap_or_default();
                round.is_complete = of_shards.len() == parts.len();
                if !round.is_complete {
                    continue;
                }
                for measurement in of_shards {
                    let loads = cell.engine.into_iter().chain(measurement.engine);
                    cell.engine = loads.reduce(EngineLoad::merge);
                    if let Some(hits) = measurement
                        .engine
                        .and_then(|engine| engine.cache_hit_tokens)
                    {
                        round.cache_hits.infer_from(hits, round.sent.cache_hits);
                    }
                    cell.resources.push(measurement.resources);
                    round.engine_start = round.engine_start.or(measurement.engine_start());
                    round.power_watts = round.power_watts.or(measurement.resources.power_watts);
                }
            }
        }
    }

    fn note_an_early_stop(&mut self) {
        let Some(manifest) = &self.manifest else {
            return;
        };

        let profile = &manifest.profile;
        let mut loads = profile.load.steps();
        // A tune's final rounds are at the load that suited its leader.
        if manifest.kind == RunKind::Tune && !self.cells.is_empty() {
            loads.retain(|&load| self.cells.iter().any(|cell| cell.load == load));
        }

        let mut finished = 0;
        let mut is_short = false;
        for facts in manifest
            .backends
            .iter()
            .filter(|facts| !self.gave_up_on(&facts.name))
        {
            for cell in self.cells.iter().filter(|cell| cell.backend == facts.name) {
                finished += cell.finished_rounds().count();
                is_short |= cell.rounds.values().any(|round| !round.is_complete);
            }
            is_short |= loads.iter().any(|&load| {
                let entry = self.entry(&facts.name, load);
                let rounds = entry.map_or(0, |entry| entry.cell.finished_rounds().count());
                rounds < profile.rounds as usize
            });
        }

        if is_short {
            let message = format!(
                "the run stopped early, after {finished} measurements; only finished rounds are compared"
            );
            self.faults
                .push(Warning::of_run(Kind::Incomplete, message, false));
            self.stopped_early = true;
        }
    }

    fn gave_up_on(&self, backend: &str) -> bool {
        self.incidents
            .iter()
            .any(|incident| incident.kind == IncidentKind::GaveUp && incident.backend == backend)
    }

    /// Call it after the last record. It also puts the cells in order.
    pub(crate) fn finish(&mut self) {
        let spec = self
            .manifest
            .as_ref()
            .map(|manifest| &manifest.profile.load);
        for cell in &mut self.cells {
            cell.finish(spec);
        }

        let names = self.backend_names();
        let place = |cell: &Cell| names.iter().position(|name| *name == cell.backend);
        self.cells.sort_by(|first, second| {
            let by_shape = first.load.shape.cmp(&second.load.shape);
            let by_size = first.load.size().total_cmp(&second.load.size());
            let by_backend = place(first).cmp(&place(second));
            let by_depth = first.load.depth.cmp(&second.load.depth);
            by_shape.then(by_depth).then(by_size).then(by_backend)
        });
    }
}

fn by_round<'a>(
    measurements: impl Iterator<Item = &'a FinishedMeasurement>,
) -> HashMap<u32, Vec<&'a FinishedMeasurement>> {
    let mut rounds: HashMap<u32, Vec<_>> = HashMap::new();
    for measurement in measurements {
        rounds
            .entry(measurement.round)
            .or_default()
            .push(measurement);
    }
    rounds
}
