//! What the gateway says about itself: `/v1/models`, `/ready`, `/metrics` and `/stats`.

use std::sync::Arc;
use std::time::Instant;

use paceline_catalog::{Start, TemplateOwner};
use paceline_protocol::{ApiError, Outcome};
use serde_json::{Value, json};

use crate::forward::Shared;
use crate::observe::BackendGauges;
use crate::route::{Fleet, Node, NodeState, model_names};

/// Beside OpenAI's fields, each entry says which backends serve it: `bench --gateway` reads that.
pub(crate) async fn models(fleet: &Fleet) -> Vec<Value> {
    fleet.catch_up().await;
    let mut entries = Vec::new();
    for name in model_names(&fleet.nodes) {
        let settings = fleet.catalog.model(&name);
        let nodes = fleet
            .backends()
            .map(representative)
            .enumerate()
            .filter(|(_, node)| node.serves(&name));
        let backends: Vec<Value> = nodes
            .map(|(position, node)| describe_backend(node, position, &name))
            .collect();
        let entry = |id: &str| {
            json!({
                "id": id, "object": "model", "created": 0, "owned_by": "paceline",
                "max_model_len": backends.iter().filter_map(|backend| backend["context"].as_u64()).min(),
                "template": if settings.config.template == TemplateOwner::Gateway { "gateway" } else { "engine" },
            })
        };

        let mut own = entry(&name);
        own["backends"] = backends.as_slice().into();
        entries.push(own);
        entries.extend(settings.config.aliases.iter().map(|alias| entry(alias)));
    }
    entries
}

pub(crate) async fn model(fleet: &Fleet, name: &str) -> Result<Value, ApiError> {
    let route = fleet.route(Some(name), None).await?;
    let mut entries = models(fleet).await;
    entries.retain(|entry| entry["id"] == name || entry["id"] == route.model);
    Ok(entries.pop().unwrap_or_default())
}

/// The engine that speaks for a backend: one that is up, if any is.
fn representative(nodes: &[Arc<Node>]) -> &Node {
    nodes.iter().find(|node| node.is_up()).unwrap_or(&nodes[0])
}

fn describe_backend(node: &Node, position: usize, model: &str) -> Value {
    let served = node.served(model);
    let details = served.as_ref().map(|served| served.known_details());
    json!({
        "name": node.name(),
        "position": position,
        "up": node.is_up(),
        "state": node.state().name(),
        "engine": served.as_ref().map(|served| served.dialect.engine),
        "version": node.backend.known().and_then(|identity| identity.version.clone()),
        "prompts": served.as_ref().map(|served| served.dialect.prompts),
        "context": details.and_then(|details| details.context),
        "vocabulary": details.and_then(|details| details.vocabulary),
        "parameters": details.and_then(|details| details.parameters),
        "tokenizer": details.is_some_and(|details| details.tokenizer.is_some())
            || served.as_ref().is_some_and(|served| served.model.tokenizer.is_some()),
    })
}

/// An engine that waits to be asked for counts as ready, or no request would ever come to start it.
pub(super) fn readiness(fleet: &Fleet, is_draining: bool) -> Result<Value, ApiError> {
    let can_serve = |node: &Arc<Node>| {
        let is_live = |model: &String| {
            let mirrors = &fleet.catalog.model(model).config.mirror;
            !mirrors.contains(&node.backend.name)
        };
        let is_on_demand = node.is_off() && node.backend.config.start == Some(Start::OnDemand);
        (node.is_up() || is_on_demand) && node.model_names().iter().any(is_live)
    };
    let count = |state| {
        fleet
            .nodes
            .iter()
            .filter(|node| node.state() == state)
            .count()
    };

    if is_draining || !fleet.nodes.iter().any(can_serve) {
        let message = match count(NodeState::Starting) {
            0 => "no backend can serve".to_owned(),
            starting => format!("no backend can serve yet; {starting} starting"),
        };
        return Err(ApiError::new(503, "not_ready", message));
    }
    let mut answer = json!({"status": "ready"});
    if fleet.nodes.iter().any(|node| node.group.is_some()) {
        let counts = NodeState::ALL.map(|state| (state.name(), count(state)));
        answer["engines"] = counts.into_iter().collect();
    }
    Ok(answer)
}

pub(super) fn metrics(shared: &Shared, fleet: &Fleet) -> String {
    let engines = fleet.nodes.iter().map(|node| BackendGauges {
        backend: node.name(),
        models: node.model_names(),
        is_up: node.is_up(),
        states: NodeState::ALL.map(|state| (state.name(), state == node.state())),
        queued: node.queue_length(),
    });
    shared.metrics.render(engines, shared.buffered_bytes.used())
}

pub(crate) fn stats(shared: &Shared, fleet: &Fleet) -> Value {
    let now = Instant::now();
    let all_series = shared.metrics.all_series();
    let mut backends = Vec::new();
    for nodes in fleet.backends() {
        let node = representative(nodes);
        let identity = json!({
            "backend": node.name(),
            "engine": node.backend.known().map(|identity| identity.dialect.engine),
            "up": node.is_up(),
            "state": node.state().name(),
            "reason": node.reason(),
            "models": node.model_names(),
            "engines_up": nodes.iter().filter(|node| node.is_up()).count(),
            "queued": nodes.iter().map(|node| node.queue_length()).sum::<usize>(),
        });

        let before = backends.len();
        for series in all_series
            .iter()
            .filter(|series| series.backend == node.name())
        {
            let outcomes = Outcome::ALL
                .iter()
                .zip(&series.outcomes)
                .map(|(outcome, counter)| (outcome.to_string(), counter.get()));
            let counts = json!({
                "model": series.model, "mirror": series.is_mirror, "in_flight": series.in_flight.get(),
                "requests": outcomes.collect::<Value>(),
                "prompt_tokens": series.prompt_tokens.get(), "cached_tokens": series.cached_tokens.get(),
                "output_tokens": series.output.lock().total(),
            });
            let mut times = series.stats.lock().describe(now);
            times["history"]["output_tokens_per_s"] = series.output.lock().rates(now).into();
            let parts = [identity.clone(), counts, times];
            backends.push(
                parts
                    .into_iter()
                    .filter_map(|part| part.as_object().cloned())
                    .flatten()
                    .collect(),
            );
        }
        if backends.len() == before {
            backends.push(identity);
        }
    }
    let [recent, of_page] = shared.metrics.recent();
    json!({"backends": backends, "recent_requests": recent, "page_requests": of_page})
}
