//! `paceline verify`: every question, put to every backend.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use paceline_catalog::{Catalog, SetupError};
use paceline_launch::Supervisor;
use paceline_load::drive;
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
    /// How deep into a context to compare as well, if every backend has room; 0 for not at all
    #[arg(long, value_name = "TOKENS", default_value = "4096")]
    long_context: u32,
    /// Leave out the long context, the load, tools and schemas
    #[arg(long)]
    quick: bool,
    /// A saved run whose baseline's answers stand in for a baseline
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

/// A baseline's facts and answers, from an earlier run.
type Saved = (BackendFacts, Vec<AnswerLine>);

impl Verify {
    /// Writes the answers into `out`. `model` is the one to ask for, where a backend serves several.
    pub async fn run(
        &self,
        catalog: &Catalog,
        model: Option<String>,
        out: &Path,
        stop: &CancellationToken,
    ) -> Result<(), BenchError> {
        let mut profile = Profile {
            model,
            ..Profile::default()
        };
        profile.fidelity.positions = self.positions;
        profile.fidelity.max_kl = self.max_kl;
        profile.workload.file = self.file.clone();
        profile.workload.column = self.column.clone();
        profile.fetch().await?;
        let questions = self.questions(&profile)?;
        let saved = self.saved(catalog)?;
        let folder = Arc::new(Folder::create(out)?);
        let mut supervisor = Supervisor::new(out);
        let asking = self.ask_all(
            catalog,
            profile,
            (questions, saved),
            folder,
            &mut supervisor,
        );
        let result = stop
            .run_until_cancelled(asking)
            .await
            .unwrap_or(Err(BenchError::Interrupted));
        supervisor.stop().await;
        result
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

    fn saved(&self, catalog: &Catalog) -> Result<Option<Saved>, SetupError> {
        let Some(path) = &self.reference else {
            return Ok(None);
        };
        let StoredRun {
            manifest,
            mut answers,
            ..
        } = StoredRun::open(path)?;
        let baseline = manifest.and_then(|manifest| manifest.backends.into_iter().next());
        answers.retain(|line| {
            baseline
                .as_ref()
                .is_some_and(|facts| facts.name == line.backend)
        });
        let no_answers = || {
            SetupError::new(
                path.display(),
                "holds no baseline's answers; `paceline verify --out` saves them",
            )
        };
        let mut facts = baseline
            .filter(|_| !answers.is_empty())
            .ok_or_else(no_answers)?;
        if catalog
            .backends
            .iter()
            .any(|backend| backend.name == facts.name)
        {
            facts.name += "@reference";
            answers
                .iter_mut()
                .for_each(|line| line.backend.clone_from(&facts.name));
        }
        Ok(Some((facts, answers)))
    }

    async fn ask_all(
        &self,
        catalog: &Catalog,
        mut profile: Profile,
        (questions, saved): (Vec<Question>, Option<Saved>),
        folder: Arc<Folder>,
        supervisor: &mut Supervisor,
    ) -> Result<(), BenchError> {
        let clients = drive::probe_all(&catalog.backends, &profile, &[], supervisor).await?;
        let earlier = saved.iter().map(|(facts, _)| facts.clone());
        let facts: Vec<_> = earlier
            .chain(clients.iter().map(|client| client.facts()))
            .collect();
        let context = facts
            .iter()
            .map(|facts| facts.context.unwrap_or(SHORTEST_CONTEXT))
            .min()
            .unwrap_or(0);
        profile.backends = facts.iter().map(|facts| facts.name.clone()).collect();
        let through_gateway = catalog
            .backends
            .iter()
            .any(|backend| backend.config.url.is_none());
        let arguments = catalog.config.arguments.clone();
        folder.describe(&Manifest {
            arguments,
            ..Manifest::new(RunKind::Verify, profile, facts, through_gateway)
        })?;
        let scope = Scope {
            questions,
            positions: self.positions as usize,
            has_chat: true,
            long_context: Some(self.long_context.min(context.saturating_sub(ROOM)))
                .filter(|&tokens| tokens > ROOM && !self.quick),
            is_thorough: !self.quick,
            has_embeddings: true,
        };
        let mut answer_check = AnswerCheck::new(scope, folder);
        let mut others = clients.iter();
        if let Some((facts, answers)) = saved {
            answer_check.adopt(&answers, facts.vocabulary)?;
        } else if let Some(baseline) = others.next() {
            supervisor.switch_to(&baseline.backend).await?;
            answer_check
                .ask_baseline(
                    &baseline.greedy_client(&catalog.config),
                    baseline.tokenizer(&clients),
                )
                .await?;
        }
        for other in others {
            supervisor.switch_to(&other.backend).await?;
            answer_check
                .ask_other(&other.greedy_client(&catalog.config))
                .await?;
        }
        Ok(())
    }
}
