//! Takes one measurement: starts the engine, warms it up, puts it under load, and writes that down.

use std::sync::Arc;
use std::time::Duration;

use paceline_analysis::Flow;
use paceline_launch::Supervisor;
use paceline_protocol::Record;
use paceline_run::BenchError;
use paceline_run::metric::Count;
use paceline_run::profile::{LoadSpec, Step, users};
use paceline_run::store::{
    EngineStart, FORMAT, FinishedMeasurement, Folder, INCIDENTS, Incident, IncidentKind,
    MEASUREMENTS, REQUESTS, Shard, StoredRun, UNCOUNTED, Window,
};
use paceline_workload::{RoundSeeds, Seed, Speed};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::failures::FailureStreak;
use super::measurement::{Finished, Halt, Measurement, Purpose, Sink};
use super::participation::{GiveUp, Participation};
use super::plan::RunPlan;
use super::progress::{Progress, Throughput, TurnStart};
use super::warm_up::WarmUp;
use super::watch;
use crate::fidelity::AnswerCheck;

/// What a job lends to the code that drives its engines.
pub struct Context<'a> {
    pub supervisor: &'a mut Supervisor,
    pub progress: Arc<dyn Progress>,
    pub stop: &'a CancellationToken,
}

impl Context<'_> {
    pub fn reborrow(&mut self) -> Context<'_> {
        Context {
            supervisor: self.supervisor,
            progress: self.progress.clone(),
            stop: self.stop,
        }
    }
}

/// A measurement that is to be taken: one backend at one load in one round.
#[derive(Clone, Copy)]
pub(super) struct Planned {
    /// Its position in the plan.
    pub(super) backend: usize,
    pub(super) load: Step,
    /// The load's position among all of the run's, which seeds its prompts.
    pub(super) load_number: usize,
    pub(super) round: u32,
    pub(super) planned_rounds: u32,
    pub(super) measurements_left: usize,
}

#[derive(Default)]
struct BackendState {
    participation: Participation,
    /// The most users that it has been warmed up for, since it started.
    warm_for_users: usize,
    streak: Arc<Mutex<FailureStreak>>,
    has_answered: bool,
    /// How many refused fields have been told of.
    refused_fields: usize,
}

pub struct Runner<'a> {
    pub(super) plan: RunPlan,
    pub(super) folder: Arc<Folder>,
    context: Context<'a>,
    answer_check: Option<AnswerCheck>,
    /// Before the run was resumed.
    finished_earlier: Vec<FinishedMeasurement>,
    /// Makes cache salts that no other run has.
    fresh_seed: Seed,
    backends: Vec<BackendState>,
    /// Skipped ones too, since this is the place in a timetable.
    measurements_passed: u64,
    owes_a_forecast: bool,
}

impl<'a> Runner<'a> {
    pub fn new(plan: RunPlan, folder: Arc<Folder>, context: Context<'a>) -> Self {
        // Shards must share their caches, and have nothing else in common that is new.
        let fresh_seed = match plan.sharding.start_of(0) {
            Some(start) => Seed(start.as_nanosecond() as u64),
            None => Seed(rand::random()),
        };
        Self {
            backends: plan
                .clients
                .iter()
                .map(|_| BackendState::default())
                .collect(),
            plan,
            folder,
            context,
            answer_check: None,
            finished_earlier: Vec::new(),
            fresh_seed,
            measurements_passed: 0,
            owes_a_forecast: false,
        }
    }

    /// Repeats nothing that an interrupted run has finished.
    pub fn resuming(mut self, earlier: StoredRun) -> Self {
        for (state, client) in self.backends.iter_mut().zip(&self.plan.clients) {
            state.has_answered = earlier
                .answers
                .iter()
                .any(|line| line.backend == client.name());
        }
        self.finished_earlier = earlier.measurements;
        self
    }

    /// Says how long the run is likely to take, once the first warm-up has shown an engine's speed.
    pub fn with_forecast(mut self) -> Self {
        self.owes_a_forecast = true;
        self
    }

    /// Also asks each backend for its answers.
    pub fn with_answer_check(mut self, answer_check: Option<AnswerCheck>) -> Self {
        self.answer_check = answer_check;
        self
    }

    pub(super) fn takes_part_at(&self, backend: usize, load: Step) -> bool {
        self.backends[backend].participation.takes_part_at(load)
    }

    /// Takes the measurement, unless it was finished earlier or its backend was given up on.
    pub(super) async fn take(&mut self, planned: Planned) -> Result<(), BenchError> {
        if self.was_finished_earlier(planned) {
            self.backends[planned.backend]
                .participation
                .complete(planned.load);
        } else if self.takes_part_at(planned.backend, planned.load) {
            self.start_and_measure(planned).await?;
        }
        self.measurements_passed += 1;
        Ok(())
    }

    fn was_finished_earlier(&self, planned: Planned) -> bool {
        let name = self.plan.clients[planned.backend].name();
        self.finished_earlier.iter().any(|finished| {
            finished.backend == name
                && finished.load == planned.load
                && finished.round == planned.round
        })
    }

    async fn start_and_measure(&mut self, planned: Planned) -> Result<(), BenchError> {
        let Planned { backend, load, .. } = planned;
        let client = self.plan.clients[backend].clone();

        let starting = self
            .context
            .supervisor
            .fresh_for(&client.backend, load.to_string());
        let started = self.context.stop.run_until_cancelled(starting).await;
        match started.ok_or(BenchError::Interrupted)? {
            Err(cause) => {
                return self.give_up(backend, load, &cause.to_string(), GiveUp::Everything);
            }
            Ok(true) => self.backends[backend].warm_for_users = 0,
            Ok(false) => {}
        }

        // A lone backend's answers are only saved for a gate, which has no use for a single round.
        let needs_answers = self.backends.len() > 1 || planned.round > 0;
        if needs_answers && !self.plan.has_timetable() {
            self.ask_for_answers(backend).await?;
        }
        self.warm_up(backend, load).await?;
        self.forecast(None);

        let keeps_failing = match self.measure(planned).await {
            Ok(finished) => {
                self.record(planned, &finished)?;
                false
            }
            Err(Halt::BackendFailing) => true,
            Err(Halt::Run(error)) => return Err(error),
        };
        self.note_refused_fields(backend, load)?;
        self.check_after_failures(backend, load, keeps_failing)
            .await
    }

    async fn measure(&self, planned: Planned) -> Result<Finished, Halt> {
        let flow = Arc::new(Mutex::new(Flow::default()));
        let mut measurement = self.measurement(planned.backend, planned.load);
        measurement.sink = self.recording_sink(flow.clone());
        measurement.round = planned.round;
        measurement.starts_at = self.plan.sharding.start_of(self.measurements_passed);

        let of_round = |seed: Seed| {
            let of_load = seed.with("step", planned.load_number as u64);
            of_load.with("round", planned.round.into())
        };
        measurement.seeds = RoundSeeds {
            prompts: of_round(measurement.seeds.prompts),
            fresh: of_round(self.fresh_seed),
            stretch: planned.round.into(),
        };

        let progress = &self.context.progress;
        progress.turn_started(&TurnStart {
            backend: measurement.client.name().to_owned(),
            load: planned.load.load(),
            step: planned.load.to_string(),
            round: planned.round + 1,
            rounds: planned.planned_rounds,
            conversations: measurement
                .count
                .map(|count| count.div_ceil(planned.load.stride())),
            counts_turns: measurement.is_windowed(),
            duration: measurement.spec.duration,
            starts_in: measurement.starts_in(),
            turns_left: planned.measurements_left,
        });

        let result = watch::run(measurement).await;
        if let Ok(finished) = &result {
            progress.turn_measured(&throughput(*flow.lock(), finished.window));
        }
        progress.turn_finished();
        result
    }

    /// Writes each record into the folder, and adds its work to `flow`.
    fn recording_sink(&self, flow: Arc<Mutex<Flow>>) -> Arc<Sink> {
        let folder = self.folder.clone();
        let progress = self.context.progress.clone();
        Arc::new(move |record: &Record, is_counted, window: Option<Window>| {
            if is_counted || window.is_some() {
                flow.lock().add(record, window);
            }
            if is_counted {
                progress.request_finished(record);
            }
            folder.append(if is_counted { REQUESTS } else { UNCOUNTED }, record)
        })
    }

    fn record(&self, planned: Planned, finished: &Finished) -> Result<(), BenchError> {
        let line = FinishedMeasurement {
            format: FORMAT,
            backend: self.plan.clients[planned.backend].name().to_owned(),
            load: planned.load,
            round: planned.round,
            started_at: finished.started_at,
            engine_start: self
                .context
                .supervisor
                .current()
                .map(|engine| EngineStart(engine.start_id)),
            engine: finished.engine,
            window: finished.window,
            resources: finished.resources,
        };
        self.folder.append(MEASUREMENTS, &line)
    }

    fn note_refused_fields(&mut self, backend: usize, load: Step) -> Result<(), BenchError> {
        let omitted = self.plan.clients[backend].served.omitted_fields();
        if omitted.len() <= self.backends[backend].refused_fields {
            return Ok(());
        }
        self.backends[backend].refused_fields = omitted.len();
        let fields = omitted.join(", ");
        let what = format!("refuses fields that the bench adds, and was sent none of: {fields}");
        self.note(IncidentKind::RefusedFields, backend, load, &what)
    }

    /// Once for each backend. The baseline is measured first of all, so its answers are there for the others.
    async fn ask_for_answers(&mut self, backend: usize) -> Result<(), BenchError> {
        let has_answered = std::mem::replace(&mut self.backends[backend].has_answered, true);
        let Some(answer_check) = self.answer_check.as_mut().filter(|_| !has_answered) else {
            return Ok(());
        };

        let client = &self.plan.clients[backend];
        let greedy = client.greedy_client(&self.plan.config);
        let asking = async {
            if backend == 0 {
                let tokenizer = client.tokenizer(&self.plan.clients);
                answer_check.ask_baseline(&greedy, tokenizer).await
            } else {
                answer_check.ask_other(&greedy).await
            }
        };
        let asked = self.context.stop.run_until_cancelled(asking).await;
        asked.ok_or(BenchError::Interrupted)?
    }

    /// For a timetable, which has room for them only when every shard's last measurement is over, and for a
    /// gate on a single round.
    pub(super) async fn ask_for_answers_at_the_end(&mut self) -> Result<(), BenchError> {
        let are_left_for_the_end = self.plan.has_timetable() || self.plan.profile.gate.is_some();
        if self.answer_check.is_none() || !are_left_for_the_end {
            return Ok(());
        }
        if let Some(end) = self.plan.sharding.start_of(self.measurements_passed) {
            let wait = end.duration_since(jiff::Timestamp::now());
            let waiting = tokio::time::sleep(wait.try_into().unwrap_or_default());
            self.context.stop.run_until_cancelled(waiting).await;
        }

        for backend in 0..self.backends.len() {
            let state = &self.backends[backend];
            if state.has_answered || state.participation.was_ever_given_up_on() {
                continue;
            }
            let starting = self
                .context
                .supervisor
                .switch_to(&self.plan.clients[backend].backend);
            let started = self.context.stop.run_until_cancelled(starting).await;
            started.ok_or(BenchError::Interrupted)??;
            self.ask_for_answers(backend).await?;
        }
        Ok(())
    }

    /// After a measurement that ended in failures, finds out whether the engine is still there.
    async fn check_after_failures(
        &mut self,
        backend: usize,
        load: Step,
        keeps_failing: bool,
    ) -> Result<(), BenchError> {
        let state = &mut self.backends[backend];
        if !state.streak.lock().is_failing() {
            state.participation.complete(load);
            return Ok(());
        }

        let cause = state.streak.lock().cause();
        let extent = if state.participation.last_measurement_was_abandoned() {
            GiveUp::UntriedLoads
        } else {
            GiveUp::ThisLoad
        };

        let health = self.plan.clients[backend].backend.check_health().await;
        if let Some(death) = self.context.supervisor.death().await {
            // The next round starts it again, for the loads that it survived.
            self.backends[backend].streak = Arc::default();
            self.give_up(backend, load, &death, GiveUp::UntriedLoads)
        } else if let Err(gone) = health {
            self.give_up(backend, load, &gone.message, GiveUp::Everything)
        } else if keeps_failing {
            self.give_up(backend, load, &cause, extent)
        } else {
            Ok(())
        }
    }

    fn give_up(
        &mut self,
        backend: usize,
        load: Step,
        cause: &str,
        extent: GiveUp,
    ) -> Result<(), BenchError> {
        self.backends[backend].participation.give_up(load, extent);
        let what = match extent {
            GiveUp::ThisLoad => format!("was given up on at {load}: {cause}"),
            GiveUp::UntriedLoads | GiveUp::Everything => {
                format!("was given up on from {load} on: {cause}")
            }
        };
        self.note(IncidentKind::GaveUp, backend, load, &what)
    }

    fn note(
        &self,
        kind: IncidentKind,
        backend: usize,
        load: Step,
        what: &str,
    ) -> Result<(), BenchError> {
        let backend = self.plan.clients[backend].name().to_owned();
        let message = format!("`{backend}` {what}");
        tracing::warn!("{message}");
        let incident = Incident {
            format: FORMAT,
            kind,
            backend,
            load,
            message,
        };
        self.folder.append(INCIDENTS, &incident)
    }

    /// Does nothing for a backend that is warm enough for this load.
    pub(super) async fn warm_up(&mut self, backend: usize, load: Step) -> Result<(), BenchError> {
        let stated_requests = self.plan.profile.warmup;
        let shard = self.plan.sharding.shard();
        let own_users = users(&load).map_or(1, |all| shard.streams(all));

        // A stated count is sent once, whatever the load.
        let needed_users = if stated_requests.is_some() {
            1
        } else {
            own_users
        };
        let state = &mut self.backends[backend];
        let is_warm = state.warm_for_users >= needed_users;
        if is_warm || stated_requests == Some(0) || state.streak.lock().is_stuck() {
            return Ok(());
        }

        state.warm_for_users = own_users;

        let load_of_batch = Step {
            concurrency: Some(own_users),
            shape: load.shape,
            ..Step::default()
        };
        let batch = |number| self.warm_up_batch(backend, load_of_batch, number);
        let warmed = self
            .warm_up_for(backend, load, own_users)
            .run(batch)
            .await?;
        self.forecast(warmed.speed);
        match warmed.complaint {
            Some(complaint) => self.note(IncidentKind::StillWarming, backend, load, &complaint),
            None => Ok(()),
        }
    }

    /// Unless its length is stated, it stays in proportion to the work that this start of the engine will count.
    fn warm_up_for(&self, backend: usize, load: Step, users: usize) -> WarmUp {
        let RunPlan {
            profile,
            clients,
            forecast,
            ..
        } = &self.plan;
        if let Some(requests) = profile.warmup {
            return WarmUp::stated(requests);
        }
        let rounds = if clients[backend].has_command() {
            1
        } else {
            profile.rounds
        };
        WarmUp::within(forecast.warm_up_requests(profile, load, rounds), users)
    }

    fn forecast(&mut self, measured: Option<Speed>) {
        let is_resumed = !self.finished_earlier.is_empty();
        if std::mem::take(&mut self.owes_a_forecast) && !is_resumed {
            let RunPlan {
                profile,
                clients,
                forecast,
                ..
            } = &self.plan;
            let speed = measured.unwrap_or(Speed::ASSUMED);
            tracing::info!(
                "likely to take {}",
                forecast.in_words(profile, clients.len(), speed)
            );
        }
    }

    fn warm_up_batch(&self, backend: usize, load: Step, number: u64) -> Measurement {
        let measurement = self.measurement(backend, load);
        let own = |seed: Seed| {
            let of_measurement = seed.with("warm-up", self.measurements_passed);
            of_measurement.with("shard", measurement.shard.index.into())
        };
        let seeds = RoundSeeds {
            prompts: own(measurement.seeds.prompts),
            fresh: own(self.fresh_seed).with("batch", number),
            stretch: 0,
        };
        Measurement {
            seeds,
            shard: Shard::WHOLE,
            spec: LoadSpec::default(),
            rest: Duration::ZERO,
            ..measurement
        }
    }

    fn measurement(&self, backend: usize, load: Step) -> Measurement {
        let RunPlan {
            profile,
            sharding,
            clients,
            workload,
            forecast,
            config,
        } = &self.plan;
        // The forecast's count includes the rows that were too long.
        let whole_file = forecast.counted(profile, load).and(workload.row_count());
        Measurement {
            client: clients[backend].clone(),
            workload: workload.clone(),
            config: config.clone(),
            spec: profile.load.clone(),
            load,
            round: 0,
            shard: sharding.shard(),
            starts_at: None,
            seeds: RoundSeeds {
                prompts: Seed(profile.seed.unwrap_or(0)),
                fresh: self.fresh_seed,
                stretch: 0,
            },
            count: profile.requests(load).or(whole_file),
            purpose: Purpose::Measure,
            rest: if profile.thinks_between_conversations(load) {
                profile.workload.think_time
            } else {
                Duration::ZERO
            },
            process: self.context.supervisor.current(),
            label: format!("t{}", self.measurements_passed),
            sink: Arc::new(|_, _, _| Ok(())),
            ideal_cache: Mutex::default(),
            streak: self.backends[backend].streak.clone(),
            stop: self.context.stop.child_token(),
        }
    }
}

fn throughput(mut flow: Flow, window: Option<Window>) -> Throughput {
    if let Some(window) = window {
        flow.set_window(window);
    }
    Throughput {
        inputs_per_s: flow.per_second(Count::Inputs),
        requests_per_s: flow.per_second(Count::Requests),
        prompt_tokens_per_s: flow.per_second(Count::PromptTokens),
        output_tokens_per_s: flow.per_second(Count::OutputTokens),
    }
}
