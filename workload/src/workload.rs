//! Makes the conversation at each place of a round, from a file's rows or from made-up words.

use std::path::PathBuf;
use std::time::Duration;

use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Shape, WorkloadSpec};
use paceline_run::store::CacheUse;
use serde_json::json;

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
    /// Without a `file`, all prompts are made up.
    pub async fn build(
        profile: &Profile,
        file: Option<DataFile>,
        limits: &Constraints,
    ) -> Result<Self, BenchError> {
        let spec = &profile.workload;
        let has_only_a_length = |row: &Row| matches!(row.content, Content::Sizes(_));
        let invents_prompts = file
            .as_ref()
            .is_none_or(|file| file.rows.iter().any(has_only_a_length));
        let composer = if invents_prompts {
            let words = words_to_invent_with(profile, limits).await?;
            Composer::new(words, spec, limits.tokenizer.as_ref()).await
        } else {
            Composer::new(Words::ids_only(limits.vocabulary), spec, None).await
        };

        let mut workload = Self {
            spec: spec.clone(),
            rows: Vec::new(),
            composer,
            image_folder: None,
            template_tokens: 0,
            rows_per_round: 0,
            uncounted_rows: 0,
            skipped_rows: 0,
            cache_use: None,
        };

        if let Some(file) = file {
            workload.take_rows(file, profile, limits).await?;
        } else {
            for shape in profile.load.each_shape() {
                workload.check_lengths(&spec.shaped(shape), profile, limits)?;
            }
        }
        Ok(workload)
    }

    async fn take_rows(
        &mut self,
        file: DataFile,
        profile: &Profile,
        limits: &Constraints,
    ) -> Result<(), BenchError> {
        self.image_folder = file.image_folder.clone();
        let usable = usable::usable_rows(file, profile, limits).await?;
        self.rows = usable.rows;
        self.skipped_rows = usable.skipped;
        self.cache_use = usable.cache_use;

        // The shortest chat is nearly all template.
        let mut greeting = fields([("messages", json!([{"role": "user", "content": "Hi"}]))]);
        if let Some(seed) = self.prefix_seed(Seed(0)) {
            round_prefix::put_before(Endpoint::Chat, &mut greeting, seed);
        }

        let greeting_tokens = count_chat(limits.tokenizer.as_ref(), &greeting["messages"]).await;
        self.template_tokens = greeting_tokens.unwrap_or(0);

        // Each round gets new rows while the file lasts. A trace needs none: its words are new anyway.
        if self.cache_use.is_some() && profile.load.replay.is_empty() {
            self.rows_per_round = profile.base_requests().unwrap_or(0);
        }

        let count = self.rows.len() as u64;
        let spare = count.saturating_sub(demand::counted_rows(profile));
        self.uncounted_rows = if spare > 0 { spare } else { count };
        Ok(())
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

    /// `form` is the kind of prompt that the backend takes. `shape` replaces the profile's lengths.
    pub fn conversation(
        &self,
        round: RoundSeeds,
        place: Place,
        form: PromptForm,
        shape: Option<Shape>,
    ) -> Result<Conversation, BenchError> {
        let spec = &*self.spec.shaped(shape);
        let seq = match place {
            Place::Counted(seq) => seq,
            Place::Uncounted(number) => FIRST_UNCOUNTED + number,
        };

        // A file that is gone through again counts as new, as it would in another round.
        let (row, pass) = self.row_at(place, round.stretch);
        let seed_of_pass = round.fresh.with("pass", pass);

        let (mut turns, shares_prefix) = match row.map(|row| (&row.content, row.output)) {
            None => self.composer.invent(spec, round.prompts, seq, form)?,
            Some((Content::Literal(literal), _)) => {
                let turns =
                    literal.turns(spec, self.prefix_seed(seed_of_pass), self.template_tokens);
                (turns, literal.overlap != Overlap::None)
            }
            Some((Content::Sizes(sizes), output)) => {
                let seed = round.prompts.with("pass", pass);
                let turn = self.composer.follow_trace(sizes, output, seed, seq, form)?;
                (vec![turn], !sizes.blocks.is_empty())
            }
        };

        if let Some(folder) = &self.image_folder {
            for turn in &mut turns {
                images::inline(&mut turn.fields, folder)?;
            }
        }

        let own_seed = seed_of_pass.with("conversation", seq);
        let cache_scope = |turn: usize| {
            let (id, is_shared) = match self.cache_use {
                _ if spec.cache == Some(true) => return None,
                Some(CacheUse::Off) => (own_seed.with("turn", turn as u64), false),
                _ if shares_prefix => (seed_of_pass, true),
                _ => (own_seed, turn > 0),
            };
            Some(CacheScope { id, is_shared })
        };

        let cache_scopes = (0..turns.len()).map(cache_scope).collect();
        Ok(Conversation {
            turns,
            cache_scopes,
        })
    }

    /// The row for a place in the round that takes this stretch of the file, and which pass through
    /// the file that is. Counted conversations take rows from the start, and uncounted ones from the end.
    fn row_at(&self, place: Place, stretch: u64) -> (Option<&Row>, u64) {
        let count = self.rows.len() as u64;
        if count == 0 {
            return (None, 0);
        }

        let (position, pass) = match place {
            Place::Counted(seq) => {
                let first = stretch.wrapping_mul(self.rows_per_round) % count;
                ((first + seq) % count, seq / count)
            }
            Place::Uncounted(number) => {
                let first = stretch * self.uncounted_rows.div_ceil(8);
                let from_end = (first + number) % self.uncounted_rows;
                (
                    count - 1 - from_end,
                    FIRST_UNCOUNTED + number / self.uncounted_rows,
                )
            }
        };
        (Some(&self.rows[position as usize]), pass)
    }

    /// `round`, if each round puts a prefix of its own before the prompts.
    fn prefix_seed(&self, round: Seed) -> Option<Seed> {
        (self.cache_use == Some(CacheUse::WithinPrefixedRounds)).then_some(round)
    }
}

async fn words_to_invent_with(
    profile: &Profile,
    limits: &Constraints,
) -> Result<Words, BenchError> {
    let spec = &profile.workload;
    let found = match &limits.tokenizer {
        Some(tokenizer) => Words::find(tokenizer, limits.vocabulary).await?,
        None => None,
    };
    let mut words = found.unwrap_or_else(|| Words::ids_only(limits.vocabulary));
    if !words.has_text()
        && let Some(cause) = why_text_is_needed(spec, limits)
    {
        let problem = format!(
            "{cause}, and no tokenizer is at hand to make text of an exact length: pass --tokenizer, \
             or set `models.NAME.tokenizer`"
        );
        return Err(profile.error("workload", problem).into());
    }

    if let Some((corpus, tokenizer)) = read_corpus(spec)?.zip(limits.tokenizer.as_ref()) {
        let tokens = words.adopt(&corpus, tokenizer).await?;
        let longest_prompt = spec
            .prompt_lengths()
            .longest()
            .saturating_mul(spec.turn_count());
        if longest_prompt > tokens {
            tracing::warn!(
                "the corpus has only {tokens} tokens, so a longer prompt repeats it, which flatters speculation"
            );
        }
    }
    Ok(words)
}

/// `None` if token ids will do.
fn why_text_is_needed(spec: &WorkloadSpec, limits: &Constraints) -> Option<String> {
    if let Some(backend) = &limits.text_only {
        return Some(format!("backend `{backend}` takes only text"));
    }
    let cause = match spec.default_endpoint() {
        Endpoint::Chat => "chat messages are text",
        Endpoint::Rerank => "documents are text",
        _ if spec.corpus.is_some() => "a corpus is text",
        _ => return None,
    };
    Some(cause.to_owned())
}
