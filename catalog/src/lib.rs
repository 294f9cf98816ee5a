//! What there is to talk to: the [`Config`], the [`Backend`]s in it, and their tokenizers.
//!
//! A [`Catalog`] is a config with its tokenizers loaded. Probing a backend yields the models that
//! it has [`Served`], and each of those can fit a request to its engine as a `Plan`.
//!
//! It knows nothing of how requests are routed, sent or reported.

mod catalog;
mod config;
mod discovery;
mod engine;
mod error;
mod link;
mod model;

pub use catalog::Catalog;
pub use config::{
    ApiKey, BackendConfig, CaptureConfig, Config, HealthConfig, Limits, ModelConfig, Policy, Price,
    Secret, Start, TemplateOwner, Timeouts, TlsConfig, any_case, extract, open_text, read_toml,
};
pub use engine::{
    Agreement, Backend, Details, Diagnosis, Finding, Fitted, Health, Identity, Served, diagnose,
};
pub use error::SetupError;
pub use link::{Link, PIN_HEADER, POOL_IDLE, describe};
pub use model::{LocalTokenizer, Model, ModelFiles, Tokenizer, chat_text};

// Shared with the other crates, and no part of the API.
#[doc(hidden)]
pub use config::{Secrets, Written, decode_text, toml_key};
#[doc(hidden)]
pub use engine::Series;
#[doc(hidden)]
pub use engine::{MetricsPage, Reading, TAIL_PATIENCE, block_in_place_if_large};
#[doc(hidden)]
pub use link::network_error;
#[doc(hidden)]
pub use model::{GgufFile, GgufTensor, HubFile};
