//! Counts the tokens of a row's prompts, and chooses the length of each reply.

use paceline_protocol::{Endpoint, check_vocabulary};
use paceline_run::profile::WorkloadSpec;
use rand_chacha::ChaCha8Rng;

use super::constraints::Constraints;
use crate::file::{Content, Request, Row};
use crate::own::literal::{self, Literal, Script};
use crate::request::raw;
use crate::seed::Seed;

/// More than any chat template adds.
const TEMPLATE_ALLOWANCE: u64 = 512;

pub(super) struct LengthCounter<'a> {
    pub(super) spec: &'a WorkloadSpec,
    pub(super) limits: &'a Constraints,
    /// Otherwise only the rows that might overflow a context are tokenized.
    pub(super) counts_all: bool,
    /// Makes a round's prefix, if prompts get one.
    pub(super) prefix_seed: Option<Seed>,
    /// Draws the output lengths that rows do not state.
    pub(super) rng: ChaCha8Rng,
}

impl LengthCounter<'_> {
    /// Fills in the row's lengths, and returns the most tokens of context that any of its turns needs.
    pub(super) async fn settle(&mut self, row: &mut Row) -> Result<u64, String> {
        let mut longest = 0;
        for request in row.requests_mut() {
            longest = longest.max(self.settle_request(request).await?);
        }
        Ok(longest)
    }

    async fn settle_request(&mut self, row: &mut Request) -> Result<u64, String> {
        let is_stated = row.output > 0 && self.spec.output_tokens.is_none();
        let of_row = is_stated.then_some(row.output);
        match &mut row.content {
            Content::Sizes(sizes) => {
                row.output = of_row.unwrap_or_else(|| self.draw_output());
                Ok(context_needed(
                    self.spec.default_endpoint(),
                    sizes.prompt,
                    row.output,
                ))
            }
            Content::Literal(literal) => {
                let mut outputs = Vec::new();
                for turn in 0..literal.turn_count() {
                    let own = self.own_output(literal, turn, of_row).await;
                    outputs.push(own.unwrap_or_else(|| self.draw_output()));
                }
                self.count_prompts(literal, outputs).await
            }
        }
    }

    fn draw_output(&mut self) -> u32 {
        self.spec.output_lengths().draw(&mut self.rng)
    }

    /// The output length that the file gives for a turn, unless the profile sets one for all.
    async fn own_output(&self, literal: &Literal, turn: usize, of_row: Option<u32>) -> Option<u32> {
        if self.spec.output_tokens.is_some() {
            return None;
        }

        // A transcript's limit is for its last turn, and says nothing of the earlier ones.
        let stated = literal.script.stated_output(turn).or(of_row);
        let is_transcript = matches!(literal.script, Script::Transcript { .. });
        let is_last = turn + 1 == literal.turn_count();
        if stated.is_some() && (is_last || !is_transcript) {
            return stated;
        }

        let tokenizer = self.limits.tokenizer.as_ref().filter(|_| self.counts_all);
        literal.reply_length(turn, tokenizer).await.or(stated)
    }

    async fn count_prompts(&self, literal: &mut Literal, outputs: Vec<u32>) -> Result<u64, String> {
        // A token is at least a byte.
        let all_outputs: u64 = outputs.iter().copied().map(u64::from).sum();
        let at_most = literal.script.bytes() as u64 + all_outputs + TEMPLATE_ALLOWANCE;
        let may_overflow = self
            .limits
            .context
            .is_some_and(|context| at_most > context.into());
        let tokenizer = self
            .limits
            .tokenizer
            .as_ref()
            .filter(|_| self.counts_all || may_overflow);
        let vocabulary = self.limits.vocabulary.unwrap_or(u32::MAX);

        let mut longest = 0;
        for (turn, output) in outputs.into_iter().enumerate() {
            let (endpoint, body) = literal.body(turn, self.spec, self.prefix_seed);
            let prompts = literal::parse(endpoint, raw(&body).get())?.prompts;
            check_vocabulary(endpoint.input_key(), &prompts, vocabulary)
                .map_err(|error| error.message)?;

            let (tokens, is_exact) = literal::count(&prompts, &body, tokenizer).await;
            // Another API renders its messages in its own way.
            let is_known = is_exact && endpoint != Endpoint::Messages;
            literal.lengths.push((is_known.then_some(tokens), output));
            longest = longest.max(context_needed(endpoint, tokens, output));
        }
        Ok(longest)
    }
}

fn context_needed(endpoint: Endpoint, prompt: u32, output: u32) -> u64 {
    let generated = if endpoint.generates() { output } else { 0 };
    u64::from(prompt) + u64::from(generated)
}
