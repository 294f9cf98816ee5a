//! Values written as Python writes them, since templates are made for its Jinja.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

/// `str(value)`.
pub(super) fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => value.to_string(),
        _ => Style::default().written(value),
    }
}

/// `json.dumps`, with the defaults that transformers gives it.
pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let [between, after_key] = separators
        .and_then(|pair| pair.try_into().ok())
        .unwrap_or([if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned));
    let is_set = |name| Ok::<_, Error>(options.get::<Option<bool>>(name)?.unwrap_or(false));
    let is_ascii = is_set("ensure_ascii")? || ensure_ascii == Some(true);
    Ok(Style {
        is_json: true,
        is_ascii,
        sorts_keys: is_set("sort_keys")?,
        indent,
        between: &between,
        after_key: &after_key,
    }
    .written(value))
}

struct Style<'a> {
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<usize>,
    between: &'a str,
    after_key: &'a str,
}

impl Default for Style<'_> {
    fn default() -> Self {
        Self {
            is_json: false,
            is_ascii: false,
            sorts_keys: false,
            indent: None,
            between: ", ",
            after_key: ": ",
        }
    }
}

impl Style<'_> {
    fn written(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let word = |json, python| if self.is_json { json } else { python };
        match value.kind() {
            ValueKind::None | ValueKind::Undefined => *out += word("null", "None"),
            ValueKind::Bool if value.is_true() => *out += word("true", "True"),
            ValueKind::Bool => *out += word("false", "False"),
            ValueKind::String => self.write_text(value.as_str().unwrap_or_default(), out),
            ValueKind::Number if !value.is_integer() => {
                *out += &float(f64::try_from(value.clone()).unwrap_or_default());
            }
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.write_collection(value, depth, out);
            }
            _ => *out += &value.to_string(),
        }
    }

    fn write_collection(&self, value: &Value, depth: usize, out: &mut String) {
        // Of a map, these are its keys.
        let mut items: Vec<_> = value.try_iter().into_iter().flatten().collect();
        let is_map = value.kind() == ValueKind::Map;
        if is_map && self.sorts_keys {
            items.sort();
        }
        let new_line = |depth: usize| match self.indent {
            Some(width) if !items.is_empty() => format!("\n{}", " ".repeat(width.min(16) * depth)),
            _ => String::new(),
        };

        out.push(if is_map { '{' } else { '[' });
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                *out += self.between;
            }
            *out += &new_line(depth + 1);
            self.write(item, depth + 1, out);
            if is_map {
                *out += self.after_key;
                self.write(&value.get_item(item).unwrap_or_default(), depth + 1, out);
            }
        }
        *out += &new_line(depth);
        out.push(if is_map { '}' } else { ']' });
    }

    fn write_text(&self, text: &str, out: &mut String) {
        let json = serde_json::Value::from(text).to_string();
        if !self.is_json && (text.contains('"') || !text.contains('\'')) {
            return out.extend([
                "'",
                &json[1..json.len() - 1]
                    .replace("\\\"", "\"")
                    .replace('\'', "\\'"),
                "'",
            ]);
        }

        for character in json.chars() {
            if character.is_ascii() || !self.is_ascii {
                out.push(character);
            } else {
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            }
        }
    }
}

/// Python gives an exponent its sign, and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
