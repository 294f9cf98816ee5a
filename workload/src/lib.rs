//! Turns a profile, and the user's file if it has one, into the conversations that a run sends.
//!
//! A [`DataFile`] is a file that has been read. A [`Workload`] makes each [`Conversation`] from the seed,
//! the round and the conversation's number, and from nothing else. It knows nothing of timing.
//!
//! The crate serves Paceline's other crates, and is no stable API.
#![doc(hidden)]

mod demand;
mod file;
mod images;
mod literal;
mod mark;
mod measure;
mod sharing;
mod synthetic;
mod words;

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use paceline_catalog::{SetupError, Tokenizer, open_text};
use paceline_protocol::{Endpoint, Object, PromptForm};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use demand::WARM_UP_BATCH;
pub use file::DataFile;
pub use literal::Opening;

use file::{Content, Row};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Shape, WorkloadSpec};
use paceline_run::store::CacheUse;
use sharing::Overlap;
use synthetic::Composer;
use words::Words;

/// Plain prose on many subjects, in paragraphs.
pub const CORPUS: &str = include_str!("corpus.txt");

const MAX_CORPUS_BYTES: u64 = 4 << 20;

/// A request's members, each kept as it was written.
pub(crate) type Fields = IndexMap<String, Box<RawValue>>;

/// Splits into independent streams by name, so that no draw depends on how many came before it.
#[derive(Clone, Copy)]
pub struct Seed(pub u64);

impl Seed {
    pub fn with(self, purpose: &str, number: u64) -> Self {
        Self(xxh3_64_with_seed(
            &number.to_le_bytes(),
            xxh3_64_with_seed(purpose.as_bytes(), self.0),
        ))
    }

    /// ChaCha's output is fixed for good, unlike that of `StdRng`.
    pub fn rng(self) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.0)
    }
}

/// One request of a conversation. Most conversations have just one.
pub struct Turn {
    pub endpoint: Endpoint,
    pub fields: Fields,
    pub prompt_tokens: Option<u32>,
    pub output_tokens: u32,
    /// How much of the prompt an engine may fairly have cached. `None` is any amount.
    pub planned_cache: Option<u32>,
    /// Its position among the models that a capture names.
    pub model: Option<usize>,
    /// Before it is sent, in place of the think time.
    pub pause: Option<Duration>,
}

impl Turn {
    fn new(endpoint: Endpoint, fields: Fields) -> Self {
        Self {
            endpoint,
            fields,
            prompt_tokens: None,
            output_tokens: 0,
            planned_cache: None,
            model: None,
            pause: None,
        }
    }
}

pub struct Conversation {
    pub turns: Vec<Turn>,
    /// For each turn. `None` leaves the engine's cache alone.
    pub cache_scopes: Vec<Option<CacheScope>>,
}

/// Which earlier requests one may find in a prefix cache: those of the same scope.
#[derive(Clone, Copy)]
pub struct CacheScope {
    pub id: Seed,
    /// Whether any other request that came before can be in it.
    pub is_shared: bool,
}

/// What tells one round's requests from another's.
#[derive(Clone, Copy)]
pub struct RoundSeeds {
    pub prompts: Seed,
    /// New in every run, whatever its seed, so that no engine has seen it.
    pub fresh: Seed,
    /// Which stretch of a file's rows it takes.
    pub stretch: u64,
}

/// A conversation's place in its round.
#[derive(Clone, Copy)]
pub enum Place {
    Counted(u64),
    /// One that only warms the engine up or keeps it busy.
    Uncounted(u64),
}

/// Far past any counted conversation, so that the two kinds never have the same words.
const FIRST_UNCOUNTED: u64 = 1 << 62;

/// What all the backends of a run have in common.
pub struct Constraints {
    pub tokenizer: Option<Tokenizer>,
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    /// A backend that cannot be sent ids.
    pub text_only: Option<String>,
    /// Some backend has a prefix cache, and takes no `cache_salt`.
    pub caches_without_salt: bool,
}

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
                let usable = measure::usable_rows(file, profile, limits).await?;
                (workload.rows, workload.skipped_rows, workload.cache_use) =
                    (usable.rows, usable.skipped, usable.cache_use);
                let mut greeting = fields([(
                    "messages",
                    serde_json::json!([{"role": "user", "content": "Hi"}]),
                )]);
                workload
                    .mark(Seed(0))
                    .inspect(|&round| mark::put_before(Endpoint::Chat, &mut greeting, round));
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
        let (overhead, longest) = (self.composer.overhead(), self.composer.longest(spec));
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
        let delays = Vec::from_iter(
            literals.flat_map(|it| (1..it.turn_count()).map(|turn| it.script.delay(turn))),
        );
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
        let is_unmarked = matches!(
            self.cache_use,
            Some(CacheUse::Unneeded | CacheUse::Off | CacheUse::WithinRounds)
        );
        is_unmarked && goes_through_again(profile, self.rows.len() as u64)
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
        let (count, spec) = (self.rows.len() as u64, &*self.spec.shaped(shape));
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
        let (row, shared) = (
            row.map(|row| &self.rows[row as usize]),
            round.fresh.with("pass", pass),
        );
        let (mut turns, shares_prefix) = match row.map(|row| (&row.content, row.output)) {
            None => self.composer.invent(spec, round.prompts, seq, form)?,
            Some((Content::Literal(literal), _)) => (
                literal.turns(spec, self.mark(shared), self.template_tokens),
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

    fn mark(&self, round: Seed) -> Option<Seed> {
        (self.cache_use == Some(CacheUse::WithinMarkedRounds)).then_some(round)
    }
}

/// The start of the text that prompts are cut from.
pub fn read_corpus(spec: &WorkloadSpec) -> Result<Option<String>, SetupError> {
    let Some(path) = spec.corpus_file() else {
        return Ok(spec.corpus.as_ref().map(|_| CORPUS.to_owned()));
    };
    let mut bytes = Vec::new();
    open_text(path)?
        .take(MAX_CORPUS_BYTES)
        .read_to_end(&mut bytes)
        .map_err(|error| SetupError::new(path.display(), error))?;
    let text = String::from_utf8_lossy(&bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if text.trim().is_empty() || text.contains('\0') {
        return Err(SetupError::new(path.display(), "is empty, or is not text"));
    }
    Ok(Some(text))
}

/// Whether counted requests will send a row that has been sent before, from a file of this many.
fn goes_through_again(profile: &Profile, rows: u64) -> bool {
    let (load, rounds) = (&profile.load, profile.most_rounds());
    // Without a count, a round takes the whole file, or as much as it has time for.
    let per_round = profile
        .base_requests()
        .unwrap_or(if load.duration.is_some() {
            u64::MAX
        } else {
            rows
        });
    let starts_over = load.steps().len() != 1 || (rounds > 1 && !load.replay.is_empty());
    starts_over
        || per_round
            .saturating_mul(rounds.into())
            .saturating_add(demand::spare_rows(profile).min(1))
            > rows
}

pub fn raw(value: &(impl Serialize + ?Sized)) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("our own values have string keys")
}

fn fields<const N: usize>(members: [(&str, Value); N]) -> Fields {
    members
        .into_iter()
        .map(|(key, value)| (key.to_owned(), raw(&value)))
        .collect()
}

/// `None` without a tokenizer that has a template.
async fn count_chat(
    tokenizer: Option<&Tokenizer>,
    messages: &(impl Serialize + Sync),
) -> Option<u32> {
    let mut body = Object::default();
    body.set("messages", messages);
    Some(tokenizer?.encode_chat(&body).await.ok()?.len() as u32)
}
