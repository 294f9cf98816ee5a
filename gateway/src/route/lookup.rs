//! Which model a request means, and which backends serve it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use paceline_protocol::ApiError;
use tokio::time::timeout;

use super::fleet::{Fleet, Route, model_names};
use super::health::Status;
use super::node::Node;

/// For a backend that holds up others which have answered.
const BRIEF_WAIT: Duration = Duration::from_millis(1500);

async fn list_again(nodes: &[Arc<Node>]) {
    let live = nodes.iter().filter(|node| node.is_up());
    let _ = timeout(
        BRIEF_WAIT / 3,
        futures::future::join_all(
            live.map(|node| node.backend.list_again())
                .collect::<Vec<_>>(),
        ),
    )
    .await;
}

impl Fleet {
    pub(crate) async fn route(
        &self,
        asked: Option<&str>,
        pin: Option<&str>,
    ) -> Result<Route, ApiError> {
        let nodes = pin.map_or(&self.nodes[..], |name| self.named(name));
        if let (Some(name), []) = (pin, nodes) {
            return Err(self.unknown_backend(name));
        }
        if let Ok(route) = self.route_among(nodes, asked, pin.is_some()) {
            return Ok(route);
        }

        // An engine that has only just come up may have the model, and so may one that has just loaded it.
        let (failure, ()) =
            tokio::join!(Box::pin(self.identify(nodes)), Box::pin(list_again(nodes)));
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
    async fn identify(&self, nodes: &[Arc<Node>]) -> Option<ApiError> {
        let patience = self.catalog.config.timeouts.connect;
        let patience = if model_names(nodes).is_empty() {
            patience
        } else {
            patience.min(BRIEF_WAIT)
        };
        let unknown = nodes.iter().filter(|node| node.model_names().is_empty());
        let probes = unknown.map(|node| async {
            // While no model is known, the request may as well wait for an engine that is starting.
            let _lease = if model_names(nodes).is_empty() {
                node.lease(&self.catalog.config).await?
            } else {
                None
            };
            let silent =
                || ApiError::unreachable(format!("backend `{}` has not answered yet", node.name()));
            timeout(patience, node.backend.identify())
                .await
                .unwrap_or_else(|_| Err(silent()))
        });

        futures::future::join_all(probes)
            .await
            .into_iter()
            .find_map(Result::err)
    }

    /// Brings the lists of models up to date, without waiting long for any backend.
    pub(crate) async fn catch_up(&self) {
        let running = self.nodes.iter().filter(|node| !node.is_off());
        let probes = running.map(async |node| {
            // One that is down gets only the moment in which a live engine would answer.
            let patience = if node.health.status() == Status::Down {
                BRIEF_WAIT / 8
            } else {
                BRIEF_WAIT
            };
            let patience = if model_names(&self.nodes).is_empty() {
                2 * BRIEF_WAIT
            } else {
                patience
            };
            timeout(patience, node.backend.identify()).await
        });

        tokio::join!(
            futures::future::join_all(probes.collect::<Vec<_>>()),
            list_again(&self.nodes)
        );
    }

    /// For a request that names none: the only model that `nodes` serve, or else the config's default.
    fn model_by_default(&self, nodes: &[Arc<Node>]) -> Option<String> {
        match &model_names(nodes)[..] {
            [only] => Some(only.clone()),
            _ => self.catalog.config.default_model.clone(),
        }
    }

    /// Those of `nodes` that may serve the model. A request that is pinned to a backend may reach a mirror.
    fn route_among(
        &self,
        nodes: &[Arc<Node>],
        asked: Option<&str>,
        is_pinned: bool,
    ) -> Result<Route, ApiError> {
        let config = &self.catalog.config;
        let known = || {
            let aliases = config
                .models
                .values()
                .flat_map(|model| model.aliases.iter().cloned());
            [model_names(nodes), aliases.filter(|_| !is_pinned).collect()]
                .concat()
                .join(", ")
        };

        let by_default = || self.model_by_default(nodes).map(Cow::Owned);
        let Some(name) = asked.map(Cow::Borrowed).or_else(by_default) else {
            let problem = "the request names no model, and there is no `default_model`";
            let message = format!("{problem}; the models are: {}", known());
            return Err(ApiError::invalid("model", message));
        };
        let name = &*name;

        let aliased = config
            .models
            .iter()
            .find(|(_, model)| model.aliases.iter().any(|alias| alias == name));
        let name = aliased.map_or(name, |(name, _)| name);
        let model = nodes
            .iter()
            .find_map(|node| node.served(name))
            .map_or_else(|| name.to_owned(), |served| served.name.clone());
        let mirrors = config
            .models
            .get(&model)
            .map_or(&[][..], |model| &model.mirror);
        let is_live = |node: &&Arc<Node>| {
            node.serves(&model) && (is_pinned || !mirrors.contains(&node.backend.name))
        };
        let live: Vec<_> = nodes.iter().filter(is_live).cloned().collect();
        if live.is_empty() {
            let place = if is_pinned {
                format!(" on backend `{}`", nodes[0].name())
            } else {
                String::new()
            };
            let message = format!(
                "there is no model `{name:.200}`{place}; the models are: {}",
                known()
            );
            return Err(ApiError::new(404, "model_not_found", message).with_param("model"));
        }

        Ok(Route {
            model,
            nodes: live,
            holder: None,
            session: None,
        })
    }

    fn unknown_backend(&self, name: &str) -> ApiError {
        let known: Vec<&str> = self.backends().map(|nodes| nodes[0].name()).collect();
        ApiError::new(
            404,
            "backend_not_found",
            format!(
                "there is no backend `{name:.200}`; the backends are: {}",
                known.join(", ")
            ),
        )
    }
}
