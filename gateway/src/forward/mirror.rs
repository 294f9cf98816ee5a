//! Copies of live requests, which never delay, change or fail the client's reply.

use std::sync::Arc;

use super::inbound::{Attempt, Inbound};
use crate::route::Status;

pub(crate) fn copy(inbound: &Arc<Inbound>) {
    let Some(model) = inbound
        .config()
        .models
        .get(&inbound.model)
        .filter(|model| !model.mirror.is_empty())
    else {
        return;
    };
    if !rand::random_bool(model.mirror_share.unwrap_or(1.0)) {
        return;
    }

    let shared = &inbound.shared;
    let limits = &inbound.config().limits;
    let best = |name: &String| {
        inbound
            .fleet
            .named(name)
            .iter()
            .min_by_key(|node| (node.health.status() == Status::Down, node.assigned.used()))
    };
    for node in model.mirror.iter().filter_map(best) {
        // Half of the buffers are kept for live requests alone.
        let has_room = node.health.status() != Status::Down
            && !node.is_off()
            && !node.is_full()
            && shared.buffered_bytes.used() < limits.buffered_bytes / 2;
        let Some(place) = has_room
            .then(|| node.mirrored.try_one(limits.mirrors_in_flight))
            .flatten()
        else {
            shared
                .metrics
                .mirror_dropped(node.name(), &inbound.model, "behind");
            continue;
        };

        let inbound = inbound.clone();
        let node = node.clone();
        let assigned = node.assigned.one();
        shared.spawn(async move {
            let _reserved = (place, assigned);
            let attempt = Attempt {
                inbound: &inbound,
                node: &node,
                retry: 0,
                is_mirror: true,
                began: inbound.received,
            };
            match attempt.fit().await {
                // How it ends is in its records.
                Ok((served, fitted)) => _ = attempt.run(&served, &fitted.plan, None).await,
                Err(_) => {
                    inbound
                        .shared
                        .metrics
                        .mirror_dropped(node.name(), &inbound.model, "unfit");
                }
            }
        });
    }
}
