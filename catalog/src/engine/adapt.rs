//! Fits a request to one backend: checks ids and lengths, renders chat, and detokenizes.

use std::collections::HashMap;

use paceline_protocol::{
    ApiError, Call, Endpoint, Engine, ErrorKind, Input, Object, Plan, Prompt, PromptForm, Reader,
    Request, RequestLimits, Target, Wire, check_vocabulary,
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
    /// The kinds of repair that the request needed.
    pub repairs: Vec<&'static str>,
    /// Whether the engine is asked for a chat, in place of the client's own API.
    pub is_translated: bool,
}

impl Served {
    /// Refuses a request that needs a feature which this backend lacks.
    pub fn supports(&self, request: &Request) -> Result<(), ApiError> {
        let chat = self.translate(request)?;
        let request = chat.as_ref().unwrap_or(request);
        Wire::choose(request, &self.target(false))?;
        let has_ids = matches!(request.prompts.first(), Some(Prompt::Tokens(_)));
        match self.details.get() {
            Some(details) if has_ids && self.dialect.prompts != PromptForm::Tokens => {
                self.tokenizer(details).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Plans the calls that give `request` its answer on this backend, or refuses it.
    pub async fn fit(&self, request: &Request, always_stream: bool) -> Result<Fitted, ApiError> {
        let chat = self.translate(request)?;
        let request = chat.as_ref().unwrap_or(request);
        let target = self.target(always_stream);
        let wire = Wire::choose(request, &target)?;
        let details = self.details().await?;
        self.check_ids(request, details.vocabulary)?;

        let mut fitting = Fitting {
            served: self,
            details,
            request,
            wire,
            drift: None,
        };
        let inputs = fitting.inputs().await?;

        // A chat has no limit by default, but the completion that stands in for it may have one.
        let mut max_tokens = request.max_tokens;
        if fitting.renders_chat()
            && let Some((context, used)) = details.context.zip(inputs[0].tokens)
        {
            max_tokens.get_or_insert(context.saturating_sub(used));
        }

        let mut repairs = fitting.repairs(&inputs);
        repairs.extend(chat.is_some().then_some("translate"));
        Ok(Fitted {
            plan: Plan::new(request, &target, wire, inputs, max_tokens, rand::random()),
            drift: fitting.drift,
            template: fitting.template(),
            repairs,
            is_translated: chat.is_some(),
        })
    }

    /// The chat to send in place of a request whose route this backend lacks.
    fn translate(&self, request: &Request) -> Result<Option<Request>, ApiError> {
        if !request.endpoint.can_be_chat() {
            return Ok(None);
        }
        let lacks_route = !self.dialect.quirks.newer_apis
            || self.missing_routes.load().contains(&request.endpoint);
        // A server of unknown kind takes only chat prompts whether or not it has these routes.
        let is_kept_to_chat =
            self.dialect.prompts == PromptForm::Chat && self.dialect.engine != Engine::Openai;
        if lacks_route {
            let chat = request
                .as_chat()
                .map_err(|error| error.within(format_args!("backend `{}`", self.backend)));
            return chat.map(Some);
        }
        Ok(is_kept_to_chat.then(|| request.as_chat().ok()).flatten())
    }

    /// Takes note if `error` shows that the engine has no route for `request`, and returns whether it does.
    #[doc(hidden)]
    pub fn learns_to_translate(&self, request: &Request, error: &ApiError) -> bool {
        let is_about_the_route = error.from_engine
            && matches!(error.status, 404 | 405)
            && !error.message.to_lowercase().contains("model");
        // A stored response may be what was not found, and such a request is no chat.
        if !(request.endpoint.can_be_chat() && is_about_the_route && request.as_chat().is_ok()) {
            return false;
        }
        self.missing_routes.rcu(|known| {
            let others = known
                .iter()
                .copied()
                .filter(|&route| route != request.endpoint);
            others.chain([request.endpoint]).collect::<Vec<_>>()
        });
        true
    }

    fn check_ids(&self, request: &Request, vocabulary: Option<u32>) -> Result<(), ApiError> {
        if let Some(size) = vocabulary {
            check_vocabulary(request.endpoint.input_key(), &request.prompts, size)?;
        }

        let other_fields = if self.dialect.quirks.trusts_ids {
            &ID_FIELDS[..]
        } else {
            &ID_FIELDS[..1]
        };
        for key in other_fields {
            check_id_field(&request.fields, key, vocabulary)?;
        }
        Ok(())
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

/// One request, while it is being fitted to one backend.
struct Fitting<'a> {
    served: &'a Served,
    details: &'a Details,
    request: &'a Request,
    wire: Wire,
    drift: Option<i64>,
}

impl Fitting<'_> {
    /// Whether we apply the chat template, and the engine gets a completion.
    fn renders_chat(&self) -> bool {
        self.request.endpoint == Endpoint::Chat && !self.wire.is_chat()
    }

    /// One for each prompt, and so at least one.
    async fn inputs(&mut self) -> Result<Vec<Input>, ApiError> {
        let request = self.request;
        let mut rendered = None;
        if self.renders_chat()
            && let Some(local) = &self.served.model.tokenizer
        {
            let tokenizer = Tokenizer::Local(local.clone());
            rendered = Some(Prompt::Tokens(
                tokenizer.encode_chat(&request.fields).await?,
            ));
        }

        let key = request.endpoint.input_key();
        let mut inputs = Vec::with_capacity(request.prompts.len());
        for (position, prompt) in request.prompts.iter().chain(&rendered).enumerate() {
            match self.input(prompt).await {
                Ok(input) => inputs.push(input),
                Err(error) if request.prompts.len() > 1 => {
                    return Err(error.within(format_args!("{key}[{position}]")));
                }
                Err(error) => return Err(error),
            }
        }

        // The engine gets the messages as they are.
        if inputs.is_empty() {
            self.check_chat_length().await?;
            inputs.push(Input::default());
        }
        Ok(inputs)
    }

    /// Who puts a chat template on the prompt, where that is not simply the model's own.
    fn template(&self) -> Option<&'static str> {
        match (self.request.endpoint, self.wire.is_chat()) {
            (Endpoint::Completions, true) => Some("added"),
            (Endpoint::Chat, false) => Some("gateway"),
            (Endpoint::Chat, true) if self.served.dialect.quirks.own_template => Some("engine"),
            _ => None,
        }
    }

    /// The names under which the metrics count what this request needed.
    fn repairs(&self, inputs: &[Input]) -> Vec<&'static str> {
        let request = self.request;
        let dialect = &self.served.dialect;
        let is_batch = inputs.len() > 1 && request.endpoint == Endpoint::Completions;
        let had_ids = inputs[0].tokens.is_some()
            && matches!(request.prompts.first(), None | Some(Prompt::Tokens(_)));

        let repairs = [
            ("batch", is_batch),
            ("samples", request.n > 1 && !dialect.quirks.samples),
            (
                "detokenize",
                had_ids && dialect.prompts != PromptForm::Tokens,
            ),
            ("echo", inputs[0].echo.is_some()),
            (
                "template",
                matches!(self.template(), Some("added" | "gateway")),
            ),
            ("raw_prompt", self.wire == Wire::OllamaGenerate),
        ];

        repairs
            .into_iter()
            .filter_map(|(kind, is_needed)| is_needed.then_some(kind))
            .collect()
    }

    async fn input(&mut self, prompt: &Prompt) -> Result<Input, ApiError> {
        let dialect = &self.served.dialect;
        let repairs_echo = Plan::mends_echo(self.request, self.wire, dialect);
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text(text) => {
                self.check_text_length(text).await?;
                return Ok(Input {
                    prompt: Some(prompt.clone()),
                    tokens: None,
                    echo: repairs_echo.then(|| text.clone()),
                });
            }
        };

        self.check_length(ids.len())?;
        let echo = if repairs_echo {
            Some(self.served.tokenizer(self.details)?.decode(ids).await?)
        } else {
            None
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
