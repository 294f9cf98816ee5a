//! Client keys and certificates.

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(from = "ApiKeyForm")]
pub struct ApiKey {
    secret: Option<String>,
    env: Option<String>,
    pub requests_per_minute: Option<NonZero<u32>>,
    /// Stands for it in the request log and the metrics.
    pub name: Option<String>,
}

impl ApiKey {
    /// Empty if the variable that should hold it is not set, which the config's check refuses.
    pub fn secret(&self) -> String {
        self.secret
            .clone()
            .or_else(|| std::env::var(self.env.as_ref()?).ok())
            .unwrap_or_default()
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
    Table {
        key: Option<String>,
        env: Option<String>,
        requests_per_minute: Option<NonZero<u32>>,
        name: Option<String>,
    },
}

impl From<ApiKeyForm> for ApiKey {
    fn from(form: ApiKeyForm) -> Self {
        match form {
            ApiKeyForm::Plain(key) => Self {
                secret: Some(key),
                env: None,
                requests_per_minute: None,
                name: None,
            },
            ApiKeyForm::Table {
                key,
                env,
                requests_per_minute,
                name,
            } => Self {
                secret: key,
                env,
                requests_per_minute,
                name,
            },
        }
    }
}

/// A header's value, or the variable that holds it.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(untagged, expecting = "must be a string, or { env = \"VARIABLE\" }")]
#[non_exhaustive]
pub enum Secret {
    Plain(String),
    Variable { env: String },
}

impl Secret {
    pub(crate) fn reveal(&self) -> Option<String> {
        match self {
            Self::Plain(value) => Some(value.clone()),
            Self::Variable { env } => std::env::var(env).ok().filter(|value| !value.is_empty()),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsConfig {
    pub cert: PathBuf,
    pub key: PathBuf,
}
