//! Datasets, traces and captures, told apart by their content.

mod blocks;
mod chat;
mod columns;
mod content;
pub(crate) mod demand;
mod format;
mod json;
mod linking;
mod number;
mod parquet;
mod pictures;
mod reading;
mod row;
mod sheet;
mod table;
mod time;
mod tracelab;
mod weka;

#[cfg(test)]
mod session_tests;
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
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::own::literal::{Opening, Script};
use crate::request::raw;
use crate::tree::{HashIndex, PromptTree, scaled};
use columns::Columns;
use content::Work;
pub(crate) use content::{Content, Request, Row, Sizes};
use pictures::Pictures;
use time::Clock;

const MAX_LINE_BYTES: u64 = 64 << 20;
const MAX_UNPACKED_BYTES: u64 = 512 << 20;
const PARQUET_MAGIC: &[u8] = b"PAR1";
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const NOT_UTF8: &str = "is not UTF-8 text; save the file as UTF-8";

pub struct DataFile {
    pub(crate) name: String,
    pub(crate) rows: Vec<Row>,
    /// What its made-up prompts share.
    pub(crate) tree: PromptTree,
    /// The models that its rows name.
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
    has_unreadable_time: bool,
    images: Pictures,
    models: IndexSet<String>,
    /// Where each conversation's first row is.
    sessions: HashMap<String, usize>,
    clues: Vec<linking::Clues>,
    rounds: tracelab::Rounds,
    tree: PromptTree,
    has_weka_sessions: bool,
    /// Of those of Weka's sessions that share their hashes.
    global_hashes: HashIndex,
}

/// How a file was read.
struct Source {
    format: &'static str,
    /// Rows of a Parquet file that the run has no need of.
    unread_rows: u64,
    /// Where the file may not have been read to its end, a digest that does not depend on how far it was.
    digest: Option<u64>,
}

impl<'a> Rows<'a> {
    fn new(profile: &'a Profile, path: &Path) -> Self {
        Self {
            spec: &profile.workload,
            needs_times: !profile.load.replay.is_empty(),
            rows: Vec::new(),
            empty: 0,
            layout: None,
            columns: Columns::default(),
            clock: Clock::new(profile.workload.time_unit),
            times: None,
            has_unreadable_time: false,
            images: Pictures {
                folder: path.with_file_name(""),
                checked: Default::default(),
            },
            models: IndexSet::new(),
            sessions: HashMap::new(),
            clues: Vec::new(),
            rounds: tracelab::Rounds::default(),
            tree: PromptTree::default(),
            has_weka_sessions: false,
            global_hashes: HashIndex::default(),
        }
    }

    /// Its JSON files, in the order of their names.
    fn read_folder(&mut self, path: &Path, name: &str) -> Result<Source, SetupError> {
        let entries = path
            .read_dir()
            .map_err(|error| SetupError::new(name, error))?;
        let mut files: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        files.retain(|file| {
            let file = file.to_string_lossy().to_lowercase();
            let unpacked = file.trim_end_matches(".gz");
            !file.starts_with('.') && (unpacked.ends_with(".json") || unpacked.ends_with(".jsonl"))
        });
        files.sort();
        if files.is_empty() {
            return Err(SetupError::new(
                name,
                "is a folder with no .json or .jsonl file in it",
            ));
        }

        for file in files {
            let file = path.join(file);
            self.read_file(&file, &file.display().to_string(), u64::MAX)?;
        }
        Ok(Source {
            format: "a folder of JSON",
            unread_rows: 0,
            digest: None,
        })
    }

    /// Reads all of a text file, or about `wanted` rows of a Parquet file. Messages call it `name`.
    fn read_file(&mut self, path: &Path, name: &str, wanted: u64) -> Result<Source, SetupError> {
        let at_line = |(line, problem)| SetupError::new(format!("{name}:{line}"), problem);
        let file = File::open(path).map_err(|error| SetupError::new(name, error))?;
        let mut file = BufReader::new(file);
        let first_bytes = file
            .fill_buf()
            .map_err(|error| SetupError::new(name, error))?;

        if first_bytes.starts_with(PARQUET_MAGIC) {
            let (unread_rows, digest) =
                parquet::read(file.into_inner(), wanted, self).map_err(at_line)?;
            let may_be_partial = unread_rows > 0 || self.rows.len() >= parquet::ENOUGH_ROWS;
            return Ok(Source {
                format: "Parquet",
                unread_rows,
                digest: may_be_partial.then_some(digest),
            });
        }

        let unpacked_name = PathBuf::from(name.to_lowercase().trim_end_matches(".gz"));
        let extension = unpacked_name
            .extension()
            .unwrap_or_default()
            .to_string_lossy();
        let format = if first_bytes.starts_with(GZIP_MAGIC) {
            let packed = read_archive(file).map_err(|problem| SetupError::new(name, problem))?;
            format::read_text(
                decode_text(MultiGzDecoder::new(&packed[..])),
                &extension,
                self,
            )
        } else {
            format::read_text(decode_text(file), &extension, self)
        };

        Ok(Source {
            format: format.map_err(at_line)?,
            unread_rows: 0,
            digest: None,
        })
    }

    /// From the first row's time to the last's. `None` without times, or if one of them or their unit is unclear.
    fn span(&self) -> Result<Option<Duration>, &'static str> {
        let Some((first, last)) = self.times.filter(|_| !self.has_unreadable_time) else {
            return Ok(None);
        };
        if !self.clock.is_ambiguous(last - first, self.rows.len()) {
            return Ok(Some(Duration::from_micros(last.abs_diff(first))));
        }
        if self.needs_times {
            return Err(
                "its times could be seconds or milliseconds; set `time_unit` to \"s\" or \"ms\"",
            );
        }
        Ok(None)
    }

    fn push(
        &mut self,
        line: u32,
        request: Request,
        at: Option<Result<i64, String>>,
    ) -> Result<(), String> {
        let at_micros = self.note_time(at)?;
        self.rows.push(Row {
            line,
            at_micros,
            work: Work::Lone(request),
        });
        Ok(())
    }

    /// Gives a row's `at_micros`. A time that cannot be read spoils only a replay.
    fn note_time(&mut self, at: Option<Result<i64, String>>) -> Result<i64, String> {
        if let Some(Ok(at)) = at {
            let (first, last) = self.times.unwrap_or((at, at));
            self.times = Some((first.min(at), last.max(at)));
        }
        self.has_unreadable_time |= matches!(at, Some(Err(_)));
        if !self.needs_times {
            return Ok(0);
        }
        at.ok_or("has no time, which `replay` needs")?
    }

    /// `None` for a blank name, and past more models than any server has.
    fn model_number(&mut self, name: &str) -> Option<u16> {
        let has_room = !name.is_empty() && self.models.len() < u16::MAX.into();
        let known = self.models.get_index_of(name);
        let position =
            known.or_else(|| has_room.then(|| self.models.insert_full(name.to_owned()).0))?;
        Some(position as u16)
    }

    /// Takes the rows out, with their sessions whole and in the order of their arrival.
    fn finish(&mut self) -> Vec<Row> {
        let mut rows = std::mem::take(&mut self.rows);
        if self.spec.link_sessions != Some(false) {
            rows = linking::link(rows, std::mem::take(&mut self.clues));
        }
        rows.extend(std::mem::take(&mut self.rounds).into_rows(&mut self.tree));
        // A capture is written as requests end, not as they arrive.
        if !rows.is_sorted_by_key(|row| row.at_micros) {
            rows.sort_by_key(|row| row.at_micros);
        }
        in_batches(rows, self.spec.batch_size())
    }

    fn note_layout(&mut self, words: impl FnOnce() -> String) {
        self.layout.get_or_insert_with(words);
    }
}

impl DataFile {
    /// `given` is a file, a folder of them, or the name of a dataset's file that has been fetched from the hub.
    pub fn read(given: &Path, profile: &Profile) -> Result<Self, SetupError> {
        let name = given.display().to_string();
        let spec = &profile.workload;
        let path = HubFile::of_dataset(given)?.map_or(given.to_owned(), |file| file.path());

        let mut rows = Rows::new(profile, &path);
        let wanted = demand::wanted_rows(profile).saturating_mul(spec.batch_size().into());
        let source = if path.is_dir() {
            rows.read_folder(&path, &name)?
        } else {
            rows.read_file(&path, &name, wanted)?
        };

        let span = rows
            .span()
            .map_err(|problem| SetupError::new(&name, problem))?;
        let is_capture = rows.clues.iter().any(|clues| clues.history.is_some());
        let mut kept = rows.finish();
        if kept.is_empty() {
            return Err(SetupError::new(&name, "holds no request"));
        }
        let block_tokens = blocks::settle(&mut kept, spec.block_tokens.map(u32::from))
            .map_err(|problem| SetupError::new(&name, problem))?;

        let of_rows = source.digest.unwrap_or_else(|| digest(&kept, &rows.tree));
        blocks::grow(&mut rows.tree, &mut kept, is_capture);
        if let Some(factor) = spec.scale {
            scale(&mut kept, factor).map_err(|problem| profile.error("workload.scale", problem))?;
            rows.tree.scale(factor);
        }

        let unusual_block_tokens = block_tokens.filter(|&size| size != blocks::USUAL);
        Ok(Self {
            digest: of_rows ^ unusual_block_tokens.map_or(0, u64::from),
            rows: kept,
            tree: rows.tree,
            models: rows.models.into_iter().collect(),
            image_folder: (!rows.images.checked.is_empty()).then_some(rows.images.folder),
            layout: rows.layout.unwrap_or_default(),
            unused_columns: rows.columns.unused,
            empty_rows: rows.empty,
            unread_rows: source.unread_rows,
            format: source.format,
            span,
            name,
            block_tokens,
        })
    }

    /// Of the rows that have text of their own.
    pub fn openings(&self) -> impl Iterator<Item = Opening> {
        let first_requests = self.rows.iter().map(|row| &row.requests()[0]);
        first_requests.filter_map(|request| request.literal()?.opening())
    }

    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    pub fn has_sessions(&self) -> bool {
        self.rows.iter().any(Row::is_session)
    }

    /// How long one pass of a replay takes at its own speed, to the start of the next.
    pub fn period(&self) -> Duration {
        period(&self.rows)
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.rows.iter().flat_map(Row::requests)
    }
}

/// The gap between two passes is the mean of those within one.
pub(crate) fn period(rows: &[Row]) -> Duration {
    let [first, .., last] = rows else {
        return Duration::ZERO;
    };
    let span = Duration::from_micros(last.at_micros.abs_diff(first.at_micros));
    span + span.div_f64((rows.len() - 1) as f64)
}

fn scale(rows: &mut [Row], factor: f64) -> Result<(), &'static str> {
    for request in rows.iter_mut().flat_map(Row::requests_mut) {
        if request.output > 0 {
            request.output = scaled(request.output, factor);
        }
        let sizes = request
            .sizes_mut()
            .ok_or("needs a trace of lengths, and this file has prompts of its own")?;
        sizes.prompt = scaled(sizes.prompt, factor);
    }
    Ok(())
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

    let body_of = |row: &Row| match &row.requests()[0].literal()?.script {
        Script::Request {
            endpoint: Endpoint::Embeddings,
            body,
            ..
        } => {
            let body: Value = serde_json::from_str(body.get()).ok()?;
            (body["input"].is_string() || body["input"][0].is_number()).then_some(body)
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
            row.requests_mut()[0].content = Script::Request {
                endpoint: Endpoint::Embeddings,
                body: raw(&body),
                answer: None,
            }
            .into();
        }
        kept.push(row);
    }
    kept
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

fn digest(rows: &[Row], tree: &PromptTree) -> u64 {
    let mut hasher = Xxh3::new();
    for row in rows {
        hasher.update(&row.at_micros.abs_diff(rows[0].at_micros).to_le_bytes());
        row.add_to_digest(&mut hasher);
    }
    tree.add_to_digest(&mut hasher);
    hasher.digest()
}
