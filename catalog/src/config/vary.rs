//! A backend's `vary`: its table once for each combination, with the values filled in.

use indexmap::IndexMap;
use toml::{Table, Value};

use super::backend::Written;

const MAX_COMBINATIONS: usize = 4096;
/// These may be varied by name, with no `{name}` to fill.
const BUNDLED_KEYS: [&str; 6] = [
    "weights",
    "dtype",
    "device",
    "kv_cache_mib",
    "max_sequences",
    "prefix_cache",
];

type Settings = IndexMap<String, Value>;

/// The first has each name's first value. `order` is that of the names in the file.
pub(super) fn combinations(
    name: &str,
    mut table: Table,
    order: &[&String],
) -> Result<Vec<(String, Written)>, String> {
    let mut all = vec![Settings::new()];
    let vary = match table.remove("vary") {
        Some(Value::Table(vary)) => vary,
        Some(_) => return Err("must be a table, such as { slots = [1, 4] }".to_owned()),
        None => Table::new(),
    };
    for (key, values) in order.iter().filter_map(|&key| Some((key, vary.get(key)?))) {
        let values = values
            .as_array()
            .map_or(std::slice::from_ref(values), Vec::as_slice);
        let is_new = |(at, value): (usize, &Value)| {
            !values[..at]
                .iter()
                .any(|earlier| text(earlier) == text(value))
        };
        if all.len() * values.len() > MAX_COMBINATIONS {
            return Err(format!(
                "has more than the limit of {MAX_COMBINATIONS} combinations"
            ));
        } else if values.is_empty()
            || values
                .iter()
                .any(|value| value.is_array() || value.is_table())
            || !values.iter().enumerate().all(is_new)
        {
            return Err(format!(
                "`{key}` must be a list of different strings, numbers or booleans"
            ));
        }
        let with_each = |settings: &Settings| {
            values
                .iter()
                .map(|value| {
                    settings
                        .clone()
                        .into_iter()
                        .chain([(key.clone(), value.clone())])
                        .collect()
                })
                .collect::<Vec<_>>()
        };
        all = all.iter().flat_map(with_each).collect();
        if fill(&table, &Settings::from([(key.clone(), "\0".into())])) == table {
            return Err(format!("`{key}` is not used: write {{{key}}} in `command`"));
        }
    }
    let file_name = |value: &Value| {
        text(value)
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    let label = |(key, value): (&String, &Value)| {
        let alike = vary[key]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|other| file_name(other) == file_name(value));
        format!(
            "{key}={}",
            if alike.count() > 1 {
                text(value)
            } else {
                file_name(value)
            }
        )
    };
    let written = |settings: Settings| {
        let labels = settings
            .iter()
            .map(label)
            .collect::<Vec<_>>()
            .join(" ")
            .replace(char::is_control, " ");
        let own = if labels.is_empty() {
            name.to_owned()
        } else {
            format!("{name}[{labels}]")
        };
        (
            own,
            Written {
                name: name.to_owned(),
                table: fill(&table, &settings),
                settings,
            },
        )
    };
    Ok(all.into_iter().map(written).collect())
}

fn fill(table: &Table, settings: &Settings) -> Table {
    let fill_key = |(key, value): (&String, &Value)| {
        let filled = match value {
            Value::String(line) if key == "command" => fill_text(line, settings, true).into(),
            Value::Array(words) if key == "command" => {
                let word = |word: &Value| {
                    word.as_str()
                        .map_or(word.clone(), |word| fill_text(word, settings, false).into())
                };
                Value::Array(words.iter().map(word).collect())
            }
            // A key that takes a number gets the value as it is.
            Value::String(text) => {
                match text
                    .strip_prefix('{')
                    .and_then(|rest| settings.get(rest.strip_suffix('}')?))
                {
                    Some(whole) => whole.clone(),
                    None => fill_text(text, settings, false).into(),
                }
            }
            other => other.clone(),
        };
        (key.clone(), filled)
    };
    let mut filled: Table = table.iter().map(fill_key).collect();
    if !table.contains_key("command") && !table.contains_key("url") {
        let own = settings
            .iter()
            .filter(|(key, _)| BUNDLED_KEYS.contains(&key.as_str()) && !table.contains_key(*key));
        filled.extend(own.map(|(key, value)| (key.clone(), value.clone())));
    }
    filled
}

/// In a line for the shell, a value is quoted to suit whatever quotes stand around it.
fn fill_text(mut rest: &str, settings: &Settings, is_shell: bool) -> String {
    let mut filled = String::new();
    let mut quote = None;
    let mut is_escaped = false;
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        let name = rest
            .split_once('}')
            .filter(|_| character == '{' && !filled.ends_with('$'));
        if let Some((value, after)) =
            name.and_then(|(name, after)| Some((text(settings.get(name)?), after)))
        {
            let is_plain = !value.is_empty()
                && value
                    .chars()
                    .all(|character| character.is_alphanumeric() || "-_./:,+".contains(character));
            let quoted = format!("'{}'", value.replace('\'', r"'\''"));
            filled += &match quote {
                _ if is_plain || !is_shell => value,
                Some(mark) => format!("{mark}{quoted}{mark}"),
                None => quoted,
            };
            rest = after;
            continue;
        }
        filled.push(character);
        match (character, quote) {
            _ if std::mem::take(&mut is_escaped) => {}
            ('\\', None | Some('"')) => is_escaped = true,
            ('\'' | '"', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
    }
    filled
}

fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_argument_in_any_quotes_and_other_braces_are_left() {
        let value = r#"a b'; "$(c)" \ {x}"#;
        let line = r#"x=1; printf '%s\n' {x} "<{x}>" '{"k": {x}}' ${x} \"{y}"#;
        let filled = fill_text(
            line,
            &Settings::from([("x".to_owned(), value.into())]),
            true,
        );
        let output = std::process::Command::new("sh")
            .args(["-c", &filled])
            .output()
            .unwrap()
            .stdout;
        assert_eq!(
            String::from_utf8_lossy(&output),
            format!("{value}\n<{value}>\n{{\"k\": {value}}}\n1\n\"{{y}}\n")
        );
    }
}
