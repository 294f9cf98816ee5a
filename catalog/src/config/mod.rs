//! The config file. `docs/config.md` describes every key.

mod access;
mod address;
mod backend;
mod check;
mod command;
mod limits;
mod load;
mod model;
mod secrets;
mod vary;
mod winner;

use std::num::NonZero;
use std::path::{Path, PathBuf};

use figment::Figment;
use figment::providers::{Env, Format, Toml};
use indexmap::IndexMap;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

pub use access::{ApiKey, Secret, TlsConfig};
pub(crate) use address::{Address, header_map};
pub use backend::{BackendConfig, Price, Start, Written};
pub use limits::{HealthConfig, Limits, Timeouts};
pub use load::{any_case, decode_text, extract, open_text, read_toml, toml_key};
pub use model::{ModelConfig, Policy, TemplateOwner};
pub use secrets::Secrets;

use crate::SetupError;

/// Other `PACELINE_` variables, such as one that holds a key, are not settings.
const SECTIONS: [&str; 16] = [
    "listen",
    "api_keys",
    "request_log",
    "default_model",
    "stream_upstream",
    "retries",
    "cors_origins",
    "upstream_ca",
    "threads",
    "tls",
    "capture",
    "timeouts",
    "limits",
    "health",
    "models",
    "backends",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    pub listen: String,
    pub api_keys: Vec<ApiKey>,
    pub request_log: Option<PathBuf>,
    pub default_model: Option<String>,
    pub stream_upstream: bool,
    pub retries: u32,
    pub cors_origins: Vec<String>,
    pub upstream_ca: Option<PathBuf>,
    pub threads: Option<NonZero<usize>>,
    pub tls: Option<TlsConfig>,
    pub capture: Option<CaptureConfig>,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub health: HealthConfig,
    pub models: IndexMap<String, ModelConfig>,
    pub backends: IndexMap<String, BackendConfig>,
    /// Where this came from, for messages.
    #[serde(skip)]
    pub origin: String,
    /// The arguments that said which backends there are, for a run to be repeated or resumed with.
    #[doc(hidden)]
    #[serde(skip)]
    pub arguments: Vec<String>,
    #[serde(skip)]
    source: winner::Source,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8080".to_owned(),
            api_keys: Vec::new(),
            request_log: None,
            default_model: None,
            stream_upstream: false,
            retries: 2,
            cors_origins: Vec::new(),
            upstream_ca: None,
            threads: None,
            tls: None,
            capture: None,
            timeouts: Timeouts::default(),
            limits: Limits::default(),
            health: HealthConfig::default(),
            models: IndexMap::new(),
            backends: IndexMap::new(),
            origin: "the arguments".to_owned(),
            arguments: Vec::new(),
            source: winner::Source::default(),
        }
    }
}

impl Config {
    /// The file, if any, overlaid with `PACELINE_*` variables.
    pub fn load(path: Option<&Path>) -> Result<Self, SetupError> {
        let text = path.map(read_toml).transpose()?.unwrap_or_default();
        let origin = path.map_or(Self::default().origin, |path| path.display().to_string());
        let environment = Env::prefixed("PACELINE_").split("__").filter(|key| {
            let section = key.as_str().split('.').next().unwrap_or_default();
            SECTIONS
                .iter()
                .any(|known| section.eq_ignore_ascii_case(known))
        });
        let mut config = Self::overlaid(&text, environment.into(), origin)?;
        if let Some(folder) = path.and_then(Path::parent) {
            config.resolve_paths(folder);
        }
        Ok(config)
    }

    /// From text alone. `origin` names it in messages.
    pub fn parse(toml: &str, origin: &str) -> Result<Self, SetupError> {
        Self::overlaid(toml, None, origin.to_owned())
    }

    /// Drops what only a gateway uses, so that a bench can run on some of the backends.
    pub fn forget_routing(&mut self) {
        self.default_model = None;
        self.api_keys = Vec::new();
        self.models.retain(|name, _| {
            self.backends
                .values()
                .any(|backend| backend.model.as_ref().is_none_or(|model| model == name))
        });
        for model in self.models.values_mut() {
            model.mirror.clear();
        }
    }

    /// Puts every combination in place of each backend that has `vary`.
    pub fn expand(&mut self) {
        let each = |(name, mut backend): (String, BackendConfig)| match std::mem::take(
            &mut backend.variants,
        ) {
            variants if variants.is_empty() => vec![(name, backend)],
            variants => variants,
        };
        self.backends = std::mem::take(&mut self.backends)
            .into_iter()
            .flat_map(each)
            .collect();
    }

    /// Reads a config's text, with the keys of `environment` laid over it. Messages call it `origin`.
    fn overlaid(text: &str, environment: Option<Env>, origin: String) -> Result<Self, SetupError> {
        let read = |text: &str| Self::read_as_written(text, environment.as_ref(), &origin);
        let order = toml::from_str::<Order>(text).unwrap_or_default().backends;
        let mut file = text.parse::<toml::Table>().unwrap_or_default();

        // A table with `vary` is read as its first combination, since `{name}` may stand for a number.
        let mut combinations_by_backend = Vec::new();
        let tables = file.get_mut("backends").and_then(toml::Value::as_table_mut);
        for (name, table) in tables.into_iter().flatten() {
            let Some(table) = table.as_table_mut() else {
                continue;
            };
            let settings = order.get(name).into_iter().flat_map(|own| own.vary.keys());
            let combinations =
                vary::combinations(name, table.clone(), &settings.collect::<Vec<_>>()).map_err(
                    |problem| SetupError::new(format!("{origin}: `backends.{name}.vary`"), problem),
                )?;
            let (_, first) = &combinations[0];
            table.clone_from(&first.table);
            combinations_by_backend.push((name.clone(), combinations));
        }

        let mut config = if combinations_by_backend.is_empty() {
            read(text)?
        } else {
            read(&file.to_string())?
        };

        for (name, combinations) in combinations_by_backend {
            let backend = &mut config.backends[&name];
            let (_, first) = &combinations[0];
            backend.written = first.clone();
            if first.settings.is_empty() {
                continue;
            }
            for (own_name, written) in combinations {
                let alone = table_of("backends", table_of(&name, written.table.clone()));
                let variant = read(&alone.to_string())?
                    .backends
                    .swap_remove(&name)
                    .unwrap_or_default();
                backend
                    .variants
                    .push((own_name, BackendConfig { written, ..variant }));
            }
        }

        text.clone_into(&mut config.source.text);
        config.origin = origin;
        let place_in_file = |name: &String| order.get_index_of(name).unwrap_or(usize::MAX);
        config
            .backends
            .sort_by_cached_key(|name, _| place_in_file(name));
        Ok(config)
    }

    /// Takes no account of `vary`, or of the order of the backends.
    fn read_as_written(
        text: &str,
        environment: Option<&Env>,
        origin: &str,
    ) -> Result<Self, SetupError> {
        let mut figment = Figment::from(Toml::string(text));
        if let Some(environment) = environment {
            figment = figment.merge(environment);
        }

        let mut config = extract::<Self>(&figment, origin)?;
        for (name, backend) in &mut config.backends {
            if backend.api_base.is_some() && backend.url.is_some() {
                let place = format!("{origin}: `backends.{name}.api_base`");
                return Err(SetupError::new(
                    place,
                    "stands in place of `url`; give only one",
                ));
            }
            backend.url = backend.url.take().or(backend.api_base.clone());
            backend.choose_port(name);
        }
        Ok(config)
    }

    fn resolve_paths(&mut self, folder: &Path) {
        folder.clone_into(&mut self.source.folder);
        let tls = self
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.cert, &mut tls.key]);
        let capture = self.capture.iter_mut().map(|capture| &mut capture.path);
        for path in tls
            .chain(capture)
            .chain(&mut self.request_log)
            .chain(&mut self.upstream_ca)
        {
            *path = folder.join(&path);
        }

        // These may be hub ids instead.
        let resolve_source = |source: &mut Option<String>| {
            if let Some(source) = source
                && folder.join(&source).exists()
            {
                *source = folder.join(&source).display().to_string();
            }
        };
        for model in self.models.values_mut() {
            resolve_source(&mut model.tokenizer);
        }

        let resolve_own = |backend: &mut BackendConfig| {
            resolve_source(&mut backend.weights);
            backend.directory = backend.directory.take().map(|path| folder.join(path));
        };
        for backend in self.backends.values_mut() {
            resolve_own(backend);
            for (_, variant) in &mut backend.variants {
                resolve_own(variant);
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CaptureConfig {
    pub path: PathBuf,
    /// Keep only lengths and prefix hashes.
    #[serde(default)]
    pub lengths_only: bool,
}

/// The order of the backends and of their `vary` in a file. figment sorts tables, but the first backend
/// is the baseline and the first to fail over from.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Order {
    backends: IndexMap<String, Order>,
    #[serde(deserialize_with = "table_or_empty")]
    vary: IndexMap<String, IgnoredAny>,
}

fn table_or_empty<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<IndexMap<String, IgnoredAny>, D::Error> {
    Ok(IndexMap::deserialize(deserializer).unwrap_or_default())
}

fn table_of(key: &str, value: impl Into<toml::Value>) -> toml::Table {
    [(key.to_owned(), value.into())].into_iter().collect()
}
