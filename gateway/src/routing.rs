//! Which model a request means, and which of its backends takes it.

use std::sync::Arc;

use paceline_catalog::Policy;
use paceline_protocol::{ApiError, Object, Prompt, Request};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::health::Status;
use crate::node::Node;
use crate::state::Setup;

const DEFAULT_PREFIX_TOKENS: usize = 32;
/// Text is not tokenized for routing; English runs to about this many bytes a token.
const BYTES_PER_TOKEN: usize = 4;
/// How many more calls than the idlest backend a prefix's own may have before it counts as overloaded.
const PREFIX_SLACK: usize = 4;

/// The model's own name, and the backends that may serve this request, in the config's order.
pub(crate) struct Route {
    pub(crate) model: String,
    pub(crate) nodes: Vec<Arc<Node>>,
}

impl Setup {
    pub(crate) async fn route(&self, asked: Option<&str>, pin: Option<&str>) -> Result<Route, ApiError> {
        let nodes = pin.map_or(&self.nodes[..], |name| self.named(name));
        if let (Some(name), []) = (pin, nodes) {
            return Err(self.unknown_backend(name));
        }
        if let Ok(route) = self.route_among(nodes, asked, pin.is_some()) {
            return Ok(route);
        }
        // An engine that has only just come up may have the model.
        let failure = self.identify(nodes).await;
        match (self.route_among(nodes, asked, pin.is_some()), failure) {
            (Err(_), Some(failure)) if model_names(nodes).is_empty() => Err(failure),
            (Err(mut error), Some(failure)) => {
                error.message = format!("{error} ({failure})");
                Err(error)
            }
            (route, _) => route,
        }
    }

    /// Probes the backends whose models are still unknown, and returns a failure if there was one.
    pub(crate) async fn identify(&self, nodes: &[Arc<Node>]) -> Option<ApiError> {
        let unknown = nodes.iter().filter(|node| node.model_names().is_empty());
        let probes = unknown.map(|node| async {
            let silent = || ApiError::unreachable(format!("backend `{}` has not answered yet", node.name()));
            tokio::time::timeout(self.catalog.config.timeouts.connect, node.backend.identify())
                .await
                .unwrap_or_else(|_| Err(silent()))
        });
        futures::future::join_all(probes).await.into_iter().find_map(Result::err)
    }

    fn route_among(
        &self,
        nodes: &[Arc<Node>],
        asked: Option<&str>,
        is_pinned: bool,
    ) -> Result<Route, ApiError> {
        let config = &self.catalog.config;
        let known = || {
            let aliases = config.models.values().flat_map(|model| model.aliases.iter().cloned());
            [model_names(nodes), aliases.filter(|_| !is_pinned).collect()].concat().join(", ")
        };
        let only = asked.is_none().then(|| <[String; 1]>::try_from(model_names(nodes)).ok()).flatten();
        let Some(name) =
            asked.or(only.as_ref().map(|[name]| name.as_str())).or(config.default_model.as_deref())
        else {
            return Err(ApiError::invalid(
                "model",
                format!(
                    "the request names no model, and there is no `default_model`; the models are: {}",
                    known()
                ),
            ));
        };
        let aliased = config.models.iter().find(|(_, model)| model.aliases.iter().any(|alias| alias == name));
        let name = aliased.map_or(name, |(name, _)| name);
        let model = nodes
            .iter()
            .find_map(|node| node.served(name))
            .map_or_else(|| name.to_owned(), |served| served.name.clone());
        let mirrors = config.models.get(&model).map_or(&[][..], |model| &model.mirror);
        let is_live =
            |node: &&Arc<Node>| node.serves(&model) && (is_pinned || !mirrors.contains(&node.backend.name));
        let live: Vec<_> = nodes.iter().filter(is_live).cloned().collect();
        if live.is_empty() {
            let place = if is_pinned { format!(" on backend `{}`", nodes[0].name()) } else { String::new() };
            let message = format!("there is no model `{name:.200}`{place}; the models are: {}", known());
            return Err(ApiError::new(404, "model_not_found", message).with_param("model"));
        }
        Ok(Route { model, nodes: live })
    }

    /// Takes the best of the route's remaining backends out of it.
    pub(crate) fn pick(&self, route: &mut Route, request: &Request) -> Result<Arc<Node>, ApiError> {
        let mut refusal = None;
        route.nodes.retain(|node| match node.served(&route.model).map(|served| served.supports(request)) {
            Some(Err(error)) => {
                refusal.get_or_insert(error);
                false
            }
            _ => true,
        });
        // Ejected backends are the last resort: a try costs little, and one may be back.
        let rank = |node: &Node| (node.health.status() == Status::Down, node.is_full());
        let ranks: Vec<_> = route.nodes.iter().map(|node| rank(node)).collect();
        let Some(best) = ranks.iter().min() else {
            return Err(refusal.unwrap_or_else(|| ApiError::unreachable("no backend is left to try")));
        };
        let eligible: Vec<usize> = (0..ranks.len()).filter(|&position| ranks[position] == *best).collect();
        let chosen = match eligible.len() {
            1 => 0,
            _ => self.apply_policy(
                &route.model,
                &eligible.iter().map(|&position| &*route.nodes[position]).collect::<Vec<_>>(),
                request,
            ),
        };
        Ok(route.nodes.remove(eligible[chosen]))
    }

    fn apply_policy(&self, model: &str, nodes: &[&Node], request: &Request) -> usize {
        let settings = self.catalog.model(model);
        let turn = *self.turns.lock().entry(model.to_owned()).and_modify(|turn| *turn += 1).or_default();
        let loads: Vec<usize> = nodes.iter().map(|node| node.assigned.used()).collect();
        let in_turn = (0..nodes.len()).map(|offset| (turn as usize + offset) % nodes.len());
        let idlest = in_turn.min_by_key(|&position| loads[position]).unwrap_or(0);
        match settings.config.policy {
            Policy::LeastLoaded => idlest,
            Policy::Failover => 0,
            Policy::RoundRobin => turn as usize % nodes.len(),
            Policy::Weighted => {
                weighted(nodes.iter().map(|node| node.backend.config.weight.map_or(1, u32::from)), turn)
            }
            Policy::Prefix => {
                let key = prefix_key(
                    request,
                    settings.config.prefix_tokens.map_or(DEFAULT_PREFIX_TOKENS, usize::from),
                );
                // Rendezvous hashing: replicas agree, and a backend that leaves moves only its own prefixes.
                let has_room = |&position: &usize| loads[position] <= loads[idlest] * 3 / 2 + PREFIX_SLACK;
                let affinity =
                    |&position: &usize| xxh3_64_with_seed(nodes[position].lasting_name().as_bytes(), key);
                (0..nodes.len()).filter(has_room).max_by_key(affinity).unwrap_or(idlest)
            }
        }
    }

    fn unknown_backend(&self, name: &str) -> ApiError {
        let known: Vec<&str> = self.backends().map(|nodes| nodes[0].name()).collect();
        ApiError::new(
            404,
            "backend_not_found",
            format!("there is no backend `{name:.200}`; the backends are: {}", known.join(", ")),
        )
    }
}

/// Each once, in the config's order.
pub(crate) fn model_names(nodes: &[Arc<Node>]) -> Vec<String> {
    let mut names = Vec::new();
    for name in nodes.iter().flat_map(|node| node.model_names()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// Each cycle of turns visits every point once, so the shares are exact, and jumps about, so they interleave.
fn weighted(weights: impl Iterator<Item = u32> + Clone, turn: u64) -> usize {
    // A prime above any sum of weights, so it shares no factor with one.
    const STRIDE: u128 = 11_400_714_819_323_198_549;
    let total: u64 = weights.clone().map(u64::from).sum();
    let point = (u128::from(turn) * STRIDE % u128::from(total)) as u64;
    let ends = weights.scan(0, |end, weight| {
        *end += u64::from(weight);
        Some(*end)
    });
    ends.take_while(|&end| end <= point).count()
}

fn prefix_key(request: &Request, tokens: usize) -> u64 {
    let limit = tokens.saturating_mul(BYTES_PER_TOKEN);
    let hash = |bytes: &mut dyn Iterator<Item = u8>| xxh3_64(&bytes.take(limit).collect::<Vec<u8>>());
    match request.prompts.first() {
        Some(Prompt::Text(text)) => hash(&mut text.bytes()),
        Some(Prompt::Tokens(ids)) => hash(&mut ids.iter().flat_map(|id| id.to_le_bytes())),
        None => {
            let (fields, key) = (&request.fields, request.endpoint.input_key());
            let messages: Vec<Object> = fields.get(key).unwrap_or_default();
            // Only up to the first reply, so that a short conversation stays put as it grows.
            let opening = messages.iter().take_while(|message| message.raw("role") != Some("\"assistant\""));
            let preamble = ["system", "instructions"].into_iter().filter_map(|key| fields.raw(key));
            let plain_input = fields.raw(key).filter(|_| messages.is_empty());
            hash(
                &mut preamble
                    .chain(plain_input)
                    .chain(opening.filter_map(|message| message.raw("content")))
                    .flat_map(str::bytes),
            )
        }
    }
}
