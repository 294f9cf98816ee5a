//! Sets a run up: reads its file, meets its backends, and writes down what it is about to do.

use std::path::Path;
use std::sync::Arc;

use paceline_catalog::{Catalog, Config, HubFile, SetupError};
use paceline_launch::Supervisor;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use crate::analysis::SavedRuns;
use crate::drive::{self, Contender, Context, Rounds, RunPlan, Runner, Sharding, constraints};
use crate::store::{BackendFacts, Folder, Job, MANIFEST, Manifest, Shard, StoredRun};
use crate::workload::{DataFile, Workload, read_corpus};
use crate::{BenchError, Profile, Progress, report};

/// A profile that has been checked, with its file read. No backend has been reached yet.
pub struct Bench {
    pub(crate) profile: Profile,
    sharding: Sharding,
    file: Option<DataFile>,
    corpus_digest: Option<u64>,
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
        if let Some(against) = profile.gate.as_mut().and_then(|gate| gate.against.as_mut()) {
            let saved = SavedRuns::open(against)?;
            *against = std::path::absolute(&against).unwrap_or_default();
            if let Some(saved) = saved.latest_profile() {
                profile.measure_like(saved);
            }
        }
        profile.load.steady.get_or_insert(true);
        let corpus_digest = read_corpus(&profile.workload)?.map(|text| xxh3_64(text.as_bytes()));
        // So that the stored profile works from its own folder.
        if let Some(path) = profile.workload.corpus_file() {
            profile.workload.corpus = std::path::absolute(path).ok();
        }
        let Some(path) = profile.workload.file.clone() else {
            return Ok(Self {
                profile,
                sharding,
                file: None,
                corpus_digest,
                resumed: None,
            });
        };
        if profile.workload.prompt_tokens.take().is_some() {
            tracing::warn!(
                "`prompt_tokens` does not apply to a file, whose rows have their own lengths"
            );
        }
        let file = DataFile::read(&path, &profile)?;
        if !HubFile::names_one(&path) {
            profile.workload.file = std::path::absolute(path).ok();
        }
        Ok(Self {
            profile,
            sharding,
            file: Some(file),
            corpus_digest,
            resumed: None,
        })
    }

    /// The bench or tune that was begun in this folder, to be finished there.
    pub fn resume(folder: &Path) -> Result<Self, SetupError> {
        let refuse = |why| SetupError::new(folder.display(), format!("cannot be resumed: {why}"));
        let manifest = StoredRun::open(folder)?
            .manifest
            .filter(|manifest| manifest.job != Job::Verify);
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
        if bench.fingerprint() != manifest.fingerprint {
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

    pub fn resumes_a_tune(&self) -> bool {
        self.resumed
            .as_ref()
            .is_some_and(|manifest| manifest.job == Job::Tune)
    }

    /// The backends that its profile names. Empty means all.
    pub fn backends(&self) -> &[String] {
        self.profile.backends()
    }

    /// What a run on `backends` would do, in words.
    pub fn describe(&self, backends: &[String]) -> Result<String, SetupError> {
        let chosen = self.choose(backends, |name| name)?;
        Ok(report::plan(
            &self.profile,
            self.file.as_ref(),
            &chosen,
            &self.fingerprint(),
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
        let mut backends = self.choose(&catalog.backends, |backend| &backend.name)?;
        self.file
            .iter()
            .for_each(|file| tracing::info!("{}", file.in_one_line(&self.profile.workload)));
        if let Some(gateway) = catalog
            .gateway_for(self.models())
            .filter(|_| self.profile.backends.is_empty())
        {
            backends = vec![gateway];
        }
        if self.sharding.shard() != Shard::WHOLE
            && let Some(managed) = backends.iter().find(|it| !it.config.command.is_empty())
        {
            let key = format!("backends.{}.command", managed.name);
            return Err(catalog
                .config
                .error(
                    &key,
                    "would be run by every shard; start the engine yourself",
                )
                .into());
        }
        let (folder, earlier) = self.open(out)?;
        let mut supervisor = Supervisor::new(out);
        let running = async {
            let preparing = async {
                let contenders =
                    drive::probe_all(&backends, &self.profile, self.models(), &mut supervisor)
                        .await?;
                self.prepare(contenders, &catalog.config, &mut supervisor)
                    .await
            };
            let (plan, manifest) = stop
                .run_until_cancelled(preparing)
                .await
                .ok_or(BenchError::Interrupted)??;
            folder.describe(&manifest)?;
            let answer_check = plan.answer_check(&folder, &earlier.answers);
            let context = Context {
                supervisor: &mut supervisor,
                progress,
                stop,
            };
            let runner = Runner::new(plan, folder, context)
                .resuming(earlier)
                .with_answer_check(answer_check);
            Rounds::run(runner).await
        };
        let result = running.await;
        supervisor.stop().await;
        result
    }

    /// Those that the rows ask for by name, if they are several and none was chosen for all.
    fn models(&self) -> &[String] {
        self.file
            .as_ref()
            .map(|file| &file.models[..])
            .filter(|models| models.len() > 1 && self.profile.model.is_none())
            .unwrap_or_default()
    }

    /// The run's folder, and what has been finished there.
    pub(crate) fn open(&self, out: &Path) -> Result<(Arc<Folder>, StoredRun), SetupError> {
        let (folder, earlier) = match self.resumed {
            Some(_) => Folder::resume(out)?,
            None => (Folder::create(out)?, StoredRun::default()),
        };
        Ok((Arc::new(folder), earlier))
    }

    pub(crate) fn choose<T: Clone>(
        &self,
        all: &[T],
        name: impl Fn(&T) -> &String,
    ) -> Result<Vec<T>, SetupError> {
        if self.profile.backends.is_empty() {
            return Ok(all.to_vec());
        }
        let known = || {
            all.iter()
                .map(|backend| name(backend).as_str())
                .collect::<Vec<_>>()
                .join(", ")
        };
        let find = |wanted: &String| {
            let unknown = || {
                self.profile.error(
                    "backends",
                    format!(
                        "there is no backend `{wanted}`; the backends are: {}",
                        known()
                    ),
                )
            };
            all.iter()
                .find(|backend| name(backend) == wanted)
                .cloned()
                .ok_or_else(unknown)
        };
        self.profile.backends.iter().map(find).collect()
    }

    /// Leaves out the seed and the steps of a sweep: other prompts of the same kind are the same
    /// work, and loads are matched one by one.
    fn fingerprint(&self) -> String {
        let (workload, load) = (&self.profile.workload, &self.profile.load);
        let lengths = self
            .file
            .is_none()
            .then(|| (workload.prompt_lengths(), workload.output_lengths()));
        let file = self.file.as_ref().map(|file| {
            (
                file.digest,
                &workload.output_tokens,
                workload.endpoint,
                workload.cache.unwrap_or(false),
            )
        });
        let prefixes = (
            workload.prefix_tokens,
            workload.prefix_hit_rate.unwrap_or(1.0),
            workload.prefix_groups.map_or(1, u64::from),
        );
        let shape = (
            workload.default_endpoint().path(),
            workload.turn_count(),
            workload.think_time,
            &workload.extra,
        );
        let schedule = (
            load.arrivals,
            load.burstiness,
            self.profile.base_requests(),
            load.duration,
            load.cancel,
            load.cancel_after,
        );
        let mut text =
            serde_json::to_vec(&(lengths, file, prefixes, shape, schedule)).unwrap_or_default();
        // Only where they are set, so that stored fingerprints still match.
        if self.corpus_digest.is_some() || workload.images.is_some() || workload.batch_size() > 1 {
            text.extend(
                serde_json::to_vec(&(self.corpus_digest, workload.images, workload.batch_size()))
                    .unwrap_or_default(),
            );
        }
        format!("{:016x}", xxh3_64(&text))
    }

    /// Settles the workload that all of these can take.
    pub(crate) async fn prepare(
        self,
        contenders: Vec<Arc<Contender>>,
        config: &Config,
        supervisor: &mut Supervisor,
    ) -> Result<(RunPlan, Manifest), BenchError> {
        let (fingerprint, backends) = (
            self.fingerprint(),
            Vec::from_iter(contenders.iter().map(|it| &it.backend)),
        );
        let Self {
            mut profile,
            sharding,
            file,
            resumed,
            ..
        } = self;
        let (constraints, tokenizing) = constraints(&contenders);
        if let Some(tokenizing) = tokenizing
            .map(|position| backends[position])
            .filter(|backend| !backend.config.command.is_empty())
        {
            supervisor.switch_to(tokenizing).await?;
        }
        let workload = Workload::build(&profile, file, &constraints).await?;
        // A gateway that is measured as a whole is none of its own backends.
        if contenders.iter().all(|contender| contender.has_one_model()) {
            profile.backends = backends
                .iter()
                .map(|backend| backend.name.clone())
                .collect();
        }
        let (shard, mut clock_offset_ms) = (sharding.shard(), None);
        for backend in &backends {
            if shard != Shard::WHOLE && clock_offset_ms.is_none() {
                clock_offset_ms = drive::clock_offset_ms(&backend.link).await;
            }
        }
        let facts = contenders
            .iter()
            .map(|contender| contender.facts())
            .collect();
        let through_gateway = backends.iter().any(|backend| backend.config.url.is_none());
        let mut manifest = Manifest {
            fingerprint,
            arguments: config.arguments.clone(),
            skipped_rows: workload.skipped_rows,
            repeats_prompts: workload.repeats_prompts(&profile),
            cache_use: workload.cache_use,
            mean_pause: workload.mean_pause(),
            shard,
            clock_offset_ms,
            ..Manifest::new(Job::Bench, profile.clone(), facts, through_gateway)
        };
        if let Some(earlier) = resumed {
            let engine = |facts: &BackendFacts| {
                (
                    facts.engine.clone(),
                    facts.version.clone(),
                    facts.upstream_model.clone(),
                    facts.reported.clone(),
                )
            };
            let has_changed = |now: &&BackendFacts| {
                earlier
                    .backends
                    .iter()
                    .any(|then| then.name == now.name && engine(then) != engine(now))
            };
            if let Some(changed) = manifest.backends.iter().find(has_changed) {
                let problem = format!(
                    "`{}` is not the engine that the run began with",
                    changed.name
                );
                return Err(profile.error("backends", problem).into());
            }
            manifest.started_at = earlier.started_at;
        }
        let (workload, config) = (Arc::new(workload), Arc::new(config.clone()));
        Ok((
            RunPlan {
                profile,
                sharding,
                contenders,
                workload,
                config,
            },
            manifest,
        ))
    }
}
