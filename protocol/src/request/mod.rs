//! A client's request: the few fields that we act on, parsed, and the rest left as they came.

mod as_chat;
mod endpoint;
mod history;
mod ollama;
mod plan;
mod prompt;
mod wire;

use std::borrow::Cow;
use std::sync::Arc;

use serde::de::DeserializeOwned;

pub use endpoint::Endpoint;
use endpoint::InputForm;
pub use history::{History, SESSION_HEADERS};
pub use plan::{Call, Input, Plan};
pub use prompt::{Prompt, check_ids, check_vocabulary};
pub use wire::{Target, Wire};

use crate::ApiError;
use crate::json::{Object, nests_deeper_than};

/// OpenAI's default on completions. Several engines would run on without end instead.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
const LENGTH_KEYS: [&str; 2] = ["max_completion_tokens", "max_tokens"];

#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    pub json_depth: usize,
    pub prompts: usize,
    pub choices: usize,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            json_depth: 128,
            prompts: 2048,
            choices: 4096,
        }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub endpoint: Endpoint,
    /// Empty unless this is completions or embeddings.
    pub prompts: Vec<Prompt>,
    pub stream: bool,
    pub include_usage: bool,
    pub n: usize,
    pub max_tokens: Option<u32>,
    pub echo: bool,
    /// Set when logprobs are wanted: how many alternatives go with each token.
    pub top_logprobs: Option<usize>,
    /// Everything but the prompts, `model`, `stream`, `n`, `echo` and the output length.
    pub fields: Object<'static>,
    /// A prompt that is one array of ids, as the client wrote it.
    pub(crate) ids_json: Option<Arc<str>>,
    /// What the client called the output's length.
    pub(crate) length_key: &'static str,
}

impl Request {
    /// Splits a body into its members, and finds the model that it names.
    pub fn open<'a>(
        body: &'a [u8],
        limits: &RequestLimits,
    ) -> Result<(Object<'a>, Option<String>), ApiError> {
        let broken = |cause: &dyn std::fmt::Display| {
            ApiError::new(
                400,
                "invalid_json",
                format!("the body is not a valid JSON object: {cause}"),
            )
        };
        if nests_deeper_than(body, limits.json_depth) {
            return Err(broken(&format_args!(
                "it nests deeper than {} levels",
                limits.json_depth
            )));
        }

        let text = str::from_utf8(body).map_err(|error| broken(&error))?;
        let mut fields = Object::parse(text).map_err(|error| broken(&error))?;
        let model: Option<String> = take(&mut fields, "model", "a string")?;
        Ok((fields, model.filter(|name| !name.is_empty())))
    }

    /// `defaults` fill in the fields that the client left out.
    pub fn new<'a>(
        endpoint: Endpoint,
        mut fields: Object<'a>,
        defaults: &'a Object,
        limits: &RequestLimits,
    ) -> Result<Self, ApiError> {
        if endpoint.has_choices() {
            let has_length = LENGTH_KEYS.iter().any(|key| fields.raw(key).is_some());
            for (key, raw) in defaults.members() {
                if fields.raw(key).is_none() && !(has_length && LENGTH_KEYS.contains(&key)) {
                    fields.set_raw(key, raw);
                }
            }
        }

        let key = endpoint.input_key();
        let mut ids_json = None;
        let prompts = match endpoint.input_form() {
            InputForm::Prompts => {
                let raw = fields.take(key);
                let prompts = prompt::parse(key, raw.as_deref(), limits.prompts)?;
                let is_flat = |raw: &Cow<str>| {
                    matches!(prompts[..], [Prompt::Tokens(_)])
                        && !raw[1..].trim_start().starts_with('[')
                };
                ids_json = raw.filter(is_flat).map(Arc::from);
                prompts
            }
            InputForm::Messages if !fields.raw(key).is_some_and(is_filled_array) => {
                return Err(ApiError::invalid(
                    key,
                    "`messages` must be an array of at least one message",
                ));
            }
            _ => Vec::new(),
        };

        let stream = read(&fields, "stream", "true or false")?.unwrap_or(false);
        if !endpoint.has_opaque_reply() {
            fields.remove("stream");
        }
        let mut request = Self {
            endpoint,
            prompts,
            stream: stream && endpoint.generates(),
            include_usage: false,
            n: 1,
            max_tokens: None,
            echo: false,
            top_logprobs: None,
            fields: fields.into_owned(),
            ids_json,
            length_key: "max_tokens",
        };

        if endpoint.has_choices() {
            request.read_generation_options(limits)?;
        }
        Ok(request)
    }

    /// The chat that asks for the same, where the endpoint [can be one](Endpoint::can_be_chat).
    #[doc(hidden)]
    pub fn as_chat(&self) -> Result<Self, ApiError> {
        let unreadable = |error| {
            ApiError::new(
                400,
                "invalid_json",
                format!("the body cannot be read: {error}"),
            )
        };
        let mut fields = serde_json::from_str(&self.fields.to_json()).map_err(unreadable)?;
        match self.endpoint {
            Endpoint::Messages => as_chat::from_messages(&mut fields)?,
            _ => as_chat::from_responses(&mut fields)?,
        }
        fields.remove("n");
        fields.insert("stream".to_owned(), self.stream.into());

        let chat = serde_json::Value::from(fields).to_string();
        let no_defaults = Object::default();
        let fields = Object::parse(&chat).map_err(unreadable)?;
        Self::new(
            Endpoint::Chat,
            fields,
            &no_defaults,
            &RequestLimits::default(),
        )
    }

    pub fn choices(&self) -> usize {
        self.prompts.len().max(1).saturating_mul(self.n)
    }

    /// Whether its one array of ids can go on as written, with no copy in an [`Input`].
    #[doc(hidden)]
    pub fn has_written_ids(&self) -> bool {
        self.ids_json.is_some()
    }

    pub fn scores_prompt(&self) -> bool {
        self.echo && self.top_logprobs.is_some()
    }

    fn read_generation_options(&mut self, limits: &RequestLimits) -> Result<(), ApiError> {
        const COUNT: &str = "a whole number, 0 or more";
        let fields = &mut self.fields;
        self.length_key = LENGTH_KEYS[usize::from(fields.raw(LENGTH_KEYS[0]).is_none())];
        let [newer, older] = LENGTH_KEYS.map(|key| take::<u32>(fields, key, COUNT));
        self.max_tokens = newer?.or(older?);
        self.n = take::<std::num::NonZero<usize>>(fields, "n", "a whole number, 1 or more")?
            .map_or(1, usize::from);
        let options: Option<Object> = fields.get("stream_options");
        self.include_usage = options.is_some_and(|options| options.is_set("include_usage"));
        if self.endpoint == Endpoint::Completions {
            self.max_tokens.get_or_insert(DEFAULT_COMPLETION_TOKENS);
            self.echo = take(fields, "echo", "true or false")?.unwrap_or(false);
            self.top_logprobs = match fields.raw("logprobs") {
                Some("false") => None,
                Some("true") => Some(1),
                _ => read(fields, "logprobs", COUNT)?,
            };
        } else if fields.is_set("logprobs") {
            self.top_logprobs = Some(read(fields, "top_logprobs", COUNT)?.unwrap_or(0));
        }

        if self.choices() > limits.choices {
            let asked = self.choices();
            let limit = limits.choices;
            let message = format!("prompts × `n` is {asked} choices; the limit is {limit}");
            return Err(ApiError::invalid("n", message));
        }
        Ok(())
    }
}

fn is_filled_array(raw: &str) -> bool {
    raw.strip_prefix('[')
        .is_some_and(|rest| !rest.trim_start().starts_with(']'))
}

fn read<T: DeserializeOwned>(
    fields: &Object,
    key: &str,
    kind: &str,
) -> Result<Option<T>, ApiError> {
    let wrong = |_| ApiError::invalid(key, format!("`{key}` must be {kind}"));
    fields
        .raw(key)
        .map(serde_json::from_str)
        .transpose()
        .map_err(wrong)
}

fn take<T: DeserializeOwned>(
    fields: &mut Object,
    key: &str,
    kind: &str,
) -> Result<Option<T>, ApiError> {
    let value = read(fields, key, kind);
    fields.remove(key);
    value
}
