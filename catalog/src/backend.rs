//! One engine at one address, and what has been learned about it.

use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwapOption;
use paceline_protocol::{ApiError, Dialect, ErrorKind};
use reqwest::Method;
use tokio::sync::{Mutex, OnceCell};

use crate::catalog::Models;
use crate::link::QUICK;
use crate::{BackendConfig, Link, Model, Tokenizer, network_error, probe};

#[derive(Debug)]
pub struct Backend {
    pub name: String,
    pub config: BackendConfig,
    pub link: Link,
    models: Arc<Models>,
    pub(crate) identity: ArcSwapOption<Identity>,
    /// Held while probing. Keeps the last failure, which answers all who waited for it.
    probing: Mutex<Option<(Instant, ApiError)>>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Identity {
    pub dialect: Dialect,
    pub version: Option<String>,
    /// Never empty.
    pub served: Vec<Arc<Served>>,
}

/// One model on one backend.
#[derive(Debug)]
pub struct Served {
    pub backend: String,
    /// The name that clients use.
    pub name: String,
    /// The name that the engine knows.
    pub upstream: String,
    pub dialect: Dialect,
    pub model: Arc<Model>,
    pub link: Link,
    /// What the config and the engine's list of models said.
    pub(crate) listed: Details,
    pub(crate) details: OnceCell<Details>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Details {
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    /// The model's size, where the engine tells it.
    pub parameters: Option<u64>,
    pub tokenizer: Option<Tokenizer>,
}

impl Backend {
    pub(crate) fn new(name: &str, config: BackendConfig, link: Link, models: Arc<Models>) -> Self {
        Self {
            name: name.to_owned(),
            config,
            link,
            models,
            identity: ArcSwapOption::empty(),
            probing: Mutex::new(None),
        }
    }

    /// What is known, without asking.
    pub fn known(&self) -> Option<Arc<Identity>> {
        self.identity.load_full()
    }

    /// Probes the engine, unless that has been done.
    pub async fn identify(&self) -> Result<Arc<Identity>, ApiError> {
        if let Some(identity) = self.known() {
            return Ok(identity);
        }
        let asked = Instant::now();
        let mut failure = self.probing.lock().await;
        match (self.known(), &*failure) {
            (Some(identity), _) => Ok(identity),
            (_, Some((at, error))) if *at > asked => Err(error.clone()),
            _ => self
                .identify_again()
                .await
                .inspect_err(|error| *failure = Some((Instant::now(), error.clone()))),
        }
    }

    /// Probes afresh: after a restart, another engine or model may be at the same address.
    pub async fn identify_again(&self) -> Result<Arc<Identity>, ApiError> {
        let identity = Arc::new(probe::identify(self).await.map_err(|error| self.failure(error))?);
        self.identity.store(Some(identity.clone()));
        Ok(identity)
    }

    /// Whether the engine answers, at no cost of generation. A 404 shows that it is alive too.
    pub async fn check_health(&self) -> Result<(), ApiError> {
        let path = self.known().map_or("/v1/models", |identity| identity.dialect.quirks.health_path);
        let error = match self.link.request(Method::GET, path).timeout(QUICK).send().await {
            Ok(response) if matches!(response.status().as_u16(), 500 | 502..) => {
                ApiError::unreachable(format!("{path} answers {}", response.status()))
            }
            Ok(response) => {
                // Reading to the end lets the connection be used again.
                let _ = response.bytes().await;
                return Ok(());
            }
            Err(error) => network_error(&error),
        };
        Err(self.failure(error))
    }

    /// Takes over what was learned under an earlier config, if this backend's part is unchanged.
    pub fn inherit(&self, earlier: &Self) {
        if let Some(old) = earlier.known().filter(|_| self.config == earlier.config) {
            let again = |served: &Arc<Served>| {
                self.serve(old.dialect, served.name.clone(), served.upstream.clone(), served.listed.clone())
            };
            let served = old.served.iter().map(again).collect();
            self.identity.store(Some(Arc::new(Identity {
                dialect: old.dialect,
                version: old.version.clone(),
                served,
            })));
        }
    }

    pub(crate) fn serve(
        &self,
        dialect: Dialect,
        name: String,
        upstream: String,
        listed: Details,
    ) -> Arc<Served> {
        let (backend, model, link) = (self.name.clone(), self.models.get(&name), self.link.clone());
        Arc::new(Served { backend, name, upstream, dialect, model, link, listed, details: OnceCell::new() })
    }

    fn failure(&self, error: ApiError) -> ApiError {
        if error.kind == ErrorKind::Local {
            return error;
        }
        ApiError::unreachable(error.message).within(format_args!("backend `{}` is not available", self.name))
    }
}

impl Identity {
    pub fn find(&self, model: &str) -> Option<&Arc<Served>> {
        self.served.iter().find(|served| {
            served.name == model
                || (served.upstream == model && model.strip_suffix(":latest") == Some(&served.name))
        })
    }
}

impl Served {
    /// Learned on first use, since Ollama has to load a model to tell.
    pub async fn details(&self) -> Result<&Details, ApiError> {
        let learned = self.details.get_or_try_init(|| Box::pin(probe::details(self))).await;
        learned.map_err(|error| error.within(format_args!("backend `{}`", self.backend)))
    }

    /// What is known, without asking.
    pub fn known_details(&self) -> &Details {
        self.details.get().unwrap_or(&self.listed)
    }
}
