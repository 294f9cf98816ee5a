//! Text to token ids and back, in this process or by asking the engine.

mod engine;
mod gguf;
mod local;
mod python;
mod routes;
mod template;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use paceline_protocol::{ApiError, ErrorKind, Object};
use tokio::sync::Semaphore;

pub(crate) use engine::EngineTokenizer;
pub use local::LocalTokenizer;
pub use template::chat_text;

/// Up to this many bytes or ids take well under a millisecond, less than a trip to another thread.
const INLINE_SIZE: usize = 512;

/// Leaves cores for the streams, however many huge prompts arrive at once.
static HEAVY_JOBS: Semaphore = Semaphore::const_new(4);

#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(
    private_interfaces,
    reason = "callers only ever tell the variants apart"
)]
pub enum Tokenizer {
    Local(Arc<LocalTokenizer>),
    Engine(Arc<EngineTokenizer>),
}

/// The special tokens that an engine puts around a text prompt, such as a BOS.
#[derive(Clone, Debug, Default)]
pub(crate) struct Frame {
    before: Vec<u32>,
    after: Vec<u32>,
}

impl Frame {
    fn around(bare: &[u32], framed: &[u32]) -> Self {
        match framed
            .windows(bare.len().max(1))
            .position(|window| window == bare)
        {
            Some(start) => Self {
                before: framed[..start].to_vec(),
                after: framed[start + bare.len()..].to_vec(),
            },
            None => Self::default(),
        }
    }
}

impl Tokenizer {
    /// `framed` adds the special tokens that an engine would.
    pub async fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>, ApiError> {
        self.encode_past(text, framed, usize::MAX).await
    }

    /// May stop once it has more than `enough` ids.
    #[doc(hidden)]
    pub async fn encode_past(
        &self,
        text: &str,
        framed: bool,
        enough: usize,
    ) -> Result<Vec<u32>, ApiError> {
        match self {
            Self::Local(local) => {
                let text = text.to_owned();
                run(local, text.len(), move |local| {
                    local.encode_past(&text, framed, enough)
                })
                .await
            }
            Self::Engine(engine) => engine.encode(text, framed).await,
        }
    }

    /// Keeps special tokens.
    pub async fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        match self {
            Self::Local(local) => {
                let ids = ids.to_vec();
                run(local, ids.len(), move |local| local.decode(&ids)).await
            }
            Self::Engine(engine) => engine.decode(ids).await,
        }
    }

    /// The ids of a chat request's `messages`, after the template.
    pub async fn encode_chat(&self, fields: &Object<'_>) -> Result<Vec<u32>, ApiError> {
        self.encode_chat_past(fields, usize::MAX).await
    }

    /// May stop once it has more than `enough` ids.
    #[doc(hidden)]
    pub async fn encode_chat_past(
        &self,
        fields: &Object<'_>,
        enough: usize,
    ) -> Result<Vec<u32>, ApiError> {
        match self {
            Self::Local(local) => {
                let size = fields.raw("messages").map_or(0, str::len);
                let fields = fields.clone().into_owned();
                run(local, size, move |local| {
                    local.encode_past(&local.render(&fields)?, false, enough)
                })
                .await
            }
            Self::Engine(engine) => engine.encode_chat(fields).await,
        }
    }

    /// The ids that an engine puts before and after a text prompt.
    pub fn frame(&self) -> (&[u32], &[u32]) {
        let frame = match self {
            Self::Local(local) => &local.frame,
            Self::Engine(engine) => &engine.frame,
        };
        (&frame.before, &frame.after)
    }

    /// The text that comes closest to `ids`, and the ids that an engine will make of it.
    pub async fn to_text_prompt(&self, ids: &[u32]) -> Result<(String, Vec<u32>), ApiError> {
        // The engine adds these again, and a second BOS changes what a model says.
        let (before, after) = self.frame();
        let inner = ids.strip_prefix(before).unwrap_or(ids);
        let inner = inner.strip_suffix(after).unwrap_or(inner);
        let text = self.decode(inner).await?;
        let again = self.encode(&text, true).await?;
        if again == ids {
            return Ok((text, again));
        }

        // SentencePiece marks a first word with a space, which llama.cpp decodes and then adds again.
        if let Some(unspaced) = text.strip_prefix(' ')
            && self.encode(unspaced, true).await? == ids
        {
            return Ok((unspaced.to_owned(), ids.to_vec()));
        }

        // Half a character cannot be sent as text. Leaving it out is closer than a U+FFFD.
        let whole = text.trim_matches(char::REPLACEMENT_CHARACTER);
        if whole.is_empty() || whole.len() == text.len() {
            return Ok((text, again));
        }
        Ok((whole.to_owned(), self.encode(whole, true).await?))
    }
}

async fn run<T: Send + 'static>(
    local: &Arc<LocalTokenizer>,
    size: usize,
    job: impl FnOnce(&LocalTokenizer) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if size <= INLINE_SIZE {
        return job(local);
    }

    // Ordinary prompts do not queue behind huge ones.
    let turn = if size > 64 << 10 {
        HEAVY_JOBS.acquire().await.ok()
    } else {
        None
    };
    let local = local.clone();
    let finished = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        job(&local)
    });
    finished.await.map_err(failed)?
}

fn failed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(500, "tokenizer", format!("the tokenizer failed: {cause}"))
        .with_kind(ErrorKind::Local)
}
