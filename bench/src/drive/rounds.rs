//! For each load, rounds in which every backend has a turn, in an order that rotates.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::Config;
use paceline_protocol::{Load, Record};
use tokio_util::sync::CancellationToken;

use super::Sharding;
use super::contender::Contender;
use super::process::Supervisor;
use super::search::Search;
use super::trial::{Sink, Turn};
use crate::analysis::{Run, rounds_needed};
use crate::profile::LoadSpec;
use crate::store::Shard;
use crate::store::{FORMAT, FinishedTurn, Folder};
use crate::workload::{Seed, Workload};
use crate::{BenchError, Profile};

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
    /// The wait for its place in a timetable.
    pub starts_in: Duration,
    /// Turns after this one, as far as they are planned.
    pub turns_left: usize,
}

/// All that is settled before the first request.
pub(crate) struct Setting {
    pub(crate) profile: Profile,
    pub(crate) sharding: Sharding,
    pub(crate) contenders: Vec<Arc<Contender>>,
    pub(crate) workload: Arc<Workload>,
    pub(crate) config: Arc<Config>,
}

pub(crate) struct Rounds<'a> {
    profile: Profile,
    sharding: Sharding,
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

impl<'a> Rounds<'a> {
    pub(crate) fn new(
        setting: Setting,
        folder: Arc<Folder>,
        supervisor: &'a mut Supervisor,
        progress: Arc<dyn Progress>,
        stop: &'a CancellationToken,
    ) -> Self {
        let Setting { profile, sharding, contenders, workload, config } = setting;
        let is_warm = vec![false; contenders.len()];
        Self {
            profile,
            sharding,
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
    }

    pub(crate) async fn run(mut self) -> Result<(), BenchError> {
        let everyone: Vec<usize> = (0..self.contenders.len()).collect();
        // A timetable leaves no room for a warm-up between turns.
        if let Some(&load) = self.sharding.start_of(0).and(self.profile.load.steps().first()) {
            for (backend, contender) in self.contenders.clone().iter().enumerate() {
                if contender.backend.config.command.is_empty() {
                    self.warm_up(contender, load).await?;
                    self.is_warm[backend] = true;
                }
            }
        }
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
        (turn.round, turn.starts_at) = (round, self.sharding.start_of(self.turns_done));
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
            starts_in: turn.starts_in(),
            turns_left,
        });
        let result = turn.run().await;
        self.progress.turn_finished();
        self.turns_done += 1;
        let (started_at, engine) = result?;
        self.folder.finish_turn(&FinishedTurn { format: FORMAT, backend, load, round, started_at, engine })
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
        let shard = self.sharding.shard();
        let closed_loop = Load {
            concurrency: Some(load.concurrency.map_or(1, |all| shard.streams(all))),
            ..Load::default()
        };
        let mut turn = self.new_turn(contender, closed_loop, Arc::new(note_failure));
        turn.seed = turn.seed.with("warm-up", self.turns_done).with("shard", shard.index.into());
        turn.shard = Shard::WHOLE;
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
            shard: self.sharding.shard(),
            starts_at: None,
            seed: Seed(self.profile.seed.unwrap_or(0)),
            first_row: 0,
            conversations: self.profile.requests().or(whole_file),
            label: format!("t{}", self.turns_done),
            sink,
            stop: self.stop.child_token(),
        }
    }
}
