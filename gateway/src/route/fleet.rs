//! The engines of one config.

use std::collections::HashMap;
use std::sync::Arc;

use paceline_catalog::Catalog;
use parking_lot::Mutex;
use pingora_core::connectors::TransportConnector;

use super::groups::Groups;
use super::node::Node;

pub(crate) struct Fleet {
    pub(crate) catalog: Catalog,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) groups: Groups,
    pub(crate) connector: TransportConnector,
    /// Requests routed so far, per model, for the policies that take turns.
    pub(super) turns: Mutex<HashMap<String, u64>>,
}

/// The model's own name, and the backends that may serve this request, in the config's order.
pub(crate) struct Route {
    pub(crate) model: String,
    pub(crate) nodes: Vec<Arc<Node>>,
    /// The engine that has the stored response which the request is about.
    pub(crate) holder: Option<String>,
    /// A hash of the name that the client gave its session.
    pub(crate) session: Option<u64>,
}

impl Fleet {
    /// Each engine carries on from its self in `old`, the fleet before a reload.
    pub(crate) fn new(catalog: Catalog, connector: TransportConnector, old: Option<&Self>) -> Self {
        let groups = Groups::new(&catalog.backends, old.map(|old| &old.groups));
        let nodes = catalog.backends.iter().map(|backend| {
            let earlier = old.and_then(|old| {
                old.named(&backend.name)
                    .iter()
                    .find(|node| node.backend.link.base() == backend.link.base())
            });
            Arc::new(Node::new(
                backend.clone(),
                groups.of(backend),
                earlier.map(Arc::as_ref),
            ))
        });
        Self {
            nodes: nodes.collect(),
            groups,
            connector,
            turns: Mutex::default(),
            catalog,
        }
    }

    /// The engines of each backend.
    pub(crate) fn backends(&self) -> impl Iterator<Item = &[Arc<Node>]> {
        self.nodes.chunk_by(|a, b| a.name() == b.name())
    }

    /// Empty if there is no such backend.
    pub(crate) fn named(&self, name: &str) -> &[Arc<Node>] {
        self.backends()
            .find(|nodes| nodes[0].name() == name)
            .unwrap_or_default()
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
