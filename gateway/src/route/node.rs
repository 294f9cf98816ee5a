//! One engine as the gateway sees it: how busy and how healthy. A `discover` backend has several.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::{Backend, Config, Served};
use paceline_launch::{DEFAULT_START_TIMEOUT, Group, Lease, Phase};
use paceline_protocol::{ApiError, ErrorKind};
use tokio::time::timeout;

use super::health::{Health, Status};
use super::pool::Pool;
use super::slots::{Slot, Slots};
use crate::budget::Budget;

pub(crate) struct Node {
    pub(crate) backend: Arc<Backend>,
    pub(crate) health: Arc<Health>,
    /// Calls routed here that have not ended, queued ones included.
    pub(crate) assigned: Budget,
    pub(crate) mirrored: Budget,
    queued: Budget,
    slots: Arc<Slots>,
    pub(crate) pool: Arc<Pool>,
    /// If the gateway starts it.
    pub(crate) group: Option<Group>,
}

/// What the routes and the metrics say of an engine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeState {
    Up,
    Starting,
    Stopped,
    Down,
}

impl NodeState {
    pub(crate) const ALL: [Self; 4] = [Self::Up, Self::Starting, Self::Stopped, Self::Down];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Starting => "starting",
            Self::Stopped => "stopped",
            Self::Down => "down",
        }
    }
}

impl Node {
    /// Carries on from `earlier`, the same backend before a reload, so that its cap still holds.
    pub(crate) fn new(backend: Arc<Backend>, group: Option<Group>, earlier: Option<&Self>) -> Self {
        let cap = backend.config.max_in_flight;
        let slots = earlier.map_or_else(
            || Arc::new(Slots::new(cap)),
            |earlier| earlier.slots.clone(),
        );
        if let Some(earlier) = earlier {
            backend.inherit(&earlier.backend);
        }

        let kept = |count: fn(&Self) -> &Budget| earlier.map(count).cloned().unwrap_or_default();
        Self {
            health: earlier
                .map(|earlier| earlier.health.clone())
                .unwrap_or_default(),
            assigned: kept(|node| &node.assigned),
            mirrored: kept(|node| &node.mirrored),
            queued: kept(|node| &node.queued),
            slots,
            pool: Arc::default(),
            group,
            backend,
        }
    }

    /// Once its config is in force.
    pub(crate) fn apply_cap(&self) {
        self.slots.resize(self.backend.config.max_in_flight);
    }

    pub(crate) fn name(&self) -> &str {
        &self.backend.name
    }

    fn phase(&self) -> Option<Phase> {
        Some(self.group.as_ref()?.phase(self.name()))
    }

    /// Whether the gateway would have to start it. Another engine may have its port meanwhile.
    pub(crate) fn is_off(&self) -> bool {
        self.phase().is_some_and(|phase| phase != Phase::Running)
    }

    pub(crate) fn state(&self) -> NodeState {
        match (self.phase(), self.health.status()) {
            (Some(Phase::Stopped), _) => NodeState::Stopped,
            (Some(Phase::Starting), _) => NodeState::Starting,
            (Some(Phase::Failed), _) | (_, Status::Down) | (None, Status::Unchecked) => {
                NodeState::Down
            }
            _ => NodeState::Up,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.state() == NodeState::Up
    }

    /// Why it is down.
    pub(crate) fn reason(&self) -> Option<String> {
        match self.phase() {
            None | Some(Phase::Running) => self.health.reason(),
            Some(Phase::Failed) => Some("its `command` failed, and the log says how".to_owned()),
            Some(Phase::Stopped | Phase::Starting) => None,
        }
    }

    /// Starts the engine if it is the gateway's to start, and keeps it running while the lease is held.
    pub(crate) async fn lease(&self, config: &Config) -> Result<Option<Lease>, ApiError> {
        let Some(group) = &self.group else {
            return Ok(None);
        };
        let limit = config.limits.queue;
        let _place = if self.is_off() {
            Some(
                self.queued
                    .try_one(limit)
                    .ok_or_else(|| queue_is_full(limit))?,
            )
        } else {
            None
        };

        let not_ready =
            |cause: String| ApiError::new(503, "not_ready", cause).with_kind(ErrorKind::Network);
        let for_start = self
            .backend
            .config
            .start_timeout
            .unwrap_or(DEFAULT_START_TIMEOUT);
        let patience = for_start.saturating_add(config.timeouts.queue);
        match timeout(patience, group.lease(&self.backend)).await {
            Ok(Ok(lease)) => Ok(Some(lease)),
            Ok(Err(error)) => Err(not_ready(error.to_string())),
            Err(_) => Err(overloaded(format!(
                "its turn did not come within {patience:?}"
            ))),
        }
    }

    /// Tells it from the backend's other engines, and is the same on every replica.
    pub(crate) fn lasting_name(&self) -> &str {
        if self.backend.config.discover {
            self.backend.link.base().as_str()
        } else {
            self.name()
        }
    }

    /// `None` also while the engine has not been identified.
    pub(crate) fn served(&self, model: &str) -> Option<Arc<Served>> {
        self.backend.known()?.find(model).cloned()
    }

    /// Probes the engine if that has not been done.
    pub(crate) async fn identify(&self, model: &str) -> Result<Arc<Served>, ApiError> {
        let gone = || {
            ApiError::unreachable(format!(
                "backend `{}` does not serve `{model}`",
                self.name()
            ))
        };
        self.backend
            .identify()
            .await?
            .find(model)
            .cloned()
            .ok_or_else(gone)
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
            Some(identity) => identity
                .served
                .iter()
                .map(|served| served.name.clone())
                .collect(),
            None => self.backend.config.model.iter().cloned().collect(),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.backend
            .config
            .max_in_flight
            .is_some_and(|cap| self.assigned.used() >= cap.get())
    }

    pub(crate) fn queue_length(&self) -> usize {
        self.queued.used()
    }

    /// Waits for room under `max_in_flight`. A batch's later calls are not turned away: it was let in.
    pub(crate) async fn slot(&self, config: &Config, admitted: bool) -> Result<Slot<'_>, ApiError> {
        if let Some(slot) = self.slots.try_take() {
            return Ok(slot);
        }

        let (limit, patience) = if admitted {
            (usize::MAX, Duration::MAX)
        } else {
            (config.limits.queue, config.timeouts.queue)
        };
        let _place = self
            .queued
            .try_one(limit)
            .ok_or_else(|| queue_is_full(limit))?;
        let slot = timeout(patience, self.slots.take()).await;
        slot.map_err(|_| overloaded(format!("no room came free within {patience:?}")))
    }
}

fn overloaded(cause: String) -> ApiError {
    ApiError::new(429, "overloaded", format!("it is overloaded: {cause}"))
}

fn queue_is_full(limit: usize) -> ApiError {
    overloaded(format!("its queue of {limit} is full"))
}
