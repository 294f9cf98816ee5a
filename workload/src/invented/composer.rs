//! Prompts made up to an exact length, for a synthetic workload or a trace that has only lengths.

use std::sync::Arc;

use paceline_catalog::{LocalTokenizer, Tokenizer};
use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::WorkloadSpec;
use rand::Rng;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::words::{Word, Words};
use crate::own::{images, literal};
use crate::request::{Body, Fields, Part, Prefix, count_chat, fields, raw};
use crate::seed::Seed;
use crate::session::{Draft, Link, Turn};

/// Opens each chat message. Templates trim a leading space, which would change the first word's token.
const LEAD_IN: &str = "Words:";
const QUERY_TOKENS: u32 = 16;

pub(crate) struct Composer {
    words: Words,
    endpoint: Endpoint,
    /// What the template adds to a conversation of 1, 2, … user messages. Empty if that is unknown.
    template_tokens: Vec<u32>,
    verifier: Option<Arc<LocalTokenizer>>,
}

impl Composer {
    pub(crate) async fn new(
        words: Words,
        spec: &WorkloadSpec,
        tokenizer: Option<&Tokenizer>,
    ) -> Self {
        let verifier = match tokenizer {
            Some(Tokenizer::Local(local)) => Some(local.clone()),
            _ => None,
        };
        let mut composer = Self {
            words,
            endpoint: spec.default_endpoint(),
            template_tokens: Vec::new(),
            verifier,
        };

        if composer.endpoint == Endpoint::Chat && composer.words.has_text() {
            for messages in (1..2 * spec.turn_count()).step_by(2) {
                let sample = composer.messages(&vec![vec![0]; messages as usize]);
                let Some(tokens) = count_chat(tokenizer, &sample).await else {
                    break;
                };
                composer
                    .template_tokens
                    .push(tokens.saturating_sub(messages));
            }
        }
        composer
    }

    /// The tokens of a first prompt that are not ours to choose.
    pub(crate) fn overhead(&self) -> u32 {
        match self.endpoint {
            Endpoint::Chat => self.template_tokens.first().copied().unwrap_or(0),
            _ => self.words.frame_length(),
        }
    }

    /// The most tokens that the last turn can need, output included.
    pub(crate) fn longest(&self, spec: &WorkloadSpec) -> u64 {
        let output = if !self.endpoint.generates() {
            0
        } else {
            spec.output_lengths().longest()
        };
        let later_template = self
            .template_tokens
            .last()
            .map_or(0, |all| all.saturating_sub(self.overhead()));
        u64::from(spec.turn_count()) * u64::from(spec.prompt_lengths().longest() + output)
            + u64::from(later_template)
    }

    /// A conversation, and whether it opens with a shared prefix.
    pub(crate) fn invent(
        &self,
        spec: &WorkloadSpec,
        round: Seed,
        seq: u64,
        form: PromptForm,
    ) -> Result<(Vec<Turn>, bool), BenchError> {
        let own_seed = round.with("request", seq);
        let rng = &mut own_seed.rng();
        if self.endpoint == Endpoint::Rerank || spec.batch_size() > 1 {
            let draft = Draft::Written(self.batch(spec, rng, form)?.into());
            return Ok((vec![Turn::new(Link::default(), 0, draft)], false));
        }

        let own_words = spec
            .prompt_lengths()
            .draw(rng)
            .saturating_sub(self.overhead())
            .max(1);

        // At least the last word is the request's own.
        let shared = if rng.random_bool(spec.prefix_hit_rate.unwrap_or(1.0)) {
            spec.prefix_tokens.min(own_words - 1)
        } else {
            0
        };
        let group = round.with(
            "prefix",
            rng.random_range(0..spec.prefix_groups.map_or(1, u64::from)),
        );
        let mut first: Vec<Word> = self.words.draw(shared, &mut group.rng());
        first.extend(self.words.draw(own_words - shared, rng));

        let mut history = vec![first];
        let mut turns = Vec::<Turn>::new();
        let mut cached = Some(self.overhead() + shared)
            .filter(|_| self.endpoint != Endpoint::Chat || !self.template_tokens.is_empty());
        let pictures = spec
            .images
            .into_iter()
            .flat_map(|images| (0..images.count).map(move |_| images));
        let pictures: Vec<_> = pictures.map(|images| images::invent(images, rng)).collect();
        let common = (shared > 0).then(|| Part {
            key: group.0,
            end: self.overhead() + shared,
        });
        loop {
            let output = spec.output_lengths().draw(rng);
            let mut body = self.body(&history, form)?;
            body.planned_cache = cached;
            if !pictures.is_empty() {
                self.add_pictures(&mut body, &history, &pictures, shared > 0);
            }
            let own = (spec.turn_count() > 1).then_some(own_seed);
            body.prefix = self.prefix(&body, &history, common, own);
            cached = body.prompt_tokens;

            let link = Link::in_a_row(turns.len(), spec.think_time);
            turns.push(Turn::new(link, output, Draft::Written(body.into())));
            if turns.len() == spec.turn_count() as usize {
                return Ok((turns, shared > 0));
            }
            // The reply in the history is made up too, so that it is the same on every backend.
            let question = spec.prompt_lengths().draw(rng);
            history.extend([output, question].map(|length| self.words.draw(length, rng)));
        }
    }

    fn add_pictures(
        &self,
        body: &mut Body,
        history: &[Vec<Word>],
        pictures: &[String],
        has_prefix: bool,
    ) {
        let mut messages = self.messages(history);
        let mut content = literal::content(
            messages[0]["content"].as_str().unwrap_or_default(),
            pictures,
        );
        // A shared prefix must come first to be one.
        if let Some(parts) = content.as_array_mut() {
            parts.rotate_right(usize::from(has_prefix));
        }
        messages[0]["content"] = content;
        body.fields = fields([("messages", messages)]);
        // Only an engine knows how many tokens it makes of a picture.
        body.prompt_tokens = None;
    }

    /// `own` is given where later turns will repeat all of this one.
    fn prefix(
        &self,
        body: &Body,
        history: &[Vec<Word>],
        common: Option<Part>,
        own: Option<Seed>,
    ) -> Prefix {
        let end = body
            .prompt_tokens
            .unwrap_or_else(|| self.overhead() + self.token_count(history));
        let own = own.map(|Seed(key)| Part { key, end });
        Prefix {
            parts: common.into_iter().chain(own).collect(),
            rough_length: body.prompt_tokens.is_none().then_some(end),
        }
    }

    /// Texts to embed, or documents to rank against a query.
    fn batch(
        &self,
        spec: &WorkloadSpec,
        rng: &mut impl Rng,
        form: PromptForm,
    ) -> Result<Body, BenchError> {
        let ranks = self.endpoint == Endpoint::Rerank;
        let form = if ranks { PromptForm::Text } else { form };
        let mut inputs = Vec::new();
        let mut tokens = 0;
        for _ in 0..spec.batch_size() {
            let length = spec
                .prompt_lengths()
                .draw(rng)
                .saturating_sub(self.overhead())
                .max(1);
            inputs.push(self.prompt(&self.words.draw(length, rng), form)?);
            tokens += length + self.overhead();
        }

        let mut body = Fields::from([(self.endpoint.input_key().to_owned(), raw(&inputs))]);
        if ranks {
            let query = self.prompt(&self.words.draw(QUERY_TOKENS, rng), form)?;
            body.insert("query".to_owned(), query);
        }

        // How a query is joined to each document is the engine's affair.
        Ok(Body {
            prompt_tokens: (!ranks).then_some(tokens),
            ..Body::new(self.endpoint, body)
        })
    }

    /// A prompt that shares nothing.
    pub(crate) fn lone(
        &self,
        tokens: u32,
        seed: Seed,
        form: PromptForm,
    ) -> Result<Body, BenchError> {
        let length = tokens.saturating_sub(self.overhead()).max(1);
        let mut body = self.body(&[self.words.draw(length, &mut seed.rng())], form)?;
        body.planned_cache = Some(self.overhead());
        Ok(body)
    }

    /// Parts with one key get the same words, under one seed. The BOS or template is counted in the first.
    pub(crate) fn of_parts(
        &self,
        mut parts: Vec<Part>,
        seed: Seed,
        form: PromptForm,
    ) -> Result<Body, BenchError> {
        let mut words = Vec::new();
        let mut start = self.overhead();
        let last = parts.len() - 1;
        parts[last].end = parts[last].end.max(start + 1);
        for part in &mut parts {
            let of_part = seed.with("part", part.key);
            words.extend(self.words.opening(part.end.saturating_sub(start), of_part));
            start = start.max(part.end);
            part.key = of_part.0;
        }

        let mut body = self.body(&[words], form)?;
        body.prefix = Prefix {
            parts,
            rough_length: body.prompt_tokens.is_none().then_some(start),
        };
        Ok(body)
    }

    fn token_count(&self, history: &[Vec<Word>]) -> u32 {
        history.iter().map(|words| self.words.length(words)).sum()
    }

    fn body(&self, history: &[Vec<Word>], form: PromptForm) -> Result<Body, BenchError> {
        let word_count = self.token_count(history);
        let (input, prompt_tokens) = match self.endpoint {
            Endpoint::Chat => (
                raw(&self.messages(history)),
                self.template_tokens
                    .get(history.len() / 2)
                    .map(|template| template + word_count),
            ),
            _ => (
                self.prompt(&history[0], form)?,
                Some(word_count + self.words.frame_length()),
            ),
        };

        let fields = [(self.endpoint.input_key().to_owned(), input)].into();
        Ok(Body {
            prompt_tokens,
            ..Body::new(self.endpoint, fields)
        })
    }

    fn prompt(&self, words: &[Word], form: PromptForm) -> Result<Box<RawValue>, BenchError> {
        let ids = self.words.ids(words);
        if form == PromptForm::Tokens {
            return Ok(raw(&ids));
        }
        let text = self.words.prompt_text(words);
        match &self.verifier {
            Some(tokenizer) if tokenizer.encode(&text, true)? != ids => Err(BenchError::Failed(
                "this tokenizer merges across words, so a text prompt cannot be made token-exact"
                    .to_owned(),
            )),
            _ => Ok(raw(&text)),
        }
    }

    fn messages(&self, history: &[Vec<Word>]) -> Value {
        let roles = ["user", "assistant"].into_iter().cycle();
        let contents = history
            .iter()
            .map(|words| format!("{LEAD_IN}{}", self.words.text(words)));
        roles
            .zip(contents)
            .map(|(role, content)| json!({"role": role, "content": content}))
            .collect()
    }
}
