//! Runs a tune's stages. Each attempt is written down, so a resumed search takes the same path and repeats none.

use std::collections::HashMap;
use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime_serde::re::humantime::format_duration;
use paceline_catalog::{Backend, Config};
use rand::seq::SliceRandom;
use tokio_util::sync::CancellationToken;

use super::field::{self, FINALISTS, STAGES};
use crate::analysis::{Run, best_load};
use crate::drive::{self, Contender, Context, Rounds, RunPlan, Runner, Supervisor};
use crate::fidelity::{Exam, Grade, assess};
use crate::profile::{Step, users};
use crate::store::{
    Attempt, CANDIDATES, Candidate, FORMAT, Folder, Job, Manifest, Showing, StoredRun,
};
use crate::workload::Seed;
use crate::{Bench, BenchError, Profile, Progress};

pub(super) const DEFAULT_BUDGET: Duration = Duration::from_hours(2);
/// Fewer give an interval too wide to show any gain.
const FEWEST_FINAL_ROUNDS: u32 = 3;
const FEWEST_TRIAL_REQUESTS: u64 = 6;

pub(super) struct Search<'a> {
    candidates: &'a [Arc<Backend>],
    supervisor: &'a mut Supervisor,
    progress: Arc<dyn Progress>,
    stop: &'a CancellationToken,
    folder: Arc<Folder>,
    plan: RunPlan,
    manifest: Manifest,
    exam: Option<Exam>,
    met: HashMap<String, Arc<Contender>>,
    attempts: Vec<Attempt>,
    deadline: Instant,
}

impl<'a> Search<'a> {
    pub(super) async fn run(
        bench: Bench,
        candidates: &'a [Arc<Backend>],
        config: &Config,
        out: &Path,
        supervisor: &'a mut Supervisor,
        progress: Arc<dyn Progress>,
        stop: &'a CancellationToken,
    ) -> Result<(), BenchError> {
        let ((folder, earlier), began) = (bench.open(out)?, Instant::now());
        let spent =
            Duration::from_secs_f64(earlier.attempts.iter().map(|attempt| attempt.seconds).sum());
        let left = bench
            .profile
            .budget
            .unwrap_or(DEFAULT_BUDGET)
            .saturating_sub(spent)
            .min(Duration::from_hours(24 * 366));
        let finalists = bench
            .resumed
            .as_ref()
            .map_or(Vec::new(), |manifest| manifest.backends.clone());
        let preparing = async {
            let (contenders, failures) =
                meet_one_of_each(candidates, &earlier.attempts, &bench.profile, supervisor).await;
            if contenders.is_empty() {
                return Err(BenchError::Failed(format!(
                    "no candidate starts; the first: {}",
                    failures.first().map_or("", |it| &it.1)
                )));
            }
            Ok((
                bench.prepare(contenders, config, supervisor).await?,
                failures,
            ))
        };
        let ((plan, mut manifest), failures) = stop
            .run_until_cancelled(preparing)
            .await
            .ok_or(BenchError::Interrupted)??;
        manifest.candidates = Vec::from_iter(candidates.iter().map(|backend| {
            let written = &backend.config.written;
            let table = if written.name.is_empty() {
                &backend.name
            } else {
                &written.name
            };
            Candidate {
                name: backend.name.clone(),
                backend: table.clone(),
                settings: written.settings.clone(),
            }
        }));
        manifest.profile.backends = candidates
            .iter()
            .map(|backend| backend.name.clone())
            .collect();
        (manifest.job, manifest.backends) = (Job::Tune, finalists);
        folder.describe(&manifest)?;
        let (exam, met) = (
            plan.exam(&folder, &earlier.answers),
            plan.contenders
                .iter()
                .map(|it| (it.name().to_owned(), it.clone()))
                .collect(),
        );
        let (attempts, deadline) = (earlier.attempts, began + left);
        let mut search = Self {
            candidates,
            supervisor,
            progress,
            stop,
            folder,
            plan,
            manifest,
            exam,
            met,
            attempts,
            deadline,
        };
        for (name, why) in failures {
            search.note(&name, 0, Duration::ZERO, Showing::Failed { why })?;
        }
        if search.manifest.backends.is_empty() {
            search.choose_finalists().await?;
        }
        search.confirm(earlier.turns).await
    }

    async fn choose_finalists(&mut self) -> Result<(), BenchError> {
        let mut names = Vec::from_iter(self.candidates.iter().map(|backend| backend.name.as_str()));
        // The first that starts comes first. If time runs out, those that were tried are a fair sample.
        let first = names
            .iter()
            .position(|&name| name == self.plan.contenders[0].name())
            .unwrap_or(0);
        names[first + 1..].shuffle(
            &mut Seed(self.plan.profile.seed.unwrap_or(0))
                .with("candidates", 0)
                .rng(),
        );
        let all = names.clone();
        for stage in 0..STAGES {
            for (place, name) in names
                .iter()
                .enumerate()
                .filter(|_| stage == 0 || names.len() > FINALISTS)
            {
                let is_done = self
                    .attempts
                    .iter()
                    .any(|attempt| attempt.name == *name && attempt.stage == stage);
                let standings = field::standings(&all, &self.attempts, STAGES);
                if is_done
                    || (standings.len() > 1 && self.turns_left() < f64::from(self.final_turns()))
                {
                    continue;
                }
                let leader = standings
                    .first()
                    .map_or(String::new(), |(leader, _)| format!("{leader} leads; "));
                let left = Duration::from_secs(
                    self.deadline
                        .saturating_duration_since(Instant::now())
                        .as_secs(),
                );
                tracing::info!(
                    "stage {}, {} of {}: {name}. {leader}at most {} left",
                    stage + 1,
                    place + 1,
                    names.len(),
                    format_duration(left)
                );
                let began = Instant::now();
                let showing = self.attempt(name, stage).await?;
                self.note(name, stage, began.elapsed(), showing)?;
            }
            names = field::survivors(&names, &self.attempts, stage);
        }
        let sound = field::standings(&all, &self.attempts, STAGES);
        // Where the leaders died late, the best of the others stand in.
        let best = names
            .iter()
            .copied()
            .chain(
                sound
                    .iter()
                    .map(|(name, _)| *name)
                    .filter(|_| names.is_empty()),
            )
            .take(FINALISTS);
        let baseline = self
            .candidates
            .iter()
            .map(|backend| backend.name.as_str())
            .find(|name| sound.iter().any(|(own, _)| own == name));
        for name in baseline
            .into_iter()
            .chain(best)
            .collect::<indexmap::IndexSet<_>>()
        {
            let facts = self.contender(name).await?.facts();
            self.manifest.backends.push(facts);
        }
        let affordable = self.turns_left() / self.manifest.backends.len().max(1) as f64;
        let rounds = &mut self.manifest.profile.rounds;
        *rounds = (affordable as u32).max(FEWEST_FINAL_ROUNDS).min(*rounds);
        self.folder.describe(&self.manifest)
    }

    /// Trials that there is still time for. A final turn has about twice a trial's requests.
    fn turns_left(&self) -> f64 {
        let times = self
            .attempts
            .iter()
            .filter(|attempt| matches!(attempt.result, Showing::Measured { .. }));
        let mean =
            times.clone().map(|attempt| attempt.seconds).sum::<f64>() / times.count().max(1) as f64;
        self.deadline
            .saturating_duration_since(Instant::now())
            .as_secs_f64()
            / (1.5 * mean)
    }

    fn final_turns(&self) -> u32 {
        (FINALISTS as u32 + 1) * FEWEST_FINAL_ROUNDS.min(self.plan.profile.rounds) + 1
    }

    fn note(
        &mut self,
        name: &str,
        stage: u32,
        took: Duration,
        result: Showing,
    ) -> Result<(), BenchError> {
        if let Showing::Failed { why } | Showing::FarAnswers { why } = &result {
            tracing::warn!("{name} is out: {why}");
        }
        let attempt = Attempt {
            format: FORMAT,
            name: name.to_owned(),
            stage,
            seconds: took.as_secs_f64(),
            result,
        };
        self.folder.append(CANDIDATES, &attempt)?;
        self.attempts.push(attempt);
        Ok(())
    }

    /// Starts it only if it has not been met.
    async fn contender(&mut self, name: &str) -> Result<Arc<Contender>, BenchError> {
        if !self.met.contains_key(name) {
            let backend = Vec::from_iter(
                self.candidates
                    .iter()
                    .filter(|backend| backend.name == name)
                    .cloned(),
            );
            let meeting = drive::meet(&backend, &self.plan.profile, &[], self.supervisor);
            let met = self
                .stop
                .run_until_cancelled(meeting)
                .await
                .ok_or(BenchError::Interrupted)??;
            self.met.extend(
                met.into_iter()
                    .map(|contender| (name.to_owned(), contender)),
            );
        }
        Ok(self.met[name].clone())
    }

    async fn attempt(&mut self, name: &str, stage: u32) -> Result<Showing, BenchError> {
        let showing = match self.contender(name).await {
            Ok(contender)
                if stage == 0
                    && let Some(why) = self.examine(&contender).await? =>
            {
                Showing::FarAnswers { why }
            }
            Ok(contender) => self.measure(contender, stage).await?,
            Err(BenchError::Failed(why)) => Showing::Failed { why },
            Err(other) => return Err(other),
        };
        Ok(match showing {
            Showing::Failed { why } => Showing::Failed {
                why: with_log(&why, name, self.supervisor),
            },
            // An engine that has died gives no answers either.
            Showing::FarAnswers { .. } if let Some(why) = self.supervisor.death().await => {
                Showing::Failed {
                    why: with_log(&why, name, self.supervisor),
                }
            }
            showing => showing,
        })
    }

    /// Why its answers rule it out, if they do.
    async fn examine(&mut self, contender: &Arc<Contender>) -> Result<Option<String>, BenchError> {
        let (Some(exam), baseline) = (&mut self.exam, &self.plan.contenders[0]) else {
            return Ok(None);
        };
        let (subject, supervisor) = (contender.subject(&self.plan.config), &mut *self.supervisor);
        let asking = async {
            match supervisor.switch_to(&contender.backend).await {
                // The trial will tell of it.
                Err(_) => Ok(()),
                Ok(_) if !exam.has_baseline() => {
                    exam.ask_baseline(&subject, contender.tokenizer(&self.plan.contenders))
                        .await
                }
                Ok(_) => exam.ask_other(&subject).await,
            }
        };
        self.stop
            .run_until_cancelled(asking)
            .await
            .ok_or(BenchError::Interrupted)??;
        let answers = StoredRun::open(&self.folder.path)?.answers;
        let first = answers
            .iter()
            .find(|line| line.is_baseline())
            .map_or(baseline.name(), |line| &line.backend);
        let fidelity = assess(&answers, &[first, contender.name()].map(str::to_owned)).pop();
        Ok(fidelity
            .filter(|it| it.backend != it.baseline)
            .and_then(|fidelity| match self.plan.profile.fidelity.max_kl {
                Some(limit) => fidelity.excess(limit),
                None => fidelity
                    .price()
                    .filter(|_| fidelity.overall.grade == Grade::Far),
            }))
    }

    /// A short round at each load, in a folder of its own.
    async fn measure(
        &mut self,
        contender: Arc<Contender>,
        stage: u32,
    ) -> Result<Showing, BenchError> {
        let position = self
            .candidates
            .iter()
            .position(|backend| backend.name == contender.name())
            .unwrap_or(0);
        let names = (0..).map(|number| {
            format!(
                "trials/{}-{}{}",
                position + 1,
                stage + 1,
                "-again".repeat(number)
            )
        });
        let path = names
            .map(|name| self.folder.path.join(name))
            .find(|path| !path.exists())
            .unwrap_or_default();
        let (folder, profile) = (
            Arc::new(Folder::create(&path)?),
            shortened(&self.plan.profile, stage),
        );
        let (backends, candidates) = (vec![contender.facts()], Vec::new());
        folder.describe(&Manifest {
            job: Job::Bench,
            profile: profile.clone(),
            backends,
            candidates,
            ..self.manifest.clone()
        })?;
        let plan = RunPlan {
            profile,
            contenders: vec![contender],
            ..self.plan.clone()
        };
        let context = Context {
            supervisor: self.supervisor,
            progress: self.progress.clone(),
            stop: self.stop,
        };
        Rounds::run(Runner::new(plan, folder, context)).await?;
        Ok(match Run::read(&path) {
            Ok(run) => best_load(&run).map_or_else(
                |why| Showing::Failed { why },
                |(load, score)| Showing::Measured { score, load },
            ),
            Err(_) => Showing::Failed {
                why: StoredRun::open(&path)?
                    .incidents
                    .pop()
                    .map_or(String::new(), |incident| incident.message),
            },
        })
    }

    /// The best of many noisy trials looks better than it is, so the gain comes from these rounds alone.
    async fn confirm(
        mut self,
        finished: Vec<crate::store::FinishedTurn>,
    ) -> Result<(), BenchError> {
        let (mut contenders, mut profile) = (Vec::new(), self.manifest.profile.clone());
        for facts in self.manifest.backends.clone() {
            contenders.push(self.contender(&facts.name).await?);
        }
        let suited = |load: Step| {
            contenders
                .iter()
                .any(|it| Attempt::last_load(&self.attempts, it.name()) == Some(load))
        };
        profile.load.keep(suited);
        tracing::info!(
            "final rounds: {}",
            Vec::from_iter(contenders.iter().map(|it| it.name())).join(", ")
        );
        let plan = RunPlan {
            profile,
            contenders,
            ..self.plan
        };
        let context = Context {
            supervisor: self.supervisor,
            progress: self.progress,
            stop: self.stop,
        };
        let earlier = StoredRun {
            turns: finished,
            ..StoredRun::default()
        };
        Rounds::run(Runner::new(plan, self.folder, context).resuming(earlier)).await
    }
}

/// For each table of the config, its first combination that starts; and why those before it did not.
async fn meet_one_of_each(
    candidates: &[Arc<Backend>],
    earlier: &[Attempt],
    profile: &Profile,
    supervisor: &mut Supervisor,
) -> (Vec<Arc<Contender>>, Vec<(String, String)>) {
    let (mut contenders, mut failures) = (Vec::new(), Vec::new());
    let is_same_table = |a: &Arc<Backend>, b: &Arc<Backend>| {
        !a.config.written.settings.is_empty() && a.config.written.name == b.config.written.name
    };
    for table in candidates.chunk_by(is_same_table) {
        let has_failed = |name: &String| {
            earlier
                .iter()
                .any(|it| it.name == *name && matches!(it.result, Showing::Failed { .. }))
        };
        for backend in table.iter().filter(|backend| !has_failed(&backend.name)) {
            match drive::meet(std::slice::from_ref(backend), profile, &[], supervisor).await {
                Ok(met) => {
                    contenders.extend(met);
                    break;
                }
                Err(error) => failures.push((
                    backend.name.clone(),
                    with_log(&error.to_string(), &backend.name, supervisor),
                )),
            }
        }
    }
    (contenders, failures)
}

fn with_log(why: &str, name: &str, supervisor: &Supervisor) -> String {
    supervisor
        .end_of_log(name)
        .map_or(why.to_owned(), |end| format!("{why}. Its log ends: {end}"))
}

/// One round of half the length, with prompts that no other stage has.
fn shortened(profile: &Profile, stage: u32) -> Profile {
    let heaviest = profile
        .load
        .steps()
        .into_iter()
        .max_by(|a, b| a.size().total_cmp(&b.size()))
        .unwrap_or_default();
    let least = FEWEST_TRIAL_REQUESTS.max(users(&heaviest).unwrap_or(0) as u64);
    let mut short = Profile {
        rounds: 1,
        precision: None,
        gate: None,
        ..profile.clone()
    };
    short.seed = profile
        .seed
        .map(|seed| Seed(seed).with("stage", stage.into()).0 >> 32);
    short.warmup = profile
        .warmup
        .or(Some(users(&heaviest).unwrap_or(0).max(2) as u64));
    short.load.requests = profile
        .requests(heaviest)
        .and_then(|count| NonZero::new((count / 2).max(least).min(count)));
    short.load.duration = profile.load.duration.map(|duration| duration / 2);
    short
}
