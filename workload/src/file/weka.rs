//! Weka's traces of coding agents, which AgentX's set follows: each JSON object is a session, with its subagents.

use std::borrow::Cow;
use std::time::Duration;

use paceline_run::profile::MAX_TOKENS;
use serde::Deserialize;

use super::Rows;
use super::blocks::HashId;
use super::columns::Members;
use super::content::{Recorded, Request, Row, Work};
use crate::session::Link;
use crate::tree::{Branch, HashIndex};

const USUAL_BLOCK_TOKENS: f64 = 64.0;
/// A request's time is rounded to a whole second.
const ROUNDING: f64 = 1.0;
const LONGEST_SECONDS: f64 = 1e10;

#[derive(Deserialize)]
struct Trace<'a> {
    block_size: Option<f64>,
    hash_id_scope: Option<String>,
    #[serde(borrow)]
    requests: Vec<Entry<'a>>,
}

/// A request, or a subagent if it has `requests`. Times are in seconds.
#[derive(Deserialize)]
struct Entry<'a> {
    t: Option<f64>,
    #[serde(borrow)]
    model: Option<Cow<'a, str>>,
    #[serde(rename = "in")]
    prompt: Option<f64>,
    out: Option<f64>,
    hash_ids: Option<Vec<HashId>>,
    api_time: Option<f64>,
    think_time: Option<f64>,
    status: Option<String>,
    requests: Option<Vec<Entry<'a>>>,
}

/// The last turn of work that runs beside a thread.
struct Aside {
    turn: usize,
    join: Join,
}

/// Which of the thread's turns waits for it.
#[derive(Clone, Copy)]
enum Join {
    Next,
    FirstAfterItsEnd,
    None,
}

struct Reader<'a, 'b> {
    rows: &'a mut Rows<'b>,
    index: HashIndex,
    block_tokens: u32,
    /// When the session began.
    origin: f64,
    session: Recorded,
    /// Of each turn so far.
    prompts: Vec<Branch>,
    ends: Vec<f64>,
}

pub(super) fn is_session(members: &Members) -> bool {
    let has_sizes =
        |requests: &str| members.contains_key("block_size") || requests.contains("\"in\":");
    let requests = members.get("requests").map(|requests| requests.get());
    requests.is_some_and(|requests| requests.starts_with('[') && has_sizes(requests))
}

impl Rows<'_> {
    pub(super) fn read_weka(&mut self, line: u32, text: &str) -> Result<(), String> {
        let trace: Trace = serde_json::from_str(text)
            .map_err(|error| format!("is not a session in Weka's format: {error}"))?;
        self.note_layout(|| "sessions in Weka's format, for made-up prompts".to_owned());
        self.has_weka_sessions = true;

        let is_global = trace
            .hash_id_scope
            .is_some_and(|scope| scope.eq_ignore_ascii_case("global"));
        let mut reader = Reader {
            index: if is_global {
                std::mem::take(&mut self.global_hashes)
            } else {
                HashIndex::default()
            },
            rows: self,
            block_tokens: count("block_size", trace.block_size.or(Some(USUAL_BLOCK_TOKENS)))?,
            origin: seconds("t", trace.requests.first().and_then(|first| first.t))?,
            session: Recorded::default(),
            prompts: Vec::new(),
            ends: Vec::new(),
        };
        reader.read_thread(trace.requests, 0.0, None)?;

        let Reader {
            index,
            origin,
            session,
            ..
        } = reader;
        if is_global {
            self.global_hashes = index;
        }
        if session.requests.is_empty() {
            self.empty += 1;
            return Ok(());
        }
        self.rows.push(Row {
            line,
            at_micros: if self.needs_times {
                (origin * 1e6) as i64
            } else {
                0
            },
            work: Work::Session(session.into()),
        });
        Ok(())
    }
}

impl Reader<'_, '_> {
    /// Reads one agent's entries, whose times count from `offset`. Returns its last turn.
    fn read_thread(
        &mut self,
        entries: Vec<Entry>,
        offset: f64,
        spawner: Option<usize>,
    ) -> Result<Option<usize>, String> {
        let mut previous = None;
        let mut asides = Vec::new();
        for mut entry in entries {
            let start = offset + seconds("t", entry.t)?;
            if let Some(inner) = entry.requests {
                let is_async = entry
                    .status
                    .is_some_and(|status| status == "async_launched");
                asides.extend(self.read_subagent(inner, start, is_async, previous.or(spawner))?);
                continue;
            }
            let Some((request, continues)) = self.read_request(&mut entry, start)? else {
                continue;
            };

            let think_time = entry
                .think_time
                .map(|time| seconds("think_time", Some(time)))
                .transpose()?;
            let overlapped = previous.filter(|&previous| {
                let is_early = start + ROUNDING < self.ends[previous] && think_time <= Some(0.0);
                is_early && continues != Some(previous)
            });
            let mut waits_for: Vec<usize> = previous.or(spawner).into_iter().collect();
            if let Some(running) = overlapped {
                // An agent that the trace does not mark as one.
                waits_for.clone_from(&self.session.links[running].waits_for);
                waits_for.extend(continues.filter(|&turn| self.has_ended(turn, start)));
            } else {
                let joined = asides.extract_if(.., |aside| self.joins(aside, start));
                waits_for.extend(joined.map(|aside| aside.turn));
            }

            // A think time runs from the agent's own last request, and so includes its subagents' work.
            let is_plain = previous.is_some() && waits_for == previous.as_slice();
            let free_at = waits_for
                .iter()
                .map(|&turn| self.ends[turn])
                .fold(self.origin, f64::max);
            let pause = think_time.filter(|_| is_plain).unwrap_or(start - free_at);
            let pause = Duration::from_secs_f64(pause.max(0.0));
            let turn = self.session.push(
                request,
                Link {
                    waits_for,
                    pause,
                    continues,
                },
            );
            if overlapped.is_some() {
                asides.push(Aside {
                    turn,
                    join: Join::FirstAfterItsEnd,
                });
            } else {
                previous = Some(turn);
            }
        }
        Ok(previous)
    }

    fn read_subagent(
        &mut self,
        entries: Vec<Entry>,
        start: f64,
        is_async: bool,
        spawner: Option<usize>,
    ) -> Result<Option<Aside>, String> {
        // Weka's own files count a subagent's times from its start, which they have by another clock
        // than the requests'. AgentX's have one clock, which shows whether the parent went on meanwhile.
        let first = entries.first().and_then(|first| first.t).unwrap_or(0.0);
        let is_relative = first < start || first == 0.0;
        let join = match (is_async, is_relative) {
            (true, _) => Join::None,
            (false, true) => Join::Next,
            (false, false) => Join::FirstAfterItsEnd,
        };
        let last = self.read_thread(entries, if is_relative { start } else { 0.0 }, spawner)?;
        Ok(last.map(|turn| Aside { turn, join }))
    }

    /// With the turn whose prompt it opens with. `None` for a request that failed when it was recorded.
    fn read_request(
        &mut self,
        entry: &mut Entry,
        start: f64,
    ) -> Result<Option<(Request, Option<usize>)>, String> {
        let tokens = count("in", entry.prompt)?;
        let output = count("out", entry.out)?.max(1);
        if tokens == 0 {
            self.rows.empty += 1;
            return Ok(None);
        }

        let hashes = entry.hash_ids.take().unwrap_or_default();
        let hashes: Vec<u64> = hashes.into_iter().map(|HashId(hash)| hash).collect();
        let found = self.index.find(&hashes);
        let shared = found.shared(self.block_tokens);
        let prompt = self.rows.tree.add(shared, tokens);
        self.index.insert(&hashes, found, prompt.node);

        let continues = shared.and_then(|shared| {
            self.prompts
                .iter()
                .rposition(|earlier| earlier.node == shared.node)
        });
        self.prompts.push(prompt);
        self.ends.push(start + seconds("api_time", entry.api_time)?);
        let request = Request {
            output,
            model: entry
                .model
                .as_ref()
                .and_then(|name| self.rows.model_number(name)),
            content: prompt.into(),
        };
        Ok(Some((request, continues)))
    }

    fn joins(&self, aside: &Aside, start: f64) -> bool {
        match aside.join {
            Join::Next => true,
            Join::FirstAfterItsEnd => self.has_ended(aside.turn, start),
            Join::None => false,
        }
    }

    fn has_ended(&self, turn: usize, by: f64) -> bool {
        self.ends[turn] <= by + ROUNDING
    }
}

/// A small negative time comes of rounding, and counts as none.
fn seconds(key: &str, value: Option<f64>) -> Result<f64, String> {
    match value.unwrap_or(0.0) {
        seconds if seconds.abs() < LONGEST_SECONDS => Ok(seconds.max(0.0)),
        seconds => Err(format!(
            "`{key}` is {seconds:e}, which cannot be a number of seconds"
        )),
    }
}

fn count(key: &str, value: Option<f64>) -> Result<u32, String> {
    let whole =
        value.filter(|tokens| tokens.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(tokens));
    let missing = || format!("needs `{key}`, as a whole number from 0 to {MAX_TOKENS}");
    whole.map(|tokens| tokens as u32).ok_or_else(missing)
}
