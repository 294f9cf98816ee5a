//! A file's own prompts, requests and conversations, sent as they are written.

use paceline_catalog::{Tokenizer, chat_text};
use paceline_protocol::{Endpoint, Object, Prompt, Request, RequestLimits};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::sharing::Overlap;
use super::{Fields, Seed, Turn, count_chat, fields, mark, raw};
use crate::profile::{Api, WorkloadSpec};

/// Stands in for a reply that a dataset does not have. Each word is one token to most models.
const FILLER: [&str; 8] = ["Here", "is", "what", "I", "think", "about", "that", "question"];

#[derive(Debug)]
pub(super) struct Literal {
    pub(super) script: Script,
    /// Per turn, once the row has been measured: the prompt's length if it was counted, and the output's.
    pub(super) lengths: Vec<(Option<u32>, u32)>,
    pub(super) overlap: Overlap,
}

#[derive(Debug)]
pub(super) enum Script {
    Request { endpoint: Endpoint, body: Box<RawValue> },
    Dialogue { system: Option<String>, exchanges: Vec<Exchange> },
}

#[derive(Debug)]
pub(super) struct Exchange {
    pub(super) question: String,
    pub(super) reply: Option<String>,
}

/// The first thing that a row gives a model to read.
#[derive(Clone)]
pub(crate) enum Opening {
    Prompt(Prompt),
    Messages(Value),
}

impl Script {
    /// A bare prompt goes to the profile's endpoint.
    pub(super) fn request(mut body: Fields, endpoint: Option<Endpoint>, spec: &WorkloadSpec) -> Self {
        let own = [Endpoint::Chat, Endpoint::Embeddings]
            .into_iter()
            .find(|endpoint| body.contains_key(endpoint.input_key()));
        let target =
            endpoint.or(own.filter(|_| !body.contains_key("prompt"))).unwrap_or(spec.default_endpoint());
        if endpoint.is_none()
            && target != Endpoint::Completions
            && let Some(prompt) = body.shift_remove("prompt")
        {
            if target == Endpoint::Chat && !prompt.get().starts_with('"') {
                // Only text can be a message.
                body.insert("prompt".to_owned(), prompt);
                return Self::Request { endpoint: Endpoint::Completions, body: raw(&body) };
            }
            let input = if target == Endpoint::Chat {
                raw(&json!([{"role": "user", "content": prompt}]))
            } else {
                prompt
            };
            body.insert(target.input_key().to_owned(), input);
        }
        Self::Request { endpoint: target, body: raw(&body) }
    }

    /// What the model reads first, without a template.
    pub(super) fn leading_text(&self) -> String {
        match self {
            Self::Dialogue { system, exchanges } => {
                system.iter().chain([&exchanges[0].question]).cloned().collect()
            }
            Self::Request { endpoint, body } => {
                let body = Object::parse(body.get()).unwrap_or_default();
                match endpoint {
                    Endpoint::Chat => body.raw("tools").unwrap_or_default().to_owned() + &chat_text(&body),
                    // Each id becomes a word.
                    Endpoint::Completions => body
                        .get("prompt")
                        .unwrap_or_else(|| body.raw("prompt").unwrap_or_default().replace(',', " ")),
                    _ => String::new(),
                }
            }
        }
    }

    /// An upper bound on any turn's prompt, but for filler and template.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Request { body, .. } => body.get().len(),
            Self::Dialogue { system, exchanges } => {
                let said =
                    exchanges.iter().flat_map(|exchange| exchange.reply.iter().chain([&exchange.question]));
                said.chain(system).map(|text| text.len() + 32).sum()
            }
        }
    }
}

impl Literal {
    pub(super) fn turn_count(&self) -> usize {
        match &self.script {
            Script::Request { .. } => 1,
            Script::Dialogue { exchanges, .. } => exchanges.len(),
        }
    }

    pub(super) fn opening(&self) -> Option<Opening> {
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
    pub(super) async fn reply_length(&self, turn: usize, tokenizer: Option<&Tokenizer>) -> Option<u32> {
        let Script::Dialogue { exchanges, .. } = &self.script else { return None };
        let ids = tokenizer?.encode(exchanges[turn].reply.as_ref()?, false).await.ok()?;
        Some((ids.len() as u32).max(1))
    }

    /// Needs the lengths of the turns before this one. `mark` is the round's, if prompts are marked.
    pub(super) fn body(&self, turn: usize, spec: &WorkloadSpec, mark: Option<Seed>) -> (Endpoint, Fields) {
        let (endpoint, mut body) = self.as_written(turn, spec);
        mark.inspect(|&round| mark::put_before(endpoint, &mut body, round));
        (endpoint, body)
    }

    fn as_written(&self, turn: usize, spec: &WorkloadSpec) -> (Endpoint, Fields) {
        let (system, exchanges) = match &self.script {
            Script::Request { endpoint, body } => {
                return (*endpoint, serde_json::from_str(body.get()).unwrap_or_default());
            }
            Script::Dialogue { system, exchanges } => (system, exchanges),
        };
        let mut said: Vec<(&str, String)> = system.iter().map(|text| ("system", text.clone())).collect();
        for (exchange, &(_, length)) in exchanges[..turn].iter().zip(&self.lengths) {
            let filler =
                || FILLER.iter().cycle().take(length as usize).copied().collect::<Vec<_>>().join(" ");
            said.extend([
                ("user", exchange.question.clone()),
                ("assistant", exchange.reply.clone().unwrap_or_else(filler)),
            ]);
        }
        said.push(("user", exchanges[turn].question.clone()));
        let (endpoint, input) = match spec.endpoint {
            None | Some(Api::Chat) => (
                Endpoint::Chat,
                said.iter().map(|(role, text)| json!({"role": role, "content": text})).collect(),
            ),
            Some(_) => (
                spec.default_endpoint(),
                Value::from(said.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("\n\n")),
            ),
        };
        (endpoint, fields([(endpoint.input_key(), input)]))
    }

    /// `common_tokens` is what any two prompts share.
    pub(super) fn turns(&self, spec: &WorkloadSpec, mark: Option<Seed>, common_tokens: u32) -> Vec<Turn> {
        let turn = |(turn, &(prompt_tokens, output_tokens)): (usize, &(Option<u32>, u32))| {
            let (endpoint, fields) = self.body(turn, spec, mark);
            let planned_cache = match (spec.cache, self.overlap, turn.checked_sub(1)) {
                (Some(true), ..) => None,
                (Some(false), ..) | (None, Overlap::None, None) => Some(common_tokens),
                (None, Overlap::Prefix { own_words }, None) => {
                    prompt_tokens.zip(own_words).map(|(all, own)| all.saturating_sub(own))
                }
                // Two conversations that open alike may go on alike.
                (None, Overlap::Prefix { own_words: None | Some(0) }, Some(_)) => None,
                (None, _, Some(earlier)) => {
                    self.lengths[earlier].0.map(|prompt| prompt + self.lengths[earlier].1)
                }
            };
            Turn { endpoint, fields, prompt_tokens, output_tokens, planned_cache }
        };
        self.lengths.iter().enumerate().map(turn).collect()
    }
}

/// The longest of a request's prompts, in tokens, and whether that is the exact length of all of it.
pub(super) async fn count(prompts: &[Prompt], body: &Fields, tokenizer: Option<&Tokenizer>) -> (u32, bool) {
    if let Some(messages) = body.get("messages").filter(|_| prompts.is_empty()) {
        // Tools lengthen a prompt in ways that only the engine knows.
        let is_plain =
            !["tools", "functions", "chat_template_kwargs"].iter().any(|key| body.contains_key(*key));
        let at_least = || (messages.get().split_whitespace().count() as u32, false);
        return count_chat(tokenizer, messages).await.map_or_else(at_least, |tokens| (tokens, is_plain));
    }
    let (mut longest, mut is_exact) = (0, prompts.len() == 1);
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
pub(super) fn parse(endpoint: Endpoint, body: &str) -> Result<Request, String> {
    let (limits, no_defaults) = (RequestLimits::default(), Object::default());
    let request = Request::open(body.as_bytes(), &limits)
        .and_then(|(fields, _)| Request::new(endpoint, fields, &no_defaults, &limits));
    request.map_err(|error| error.message)
}
