//! Numbers and times as an episode's sentence has them.

use jiff::Timestamp;

pub(super) fn amount(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 10.0))
}

pub(super) fn duration(millis: f64) -> String {
    if millis < 1000.0 {
        format!("{} ms", amount(millis))
    } else {
        format!("{} s", amount(millis / 1e3))
    }
}

/// Such as "2026-03-01 14:02:10 to 14:03:05 UTC".
pub fn period(start: Timestamp, end: Timestamp) -> String {
    let date = |at: Timestamp| at.strftime("%F ").to_string();
    let end_date = if date(start) == date(end) {
        String::new()
    } else {
        date(end)
    };
    format!(
        "{} to {end_date}{} UTC",
        start.strftime("%F %T"),
        end.strftime("%T")
    )
}
