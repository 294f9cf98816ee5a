//! For each load, rounds in which every backend has a turn, in an order that rotates.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::Config;
use paceline_protocol::{Endpoint, PromptForm};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::contender::Contender;
use super::failures::FailureStreak;
use super::process::Supervisor;
use super::progress::{Progress, Throughput, TurnStart};
use super::search::Search;
use super::trial::{Finished, Halt, Purpose, Trial};
use super::{Sharding, pace, warm_up};
use crate::analysis::{Flow, Run, rounds_needed};
use crate::fidelity::{Exam, Question, Scope};
use crate::metric::Count;
use crate::profile::{LoadSpec, Step, users};
use crate::store::{
    AnswerLine, FORMAT, FinishedTurn, Folder, INCIDENTS, Incident, IncidentKind, REQUESTS, Shard,
    TURNS, UNCOUNTED,
};
use crate::workload::{RoundSeeds, Seed, Workload};
use crate::{BenchError, Profile};

/// All that is settled before the first request.
#[derive(Clone)]
pub(crate) struct RunPlan {
    pub(crate) profile: Profile,
    pub(crate) sharding: Sharding,
    pub(crate) contenders: Vec<Arc<Contender>>,
    pub(crate) workload: Arc<Workload>,
    pub(crate) config: Arc<Config>,
}

impl RunPlan {
    /// The short comparison of answers that goes with a bench, which one shard makes for all.
    pub(crate) fn exam(&self, folder: &Arc<Folder>, earlier: &[AnswerLine]) -> Option<Exam> {
        let (positions, endpoint) = (
            self.profile.fidelity.positions as usize,
            self.workload.endpoint(),
        );
        (positions > 0 && endpoint != Endpoint::Rerank && self.sharding.shard().index == 0).then(
            || {
                let scope = Scope {
                    questions: Question::built_in(),
                    positions: if endpoint.generates() { positions } else { 0 },
                    has_chat: self
                        .contenders
                        .iter()
                        .any(|contender| contender.form() == PromptForm::Chat),
                    long_context: None,
                    is_thorough: false,
                    has_embeddings: !endpoint.generates(),
                };
                Exam::new(scope, folder.clone()).remembering(
                    earlier,
                    self.contenders[0].served.known_details().vocabulary,
                )
            },
        )
    }
}

/// How a backend has fared so far.
#[derive(Default)]
struct Standing {
    /// The most users that it has been warmed up for, since it started.
    warm_for: usize,
    streak: Arc<Mutex<FailureStreak>>,
    /// The step at which it was last given up on. It gets one more try, at the next load.
    given_up_at: Option<usize>,
    is_dropped: bool,
    has_answered: bool,
    /// How many refused fields have been told of.
    refusals: usize,
}

pub(crate) struct Rounds<'a> {
    plan: RunPlan,
    folder: Arc<Folder>,
    supervisor: &'a mut Supervisor,
    progress: Arc<dyn Progress>,
    stop: &'a CancellationToken,
    exam: Option<Exam>,
    /// Before the run was resumed.
    finished: Vec<FinishedTurn>,
    fresh: Seed,
    standings: Vec<Standing>,
    steps_done: usize,
    turns_done: u64,
}

impl<'a> Rounds<'a> {
    pub(crate) fn new(
        plan: RunPlan,
        folder: Arc<Folder>,
        supervisor: &'a mut Supervisor,
        progress: Arc<dyn Progress>,
        stop: &'a CancellationToken,
    ) -> Self {
        let standings = plan
            .contenders
            .iter()
            .map(|_| Standing::default())
            .collect();
        // Shards must share their caches, and have nothing else in common that is new.
        let fresh = Seed(
            plan.sharding
                .start_of(0)
                .map_or_else(rand::random, |start| start.as_nanosecond() as u64),
        );
        Self {
            plan,
            folder,
            supervisor,
            progress,
            stop,
            exam: None,
            finished: Vec::new(),
            fresh,
            standings,
            steps_done: 0,
            turns_done: 0,
        }
    }

    /// Passes over these turns, and compares the answers of the backends that have had none.
    pub(crate) fn after(mut self, finished: Vec<FinishedTurn>, exam: Option<Exam>) -> Self {
        for (standing, contender) in self.standings.iter_mut().zip(&self.plan.contenders) {
            standing.has_answered = finished.iter().any(|turn| turn.backend == contender.name());
        }
        Self {
            finished,
            exam,
            ..self
        }
    }

    pub(crate) async fn run(mut self) -> Result<(), BenchError> {
        let (everyone, spec) = (
            Vec::from_iter(0..self.standings.len()),
            self.plan.profile.load.clone(),
        );
        // A timetable leaves no room for a warm-up between turns.
        if let Some(heaviest) = self
            .plan
            .sharding
            .start_of(0)
            .and(spec.steps().into_iter().max_by_key(users))
        {
            for &backend in &everyone {
                if self.plan.contenders[backend]
                    .backend
                    .config
                    .command
                    .is_empty()
                {
                    self.warm_up(backend, heaviest).await?;
                }
            }
        }
        for load in spec.steps() {
            self.step(load, &everyone).await?;
        }
        // A timetable has room for this only when every shard's last turn is over.
        if let Some(end) = self
            .plan
            .sharding
            .start_of(self.turns_done)
            .filter(|_| self.exam.is_some())
        {
            let wait = end
                .duration_since(jiff::Timestamp::now())
                .try_into()
                .unwrap_or_default();
            self.stop
                .run_until_cancelled(tokio::time::sleep(wait))
                .await;
            for &backend in &everyone {
                if self.plan.contenders[backend]
                    .backend
                    .config
                    .command
                    .is_empty()
                {
                    self.compare_answers(backend).await?;
                }
            }
        }
        let Some(range) = spec.search else {
            return Ok(());
        };
        for shape in spec.each_shape() {
            let mut search = Search::new(range, everyone.len());
            while let Some((value, backends)) = search.next() {
                let load = spec.searched(value, shape);
                self.step(load, &backends).await?;
                let run = Run::read(&self.folder.path)?;
                for backend in backends {
                    search.note(
                        backend,
                        value,
                        run.meets_slo(self.plan.contenders[backend].name(), load),
                    );
                }
            }
        }
        Ok(())
    }

    async fn step(&mut self, load: Step, backends: &[usize]) -> Result<(), BenchError> {
        let Profile {
            rounds: planned,
            precision,
            max_rounds,
            ..
        } = self.plan.profile;
        let later_steps = self
            .plan
            .profile
            .load
            .steps()
            .len()
            .saturating_sub(self.steps_done + 1);
        let (mut round, mut rounds) = (0, planned);
        while round < rounds && backends.iter().any(|&backend| self.takes_part(backend)) {
            let later_rounds = (rounds - round - 1) as usize + later_steps * planned as usize;
            for place in 0..backends.len() {
                let backend = backends[(place + round as usize) % backends.len()];
                let turns_left = backends.len() - place - 1 + later_rounds * backends.len();
                let this = (self.plan.contenders[backend].name(), load, round);
                let is_done = self
                    .finished
                    .iter()
                    .any(|turn| (&*turn.backend, turn.load, turn.round) == this);
                if self.takes_part(backend) && !is_done {
                    self.turn(backend, load, (round, rounds), turns_left)
                        .await?;
                }
                self.turns_done += 1;
            }
            round += 1;
            if let Some(precision) = precision.filter(|_| round == planned) {
                rounds = rounds_needed(&Run::read(&self.folder.path)?, load, precision)
                    .clamp(round, max_rounds);
            }
        }
        self.steps_done += 1;
        Ok(())
    }

    fn takes_part(&self, backend: usize) -> bool {
        !self.standings[backend].is_dropped
            && self.standings[backend].given_up_at != Some(self.steps_done)
    }

    async fn turn(
        &mut self,
        backend: usize,
        load: Step,
        (round, rounds): (u32, u32),
        turns_left: usize,
    ) -> Result<(), BenchError> {
        let contender = self.plan.contenders[backend].clone();
        match self
            .stop
            .run_until_cancelled(self.supervisor.switch_to(&contender.backend))
            .await
        {
            None => return Err(BenchError::Interrupted),
            Some(Err(cause)) => return self.give_up(backend, load, &cause.to_string(), true),
            Some(Ok(true)) => self.standings[backend].warm_for = 0,
            Some(Ok(false)) => {}
        }
        if self.plan.sharding.start_of(0).is_none() {
            self.compare_answers(backend).await?;
        }
        self.warm_up(backend, load).await?;

        let (mut trial, flow) = (
            self.trial(backend, load),
            Arc::new(Mutex::new(Flow::default())),
        );
        let (folder, progress, tally) = (self.folder.clone(), self.progress.clone(), flow.clone());
        trial.sink = Arc::new(move |record, is_counted, window| {
            if is_counted || window.is_some() {
                tally.lock().add(record, window);
            }
            if is_counted {
                progress.request_finished(record);
            }
            folder.append(if is_counted { REQUESTS } else { UNCOUNTED }, record)
        });
        (trial.round, trial.starts_at) = (round, self.plan.sharding.start_of(self.turns_done));
        let of_round = |seed: Seed| {
            seed.with("step", self.steps_done as u64)
                .with("round", round.into())
        };
        trial.seeds = RoundSeeds {
            prompts: of_round(trial.seeds.prompts),
            fresh: of_round(self.fresh),
            stretch: round.into(),
        };
        self.progress.turn_started(&TurnStart {
            backend: contender.name().to_owned(),
            load: load.load(),
            step: load.to_string(),
            round: round + 1,
            rounds,
            conversations: trial.conversations,
            duration: trial.spec.duration,
            starts_in: trial.starts_in(),
            turns_left,
        });
        let result = pace::run(trial).await;
        if let Ok(finished) = &result {
            let mut flow = flow.lock();
            finished.window.inspect(|&window| flow.set_window(window));
            self.progress.turn_measured(&Throughput {
                inputs_per_s: flow.per_second(Count::Inputs),
                requests_per_s: flow.per_second(Count::Requests),
                prompt_tokens_per_s: flow.per_second(Count::PromptTokens),
                output_tokens_per_s: flow.per_second(Count::OutputTokens),
            });
        }
        self.progress.turn_finished();

        let keeps_failing = match result {
            Err(Halt::Run(error)) => return Err(error),
            Err(Halt::BackendFailing) => true,
            Ok(finished) => {
                let (backend, started_at) = (contender.name().to_owned(), finished.started_at);
                let Finished {
                    engine,
                    window,
                    resources,
                    ..
                } = finished;
                self.folder.append(
                    TURNS,
                    &FinishedTurn {
                        format: FORMAT,
                        backend,
                        load,
                        round,
                        started_at,
                        engine,
                        window,
                        resources,
                    },
                )?;
                false
            }
        };
        let omitted = contender.served.omitted_fields();
        if std::mem::replace(&mut self.standings[backend].refusals, omitted.len()) < omitted.len() {
            let what = format!(
                "refuses fields that the bench adds, and was sent none of: {}",
                omitted.join(", ")
            );
            self.note(IncidentKind::RefusedFields, backend, load, &what)?;
        }
        self.look_after(backend, load, keeps_failing).await
    }

    /// Once for each backend. The baseline has the first turn of all, so its answers are there for the others.
    async fn compare_answers(&mut self, backend: usize) -> Result<(), BenchError> {
        let has_answered = std::mem::replace(&mut self.standings[backend].has_answered, true);
        let Some(exam) = self.exam.as_mut().filter(|_| !has_answered) else {
            return Ok(());
        };
        let contender = &self.plan.contenders[backend];
        let subject = contender.subject(&self.plan.config);
        let asking = async {
            match backend {
                0 => {
                    exam.ask_baseline(&subject, contender.tokenizer(&self.plan.contenders))
                        .await
                }
                _ => exam.ask_other(&subject).await,
            }
        };
        self.stop
            .run_until_cancelled(asking)
            .await
            .ok_or(BenchError::Interrupted)?
    }

    /// After a turn that ended in failures, finds out whether the engine is still there.
    async fn look_after(
        &mut self,
        backend: usize,
        load: Step,
        keeps_failing: bool,
    ) -> Result<(), BenchError> {
        let (standing, engine) = (
            &mut self.standings[backend],
            &self.plan.contenders[backend].backend,
        );
        if !standing.streak.lock().is_failing() {
            standing.given_up_at = None;
            return Ok(());
        }
        let (cause, is_second_time) = (
            standing.streak.lock().cause(),
            standing.given_up_at.is_some(),
        );
        match (engine.check_health().await, self.supervisor.death().await) {
            (_, Some(death)) => self.give_up(backend, load, &death, true),
            (Err(gone), None) => self.give_up(backend, load, &gone.message, true),
            (Ok(()), None) if keeps_failing => self.give_up(backend, load, &cause, is_second_time),
            (Ok(()), None) => Ok(()),
        }
    }

    fn give_up(
        &mut self,
        backend: usize,
        load: Step,
        cause: &str,
        is_for_good: bool,
    ) -> Result<(), BenchError> {
        let standing = &mut self.standings[backend];
        (standing.given_up_at, standing.is_dropped) = (Some(self.steps_done), is_for_good);
        let extent = if is_for_good { "from" } else { "at" };
        let until = if is_for_good { " on" } else { "" };
        self.note(
            IncidentKind::GaveUp,
            backend,
            load,
            &format!("was given up on {extent} {load}{until}: {cause}"),
        )
    }

    fn note(
        &self,
        kind: IncidentKind,
        backend: usize,
        load: Step,
        what: &str,
    ) -> Result<(), BenchError> {
        let backend = self.plan.contenders[backend].name().to_owned();
        let message = format!("`{backend}` {what}");
        tracing::warn!("{message}");
        self.folder.append(
            INCIDENTS,
            &Incident {
                format: FORMAT,
                kind,
                backend,
                load,
                message,
            },
        )
    }

    /// Does nothing for a backend that is warm enough for this load.
    async fn warm_up(&mut self, backend: usize, load: Step) -> Result<(), BenchError> {
        let (requests, shard) = (self.plan.profile.warmup, self.plan.sharding.shard());
        let wanted = users(&load).map_or(1, |all| shard.streams(all));
        let standing = &mut self.standings[backend];
        // A stated count is sent once, whatever the load.
        let is_warm = standing.warm_for >= if requests.is_some() { 1 } else { wanted };
        if is_warm || requests == Some(0) || standing.given_up_at.is_some() {
            return Ok(());
        }
        standing.warm_for = wanted;
        let batch = |number| {
            let mut trial = self.trial(
                backend,
                Step {
                    concurrency: Some(wanted),
                    shape: load.shape,
                    ..Step::default()
                },
            );
            let own = |seed: Seed| {
                seed.with("warm-up", self.turns_done)
                    .with("shard", shard.index.into())
            };
            trial.seeds = RoundSeeds {
                prompts: own(trial.seeds.prompts),
                fresh: own(self.fresh).with("batch", number),
                stretch: 0,
            };
            Trial {
                shard: Shard::WHOLE,
                spec: LoadSpec::default(),
                rest: Duration::ZERO,
                ..trial
            }
        };
        match warm_up::run(requests, batch).await? {
            Some(unsettled) => self.note(IncidentKind::StillWarming, backend, load, &unsettled),
            None => Ok(()),
        }
    }

    fn trial(&self, backend: usize, load: Step) -> Trial {
        let RunPlan {
            profile,
            sharding,
            contenders,
            workload,
            config,
        } = &self.plan;
        let whole_file = workload
            .row_count()
            .filter(|_| profile.load.duration.is_none());
        Trial {
            contender: contenders[backend].clone(),
            workload: workload.clone(),
            config: config.clone(),
            spec: profile.load.clone(),
            load,
            round: 0,
            shard: sharding.shard(),
            starts_at: None,
            seeds: RoundSeeds {
                prompts: Seed(profile.seed.unwrap_or(0)),
                fresh: self.fresh,
                stretch: 0,
            },
            conversations: profile.requests(load).or(whole_file),
            purpose: Purpose::Measure,
            rest: if profile.rests(load) {
                profile.workload.think_time
            } else {
                Duration::ZERO
            },
            process: self.supervisor.current(),
            label: format!("t{}", self.turns_done),
            sink: Arc::new(|_, _, _| Ok(())),
            streak: self.standings[backend].streak.clone(),
            stop: self.stop.child_token(),
        }
    }
}
