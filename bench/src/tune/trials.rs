//! One candidate's short trial: its start, its answers, and one short round at each load.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_analysis::{Run, assess, trial_result};
use paceline_catalog::{Backend, SetupError};
use paceline_load::drive::{self, BackendClient, Context, Rounds, RunPlan, Runner};
use paceline_load::fidelity::AnswerCheck;
use paceline_protocol::Record;
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Step};
use paceline_run::store::{
    AnswerLine, Folder, Manifest, REQUESTS, RunKind, StoredRun, TrialLength, TrialResult, each_line,
};

use super::length;

/// What came of one trial.
pub(super) struct Trial {
    pub(super) result: TrialResult,
    pub(super) time_for_answers: Duration,
    /// The fewest requests that any of its loads counted.
    pub(super) requests: u64,
}

impl From<TrialResult> for Trial {
    fn from(result: TrialResult) -> Self {
        Self {
            result,
            time_for_answers: Duration::ZERO,
            requests: 0,
        }
    }
}

pub(super) struct Trials<'a> {
    pub(super) candidates: &'a [Arc<Backend>],
    pub(super) plan: RunPlan,
    pub(super) folder: Arc<Folder>,
    pub(super) context: Context<'a>,
    answer_check: Option<AnswerCheck>,
    /// The candidates that have been started and probed, by name.
    probed: HashMap<String, Arc<BackendClient>>,
}

impl<'a> Trials<'a> {
    pub(super) fn new(
        candidates: &'a [Arc<Backend>],
        plan: RunPlan,
        folder: Arc<Folder>,
        context: Context<'a>,
        earlier_answers: &[AnswerLine],
    ) -> Self {
        let by_name = |backend: &Arc<BackendClient>| (backend.name().to_owned(), backend.clone());
        Self {
            answer_check: plan.answer_check(&folder, earlier_answers),
            probed: plan.clients.iter().map(by_name).collect(),
            candidates,
            plan,
            folder,
            context,
        }
    }

    /// Starts the candidate only if it has not been probed before.
    pub(super) async fn probe(&mut self, name: &str) -> Result<Arc<BackendClient>, BenchError> {
        if let Some(known) = self.probed.get(name) {
            return Ok(known.clone());
        }
        let backend = self.named(name);
        let probing = drive::probe(backend, &self.plan.profile, &[], self.context.supervisor);
        let probed = self.context.stop.run_until_cancelled(probing).await;
        let client = probed.ok_or(BenchError::Interrupted)??;
        self.probed.insert(name.to_owned(), client.clone());
        Ok(client)
    }

    /// `manifest` is the tune's own.
    pub(super) async fn run(
        &mut self,
        name: &str,
        stage: u32,
        length: TrialLength,
        manifest: &Manifest,
    ) -> Result<Trial, BenchError> {
        let mut trial = match self.probe(name).await {
            Ok(client) => self.judge(client, stage, length, manifest).await?,
            Err(BenchError::Failed(why)) => TrialResult::Failed { why }.into(),
            Err(other) => return Err(other),
        };
        let failure = match &trial.result {
            TrialResult::Failed { why } => Some(why.clone()),
            // An engine that has died gives no answers either.
            TrialResult::FarAnswers { .. } => self.context.supervisor.death().await,
            TrialResult::Measured { .. } => None,
        };
        if let Some(why) = failure {
            let why = self
                .context
                .supervisor
                .with_end_of_log(&why, self.named(name));
            trial.result = TrialResult::Failed { why };
        }
        Ok(trial)
    }

    async fn judge(
        &mut self,
        client: Arc<BackendClient>,
        stage: u32,
        length: TrialLength,
        manifest: &Manifest,
    ) -> Result<Trial, BenchError> {
        let began = Instant::now();
        if stage == 0 {
            self.ask_for_answers(&client).await?;
            if let Some(why) = self.objection_to_answers(client.name())? {
                return Ok(TrialResult::FarAnswers { why }.into());
            }
        }
        let time_for_answers = began.elapsed();

        let path = self.unused_folder(client.name(), stage);
        let profile = length::trial_profile(&self.plan.profile, length, stage);
        Ok(Trial {
            result: self.measure(client, profile, &path, manifest).await?,
            time_for_answers,
            requests: fewest_counted(&path, &self.plan.profile)?,
        })
    }

    async fn ask_for_answers(&mut self, client: &BackendClient) -> Result<(), BenchError> {
        let Some(answer_check) = &mut self.answer_check else {
            return Ok(());
        };

        let greedy = client.greedy_client(&self.plan.config);
        let asking = async {
            match self.context.supervisor.switch_to(&client.backend).await {
                // The trial will tell of it.
                Err(_) => Ok(()),
                Ok(_) if answer_check.has_baseline() => answer_check.ask_other(&greedy).await,
                Ok(_) => {
                    answer_check
                        .ask_baseline(&greedy, client.tokenizer(&self.plan.clients))
                        .await
                }
            }
        };
        let asked = self.context.stop.run_until_cancelled(asking).await;
        asked.ok_or(BenchError::Interrupted)?
    }

    fn objection_to_answers(&self, name: &str) -> Result<Option<String>, BenchError> {
        let answers = StoredRun::open(&self.folder.path)?.answers;
        let baseline = answers.iter().find(|line| line.is_baseline());
        let Some(baseline) = baseline.filter(|line| line.backend != name) else {
            return Ok(None);
        };
        let fidelity = assess(&answers, &[baseline.backend.clone(), name.to_owned()]).pop();
        Ok(fidelity.and_then(|fidelity| fidelity.objection(self.plan.profile.fidelity.max_kl)))
    }

    /// A short round at each load, in a folder of its own.
    async fn measure(
        &mut self,
        client: Arc<BackendClient>,
        profile: Profile,
        path: &Path,
        manifest: &Manifest,
    ) -> Result<TrialResult, BenchError> {
        let folder = Arc::new(Folder::create(path)?);
        folder.describe(&Manifest {
            kind: RunKind::Bench,
            profile: profile.clone(),
            backends: vec![client.facts()],
            candidates: Vec::new(),
            screened_from: Vec::new(),
            ..manifest.clone()
        })?;

        let plan = RunPlan {
            profile,
            clients: vec![client],
            ..self.plan.clone()
        };
        Rounds::run(Runner::new(plan, folder, self.context.reborrow())).await?;

        if let Ok(run) = Run::read(path) {
            return Ok(trial_result(&run));
        }
        let incident = StoredRun::open(path)?.incidents.pop();
        Ok(TrialResult::Failed {
            why: incident.map_or(String::new(), |incident| incident.message),
        })
    }

    /// A trial that was interrupted keeps its folder.
    fn unused_folder(&self, name: &str, stage: u32) -> PathBuf {
        let mut folder = format!("trials/{}-{}", self.position_of(name) + 1, stage + 1);
        while self.folder.path.join(&folder).exists() {
            folder += "-again";
        }
        self.folder.path.join(folder)
    }

    pub(super) fn named(&self, name: &str) -> &'a Arc<Backend> {
        &self.candidates[self.position_of(name)]
    }

    fn position_of(&self, name: &str) -> usize {
        let position = self
            .candidates
            .iter()
            .position(|backend| backend.name == name);
        position.expect("a tune names only its own candidates")
    }
}

/// In the unit of a profile's `requests`: sessions, or in a window turns.
fn fewest_counted(trial: &Path, profile: &Profile) -> Result<u64, SetupError> {
    let loads = profile.load.steps();
    let mut counted = vec![HashSet::new(); loads.len()];
    each_line(&trial.join(REQUESTS), |record: Record| {
        let load = Step::of(&record);
        let turn = record.turn.filter(|_| profile.load.is_windowed(load));
        if let Some(position) = loads.iter().position(|&step| step == load) {
            counted[position].insert((record.seq, turn));
        }
    })?;
    let counts = counted.iter().map(|own| own.len() as u64);
    Ok(counts.filter(|&count| count > 0).min().unwrap_or(0))
}
