//! The config file. `docs/config.md` describes every key.

mod check;
mod load;

use std::fmt;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use figment::Figment;
use figment::providers::{Env, Format, Toml};
use indexmap::IndexMap;
use paceline_protocol::{ApiError, Engine, PromptForm, ReplyLimits, RequestLimits};
use serde::de::{IgnoredAny, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use tokio::time::Instant;

pub use load::{any_case, extract, open_text, read_toml};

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

#[derive(Clone, Deserialize)]
#[serde(from = "ApiKeyForm")]
pub struct ApiKey {
    secret: Option<String>,
    env: Option<String>,
    pub requests_per_minute: Option<NonZero<u32>>,
}

impl ApiKey {
    /// Empty if the variable that should hold it is not set, which [`Config::check`] refuses.
    pub fn secret(&self) -> String {
        self.secret.clone().or_else(|| std::env::var(self.env.as_ref()?).ok()).unwrap_or_default()
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum ApiKeyForm {
    Plain(String),
    Table { key: Option<String>, env: Option<String>, requests_per_minute: Option<NonZero<u32>> },
}

impl From<ApiKeyForm> for ApiKey {
    fn from(form: ApiKeyForm) -> Self {
        match form {
            ApiKeyForm::Plain(key) => Self { secret: Some(key), env: None, requests_per_minute: None },
            ApiKeyForm::Table { key, env, requests_per_minute } => {
                Self { secret: key, env, requests_per_minute }
            }
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsConfig {
    pub cert: PathBuf,
    pub key: PathBuf,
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

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Timeouts {
    #[serde(with = "humantime_serde")]
    pub connect: Duration,
    #[serde(with = "humantime_serde")]
    pub first_token: Duration,
    #[serde(with = "humantime_serde")]
    pub idle: Duration,
    #[serde(with = "humantime_serde")]
    pub queue: Duration,
    #[serde(with = "humantime_serde")]
    pub headers: Duration,
    #[serde(with = "humantime_serde")]
    pub body: Duration,
    #[serde(with = "humantime_serde")]
    pub client_read: Duration,
    #[serde(with = "humantime_serde")]
    pub drain: Duration,
}

impl Timeouts {
    /// Waits for more of a reply: until `first_token_due` at first, then for `idle` each time.
    pub async fn for_next_read<T>(
        &self,
        has_token: bool,
        first_token_due: Instant,
        read: impl Future<Output = T>,
    ) -> Result<T, ApiError> {
        let deadline = if has_token { Instant::now() + self.idle } else { first_token_due };
        tokio::time::timeout_at(deadline, read).await.map_err(|_| self.expired(has_token))
    }

    pub fn expired(&self, has_token: bool) -> ApiError {
        ApiError::timeout(match has_token {
            true => format!("the stream was silent for {:?} (`timeouts.idle`)", self.idle),
            false => format!("no first token within {:?} (`timeouts.first_token`)", self.first_token),
        })
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self {
            connect: seconds(5),
            first_token: seconds(600),
            idle: seconds(120),
            queue: seconds(60),
            headers: seconds(30),
            body: seconds(60),
            client_read: seconds(120),
            drain: seconds(600),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    pub body_bytes: usize,
    pub json_depth: usize,
    pub prompts: usize,
    pub choices: usize,
    pub event_bytes: usize,
    pub reply_bytes: usize,
    pub buffered_bytes: usize,
    pub batch_concurrency: NonZero<usize>,
    pub queue: usize,
    pub mirrors_in_flight: usize,
    pub log_bytes: u64,
    pub log_files: u32,
}

impl Default for Limits {
    fn default() -> Self {
        let (request, reply) = (RequestLimits::default(), ReplyLimits::default());
        Self {
            body_bytes: 32 << 20,
            json_depth: request.json_depth,
            prompts: request.prompts,
            choices: request.choices,
            event_bytes: reply.event_bytes,
            reply_bytes: reply.reply_bytes,
            buffered_bytes: 1 << 30,
            batch_concurrency: const { NonZero::new(32).unwrap() },
            queue: 256,
            mirrors_in_flight: 64,
            log_bytes: 1 << 30,
            log_files: 5,
        }
    }
}

impl Limits {
    pub fn request(&self) -> RequestLimits {
        RequestLimits { json_depth: self.json_depth, prompts: self.prompts, choices: self.choices }
    }

    pub fn reply(&self) -> ReplyLimits {
        ReplyLimits { event_bytes: self.event_bytes, reply_bytes: self.reply_bytes }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HealthConfig {
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    pub failures: NonZero<u32>,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { interval: Duration::from_secs(1), failures: const { NonZero::new(3).unwrap() } }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    #[default]
    LeastLoaded,
    RoundRobin,
    Weighted,
    Prefix,
    Failover,
}

/// Who renders chat messages into a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TemplateOwner {
    #[default]
    Engine,
    Gateway,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelConfig {
    pub tokenizer: Option<String>,
    #[serde(deserialize_with = "any_case")]
    pub policy: Policy,
    #[serde(deserialize_with = "any_case")]
    pub template: TemplateOwner,
    pub aliases: Vec<String>,
    pub mirror: Vec<String>,
    pub mirror_share: Option<f64>,
    pub prefix_tokens: Option<NonZero<usize>>,
    pub strict_tokens: bool,
    pub defaults: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BackendConfig {
    /// `None` is `auto`.
    #[serde(deserialize_with = "engine_or_auto")]
    pub engine: Option<Engine>,
    pub url: Option<String>,
    pub model: Option<String>,
    pub upstream_model: Option<String>,
    #[serde(deserialize_with = "some_any_case")]
    pub prompts: Option<PromptForm>,
    pub context: Option<u32>,
    pub api_key_env: Option<String>,
    pub forward_client_key: bool,
    pub weight: Option<NonZero<u32>>,
    pub max_in_flight: Option<NonZero<usize>>,
    pub weights: Option<String>,
    pub dtype: Option<String>,
    pub device: Option<String>,
    #[serde(deserialize_with = "command_line")]
    pub command: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub start_timeout: Option<Duration>,
}

fn engine_or_auto<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Engine>, D::Error> {
    match any_case::<_, String>(deserializer)?.as_str() {
        "auto" => Ok(None),
        name => Engine::deserialize(name.into_deserializer()).map(Some),
    }
}

fn some_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PromptForm>, D::Error> {
    any_case(deserializer).map(Some)
}

/// A list is a program and its arguments; a string is a line for the shell.
fn command_line<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a command, as a string or a list of strings")]
    enum Command {
        Line(String),
        Words(Vec<String>),
    }
    Ok(match Command::deserialize(deserializer)? {
        Command::Line(line) => vec!["sh".to_owned(), "-c".to_owned(), line],
        Command::Words(words) => words,
    })
}
