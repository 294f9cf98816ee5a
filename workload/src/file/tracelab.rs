//! TraceLab's traces of coding agents: a row for each round, as recorded or as its replayer's table has it.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;

use super::Rows;
use super::columns::{Cells, Role, millis};
use super::content::{Recorded, Request, Row, Work};
use super::time::from_date;
use crate::session::Link;
use crate::tree::{Branch, PromptTree};

/// The rounds of each session, in the file's order.
#[derive(Default)]
pub(super) struct Rounds(IndexMap<String, Vec<Round>>);

struct Round {
    line: u32,
    number: Option<u32>,
    at_micros: i64,
    /// When it was sent and when its reply ended, in microseconds.
    times: Option<(i64, i64)>,
    wait_after: Option<Duration>,
    kept_tokens: u32,
    prompt: u32,
    output: u32,
    model: Option<u16>,
}

#[derive(Deserialize)]
struct Event {
    event_type: String,
    timestamp: Option<String>,
}

pub(super) fn is_round(row: &Cells) -> bool {
    let has = |role| row.get(role).is_some();
    has(Role::KeptTokens)
        && (has(Role::TotalTokens) || has(Role::PromptLength))
        && row.session().is_some()
}

impl Rows<'_> {
    pub(super) fn read_round(&mut self, line: u32, row: &Cells) -> Result<(), String> {
        self.note_layout(|| "TraceLab's rounds, for made-up prompts".to_owned());
        self.columns.unused.clear();
        let session = row.session().unwrap_or_default();
        if session.to_lowercase().starts_with("total") {
            return Err("looks like a row of totals; remove it".to_owned());
        }

        let kept_tokens = row.count(Role::KeptTokens)?.unwrap_or(0);
        // In a table, `input_len` counts only what follows the prefix.
        let appended = row.count(Role::PromptLength)?.unwrap_or(0);
        let prompt = row
            .count(Role::TotalTokens)?
            .unwrap_or(kept_tokens + appended);
        let output = row
            .count(Role::OutputLength)?
            .ok_or("has no `output_len` or `output_tokens`")?;
        if prompt == 0 {
            self.empty += 1;
            return Ok(());
        }

        let times = times(row)?;
        let arrival = row
            .get(Role::Time)
            .map(|cell| self.clock.read_json(cell, false));
        // Its replayer starts a session that has no time at once.
        let at = arrival.or(times.map(|(sent, _)| Ok(sent))).unwrap_or(Ok(0));
        let round = Round {
            line,
            number: row.count(Role::Round)?,
            at_micros: self.note_time(Some(at))?,
            times,
            wait_after: millis(row, Role::WaitAfter)?,
            kept_tokens,
            prompt,
            output: output.max(1),
            model: row
                .text(Role::Model)
                .and_then(|name| self.model_number(&name)),
        };
        self.rounds.0.entry(session).or_default().push(round);
        Ok(())
    }
}

/// A request went out with its last input, and its reply ended with its last output.
fn times(row: &Cells) -> Result<Option<(i64, i64)>, String> {
    let Some(cell) = row.get(Role::Events) else {
        return Ok(None);
    };
    let mut inputs = Vec::new();
    let mut outputs = Vec::new();
    for event in cell.parse::<Vec<Event>>("a list of events")? {
        let at = event.timestamp.as_deref().map(from_date).transpose()?;
        match event.event_type.as_str() {
            "user_message" | "tool_result" => inputs.extend(at),
            "text" | "reasoning" | "tool_call" => outputs.extend(at),
            _ => {}
        }
    }
    let sent = inputs.iter().max().or(outputs.iter().min());
    Ok(sent.map(|&sent| (sent, outputs.iter().copied().fold(sent, i64::max))))
}

impl Rounds {
    pub(super) fn into_rows(self, tree: &mut PromptTree) -> Vec<Row> {
        self.0
            .into_values()
            .map(|rounds| session(rounds, tree))
            .collect()
    }
}

fn session(mut rounds: Vec<Round>, tree: &mut PromptTree) -> Row {
    // The numbers repeat where a session was resumed, so times come first if all rounds have them.
    let has_times = rounds.iter().all(|round| round.times.is_some());
    rounds.sort_by_key(|round| (round.times.filter(|_| has_times), round.number));

    let mut session = Recorded::default();
    let mut previous: Option<(&Round, Branch)> = None;
    for (position, round) in rounds.iter().enumerate() {
        // The trace's prefix may run on into the last reply, which an engine will have worded otherwise.
        let shared = previous.map(|(_, prompt)| Branch {
            tokens: prompt.tokens.min(round.kept_tokens),
            ..prompt
        });
        let prompt = tree.add(shared, round.prompt);
        let pause = previous.and_then(|(earlier, _)| pause_between(earlier, round));
        let request = Request {
            output: round.output,
            model: round.model,
            content: prompt.into(),
        };
        session.push(request, Link::in_a_row(position, pause.unwrap_or_default()));
        previous = Some((round, prompt));
    }

    Row {
        line: rounds[0].line,
        at_micros: rounds[0].at_micros,
        work: Work::Session(session.into()),
    }
}

fn pause_between(earlier: &Round, later: &Round) -> Option<Duration> {
    earlier.wait_after.or_else(|| {
        let (_, ended) = earlier.times?;
        let (sent, _) = later.times?;
        Some(Duration::from_micros((sent - ended).max(0) as u64))
    })
}
