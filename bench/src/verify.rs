//! `paceline verify`: every question, put to every backend.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use paceline_catalog::{Catalog, Config, SetupError};
use paceline_launch::Supervisor;
use paceline_load::drive::{self, BackendClient};
use paceline_load::fidelity::{AnswerCheck, Question, Scope};
use paceline_run::BenchError;
use paceline_run::profile::{MAX_POSITIONS, Profile};
use paceline_run::store::{AnswerLine, BackendFacts, Folder, Manifest, RunKind, StoredRun};
use paceline_workload::DataFile;
use tokio_util::sync::CancellationToken;

/// Taken for a backend that does not tell its own.
const SHORTEST_CONTEXT: u32 = 2048;
/// Left free after the long text, for the question and the answer.
const ROOM: u32 = 96;

#[derive(clap::Args, Clone, Debug)]
pub struct Verify {
    /// Your own prompts, in any form that the bench reads [default: a built-in set]
    #[arg(long, conflicts_with = "reference")]
    file: Option<PathBuf>,
    /// The file's column that holds the prompt [default: the usual names]
    #[arg(long, value_name = "NAME", requires = "file")]
    column: Option<String>,
    /// How many token positions to compare
    #[arg(long, value_name = "N", default_value = "512", conflicts_with = "reference",
        value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_POSITIONS)))]
    positions: u32,
    /// Also compare answers after this many tokens of context, as far as every backend has room; 0 skips that
    #[arg(long, value_name = "TOKENS", default_value = "4096")]
    long_context: u32,
    /// Compare only completions and chats, and skip the long context, the load, tools and schemas
    #[arg(long)]
    quick: bool,
    /// Compare every backend with the answers that an earlier run saved from its baseline
    #[arg(long, value_name = "DIR")]
    reference: Option<PathBuf>,
    /// Exit with 1 if any part's KL divergence is above this or could not be measured, or if a part has a fault
    #[arg(long, value_name = "NATS", value_parser = parse_nats)]
    max_kl: Option<f64>,
}

pub(crate) fn parse_nats(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|nats: &f64| nats.is_finite() && *nats >= 0.0)
        .ok_or("must be a number, 0 or more")
}

/// The baseline of an earlier run, which `--reference` names.
struct SavedBaseline {
    facts: BackendFacts,
    answers: Vec<AnswerLine>,
}

impl Verify {
    /// Writes the answers into `out`. `model` is the one to ask for, where a backend serves several.
    pub async fn run(
        &self,
        catalog: &Catalog,
        model: Option<String>,
        out: &Path,
        stop: &CancellationToken,
    ) -> Result<(), BenchError> {
        let profile = self.profile(model);
        profile.fetch().await?;
        let questions = self.questions(&profile)?;
        let saved = self.saved_baseline(catalog)?;
        let folder = Arc::new(Folder::create(out)?);

        let mut supervisor = Supervisor::new(out);
        let asking = async {
            let clients =
                drive::probe_all(&catalog.backends, &profile, &[], &mut supervisor).await?;
            let manifest = Manifest {
                verify_flags: self.flags(),
                ..manifest_of(profile, catalog, saved.as_ref(), &clients)
            };
            folder.describe(&manifest)?;

            let check = AnswerCheck::new(self.scope(questions, &manifest.backends), folder);
            ask_all(check, saved, &clients, &catalog.config, &mut supervisor).await
        };
        let result = stop.run_until_cancelled(asking).await;
        supervisor.stop().await;
        result.ok_or(BenchError::Interrupted)?
    }

    /// What asks for this again, from any folder.
    fn flags(&self) -> Vec<String> {
        let from_anywhere = |path: &PathBuf| {
            let absolute = path.canonicalize().unwrap_or_else(|_| path.clone());
            absolute.display().to_string()
        };
        let positions = self.reference.is_none().then_some(self.positions);
        let long_context = (!self.quick).then_some(self.long_context);
        let with_values = [
            ("--file", self.file.as_ref().map(from_anywhere)),
            ("--column", self.column.clone()),
            ("--reference", self.reference.as_ref().map(from_anywhere)),
            ("--positions", positions.map(|count| count.to_string())),
            (
                "--long-context",
                long_context.map(|tokens| tokens.to_string()),
            ),
            ("--max-kl", self.max_kl.map(|nats| nats.to_string())),
        ];
        let given = with_values
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
        let quick = self.quick.then(|| "--quick".to_owned());
        given.flatten().chain(quick).collect()
    }

    fn profile(&self, model: Option<String>) -> Profile {
        let mut profile = Profile {
            model,
            ..Profile::default()
        };
        profile.fidelity.positions = self.positions;
        profile.fidelity.max_kl = self.max_kl;
        profile.workload.file = self.file.clone();
        profile.workload.column = self.column.clone();
        profile
    }

    fn questions(&self, profile: &Profile) -> Result<Vec<Question>, SetupError> {
        let Some(path) = &self.file else {
            return Ok(Question::built_in());
        };

        let questions = Question::from_file(
            DataFile::read(path, profile)?
                .openings()
                .take(self.positions as usize),
        );
        if questions.is_empty() {
            return Err(SetupError::new(
                path.display(),
                "holds only lengths, and no prompt to ask",
            ));
        }
        Ok(questions)
    }

    fn saved_baseline(&self, catalog: &Catalog) -> Result<Option<SavedBaseline>, SetupError> {
        let Some(path) = &self.reference else {
            return Ok(None);
        };

        let no_answers = || {
            let problem = "holds no baseline's answers; `paceline verify --out` saves them";
            SetupError::new(path.display(), problem)
        };

        let StoredRun {
            manifest,
            mut answers,
            ..
        } = StoredRun::open(path)?;
        let baseline = manifest.and_then(|manifest| manifest.backends.into_iter().next());
        let mut facts = baseline.ok_or_else(no_answers)?;
        answers.retain(|line| line.backend == facts.name);
        if answers.is_empty() {
            return Err(no_answers());
        }

        let is_name_taken = catalog
            .backends
            .iter()
            .any(|backend| backend.name == facts.name);
        if is_name_taken {
            facts.name += "@reference";
            for line in &mut answers {
                line.backend.clone_from(&facts.name);
            }
        }
        Ok(Some(SavedBaseline { facts, answers }))
    }

    fn scope(&self, questions: Vec<Question>, backends: &[BackendFacts]) -> Scope {
        let contexts = backends
            .iter()
            .map(|facts| facts.context.unwrap_or(SHORTEST_CONTEXT));
        let longest_text = contexts.min().unwrap_or(0).saturating_sub(ROOM);
        let long_context = self.long_context.min(longest_text);
        Scope {
            questions,
            positions: self.positions as usize,
            has_chat: true,
            long_context: (long_context > ROOM && !self.quick).then_some(long_context),
            is_thorough: !self.quick,
            has_embeddings: true,
        }
    }
}

fn manifest_of(
    mut profile: Profile,
    catalog: &Catalog,
    saved: Option<&SavedBaseline>,
    clients: &[Arc<BackendClient>],
) -> Manifest {
    let mut backends: Vec<BackendFacts> = clients.iter().map(|client| client.facts()).collect();
    if let Some(saved) = saved {
        backends.insert(0, saved.facts.clone());
    }
    profile.backends = backends.iter().map(|facts| facts.name.clone()).collect();

    let through_gateway = catalog
        .backends
        .iter()
        .any(|backend| backend.config.url.is_none());
    Manifest {
        arguments: catalog.config.arguments.clone(),
        ..Manifest::new(RunKind::Verify, profile, backends, through_gateway)
    }
}

/// The first backend is the baseline, unless a saved one stands in for it.
async fn ask_all(
    mut check: AnswerCheck,
    saved: Option<SavedBaseline>,
    clients: &[Arc<BackendClient>],
    config: &Config,
    supervisor: &mut Supervisor,
) -> Result<(), BenchError> {
    let mut others = clients.iter();
    if let Some(saved) = saved {
        check.adopt(&saved.answers, saved.facts.vocabulary)?;
    } else if let Some(baseline) = others.next() {
        supervisor.switch_to(&baseline.backend).await?;
        let tokenizer = baseline.tokenizer(clients);
        check
            .ask_baseline(&baseline.greedy_client(config), tokenizer)
            .await?;
    }

    for other in others {
        supervisor.switch_to(&other.backend).await?;
        check.ask_other(&other.greedy_client(config)).await?;
    }
    Ok(())
}
