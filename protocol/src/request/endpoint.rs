//! The routes that reach an engine, as a table. A new one is a new row.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    Completions,
    Chat,
    Embeddings,
    Responses,
    Messages,
    Rerank,
    Score,
    CountTokens,
    /// llama.cpp's own.
    Infill,
    /// llama.cpp's own.
    NativeCompletion,
    Transcriptions,
    /// Any route below `/v1/responses/`.
    StoredResponse,
    Translations,
    Speech,
    InputTokens,
    Compact,
}

/// What is made of a request's input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputForm {
    /// Text or token ids, one or several.
    Prompts,
    /// A list that must not be empty.
    Messages,
    /// Left to the engine.
    AsGiven,
    /// Not JSON.
    Unread,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplyForm {
    /// `choices`, which are repaired and merged.
    Choices,
    /// Typed events or one object, which pass through.
    Events,
    /// One object, for which nothing is generated.
    Whole,
    /// Any bytes, which are not looked into.
    Opaque,
}

struct Row {
    endpoint: Endpoint,
    path: &'static str,
    input_key: &'static str,
    input: InputForm,
    reply: ReplyForm,
}

const fn row(
    endpoint: Endpoint,
    path: &'static str,
    input_key: &'static str,
    input: InputForm,
    reply: ReplyForm,
) -> Row {
    Row {
        endpoint,
        path,
        input_key,
        input,
        reply,
    }
}

/// In the order of the variants.
const ENDPOINTS: &[Row] = {
    use Endpoint::*;
    use InputForm::{AsGiven, Prompts, Unread};
    use ReplyForm::{Choices, Events, Opaque, Whole};
    &[
        row(Completions, "/v1/completions", "prompt", Prompts, Choices),
        row(
            Chat,
            "/v1/chat/completions",
            "messages",
            InputForm::Messages,
            Choices,
        ),
        row(Embeddings, "/v1/embeddings", "input", Prompts, Whole),
        row(Responses, "/v1/responses", "input", AsGiven, Events),
        row(Messages, "/v1/messages", "messages", AsGiven, Events),
        row(Rerank, "/v1/rerank", "documents", AsGiven, Whole),
        row(Score, "/v1/score", "text_2", AsGiven, Whole),
        row(
            CountTokens,
            "/v1/messages/count_tokens",
            "messages",
            AsGiven,
            Whole,
        ),
        row(Infill, "/infill", "input_prefix", AsGiven, Events),
        row(NativeCompletion, "/completion", "prompt", AsGiven, Events),
        row(
            Transcriptions,
            "/v1/audio/transcriptions",
            "file",
            Unread,
            Opaque,
        ),
        row(
            StoredResponse,
            "/v1/responses/{id}",
            "input",
            Unread,
            Opaque,
        ),
        row(
            Translations,
            "/v1/audio/translations",
            "file",
            Unread,
            Opaque,
        ),
        row(Speech, "/v1/audio/speech", "input", AsGiven, Opaque),
        row(
            InputTokens,
            "/v1/responses/input_tokens",
            "input",
            AsGiven,
            Whole,
        ),
        row(Compact, "/v1/responses/compact", "input", AsGiven, Events),
    ]
};

impl Endpoint {
    pub fn from_path(path: &str) -> Option<Self> {
        let listed = ENDPOINTS.iter().find(|row| row.path == path);
        if let Some(row) = listed.filter(|row| !row.path.contains('{')) {
            return Some(row.endpoint);
        }
        match path {
            "/rerank" | "/v2/rerank" | "/reranking" | "/v1/reranking" => Some(Self::Rerank),
            "/score" => Some(Self::Score),
            _ => {
                let rest = path.strip_prefix("/v1/responses/")?;
                // Anything else in it could lead to another of the engine's routes.
                let (id, action) = rest.split_once('/').unwrap_or((rest, "cancel"));
                let is_id = !id.is_empty()
                    && id.chars().all(|character| {
                        character.is_ascii_alphanumeric() || "-_".contains(character)
                    });
                (is_id && matches!(action, "cancel" | "input_items"))
                    .then_some(Self::StoredResponse)
            }
        }
    }

    pub fn path(self) -> &'static str {
        self.row().path
    }

    /// The field that holds what the model reads.
    pub fn input_key(self) -> &'static str {
        self.row().input_key
    }

    /// Whether the reply has output tokens, and so can be a stream.
    pub fn generates(self) -> bool {
        matches!(self.reply_form(), ReplyForm::Choices | ReplyForm::Events)
    }

    /// Whether its request is not JSON, and goes on as it came.
    pub fn is_opaque(self) -> bool {
        self.input_form() == InputForm::Unread
    }

    /// Whether its reply may be anything, and goes on as it comes.
    #[doc(hidden)]
    pub fn has_opaque_reply(self) -> bool {
        self.reply_form() == ReplyForm::Opaque
    }

    /// Whether it can be translated for an engine that has only chat.
    #[doc(hidden)]
    pub fn can_be_chat(self) -> bool {
        matches!(self, Self::Messages | Self::Responses)
    }

    /// Whether its request may name a `previous_response_id`.
    #[doc(hidden)]
    pub fn continues_responses(self) -> bool {
        matches!(self, Self::Responses | Self::InputTokens | Self::Compact)
    }

    pub(crate) fn is_llama_cpps(self) -> bool {
        matches!(self, Self::Infill | Self::NativeCompletion)
    }

    pub(crate) fn has_choices(self) -> bool {
        self.reply_form() == ReplyForm::Choices
    }

    pub(crate) fn input_form(self) -> InputForm {
        self.row().input
    }

    pub(crate) fn reply_form(self) -> ReplyForm {
        self.row().reply
    }

    fn row(self) -> &'static Row {
        &ENDPOINTS[self as usize]
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_row_is_where_its_endpoint_looks_for_it() {
        assert!(
            super::ENDPOINTS
                .iter()
                .enumerate()
                .all(|(position, row)| row.endpoint as usize == position)
        );
    }
}
