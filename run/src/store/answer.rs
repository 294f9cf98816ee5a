//! The lines of `answers.jsonl`: what each backend said to the same questions.

use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnswerLine {
    pub format: u32,
    pub backend: String,
    #[serde(flatten)]
    pub answer: Answer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Answer {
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
pub enum Suite {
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
pub struct Reference {
    pub suite: Suite,
    pub prompt: usize,
    /// Such as prose or code.
    pub topic: String,
    pub text: String,
    /// For `Chat`.
    pub messages: Option<Value>,
    /// Of the prompt, and then of each choice but perhaps the last. `None` without a tokenizer.
    pub ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<u32>,
    /// How many of the prefixes, the bare prompt first, are the same tokens when sent as text.
    pub prefixes_as_text: usize,
    pub choices: Vec<Choice>,
    /// A chat reply had no text, whatever its tokens were.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_empty: bool,
}

/// What another backend chose after each prefix of a [`Reference`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Followed {
    pub suite: Suite,
    pub prompt: usize,
    /// `None` where it could not be asked.
    pub choices: Vec<Option<Choice>>,
    /// As this backend counted the bare prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<u32>,
    /// A chat reply had no text, whatever its tokens were.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_empty: bool,
}

/// Why some of a suite is missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub suite: Suite,
    pub why: String,
    /// The engine hung or was gone, and did not just refuse.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_unanswered: bool,
}

/// The token that was picked at one position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Choice {
    /// Empty if the engine said nothing, or ended its reply.
    pub token: String,
    /// Tokens and their logprobs, the likeliest first. Empty from an engine without logprobs.
    pub top: Vec<(String, f64)>,
    /// The ids of `top`, from an engine that gives them and has the baseline's vocabulary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top_ids: Vec<u32>,
    /// Its logprob was not a number.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_nan: bool,
}

impl Choice {
    pub fn without_logprobs(token: String) -> Self {
        Self {
            token,
            ..Self::default()
        }
    }

    /// Whether it lists alternatives, and so gives a distribution.
    pub fn is_scored(&self) -> bool {
        self.top.len() > 1
    }

    /// Engines spell half a character and a special token each in their own way.
    pub fn is_spelled_alike(token: &str) -> bool {
        let is_special = token.len() > 2 && token.starts_with('<') && token.ends_with('>');
        !is_special && Self::is_whole_text(token)
    }

    pub fn is_whole_text(token: &str) -> bool {
        let is_half_a_character =
            token.contains(char::REPLACEMENT_CHARACTER) || token.starts_with("bytes:");
        !token.is_empty() && !is_half_a_character
    }
}

impl AnswerLine {
    /// Whether the first line of which this holds is the baseline's.
    pub fn is_baseline(&self) -> bool {
        matches!(
            self.answer,
            Answer::Reference(_) | Answer::Embeddings { .. }
        )
    }
}
