//! A config made ready for use: tokenizers loaded, and a way to each backend.

use std::sync::Arc;

use indexmap::IndexMap;
use paceline_protocol::{ApiError, Object};
use reqwest::{Certificate, Client, redirect};

use crate::{Backend, Config, Link, LocalTokenizer, ModelConfig, SetupError, TemplateOwner, probe};

/// What the config says about one model.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Model {
    pub config: ModelConfig,
    pub defaults: Object<'static>,
    pub tokenizer: Option<Arc<LocalTokenizer>>,
}

/// The configured models, and the settings of any other that an engine turns out to serve.
#[derive(Debug)]
pub(crate) struct Models {
    named: IndexMap<String, Arc<Model>>,
    other: Arc<Model>,
}

impl Models {
    pub(crate) fn get(&self, name: &str) -> Arc<Model> {
        self.named.get(name).unwrap_or(&self.other).clone()
    }
}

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
        let (client, models) = (client(&config)?, load_models(&config, tokenizer).await?);
        let mut backends = Vec::new();
        for (name, backend) in &config.backends {
            let key = backend.api_key_env.as_ref().and_then(|variable| std::env::var(variable).ok());
            let link = Link::new(client.clone(), backend.url.as_deref().unwrap_or_default(), key.as_deref());
            let link = link.map_err(|problem| config.error(&format!("backends.{name}"), problem))?;
            backends.push(Arc::new(Backend::new(name, backend.clone(), link, models.clone())));
        }
        Ok(Self { config, configured: backends.clone(), backends, models })
    }

    /// The backends of a running gateway, each reached through it. The outer error is the user's.
    pub async fn behind_gateway(
        config: Config,
        tokenizer: Option<&str>,
        url: &str,
        key: Option<String>,
    ) -> Result<Result<Self, ApiError>, SetupError> {
        let key = key.or(config.api_keys.first().map(|key| key.secret()));
        let link = Link::new(client(&config)?, url, key.as_deref())
            .map_err(|problem| SetupError::new("--gateway", problem))?;
        let models = load_models(&config, tokenizer).await?;
        let backends = probe::backends_behind(&link, &models).await;
        Ok(backends.map(|backends| Self { config, configured: backends.clone(), backends, models }))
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
        let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| unreadable(&error))?;
        if certificates.is_empty() {
            return Err(unreadable(&"holds no PEM certificate"));
        }
        builder = certificates
            .into_iter()
            .fold(builder.tls_built_in_root_certs(false), |builder, root| builder.add_root_certificate(root));
    }
    builder.build().map_err(|error| config.error("upstream_ca", crate::describe(&error)))
}

async fn load_models(config: &Config, for_all: Option<&str>) -> Result<Arc<Models>, SetupError> {
    let mut other = Model::default();
    if let Some(source) = for_all {
        other.tokenizer = Some(Arc::new(LocalTokenizer::load(source).await?));
    }
    let mut named = IndexMap::new();
    for (name, model) in &config.models {
        let tokenizer = match (&other.tokenizer, &model.tokenizer) {
            (None, Some(source)) => {
                let loaded = LocalTokenizer::load(source).await;
                Some(Arc::new(
                    loaded.map_err(|error| config.error(&format!("models.{name}.tokenizer"), error))?,
                ))
            }
            (shared, _) => shared.clone(),
        };
        if model.template == TemplateOwner::Gateway && !tokenizer.as_ref().is_some_and(|it| it.has_template())
        {
            return Err(
                config.error(&format!("models.{name}.template"), "the tokenizer has no chat template")
            );
        }
        let defaults = serde_json::Value::Object(model.defaults.clone()).to_string();
        let defaults = Object::parse(&defaults).unwrap_or_default().into_owned();
        named.insert(name.clone(), Arc::new(Model { config: model.clone(), defaults, tokenizer }));
    }
    Ok(Arc::new(Models { named, other: Arc::new(other) }))
}
