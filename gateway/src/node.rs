//! A backend as the gateway sees it: how busy it is, how healthy, and how to connect to it.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use paceline_catalog::{Backend, Config, Served};
use paceline_protocol::ApiError;
use pingora_core::connectors::http::v1::Connector;
use pingora_core::protocols::http::v1::client::HttpSession;
use pingora_core::upstreams::peer::HttpPeer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::budget::Budget;
use crate::health::Health;

pub(crate) struct Node {
    pub(crate) backend: Arc<Backend>,
    pub(crate) health: Arc<Health>,
    /// Calls routed here that have not ended, queued ones included.
    pub(crate) assigned: Budget,
    pub(crate) mirrored: Budget,
    queued: Budget,
    slots: Option<Arc<Semaphore>>,
    /// The address that last worked.
    peer: ArcSwapOption<HttpPeer>,
}

pub(crate) struct Connection {
    pub(crate) session: HttpSession,
    pub(crate) peer: Arc<HttpPeer>,
    pub(crate) reused: bool,
}

impl Node {
    /// Carries on from `earlier`, the same backend before a reload, so that its cap still holds.
    pub(crate) fn new(backend: Arc<Backend>, earlier: Option<&Self>) -> Self {
        let earlier = earlier.filter(|earlier| earlier.backend.link.base() == backend.link.base());
        let cap = backend.config.max_in_flight;
        let slots = match earlier.filter(|earlier| earlier.backend.config.max_in_flight == cap) {
            Some(earlier) => earlier.slots.clone(),
            None => cap.map(|cap| Arc::new(Semaphore::new(cap.get().min(Semaphore::MAX_PERMITS)))),
        };
        if let Some(earlier) = earlier {
            backend.inherit(&earlier.backend);
        }
        let kept = |count: fn(&Self) -> &Budget| earlier.map(count).cloned().unwrap_or_default();
        Self {
            health: earlier.map(|earlier| earlier.health.clone()).unwrap_or_default(),
            assigned: kept(|node| &node.assigned),
            mirrored: kept(|node| &node.mirrored),
            queued: kept(|node| &node.queued),
            slots,
            peer: ArcSwapOption::empty(),
            backend,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.backend.name
    }

    /// `None` also while the engine has not been identified.
    pub(crate) fn served(&self, model: &str) -> Option<Arc<Served>> {
        self.backend.known()?.find(model).cloned()
    }

    pub(crate) fn serves(&self, model: &str) -> bool {
        self.backend
            .config
            .model
            .as_deref()
            .map_or_else(|| self.served(model).is_some(), |name| name == model)
    }

    pub(crate) fn model_names(&self) -> Vec<String> {
        match self.backend.known() {
            Some(identity) => identity.served.iter().map(|served| served.name.clone()).collect(),
            None => self.backend.config.model.iter().cloned().collect(),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.backend.config.max_in_flight.is_some_and(|cap| self.assigned.used() >= cap.get())
    }

    pub(crate) fn queue_length(&self) -> usize {
        self.queued.used()
    }

    /// Waits for room under `max_in_flight`. A batch's later calls are not turned away: it was let in.
    pub(crate) async fn slot(
        &self,
        config: &Config,
        admitted: bool,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        let Some(slots) = &self.slots else { return Ok(None) };
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            return Ok(Some(slot));
        }
        let overloaded =
            |cause: String| ApiError::new(429, "overloaded", format!("it is overloaded: {cause}"));
        let (limit, patience) = match admitted {
            true => (usize::MAX, Duration::MAX),
            false => (config.limits.queue, config.timeouts.queue),
        };
        let _place =
            self.queued.try_one(limit).ok_or_else(|| overloaded(format!("its queue of {limit} is full")))?;
        let slot = timeout(patience, slots.clone().acquire_owned()).await;
        Ok(slot.map_err(|_| overloaded(format!("no room came free within {patience:?}")))?.ok())
    }

    /// Tries the address that last worked, then whatever the name resolves to now.
    pub(crate) async fn connect(
        &self,
        connector: &Connector,
        patience: Duration,
    ) -> Result<Connection, ApiError> {
        let known = self.peer.load_full();
        let mut cause = "its name has no address".to_owned();
        if let Some(peer) = &known {
            match open(connector, peer.clone()).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => cause = failure,
            }
        }
        let base = self.backend.link.base();
        let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let failed =
            |cause: &dyn std::fmt::Display| ApiError::unreachable(format!("cannot connect: {cause}"));
        let lookup =
            timeout(patience, tokio::net::lookup_host((host, base.port_or_known_default().unwrap_or(80))));
        for address in lookup.await.map_err(|error| failed(&error))?.map_err(|error| failed(&error))? {
            let mut peer = HttpPeer::new(address, base.scheme() == "https", host.to_owned());
            peer.options.total_connection_timeout = Some(patience);
            if known.as_ref().is_some_and(|known| known._address == peer._address) {
                continue;
            }
            match open(connector, Arc::new(peer)).await {
                Ok(connection) => {
                    self.peer.store(Some(connection.peer.clone()));
                    return Ok(connection);
                }
                Err(failure) => cause = failure,
            }
        }
        Err(failed(&cause))
    }
}

async fn open(connector: &Connector, peer: Arc<HttpPeer>) -> Result<Connection, String> {
    // Boxed, or every open stream would carry the space for a TLS handshake.
    let (session, reused) =
        Box::pin(connector.get_http_session(&*peer)).await.map_err(|error| cause_of(&error))?;
    Ok(Connection { session, peer, reused })
}

/// The operating system's words where there are any, and otherwise all of pingora's.
pub(crate) fn cause_of(error: &pingora_core::Error) -> String {
    let whole = error.to_string();
    let innermost = whole.rsplit(" cause: ").next().filter(|cause| cause.contains("os error"));
    innermost.unwrap_or(&whole).trim().to_owned()
}
