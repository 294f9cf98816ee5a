//! The lines of `answers.jsonl`: what each backend said to the same questions.

use std::ops::Not;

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
    Reference(Reference),
    Choices(Followed),
    /// The message of a reply to one of the tasks with tools or a schema.
    Message {
        task: String,
        message: Value,
        /// The reply ended at the limit on its length.
        #[serde(default, skip_serializing_if = "Not::not")]
        is_cut_short: bool,
    },
    Embeddings {
        vectors: Vec<Vec<f32>>,
    },
    Failure(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Suite {
    /// Completions, for which every backend can be given the same tokens.
    Plain,
    /// Through each engine's own chat route and template. Replies are compared until they differ.
    Chat,
    LongContext,
    /// The prompts of `Plain` again, several at once.
    UnderLoad,
    Tools,
    Schema,
    Embeddings,
}

/// The baseline's greedy continuation of a prompt.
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
    /// A chat reply had no text, whatever its tokens were.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_empty: bool,
}

/// What another backend chose after each prefix of a [`Reference`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Followed {
    pub(crate) suite: Suite,
    pub(crate) prompt: usize,
    /// `None` where it could not be asked.
    pub(crate) choices: Vec<Option<Choice>>,
    /// As this backend counted the bare prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) prompt_tokens: Option<u32>,
    /// A chat reply had no text, whatever its tokens were.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_empty: bool,
}

/// Why some of a suite is missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) suite: Suite,
    pub(crate) why: String,
    /// The engine hung or was gone, and did not just refuse.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_unanswered: bool,
}

/// The token that was picked at one position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Choice {
    /// Empty if the engine said nothing, or ended its reply.
    pub(crate) token: String,
    /// Tokens and their logprobs, the likeliest first. Empty from an engine without logprobs.
    pub(crate) top: Vec<(String, f64)>,
    /// The ids of `top`, from an engine that gives them and has the baseline's vocabulary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) top_ids: Vec<u32>,
    /// Its logprob was not a number.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_nan: bool,
}

impl Choice {
    pub(crate) fn without_logprobs(token: String) -> Self {
        Self {
            token,
            ..Self::default()
        }
    }

    /// Whether it lists alternatives, and so gives a distribution.
    pub(crate) fn is_scored(&self) -> bool {
        self.top.len() > 1
    }

    /// Engines spell half a character and a special token each in their own way.
    pub(crate) fn is_spelled_alike(token: &str) -> bool {
        let is_special = token.len() > 2 && token.starts_with('<') && token.ends_with('>');
        !is_special && Self::is_whole_text(token)
    }

    pub(crate) fn is_whole_text(token: &str) -> bool {
        let is_half_a_character =
            token.contains(char::REPLACEMENT_CHARACTER) || token.starts_with("bytes:");
        !token.is_empty() && !is_half_a_character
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
