//! What is sent: a function of the seed, the round and a request's number, and of nothing else.

mod file;
mod literal;
mod measure;
mod synthetic;
mod words;

use std::time::Duration;

use indexmap::IndexMap;
use paceline_catalog::Tokenizer;
use paceline_protocol::{Endpoint, Object, PromptForm};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use file::DataFile;

use crate::profile::WorkloadSpec;
use crate::{BenchError, Profile};
use file::{Content, Row};
use synthetic::Composer;
use words::Words;

/// A request's members, each kept as it was written.
pub(crate) type Fields = IndexMap<String, Box<RawValue>>;

/// Splits into independent streams by name, so that no draw depends on how many came before it.
#[derive(Clone, Copy)]
pub(crate) struct Seed(pub(crate) u64);

impl Seed {
    pub(crate) fn with(self, purpose: &str, number: u64) -> Self {
        Self(xxh3_64_with_seed(&number.to_le_bytes(), xxh3_64_with_seed(purpose.as_bytes(), self.0)))
    }

    /// ChaCha's output is fixed for good, unlike that of `StdRng`.
    pub(crate) fn rng(self) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.0)
    }
}

/// One request of a conversation. Most conversations have just one.
pub(crate) struct Turn {
    pub(crate) endpoint: Endpoint,
    pub(crate) fields: Fields,
    pub(crate) prompt_tokens: Option<u32>,
    pub(crate) output_tokens: u32,
    /// How much of the prompt an engine may fairly have cached. `None` is any amount.
    pub(crate) planned_cache: Option<u32>,
    /// A file's own text, which an engine may have seen before.
    pub(crate) is_literal: bool,
}

/// What all the backends of a run have in common.
pub(crate) struct Constraints {
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) context: Option<u32>,
    pub(crate) vocabulary: Option<u32>,
    /// A backend that cannot be sent ids.
    pub(crate) text_only: Option<String>,
}

pub(crate) struct Workload {
    pub(crate) spec: WorkloadSpec,
    /// Empty for a synthetic workload.
    rows: Vec<Row>,
    composer: Composer,
    /// What any two chat prompts share.
    template_tokens: u32,
    pub(crate) skipped_rows: u64,
}

impl Workload {
    pub(crate) async fn build(
        profile: &Profile,
        file: Option<DataFile>,
        limits: &Constraints,
    ) -> Result<Self, BenchError> {
        let spec = profile.workload.clone();
        let tokenizer = limits.tokenizer.as_ref();
        let invents = file
            .as_ref()
            .is_none_or(|file| file.rows.iter().any(|row| matches!(row.content, Content::Sizes(_))));
        let words = match tokenizer.filter(|_| invents) {
            Some(tokenizer) => Words::find(tokenizer, limits.vocabulary).await?,
            None => None,
        };
        let words = words.unwrap_or_else(|| Words::ids_only(limits.vocabulary));
        let is_chat = spec.default_endpoint() == Endpoint::Chat;
        if invents && !words.has_text() && (is_chat || limits.text_only.is_some()) {
            let cause = limits.text_only.as_ref().map_or("chat messages are text".to_owned(), |name| {
                format!("backend `{name}` takes only text")
            });
            let problem = format!(
                "{cause}, and no tokenizer is at hand to make text of an exact length: pass --tokenizer, \
                 or set `models.NAME.tokenizer`"
            );
            return Err(profile.error("workload", problem).into());
        }
        let composer = Composer::new(words, &spec, tokenizer.filter(|_| invents)).await;
        let mut workload = Self { spec, rows: Vec::new(), composer, template_tokens: 0, skipped_rows: 0 };
        match file {
            Some(file) => {
                let empty_chat = serde_json::json!([{"role": "user", "content": "Hi"}]);
                workload.template_tokens = count_chat(tokenizer, &empty_chat).await.unwrap_or(0);
                (workload.rows, workload.skipped_rows) = measure::usable_rows(file, profile, limits).await?;
            }
            None => workload.check_lengths(profile, limits)?,
        }
        Ok(workload)
    }

    fn check_lengths(&self, profile: &Profile, limits: &Constraints) -> Result<(), BenchError> {
        let (overhead, longest) = (self.composer.overhead(), self.composer.longest(&self.spec));
        let problem = match limits.context {
            _ if self.spec.prompt_lengths().longest() <= overhead => {
                format!("must be more than the {overhead} tokens that the template or BOS alone takes")
            }
            Some(context) if longest > context.into() => format!(
                "with the output, a request can need {longest} tokens, and the shortest context among the \
                 backends is {context}"
            ),
            _ => return Ok(()),
        };
        Err(profile.error("workload.prompt_tokens", problem).into())
    }

    /// How many conversations there are before they repeat. `None` if they never do.
    pub(crate) fn row_count(&self) -> Option<u64> {
        Some(self.rows.len() as u64).filter(|&count| count > 0)
    }

    pub(crate) fn has_literal_rows(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.content, Content::Literal(_)))
    }

    /// When a trace's row arrives, counted from its first.
    pub(crate) fn arrival(&self, row: u64) -> Option<Duration> {
        let first = self.rows.first()?.at_micros;
        Some(Duration::from_micros(self.rows.get(row as usize)?.at_micros.abs_diff(first)))
    }

    /// The `seq`th conversation of a round that starts at `first_row`.
    pub(crate) fn conversation(
        &self,
        round: Seed,
        first_row: u64,
        seq: u64,
        form: PromptForm,
    ) -> Result<Vec<Turn>, BenchError> {
        let Some(count) = self.row_count() else { return self.composer.invent(&self.spec, round, seq, form) };
        let row = &self.rows[((first_row + seq) % count) as usize];
        Ok(match &row.content {
            Content::Literal(literal) => {
                literal.turns(&self.spec, (!self.spec.cache).then_some(self.template_tokens))
            }
            // A trace that is gone through again gets other words, as it would in another round.
            Content::Sizes(sizes) => vec![self.composer.follow_trace(
                sizes,
                row.output,
                round.with("pass", seq / count),
                seq,
                form,
            )?],
        })
    }
}

pub(crate) fn raw(value: &(impl Serialize + ?Sized)) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("our own values have string keys")
}

fn fields<const N: usize>(members: [(&str, Value); N]) -> Fields {
    members.into_iter().map(|(key, value)| (key.to_owned(), raw(&value))).collect()
}

/// `None` without a tokenizer that has a template.
async fn count_chat(tokenizer: Option<&Tokenizer>, messages: &(impl Serialize + Sync)) -> Option<u32> {
    let mut body = Object::default();
    body.set("messages", messages);
    Some(tokenizer?.encode_chat(&body).await.ok()?.len() as u32)
}
