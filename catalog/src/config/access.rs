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
}

impl ApiKey {
    /// Empty if the variable that should hold it is not set, which the config's check refuses.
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
