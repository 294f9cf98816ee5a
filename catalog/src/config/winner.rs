//! The user's own config, with the winner of a tune filled in.

use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use super::{BackendConfig, Config};

/// The file that a config was read from.
#[derive(Clone, Default)]
pub(super) struct Source {
    pub(super) text: String,
    pub(super) folder: PathBuf,
}

/// The text may hold keys.
impl std::fmt::Debug for Source {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.folder.fmt(formatter)
    }
}

impl Config {
    /// The file with its comments, and with `winner` as the table `name`. The tables of its `rivals` are left
    /// out. It works from any folder.
    #[doc(hidden)]
    pub fn with_winner(&self, name: &str, winner: &BackendConfig, rivals: &[&str]) -> String {
        let mut file: DocumentMut = self.source.text.parse().unwrap_or_default();
        let backends = table_at(file.as_table_mut(), "backends");
        for rival in rivals.iter().filter(|rival| **rival != name) {
            backends.remove(rival);
        }
        fill_in(table_at(backends, name), winner);

        forget_what_is_gone(&mut file, rivals);
        make_paths_absolute(&mut file, &self.source.folder);
        file.to_string()
    }
}

fn fill_in(table: &mut dyn TableLike, winner: &BackendConfig) {
    table.remove("vary");
    for (key, value) in &winner.written.table {
        if let Ok(value) = value.to_string().parse::<Value>()
            && !value.is_inline_table()
        {
            set(table, key, value);
        }
    }

    let is_bundled = winner.weights.is_some();
    if let Some(url) = &winner.url
        && !(is_bundled || winner.has_free_port || winner.api_base.is_some())
    {
        set(table, "url", url.into());
    }
    for (key, text) in [
        ("model", &winner.model),
        ("api_key_env", &winner.api_key_env),
    ] {
        if let Some(text) = text {
            set(table, key, text.into());
        }
    }
    if table.contains_key("command") && !table.contains_key("start") {
        set(table, "start", "always".into());
    }
}

/// Drops the mirrors that were `rivals`, and the models that only those served.
fn forget_what_is_gone(file: &mut DocumentMut, rivals: &[&str]) {
    let model_of = |backend: &mut dyn TableLike| Some(backend.get("model")?.as_str()?.to_owned());
    let served: Vec<Option<String>> = tables_in(file, "backends").map(model_of).collect();
    let is_served = |name: &str| {
        let may_serve = |model: &Option<String>| model.as_ref().is_none_or(|own| own == name);
        served.iter().any(may_serve)
    };

    let mut aliases = Vec::new();
    if let Some(models) = file.get_mut("models").and_then(Item::as_table_like_mut) {
        let names: Vec<String> = models.iter().map(|(name, _)| name.to_owned()).collect();
        for name in names.iter().filter(|name| !is_served(name)) {
            models.remove(name);
        }
    }
    for model in tables_in(file, "models") {
        if let Some(mirrors) = model.get_mut("mirror").and_then(Item::as_array_mut) {
            mirrors.retain(|mirror| !rivals.contains(&mirror.as_str().unwrap_or_default()));
        }
        let own = model.get("aliases").and_then(Item::as_array);
        let own = own.into_iter().flatten().filter_map(Value::as_str);
        aliases.extend(own.map(str::to_owned));
    }

    let default_model = file.get("default_model").and_then(Item::as_str);
    if default_model.is_some_and(|name| !is_served(name) && !aliases.iter().any(|it| it == name)) {
        file.remove("default_model");
    }
}

fn make_paths_absolute(file: &mut DocumentMut, folder: &Path) {
    let resolve = |table: &mut dyn TableLike, key: &str| {
        let Some(path) = table.get(key).and_then(Item::as_str) else {
            return;
        };
        let path = folder.join(path);
        let may_be_hub_id = matches!(key, "tokenizer" | "weights");
        if !may_be_hub_id || path.exists() {
            set(table, key, absolute(&path));
        }
    };

    for key in ["request_log", "upstream_ca"] {
        resolve(file.as_table_mut(), key);
    }
    for (section, key) in [("tls", "cert"), ("tls", "key"), ("capture", "path")] {
        if let Some(table) = file.get_mut(section).and_then(Item::as_table_like_mut) {
            resolve(table, key);
        }
    }
    for model in tables_in(file, "models") {
        resolve(model, "tokenizer");
    }
    for backend in tables_in(file, "backends") {
        resolve(backend, "weights");
        resolve(backend, "directory");
        if backend.contains_key("command") && !backend.contains_key("directory") {
            set(backend, "directory", absolute(Path::new(".")));
        }
    }
}

fn absolute(path: &Path) -> Value {
    let path = std::path::absolute(path).unwrap_or(path.to_owned());
    path.display().to_string().into()
}

/// Keeps the comments around a value that it replaces.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    if let Some(old) = table.get_mut(key).and_then(Item::as_value_mut) {
        *value.decor_mut() = old.decor().clone();
        *old = value;
    } else {
        table.insert(key, value.into());
    }
}

/// Adds it if it is missing.
fn table_at<'a>(parent: &'a mut dyn TableLike, key: &str) -> &'a mut dyn TableLike {
    if !parent.get(key).is_some_and(Item::is_table_like) {
        let mut table = Table::new();
        table.set_implicit(true);
        parent.insert(key, table.into());
    }
    let table = parent.get_mut(key).and_then(Item::as_table_like_mut);
    table.expect("it was there, or has just been added")
}

fn tables_in<'a>(
    file: &'a mut DocumentMut,
    section: &str,
) -> impl Iterator<Item = &'a mut dyn TableLike> {
    let section = file.get_mut(section).and_then(Item::as_table_like_mut);
    let entries = section.into_iter().flat_map(TableLike::iter_mut);
    entries.filter_map(|(_, item)| item.as_table_like_mut())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rivals_go_with_all_that_names_them_and_the_rest_stays_in_its_order() {
        let text = "default_model = 'old'\n\
            models = { old = { policy = 'failover' }, new = { mirror = ['rival'] } }\n\
            [backends.zebra]\nurl = 'http://z'\nmodel = 'other'\n\
            [backends.won]\nmodel = 'new'\n# Why.\ncommand = 'go {port} {n}' # How.\n\
            [backends.won.vary]\nn = [1, 2]\n\
            [backends.rival]\nurl = 'http://r'\nmodel = 'old'\n";
        let config = Config::parse(text, "c.toml").unwrap();
        let (_, second) = &config.backends["won"].variants[1];
        let written = config.with_winner("won", second, &["won", "rival"]);
        assert!(
            written.contains("# Why.\ncommand = \"go {port} 2\" # How.\n"),
            "{written}"
        );
        assert!(!written.contains("127.0.0.1"), "{written}");

        let best = Config::parse(&written, "best.toml").unwrap();
        best.check().unwrap();
        assert!(best.backends.keys().eq(["zebra", "won"]), "{written}");
        assert!(best.models.keys().eq(["new"]), "{written}");
        assert!(best.backends["won"].variants.is_empty());
    }
}
