//! Datasets, traces and captures, told apart by their content.

mod blocks;
mod chat;
mod columns;
pub(crate) mod demand;
mod json;
mod parquet;
mod pictures;
mod reading;
mod row;
mod sheet;
mod table;
mod time;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use indexmap::IndexSet;
use paceline_catalog::{HubFile, SetupError, decode_text};
use paceline_protocol::Endpoint;
use paceline_run::profile::{Profile, WorkloadSpec};
use serde::de::IgnoredAny;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::conversation::raw;
use crate::own::literal::{Literal, Opening, Script};
use columns::Columns;
use pictures::Pictures;
use time::Clock;

/// A title or a few notes may stand above a header; this many lines are looked at to tell the format.
const HEAD_LINES: usize = 20;
const MAX_LINE_BYTES: u64 = 64 << 20;
const MAX_UNPACKED_BYTES: u64 = 512 << 20;
const NOT_UTF8: &str = "is not UTF-8 text; save the file as UTF-8";

/// Kept small: a trace has millions.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) line: u32,
    /// 0 where the file does not say.
    pub(crate) output: u32,
    /// 0 unless the file is replayed.
    pub(crate) at_micros: i64,
    pub(crate) content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Sizes(Sizes),
    Literal(Box<Literal>),
}

impl From<Script> for Content {
    fn from(script: Script) -> Self {
        Self::Literal(Box::new(Literal {
            script,
            lengths: Vec::new(),
            overlap: Default::default(),
        }))
    }
}

/// A prompt of which only the length is known, and perhaps which blocks it shares with others.
#[derive(Debug)]
pub(crate) struct Sizes {
    pub(crate) prompt: u32,
    pub(crate) block_tokens: u32,
    pub(crate) blocks: Box<[u32]>,
}

pub struct DataFile {
    pub(crate) name: String,
    pub(crate) rows: Vec<Row>,
    /// The models that a capture names.
    pub models: Vec<String>,
    /// Where the local images are, if rows name any.
    pub(crate) image_folder: Option<PathBuf>,
    /// Of what the rows say, however the file spells it.
    pub digest: u64,
    format: &'static str,
    layout: String,
    unused_columns: Vec<String>,
    /// Rows that record a request which failed or was empty, or a conversation with no question.
    empty_rows: u64,
    unread_rows: u64,
    span: Option<Duration>,
    block_tokens: Option<u32>,
}

/// A line number and what is wrong there.
type Fault = (u32, String);

/// Collects the rows of one file.
struct Rows<'a> {
    spec: &'a WorkloadSpec,
    needs_times: bool,
    rows: Vec<Row>,
    empty: u64,
    /// The first row's.
    layout: Option<String>,
    columns: Columns,
    clock: Clock,
    /// The earliest and the latest.
    times: Option<(i64, i64)>,
    images: Pictures,
    models: IndexSet<String>,
    /// Where each session's first row is.
    sessions: HashMap<String, usize>,
}

impl Rows<'_> {
    /// A time that cannot be read spoils only a replay.
    fn push(
        &mut self,
        line: u32,
        content: Content,
        output: u32,
        at: Option<Result<i64, String>>,
    ) -> Result<(), String> {
        if let Some(Ok(at)) = at {
            self.times = Some(
                self.times
                    .map_or((at, at), |(first, last)| (first.min(at), last.max(at))),
            );
        }
        let at_micros = if self.needs_times {
            at.ok_or("has no time, which `replay` needs")??
        } else {
            0
        };
        self.rows.push(Row {
            line,
            output,
            at_micros,
            content,
        });
        Ok(())
    }

    fn note_layout(&mut self, words: impl FnOnce() -> String) {
        self.layout.get_or_insert_with(words);
    }
}

impl DataFile {
    pub fn read(given: &Path, profile: &Profile) -> Result<Self, SetupError> {
        let name = given.display().to_string();
        let spec = &profile.workload;
        let path = HubFile::of_dataset(given)?.map_or(given.to_owned(), |file| file.path());
        let mut rows = Rows {
            spec,
            needs_times: !profile.load.replay.is_empty(),
            rows: Vec::new(),
            empty: 0,
            layout: None,
            columns: Columns::default(),
            clock: Clock::new(spec.time_unit),
            times: None,
            images: Pictures {
                folder: path.with_file_name(""),
                checked: Default::default(),
            },
            models: IndexSet::new(),
            sessions: HashMap::new(),
        };
        let whole = |problem: &dyn std::fmt::Display| SetupError::new(&name, problem);
        let at_line = |(line, problem)| SetupError::new(format!("{name}:{line}"), problem);
        let mut file = BufReader::new(File::open(&path).map_err(|error| whole(&error))?);
        let lower = PathBuf::from(name.to_lowercase().trim_end_matches(".gz"));
        let extension = lower.extension().unwrap_or_default().to_string_lossy();
        let (format, partial) = match file.fill_buf().map_err(|error| whole(&error))? {
            [b'P', b'A', b'R', b'1', ..] => {
                let wanted = crate::file::demand::wanted_rows(profile)
                    .saturating_mul(spec.batch_size().into());
                let (unread, digest) =
                    parquet::read(file.into_inner(), wanted, &mut rows).map_err(at_line)?;
                (
                    "Parquet",
                    Some((unread, digest))
                        .filter(|_| unread > 0 || rows.rows.len() >= parquet::ENOUGH_ROWS),
                )
            }
            [0x1f, 0x8b, ..] => {
                let packed = read_archive(file).map_err(|problem| whole(&problem))?;
                (
                    read_rows(
                        decode_text(MultiGzDecoder::new(&packed[..])),
                        &extension,
                        &mut rows,
                    )
                    .map_err(at_line)?,
                    None,
                )
            }
            _ => (
                read_rows(decode_text(file), &extension, &mut rows).map_err(at_line)?,
                None,
            ),
        };
        if rows.rows.is_empty() {
            return Err(whole(&"holds no request"));
        }
        let span = rows.times.map(|(first, last)| last - first);
        let is_ambiguous = span.is_some_and(|span| rows.clock.is_ambiguous(span, rows.rows.len()));
        if is_ambiguous && rows.needs_times {
            return Err(whole(
                &"its times could be seconds or milliseconds; set `time_unit` to \"s\" or \"ms\"",
            ));
        }
        let block_tokens = blocks::settle(&mut rows.rows, spec.block_tokens.map(u32::from))
            .map_err(|problem| whole(&problem))?;
        // A capture is written as requests end, not as they arrive.
        rows.rows
            .sort_unstable_by_key(|row| (row.at_micros, row.line));
        let kept = in_batches(rows.rows, spec.batch_size());
        let of_blocks = block_tokens
            .filter(|&size| size != blocks::USUAL)
            .map_or(0, u64::from);
        Ok(Self {
            digest: partial.map_or_else(|| digest(&kept), |(_, digest)| digest) ^ of_blocks,
            rows: kept,
            models: rows.models.into_iter().collect(),
            image_folder: (!rows.images.checked.is_empty()).then_some(rows.images.folder),
            layout: rows.layout.unwrap_or_default(),
            unused_columns: rows.columns.unused,
            empty_rows: rows.empty,
            unread_rows: partial.map_or(0, |(unread, _)| unread),
            span: span
                .filter(|_| !is_ambiguous)
                .map(|micros| Duration::from_micros(micros as u64)),
            name,
            format,
            block_tokens,
        })
    }

    /// Of the rows that have text of their own.
    pub fn openings(&self) -> impl Iterator<Item = Opening> {
        self.rows.iter().filter_map(|row| match &row.content {
            Content::Literal(literal) => literal.opening(),
            Content::Sizes(_) => None,
        })
    }

    pub fn row_count(&self) -> usize {
        self.rows.len()
    }
}

/// Unpacks it once into nothing, so that one past the limit is refused before any row is kept.
fn read_archive(mut file: impl Read) -> Result<Vec<u8>, String> {
    let mut packed = Vec::new();
    file.read_to_end(&mut packed)
        .map_err(|error| error.to_string())?;
    match io::copy(
        &mut MultiGzDecoder::new(&packed[..]).take(MAX_UNPACKED_BYTES + 1),
        &mut io::sink(),
    ) {
        Ok(..=MAX_UNPACKED_BYTES) => Ok(packed),
        Ok(_) => Err(
            "unpacks to more than the limit of 512 MiB; unpack it yourself to use it".to_owned(),
        ),
        Err(error) => Err(format!("is not a whole gzip file: {error}")),
    }
}

/// Each `size` texts to embed become one request, which has the first one's time.
fn in_batches(rows: Vec<Row>, size: u32) -> Vec<Row> {
    if size == 1 {
        return rows;
    }
    let body_of = |row: &Row| match &row.content {
        Content::Literal(literal)
            if let Script::Request {
                endpoint: Endpoint::Embeddings,
                body,
                ..
            } = &literal.script =>
        {
            serde_json::from_str::<Value>(body.get())
                .ok()
                .filter(|body| body["input"].is_string() || body["input"][0].is_number())
        }
        _ => None,
    };
    let mut kept = Vec::new();
    let mut rows = rows.into_iter().peekable();
    while let Some(mut row) = rows.next() {
        if let Some(mut body) = body_of(&row) {
            let others =
                std::iter::from_fn(|| body_of(&rows.next_if(|next| body_of(next).is_some())?));
            let inputs = [body.clone()].into_iter().chain(others).take(size as usize);
            body["input"] = inputs.map(|mut body| body["input"].take()).collect();
            row.content = Script::Request {
                endpoint: Endpoint::Embeddings,
                body: raw(&body),
                answer: None,
                model: None,
            }
            .into();
        }
        kept.push(row);
    }
    kept
}

fn read_rows(
    mut reader: impl BufRead,
    extension: &str,
    rows: &mut Rows,
) -> Result<&'static str, Fault> {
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
        return Err((
            1,
            "is not a text file; save it as CSV, JSON, Parquet or plain text".to_owned(),
        ));
    }
    let text = String::from_utf8_lossy(&head).into_owned();
    let lines = || {
        text.split(['\n', '\r'])
            .map(str::trim)
            .filter(|line| !line.is_empty())
    };
    let reader = io::Cursor::new(head).chain(reader);
    let opening: String = text
        .chars()
        .filter(|character| !character.is_whitespace())
        .take(3)
        .collect();
    let is_json = |line: &str| serde_json::from_str::<IgnoredAny>(line).is_ok();

    let chosen = rows.spec.column.as_deref();
    let is_table = matches!(extension, "csv" | "tsv");
    let is_json_lines = opening.starts_with("{\"")
        || extension.starts_with("json")
        || lines().any(|line| line.starts_with('{') && is_json(line));

    if opening == "[{\""
        || (matches!(lines().next(), Some("[" | "{")) && !opening.is_empty())
        || (extension == "json" && opening.starts_with("[\""))
    {
        json::read(reader, rows).map(|()| "JSON")
    } else if let Some(header) = sheet::Header::find(lines(), chosen)
        .filter(|_| is_table || (chosen.is_some() && !is_json_lines))
    {
        sheet::read(reader, header, rows).map(|()| "CSV")
    } else if let Some(layout) = lines()
        .filter(|line| !line.starts_with('{') && chosen.is_none())
        .find_map(table::Layout::from_header)
    {
        table::read(reader, &layout, rows).map(|()| "CSV trace")
    } else if is_json_lines || lines().all(|line| line.starts_with(['[', '"']) && is_json(line)) {
        each_line(reader, |number, line| rows.read_json(number, line.trim())).map(|()| "JSON lines")
    } else if is_table || chosen.is_some() {
        let wanted = chosen.map_or_else(
            || {
                "a prompt (choose one with --column), or lengths as `ContextTokens,GeneratedTokens` does"
                    .to_owned()
            },
            |name| format!("`{name}`"),
        );
        Err((
            1,
            format!(
                "has no header that names {wanted}. Its columns are: {}",
                sheet::Header::guess(lines())
            ),
        ))
    } else {
        each_line(reader, |number, line| {
            rows.read_prompt(number, raw(line.trim()))
        })
        .map(|()| "plain text")
    }
}

/// Visits the lines that are not blank.
fn each_line(
    mut reader: impl BufRead,
    mut visit: impl FnMut(u32, &str) -> Result<(), String>,
) -> Result<(), Fault> {
    let mut text = String::new();
    let mut number = 0;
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
                return Err((
                    number + 1,
                    "the line is longer than the limit of 64 MiB".to_owned(),
                ));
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
        io::ErrorKind::InvalidData => NOT_UTF8.to_owned(),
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
            Content::Literal(literal) => literal
                .script
                .visit_text(|text| hasher.update(text.as_bytes())),
        }
    }
    hasher.digest()
}
