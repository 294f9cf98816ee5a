//! One engine at one address, and what has been learned about it.

use std::sync::Arc;
use std::time::Instant;

use arc_swap::{ArcSwap, ArcSwapOption};
use paceline_protocol::{ApiError, Dialect, Endpoint};
use tokio::sync::{Mutex, OnceCell};

use crate::model::Models;
use crate::{BackendConfig, Link, Model, Tokenizer};

#[derive(Debug)]
pub struct Backend {
    pub name: String,
    pub config: BackendConfig,
    pub link: Link,
    models: Arc<Models>,
    pub(crate) identity: ArcSwapOption<Identity>,
    /// When its list of models was last read again.
    pub(super) listed_at: Mutex<Option<Instant>>,
    /// Held while probing. Keeps the last failure, which answers all who waited for it.
    pub(super) probing: Mutex<Option<(Instant, ApiError)>>,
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
    /// Fields that a bench added and this server refused.
    pub(crate) omitted: ArcSwap<Vec<&'static str>>,
    /// Those that it has answered with a 404.
    pub(crate) missing_routes: ArcSwap<Vec<Endpoint>>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Details {
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    /// The model's size, where the engine tells it.
    pub parameters: Option<u64>,
    pub tokenizer: Option<Tokenizer>,
    pub takes_images: Option<bool>,
    pub takes_tools: Option<bool>,
    /// One of the models of llama.cpp's router, which loads it when it is first used.
    pub(crate) is_routed: bool,
}

impl Backend {
    pub(crate) fn new(name: &str, config: BackendConfig, link: Link, models: Arc<Models>) -> Self {
        Self {
            name: name.to_owned(),
            config,
            link,
            models,
            identity: ArcSwapOption::empty(),
            listed_at: Mutex::new(None),
            probing: Mutex::new(None),
        }
    }

    /// What is known, without asking.
    pub fn known(&self) -> Option<Arc<Identity>> {
        self.identity.load_full()
    }

    /// Takes over what was learned under an earlier config, if this backend's part is unchanged.
    pub fn inherit(&self, earlier: &Self) {
        if self.config == earlier.config
            && let Some(old) = earlier.known()
        {
            let served = old
                .served
                .iter()
                .map(|served| self.serve_again(served, old.dialect));
            self.identity.store(Some(Arc::new(Identity {
                dialect: old.dialect,
                version: old.version.clone(),
                served: served.collect(),
            })));
        }
    }

    /// The same model under today's config, with the details that still hold.
    fn serve_again(&self, old: &Served, dialect: Dialect) -> Arc<Served> {
        let new = self.serve(
            dialect,
            old.name.clone(),
            old.upstream.clone(),
            old.listed.clone(),
        );
        let gains_or_loses_a_tokenizer =
            old.model.tokenizer.is_some() != new.model.tokenizer.is_some();
        if !gains_or_loses_a_tokenizer && let Some(mut details) = old.details.get().cloned() {
            // A tokenizer from the config may have changed, and the vocabulary with it.
            if let Some(local) = &new.model.tokenizer {
                let listed = old.listed.vocabulary.unwrap_or(u32::MAX);
                details.vocabulary = Some(local.vocabulary().min(listed));
                details.tokenizer = Some(Tokenizer::Local(local.clone()));
            }
            // It is new, so nothing has set them yet.
            let _ = new.details.set(details);
        }
        new
    }

    pub(crate) fn serve(
        &self,
        dialect: Dialect,
        name: String,
        upstream: String,
        listed: Details,
    ) -> Arc<Served> {
        let link = if listed.is_routed {
            self.link.for_model(&upstream)
        } else {
            self.link.clone()
        };
        let backend = self.name.clone();
        let model = self.models.get(&name);
        Arc::new(Served {
            backend,
            name,
            upstream,
            dialect,
            model,
            link,
            listed,
            details: OnceCell::new(),
            omitted: ArcSwap::default(),
            missing_routes: ArcSwap::default(),
        })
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
    /// What is known, without asking.
    pub fn known_details(&self) -> &Details {
        self.details.get().unwrap_or(&self.listed)
    }
}
