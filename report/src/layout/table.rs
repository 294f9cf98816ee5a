//! A table and the sentences under it, as plain text that any form of report can lay out.

use serde::Serialize;

pub(crate) const NO_VALUE: &str = "–";

#[derive(Default, Serialize)]
pub(crate) struct Table {
    pub(crate) title: String,
    pub(crate) columns: Vec<String>,
    pub(crate) rows: Vec<Row>,
    /// What the table comes to.
    pub(crate) headlines: Vec<String>,
    /// Each headline verdict with its evidence, to be quoted.
    pub(crate) sentences: Vec<String>,
    pub(crate) notes: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) label: String,
    pub(crate) cells: Vec<Value>,
}

#[derive(Default, Serialize)]
pub(crate) struct Value {
    pub(crate) text: String,
    /// The ratio to the baseline and its interval, unless the verdict is withheld.
    pub(crate) ratio: Option<String>,
    pub(crate) is_winner: bool,
    /// Not to be taken at face value.
    pub(crate) is_failure: bool,
}

impl Table {
    pub(crate) fn new(title: &str, columns: Vec<String>, rows: Vec<Row>) -> Self {
        Self {
            title: title.to_owned(),
            columns,
            rows,
            ..Self::default()
        }
    }
}

impl Row {
    /// `None` if no column has a text.
    pub(crate) fn of_texts(
        label: &str,
        texts: impl IntoIterator<Item = Option<String>>,
    ) -> Option<Self> {
        let texts: Vec<Option<String>> = texts.into_iter().collect();
        texts.iter().any(Option::is_some).then(|| Self {
            label: label.to_owned(),
            cells: texts.into_iter().map(Value::or_dash).collect(),
        })
    }
}

impl Value {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    pub(crate) fn or_dash(text: Option<String>) -> Self {
        Self::text(text.unwrap_or(NO_VALUE.to_owned()))
    }
}

/// Three significant digits, and all of a whole number's.
pub(crate) fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .take_while(|&&bound| value < bound)
        .count();
    grouped(&format!("{value:.decimals$}"))
}

pub(crate) fn count(whole: u64) -> String {
    grouped(&whole.to_string())
}

/// With commas between the thousands of the digits that it opens with.
pub(crate) fn grouped(number: &str) -> String {
    let digits = number.bytes().take_while(u8::is_ascii_digit).count();
    let mut text = number.to_owned();
    for place in (1..digits.saturating_sub(2)).rev().step_by(3) {
        text.insert(place, ',');
    }
    text
}

/// To the cent, or to two digits where that is finer.
pub(crate) fn money(amount: f64) -> String {
    let decimals = if amount > 0.0 {
        (1.0 - amount.log10().floor()).max(2.0) as usize
    } else {
        2
    };
    format!("${}", grouped(&format!("{amount:.decimals$}")))
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// Such as "1.30× [1.20, 1.40]".
pub(crate) fn ratio_with_interval(ratio: f64, interval: Option<[f64; 2]>) -> String {
    match interval {
        Some([low, high]) if high > 100.0 * low => format!("{ratio:.2}× [very wide]"),
        Some([low, high]) => format!("{ratio:.2}× [{low:.2}, {high:.2}]"),
        None => format!("{ratio:.2}×"),
    }
}

/// With commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let texts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(", ")
}

/// `None` for no sentences at all.
pub(crate) fn paragraph(sentences: impl IntoIterator<Item = String>) -> Option<String> {
    let sentences: Vec<String> = sentences.into_iter().collect();
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

/// The word that stands for an enum's value in `summary.json`.
pub(crate) fn keyword(value: impl Serialize) -> String {
    serde_json::json!(value)
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_numbers_have_separators() {
        let shown = [0.1234, 999.4, 999.6, 123_456.0, 1_234_567.0].map(number);
        assert_eq!(shown, ["0.123", "999", "1,000", "123,456", "1,234,567"]);
        assert_eq!(money(14_600.5), "$14,600.50");
    }
}
