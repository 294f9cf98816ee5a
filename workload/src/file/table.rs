//! Traces that are tables of times and lengths, as Azure's and BurstGPT's are.

use std::io::{BufRead, Cursor, SeekFrom};

use csv::{ByteRecord, Position, ReaderBuilder};
use paceline_run::profile::{MAX_TOKENS, TimeUnit};

use super::number::formatted_count;
use super::{Content, Fault, Request, Rows, Sizes, each_line, time};

const PROMPT_COLUMNS: [&str; 5] = [
    "contexttokens",
    "requesttokens",
    "inputlength",
    "inputtokens",
    "prompttokens",
];
const OUTPUT_COLUMNS: [&str; 4] = [
    "generatedtokens",
    "responsetokens",
    "outputlength",
    "outputtokens",
];

pub(super) struct Layout {
    delimiter: u8,
    time: Option<usize>,
    unit: Option<TimeUnit>,
    prompt: usize,
    output: usize,
    model: Option<usize>,
    width: usize,
    /// Azure's times are dates, so a bare number there is a date that a spreadsheet has mangled.
    expects_dates: bool,
}

impl Layout {
    pub(super) fn from_header(line: &str) -> Option<Self> {
        b",;\t|".iter().find_map(|&delimiter| {
            Self::from_cells(line.as_bytes().split(|&byte| byte == delimiter), delimiter)
        })
    }

    fn from_cells<'a>(cells: impl Iterator<Item = &'a [u8]>, delimiter: u8) -> Option<Self> {
        let letters = |cell: &[u8]| {
            cell.iter()
                .filter(|byte| byte.is_ascii_alphabetic())
                .map(|byte| char::from(byte.to_ascii_lowercase()))
                .collect()
        };
        let names: Vec<String> = cells.map(letters).collect();
        let find = |known: &[&str]| names.iter().position(|name| known.contains(&name.as_str()));
        let prompt = find(&PROMPT_COLUMNS)?;
        let output = find(&OUTPUT_COLUMNS)?;
        let after_time = |name: &'_ str| {
            name.strip_prefix("timestamp")
                .or(name.strip_prefix("time"))
                .map(str::to_owned)
        };
        let time = names.iter().position(|name| {
            after_time(name).is_some_and(|rest| rest.is_empty() || rest.parse::<TimeUnit>().is_ok())
        });
        Some(Self {
            delimiter,
            time,
            unit: time.and_then(|column| after_time(&names[column])?.parse().ok()),
            prompt,
            output,
            model: find(&["model"]),
            width: names.len(),
            expects_dates: names[prompt] == PROMPT_COLUMNS[0],
        })
    }
}

/// Line by line, since a trace's cells hold no line breaks and errors must name the right line.
pub(super) fn read(reader: impl BufRead, layout: &Layout, rows: &mut Rows) -> Result<(), Fault> {
    let mut cells = ReaderBuilder::new()
        .delimiter(layout.delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(Cursor::new(Vec::new()));
    rows.note_layout(|| "lengths, for made-up prompts".to_owned());
    let mut record = ByteRecord::new();
    let mut is_past_header = false;
    each_line(reader, |number, line| {
        line.as_bytes().clone_into(cells.get_mut().get_mut());
        cells
            .seek_raw(SeekFrom::Start(0), Position::new())
            .and_then(|()| cells.read_byte_record(&mut record))
            .map_err(|error| error.to_string())?;
        let is_header = || Layout::from_cells(record.iter(), layout.delimiter).is_some();
        if !is_past_header || record.iter().all(|cell| cell.trim_ascii().is_empty()) {
            is_past_header = is_past_header || is_header();
            return Ok(());
        }
        // Files joined end to end repeat their header.
        read_row(&record, number, layout, rows)
            .or_else(|problem| if is_header() { Ok(()) } else { Err(problem) })
    })
}

fn read_row(
    record: &ByteRecord,
    line: u32,
    layout: &Layout,
    rows: &mut Rows,
) -> Result<(), String> {
    if record
        .iter()
        .skip(layout.width)
        .any(|cell| !cell.trim_ascii().is_empty())
    {
        return Err(format!(
            "has {} cells, and the header has {}",
            record.len(),
            layout.width
        ));
    }

    let cell = |column: usize| {
        String::from_utf8_lossy(record.get(column).unwrap_or_default().trim_ascii())
    };
    let prompt = count(&cell(layout.prompt), "prompt")?;
    let output = count(&cell(layout.output), "output")?;
    let unit = rows.spec.time_unit.or(layout.unit);
    let at = layout
        .time
        .map(|column| time::from_cell(&cell(column), unit, layout.expects_dates, layout.delimiter));
    if layout
        .time
        .is_some_and(|column| !cell(column).contains(|character: char| character.is_ascii_digit()))
    {
        return Err("has no time; if it is a row of totals, remove it".to_owned());
    }

    // A request that failed when the trace was taken.
    if prompt == 0 || output == 0 {
        rows.empty += 1;
        return Ok(());
    }
    let sizes = Sizes {
        prompt,
        node: None,
        hashes: None,
    };
    let request = Request {
        output,
        model: layout
            .model
            .and_then(|column| rows.model_number(&cell(column))),
        content: Content::Sizes(sizes),
    };
    rows.push(line, request, at)
}

/// `what` says which length it is, for the message.
fn count(cell: &str, what: &str) -> Result<u32, String> {
    let parsed = cell.parse().ok().or_else(|| formatted_count(cell));
    parsed.filter(|&count| count <= MAX_TOKENS).ok_or_else(|| {
        format!(
            "the {what} length is \"{cell:.40}\"; write a plain whole number from 0 to {MAX_TOKENS}"
        )
    })
}
