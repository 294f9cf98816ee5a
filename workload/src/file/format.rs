//! Tells a text file's format from its first lines, and hands it to the reader for that.

use std::io::{self, BufRead, Read};

use serde::de::IgnoredAny;

use super::{Fault, Rows, each_line, json, sheet, table};
use crate::request::raw;

/// A title or a few notes may stand above a header, so this many lines are looked at.
const HEAD_LINES: u32 = 20;
/// A JSON array may be all on one line, of any length. Its start is enough to tell.
const HEAD_LINE_BYTES: usize = 1 << 20;

enum Format<'a> {
    Json,
    JsonLines,
    /// A CSV file of prompts.
    Sheet(sheet::Header<'a>),
    /// A CSV file of lengths.
    Trace(table::Layout),
    PlainText,
}

/// Adds the file's rows to `rows`, and returns the name of its format.
pub(super) fn read_text(
    mut reader: impl BufRead,
    extension: &str,
    rows: &mut Rows,
) -> Result<&'static str, Fault> {
    let head = read_head(&mut reader)?;
    let column = rows.spec.column.as_deref();
    let text = String::from_utf8_lossy(&head);
    let format = Format::of(&text, extension, column).map_err(|problem| (1, problem))?;

    let reader = io::Cursor::new(&head).chain(reader);
    match format {
        Format::Json => json::read(reader, rows).map(|()| "JSON"),
        Format::Sheet(header) => sheet::read(reader, header, rows).map(|()| "CSV"),
        Format::Trace(layout) => table::read(reader, &layout, rows).map(|()| "CSV trace"),
        Format::JsonLines => {
            each_line(reader, |number, line| rows.read_json(number, line.trim()))?;
            Ok("JSON lines")
        }
        Format::PlainText => {
            each_line(reader, |number, line| {
                rows.read_prompt(number, raw(line.trim()))
            })?;
            Ok("plain text")
        }
    }
}

fn read_head(reader: &mut impl BufRead) -> Result<Vec<u8>, Fault> {
    let mut head = Vec::new();
    for line in 1..=HEAD_LINES {
        let read = reader
            .take(HEAD_LINE_BYTES as u64)
            .read_until(b'\n', &mut head);
        if read.map_err(|error| (line, error.to_string()))? == HEAD_LINE_BYTES {
            break;
        }
    }

    if head.contains(&0) {
        let problem = "is not a text file; save it as CSV, JSON, Parquet or plain text";
        return Err((1, problem.to_owned()));
    }
    Ok(head)
}

impl<'a> Format<'a> {
    /// `column` is the one that the user says holds the prompt.
    fn of(head: &'a str, extension: &str, column: Option<&str>) -> Result<Self, String> {
        let lines = || {
            head.split(['\n', '\r'])
                .map(str::trim)
                .filter(|line| !line.is_empty())
        };
        let visible = head.chars().filter(|character| !character.is_whitespace());
        let opening: String = visible.take(3).collect();

        let is_indented_json = matches!(lines().next(), Some("[" | "{"));
        let is_list_of_texts = extension == "json" && opening.starts_with("[\"");
        if opening == "[{\"" || is_indented_json || is_list_of_texts {
            return Ok(Self::Json);
        }

        let is_csv = matches!(extension, "csv" | "tsv");
        let has_json_objects = opening.starts_with("{\"")
            || extension.starts_with("json")
            || lines().any(|line| line.starts_with('{') && is_json(line));
        let lists_rounds = || lines().any(|line| line.to_lowercase().contains("prefix_len"));
        let may_be_a_sheet = is_csv || (!has_json_objects && (column.is_some() || lists_rounds()));
        if may_be_a_sheet && let Some(header) = sheet::Header::find(lines(), column) {
            return Ok(Self::Sheet(header));
        }

        let mut possible_headers = lines().filter(|line| !line.starts_with('{'));
        if column.is_none()
            && let Some(layout) = possible_headers.find_map(table::Layout::from_header)
        {
            return Ok(Self::Trace(layout));
        }

        if has_json_objects || lines().all(|line| line.starts_with(['[', '"']) && is_json(line)) {
            return Ok(Self::JsonLines);
        }

        let wanted = match column {
            Some(name) => format!("`{name}`"),
            None if is_csv => "a prompt (choose one with --column), or lengths as \
                               `ContextTokens,GeneratedTokens` does"
                .to_owned(),
            None => return Ok(Self::PlainText),
        };
        let columns = sheet::Header::guess(lines());
        Err(format!(
            "has no header that names {wanted}. Its columns are: {columns}"
        ))
    }
}

fn is_json(line: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(line).is_ok()
}
