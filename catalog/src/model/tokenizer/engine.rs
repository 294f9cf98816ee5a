//! An engine's own `/tokenize` and `/detokenize`.

use paceline_protocol::{ApiError, ErrorKind, Object, TokenizeApi};
use serde_json::{Value, json};

use super::Frame;
use crate::Link;
use crate::link::optional;

/// Four times the largest vocabulary in use.
const VOCABULARY_CEILING: u32 = 1 << 20;

#[derive(Debug)]
pub(crate) struct EngineTokenizer {
    link: Link,
    api: TokenizeApi,
    model: String,
    pub(super) frame: Frame,
}

impl EngineTokenizer {
    /// `None` if the engine turns out not to have these routes.
    pub(crate) async fn connect(
        link: &Link,
        api: TokenizeApi,
        model: &str,
    ) -> Result<Option<Self>, ApiError> {
        let mut engine = Self {
            link: link.clone(),
            api,
            model: model.to_owned(),
            frame: Frame::default(),
        };
        let Some(bare) =
            optional(engine.encode("Hello", false).await)?.filter(|ids| !ids.is_empty())
        else {
            return Ok(None);
        };

        engine.frame = Frame::around(
            &bare,
            &optional(engine.encode("Hello", true).await)?.unwrap_or_default(),
        );
        Ok(optional(engine.decode(&bare).await)?.map(|_| engine))
    }

    pub(super) async fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>, ApiError> {
        self.tokenize(match self.api {
            TokenizeApi::Content => {
                json!({"model": self.model, "content": text, "add_special": framed})
            }
            TokenizeApi::Prompt => {
                json!({"model": self.model, "prompt": text, "add_special_tokens": framed})
            }
        })
        .await
    }

    pub(super) async fn encode_chat(&self, fields: &Object<'_>) -> Result<Vec<u32>, ApiError> {
        let given = [
            "messages",
            "tools",
            "chat_template_kwargs",
            "add_generation_prompt",
        ]
        .map(|key| Some((key, fields.get::<Value>(key)?)));
        let body: Value = given
            .into_iter()
            .flatten()
            .chain([("model", self.model.as_str().into())])
            .collect();
        if self.api == TokenizeApi::Prompt {
            return self.tokenize(body).await;
        }

        let rendered = self.link.post("/apply-template", &body).await?;
        self.encode(
            rendered["prompt"]
                .as_str()
                .ok_or_else(|| unreadable("/apply-template gave no prompt"))?,
            true,
        )
        .await
    }

    pub(super) async fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        let body = json!({"model": self.model, "tokens": ids, "skip_special_tokens": false});
        let reply = self.link.post("/detokenize", &body).await?;
        let text = ["content", "prompt", "text"]
            .iter()
            .find_map(|key| reply[key].as_str());
        text.map(str::to_owned)
            .ok_or_else(|| unreadable("/detokenize gave no text"))
    }

    /// Bisects for the first id that has no text. Detokenizing never reaches the model, so it is safe.
    pub(crate) async fn find_vocabulary(&self) -> Result<Option<u32>, ApiError> {
        let mut inside = 0;
        let mut outside = VOCABULARY_CEILING;
        while outside - inside > 1 {
            let middle = inside.midpoint(outside);
            match optional(self.decode(&[middle]).await)? {
                Some(text) if !text.is_empty() => inside = middle,
                _ => outside = middle,
            }
        }
        Ok((inside > 0 && outside < VOCABULARY_CEILING).then_some(outside))
    }

    async fn tokenize(&self, body: Value) -> Result<Vec<u32>, ApiError> {
        let reply = self.link.post("/tokenize", &body).await?;
        serde::Deserialize::deserialize(&reply["tokens"])
            .map_err(|_| unreadable("/tokenize gave no ids"))
    }
}

/// The route is there, and is something else than we took it for.
fn unreadable(problem: &str) -> ApiError {
    ApiError::new(502, "tokenizer", format!("the engine's {problem}"))
        .with_kind(ErrorKind::Unsupported)
}
