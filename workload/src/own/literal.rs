//! A file's own prompts, requests and conversations, sent as they are written.

use std::time::Duration;

use paceline_catalog::{Tokenizer, chat_text};
use paceline_protocol::{Endpoint, History, Object, Prompt, Request, RequestLimits};
use paceline_run::profile::{Api, WorkloadSpec};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::round_prefix;
use super::sharing::{self, Overlap};
use crate::request::{Body, Fields, count_chat, fields, raw};
use crate::seed::Seed;

/// Of English, where there is no tokenizer to ask.
pub(crate) const BYTES_PER_TOKEN: usize = 4;
/// Stands in for a reply that a dataset does not have. Each word is one token to most models.
const FILLER: [&str; 8] = [
    "Here", "is", "what", "I", "think", "about", "that", "question",
];

#[derive(Debug)]
pub(crate) struct Literal {
    pub(crate) script: Script,
    /// Per turn, once the row has been measured: the prompt's length if it was counted, and the output's.
    pub(crate) lengths: Vec<(Option<u32>, u32)>,
    pub(crate) overlap: Overlap,
}

#[derive(Debug)]
pub(crate) enum Script {
    Request {
        endpoint: Endpoint,
        body: Box<RawValue>,
        answer: Option<Box<str>>,
    },
    Dialogue {
        system: Option<String>,
        exchanges: Vec<Exchange>,
    },
    /// Each turn sends the messages before one of `ends`, with the same other fields.
    Transcript {
        fields: Box<RawValue>,
        messages: Vec<Box<RawValue>>,
        ends: Vec<usize>,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Exchange {
    pub(crate) question: String,
    pub(crate) images: Vec<String>,
    pub(crate) reply: Option<String>,
    pub(crate) output: Option<u32>,
    /// Before it is asked.
    pub(crate) delay: Option<Duration>,
}

/// The first thing that a row gives a model to read.
#[derive(Clone)]
pub enum Opening {
    Prompt(Prompt),
    Messages(Value),
}

impl Script {
    /// A bare prompt goes to the profile's endpoint.
    pub(crate) fn request(
        mut body: Fields,
        endpoint: Option<Endpoint>,
        spec: &WorkloadSpec,
    ) -> Self {
        let own = [Endpoint::Chat, Endpoint::Embeddings]
            .into_iter()
            .find(|endpoint| body.contains_key(endpoint.input_key()));
        let target = endpoint
            .or(own.filter(|_| !body.contains_key("prompt")))
            .unwrap_or(spec.default_endpoint());
        if endpoint.is_none()
            && target != Endpoint::Completions
            && let Some(prompt) = body.shift_remove("prompt")
        {
            if target == Endpoint::Chat && !prompt.get().starts_with('"') {
                // Only text can be a message.
                body.insert("prompt".to_owned(), prompt);
                return Self::Request {
                    endpoint: Endpoint::Completions,
                    body: raw(&body),
                    answer: None,
                };
            }

            let input = if target == Endpoint::Chat {
                raw(&json!([{"role": "user", "content": prompt}]))
            } else {
                prompt
            };
            body.insert(target.input_key().to_owned(), input);
        }

        Self::Request {
            endpoint: target,
            body: raw(&body),
            answer: None,
        }
    }

    pub(crate) fn endpoint(&self, spec: &WorkloadSpec) -> Endpoint {
        match self {
            Self::Request { endpoint, .. } => *endpoint,
            Self::Dialogue { exchanges, .. }
                if !matches!(spec.endpoint, None | Some(Api::Chat))
                    && exchanges.iter().all(|exchange| exchange.images.is_empty()) =>
            {
                spec.default_endpoint()
            }
            _ => Endpoint::Chat,
        }
    }

    /// What the model reads first, without a template.
    pub(crate) fn leading_text(&self) -> String {
        let of_chat = |body: &Object| {
            let before = ["tools", "system"].map(|key| body.raw(key).unwrap_or_default());
            before.concat() + &chat_text(body)
        };
        match self {
            Self::Dialogue { system, exchanges } => system
                .iter()
                .chain([&exchanges[0].question])
                .cloned()
                .collect(),
            Self::Transcript {
                fields,
                messages,
                ends,
            } => {
                let mut body = Object::parse(fields.get()).unwrap_or_default();
                body.set("messages", &messages[..ends[0]]);
                of_chat(&body)
            }
            Self::Request { endpoint, body, .. } => {
                let body = Object::parse(body.get()).unwrap_or_default();
                let key = endpoint.input_key();
                if key == "messages" {
                    return of_chat(&body);
                }
                // Each id becomes a word.
                let input = body
                    .get(key)
                    .unwrap_or_else(|| body.raw(key).unwrap_or_default().replace(',', " "));
                body.get::<String>("instructions").unwrap_or_default() + &input
            }
        }
    }

    /// Of a prompt that is token ids.
    pub(crate) fn id_count(&self) -> Option<u32> {
        let Self::Request { endpoint, body, .. } = self else {
            return None;
        };
        Some(
            Object::parse(body.get())
                .ok()?
                .get::<Vec<u32>>(endpoint.input_key())?
                .len() as u32,
        )
    }

    /// Everything that it says.
    pub(crate) fn visit_text(&self, mut visit: impl FnMut(&str)) {
        match self {
            Self::Request { body, answer, .. } => [body.get()]
                .into_iter()
                .chain(answer.as_deref())
                .for_each(visit),
            Self::Transcript {
                fields, messages, ..
            } => messages
                .iter()
                .chain([fields])
                .for_each(|raw| visit(raw.get())),
            Self::Dialogue { system, exchanges } => {
                for Exchange {
                    question,
                    images,
                    reply,
                    output,
                    delay,
                } in exchanges
                {
                    let stated = (output.is_some() || delay.is_some())
                        .then(|| format!("{output:?}{delay:?}"));
                    for text in reply.iter().chain([question]).chain(images).chain(&stated) {
                        visit(text);
                    }
                }
                if let Some(text) = system {
                    visit(text);
                }
            }
        }
    }

    /// An upper bound on any turn's prompt, but for filler and template.
    pub(crate) fn bytes(&self) -> usize {
        let mut bytes = 0;
        self.visit_text(|text| bytes += text.len() + 32);
        bytes
    }

    /// The dataset's own answer to a turn, with any calls that it makes.
    pub(crate) fn reply(&self, turn: usize) -> Option<String> {
        match self {
            Self::Request { answer, .. } => answer.as_deref().map(str::to_owned),
            Self::Dialogue { exchanges, .. } => exchanges[turn].reply.clone(),
            Self::Transcript { messages, ends, .. } => {
                let message: Value = serde_json::from_str(messages.get(ends[turn])?.get()).ok()?;
                let parts = message["content"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|part| &part["text"]);
                let said = [&message["reasoning_content"], &message["content"]]
                    .into_iter()
                    .chain(parts)
                    .filter_map(Value::as_str);
                let calls = message["tool_calls"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|call| call["function"].to_string());
                Some(said.map(str::to_owned).chain(calls).collect())
            }
        }
    }

    pub(crate) fn stated_output(&self, turn: usize) -> Option<u32> {
        if let Self::Dialogue { exchanges, .. } = self {
            exchanges[turn].output
        } else {
            None
        }
    }

    pub(crate) fn delay(&self, turn: usize) -> Option<Duration> {
        if let Self::Dialogue { exchanges, .. } = self {
            exchanges[turn].delay
        } else {
            None
        }
    }
}

/// What a user says: the images, then the text.
pub(crate) fn content(text: &str, images: &[String]) -> Value {
    if images.is_empty() {
        return text.into();
    }
    let parts = images
        .iter()
        .map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    // LLaVA's files mark where an image goes.
    parts
        .chain([
            json!({"type": "text", "text": text.replace("<image>\n", "").replace("<image>", "")}),
        ])
        .collect()
}

impl Literal {
    pub(crate) fn turn_count(&self) -> usize {
        match &self.script {
            Script::Request { .. } => 1,
            Script::Dialogue { exchanges, .. } => exchanges.len(),
            Script::Transcript { ends, .. } => ends.len(),
        }
    }

    /// Of a row that is one request with messages.
    pub(crate) fn history(&self) -> Option<History> {
        match &self.script {
            Script::Request { endpoint, body, .. } if endpoint.generates() => {
                History::of(&Object::parse(body.get()).ok()?)
            }
            _ => None,
        }
    }

    pub(crate) fn opening(&self) -> Option<Opening> {
        let (endpoint, body) = self.body(0, &WorkloadSpec::default(), None);
        let request = parse(endpoint, raw(&body).get()).ok()?;
        request
            .prompts
            .into_iter()
            .next()
            .map(Opening::Prompt)
            .or(request.fields.get("messages").map(Opening::Messages))
    }

    /// The length of the dataset's own reply, where it has one.
    pub(crate) async fn reply_length(
        &self,
        turn: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Option<u32> {
        let reply = self.script.reply(turn)?;
        let counted = async { tokenizer?.encode(&reply, false).await.ok() }.await;
        Some(
            counted
                .map_or(reply.len().div_ceil(BYTES_PER_TOKEN), |ids| ids.len())
                .max(1) as u32,
        )
    }

    /// Needs the lengths of the turns before this one. `prefix_seed` makes the round's prefix, if prompts get one.
    pub(crate) fn body(
        &self,
        turn: usize,
        spec: &WorkloadSpec,
        prefix_seed: Option<Seed>,
    ) -> (Endpoint, Fields) {
        let (endpoint, mut body) = self.as_written(turn, spec);
        if let Some(round) = prefix_seed {
            round_prefix::put_before(endpoint, &mut body, round);
        }
        (endpoint, body)
    }

    fn as_written(&self, turn: usize, spec: &WorkloadSpec) -> (Endpoint, Fields) {
        let (system, exchanges) = match &self.script {
            Script::Request { endpoint, body, .. } => {
                return (
                    *endpoint,
                    serde_json::from_str(body.get()).unwrap_or_default(),
                );
            }
            Script::Transcript {
                fields,
                messages,
                ends,
            } => {
                let mut body: Fields = serde_json::from_str(fields.get()).unwrap_or_default();
                body.insert("messages".to_owned(), raw(&messages[..ends[turn]]));
                return (Endpoint::Chat, body);
            }
            Script::Dialogue { system, exchanges } => (system, exchanges),
        };

        let asked = |exchange: &Exchange| ("user", content(&exchange.question, &exchange.images));
        let mut said: Vec<(&str, Value)> = system
            .iter()
            .map(|text| ("system", text.as_str().into()))
            .collect();
        for (exchange, &(_, length)) in exchanges[..turn].iter().zip(&self.lengths) {
            let filler = || {
                FILLER
                    .iter()
                    .cycle()
                    .take(length as usize)
                    .copied()
                    .collect::<Vec<_>>()
                    .join(" ")
            };

            said.extend([
                asked(exchange),
                (
                    "assistant",
                    exchange.reply.clone().unwrap_or_else(filler).into(),
                ),
            ]);
        }

        said.push(asked(&exchanges[turn]));
        let endpoint = self.script.endpoint(spec);
        let input = match endpoint {
            Endpoint::Chat => said
                .iter()
                .map(|(role, text)| json!({"role": role, "content": text}))
                .collect(),
            _ => Value::from(
                said.iter()
                    .filter_map(|(_, text)| text.as_str())
                    .collect::<Vec<_>>()
                    .join("\n\n"),
            ),
        };
        (endpoint, fields([(endpoint.input_key(), input)]))
    }

    /// `common_tokens` is what any two prompts share.
    pub(crate) fn request(
        &self,
        turn: usize,
        spec: &WorkloadSpec,
        prefix_seed: Option<Seed>,
        common_tokens: u32,
    ) -> Body {
        let (endpoint, fields) = self.body(turn, spec, prefix_seed);
        let mut body = Body::new(endpoint, fields);
        (body.prompt_tokens, _) = self.lengths[turn];
        body.planned_cache = self.planned_cache(turn, spec, common_tokens);
        if self.overlap != Overlap::None || self.turn_count() > 1 {
            body.prefix = sharing::prefix_of(&body);
        }
        body
    }

    fn planned_cache(&self, turn: usize, spec: &WorkloadSpec, common_tokens: u32) -> Option<u32> {
        let (prompt_tokens, _) = self.lengths[turn];
        match (spec.cache, self.overlap, turn.checked_sub(1)) {
            (Some(true), ..) => None,
            (Some(false), ..) | (None, Overlap::None, None) => Some(common_tokens),
            (None, Overlap::Prefix { own_words }, None) => {
                Some(prompt_tokens?.saturating_sub(own_words?))
            }
            // Two conversations that open alike may go on alike.
            (
                None,
                Overlap::Prefix {
                    own_words: None | Some(0),
                },
                Some(_),
            ) => None,
            (None, _, Some(earlier)) => {
                let (prompt, output) = self.lengths[earlier];
                Some(prompt? + output)
            }
        }
    }
}

/// The longest of a request's prompts, in tokens, and whether that is the exact length of all of it.
pub(crate) async fn count(
    prompts: &[Prompt],
    body: &Fields,
    tokenizer: Option<&Tokenizer>,
) -> (u32, bool) {
    if prompts.is_empty()
        && let Some(messages) = body.get("messages")
    {
        return count_messages(messages, body, tokenizer).await;
    }

    let mut longest = 0;
    let mut is_exact = prompts.len() == 1;
    for prompt in prompts {
        let tokens = match (prompt, tokenizer) {
            (Prompt::Tokens(ids), _) => Some(ids.len()),
            (Prompt::Text(text), Some(tokenizer)) => {
                tokenizer.encode(text, true).await.ok().map(|ids| ids.len())
            }
            (Prompt::Text(text), None) => {
                longest = longest.max(text.split_whitespace().count());
                None
            }
        };
        is_exact &= tokens.is_some();
        longest = longest.max(tokens.unwrap_or(0));
    }
    (longest as u32, is_exact)
}

/// Reads a row as the gateway would read a request.
pub(crate) fn parse(endpoint: Endpoint, body: &str) -> Result<Request, String> {
    let limits = RequestLimits::default();
    let no_defaults = Object::default();
    let request = Request::open(body.as_bytes(), &limits)
        .and_then(|(fields, _)| Request::new(endpoint, fields, &no_defaults, &limits));
    request.map_err(|error| error.message)
}

/// A chat's length in tokens, and whether that is exact. Otherwise it is the least that it can be.
async fn count_messages(
    messages: &RawValue,
    body: &Fields,
    tokenizer: Option<&Tokenizer>,
) -> (u32, bool) {
    let text = messages.get();
    let has_images = text.contains("\"image");
    if !has_images && let Some(tokens) = count_chat(tokenizer, &messages).await {
        // These lengthen a prompt in ways that only the engine knows.
        let extra_fields = ["tools", "functions", "chat_template_kwargs", "system"];
        let has_extras = extra_fields.iter().any(|&key| body.contains_key(key))
            || text.contains("\"tool_calls\"")
            || text.contains("\"type\"");
        return (tokens, !has_extras);
    }
    (text.split_whitespace().count() as u32, false)
}
