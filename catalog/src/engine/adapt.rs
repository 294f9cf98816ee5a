//! Fits a request to one backend: checks ids and lengths, renders chat, and detokenizes.

use std::collections::HashMap;

use paceline_protocol::{
    ApiError, Call, Endpoint, ErrorKind, Input, Object, Plan, Prompt, PromptForm, Reader, Request,
    RequestLimits, Target, Wire, check_vocabulary,
};
use serde::de::IgnoredAny;

use crate::{Details, Served, TemplateOwner, Tokenizer};

/// Room for what a template adds to a conversation, when deciding whether to count it at all.
const TEMPLATE_ALLOWANCE: usize = 512;

/// The least that any template adds to a message.
const TOKENS_PER_MESSAGE: usize = 3;
/// sglang's other ways to take token ids, none of which it checks.
const ID_FIELDS: [&str; 6] = [
    "input_ids",
    "stop_token_ids",
    "token_ids_logprob",
    "label_token_ids",
    "allowed_token_ids",
    "logit_bias",
];

#[derive(Debug)]
#[non_exhaustive]
pub struct Fitted {
    pub plan: Plan,
    /// Re-encoded length minus sent length, whenever detokenizing changed any id.
    pub drift: Option<i64>,
    /// Who put a chat template on the prompt, where that is not simply the model's own.
    pub template: Option<&'static str>,
    /// The kinds of mending that the request needed.
    pub repairs: Vec<&'static str>,
}

impl Served {
    /// Refuses a request that needs a feature which this backend lacks.
    pub fn supports(&self, request: &Request) -> Result<(), ApiError> {
        Wire::choose(request, &self.target(false))?;
        let has_ids = matches!(request.prompts.first(), Some(Prompt::Tokens(_)));
        match self.details.get() {
            Some(details) if has_ids && self.dialect.prompts != PromptForm::Tokens => {
                self.tokenizer(details).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub async fn fit(&self, request: &Request, always_stream: bool) -> Result<Fitted, ApiError> {
        let target = self.target(always_stream);
        let wire = Wire::choose(request, &target)?;
        let details = self.details().await?;
        let key = request.endpoint.input_key();
        if let Some(size) = details.vocabulary {
            check_vocabulary(key, &request.prompts, size)?;
        }
        let others = if self.dialect.quirks.trusts_ids {
            &ID_FIELDS[..]
        } else {
            &ID_FIELDS[..1]
        };
        others
            .iter()
            .try_for_each(|key| check_id_field(&request.fields, key, details.vocabulary))?;

        let renders = request.endpoint == Endpoint::Chat && !wire.is_chat();
        let rendered = match &self.model.tokenizer {
            Some(local) if renders => {
                vec![Prompt::Tokens(
                    Tokenizer::Local(local.clone())
                        .encode_chat(&request.fields)
                        .await?,
                )]
            }
            _ => Vec::new(),
        };
        let mut fitting = Fitting {
            served: self,
            details,
            request,
            wire,
            drift: None,
        };
        let mut inputs = Vec::with_capacity(request.prompts.len());
        for (position, prompt) in request.prompts.iter().chain(&rendered).enumerate() {
            let input = fitting.input(prompt).await;
            inputs.push(input.map_err(|error| match request.prompts.len() {
                0 | 1 => error,
                _ => error.within(format_args!("{key}[{position}]")),
            })?);
        }
        if inputs.is_empty() {
            fitting.check_chat_length().await?;
            inputs.push(Input::default());
        }

        let room = details
            .context
            .zip(inputs[0].tokens)
            .map(|(context, used)| context.saturating_sub(used));
        let max_tokens = request.max_tokens.or(room.filter(|_| renders));
        let template = match (request.endpoint, wire.is_chat()) {
            (Endpoint::Completions, true) => Some("added"),
            (Endpoint::Chat, false) => Some("gateway"),
            (Endpoint::Chat, true) if self.dialect.quirks.own_template => Some("engine"),
            _ => None,
        };
        let repairs = [
            (
                "batch",
                inputs.len() > 1 && request.endpoint == Endpoint::Completions,
            ),
            ("samples", request.n > 1 && !self.dialect.quirks.samples),
            (
                "detokenize",
                inputs[0].tokens.is_some()
                    && self.dialect.prompts != PromptForm::Tokens
                    && matches!(request.prompts.first(), None | Some(Prompt::Tokens(_))),
            ),
            ("echo", inputs[0].echo.is_some()),
            ("template", matches!(template, Some("added" | "gateway"))),
            ("raw_prompt", wire == Wire::OllamaGenerate),
        ];
        let repairs = repairs
            .into_iter()
            .filter_map(|(kind, needed)| needed.then_some(kind))
            .collect();
        let plan = Plan::new(request, &target, wire, inputs, max_tokens, rand::random());
        Ok(Fitted {
            plan,
            drift: fitting.drift,
            template,
            repairs,
        })
    }

    /// Counts with the tokenizer, if the engine reported no usage and there is one.
    pub async fn count_missing_usage(&self, request: &Request, call: &Call, reader: &mut Reader) {
        let Some(tokenizer) = self
            .known_details()
            .tokenizer
            .as_ref()
            .filter(|_| reader.usage().is_none())
        else {
            return;
        };
        let Some(texts) = reader.texts() else { return };
        let counted = async {
            let prompt = match (call.prompt_tokens_sent, request.prompts.get(call.input)) {
                _ if call.wire.is_chat() => tokenizer
                    .encode_chat(&Request::open(&call.body, &RequestLimits::default())?.0)
                    .await?
                    .len(),
                (None, Some(Prompt::Text(text))) => tokenizer.encode(text, true).await?.len(),
                (sent, _) => sent.unwrap_or(0) as usize,
            };
            let mut output = 0;
            for text in texts {
                output += tokenizer.encode(&text, false).await?.len();
            }
            Ok::<_, ApiError>((prompt as u32, output as u32))
        };
        if let Ok((prompt, output)) = counted.await {
            reader.set_counted_usage(prompt, output);
        }
    }

    /// The tokenizer, or a 400 that says how to get one.
    pub fn tokenizer<'a>(&self, details: &'a Details) -> Result<&'a Tokenizer, ApiError> {
        details.tokenizer.as_ref().ok_or_else(|| {
            let feature = format!(
                "turning token ids into text or back: it has no tokenizer. Set `models.{}.tokenizer`",
                crate::toml_key(&self.name)
            );
            ApiError::unsupported(&self.backend, "prompt", &feature)
        })
    }

    fn target(&self, always_stream: bool) -> Target<'_> {
        Target {
            backend: &self.backend,
            upstream_model: &self.upstream,
            dialect: &self.dialect,
            render_chat: self.model.config.template == TemplateOwner::Gateway,
            always_stream,
        }
    }
}

/// A list of ids, lists of them, or an object with ids for keys.
fn check_id_field(fields: &Object, key: &str, vocabulary: Option<u32>) -> Result<(), ApiError> {
    let Some(raw) = fields.raw(key) else {
        return Ok(());
    };
    let is_id = |text: &str| {
        text.trim()
            .parse()
            .is_ok_and(|id: u32| id < vocabulary.unwrap_or(u32::MAX))
    };
    let bad = match fields.get::<HashMap<String, IgnoredAny>>(key) {
        Some(members) => members.into_keys().find(|id| !is_id(id)),
        None => raw
            .split(['[', ']', ','])
            .find(|id| !id.trim().is_empty() && !is_id(id))
            .map(str::to_owned),
    };
    let size = vocabulary.map_or(String::new(), |size| format!(" of {size} tokens"));
    bad.map_or(Ok(()), |id| {
        Err(ApiError::invalid(
            key,
            format!(
                "token id {:.24} in `{key}` is outside the vocabulary{size}",
                id.trim()
            ),
        ))
    })
}

struct Fitting<'a> {
    served: &'a Served,
    details: &'a Details,
    request: &'a Request,
    wire: Wire,
    drift: Option<i64>,
}

impl Fitting<'_> {
    async fn input(&mut self, prompt: &Prompt) -> Result<Input, ApiError> {
        let dialect = &self.served.dialect;
        let mends_echo = Plan::mends_echo(self.request, self.wire, dialect);
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text(text) => {
                self.check_text_length(text).await?;
                return Ok(Input {
                    prompt: Some(prompt.clone()),
                    tokens: None,
                    echo: mends_echo.then(|| text.clone()),
                });
            }
        };
        self.check_length(ids.len())?;
        let echo = match mends_echo {
            true => Some(self.served.tokenizer(self.details)?.decode(ids).await?),
            false => None,
        };
        let prompt = match dialect.prompts {
            PromptForm::Tokens if self.request.has_written_ids() => None,
            PromptForm::Tokens => Some(prompt.clone()),
            _ => Some(Prompt::Text(self.detokenize(ids).await?)),
        };
        Ok(Input {
            prompt,
            tokens: Some(ids.len() as u32),
            echo,
        })
    }

    async fn detokenize(&mut self, ids: &[u32]) -> Result<String, ApiError> {
        let (text, again) = self
            .served
            .tokenizer(self.details)?
            .to_text_prompt(ids)
            .await?;
        if again == ids {
            return Ok(text);
        }
        if self.served.model.config.strict_tokens {
            let position = ids
                .iter()
                .zip(&again)
                .take_while(|(sent, seen)| sent == seen)
                .count();
            let message = format!(
                "backend `{}` takes only text, and these {} token ids would reach it as {} others, \
                 differing from position {position}; `strict_tokens` forbids that",
                self.served.backend,
                ids.len(),
                again.len()
            );
            return Err(ApiError::new(400, "prompt_drift", message)
                .with_kind(ErrorKind::Unsupported)
                .with_param(self.request.endpoint.input_key()));
        }
        self.check_length(again.len())?;
        *self.drift.get_or_insert(0) += again.len() as i64 - ids.len() as i64;
        Ok(text)
    }

    /// A token is at least a byte, so short text needs no counting; nor does an engine that checks.
    fn may_overflow(&self, bytes: usize) -> Option<usize> {
        let context = self.details.context? as usize;
        (!self.served.dialect.quirks.guards_context && bytes + 2 >= context).then_some(context)
    }

    async fn check_text_length(&self, text: &str) -> Result<(), ApiError> {
        let Some(context) = self.may_overflow(text.len()) else {
            return Ok(());
        };
        // Each word is a token at least. That spares counting a huge text, and needs no tokenizer.
        let words = text.split_whitespace().count();
        match &self.details.tokenizer {
            Some(tokenizer) if words <= context => {
                self.check_length(tokenizer.encode_past(text, true, context).await?.len())
            }
            _ => self.check_length(words),
        }
    }

    async fn check_chat_length(&self) -> Result<(), ApiError> {
        let fields = &self.request.fields;
        let bytes = ["messages", "tools"]
            .iter()
            .filter_map(|key| fields.raw(key))
            .map(str::len)
            .sum::<usize>();
        if !self.wire.is_chat() || self.may_overflow(bytes + TEMPLATE_ALLOWANCE).is_none() {
            return Ok(());
        }
        let text = crate::chat_text(fields);
        self.check_text_length(&text).await?;
        match &self.details.tokenizer {
            // Without a template that can render them, the messages are counted at their least.
            Some(tokenizer) => match tokenizer.encode_chat(fields).await {
                Ok(ids) => self.check_length(ids.len()),
                Err(_) => {
                    let messages = fields
                        .get::<Vec<IgnoredAny>>("messages")
                        .map_or(0, |all| all.len());
                    self.check_length(
                        tokenizer.encode(&text, false).await?.len() + TOKENS_PER_MESSAGE * messages,
                    )
                }
            },
            None => Ok(()),
        }
    }

    fn check_length(&self, tokens: usize) -> Result<(), ApiError> {
        let generates = self.request.endpoint.generates() && self.request.max_tokens != Some(0);
        match self.details.context {
            Some(context) if tokens + usize::from(generates) > context as usize => {
                let backend = &self.served.backend;
                let message = format!(
                    "the prompt has at least {tokens} tokens, which does not fit the context length of \
                     backend `{backend}`, {context} tokens"
                );
                Err(ApiError::new(400, "context_length_exceeded", message)
                    .with_kind(ErrorKind::Unsupported)
                    .with_param(self.request.endpoint.input_key()))
            }
            _ => Ok(()),
        }
    }
}
