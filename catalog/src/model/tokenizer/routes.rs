//! `/tokenize` and `/detokenize`, which take and give both vLLM's and llama.cpp's field names.

use paceline_protocol::{ApiError, Object, Prompt, check_vocabulary};
use serde_json::{Value, json};

use super::Tokenizer;

impl Tokenizer {
    pub async fn answer_tokenize(&self, fields: &Object<'_>) -> Result<Value, ApiError> {
        // Each keeps its own engine's default: vLLM adds a BOS and llama.cpp does not.
        let tokens = if let Some(text) = fields.get::<String>("prompt") {
            self.encode(&text, fields.get("add_special_tokens").unwrap_or(true))
                .await?
        } else if let Some(text) = fields.get::<String>("content") {
            self.encode(&text, fields.is_set("add_special")).await?
        } else if fields.is_set("messages") {
            self.encode_chat(fields).await?
        } else {
            return Err(ApiError::invalid(
                "prompt",
                "give a string as `prompt` or `content`, or give `messages`",
            ));
        };
        Ok(json!({"count": tokens.len(), "tokens": tokens}))
    }

    pub async fn answer_detokenize(
        &self,
        fields: &Object<'_>,
        vocabulary: Option<u32>,
    ) -> Result<Value, ApiError> {
        let ids: Vec<u32> = fields
            .get("tokens")
            .ok_or_else(|| ApiError::invalid("tokens", "`tokens` must be an array of token ids"))?;
        check_vocabulary(
            "tokens",
            &[Prompt::Tokens(ids.clone())],
            vocabulary.unwrap_or(u32::MAX),
        )?;
        let text = self.decode(&ids).await?;
        Ok(json!({"prompt": text, "content": text}))
    }
}
