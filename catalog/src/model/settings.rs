//! What the config says about each model, with its tokenizer loaded.

use std::sync::Arc;

use indexmap::IndexMap;
use paceline_protocol::Object;

use super::tokenizer::LocalTokenizer;
use crate::{Config, ModelConfig, SetupError, TemplateOwner};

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

pub(crate) async fn load_models(
    config: &Config,
    for_all: Option<&str>,
) -> Result<Arc<Models>, SetupError> {
    let mut other = Model::default();
    if let Some(source) = for_all {
        other.tokenizer = Some(Arc::new(LocalTokenizer::load(source).await?));
    }

    let mut named = IndexMap::new();
    for (name, model) in &config.models {
        let tokenizer = match (&other.tokenizer, &model.tokenizer) {
            (None, Some(source)) => {
                let loaded = LocalTokenizer::load(source).await;
                Some(Arc::new(loaded.map_err(|error| {
                    config.error(&format!("models.{name}.tokenizer"), error)
                })?))
            }
            (shared, _) => shared.clone(),
        };

        if model.template == TemplateOwner::Gateway
            && !tokenizer
                .as_ref()
                .is_some_and(|tokenizer| tokenizer.has_template())
        {
            return Err(config.error(
                &format!("models.{name}.template"),
                "the tokenizer has no chat template",
            ));
        }

        let defaults = serde_json::Value::Object(model.defaults.clone()).to_string();
        let defaults = Object::parse(&defaults).unwrap_or_default().into_owned();
        named.insert(
            name.clone(),
            Arc::new(Model {
                config: model.clone(),
                defaults,
                tokenizer,
            }),
        );
    }

    Ok(Arc::new(Models {
        named,
        other: Arc::new(other),
    }))
}
