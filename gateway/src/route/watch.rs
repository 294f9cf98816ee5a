//! Checks each engine in the background, and says when one comes up.

use std::sync::Arc;

use paceline_catalog::{HealthConfig, Identity, TemplateOwner};
use paceline_protocol::{Engine, PromptForm};

use super::node::Node;
use crate::observe::Metrics;

pub(crate) async fn watch(metrics: Arc<Metrics>, node: Arc<Node>, config: HealthConfig) {
    loop {
        let was_away = node.health.is_away();
        let checked = match node.backend.check_health().await {
            Ok(()) if was_away && node.backend.known().is_some() => node.backend.identify_again().await,
            Ok(()) => node.backend.identify().await,
            Err(error) => Err(error),
        };
        match checked {
            Ok(identity) if node.health.check_passed() => announce(&metrics, node.name(), &identity),
            Ok(_) => {}
            Err(error) => node.health.check_failed(&config, &error),
        }
        node.pool.close_expired();
        tokio::time::sleep(config.interval).await;
    }
}

fn announce(metrics: &Metrics, backend: &str, identity: &Identity) {
    let dialect = identity.dialect;
    for served in &identity.served {
        let (model, details) = (served.name.as_str(), served.known_details());
        tracing::info!(backend, engine = %dialect.engine, model, takes = %dialect.prompts, "up");
        // Series exist from the start, so that the first request shows as an increase.
        metrics.series(backend, model, served.model.config.mirror.iter().any(|name| name == backend));
        if dialect.quirks.trusts_ids && details.vocabulary.is_none() && dialect.prompts == PromptForm::Tokens
        {
            tracing::warn!(
                backend,
                "the vocabulary's size is unknown, and one token id outside it brings this engine down: set \
                 `models.{model}.tokenizer`"
            );
        }
        if dialect.quirks.own_template && served.model.config.template == TemplateOwner::Engine {
            tracing::warn!(
                backend,
                "this engine may not use the model's own chat template; `models.{model}.template = \
                 \"gateway\"` gives every engine the same tokens"
            );
        }
        if !dialect.quirks.guards_context
            && dialect.engine != Engine::Openai
            && details.context.is_none()
            && identity.served.len() == 1
        {
            tracing::warn!(
                backend,
                "the context length is unknown, so a long prompt may be cut unnoticed: set \
                 `backends.{backend}.context`"
            );
        }
    }
}
