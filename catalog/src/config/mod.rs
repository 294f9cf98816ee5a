//! The config file. `docs/config.md` describes every key.

mod access;
mod backend;
mod check;
mod limits;
mod load;
mod model;

use std::num::NonZero;
use std::path::{Path, PathBuf};

use figment::Figment;
use figment::providers::{Env, Format, Toml};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use access::{ApiKey, TlsConfig};
pub use backend::BackendConfig;
pub use limits::{HealthConfig, Limits, Timeouts};
pub use load::{any_case, decode_text, extract, open_text, read_toml};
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
            SECTIONS.iter().any(|known| section.eq_ignore_ascii_case(known))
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
        (self.default_model, self.api_keys) = (None, Vec::new());
        self.models.retain(|name, _| {
            self.backends.values().any(|backend| backend.model.as_ref().is_none_or(|model| model == name))
        });
        self.models.values_mut().for_each(|model| model.mirror.clear());
    }

    fn overlaid(text: &str, environment: Option<Env>, origin: String) -> Result<Self, SetupError> {
        #[derive(Default, Deserialize)]
        struct Order {
            backends: IndexMap<String, IgnoredAny>,
        }

        let figment = environment.into_iter().fold(Figment::from(Toml::string(text)), Figment::merge);
        let mut config: Self = extract(&figment, &origin)?;
        config.origin = origin;
        // figment sorts tables, but the first backend is the baseline and the first to fail over from.
        let order = toml::from_str::<Order>(text).unwrap_or_default().backends;
        config.backends.sort_by_cached_key(|name, _| order.get_index_of(name).unwrap_or(usize::MAX));
        Ok(config)
    }

    fn resolve_paths(&mut self, folder: &Path) {
        let tls = self.tls.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]);
        let capture = self.capture.iter_mut().map(|capture| &mut capture.path);
        for path in tls.chain(capture).chain(&mut self.request_log).chain(&mut self.upstream_ca) {
            *path = folder.join(&path);
        }
        // These may be hub ids instead.
        let tokenizers = self.models.values_mut().flat_map(|model| &mut model.tokenizer);
        for source in tokenizers.chain(self.backends.values_mut().flat_map(|backend| &mut backend.weights)) {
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
