//! Tables of prompts, whose cells may hold line breaks.

use std::io::BufRead;

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::columns::{Role, role_of};
use super::number::{decimal, formatted_count};
use super::time::check_separator;
use super::{Fault, Rows};

const DELIMITERS: &[u8] = b",;\t|";

#[derive(Clone, Copy)]
pub(super) struct Header<'a> {
    line: &'a str,
    delimiter: u8,
}

impl<'a> Header<'a> {
    /// The line that names the most known columns, one of them a prompt's. A title may stand above it.
    pub(super) fn find(lines: impl Iterator<Item = &'a str>, chosen: Option<&str>) -> Option<Self> {
        let known = |header: &Self| {
            let roles: Vec<_> = header
                .names()
                .iter()
                .map(|name| role_of(name, chosen).0)
                .collect();
            let is_main = |role: &Role| match chosen {
                Some(_) => *role == Role::Chosen,
                None => matches!(
                    role,
                    Role::Messages
                        | Role::Conversation
                        | Role::Turns
                        | Role::Prompt
                        | Role::Question
                        | Role::Text
                        | Role::Input
                        | Role::Hashes
                        | Role::KeptTokens
                ),
            };

            roles
                .iter()
                .any(is_main)
                .then(|| roles.iter().filter(|role| **role != Role::Other).count())
        };

        let scored = Self::candidates(lines).filter_map(|header| Some((known(&header)?, header)));
        scored
            .min_by_key(|(known, _)| std::cmp::Reverse(*known))
            .map(|(_, header)| header)
    }

    /// The likeliest names of a table's columns, for a message.
    pub(super) fn guess(lines: impl Iterator<Item = &'a str>) -> String {
        let filled = |header: Self| {
            header
                .names()
                .iter()
                .filter(|name| !name.is_empty())
                .map(|name| format!("{name:.40}"))
                .collect::<Vec<_>>()
        };
        let all: Vec<_> = Self::candidates(lines).map(filled).collect();
        all.iter()
            .find(|names| names.len() > 1)
            .or(all.first())
            .map_or(String::new(), |names| names.join(", "))
    }

    fn candidates(lines: impl Iterator<Item = &'a str>) -> impl Iterator<Item = Self> {
        lines.flat_map(|line| {
            DELIMITERS
                .iter()
                .map(move |&delimiter| Self { line, delimiter })
        })
    }

    fn names(self) -> StringRecord {
        let mut table = ReaderBuilder::new()
            .delimiter(self.delimiter)
            .trim(csv::Trim::All)
            .from_reader(self.line.as_bytes());
        table.headers().cloned().unwrap_or_default()
    }
}

pub(super) fn read(reader: impl BufRead, header: Header, rows: &mut Rows) -> Result<(), Fault> {
    let names = header.names();
    let roles: Vec<_> = names
        .iter()
        .map(|name| role_of(name, rows.spec.column.as_deref()).0)
        .collect();
    let table = ReaderBuilder::new()
        .delimiter(header.delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(reader);
    let mut is_past_header = false;
    for record in table.into_records() {
        let line = |position: Option<&csv::Position>| {
            position.map_or(1, |position| position.line() as u32)
        };
        let record = record.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => (line(error.position()), super::NOT_UTF8.to_owned()),
            _ => (line(error.position()), error.to_string()),
        })?;
        let line = line(record.position());
        let is_filled = |cell: &&str| !cell.trim().is_empty();
        let filled = || record.iter().map(str::trim).filter(is_filled);

        // Files joined end to end repeat their header.
        let is_header = filled().eq(names.iter().filter(|name| !name.trim().is_empty()));
        is_past_header |= is_header;
        if is_header || !is_past_header || filled().next().is_none() {
            continue;
        }
        if record.iter().skip(names.len()).any(|cell| is_filled(&cell)) {
            let problem = format!(
                "has {} cells, and the header has {}; put a prompt that holds the separator in double quotes",
                record.len(),
                names.len()
            );
            return Err((line, problem));
        }

        for (cell, &role) in record.iter().zip(&roles) {
            check_time(cell.trim(), role, header.delimiter, rows)
                .map_err(|problem| (line, problem))?;
        }

        let columns = names.iter().zip(&roles);
        let cells = record.iter().chain(std::iter::repeat(""));
        let row: Value = columns
            .zip(cells)
            .map(|((name, &role), cell)| (name, typed(cell, role)))
            .collect();
        rows.read_json(line, &row.to_string())
            .map_err(|problem| (line, problem))?;
    }
    Ok(())
}

/// An unclear pause spoils any run, and an unclear arrival only a replay.
fn check_time(cell: &str, role: Role, delimiter: u8, rows: &mut Rows) -> Result<(), String> {
    match role {
        Role::Delay | Role::WaitAfter => check_separator(cell, delimiter),
        Role::Time => check_separator(cell, delimiter)
            .or_else(|problem| rows.note_time(Some(Err(problem))).map(drop)),
        _ => Ok(()),
    }
}

/// A cell is text, unless its column holds numbers or lists.
fn typed(cell: &str, role: Role) -> Value {
    let json = serde_json::from_str::<Value>(cell).ok();
    let value = match role {
        // A prompt may be a list of messages, or of token ids.
        Role::Chosen | Role::Prompt | Role::Question | Role::Text | Role::Input => {
            json.filter(|list| list[0].is_object() || list[0].is_u64())
        }
        _ if cell.trim().is_empty() => Some(Value::Null),
        Role::Answer | Role::Context | Role::System | Role::Other => None,
        Role::Field | Role::WaitAfter => json.or_else(|| decimal(cell.trim()).map(Value::from)),
        Role::PromptLength | Role::OutputLength | Role::KeptTokens => {
            formatted_count(cell.trim()).map(Value::from).or(json)
        }
        _ => json,
    };
    value.unwrap_or_else(|| cell.replace("\r\n", "\n").trim_matches(' ').into())
}
