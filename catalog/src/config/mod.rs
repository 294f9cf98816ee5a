//! The config file. `docs/config.md` describes every key.

mod access;
mod address;
mod backend;
mod check;
mod limits;
mod load;
mod model;
mod vary;

use std::num::NonZero;
use std::path::{Path, PathBuf};

use figment::Figment;
use figment::providers::{Env, Format, Toml};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use access::{ApiKey, Secret, TlsConfig};
pub(crate) use address::{Address, header_map};
pub use backend::{BackendConfig, Price, Written};
pub use limits::{HealthConfig, Limits, Timeouts};
pub use load::{any_case, decode_text, extract, open_text, read_toml, toml_key};
pub use model::{ModelConfig, Policy, TemplateOwner};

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
    /// The file's other tables that a bench reads.
    #[serde(skip)]
    shared_tables: toml::Table,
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
            shared_tables: toml::Table::new(),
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
        self.models
            .values_mut()
            .for_each(|model| model.mirror.clear());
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

    /// A config with this backend alone, which works from any folder.
    #[doc(hidden)]
    pub fn with_only(&self, backend: &BackendConfig) -> String {
        let absolute = |source: &String| {
            toml::Value::from(
                std::fs::canonicalize(source)
                    .map_or(source.clone(), |path| path.display().to_string()),
            )
        };
        let mut file = self.shared_tables.clone();
        let mut table = backend.written.table.clone();
        table.extend(
            backend
                .weights
                .as_ref()
                .map(|weights| ("weights".to_owned(), absolute(weights))),
        );
        table.extend(
            backend
                .url
                .clone()
                .filter(|_| backend.weights.is_none() && backend.api_base.is_none())
                .map(|url| ("url".to_owned(), url.into())),
        );
        let tokenizers = self
            .models
            .iter()
            .filter(|(name, _)| backend.model.as_ref().is_none_or(|own| own == *name));
        let models: toml::Table = tokenizers
            .filter_map(|(name, model)| {
                Some((
                    name.clone(),
                    toml::Table::from_iter([(
                        "tokenizer".to_owned(),
                        absolute(model.tokenizer.as_ref()?),
                    )])
                    .into(),
                ))
            })
            .collect();
        file.extend((!models.is_empty()).then(|| ("models".to_owned(), models.into())));
        file.insert(
            "backends".to_owned(),
            toml::Table::from_iter([(backend.written.name.clone(), table.into())]).into(),
        );
        file.to_string()
    }

    fn overlaid(text: &str, environment: Option<Env>, origin: String) -> Result<Self, SetupError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Order {
            backends: IndexMap<String, Order>,
            vary: IndexMap<String, IgnoredAny>,
        }

        let read = |text: &str| {
            let figment = environment
                .iter()
                .cloned()
                .fold(Figment::from(Toml::string(text)), Figment::merge);
            let mut config = extract::<Self>(&figment, &origin)?;
            for (name, backend) in config
                .backends
                .iter_mut()
                .filter(|(_, backend)| backend.api_base.is_some())
            {
                if std::mem::replace(&mut backend.url, backend.api_base.clone()).is_some() {
                    return Err(SetupError::new(
                        format!("{origin}: `backends.{name}.api_base`"),
                        "stands in place of `url`; give only one",
                    ));
                }
            }
            Ok(config)
        };
        // figment sorts tables, but the first backend is the baseline and the first to fail over from.
        let order = toml::from_str::<Order>(text).unwrap_or_default().backends;
        let mut file = text.parse::<toml::Table>().unwrap_or_default();
        let mut all = Vec::new();
        for (name, table) in file
            .get_mut("backends")
            .and_then(toml::Value::as_table_mut)
            .into_iter()
            .flatten()
        {
            let Some(table) = table.as_table_mut() else {
                continue;
            };
            let names: Vec<_> = order
                .get(name)
                .into_iter()
                .flat_map(|own| own.vary.keys())
                .collect();
            let combinations =
                vary::combinations(name, table.clone(), &names).map_err(|problem| {
                    SetupError::new(format!("{origin}: `backends.{name}.vary`"), problem)
                })?;
            table.clone_from(&combinations[0].1.table);
            all.push(combinations);
        }
        let mut config = if all.is_empty() {
            read(text)
        } else {
            read(&file.to_string())
        }?;
        for combinations in all {
            let name = combinations[0].1.name.clone();
            let first = combinations[0].1.clone();
            for (own, written) in combinations
                .into_iter()
                .filter(|_| !first.settings.is_empty())
            {
                let alone = toml::Table::from_iter([(name.clone(), written.table.clone().into())]);
                let mut variant = read(
                    &toml::Table::from_iter([("backends".to_owned(), alone.into())]).to_string(),
                )?;
                let variant = variant.backends.swap_remove(&name).unwrap_or_default();
                config.backends[&name]
                    .variants
                    .push((own, BackendConfig { written, ..variant }));
            }
            config.backends[&name].written = first;
        }
        config.shared_tables = file
            .into_iter()
            .filter(|(key, _)| ["timeouts", "limits"].contains(&key.as_str()))
            .collect();
        config.origin = origin;
        config
            .backends
            .sort_by_cached_key(|name, _| order.get_index_of(name).unwrap_or(usize::MAX));
        Ok(config)
    }

    fn resolve_paths(&mut self, folder: &Path) {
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
        let tokenizers = self
            .models
            .values_mut()
            .flat_map(|model| &mut model.tokenizer);
        let weights = self.backends.values_mut().flat_map(
            |BackendConfig {
                 weights, variants, ..
             }| {
                variants
                    .iter_mut()
                    .flat_map(|(_, variant)| &mut variant.weights)
                    .chain(weights)
            },
        );
        for source in tokenizers.chain(weights) {
            if folder.join(&source).exists() {
                *source = folder.join(&source).display().to_string();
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
