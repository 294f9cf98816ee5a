//! Which of a model's backends takes a request.

use std::sync::Arc;
use std::time::Instant;

use paceline_catalog::Policy;
use paceline_catalog::Served;
use paceline_protocol::{ApiError, Object, Prompt, Request};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::fleet::{Fleet, Route};
use super::health::Status;
use super::node::Node;

const DEFAULT_PREFIX_TOKENS: usize = 32;
/// Text is not tokenized for routing; English runs to about this many bytes a token.
const BYTES_PER_TOKEN: usize = 4;
/// How many more calls than the idlest backend a prefix's own may have before it counts as overloaded.
const PREFIX_SLACK: usize = 4;
/// The types of an image in the three APIs. Within a text, their quotes would be escaped.
const IMAGE_PARTS: [&str; 3] = ["\"image_url\"", "\"input_image\"", "\"image\""];

impl Fleet {
    /// Takes the best of the route's remaining backends out of it.
    pub(crate) fn pick(&self, route: &mut Route, request: &Request) -> Result<Arc<Node>, ApiError> {
        let refusal = drop_the_unable(route, request);
        if route.nodes.len() == 1 {
            return Ok(route.nodes.remove(0));
        }

        let drawbacks = Drawbacks::of_each(route, request);
        let Some(least) = drawbacks.iter().min() else {
            return Err(
                refusal.unwrap_or_else(|| ApiError::unreachable("no backend is left to try"))
            );
        };
        let best: Vec<usize> = (0..drawbacks.len())
            .filter(|&position| drawbacks[position] == *least)
            .collect();
        if let [only] = best[..] {
            return Ok(route.nodes.remove(only));
        }

        let nodes: Vec<&Node> = best
            .iter()
            .map(|&position| &*route.nodes[position])
            .collect();
        let chosen = self.apply_policy(route, &nodes, request);
        Ok(route.nodes.remove(best[chosen]))
    }

    /// Whether it has said nothing of late, while another backend has.
    pub(crate) fn is_hung(&self, node: &Node) -> bool {
        node.health.is_silent(latest_answer(&self.nodes))
    }

    fn apply_policy(&self, route: &Route, nodes: &[&Node], request: &Request) -> usize {
        let model = route.model.as_str();
        let settings = self.catalog.model(model);
        let turn = *self
            .turns
            .lock()
            .entry(model.to_owned())
            .and_modify(|turn| *turn += 1)
            .or_default();
        let loads: Vec<usize> = nodes.iter().map(|node| node.assigned.used()).collect();
        let in_turn = (0..nodes.len()).map(|offset| (turn as usize + offset) % nodes.len());
        let idlest = in_turn.min_by_key(|&position| loads[position]).unwrap_or(0);
        match settings.config.policy {
            Policy::LeastLoaded => idlest,
            Policy::Failover => 0,
            Policy::RoundRobin => turn as usize % nodes.len(),
            Policy::Weighted => weighted(
                nodes
                    .iter()
                    .map(|node| node.backend.config.weight.map_or(1, u32::from)),
                turn,
            ),
            Policy::Prefix => {
                let tokens = settings.config.prefix_tokens;
                let tokens = tokens.map_or(DEFAULT_PREFIX_TOKENS, usize::from);
                // Agents' sessions all open alike, and share far more within one than between two.
                let key = route.session.unwrap_or_else(|| prefix_key(request, tokens));
                // Rendezvous hashing: replicas agree, and a backend that leaves moves only its own prefixes.
                let has_room =
                    |&position: &usize| loads[position] <= loads[idlest] * 3 / 2 + PREFIX_SLACK;
                let affinity = |&position: &usize| {
                    xxh3_64_with_seed(nodes[position].lasting_name().as_bytes(), key)
                };
                (0..nodes.len())
                    .filter(has_room)
                    .max_by_key(affinity)
                    .unwrap_or(idlest)
            }
        }
    }
}

fn latest_answer(nodes: &[Arc<Node>]) -> Option<Instant> {
    nodes
        .iter()
        .filter_map(|node| node.health.answered_at())
        .max()
}

/// Each cycle of turns visits every point once, so the shares are exact, and jumps about, so they interleave.
fn weighted(weights: impl Iterator<Item = u32> + Clone, turn: u64) -> usize {
    // A prime above any sum of weights, so it calls no factor with one.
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
    let hash =
        |bytes: &mut dyn Iterator<Item = u8>| xxh3_64(&bytes.take(limit).collect::<Vec<u8>>());
    match request.prompts.first() {
        Some(Prompt::Text(text)) => hash(&mut text.bytes()),
        Some(Prompt::Tokens(ids)) => hash(&mut ids.iter().flat_map(|id| id.to_le_bytes())),
        None => {
            let fields = &request.fields;
            let key = request.endpoint.input_key();
            let messages: Vec<Object> = fields.get(key).unwrap_or_default();
            // Only up to the first reply, so that a short conversation stays put as it grows.
            let opening = messages
                .iter()
                .take_while(|message| message.raw("role") != Some("\"assistant\""));
            let preamble = ["system", "instructions"]
                .into_iter()
                .filter_map(|key| fields.raw(key));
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

/// Takes the backends that would refuse the request out of the route, and returns the first refusal.
fn drop_the_unable(route: &mut Route, request: &Request) -> Option<ApiError> {
    let mut first_refusal = None;
    route.nodes.retain(|node| {
        if let Some(served) = node.served(&route.model)
            && let Err(refusal) = served.supports(request)
        {
            first_refusal.get_or_insert(refusal);
            return false;
        }
        true
    });
    first_refusal
}

/// What speaks against sending a request to a backend, the gravest first. None rules it out: a try
/// costs little, and an ejected backend may be back.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    /// Another backend holds the stored response that the request is about.
    is_not_the_holder: bool,
    is_ejected: bool,
    /// It has said that it takes no images or no tools, and the request has them.
    lacks_a_feature: bool,
    /// It would have to be started first.
    is_off: bool,
    /// It has yet to show that it answers requests.
    is_doubtful: bool,
    is_full: bool,
}

impl Drawbacks {
    fn of_each(route: &Route, request: &Request) -> Vec<Self> {
        let input = request.fields.raw(request.endpoint.input_key());
        let has_images =
            input.is_some_and(|input| IMAGE_PARTS.iter().any(|part| input.contains(part)));
        let has_tools = request.fields.is_set("tools");
        let lacks_a_feature = |served: Arc<Served>| {
            let details = served.known_details();
            (has_images && details.takes_images == Some(false))
                || (has_tools && details.takes_tools == Some(false))
        };

        let holder = route.holder.as_deref();
        let latest = latest_answer(&route.nodes);
        let of = |node: &Arc<Node>| Self {
            is_not_the_holder: holder.is_some_and(|holder| holder != node.lasting_name()),
            is_ejected: node.health.status() == Status::Down,
            lacks_a_feature: (has_images || has_tools)
                && node.served(&route.model).is_some_and(lacks_a_feature),
            is_off: node.is_off(),
            is_doubtful: node.health.is_doubtful(latest, node.assigned.used() > 0),
            is_full: node.is_full(),
        };
        route.nodes.iter().map(of).collect()
    }
}
