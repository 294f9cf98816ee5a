//! The grades, and the parts of a comparison that each get one.

use serde::Serialize;

/// Mean KL divergences in nats, under which answers are the same, and close.
pub(crate) const SAME_KL: f64 = 0.01;
const CLOSE_KL: f64 = 0.1;
/// Likewise for mean cosine similarities, from above.
const SAME_COSINE: f64 = 0.999;
const CLOSE_COSINE: f64 = 0.99;

/// From the best to the worst. What could not be checked is never passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Same,
    Close,
    Unknown,
    Far,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Completions,
    Chat,
    LongContext,
    UnderLoad,
    Tools,
    JsonSchema,
    Embeddings,
}

#[derive(Clone, Debug, Serialize)]
pub struct PartGrade {
    pub part: Part,
    pub grade: Grade,
    /// Where a KL divergence alone does not explain the grade.
    pub why: Option<String>,
    /// No limit on the KL divergence excuses it.
    #[serde(skip)]
    pub(super) is_fault: bool,
}

impl Grade {
    pub(super) fn of_divergence(kl: f64) -> Self {
        match kl {
            ..SAME_KL => Self::Same,
            ..CLOSE_KL => Self::Close,
            _ => Self::Far,
        }
    }

    pub(super) fn of_similarity(cosine: f64) -> Self {
        match cosine {
            SAME_COSINE.. => Self::Same,
            CLOSE_COSINE.. => Self::Close,
            _ => Self::Far,
        }
    }
}

impl Part {
    /// As it follows "the answers differ".
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Completions => "in completions",
            Self::Chat => "in chat",
            Self::LongContext => "in a long context",
            Self::UnderLoad => "under load",
            Self::Tools => "in tool calls",
            Self::JsonSchema => "with a JSON schema",
            Self::Embeddings => "in embeddings",
        }
    }
}

impl PartGrade {
    /// For a part that has no KL divergence.
    pub(super) fn explained(part: Part, grade: Grade, why: Option<String>) -> Self {
        Self {
            part,
            grade,
            why,
            is_fault: grade >= Grade::Unknown,
        }
    }
}
