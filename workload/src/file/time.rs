//! A row's arrival time, in microseconds from any origin.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use paceline_run::profile::TimeUnit;

use super::columns::Cell;
use super::number::decimal;

/// Three centuries, which is beyond any trace and inside what an `i64` of microseconds holds.
const MAX_MICROS: f64 = 1e16;

/// As milliseconds, gaps this short would be over a hundred requests a second.
const SHORT_GAP_MICROS: i64 = 10_000;
/// The years 2001 to 2096, in seconds.
const EPOCH: std::ops::Range<f64> = 1e9..4e9;

/// Settles what a JSON number of time counts, at the first that it reads.
#[derive(Default)]
pub(super) struct Clock {
    unit: Option<TimeUnit>,
    /// Nothing showed the unit, so it is Mooncake's millisecond.
    is_assumed: bool,
    has_fractions: bool,
}

impl Clock {
    pub(super) fn new(unit: Option<TimeUnit>) -> Self {
        Self {
            unit,
            ..Self::default()
        }
    }

    /// A string is a date. The Qwen-Bailian traces, known by their columns, count seconds.
    pub(super) fn read_json(&mut self, cell: Cell, is_bailian: bool) -> Result<i64, String> {
        let text = cell.value.get().trim_matches('"');
        let Ok(number) = text.parse::<f64>() else {
            return from_date(text);
        };

        let unit = *self.unit.get_or_insert_with(|| {
            let named = cell
                .name
                .rsplit_once('_')
                .and_then(|(_, unit)| unit.parse().ok());
            let of_epoch = unit_since_epoch(number);
            let shown = named.or(of_epoch).or(is_bailian.then_some(TimeUnit::S));
            self.is_assumed = shown.is_none();
            shown.unwrap_or(TimeUnit::Ms)
        });
        self.has_fractions |= number.fract() != 0.0;
        scaled(number, unit.micros())
    }

    /// Whether the times could just as well be seconds.
    pub(super) fn is_ambiguous(&self, span_micros: i64, rows: usize) -> bool {
        self.is_assumed && self.has_fractions && span_micros < SHORT_GAP_MICROS * (rows as i64 - 1)
    }
}

/// A number is seconds by default, as in BurstGPT's traces.
pub(super) fn from_cell(
    cell: &str,
    unit: Option<TimeUnit>,
    expects_dates: bool,
    delimiter: u8,
) -> Result<i64, String> {
    if cell.contains(':') {
        return from_date(cell);
    }

    check_separator(cell, delimiter)?;
    let number = decimal(cell).ok_or_else(|| unknown(cell))?;
    if expects_dates && (30_000.0..80_000.0).contains(&number) {
        return Err(format!(
            "the time {cell} looks like a spreadsheet's day number; format the column as YYYY-MM-DD \
             hh:mm:ss.000"
        ));
    }

    let of_epoch = unit_since_epoch(number);
    scaled(number, unit.or(of_epoch).unwrap_or(TimeUnit::S).micros())
}

/// Refuses a time such as `2,000`. Semicolons between cells mean that a point may mark thousands too.
pub(super) fn check_separator(cell: &str, delimiter: u8) -> Result<(), String> {
    let marks: &[char] = if delimiter == b';' {
        &[',', '.']
    } else {
        &[',']
    };
    let is_grouped = cell
        .split_once(marks)
        .is_some_and(|(whole, rest)| whole.len() <= 3 && whole != "0" && rest.len() == 3);
    if is_grouped && decimal(cell).is_some() {
        return Err(format!(
            "the time \"{cell}\" could have a decimal or a thousands separator; save it with none of the latter, as comma-separated CSV"
        ));
    }
    Ok(())
}

fn unit_since_epoch(number: f64) -> Option<TimeUnit> {
    TimeUnit::ALL
        .into_iter()
        .find(|unit| EPOCH.contains(&(number * unit.micros() / 1e6)))
}

fn scaled(number: f64, to_micros: f64) -> Result<i64, String> {
    let micros = (number * to_micros).round();
    if micros.abs() < MAX_MICROS {
        Ok(micros as i64)
    } else {
        Err(format!("the time {number} is out of range"))
    }
}

pub(super) fn from_date(text: &str) -> Result<i64, String> {
    // Databases export a space before the zone.
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    let text = &text.replace(" +", "+").replace(" -", "-");
    let civil = match text.parse::<DateTime>() {
        // An offset may differ from row to row.
        Ok(civil) if !text.get(11..).is_some_and(|time| time.contains(['+', '-'])) => civil,
        _ => match text.parse::<Timestamp>() {
            Ok(instant) => return Ok(instant.as_microsecond()),
            Err(_) => respelled(text)?,
        },
    };
    TimeZone::UTC
        .to_timestamp(civil)
        .map(Timestamp::as_microsecond)
        .map_err(|_| unknown(text))
}

/// The spellings that spreadsheets save.
fn respelled(text: &str) -> Result<DateTime, String> {
    let gap = text
        .find(':')
        .and_then(|colon| text[..colon].rfind(' '))
        .ok_or_else(|| unknown(text))?;
    let date = text[..gap].trim();
    let time = &text[gap..];
    let time = time.trim().replace(',', ".");
    let time = ["%H:%M:%S%.f", "%I:%M:%S%.f %p"]
        .iter()
        .find_map(|format| Time::strptime(format, &time).ok());
    let formats = [
        "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y", "%m/%d/%Y", "%d/%m/%Y", "%d-%m-%Y",
        "%m-%d-%Y",
    ];
    let mut dates: Vec<Date> = formats
        .iter()
        .filter_map(|format| Date::strptime(format, date).ok())
        .filter(|date| date.year() > 1900)
        .collect();
    dates.dedup();
    match (&dates[..], time) {
        ([date], Some(time)) => Ok(date.to_datetime(time)),
        ([_, _, ..], _) => Err(format!(
            "the date \"{date}\" could have the day or the month first; write it as YYYY-MM-DD"
        )),
        _ => Err(unknown(text)),
    }
}

fn unknown(text: &str) -> String {
    format!(
        "the time \"{text:.40}\" is neither a number nor a date with seconds, such as 2023-11-16 18:15:46.68"
    )
}
