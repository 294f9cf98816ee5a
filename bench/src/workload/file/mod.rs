//! Datasets, traces and captures, told apart by their content.

mod json;
mod table;
mod time;

#[cfg(test)]
mod tests;

use std::io::{self, BufRead, Read};
use std::path::Path;

use paceline_catalog::{SetupError, open_text};
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::Xxh3;

use super::fields;
use super::literal::{Literal, Opening, Script};
use crate::profile::WorkloadSpec;

/// A title or a few notes may stand above a header; this many lines are looked at to tell the format.
const HEAD_LINES: usize = 20;
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Kept small: a trace has millions.
#[derive(Debug)]
pub(super) struct Row {
    pub(super) line: u32,
    /// 0 where the file does not say.
    pub(super) output: u32,
    /// 0 unless the file is replayed.
    pub(super) at_micros: i64,
    pub(super) content: Content,
}

#[derive(Debug)]
pub(super) enum Content {
    Sizes(Sizes),
    Literal(Box<Literal>),
}

impl From<Script> for Content {
    fn from(script: Script) -> Self {
        Self::Literal(Box::new(Literal { script, lengths: Vec::new(), overlap: Default::default() }))
    }
}

/// A prompt of which only the length is known, and perhaps which blocks it shares with others.
#[derive(Debug)]
pub(super) struct Sizes {
    pub(super) prompt: u32,
    pub(super) block_tokens: u32,
    pub(super) blocks: Box<[u32]>,
}

pub(crate) struct DataFile {
    pub(super) name: String,
    pub(super) rows: Vec<Row>,
    pub(crate) format: &'static str,
    /// Rows that record a request which failed or was empty, or a conversation with no question.
    pub(crate) empty_rows: u64,
    /// Of what the rows say, however the file spells it.
    pub(crate) digest: u64,
}

/// A line number and what is wrong there.
type Fault = (u32, String);

/// Collects the rows of one file.
struct Rows<'a> {
    spec: &'a WorkloadSpec,
    needs_times: bool,
    rows: Vec<Row>,
    empty: u64,
}

impl Rows<'_> {
    /// `at` is only worked out for a replay, so that a time we cannot read spoils nothing else.
    fn push(
        &mut self,
        line: u32,
        content: Content,
        output: u32,
        at: impl FnOnce() -> Result<Option<i64>, String>,
    ) -> Result<(), String> {
        let at_micros = if self.needs_times { at()?.ok_or("has no time, which `replay` needs")? } else { 0 };
        self.rows.push(Row { line, output, at_micros, content });
        Ok(())
    }
}

impl DataFile {
    pub(crate) fn read(path: &Path, spec: &WorkloadSpec, needs_times: bool) -> Result<Self, SetupError> {
        let name = path.display().to_string();
        let mut rows = Rows { spec, needs_times, rows: Vec::new(), empty: 0 };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let format = read_rows(open_text(path)?, &extension, &mut rows)
            .map_err(|(line, problem)| SetupError::new(format!("{name}:{line}"), problem))?;
        let Rows { mut rows, empty: empty_rows, .. } = rows;
        if rows.is_empty() {
            return Err(SetupError::new(name, "holds no request"));
        }
        // A capture is written as requests end, not as they arrive.
        rows.sort_unstable_by_key(|row| (row.at_micros, row.line));
        Ok(Self { name, format, empty_rows, digest: digest(&rows), rows })
    }

    /// Of the rows that have text of their own.
    pub(crate) fn openings(&self) -> impl Iterator<Item = Opening> {
        self.rows.iter().filter_map(|row| match &row.content {
            Content::Literal(literal) => literal.opening(),
            Content::Sizes(_) => None,
        })
    }

    pub(crate) fn row_count(&self) -> usize {
        self.rows.len()
    }
}

fn read_rows(mut reader: impl BufRead, extension: &str, rows: &mut Rows) -> Result<&'static str, Fault> {
    let mut head = Vec::new();
    for line in 1..=HEAD_LINES {
        // A JSON array may be all on one line, of any length; its start is enough here.
        if reader
            .by_ref()
            .take(1 << 20)
            .read_until(b'\n', &mut head)
            .map_err(|error| (line as u32, error.to_string()))?
            == 1 << 20
        {
            break;
        }
    }
    if head.contains(&0) {
        return Err((1, "is not a text file; save it as CSV, JSON or plain text".to_owned()));
    }
    let text = String::from_utf8_lossy(&head).into_owned();
    let lines = || text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    let reader = io::Cursor::new(head).chain(reader);
    let opening: String = text.chars().filter(|character| !character.is_whitespace()).take(3).collect();
    let is_json = |line: &str| serde_json::from_str::<IgnoredAny>(line).is_ok();

    if opening == "[{\""
        || (lines().next() == Some("[") && !opening.is_empty())
        || (extension == "json" && opening.starts_with("[\""))
    {
        json::read_array(reader, rows).map(|()| "JSON")
    } else if let Some(layout) =
        lines().filter(|line| !line.starts_with('{')).find_map(table::Layout::from_header)
    {
        table::read(reader, &layout, rows).map(|()| "CSV trace")
    } else if opening.starts_with("{\"")
        || extension.starts_with("json")
        || lines().any(|line| line.starts_with('{') && is_json(line))
        || lines().all(|line| line.starts_with(['[', '"']) && is_json(line))
    {
        each_line(reader, |number, line| json::read_row(number, line.trim(), rows)).map(|()| "JSON lines")
    } else if matches!(extension, "csv" | "tsv") {
        Err((1, table::EXPECTED_HEADER.to_owned()))
    } else {
        let prompt = |number, line: &str| {
            let script = Script::request(fields([("prompt", line.trim().into())]), None, rows.spec);
            rows.push(number, script.into(), 0, || Ok(None))
        };
        each_line(reader, prompt).map(|()| "plain text")
    }
}

/// Visits the lines that are not blank.
fn each_line(
    mut reader: impl BufRead,
    mut visit: impl FnMut(u32, &str) -> Result<(), String>,
) -> Result<(), Fault> {
    let (mut text, mut number) = (String::new(), 0);
    loop {
        text.clear();
        match reader
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_line(&mut text)
            .map_err(|error| (number + 1, unreadable(&error)))? as u64
        {
            0 => return Ok(()),
            MAX_LINE_BYTES => {
                return Err((number + 1, "the line is longer than the limit of 64 MiB".to_owned()));
            }
            _ => {}
        }
        for line in text.trim_end_matches(['\r', '\n']).split('\r') {
            number += 1;
            if !line.trim().is_empty() {
                visit(number, line).map_err(|problem| (number, problem))?;
            }
        }
    }
}

fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::InvalidData => "is not UTF-8 text; save the file as UTF-8".to_owned(),
        _ => error.to_string(),
    }
}

fn digest(rows: &[Row]) -> u64 {
    let mut hasher = Xxh3::new();
    for row in rows {
        hasher.update(&row.at_micros.abs_diff(rows[0].at_micros).to_le_bytes());
        hasher.update(&row.output.to_le_bytes());
        match &row.content {
            Content::Sizes(sizes) => [sizes.prompt]
                .iter()
                .chain(&sizes.blocks)
                .for_each(|number| hasher.update(&number.to_le_bytes())),
            Content::Literal(literal) => match &literal.script {
                Script::Request { body, .. } => hasher.update(body.get().as_bytes()),
                Script::Dialogue { system, exchanges } => {
                    let said = exchanges
                        .iter()
                        .flat_map(|exchange| exchange.reply.iter().chain([&exchange.question]));
                    said.chain(system).for_each(|text| hasher.update(text.as_bytes()));
                }
            },
        }
    }
    hasher.digest()
}
