//! Puts the same questions to each backend, the baseline first.

use std::sync::Arc;

use futures::{StreamExt, stream};
use paceline_analysis::Task;
use paceline_catalog::Tokenizer;
use paceline_protocol::PromptForm;
use paceline_run::BenchError;
use paceline_run::store::{ANSWERS, Answer, AnswerLine, Folder, Reference, Suite};

use super::client::GreedyClient;
use super::follow::follow;
use super::prompts::Question;
use super::recorder::Recorder;
use super::reference::Baseline;

/// Positions of one prompt move together, so they are spread over at least this many prompts, this many each.
const SPREAD: usize = 16;
/// The requests at once that make a load.
const REQUESTS_UNDER_LOAD: usize = 8;
const EMBEDDED_TEXTS: usize = 16;
/// Engines pad a vocabulary by a few hundred ids.
const VOCABULARY_PADDING: u32 = 1024;

/// What is asked.
#[derive(Clone)]
pub struct Scope {
    pub questions: Vec<Question>,
    /// 0 for a model that does not generate.
    pub positions: usize,
    /// Also through each engine's chat route.
    pub has_chat: bool,
    /// The length of the long text, if there is to be one.
    pub long_context: Option<u32>,
    /// Also under load, and with tools and schemas.
    pub is_thorough: bool,
    pub has_embeddings: bool,
}

pub struct AnswerCheck {
    scope: Scope,
    folder: Arc<Folder>,
    references: Vec<Reference>,
    /// The size of the baseline's.
    vocabulary: Option<u32>,
    has_baseline: bool,
}

impl AnswerCheck {
    pub fn new(scope: Scope, folder: Arc<Folder>) -> Self {
        Self {
            scope,
            folder,
            references: Vec::new(),
            vocabulary: None,
            has_baseline: false,
        }
    }

    /// Takes the baseline's answers from lines that the folder has already.
    pub(crate) fn remember(&mut self, lines: &[AnswerLine], vocabulary: Option<u32>) {
        self.vocabulary = vocabulary;
        self.has_baseline = lines.iter().any(AnswerLine::is_baseline);
        for line in lines {
            if let Answer::Reference(reference) = &line.answer {
                self.references.push(reference.clone());
            }
        }
    }

    /// Takes a saved baseline's answers in place of asking it.
    pub fn adopt(
        &mut self,
        lines: &[AnswerLine],
        vocabulary: Option<u32>,
    ) -> Result<(), BenchError> {
        self.remember(lines, vocabulary);
        self.scope.has_embeddings = lines
            .iter()
            .any(|line| matches!(line.answer, Answer::Embeddings { .. }));
        lines
            .iter()
            .try_for_each(|line| self.folder.append(ANSWERS, line))
    }

    pub fn has_baseline(&self) -> bool {
        self.has_baseline
    }

    pub async fn ask_baseline(
        &mut self,
        client: &GreedyClient,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(), BenchError> {
        tracing::info!(backend = client.backend(), "recording answers");
        let folder = self.folder.clone();
        let mut recorder = Recorder::new(client.backend(), &folder);
        let baseline = Baseline { client, tokenizer };
        let Scope {
            questions,
            positions,
            ..
        } = &self.scope;

        let mut references = Vec::new();
        if client.form() != PromptForm::Chat {
            references = take_down(
                &baseline,
                &mut recorder,
                Suite::Plain,
                questions,
                *positions,
            )
            .await?;
        }

        let has_plain = !references.is_empty();
        if self.scope.has_chat || !has_plain {
            references.extend(
                take_down(&baseline, &mut recorder, Suite::Chat, questions, *positions).await?,
            );
        }
        if let Some(tokens) = self.scope.long_context.filter(|_| has_plain) {
            let questions = Question::after_long_text(tokens, tokenizer).await;
            let positions = questions.len() * SPREAD;
            references.extend(
                take_down(
                    &baseline,
                    &mut recorder,
                    Suite::LongContext,
                    &questions,
                    positions,
                )
                .await?,
            );
        }

        self.references = references;
        self.vocabulary = client.vocabulary();
        self.ask_tasks(client, &mut recorder).await?;
        self.scope.has_embeddings = self.ask_embeddings(client, &mut recorder).await?;
        self.has_baseline = self.scope.has_embeddings || !self.references.is_empty();
        Ok(())
    }

    pub async fn ask_other(&self, client: &GreedyClient) -> Result<(), BenchError> {
        tracing::info!(backend = client.backend(), "comparing answers");
        let mut recorder = Recorder::new(client.backend(), &self.folder);
        let takes_prompts = client.form() != PromptForm::Chat;
        let suites = [
            (Suite::Plain, takes_prompts),
            (Suite::Chat, true),
            (Suite::LongContext, takes_prompts && self.scope.is_thorough),
            (Suite::UnderLoad, takes_prompts && self.scope.is_thorough),
        ];

        for (suite, is_wanted) in suites {
            if is_wanted {
                self.follow_suite(client, &mut recorder, suite).await?;
            }
        }
        self.ask_tasks(client, &mut recorder).await?;
        self.ask_embeddings(client, &mut recorder).await?;
        Ok(())
    }

    async fn follow_suite(
        &self,
        client: &GreedyClient,
        recorder: &mut Recorder<'_>,
        suite: Suite,
    ) -> Result<(), BenchError> {
        let (source, at_once) = match suite {
            Suite::UnderLoad => (Suite::Plain, REQUESTS_UNDER_LOAD),
            _ => (suite, 1),
        };
        let sizes = client.vocabulary().zip(self.vocabulary);
        let shares_ids =
            sizes.is_none_or(|(own, baseline)| own.abs_diff(baseline) <= VOCABULARY_PADDING);

        let references = self
            .references
            .iter()
            .filter(|reference| reference.suite == source);
        let walks: Vec<_> = references
            .map(|reference| follow(client, reference, suite, shares_ids))
            .collect();
        let mut results = stream::iter(walks).buffer_unordered(at_once);
        recorder.begin_suite();
        while recorder.may_go_on()
            && let Some(result) = results.next().await
        {
            if let Some(followed) = recorder.accept(suite, result)? {
                recorder.write(Answer::Choices(followed))?;
            }
        }
        Ok(())
    }

    async fn ask_tasks(
        &self,
        client: &GreedyClient,
        recorder: &mut Recorder<'_>,
    ) -> Result<(), BenchError> {
        if !self.scope.is_thorough || self.references.is_empty() {
            return Ok(());
        }
        for task in Task::all() {
            if !recorder.is_lost
                && let Some(answer) = recorder.accept(task.suite, client.do_task(&task).await)?
            {
                recorder.write(answer)?;
            }
        }
        Ok(())
    }

    /// Returns whether it gave any. They are always of the built-in texts, which a saved baseline was given too.
    async fn ask_embeddings(
        &self,
        client: &GreedyClient,
        recorder: &mut Recorder<'_>,
    ) -> Result<bool, BenchError> {
        if !self.scope.has_embeddings || recorder.is_lost {
            return Ok(false);
        }
        let mut vectors = Vec::new();
        for question in Question::built_in().iter().take(EMBEDDED_TEXTS) {
            let result = client.embed(&question.plain_text()).await;
            let Some(vector) = recorder.accept(Suite::Embeddings, result)? else {
                return Ok(false);
            };
            vectors.push(vector);
        }
        recorder.write(Answer::Embeddings { vectors })?;
        Ok(true)
    }
}

/// Records the baseline's continuations, of `positions` tokens in all.
async fn take_down(
    baseline: &Baseline<'_>,
    recorder: &mut Recorder<'_>,
    suite: Suite,
    questions: &[Question],
    positions: usize,
) -> Result<Vec<Reference>, BenchError> {
    let even_share = positions.div_ceil(questions.len().max(1));
    let usual = even_share.max(positions.div_ceil(SPREAD).min(SPREAD));
    let mut references = Vec::new();
    let mut left = positions;
    recorder.begin_suite();
    for (number, question) in questions.iter().enumerate() {
        if left == 0 || !recorder.may_go_on() {
            break;
        }
        // Later prompts make up for those that the model ended early.
        let share_of_the_rest = left.div_ceil(questions.len() - number);
        let wanted = share_of_the_rest.clamp(usual, 2 * usual).min(left);
        let result = baseline.record(suite, number, question, wanted).await;
        if let Some(reference) = recorder.accept(suite, result)?.flatten() {
            left -= reference.choices.len();
            recorder.write(Answer::Reference(reference.clone()))?;
            references.push(reference);
        }
    }
    Ok(references)
}
