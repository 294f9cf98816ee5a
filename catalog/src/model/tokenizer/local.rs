//! A tokenizer and chat template held in this process.

use std::fmt;
use std::io::read_to_string;
use std::path::Path;

use paceline_protocol::{ApiError, Object};
use serde_json::Value;

use super::template::ChatTemplate;
use super::{Frame, failed, gguf};
use crate::{GgufFile, ModelFiles, SetupError, open_text};

/// The library needs a hundred times a text's size while it works, so long text goes in pieces.
const PIECE_BYTES: usize = 32 << 10;
/// Text with no space for this long is cut anyway, which may change a token at the cut.
const MAX_PIECE_BYTES: usize = 96 << 10;
/// Goes in front of later pieces, so that they are not taken for the start of a text.
const ANCHOR: &str = "a";
const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

pub struct LocalTokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    vocabulary: u32,
    pub(super) frame: Frame,
}

impl LocalTokenizer {
    /// From a hub id, a folder, a `tokenizer.json` or a GGUF.
    pub async fn load(source: &str) -> Result<Self, SetupError> {
        let path = Path::new(source);
        let broken = |problem| SetupError::new(source, problem);
        if path.is_file() && GgufFile::is_one(path) {
            let path = path.to_owned();
            return unblocked(move || Self::from_gguf_metadata(&GgufFile::open(&path)?.metadata))
                .await
                .map_err(broken);
        }

        let (files, main_file) = if path.is_file() {
            let folder = Path::new(".").join(path).with_file_name("");
            (
                ModelFiles::locate(&folder.to_string_lossy())?,
                path.to_owned(),
            )
        } else {
            let files = ModelFiles::locate(source)?;
            let main_file = files.get("tokenizer.json").await?;
            (files, main_file)
        };

        let mut config = Value::Null;
        let was_here = files.is_here(CONFIG);
        if files.get(CONFIG).await.is_ok() {
            config = Value::Object(files.json(CONFIG).await?);
        }

        // The file wins, as in transformers. The hub is not asked at every start for one that it lacks.
        let may_have_file =
            !was_here || config["chat_template"].is_null() || files.is_here(TEMPLATE);
        if may_have_file && let Ok(path) = files.get(TEMPLATE).await {
            config["chat_template"] = read_to_string(open_text(&path)?)
                .map_err(|error| broken(error.to_string()))?
                .into();
        }

        let template = ChatTemplate::source_in(&config, "default")
            .map(|source| ChatTemplate::new(source, &config));
        let json =
            read_to_string(open_text(&main_file)?).map_err(|error| broken(error.to_string()))?;
        unblocked(move || Self::from_json(&json, template))
            .await
            .map_err(broken)
    }

    pub(crate) fn from_gguf_metadata(metadata: &Value) -> Result<Self, String> {
        Self::from_json(
            &gguf::tokenizer_json(metadata)?.to_string(),
            gguf::template(metadata),
        )
    }

    fn from_json(json: &str, template: Option<ChatTemplate>) -> Result<Self, String> {
        let build = || -> tokenizers::Result<Self> {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            // Some files ship with these on, which would silently change every length.
            inner.with_truncation(None)?.with_padding(None);
            let frame = Frame::around(
                inner.encode(ANCHOR, false)?.get_ids(),
                inner.encode(ANCHOR, true)?.get_ids(),
            );
            let vocabulary = inner
                .get_vocab(true)
                .into_values()
                .max()
                .map_or(0, |last| last + 1);
            Ok(Self {
                inner,
                template,
                vocabulary,
                frame,
            })
        };
        build().map_err(|error| format!("is not a usable tokenizer: {error}"))
    }

    pub fn vocabulary(&self) -> u32 {
        self.vocabulary
    }

    pub(crate) fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// The Jinja source of the template that a chat with tools gets.
    #[doc(hidden)]
    pub fn template_source(&self) -> &str {
        self.template
            .as_ref()
            .map_or("", |template| &template.source_for_tools)
    }

    /// What each id stands for in a text, which may be half a character.
    #[doc(hidden)]
    pub fn bytes_by_id(&self) -> Vec<Vec<u8>> {
        let decoder = serde_json::to_string(&self.inner.get_decoder()).unwrap_or_default();
        let is_byte_level = decoder.contains("ByteLevel");
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let bytes = |id| match (added.get(&id), self.inner.id_to_token(id)) {
            (Some(token), _) => token.content.clone().into_bytes(),
            (None, Some(token)) if is_byte_level => token.chars().map(byte_level_byte).collect(),
            (None, Some(token)) => sentence_piece_bytes(&token),
            (None, None) => Vec::new(),
        };
        (0..self.vocabulary).map(bytes).collect()
    }

    /// `framed` adds the special tokens that an engine would.
    pub fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>, ApiError> {
        self.encode_past(text, framed, usize::MAX)
    }

    pub(super) fn encode_past(
        &self,
        mut text: &str,
        framed: bool,
        enough: usize,
    ) -> Result<Vec<u32>, ApiError> {
        let encode = |text: &str| self.inner.encode_fast(text, false).map_err(failed);
        let mut ids = if framed {
            self.frame.before.clone()
        } else {
            Vec::new()
        };
        ids.extend(encode(next_piece(&mut text))?.get_ids());
        while !text.is_empty() && ids.len() <= enough {
            let anchor = encode(ANCHOR)?;
            let piece = next_piece(&mut text);
            let anchored = encode(&[ANCHOR, piece].concat())?;
            match anchored.get_ids().strip_prefix(anchor.get_ids()) {
                Some(rest) => ids.extend(rest),
                None => ids.extend(encode(piece)?.get_ids()),
            }
        }

        if framed {
            ids.extend(&self.frame.after);
        }
        Ok(ids)
    }

    /// Keeps special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// The template writes its own BOS, so none is added.
    pub fn encode_chat(&self, fields: &Object) -> Result<Vec<u32>, ApiError> {
        self.encode(&self.render(fields)?, false)
    }

    pub(super) fn render(&self, fields: &Object) -> Result<String, ApiError> {
        let template = self.template.as_ref().ok_or_else(|| {
            ApiError::invalid("messages", "the model's tokenizer has no chat template")
        })?;
        template.render(fields)
    }
}

impl fmt::Debug for LocalTokenizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "LocalTokenizer({} tokens)", self.vocabulary)
    }
}

/// GPT-2's alphabet writes the bytes that cannot be printed as the characters from U+0100 on.
fn byte_level_byte(character: char) -> u8 {
    let mut unprintable = (0..=b' ').chain(0x7F..=0xA0).chain([0xAD]);
    match u32::from(character).checked_sub(0x100) {
        Some(place) => unprintable.nth(place as usize).unwrap_or(b'?'),
        None => character as u8,
    }
}

fn sentence_piece_bytes(token: &str) -> Vec<u8> {
    let hex = token
        .strip_prefix("<0x")
        .and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => token.replace('▁', " ").into_bytes(),
    }
}

/// Cuts before a space that stands between two words, where no token can span the cut.
fn next_piece<'a>(text: &mut &'a str) -> &'a str {
    let limit = text.floor_char_boundary(MAX_PIECE_BYTES);
    let between_words = |window: &[u8]| {
        window[0].is_ascii_alphanumeric() && window[1] == b' ' && window[2].is_ascii_alphanumeric()
    };
    let tail = text.as_bytes().get(PIECE_BYTES..limit).unwrap_or_default();

    // In a script without spaces, a line's start is the next best.
    let after_line = || {
        tail.windows(2)
            .position(|pair| pair[0] == b'\n' && !pair[1].is_ascii())
            .filter(|_| limit < text.len())
    };
    let end = tail
        .windows(3)
        .position(between_words)
        .or_else(after_line)
        .map_or(limit, |position| PIECE_BYTES + position + 1);
    let (piece, rest) = text.split_at(end);
    *text = rest;
    piece
}

/// Parsing a vocabulary takes a good part of a second, and a reload must not stall streams.
async fn unblocked(
    job: impl FnOnce() -> Result<LocalTokenizer, String> + Send + 'static,
) -> Result<LocalTokenizer, String> {
    tokio::task::spawn_blocking(job)
        .await
        .map_err(|error| error.to_string())?
}
