//! Makes the session at each place of a round, from a file's rows or from made-up words.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use paceline_protocol::{Endpoint, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, Step, WorkloadSpec};
use paceline_run::store::CacheUse;
use serde_json::json;

use crate::file::{self, Content, DataFile, Request, Row, demand};
use crate::invented::agent;
use crate::invented::composer::Composer;
use crate::invented::corpus::read_corpus;
use crate::invented::words::Words;
use crate::own::sharing::Overlap;
use crate::own::{images, round_prefix};
use crate::request::{Body, count_chat, fields};
use crate::rows::constraints::Constraints;
use crate::rows::usable;
use crate::seed::{RoundSeeds, Seed};
use crate::session::{CacheScope, Draft, Link, Session, Turn};
use crate::tree::PromptTree;

/// A session's place in its round.
#[derive(Clone, Copy)]
pub enum Place {
    Counted(u64),
    /// One that only warms the engine up or keeps it busy.
    Uncounted(u64),
}

/// Where one session's requests come from.
#[derive(Clone, Copy)]
struct Origin {
    round: RoundSeeds,
    seq: u64,
    /// How many times the file has been gone through before. Each pass counts as new, as another round would.
    pass: u64,
}

impl Origin {
    fn words(self) -> Seed {
        self.round.prompts.with("pass", self.pass)
    }

    fn fresh(self) -> Seed {
        self.round.fresh.with("pass", self.pass)
    }
}

/// Far past any counted session, so that the two kinds never have the same words.
const FIRST_UNCOUNTED: u64 = 1 << 62;

pub struct Workload {
    pub spec: WorkloadSpec,
    /// Empty for a synthetic workload.
    rows: Vec<Row>,
    tree: Arc<PromptTree>,
    composer: Composer,
    image_folder: Option<PathBuf>,
    /// What any two chat prompts share.
    template_tokens: u32,
    /// The rows of a round, where that is fixed.
    rows_per_round: u64,
    /// Uncounted sessions take this many rows from the end.
    uncounted_rows: u64,
    /// Whether its sessions are a trace's or an agent's, which can take hours.
    pub has_recorded_sessions: bool,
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
        let has_only_a_length = |request: &Request| request.sizes().is_some();
        let invents_prompts = file
            .as_ref()
            .is_none_or(|file| file.requests().any(has_only_a_length));
        let composer = if invents_prompts {
            let words = words_to_invent_with(profile, limits).await?;
            Composer::new(words, spec, limits.tokenizer.as_ref()).await
        } else {
            Composer::new(Words::ids_only(limits.vocabulary), spec, None).await
        };

        let mut workload = Self {
            spec: spec.clone(),
            rows: Vec::new(),
            tree: Arc::default(),
            composer,
            image_folder: None,
            template_tokens: 0,
            rows_per_round: 0,
            uncounted_rows: 0,
            has_recorded_sessions: spec.agent || file.as_ref().is_some_and(DataFile::has_sessions),
            skipped_rows: 0,
            cache_use: None,
        };

        if let Some(file) = file {
            workload.take_rows(file, profile, limits).await?;
        } else if !spec.agent {
            for shape in profile.load.each_shape() {
                workload.check_lengths(&spec.shaped(shape), profile, limits)?;
            }
        }
        Ok(workload)
    }

    async fn take_rows(
        &mut self,
        mut file: DataFile,
        profile: &Profile,
        limits: &Constraints,
    ) -> Result<(), BenchError> {
        self.image_folder = file.image_folder.clone();
        self.tree = std::mem::take(&mut file.tree).into();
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

        if profile.load.window == Some(true) && profile.load.replay.is_empty() {
            self.rows_per_round = profile.load.most_users() as u64;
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
        let deepest = profile.load.depth.iter().max().copied();
        let longest = self.composer.longest(spec) + deepest.map_or(0, u64::from);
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
        let key = deepest.map_or("workload.prompt_tokens", |_| "load.depth");
        Err(profile.error(key, problem).into())
    }

    /// That of its first request.
    pub fn endpoint(&self) -> Endpoint {
        let first = self
            .rows
            .first()
            .and_then(|row| row.requests()[0].literal());
        first.map_or(self.spec.default_endpoint(), |literal| {
            literal.script.endpoint(&self.spec)
        })
    }

    /// Between a conversation's turns, where a file has delays of its own.
    pub fn mean_pause(&self) -> Option<Duration> {
        let literals = self
            .rows
            .iter()
            .flat_map(Row::requests)
            .filter_map(Request::literal);
        let delays: Vec<_> = literals
            .flat_map(|literal| (1..literal.turn_count()).map(|turn| literal.script.delay(turn)))
            .collect();
        let all: Duration = delays
            .iter()
            .map(|delay| self.spec.capped(delay.unwrap_or(self.spec.think_time)))
            .sum();
        delays
            .iter()
            .any(Option::is_some)
            .then(|| all / delays.len() as u32)
    }

    /// How many sessions there are before they repeat. `None` if they never do.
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

    /// When a replay's session arrives, counted from its first. Past its end, the trace starts over.
    pub fn arrival(&self, seq: u64) -> Duration {
        let count = self.rows.len() as u64;
        let row = &self.rows[(seq % count) as usize];
        let within = Duration::from_micros(row.at_micros.abs_diff(self.rows[0].at_micros));
        file::period(&self.rows).saturating_mul((seq / count) as u32) + within
    }

    /// `form` is the kind of prompt that the backend takes.
    pub fn session(
        &self,
        round: RoundSeeds,
        place: Place,
        form: PromptForm,
        load: Step,
    ) -> Result<Session, BenchError> {
        let spec = &*self.spec.shaped(load.shape);
        let seq = match place {
            Place::Counted(seq) => seq,
            Place::Uncounted(number) => FIRST_UNCOUNTED + number,
        };
        let (row, pass) = self.row_at(place, round.stretch);
        let origin = Origin { round, seq, pass };

        let mut context = None;
        let mut id = origin.fresh().with("session", seq);
        let (mut turns, shares_prefix) = match (row, load.depth) {
            (Some(row), _) => self.turns_of_row(row, origin, form, load)?,
            (None, Some(depth)) => {
                let user = seq % load.concurrency.unwrap_or(1) as u64;
                id = origin.fresh().with("user", user);
                let (history, turn) = at_depth(spec, origin, user, depth);
                context = history;
                (vec![turn], depth > 0)
            }
            // The run's seed changes only their words, so that any two runs can be compared.
            (None, None) if spec.agent => {
                let lengths = Seed(round.stretch).with("agent", seq);
                (agent::turns(spec, lengths, origin.words()), true)
            }
            (None, None) => self.composer.invent(spec, round.prompts, seq, form)?,
        };

        for (position, turn) in turns.iter_mut().chain(&mut context).enumerate() {
            turn.link.pause = spec.capped(turn.link.pause);
            turn.cache_scope = self.cache_scope(origin, position, shares_prefix);
        }
        Ok(Session {
            id: (turns.len() > 1 || context.is_some()).then_some(id.0),
            turns,
            context,
        })
    }

    /// Writes out one of a session's requests.
    pub fn body(&self, turn: Turn, form: PromptForm) -> Result<Body, BenchError> {
        match turn.draft {
            Draft::Written(body) => Ok(*body),
            Draft::Branch(tree, prompt, seed) => {
                self.composer.of_parts(tree.parts(prompt), seed, form)
            }
            Draft::Own {
                row,
                request,
                turn,
                prefix_seed,
            } => {
                let literal = self.rows[row].requests()[request].literal();
                let literal = literal.expect("only a literal gives this kind of draft");
                let mut body = literal.request(turn, &self.spec, prefix_seed, self.template_tokens);
                if let Some(folder) = &self.image_folder {
                    images::inline(&mut body.fields, folder)?;
                }
                Ok(body)
            }
        }
    }

    /// With whether any of them opens as another session may.
    fn turns_of_row(
        &self,
        row: usize,
        origin: Origin,
        form: PromptForm,
        load: Step,
    ) -> Result<(Vec<Turn>, bool), BenchError> {
        let mut turns = Vec::new();
        let mut shares_prefix = false;
        for (position, request) in self.rows[row].requests().iter().enumerate() {
            let mut link = self.rows[row]
                .links()
                .get(position)
                .cloned()
                .unwrap_or_default();
            link.pause = link.pause.div_f64(load.replay.unwrap_or(1.0));
            let first = turns.len();
            match &request.content {
                Content::Sizes(sizes) => {
                    shares_prefix |= sizes.node.is_some();
                    let draft = if let Some(prompt) = sizes.branch() {
                        Draft::Branch(self.tree.clone(), prompt, origin.words())
                    } else {
                        let seed = origin.words().with("request", origin.seq);
                        let seed = if position == 0 {
                            seed
                        } else {
                            seed.with("turn", position as u64)
                        };
                        Draft::Written(self.composer.lone(sizes.prompt, seed, form)?.into())
                    };
                    turns.push(Turn::new(link, request.output, draft));
                }
                Content::Literal(literal) => {
                    shares_prefix |= literal.overlap != Overlap::None;
                    for (turn, &(_, output)) in literal.lengths.iter().enumerate() {
                        if turn > 0 {
                            link = Link::in_a_row(
                                turn,
                                literal.script.delay(turn).unwrap_or(self.spec.think_time),
                            );
                        }
                        let prefix_seed = self.prefix_seed(origin.fresh());
                        let draft = Draft::Own {
                            row,
                            request: position,
                            turn,
                            prefix_seed,
                        };
                        turns.push(Turn::new(link.clone(), output, draft));
                    }
                }
            }
            for turn in &mut turns[first..] {
                turn.model = request.model.map(usize::from);
            }
        }
        Ok((turns, shares_prefix))
    }

    fn cache_scope(&self, origin: Origin, turn: usize, shares_prefix: bool) -> Option<CacheScope> {
        let own = origin.fresh().with("conversation", origin.seq);
        let (id, is_shared) = match self.cache_use {
            _ if self.spec.cache == Some(true) => return None,
            Some(CacheUse::Off) => (own.with("turn", turn as u64), false),
            _ if shares_prefix => (origin.fresh(), true),
            _ => (own, turn > 0),
        };
        Some(CacheScope { id, is_shared })
    }

    /// The row for a place in the round that takes this stretch of the file, and which pass through
    /// the file that is. Counted sessions take rows from the start, and uncounted ones from the end.
    fn row_at(&self, place: Place, stretch: u64) -> (Option<usize>, u64) {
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
        (Some(position as usize), pass)
    }

    /// `round`, if each round puts a prefix of its own before the prompts.
    fn prefix_seed(&self, round: Seed) -> Option<Seed> {
        (self.cache_use == Some(CacheUse::WithinPrefixedRounds)).then_some(round)
    }
}

/// A user's context, unless it is empty, and one request that follows it.
fn at_depth(spec: &WorkloadSpec, origin: Origin, user: u64, depth: u32) -> (Option<Turn>, Turn) {
    let own = origin.round.prompts.with("request", origin.seq);
    let rng = &mut own.rng();
    let mut tree = PromptTree::salted(own.0);
    let context = tree.add_common(user, depth);
    let prompt = tree.add(Some(context), depth + spec.prompt_lengths().draw(rng));

    let tree = Arc::new(tree);
    let turn = |prompt, output| {
        Turn::new(
            Link::default(),
            output,
            Draft::Branch(tree.clone(), prompt, origin.words()),
        )
    };
    let history = (depth > 0).then(|| turn(context, 1));
    (history, turn(prompt, spec.output_lengths().draw(rng)))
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
