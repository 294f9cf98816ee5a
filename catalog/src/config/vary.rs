//! A backend's `vary`: its table once for each combination, with the values filled in.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::Deserialize;
use toml::{Table, Value};

use super::backend::{BackendConfig, Written};

const MAX_COMBINATIONS: usize = 4096;
/// These may be varied by name, with no `{name}` to fill.
const BUNDLED_KEYS: [&str; 7] = [
    "weights",
    "kv_dtype",
    "dtype",
    "device",
    "kv_cache_mib",
    "max_sequences",
    "prefix_cache",
];

type Settings = IndexMap<String, Value>;

/// Each combination of a backend's `vary`, with a name of its own. The first has each setting's first
/// value. `order` is that of the settings in the file.
pub(super) fn combinations(
    name: &str,
    mut table: Table,
    order: &[&String],
) -> Result<Vec<(String, Written)>, String> {
    let (vary, is_auto) = match table.remove("vary") {
        Some(Value::Table(vary)) => (vary, false),
        Some(Value::String(word)) if word.trim().eq_ignore_ascii_case("auto") => {
            (Table::new(), true)
        }
        Some(_) => return Err("must be \"auto\" or a table, such as { slots = [1, 4] }".to_owned()),
        None => (Table::new(), false),
    };

    let mut all = vec![Settings::new()];
    for &key in order {
        let Some(values) = vary.get(key).map(as_list) else {
            continue;
        };
        if all.len() * values.len() > MAX_COMBINATIONS {
            return Err(format!(
                "has more than the limit of {MAX_COMBINATIONS} combinations"
            ));
        }
        check_setting(key, values, &table)?;
        all = with_each_value(&all, key, values);
    }

    let combination = |settings: Settings| {
        let own_name = name_with(name, &settings, &vary);
        let written = Written {
            name: name.to_owned(),
            table: fill(&table, &settings),
            settings,
            is_auto,
        };
        (own_name, written)
    };
    Ok(all.into_iter().map(combination).collect())
}

impl BackendConfig {
    /// Gives it the combinations of `settings`, whose values are lists of arguments to add to its `command`.
    /// For a bundled backend they are values of its own keys.
    #[doc(hidden)]
    pub fn vary_over(
        &mut self,
        name: &str,
        settings: &IndexMap<String, Vec<Value>>,
    ) -> Result<(), String> {
        let mut table = self.written.table.clone();
        for key in settings.keys() {
            match table.get_mut("command") {
                Some(Value::String(line)) => *line = format!("{} {{{key}}}", line.trim_end()),
                Some(Value::Array(words)) => words.push(format!("{{{key}}}").into()),
                _ => {}
            }
        }
        let vary = settings
            .iter()
            .map(|(key, values)| (key.clone(), values.clone().into()));
        table.insert("vary".to_owned(), Value::Table(vary.collect()));

        let mut variants = Vec::new();
        for (own_name, mut written) in
            combinations(name, table, &settings.keys().collect::<Vec<_>>())?
        {
            let read =
                Self::deserialize(written.table.clone()).map_err(|error| error.to_string())?;
            written.is_auto = true;
            let variant = Self {
                command: read.command,
                dtype: read.dtype,
                max_sequences: read.max_sequences,
                written,
                ..self.clone()
            };
            variants.push((own_name, variant));
        }
        self.variants = variants;
        Ok(())
    }
}

/// A lone value is a list of one.
fn as_list(value: &Value) -> &[Value] {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn check_setting(key: &str, values: &[Value], table: &Table) -> Result<(), String> {
    let is_nested = |value: &Value| {
        let mut words = as_list(value).iter();
        words.any(|word| word.is_array() || word.is_table())
    };
    let distinct: HashSet<String> = values.iter().map(text).collect();
    if values.is_empty() || values.iter().any(is_nested) || distinct.len() < values.len() {
        return Err(format!(
            "`{key}` must be a list of different strings, numbers, booleans or lists of those"
        ));
    }

    // No table holds this value already, so filling it in changes any table that uses the key.
    let probe = Settings::from([(key.to_owned(), "\0".into())]);
    if fill(table, &probe) == *table {
        return Err(format!("`{key}` is not used: write {{{key}}} in `command`"));
    }
    Ok(())
}

fn with_each_value(combinations: &[Settings], key: &str, values: &[Value]) -> Vec<Settings> {
    let mut longer = Vec::new();
    for settings in combinations {
        for value in values {
            let mut settings = settings.clone();
            settings.insert(key.to_owned(), value.clone());
            longer.push(settings);
        }
    }
    longer
}

/// Such as `llama[quant=f16 slots=4]`. A path is cut to its file name, where that tells it from the others.
fn name_with(name: &str, settings: &Settings, vary: &Table) -> String {
    if settings.is_empty() {
        return name.to_owned();
    }

    let file_name = |value: &Value| {
        text(value)
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    let mut labels = Vec::new();
    for (key, value) in settings
        .iter()
        .filter(|(_, value)| !as_list(value).is_empty())
    {
        let short = file_name(value);
        let alike = as_list(&vary[key])
            .iter()
            .filter(|other| file_name(other) == short);
        let shown = if alike.count() > 1 {
            text(value)
        } else {
            short
        };
        labels.push(format!("{key}={shown}").replace(char::is_control, " "));
    }
    if labels.is_empty() {
        return format!("{name}[as given]");
    }
    format!("{name}[{}]", labels.join(" "))
}

/// A backend's table, with each `{name}` replaced by its value in `settings`.
fn fill(table: &Table, settings: &Settings) -> Table {
    let mut filled = Table::new();
    for (key, value) in table {
        let value = match value {
            Value::String(line) if key == "command" => fill_text(line, settings, true).into(),
            Value::Array(words) if key == "command" => fill_words(words, settings),
            Value::String(text) => fill_value(text, settings),
            other => other.clone(),
        };
        filled.insert(key.clone(), value);
    }

    let is_bundled = !table.contains_key("command") && !table.contains_key("url");
    for (key, value) in settings {
        if is_bundled && BUNDLED_KEYS.contains(&key.as_str()) {
            filled.entry(key).or_insert_with(|| value.clone());
        }
    }
    filled
}

fn fill_words(words: &[Value], settings: &Settings) -> Value {
    let fill_word = |word: &Value| -> Vec<Value> {
        let Value::String(word) = word else {
            return vec![word.clone()];
        };
        let filled = fill_value(word, settings);
        as_list(&filled).iter().map(|it| text(it).into()).collect()
    };
    Value::Array(words.iter().flat_map(fill_word).collect())
}

/// Text that is one `{name}` and no more gets the value as it is, since its key may take a number.
fn fill_value(text: &str, settings: &Settings) -> Value {
    let name = text
        .strip_prefix('{')
        .and_then(|rest| rest.strip_suffix('}'));
    match name.and_then(|name| settings.get(name)) {
        Some(value) => value.clone(),
        None => fill_text(text, settings, false).into(),
    }
}

pub(super) fn with_port(text: &str, port: u16) -> String {
    let port = Settings::from([("port".to_owned(), i64::from(port).into())]);
    fill_text(text, &port, false)
}

/// In a line for the shell, a value is quoted to suit whatever quotes stand around it.
fn fill_text(mut rest: &str, settings: &Settings, is_shell: bool) -> String {
    let mut filled = String::new();
    let mut quote = None;
    let mut is_escaped = false;
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];

        // `${name}` is the shell's own.
        if character == '{'
            && !filled.ends_with('$')
            && let Some((name, after)) = rest.split_once('}')
            && let Some(value) = settings.get(name)
        {
            filled += &if is_shell {
                let words = as_list(value)
                    .iter()
                    .map(|word| as_one_word(text(word), quote));
                words.collect::<Vec<_>>().join(" ")
            } else {
                text(value)
            };
            // No arguments leave no gap.
            let is_gap = filled.ends_with(' ') && (after.is_empty() || after.starts_with(' '));
            if is_shell && quote.is_none() && is_gap {
                filled.pop();
            }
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

/// Quotes a value for the shell, at a place where `open_quote` has been opened and not yet closed.
fn as_one_word(value: String, open_quote: Option<char>) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "-_./:,+".contains(character);
    if !value.is_empty() && value.chars().all(is_plain) {
        return value;
    }

    let quoted = format!("'{}'", value.replace('\'', r"'\''"));
    match open_quote {
        Some(quote) => format!("{quote}{quoted}{quote}"),
        None => quoted,
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(words) => words.iter().map(text).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_that_many_arguments_or_none() {
        let commands = |command: &str| -> Vec<String> {
            let table = format!("command = {command}\nvary.cache = [[], ['-k', 'a b', 8]]");
            let all = combinations("x", table.parse().unwrap(), &[&"cache".to_owned()]);
            let shown = |(name, written): (String, Written)| {
                format!("{name}: {}", written.table["command"])
            };
            all.unwrap().into_iter().map(shown).collect()
        };
        assert_eq!(
            commands("'go {cache} on'"),
            [
                r#"x[as given]: "go on""#,
                r#"x[cache=-k a b 8]: "go -k 'a b' 8 on""#
            ]
        );
        assert_eq!(
            commands("['go', '{cache}']"),
            [
                r#"x[as given]: ["go"]"#,
                r#"x[cache=-k a b 8]: ["go", "-k", "a b", "8"]"#
            ]
        );
    }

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
