//! The lines of `answers.jsonl`: what each backend said to the same questions.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AnswerLine {
    pub(crate) format: u32,
    pub(crate) backend: String,
    #[serde(flatten)]
    pub(crate) answer: Answer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(crate) enum Answer {
    /// The baseline's greedy continuation of a prompt.
    Reference(Reference),
    /// What another backend chose after each prefix of one. `None` where it could not be asked.
    Choices {
        suite: Suite,
        prompt: usize,
        choices: Vec<Option<Choice>>,
    },
    /// The message of a reply to one of the tasks with tools or a schema.
    Message {
        task: String,
        message: Value,
    },
    Embeddings {
        vectors: Vec<Vec<f32>>,
    },
    /// Why some of a suite is missing.
    Failure {
        suite: Suite,
        why: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Suite {
    Plain,
    /// In place of `Plain`, where a prefix cannot be given: replies are compared until they part.
    Chat,
    LongContext,
    /// The prompts of `Plain` again, several at once.
    UnderLoad,
    Tools,
    Schema,
    Embeddings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub(crate) suite: Suite,
    pub(crate) prompt: usize,
    /// Such as prose or code.
    pub(crate) topic: String,
    pub(crate) text: String,
    /// For `Chat`.
    pub(crate) messages: Option<Value>,
    /// Of the prompt, and then of each choice but perhaps the last. `None` without a tokenizer.
    pub(crate) ids: Option<Vec<u32>>,
    pub(crate) prompt_tokens: Option<u32>,
    /// How many of the prefixes, the bare prompt first, are the same tokens when sent as text.
    pub(crate) prefixes_as_text: usize,
    pub(crate) choices: Vec<Choice>,
}

/// The token that was picked at one position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Choice {
    /// Empty if the engine said nothing, or ended its reply.
    pub(crate) token: String,
    /// The likeliest first. Empty from an engine without logprobs.
    pub(crate) top: Vec<(String, f64)>,
    /// Its logprob was not a number.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_nan: bool,
}

impl Choice {
    /// Engines spell half a character and a special token each in their own way.
    pub(crate) fn is_spelled_alike(token: &str) -> bool {
        let is_special = token.len() > 2 && token.starts_with('<') && token.ends_with('>');
        !(token.is_empty()
            || is_special
            || token.contains(char::REPLACEMENT_CHARACTER)
            || token.starts_with("bytes:"))
    }
}

impl AnswerLine {
    /// Whether the first line of which this holds is the baseline's.
    pub(crate) fn is_baseline(&self) -> bool {
        matches!(
            self.answer,
            Answer::Reference(_) | Answer::Embeddings { .. }
        )
    }
}
