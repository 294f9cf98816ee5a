//! A run: for each load, rounds in which every backend has a turn, in an order that rotates.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use paceline_catalog::{Backend, Catalog, Config, SetupError};
use paceline_protocol::{Load, Record};
use tokio_util::sync::CancellationToken;

use crate::analysis::{Run, rounds_needed};
use crate::contender::{Contender, constraints};
use crate::folder::{FORMAT, FinishedTurn, Folder, Hardware, Manifest};
use crate::load::{Sink, Turn};
use crate::process::Supervisor;
use crate::profile::LoadSpec;
use crate::search::Search;
use crate::workload::{DataFile, Seed, Workload};
use crate::{BenchError, Profile, report};

/// Hears of a run as it goes.
pub trait Progress: Send + Sync {
    fn turn_started(&self, turn: &TurnStart);
    fn request_finished(&self, record: &Record);
    fn turn_finished(&self);
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnStart {
    pub backend: String,
    pub load: Load,
    /// Counted from 1.
    pub round: u32,
    pub rounds: u32,
    /// How many conversations, where that is fixed.
    pub conversations: Option<u64>,
    pub duration: Option<Duration>,
    /// Turns after this one, as far as they are planned.
    pub turns_left: usize,
}

/// A profile that has been checked, with its file read. No backend has been reached yet.
pub struct Bench {
    profile: Profile,
    file: Option<DataFile>,
}

impl Bench {
    pub fn new(mut profile: Profile) -> Result<Self, SetupError> {
        profile.check()?;
        // Small enough for any JSON reader to keep exact.
        profile.seed.get_or_insert_with(|| rand::random::<u32>().into());
        if let Some(gate) = &mut profile.gate {
            Run::read(&gate.against)?;
            gate.against = std::path::absolute(&gate.against).unwrap_or_default();
        }
        let Some(path) = profile.workload.file.clone() else { return Ok(Self { profile, file: None }) };
        if profile.workload.prompt_tokens.take().is_some() {
            tracing::warn!("`prompt_tokens` does not apply to a file, whose rows have their own lengths");
        }
        let file = DataFile::read(&path, &profile.workload, !profile.load.replay.is_empty())?;
        // So that the stored profile works from its own folder.
        profile.workload.file = std::path::absolute(path).ok();
        Ok(Self { profile, file: Some(file) })
    }

    /// What a run on `backends` would do, in words.
    pub fn describe(&self, backends: &[String]) -> Result<String, SetupError> {
        let chosen = self.choose(backends, |name| name)?;
        Ok(report::plan(&self.profile, self.file.as_ref(), &chosen, &self.fingerprint()))
    }

    /// Writes the run into `out`. Whatever the result, the backends that it started are stopped.
    pub async fn run(
        self,
        catalog: &Catalog,
        out: &Path,
        progress: Arc<dyn Progress>,
        stop: &CancellationToken,
    ) -> Result<(), BenchError> {
        let backends = self.choose(&catalog.backends, |backend| &backend.name)?;
        let folder = Arc::new(Folder::create(out)?);
        let mut supervisor = Supervisor::new(out);
        let running = async {
            let preparing = self.prepare(&backends, &mut supervisor, &folder);
            let (profile, contenders, workload) =
                stop.run_until_cancelled(preparing).await.ok_or(BenchError::Interrupted)??;
            let (is_warm, config) = (vec![false; contenders.len()], Arc::new(catalog.config.clone()));
            let supervisor = &mut supervisor;
            Rounds {
                profile,
                contenders,
                workload,
                config,
                folder,
                supervisor,
                progress,
                stop,
                is_warm,
                steps_done: 0,
                turns_done: 0,
            }
            .run()
            .await
        };
        let result = running.await;
        supervisor.stop().await;
        result
    }

    fn choose<T: Clone>(&self, all: &[T], name: impl Fn(&T) -> &String) -> Result<Vec<T>, SetupError> {
        if self.profile.backends.is_empty() {
            return Ok(all.to_vec());
        }
        let known = || all.iter().map(|backend| name(backend).as_str()).collect::<Vec<_>>().join(", ");
        let find = |wanted: &String| {
            let unknown = || {
                self.profile.error(
                    "backends",
                    format!("there is no backend `{wanted}`; the backends are: {}", known()),
                )
            };
            all.iter().find(|backend| name(backend) == wanted).cloned().ok_or_else(unknown)
        };
        self.profile.backends.iter().map(find).collect()
    }

    /// Leaves out the seed and the steps of a sweep: other prompts of the same kind are the same
    /// work, and loads are matched one by one.
    fn fingerprint(&self) -> String {
        let (workload, load) = (&self.profile.workload, &self.profile.load);
        let lengths = self.file.is_none().then(|| (workload.prompt_lengths(), workload.output_lengths()));
        let file = self
            .file
            .as_ref()
            .map(|file| (file.digest, &workload.output_tokens, workload.endpoint, workload.cache));
        let prefixes = (
            workload.prefix_tokens,
            workload.prefix_hit_rate.unwrap_or(1.0),
            workload.prefix_groups.map_or(1, u64::from),
        );
        let shape =
            (workload.default_endpoint().path(), workload.turn_count(), workload.think_time, &workload.extra);
        let schedule = (
            load.arrivals,
            load.burstiness,
            self.profile.requests(),
            load.duration,
            load.cancel,
            load.cancel_after,
        );
        let text = serde_json::to_vec(&(lengths, file, prefixes, shape, schedule)).unwrap_or_default();
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&text))
    }

    async fn prepare(
        self,
        backends: &[Arc<Backend>],
        supervisor: &mut Supervisor,
        folder: &Folder,
    ) -> Result<(Profile, Vec<Arc<Contender>>, Arc<Workload>), BenchError> {
        let fingerprint = self.fingerprint();
        let Self { mut profile, file } = self;
        let mut contenders = Vec::new();
        // Backwards, so that the one left running is the first to be needed.
        for backend in backends.iter().rev() {
            if !backend.config.command.is_empty() {
                supervisor.switch_to(backend).await?;
            }
            contenders.insert(
                0,
                Arc::new(Contender::new(backend.clone(), &*backend.identify().await?, &profile).await?),
            );
        }
        let (constraints, lender) = constraints(&contenders);
        if let Some(lender) =
            lender.map(|position| &backends[position]).filter(|backend| !backend.config.command.is_empty())
        {
            supervisor.switch_to(lender).await?;
        }
        let workload = Workload::build(&profile, file, &constraints).await?;
        let rows = workload.row_count().unwrap_or(u64::MAX);
        let rows_sent = profile.requests().map_or(u64::MAX, |count| {
            count.saturating_mul(profile.rounds.into()).saturating_add(profile.warmup)
        });
        let is_replayed = profile.load.steps().len() != 1 || !profile.load.replay.is_empty();
        let is_sent_once = profile.rounds == 1
            && profile.warmup == 0
            && profile.load.steps().len() == 1
            && profile.requests().is_none()
            && profile.load.duration.is_none();
        profile.backends = backends.iter().map(|backend| backend.name.clone()).collect();
        folder.describe(&Manifest {
            format: FORMAT,
            paceline: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: Timestamp::now(),
            fingerprint,
            profile: profile.clone(),
            backends: contenders.iter().map(|contender| contender.facts()).collect(),
            through_gateway: backends.iter().any(|backend| backend.config.url.is_none()),
            hardware: Hardware::here(),
            skipped_rows: workload.skipped_rows,
            repeats_prompts: workload.has_literal_rows()
                && !profile.workload.cache
                && !is_sent_once
                && (is_replayed || rows_sent > rows),
        })?;
        Ok((profile, contenders, Arc::new(workload)))
    }
}

struct Rounds<'a> {
    profile: Profile,
    contenders: Vec<Arc<Contender>>,
    workload: Arc<Workload>,
    config: Arc<Config>,
    folder: Arc<Folder>,
    supervisor: &'a mut Supervisor,
    progress: Arc<dyn Progress>,
    stop: &'a CancellationToken,
    is_warm: Vec<bool>,
    steps_done: usize,
    turns_done: u64,
}

impl Rounds<'_> {
    async fn run(mut self) -> Result<(), BenchError> {
        let everyone: Vec<usize> = (0..self.contenders.len()).collect();
        for load in self.profile.load.steps() {
            self.step(load, &everyone).await?;
        }
        let Some(range) = self.profile.load.search else { return Ok(()) };
        let mut search = Search::new(range, everyone.len());
        while let Some((rate, backends)) = search.next() {
            let load = self.profile.load.at_rate(rate);
            self.step(load, &backends).await?;
            let run = Run::read(&self.folder.path)?;
            for backend in backends {
                search.note(backend, rate, run.meets_slo(self.contenders[backend].name(), load));
            }
        }
        Ok(())
    }

    async fn step(&mut self, load: Load, backends: &[usize]) -> Result<(), BenchError> {
        let (mut round, mut rounds) = (0, self.profile.rounds);
        while round < rounds {
            let later_steps = self.profile.load.steps().len().saturating_sub(self.steps_done + 1);
            let later_rounds = (rounds - round - 1) as usize + later_steps * self.profile.rounds as usize;
            for place in 0..backends.len() {
                let backend = backends[(place + round as usize) % backends.len()];
                let turns_left = backends.len() - place - 1 + later_rounds * backends.len();
                self.turn(backend, load, (round, rounds), turns_left).await?;
            }
            round += 1;
            if round == self.profile.rounds
                && let Some(precision) = self.profile.precision
            {
                rounds = rounds_needed(&Run::read(&self.folder.path)?, load, precision)
                    .clamp(round, self.profile.max_rounds);
            }
        }
        self.steps_done += 1;
        Ok(())
    }

    async fn turn(
        &mut self,
        backend: usize,
        load: Load,
        (round, rounds): (u32, u32),
        turns_left: usize,
    ) -> Result<(), BenchError> {
        let contender = self.contenders[backend].clone();
        let started = self
            .stop
            .run_until_cancelled(self.supervisor.switch_to(&contender.backend))
            .await
            .ok_or(BenchError::Interrupted)??;
        if !std::mem::replace(&mut self.is_warm[backend], true) || started {
            self.warm_up(&contender, load).await?;
        }
        let (folder, progress) = (self.folder.clone(), self.progress.clone());
        let mut turn = self.new_turn(
            &contender,
            load,
            Arc::new(move |record| {
                progress.request_finished(record);
                folder.record(record)
            }),
        );
        turn.round = round;
        turn.seed = turn.seed.with("step", self.steps_done as u64).with("round", round.into());
        // Each round gets new rows while the file lasts. A trace needs none: its words are new anyway.
        if self.workload.has_literal_rows() && load.replay.is_none() {
            turn.first_row = self.profile.requests().unwrap_or(0).saturating_mul(round.into());
        }
        let (backend, conversations, duration) =
            (contender.name().to_owned(), turn.conversations, turn.spec.duration);
        self.progress.turn_started(&TurnStart {
            backend: backend.clone(),
            load,
            round: round + 1,
            rounds,
            conversations,
            duration,
            turns_left,
        });
        let result = turn.run().await;
        self.progress.turn_finished();
        self.turns_done += 1;
        self.folder.finish_turn(&FinishedTurn { format: FORMAT, backend, load, round, engine: result? })
    }

    async fn warm_up(&self, contender: &Arc<Contender>, load: Load) -> Result<(), BenchError> {
        if self.profile.warmup == 0 {
            return Ok(());
        }
        let note_failure = |record: &Record| {
            record.error.iter().for_each(|error| {
                tracing::warn!(backend = record.backend, "a warm-up request failed: {error}")
            });
            Ok(())
        };
        let closed_loop = Load { concurrency: Some(load.concurrency.unwrap_or(1)), ..Load::default() };
        let mut turn = self.new_turn(contender, closed_loop, Arc::new(note_failure));
        turn.seed = turn.seed.with("warm-up", self.turns_done);
        (turn.spec, turn.conversations) = (LoadSpec::default(), Some(self.profile.warmup));
        // A file's last rows are the least likely to be measured.
        turn.first_row = self.workload.row_count().unwrap_or(0).saturating_sub(self.profile.warmup);
        turn.run().await.map(drop)
    }

    fn new_turn(&self, contender: &Arc<Contender>, load: Load, sink: Arc<Sink>) -> Turn {
        let whole_file = self.workload.row_count().filter(|_| self.profile.load.duration.is_none());
        Turn {
            contender: contender.clone(),
            workload: self.workload.clone(),
            config: self.config.clone(),
            spec: self.profile.load.clone(),
            load,
            round: 0,
            seed: Seed(self.profile.seed.unwrap_or(0)),
            first_row: 0,
            conversations: self.profile.requests().or(whole_file),
            label: format!("t{}", self.turns_done),
            sink,
            stop: self.stop.child_token(),
        }
    }
}
