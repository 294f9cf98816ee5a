//! Which backends get traffic: ejected after failures, and back when a check passes.

use std::sync::Arc;

use paceline_catalog::{HealthConfig, Identity, TemplateOwner};
use paceline_protocol::{ApiError, Engine, PromptForm};
use parking_lot::Mutex;

use crate::node::Node;
use crate::state::Shared;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    #[default]
    Unchecked,
    Up,
    Down,
}

#[derive(Default)]
pub(crate) struct Health(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    status: Status,
    /// Apart from each other, since an engine can pass its checks and fail every request.
    failed_checks: u32,
    failed_requests: u32,
}

impl Health {
    pub(crate) fn status(&self) -> Status {
        self.0.lock().status
    }

    pub(crate) fn request_succeeded(&self) {
        self.0.lock().failed_requests = 0;
    }

    pub(crate) fn request_failed(&self, name: &str, config: &HealthConfig, error: &ApiError) {
        let mut tally = self.0.lock();
        tally.failed_requests += 1;
        if tally.failed_requests >= config.failures.get()
            && std::mem::replace(&mut tally.status, Status::Down) != Status::Down
        {
            tracing::warn!(
                backend = name,
                code = error.code,
                "ejected after {} failed requests in a row",
                tally.failed_requests
            );
        }
    }
}

pub(crate) async fn watch(shared: Arc<Shared>, node: Arc<Node>, config: HealthConfig) {
    loop {
        let was_away = {
            let tally = node.health.0.lock();
            tally.status == Status::Down && tally.failed_checks > 0
        };
        let checked = match node.backend.check_health().await {
            Ok(()) if was_away && node.backend.known().is_some() => node.backend.identify_again().await,
            Ok(()) => node.backend.identify().await,
            Err(error) => Err(error),
        };
        note_check(&shared, &node, &config, checked);
        node.pool.close_expired();
        tokio::time::sleep(config.interval).await;
    }
}

fn note_check(shared: &Shared, node: &Node, config: &HealthConfig, checked: Result<Arc<Identity>, ApiError>) {
    let mut tally = node.health.0.lock();
    let before = tally.status;
    match checked {
        Ok(identity) if before != Status::Up => {
            *tally = Tally { status: Status::Up, ..Tally::default() };
            announce(shared, node.name(), &identity);
        }
        Ok(_) => tally.failed_checks = 0,
        Err(error) => {
            tally.failed_checks += 1;
            if before == Status::Unchecked
                || (before == Status::Up && tally.failed_checks >= config.failures.get())
            {
                tally.status = Status::Down;
                tracing::warn!("{error}");
            }
        }
    }
}

fn announce(shared: &Shared, backend: &str, identity: &Identity) {
    let dialect = identity.dialect;
    for served in &identity.served {
        let (model, details) = (served.name.as_str(), served.known_details());
        tracing::info!(backend, engine = %dialect.engine, model, takes = %dialect.prompts, "up");
        // Series exist from the start, so that the first request shows as an increase.
        shared.metrics.series(backend, model, served.model.config.mirror.iter().any(|name| name == backend));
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
