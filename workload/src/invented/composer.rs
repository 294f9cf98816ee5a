//! Prompts made up to an exact length, for a synthetic workload or a trace that has only lengths.

use std::sync::Arc;

use paceline_catalog::{LocalTokenizer, Tokenizer};
use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::WorkloadSpec;
use rand::Rng;
use serde_json::{Value, json};

use super::words::{Word, Words};
use crate::conversation::{Turn, count_chat, fields};
use crate::own::{images, literal};
use crate::seed::Seed;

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
        let rng = &mut round.with("request", seq).rng();
        if self.endpoint == Endpoint::Rerank || spec.batch_size() > 1 {
            return Ok((vec![self.batch(spec, rng, form)?], false));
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
        loop {
            let output = spec.output_lengths().draw(rng);
            let mut turn = self.turn(&history, output, cached, form)?;
            if !pictures.is_empty() {
                let mut messages = self.messages(&history);
                let mut content = literal::content(
                    messages[0]["content"].as_str().unwrap_or_default(),
                    &pictures,
                );
                // A shared prefix must come first to be one.
                if let Some(parts) = content.as_array_mut() {
                    parts.rotate_right(usize::from(shared > 0));
                }
                messages[0]["content"] = content;
                // Only an engine knows how many tokens it makes of a picture.
                turn.fields = fields([("messages", messages)]);
                turn.prompt_tokens = None;
            }

            turns.push(turn);
            if turns.len() == spec.turn_count() as usize {
                return Ok((turns, shared > 0));
            }
            cached = turns.last().and_then(|turn| turn.prompt_tokens);
            // The reply in the history is made up too, so that it is the same on every backend.
            let question = spec.prompt_lengths().draw(rng);
            history.extend([output, question].map(|length| self.words.draw(length, rng)));
        }
    }

    /// Texts to embed, or documents to rank against a query.
    fn batch(
        &self,
        spec: &WorkloadSpec,
        rng: &mut impl Rng,
        form: PromptForm,
    ) -> Result<Turn, BenchError> {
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

        let mut body = fields([(self.endpoint.input_key(), inputs.into())]);
        if ranks {
            body.extend(fields([(
                "query",
                self.prompt(&self.words.draw(QUERY_TOKENS, rng), form)?,
            )]));
        }

        // How a query is joined to each document is the engine's affair.
        Ok(Turn {
            prompt_tokens: (!ranks).then_some(tokens),
            ..Turn::new(self.endpoint, body)
        })
    }

    /// Rows that share block ids get the same words there, within one round.
    pub(crate) fn follow_trace(
        &self,
        row: &crate::file::Sizes,
        output: u32,
        round: Seed,
        seq: u64,
        form: PromptForm,
    ) -> Result<Turn, BenchError> {
        let length = row.prompt.saturating_sub(self.overhead()).max(1);
        let mut words = Vec::with_capacity(length as usize);
        let mut left = length;
        for &block in &row.blocks {
            let wanted = row.block_tokens.min(left);
            words.extend(
                self.words
                    .draw(wanted, &mut round.with("block", block.into()).rng()),
            );
            left -= wanted;
        }

        words.extend(self.words.draw(left, &mut round.with("request", seq).rng()));
        self.turn(
            &[words],
            output,
            row.blocks.is_empty().then(|| self.overhead()),
            form,
        )
    }

    fn turn(
        &self,
        history: &[Vec<Word>],
        output: u32,
        planned_cache: Option<u32>,
        form: PromptForm,
    ) -> Result<Turn, BenchError> {
        let word_count = history
            .iter()
            .map(|words| self.words.length(words))
            .sum::<u32>();
        let (input, prompt_tokens) = match self.endpoint {
            Endpoint::Chat => (
                self.messages(history),
                self.template_tokens
                    .get(history.len() / 2)
                    .map(|template| template + word_count),
            ),
            _ => (
                self.prompt(&history[0], form)?,
                Some(word_count + self.words.frame_length()),
            ),
        };

        let bare = Turn::new(self.endpoint, fields([(self.endpoint.input_key(), input)]));
        Ok(Turn {
            prompt_tokens,
            output_tokens: output,
            planned_cache,
            ..bare
        })
    }

    fn prompt(&self, words: &[Word], form: PromptForm) -> Result<Value, BenchError> {
        let ids = self.words.ids(words);
        if form == PromptForm::Tokens {
            return Ok(ids.into());
        }
        let text = self.words.prompt_text(words);
        match &self.verifier {
            Some(tokenizer) if tokenizer.encode(&text, true)? != ids => Err(BenchError::Failed(
                "this tokenizer merges across words, so a text prompt cannot be made token-exact"
                    .to_owned(),
            )),
            _ => Ok(text.into()),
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
