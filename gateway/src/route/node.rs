//! One engine as the gateway sees it: how busy and how healthy. A `discover` backend has several.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::{Backend, Config, Served};
use paceline_protocol::ApiError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::health::Health;
use super::pool::Pool;
use crate::budget::Budget;

pub(crate) struct Node {
    pub(crate) backend: Arc<Backend>,
    pub(crate) health: Arc<Health>,
    /// Calls routed here that have not ended, queued ones included.
    pub(crate) assigned: Budget,
    pub(crate) mirrored: Budget,
    queued: Budget,
    slots: Option<Arc<Semaphore>>,
    pub(crate) pool: Arc<Pool>,
}

impl Node {
    /// Carries on from `earlier`, the same backend before a reload, so that its cap still holds.
    pub(crate) fn new(backend: Arc<Backend>, earlier: Option<&Self>) -> Self {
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
            health: earlier
                .map(|earlier| earlier.health.clone())
                .unwrap_or_default(),
            assigned: kept(|node| &node.assigned),
            mirrored: kept(|node| &node.mirrored),
            queued: kept(|node| &node.queued),
            slots,
            pool: Arc::default(),
            backend,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.backend.name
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
    pub(crate) async fn slot(
        &self,
        config: &Config,
        admitted: bool,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        let Some(slots) = &self.slots else {
            return Ok(None);
        };
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            return Ok(Some(slot));
        }

        let overloaded =
            |cause: String| ApiError::new(429, "overloaded", format!("it is overloaded: {cause}"));
        let (limit, patience) = if admitted {
            (usize::MAX, Duration::MAX)
        } else {
            (config.limits.queue, config.timeouts.queue)
        };
        let _place = self
            .queued
            .try_one(limit)
            .ok_or_else(|| overloaded(format!("its queue of {limit} is full")))?;
        let slot = timeout(patience, slots.clone().acquire_owned()).await;
        Ok(slot
            .map_err(|_| overloaded(format!("no room came free within {patience:?}")))?
            .ok())
    }
}
