//! Checks each engine in the background, and says when one comes up.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::{HealthConfig, Identity, TemplateOwner, toml_key};
use paceline_launch::Phase;
use paceline_protocol::{ApiError, Engine, ErrorKind, PromptForm};
use tokio::time::timeout;

use super::fleet::Fleet;
use super::health::Status;
use super::node::Node;
use super::suspicion;
use crate::observe::Metrics;

const CHECKS_PER_LISTING: u64 = 10;
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn watch(metrics: Arc<Metrics>, node: Arc<Node>, fleet: Arc<Fleet>) {
    let config = &fleet.catalog.config;
    let look_after = async || {
        tokio::join!(
            check_in_turn(&metrics, &node, config.health),
            suspicion::settle_each(&node, config)
        );
    };
    let Some(group) = &node.group else {
        return look_after().await;
    };
    loop {
        if node.is_off() {
            node.health.forget();
            group
                .until(node.name(), |phase| phase == Phase::Running)
                .await;
            // Requests have failed meanwhile, if it would not start.
            node.health.forget();
        }
        tokio::select! {
            biased;
            () = group.until(node.name(), |phase| phase != Phase::Running) => {}
            () = look_after() => {}
        }
    }
}

async fn check_in_turn(metrics: &Metrics, node: &Node, config: HealthConfig) {
    for checks in 1u64.. {
        let was_away = node.health.is_away();
        let checked = match check(node, config).await {
            Ok(()) if was_away && node.backend.known().is_some() => {
                node.backend.identify_again().await
            }
            Ok(()) => node.backend.identify().await,
            Err(error) => Err(error),
        };
        match checked {
            Ok(identity) if node.health.check_passed() => {
                announce(metrics, node.name(), &identity);
            }
            Ok(_) => {}
            Err(error) if error.kind == ErrorKind::Local => {}
            Err(error) => node.health.check_failed(&config, &error),
        }

        if checks.is_multiple_of(CHECKS_PER_LISTING) && node.health.status() == Status::Up {
            node.backend.list_again().await;
        }
        node.pool.close_expired();
        tokio::time::sleep(config.interval).await;
    }
}

/// A frozen engine refuses nothing, so each interval for which a check stays unanswered is a failure, unless
/// the engine is sending output meanwhile.
async fn check(node: &Node, config: HealthConfig) -> Result<(), ApiError> {
    let mut checking = pin!(node.backend.check_health());
    let mut is_busy = false;
    loop {
        node.health.take_new_output();
        match timeout(config.interval.max(LEAST_PATIENCE), checking.as_mut()).await {
            Ok(checked) if is_busy => return checked.or(Ok(())),
            Ok(checked) => return checked,
            Err(_) => is_busy = node.health.take_new_output(),
        }
        if !is_busy && node.health.status() == Status::Up {
            let message = format!(
                "backend `{}` is not available: it answers no check",
                node.name()
            );
            node.health
                .check_failed(&config, &ApiError::unreachable(message));
        }
    }
}

fn announce(metrics: &Metrics, backend: &str, identity: &Identity) {
    let dialect = identity.dialect;
    for served in &identity.served {
        let model = served.name.as_str();
        let details = served.known_details();
        tracing::info!(backend, engine = %dialect.engine, model, takes = %dialect.prompts, "up");
        let model_key = toml_key(model);
        let backend_key = toml_key(backend);

        // Series exist from the start, so that the first request shows as an increase.
        metrics.series(
            backend,
            model,
            served
                .model
                .config
                .mirror
                .iter()
                .any(|name| name == backend),
        );

        if dialect.quirks.trusts_ids
            && details.vocabulary.is_none()
            && dialect.prompts == PromptForm::Tokens
        {
            tracing::warn!(
                backend,
                "the vocabulary's size is unknown, and one token id outside it brings this engine down: set \
                 `models.{model_key}.tokenizer`"
            );
        }

        if dialect.quirks.own_template && served.model.config.template == TemplateOwner::Engine {
            let needs = if served.model.tokenizer.is_some() {
                ""
            } else {
                ", with its `tokenizer` set,"
            };
            tracing::warn!(
                backend,
                "this engine may not use the model's own chat template; for a model that chats, \
                 `models.{model_key}.template = \"gateway\"`{needs} gives every engine the same tokens"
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
                 `backends.{backend_key}.context`"
            );
        }
    }
}
