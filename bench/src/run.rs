//! Sets a run up: reads its file, probes its backends, and writes down what it is about to do.

use std::path::Path;
use std::sync::Arc;

use paceline_analysis::SavedRuns;
use paceline_catalog::{Backend, Catalog, Config, SetupError};
use paceline_launch::Supervisor;
use paceline_load::drive::{
    self, BackendClient, Context, Progress, Rounds, RunPlan, Runner, Sharding, constraints,
};
use paceline_run::BenchError;
use paceline_run::profile::{Overrides, Profile};
use paceline_run::store::{Folder, MANIFEST, Manifest, ModelMix, RunKind, Shard, StoredRun};
use paceline_workload::{DataFile, Forecast, Workload, fit_agents, read_corpus};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use crate::fingerprint;

/// A profile that has been checked, with its file read. No backend has been reached yet.
pub struct Bench {
    pub(crate) profile: Profile,
    sharding: Sharding,
    file: Option<DataFile>,
    corpus_digest: Option<u64>,
    fingerprint: String,
    /// What the folder said, if this finishes an earlier run.
    pub(crate) resumed: Option<Manifest>,
}

impl Bench {
    pub fn new(mut profile: Profile, sharding: Sharding) -> Result<Self, SetupError> {
        profile.check()?;
        sharding.settle(&mut profile)?;
        // Small enough for any JSON reader to keep exact.
        profile
            .seed
            .get_or_insert_with(|| rand::random::<u32>().into());
        measure_like_the_saved_run(&mut profile)?;
        profile.load.steady.get_or_insert(true);

        let corpus_digest = read_corpus(&profile.workload)?.map(|text| xxh3_64(text.as_bytes()));
        let file = read_file(&mut profile)?;
        choose_a_window(&mut profile, file.as_ref());
        make_paths_absolute(&mut profile);
        let fingerprint = fingerprint::of_workload(&profile, file.as_ref(), corpus_digest);
        Ok(Self {
            profile,
            sharding,
            file,
            corpus_digest,
            fingerprint,
            resumed: None,
        })
    }

    /// The profile of the run that `--gate` names, where the flags say nothing of the work to send.
    #[doc(hidden)]
    pub fn profile_of_gate(flags: &Overrides) -> Result<Option<Profile>, SetupError> {
        let Some(saved) = flags.lone_gate() else {
            return Ok(None);
        };
        Ok(SavedRuns::open(saved)?
            .latest_profile()
            .map(Profile::to_repeat))
    }

    /// The bench or tune that was begun in this folder, to be finished there.
    pub fn resume(folder: &Path) -> Result<Self, SetupError> {
        let refuse = |why| SetupError::new(folder.display(), format!("cannot be resumed: {why}"));
        let manifest = StoredRun::open(folder)?
            .manifest
            .filter(|manifest| manifest.kind != RunKind::Verify);
        let manifest =
            manifest.ok_or_else(|| refuse("it holds no bench or tune that had begun"))?;
        if manifest.shard != Shard::WHOLE || manifest.profile.predates_steady_state() {
            return Err(refuse(
                "it is a shard, or was measured by an earlier method",
            ));
        }

        let origin = folder.join(MANIFEST).display().to_string();
        let bench = Self::new(
            Profile {
                origin,
                ..manifest.profile.clone()
            },
            Sharding::default(),
        )?;
        if bench.fingerprint != manifest.fingerprint {
            return Err(refuse("its file or corpus has changed"));
        }

        Ok(Self {
            resumed: Some(manifest),
            ..bench
        })
    }

    /// Of a resumed run: the arguments that said which backends there are.
    pub fn backend_arguments(&self) -> &[String] {
        self.resumed
            .as_ref()
            .map_or(&[], |manifest| &manifest.arguments)
    }

    #[doc(hidden)]
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn resumes_a_tune(&self) -> bool {
        self.resumed
            .as_ref()
            .is_some_and(|manifest| manifest.kind == RunKind::Tune)
    }

    /// The backends that its profile names. Empty means all.
    pub fn backends(&self) -> &[String] {
        self.profile.backends()
    }

    /// What a run on `backends` would do, in words.
    pub fn describe(&self, backends: &[String]) -> Result<String, SetupError> {
        let chosen = self.choose(backends, |name| name)?;
        Ok(paceline_report::plan(
            &self.profile,
            self.file.as_ref(),
            &chosen,
            &self.fingerprint,
        ))
    }

    /// Writes the run into `out`. Whatever the result, the backends that it started are stopped.
    pub async fn run(
        self,
        catalog: &Catalog,
        out: &Path,
        progress: Arc<dyn Progress>,
        stop: &CancellationToken,
    ) -> Result<(), BenchError> {
        let backends = self.backends_to_measure(catalog)?;
        if let Some(file) = &self.file {
            tracing::info!("{}", file.in_one_line(&self.profile.workload));
        }

        let mut supervisor = Supervisor::new(out);
        let context = Context {
            supervisor: &mut supervisor,
            progress,
            stop,
        };
        let result = self.measure(&backends, &catalog.config, out, context).await;
        supervisor.stop().await;
        result
    }

    async fn measure(
        self,
        backends: &[Arc<Backend>],
        config: &Config,
        out: &Path,
        context: Context<'_>,
    ) -> Result<(), BenchError> {
        let (folder, earlier) = self.open(out, config)?;
        let preparing = async {
            let probed =
                drive::probe_all(backends, &self.profile, self.models(), context.supervisor)
                    .await?;
            self.prepare(probed, config, context.supervisor).await
        };
        let prepared = context.stop.run_until_cancelled(preparing).await;
        let (plan, manifest) = prepared.ok_or(BenchError::Interrupted)??;
        folder.describe(&manifest)?;

        let answer_check = plan.answer_check(&folder, &earlier.answers);
        let runner = Runner::new(plan, folder, context)
            .resuming(earlier)
            .with_forecast()
            .with_answer_check(answer_check);
        Rounds::run(runner).await
    }

    fn backends_to_measure(&self, catalog: &Catalog) -> Result<Vec<Arc<Backend>>, SetupError> {
        let whole_gateway = catalog
            .gateway_for(self.models())
            .filter(|_| self.profile.backends.is_empty());
        let backends = match whole_gateway {
            Some(gateway) => vec![gateway],
            None => self.choose(&catalog.backends, |backend| &backend.name)?,
        };
        let with_command = backends
            .iter()
            .find(|backend| !backend.config.command.is_empty());
        if let Some(backend) = with_command.filter(|_| self.sharding.shard() != Shard::WHOLE) {
            let key = format!("backends.{}.command", backend.name);
            return Err(catalog.config.error(
                &key,
                "would be run by every shard; start the engine yourself",
            ));
        }
        Ok(backends)
    }

    pub(crate) fn forecast(&self) -> Forecast {
        Forecast::new(&self.profile, self.file.as_ref())
    }

    /// Those that the rows ask for by name, if they are several and none was chosen for all.
    fn models(&self) -> &[String] {
        match &self.file {
            Some(file) if file.models.len() > 1 && self.profile.model.is_none() => &file.models,
            _ => &[],
        }
    }

    /// The run's folder, and what has been finished there.
    pub(crate) fn open(
        &self,
        out: &Path,
        config: &Config,
    ) -> Result<(Arc<Folder>, StoredRun), SetupError> {
        let Some(earlier) = &self.resumed else {
            return Ok((Arc::new(Folder::create(out)?), StoredRun::default()));
        };
        refuse_other_commands(earlier, config)?;
        let (folder, finished) = Folder::resume(out)?;
        Ok((Arc::new(folder), finished))
    }

    /// Those of `all` that the profile names, in its order.
    pub(crate) fn choose<T: Clone>(
        &self,
        all: &[T],
        name: impl Fn(&T) -> &String,
    ) -> Result<Vec<T>, SetupError> {
        if self.profile.backends.is_empty() {
            return Ok(all.to_vec());
        }

        let unknown = |wanted: &str| {
            let known: Vec<&str> = all.iter().map(|backend| name(backend).as_str()).collect();
            let problem = format!(
                "there is no backend `{wanted}`; the backends are: {}",
                known.join(", ")
            );
            self.profile.error("backends", problem)
        };
        let find = |wanted: &String| {
            let found = all.iter().find(|backend| name(backend) == wanted);
            found.cloned().ok_or_else(|| unknown(wanted))
        };
        self.profile.backends.iter().map(find).collect()
    }

    /// Settles the workload that all of these can take.
    pub(crate) async fn prepare(
        self,
        clients: Vec<Arc<BackendClient>>,
        config: &Config,
        supervisor: &mut Supervisor,
    ) -> Result<(RunPlan, Manifest), BenchError> {
        let Self {
            mut profile,
            sharding,
            file,
            corpus_digest,
            resumed,
            ..
        } = self;

        if let Some(backend) = drive::needed_to_tokenize(&clients) {
            supervisor.switch_to(backend).await?;
        }
        let limits = constraints(&clients);
        fit_agents(&mut profile, limits.context)?;
        let fingerprint = fingerprint::of_workload(&profile, file.as_ref(), corpus_digest);
        let forecast = Forecast::new(&profile, file.as_ref());
        let model_mix = model_mix(file.as_ref(), &clients);
        let workload = Workload::build(&profile, file, &limits).await?;

        // A gateway that is measured as a whole is none of its own backends.
        if clients.iter().all(|client| client.has_one_model()) {
            profile.backends = clients
                .iter()
                .map(|client| client.name().to_owned())
                .collect();
        }

        let plan = RunPlan {
            profile,
            sharding,
            clients,
            workload: Arc::new(workload),
            forecast,
            config: Arc::new(config.clone()),
        };
        let mut manifest = manifest_of(&plan, fingerprint).await;
        manifest.model_mix = model_mix;
        if let Some(earlier) = resumed {
            refuse_other_engines(&earlier, &manifest)?;
            manifest.started_at = earlier.started_at;
        }
        Ok((plan, manifest))
    }
}

fn measure_like_the_saved_run(profile: &mut Profile) -> Result<(), SetupError> {
    let Some(against) = profile.gate.as_ref().and_then(|gate| gate.against.as_ref()) else {
        return Ok(());
    };
    if let Some(saved) = SavedRuns::open(against)?.latest_profile() {
        profile.measure_like(saved);
    }
    Ok(())
}

fn read_file(profile: &mut Profile) -> Result<Option<DataFile>, SetupError> {
    let Some(path) = &profile.workload.file else {
        return Ok(None);
    };
    if profile.workload.prompt_tokens.take().is_some() {
        tracing::warn!(
            "`prompt_tokens` does not apply to a file, whose rows have their own lengths"
        );
    }
    DataFile::read(path, profile).map(Some)
}

/// A trace's sessions can take hours, so a duration is spent on a window of them.
fn choose_a_window(profile: &mut Profile, file: Option<&DataFile>) {
    let has_long_sessions = profile.workload.agent || file.is_some_and(DataFile::has_sessions);
    let load = &mut profile.load;
    let has_users = load.rate.is_empty() && load.replay.is_empty();
    if has_long_sessions && has_users && load.duration.is_some() {
        load.window.get_or_insert(true);
    }
}

fn model_mix(file: Option<&DataFile>, clients: &[Arc<BackendClient>]) -> Option<ModelMix> {
    let mix = ModelMix {
        names: file?.model_mix()?,
        is_kept: !clients.iter().any(|client| client.has_one_model()),
    };
    if !mix.is_kept {
        tracing::warn!("{}", mix.loss());
    }
    Some(mix)
}

/// So that the stored profile works from its own folder.
fn make_paths_absolute(profile: &mut Profile) {
    for path in profile.local_paths() {
        if let Ok(absolute) = std::path::absolute(&path) {
            *path = absolute;
        }
    }
}

async fn manifest_of(plan: &RunPlan, fingerprint: String) -> Manifest {
    let RunPlan {
        profile,
        clients,
        workload,
        config,
        ..
    } = plan;
    let shard = plan.sharding.shard();
    let mut clock_offset_ms = None;
    for client in clients {
        if shard != Shard::WHOLE && clock_offset_ms.is_none() {
            clock_offset_ms = drive::clock_offset_ms(&client.backend.link).await;
        }
    }

    let facts = clients.iter().map(|client| client.facts()).collect();
    let through_gateway = clients
        .iter()
        .any(|client| client.backend.config.url.is_none());
    Manifest {
        fingerprint,
        arguments: config.arguments.clone(),
        launch_digests: Some(fingerprint::of_launches(config)),
        skipped_rows: workload.skipped_rows,
        repeats_prompts: workload.repeats_prompts(profile),
        cache_use: workload.cache_use,
        mean_pause: workload.mean_pause(),
        has_recorded_sessions: workload.has_recorded_sessions,
        shard,
        clock_offset_ms,
        ..Manifest::new(RunKind::Bench, profile.clone(), facts, through_gateway)
    }
}

fn refuse_other_commands(earlier: &Manifest, config: &Config) -> Result<(), SetupError> {
    let now = fingerprint::of_launches(config);
    let Some(then) = &earlier.launch_digests else {
        if !now.is_empty() {
            tracing::warn!(
                "this run has no record of its commands, so an edit to one would go unnoticed"
            );
        }
        return Ok(());
    };

    match earlier
        .profile
        .backends
        .iter()
        .find(|&name| then.get(name) != now.get(name))
    {
        Some(name) => {
            let problem = "is not started as it was when the run began, so its rounds would be of two \
                           engines; undo the edit to its `command` or settings, or begin a new run";
            Err(config.error(&format!("backends.{name}"), problem))
        }
        None => Ok(()),
    }
}

fn refuse_other_engines(earlier: &Manifest, now: &Manifest) -> Result<(), SetupError> {
    for facts in &now.backends {
        let before = earlier
            .backends
            .iter()
            .find(|before| before.name == facts.name);
        if before.is_some_and(|before| !before.is_same_engine_as(facts)) {
            let problem = format!("`{}` is not the engine that the run began with", facts.name);
            return Err(now.profile.error("backends", problem));
        }
    }
    Ok(())
}
