//! Puts the same questions to each backend, the baseline first, and writes down the answers.

use std::sync::Arc;

use futures::{StreamExt, stream};
use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, Endpoint, ErrorKind, PromptForm};
use serde_json::json;

use super::prompts::Question;
use super::subject::Subject;
use super::{compare, reference, tasks};
use crate::BenchError;
use crate::store::{ANSWERS, Answer, AnswerLine, FORMAT, Folder, Reference, Suite};

/// Positions of one prompt move together, so they are spread over at least this many, this many each.
const SPREAD: usize = 16;
/// The requests at once that make a load.
const LOAD: usize = 8;
/// A suite ends at this many failures in a row.
const MAX_FAILURES: usize = 3;
const EMBEDDED_TEXTS: usize = 16;

/// What is asked.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) questions: Vec<Question>,
    /// 0 for a model that does not generate.
    pub(crate) positions: usize,
    /// Also through chat, for a backend that takes nothing else.
    pub(crate) has_chat: bool,
    /// The length of the long text, if there is to be one.
    pub(crate) long_context: Option<u32>,
    /// Also under load, and with tools and schemas.
    pub(crate) is_thorough: bool,
    pub(crate) has_embeddings: bool,
}

pub(crate) struct Exam {
    scope: Scope,
    folder: Arc<Folder>,
    references: Vec<Reference>,
    vocabulary: Option<u32>,
    has_baseline: bool,
}

/// One backend's sitting.
struct Sitting<'a> {
    subject: &'a Subject,
    folder: &'a Folder,
    /// It has stopped answering, so nothing more is asked.
    is_lost: bool,
    failures_in_a_row: usize,
}

impl Exam {
    pub(crate) fn new(scope: Scope, folder: Arc<Folder>) -> Self {
        Self {
            scope,
            folder,
            references: Vec::new(),
            vocabulary: None,
            has_baseline: false,
        }
    }

    /// For a job that is resumed, whose folder has these lines already.
    pub(crate) fn remembering(mut self, lines: &[AnswerLine], vocabulary: Option<u32>) -> Self {
        self.references
            .extend(lines.iter().filter_map(|line| match &line.answer {
                Answer::Reference(reference) => Some(reference.clone()),
                _ => None,
            }));
        Self {
            vocabulary,
            has_baseline: lines.iter().any(AnswerLine::is_baseline),
            ..self
        }
    }

    pub(crate) fn has_baseline(&self) -> bool {
        self.has_baseline
    }

    /// Takes a saved baseline's answers in place of asking it.
    pub(crate) fn adopt(
        &mut self,
        lines: impl Iterator<Item = AnswerLine>,
        vocabulary: Option<u32>,
    ) -> Result<(), BenchError> {
        self.vocabulary = vocabulary;
        self.scope.has_embeddings = false;
        for line in lines {
            self.folder.append(ANSWERS, &line)?;
            match line.answer {
                Answer::Reference(reference) => self.references.push(reference),
                Answer::Embeddings { .. } => self.scope.has_embeddings = true,
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) async fn ask_baseline(
        &mut self,
        subject: &Subject,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(), BenchError> {
        tracing::info!(backend = subject.backend(), "asking the baseline");
        self.vocabulary = subject.served.known_details().vocabulary;
        let (
            folder,
            Scope {
                questions,
                positions,
                has_chat,
                long_context,
                ..
            },
        ) = (self.folder.clone(), self.scope.clone());
        let mut sitting = Sitting::new(subject, &folder);
        if subject.form() != PromptForm::Chat {
            self.take_down(&mut sitting, tokenizer, Suite::Plain, &questions, positions)
                .await?;
        }
        let has_plain = !self.references.is_empty();
        if has_chat || !has_plain {
            self.take_down(&mut sitting, tokenizer, Suite::Chat, &questions, positions)
                .await?;
        }
        if let Some(tokens) = long_context.filter(|_| has_plain) {
            let questions = Question::after_long_text(tokens, tokenizer).await;
            self.take_down(
                &mut sitting,
                tokenizer,
                Suite::LongContext,
                &questions,
                questions.len() * SPREAD,
            )
            .await?;
        }
        self.scope.has_embeddings = self.ask_the_rest(&mut sitting).await?;
        self.has_baseline = self.scope.has_embeddings || !self.references.is_empty();
        Ok(())
    }

    pub(crate) async fn ask_other(&self, subject: &Subject) -> Result<(), BenchError> {
        tracing::info!(backend = subject.backend(), "comparing answers");
        let of = |suite| {
            Vec::from_iter(
                self.references
                    .iter()
                    .filter(|reference| reference.suite == suite),
            )
        };
        let (mut sitting, plain) = (Sitting::new(subject, &self.folder), of(Suite::Plain));
        if subject.form() == PromptForm::Chat || plain.is_empty() {
            self.follow(&mut sitting, Suite::Chat, &of(Suite::Chat), 1)
                .await?;
        } else {
            self.follow(&mut sitting, Suite::Plain, &plain, 1).await?;
            if self.scope.is_thorough {
                self.follow(&mut sitting, Suite::LongContext, &of(Suite::LongContext), 1)
                    .await?;
                self.follow(&mut sitting, Suite::UnderLoad, &plain, LOAD)
                    .await?;
            }
        }
        self.ask_the_rest(&mut sitting).await.map(drop)
    }

    async fn take_down(
        &mut self,
        sitting: &mut Sitting<'_>,
        tokenizer: Option<&Tokenizer>,
        suite: Suite,
        questions: &[Question],
        positions: usize,
    ) -> Result<(), BenchError> {
        let each = positions
            .div_ceil(questions.len().max(1))
            .max(positions.div_ceil(SPREAD).min(SPREAD));
        let mut left = positions;
        sitting.failures_in_a_row = 0;
        for (number, question) in questions.iter().enumerate() {
            if left == 0 || !sitting.goes_on() {
                break;
            }
            // Later prompts make up for those that the model ended early.
            let wanted = each
                .max(left.div_ceil(questions.len() - number))
                .min(2 * each)
                .min(left);
            let recorded = reference::record(
                sitting.subject,
                tokenizer,
                (suite, number),
                question,
                wanted,
            )
            .await;
            if let Some(reference) = sitting
                .judge(suite, recorded)?
                .flatten()
                .filter(|it| !it.choices.is_empty())
            {
                left -= reference.choices.len();
                sitting.write(Answer::Reference(reference.clone()))?;
                self.references.push(reference);
            }
        }
        Ok(())
    }

    async fn follow(
        &self,
        sitting: &mut Sitting<'_>,
        suite: Suite,
        references: &[&Reference],
        at_once: usize,
    ) -> Result<(), BenchError> {
        let (subject, own) = (
            sitting.subject,
            sitting.subject.served.known_details().vocabulary,
        );
        // Engines pad a vocabulary by a few hundred ids.
        let shares_ids = own
            .zip(self.vocabulary)
            .is_none_or(|(own, baseline)| own.abs_diff(baseline) <= 1024);
        let asking = references.iter().map(|reference| async move {
            (
                reference.prompt,
                compare::follow(subject, reference, shares_ids).await,
            )
        });
        let mut answers = stream::iter(Vec::from_iter(asking)).buffer_unordered(at_once);
        sitting.failures_in_a_row = 0;
        while sitting.goes_on()
            && let Some((prompt, choices)) = answers.next().await
        {
            if let Some(choices) = sitting.judge(suite, choices)? {
                sitting.write(Answer::Choices {
                    suite,
                    prompt,
                    choices,
                })?;
            }
        }
        Ok(())
    }

    /// What every backend is asked alike. Returns whether it gave embeddings.
    async fn ask_the_rest(&self, sitting: &mut Sitting<'_>) -> Result<bool, BenchError> {
        let generates = self.scope.is_thorough && !self.references.is_empty();
        for task in tasks::all().into_iter().filter(|_| generates) {
            if !sitting.is_lost {
                let reply = sitting.subject.ask(Endpoint::Chat, task.request()).await;
                if let Some(reply) = sitting.judge(task.suite, reply)? {
                    sitting.write(Answer::Message {
                        task: task.name.to_owned(),
                        message: reply["choices"][0]["message"].clone(),
                    })?;
                }
            }
        }
        if !self.scope.has_embeddings || sitting.is_lost {
            return Ok(false);
        }
        let mut vectors = Vec::new();
        // Always the built-in texts, which a saved baseline was given too.
        for text in Question::built_in()
            .iter()
            .take(EMBEDDED_TEXTS)
            .map(Question::plain_text)
        {
            let reply = sitting
                .subject
                .ask(Endpoint::Embeddings, json!({"input": text}))
                .await;
            let Some(reply) = sitting.judge(Suite::Embeddings, reply)? else {
                return Ok(false);
            };
            vectors.push(
                serde_json::from_value(reply["data"][0]["embedding"].clone()).unwrap_or_default(),
            );
        }
        sitting.write(Answer::Embeddings { vectors }).map(|()| true)
    }
}

impl<'a> Sitting<'a> {
    fn new(subject: &'a Subject, folder: &'a Folder) -> Self {
        Self {
            subject,
            folder,
            is_lost: false,
            failures_in_a_row: 0,
        }
    }

    fn goes_on(&self) -> bool {
        !self.is_lost && self.failures_in_a_row < MAX_FAILURES
    }

    /// Writes down a failure.
    fn judge<T>(
        &mut self,
        suite: Suite,
        result: Result<T, ApiError>,
    ) -> Result<Option<T>, BenchError> {
        match &result {
            Ok(_) => self.failures_in_a_row = 0,
            Err(error) => {
                self.failures_in_a_row += 1;
                self.is_lost |= error.kind == ErrorKind::Timeout
                    || (error.kind == ErrorKind::Network && self.failures_in_a_row > 1);
                self.write(Answer::Failure {
                    suite,
                    why: format!("{:.200}", error.message),
                })?;
            }
        }
        Ok(result.ok())
    }

    fn write(&self, answer: Answer) -> Result<(), BenchError> {
        self.folder.append(
            ANSWERS,
            &AnswerLine {
                format: FORMAT,
                backend: self.subject.backend().to_owned(),
                answer,
            },
        )
    }
}
