//! Finds out whether it was the engine's fault that requests failed, with a request of the gateway's own.

use std::time::Duration;

use paceline_catalog::{Config, Served};
use paceline_protocol::{ApiError, Endpoint, ErrorKind};
use serde_json::json;
use tokio::time::sleep;

use super::node::Node;

/// An engine that has no other work must answer within this many intervals between checks.
const PATIENCE_IN_CHECKS: u32 = 10;
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// `config` is the one that `node` belongs to.
pub(super) async fn settle_each(node: &Node, config: &Config) {
    loop {
        node.health.until_suspected().await;
        let patience = config.health.interval.saturating_mul(PATIENCE_IN_CHECKS);
        let is_sound = tokio::select! {
            is_sound = answers(node, config) => is_sound,
            () = until_idle(node, patience.max(LEAST_PATIENCE)) => false,
        };
        if is_sound {
            node.health.clear();
            // So that a client whose requests all fail cannot have us send ours without pause.
            sleep(config.health.interval.min(LEAST_PATIENCE)).await;
        } else {
            node.health.eject(node.name(), &config.health);
        }
    }
}

/// Until then, our request may only be waiting behind others.
async fn until_idle(node: &Node, patience: Duration) {
    let mut idle_for = Duration::ZERO;
    while idle_for < patience {
        let step = patience / PATIENCE_IN_CHECKS;
        sleep(step).await;
        let is_idle = node.assigned.used() == 0;
        idle_for = if is_idle {
            idle_for + step
        } else {
            Duration::ZERO
        };
    }
}

/// A refusal is an answer too.
async fn answers(node: &Node, config: &Config) -> bool {
    let asked = async {
        let model = node.health.latest_failed_model();
        let served = node.identify(&model).await?;
        ask_for_one_token(&served, config).await
    };
    match asked.await {
        Ok(()) => true,
        // It has no key of ours to be refused.
        Err(error) if error.refuses_key() => node.backend.config.forward_client_key,
        Err(error) => !error.kind.blames_backend(),
    }
}

/// Not every model chats, or generates at all.
async fn ask_for_one_token(served: &Served, config: &Config) -> Result<(), ApiError> {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1});
    let forms = [
        (
            Endpoint::Completions,
            json!({"prompt": "Hi", "max_tokens": 1}),
        ),
        (Endpoint::Chat, chat),
        (Endpoint::Embeddings, json!({"input": "Hi"})),
    ];
    let mut refusal = Ok(());
    for (endpoint, body) in forms {
        match served.ask(endpoint, &body, &config.timeouts).await {
            Err(error) if matches!(error.kind, ErrorKind::Client | ErrorKind::Unsupported) => {
                refusal = Err(error);
            }
            result => return result.map(drop),
        }
    }
    refusal
}
