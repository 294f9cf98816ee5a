//! A config made ready for use: tokenizers loaded, and a way to each backend.

use std::sync::Arc;

use paceline_protocol::ApiError;
use reqwest::{Certificate, Client, redirect};

use crate::engine::backends_behind;
use crate::model::{Models, load_models};
use crate::{Backend, BackendConfig, Config, Identity, Link, Model, SetupError};

#[derive(Clone, Debug)]
pub struct Catalog {
    pub config: Config,
    pub backends: Vec<Arc<Backend>>,
    /// As the config has them, before any discovery.
    pub(crate) configured: Vec<Arc<Backend>>,
    pub(crate) models: Arc<Models>,
}

impl Catalog {
    /// Reaches no backend. `tokenizer`, if given, serves every model in place of the config's.
    pub async fn load(config: Config, tokenizer: Option<&str>) -> Result<Self, SetupError> {
        config.check()?;
        let client = client(&config)?;
        let models = load_models(&config, tokenizer).await?;
        let secrets = Arc::new(config.secrets());
        let mut backends = Vec::new();
        for (name, backend) in &config.backends {
            let key = backend
                .api_key_env
                .as_ref()
                .and_then(|variable| std::env::var(variable).ok());
            let link = Link::new(client.clone(), backend, key.as_deref(), secrets.clone());
            let link =
                link.map_err(|problem| config.error(&format!("backends.{name}"), problem))?;
            backends.push(Arc::new(Backend::new(
                name,
                backend.clone(),
                link,
                models.clone(),
            )));
        }

        Ok(Self {
            config,
            configured: backends.clone(),
            backends,
            models,
        })
    }

    /// The backends of a running gateway, each reached through it. The outer error is the user's.
    pub async fn behind_gateway(
        config: Config,
        tokenizer: Option<&str>,
        url: &str,
        key: Option<String>,
    ) -> Result<Result<Self, ApiError>, SetupError> {
        let key = key.or(config.api_keys.first().map(|key| key.secret()));
        let link = Link::new(
            client(&config)?,
            &BackendConfig {
                url: Some(url.to_owned()),
                ..BackendConfig::default()
            },
            key.as_deref(),
            Arc::new(key.iter().cloned().collect()),
        )
        .map_err(|problem| SetupError::new("--gateway", problem))?;

        let models = load_models(&config, tokenizer).await?;
        let backends = backends_behind(&link, &models).await;
        Ok(backends.map(|backends| Self {
            config,
            configured: backends.clone(),
            backends,
            models,
        }))
    }

    /// The gateway itself as one backend, if it has all these models and some backend behind it lacks one.
    #[doc(hidden)]
    pub fn gateway_for(&self, models: &[String]) -> Option<Arc<Backend>> {
        let identities: Vec<_> = self
            .backends
            .iter()
            .filter_map(|backend| backend.known())
            .collect();
        let first = self
            .backends
            .first()
            .filter(|backend| backend.config.url.is_none())?;
        if identities
            .iter()
            .all(|identity| models.iter().all(|model| identity.find(model).is_some()))
        {
            return None;
        }

        let gateway = Backend::new(
            "gateway",
            first.config.clone(),
            first.link.unpinned(),
            self.models.clone(),
        );
        let again = |model: &String| {
            let found = identities
                .iter()
                .find_map(|identity| identity.find(model))?;
            Some(gateway.serve(
                found.dialect,
                model.clone(),
                model.clone(),
                found.listed.clone(),
            ))
        };

        let served: Vec<_> = models.iter().map(again).collect::<Option<_>>()?;
        gateway.identity.store(Some(Arc::new(Identity {
            dialect: served[0].dialect,
            version: None,
            served,
        })));
        Some(Arc::new(gateway))
    }

    pub fn model(&self, name: &str) -> Arc<Model> {
        self.models.get(name)
    }
}

fn client(config: &Config) -> Result<Client, SetupError> {
    // A proxy from the environment would be timed along with the engine.
    let mut builder = Client::builder()
        .no_proxy()
        .pool_idle_timeout(crate::POOL_IDLE)
        .redirect(redirect::Policy::none())
        .connect_timeout(config.timeouts.connect);
    if let Some(path) = &config.upstream_ca {
        let unreadable = |cause: &dyn std::fmt::Display| {
            config.error("upstream_ca", format!("{}: {cause}", path.display()))
        };
        let pem = std::fs::read(path).map_err(|error| unreadable(&error))?;
        let certificates =
            Certificate::from_pem_bundle(&pem).map_err(|error| unreadable(&error))?;
        if certificates.is_empty() {
            return Err(unreadable(&"holds no PEM certificate"));
        }
        builder = certificates
            .into_iter()
            .fold(builder.tls_built_in_root_certs(false), |builder, root| {
                builder.add_root_certificate(root)
            });
    }
    builder
        .build()
        .map_err(|error| config.error("upstream_ca", crate::describe(&error)))
}
