//! What there is to talk to: the [`Config`], the [`Backend`]s in it, and their tokenizers.
//!
//! A [`Catalog`] is a config with its tokenizers loaded. Probing a backend yields the models that
//! it has [`Served`], and each of those can fit a request to its engine as a `Plan`.
//!
//! It knows nothing of how requests are routed, sent or reported.

mod backend;
mod catalog;
mod config;
mod discovery;
mod doctor;
mod error;
mod files;
mod fit;
mod link;
mod metrics_page;
mod probe;
mod tokenizer;

pub use backend::{Backend, Details, Identity, Served};
pub use catalog::{Catalog, Model};
pub use config::{
    ApiKey, BackendConfig, CaptureConfig, Config, HealthConfig, Limits, ModelConfig, Policy, TemplateOwner,
    Timeouts, TlsConfig, any_case, extract, open_text, read_toml,
};
pub use doctor::{Agreement, Diagnosis, Finding, Health, diagnose};
pub use error::SetupError;
pub use files::ModelFiles;
pub use fit::Fitted;
pub use link::{Link, PIN_HEADER, POOL_IDLE, describe, network_error};
pub use metrics_page::MetricsPage;
pub use tokenizer::{LocalTokenizer, Tokenizer, chat_text};
