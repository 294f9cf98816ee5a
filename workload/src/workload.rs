//! Makes the conversation at each place of a round, from a file's rows or from made-up words.

use std::path::PathBuf;
use std::time::Duration;

use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Shape, WorkloadSpec};
use paceline_run::store::CacheUse;

use crate::conversation::{CacheScope, Conversation, count_chat, fields};
use crate::file::{Content, DataFile, Row, demand};
use crate::invented::composer::Composer;
use crate::invented::corpus::read_corpus;
use crate::invented::words::Words;
use crate::own::sharing::Overlap;
use crate::own::{images, round_prefix};
use crate::rows::constraints::Constraints;
use crate::rows::usable;
use crate::seed::{RoundSeeds, Seed};

/// A conversation's place in its round.
#[derive(Clone, Copy)]
pub enum Place {
    Counted(u64),
    /// One that only warms the engine up or keeps it busy.
    Uncounted(u64),
}

/// Far past any counted conversation, so that the two kinds never have the same words.
const FIRST_UNCOUNTED: u64 = 1 << 62;

pub struct Workload {
    pub spec: WorkloadSpec,
    /// Empty for a synthetic workload.
    rows: Vec<Row>,
    composer: Composer,
    image_folder: Option<PathBuf>,
    /// What any two chat prompts share.
    template_tokens: u32,
    /// The rows of a round, where that is fixed.
    rows_per_round: u64,
    /// Uncounted conversations take this many rows from the end.
    uncounted_rows: u64,
    pub skipped_rows: u64,
    pub cache_use: Option<CacheUse>,
}

impl Workload {
    pub async fn build(
        profile: &Profile,
        file: Option<DataFile>,
        limits: &Constraints,
    ) -> Result<Self, BenchError> {
        let spec = profile.workload.clone();
        let tokenizer = limits.tokenizer.as_ref();
        let invents = file.as_ref().is_none_or(|file| {
            file.rows
                .iter()
                .any(|row| matches!(row.content, Content::Sizes(_)))
        });
        let words = match tokenizer.filter(|_| invents) {
            Some(tokenizer) => Words::find(tokenizer, limits.vocabulary).await?,
            None => None,
        };
        let mut words = words.unwrap_or_else(|| Words::ids_only(limits.vocabulary));
        let needs_text = match spec.default_endpoint() {
            Endpoint::Chat => Some("chat messages are text".to_owned()),
            Endpoint::Rerank => Some("documents are text".to_owned()),
            _ => spec.corpus.as_ref().map(|_| "a corpus is text".to_owned()),
        };
        let needs_text = limits
            .text_only
            .as_ref()
            .map(|name| format!("backend `{name}` takes only text"))
            .or(needs_text);
        if let Some(cause) = needs_text.filter(|_| invents && !words.has_text()) {
            let problem = format!(
                "{cause}, and no tokenizer is at hand to make text of an exact length: pass --tokenizer, \
                 or set `models.NAME.tokenizer`"
            );
            return Err(profile.error("workload", problem).into());
        }
        if let Some((corpus, tokenizer)) = read_corpus(&spec)?.zip(tokenizer).filter(|_| invents) {
            let tokens = words.adopt(&corpus, tokenizer).await?;
            if spec
                .prompt_lengths()
                .longest()
                .saturating_mul(spec.turn_count())
                > tokens
            {
                tracing::warn!(
                    "the corpus has only {tokens} tokens, so a longer prompt repeats it, which flatters speculation"
                );
            }
        }
        let composer = Composer::new(words, &spec, tokenizer.filter(|_| invents)).await;
        let mut workload = Self {
            spec,
            rows: Vec::new(),
            composer,
            image_folder: file.as_ref().and_then(|file| file.image_folder.clone()),
            template_tokens: 0,
            rows_per_round: 0,
            uncounted_rows: 0,
            skipped_rows: 0,
            cache_use: None,
        };
        match file {
            Some(file) => {
                let usable = usable::usable_rows(file, profile, limits).await?;
                workload.rows = usable.rows;
                workload.skipped_rows = usable.skipped;
                workload.cache_use = usable.cache_use;
                let mut greeting = fields([(
                    "messages",
                    serde_json::json!([{"role": "user", "content": "Hi"}]),
                )]);
                workload.prefix_seed(Seed(0)).inspect(|&round| {
                    round_prefix::put_before(Endpoint::Chat, &mut greeting, round)
                });
                workload.template_tokens = count_chat(tokenizer, &greeting["messages"])
                    .await
                    .unwrap_or(0);
                // Each round gets new rows while the file lasts. A trace needs none: its words are new anyway.
                if workload.cache_use.is_some() && profile.load.replay.is_empty() {
                    workload.rows_per_round = profile.base_requests().unwrap_or(0);
                }
                let count = workload.rows.len() as u64;
                let spare = count.saturating_sub(demand::counted_rows(profile));
                workload.uncounted_rows = if spare > 0 { spare } else { count };
            }
            None => profile.load.each_shape().try_for_each(|shape| {
                workload.check_lengths(&workload.spec.shaped(shape), profile, limits)
            })?,
        }
        Ok(workload)
    }

    fn check_lengths(
        &self,
        spec: &WorkloadSpec,
        profile: &Profile,
        limits: &Constraints,
    ) -> Result<(), BenchError> {
        let overhead = self.composer.overhead();
        let longest = self.composer.longest(spec);
        let problem = match limits.context {
            _ if spec.prompt_lengths().longest() <= overhead => {
                format!(
                    "must be more than the {overhead} tokens that the template or BOS alone takes"
                )
            }
            Some(context) if longest > context.into() => format!(
                "with the output, a request can need {longest} tokens, and the shortest context among the \
                 backends is {context}"
            ),
            _ => return Ok(()),
        };
        Err(profile.error("workload.prompt_tokens", problem).into())
    }

    /// That of its first request.
    pub fn endpoint(&self) -> Endpoint {
        match self.rows.first().map(|row| &row.content) {
            Some(Content::Literal(literal)) => literal.script.endpoint(&self.spec),
            _ => self.spec.default_endpoint(),
        }
    }

    /// Between a conversation's turns, where a file has delays of its own.
    pub fn mean_pause(&self) -> Option<Duration> {
        let literals = self.rows.iter().filter_map(|row| match &row.content {
            Content::Literal(literal) => Some(literal),
            Content::Sizes(_) => None,
        });
        let delays: Vec<_> = literals
            .flat_map(|literal| (1..literal.turn_count()).map(|turn| literal.script.delay(turn)))
            .collect();
        let all: Duration = delays
            .iter()
            .map(|delay| delay.unwrap_or(self.spec.think_time))
            .sum();
        delays
            .iter()
            .any(Option::is_some)
            .then(|| all / delays.len() as u32)
    }

    /// How many conversations there are before they repeat. `None` if they never do.
    pub fn row_count(&self) -> Option<u64> {
        Some(self.rows.len() as u64).filter(|&count| count > 0)
    }

    /// Whether an engine will get some of a file's own text twice, with nothing to tell the two apart.
    pub fn repeats_prompts(&self, profile: &Profile) -> bool {
        let has_no_round_prefix = matches!(
            self.cache_use,
            Some(CacheUse::Unneeded | CacheUse::Off | CacheUse::WithinRounds)
        );
        has_no_round_prefix && demand::goes_through_again(profile, self.rows.len() as u64)
    }

    /// When a trace's row arrives, counted from its first.
    pub fn arrival(&self, row: u64) -> Option<Duration> {
        let first = self.rows.first()?.at_micros;
        Some(Duration::from_micros(
            self.rows.get(row as usize)?.at_micros.abs_diff(first),
        ))
    }

    pub fn conversation(
        &self,
        round: RoundSeeds,
        place: Place,
        form: PromptForm,
        shape: Option<Shape>,
    ) -> Result<Conversation, BenchError> {
        let count = self.rows.len() as u64;
        let spec = &*self.spec.shaped(shape);
        let seq = match place {
            Place::Counted(seq) => seq,
            Place::Uncounted(number) => FIRST_UNCOUNTED + number,
        };
        // A file that is gone through again counts as new, as it would in another round.
        let (row, pass) = match place {
            _ if count == 0 => (None, 0),
            Place::Counted(seq) => (
                Some((round.stretch.wrapping_mul(self.rows_per_round) % count + seq) % count),
                seq / count,
            ),
            Place::Uncounted(number) => {
                let from_end = (round.stretch * self.uncounted_rows.div_ceil(8) + number)
                    % self.uncounted_rows;
                (
                    Some(count - 1 - from_end),
                    FIRST_UNCOUNTED + number / self.uncounted_rows,
                )
            }
        };
        let row = row.map(|row| &self.rows[row as usize]);
        let shared = round.fresh.with("pass", pass);
        let (mut turns, shares_prefix) = match row.map(|row| (&row.content, row.output)) {
            None => self.composer.invent(spec, round.prompts, seq, form)?,
            Some((Content::Literal(literal), _)) => (
                literal.turns(spec, self.prefix_seed(shared), self.template_tokens),
                literal.overlap != Overlap::None,
            ),
            Some((Content::Sizes(sizes), output)) => {
                let turn = self.composer.follow_trace(
                    sizes,
                    output,
                    round.prompts.with("pass", pass),
                    seq,
                    form,
                )?;
                (vec![turn], !sizes.blocks.is_empty())
            }
        };
        if let Some(folder) = &self.image_folder {
            turns
                .iter_mut()
                .try_for_each(|turn| images::inline(&mut turn.fields, folder))?;
        }
        let own = shared.with("conversation", seq);
        let scope = |turn: usize| match (spec.cache, self.cache_use) {
            (Some(true), _) => None,
            (_, Some(CacheUse::Off)) => Some(CacheScope {
                id: own.with("turn", turn as u64),
                is_shared: false,
            }),
            _ if shares_prefix => Some(CacheScope {
                id: shared,
                is_shared: true,
            }),
            _ => Some(CacheScope {
                id: own,
                is_shared: turn > 0,
            }),
        };
        Ok(Conversation {
            cache_scopes: (0..turns.len()).map(scope).collect(),
            turns,
        })
    }

    fn prefix_seed(&self, round: Seed) -> Option<Seed> {
        (self.cache_use == Some(CacheUse::WithinPrefixedRounds)).then_some(round)
    }
}
