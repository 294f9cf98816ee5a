//! One backend's lines of `answers.jsonl`.

use paceline_run::store::{Answer, AnswerLine, Failure, Followed, Reference, Suite};
use serde_json::Value;

pub(super) struct Sheet<'a> {
    answers: Vec<&'a Answer>,
}

/// A prompt, with the baseline's continuation and another backend's choices along it.
pub(super) type PromptPair<'a> = (&'a Reference, &'a Followed);

impl<'a> Sheet<'a> {
    pub(super) fn of(lines: &'a [AnswerLine], backend: &str) -> Self {
        let own = lines.iter().filter(|line| line.backend == backend);
        Self {
            answers: own.map(|line| &line.answer).collect(),
        }
    }

    pub(super) fn references(&self, suite: Suite) -> impl Iterator<Item = &'a Reference> {
        let suite = if suite == Suite::UnderLoad {
            Suite::Plain
        } else {
            suite
        };
        self.answers.iter().filter_map(move |answer| match answer {
            Answer::Reference(reference) if reference.suite == suite => Some(reference),
            _ => None,
        })
    }

    pub(super) fn followed(&self, suite: Suite) -> impl Iterator<Item = &'a Followed> {
        self.answers.iter().filter_map(move |answer| match answer {
            Answer::Choices(followed) if followed.suite == suite => Some(followed),
            _ => None,
        })
    }

    pub(super) fn pairs_with(&self, baseline: &Self, suite: Suite) -> Vec<PromptPair<'a>> {
        let references: std::collections::HashMap<usize, &Reference> = baseline
            .references(suite)
            .map(|reference| (reference.prompt, reference))
            .collect();
        let pair = |followed: &'a Followed| Some((*references.get(&followed.prompt)?, followed));
        self.followed(suite).filter_map(pair).collect()
    }

    pub(super) fn was_asked(&self, suite: Suite) -> bool {
        self.followed(suite).next().is_some() || self.failure(suite).is_some()
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &'a Failure> {
        self.answers.iter().filter_map(|answer| match answer {
            Answer::Failure(failure) => Some(failure),
            _ => None,
        })
    }

    pub(super) fn failure(&self, suite: Suite) -> Option<&'a Failure> {
        self.failures().find(|failure| failure.suite == suite)
    }

    /// Its reply to a task, and whether that was cut short.
    pub(super) fn message(&self, task_name: &str) -> Option<(&'a Value, bool)> {
        self.answers.iter().find_map(|answer| match answer {
            Answer::Message {
                task,
                message,
                is_cut_short,
            } if task == task_name => Some((message, *is_cut_short)),
            _ => None,
        })
    }

    pub(super) fn vectors(&self) -> Option<&'a Vec<Vec<f32>>> {
        self.answers.iter().find_map(|answer| match answer {
            Answer::Embeddings { vectors } => Some(vectors),
            _ => None,
        })
    }
}
