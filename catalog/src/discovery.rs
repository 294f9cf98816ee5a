//! Backends whose host name stands for several engines, as a headless Kubernetes Service does.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Backend, Catalog};

impl Catalog {
    /// Resolves the names of the `discover` backends. If any address has come or gone, returns a
    /// catalog with a [`Backend`] of that name for each. A failed look-up changes nothing.
    pub async fn rediscover(&self) -> Option<Self> {
        let mut backends = Vec::new();
        let mut has_changed = false;
        for configured in &self.configured {
            let current: Vec<_> = self
                .backends
                .iter()
                .filter(|backend| backend.name == configured.name)
                .cloned()
                .collect();
            let found = self.resolve(configured).await;
            let is_same = found
                .iter()
                .map(|backend| backend.link.base())
                .eq(current.iter().map(|backend| backend.link.base()));
            has_changed |= !found.is_empty() && !is_same;
            backends.extend(if found.is_empty() || is_same {
                current
            } else {
                found
            });
        }

        has_changed.then(|| Self {
            backends,
            ..self.clone()
        })
    }

    /// In order of address, so that every replica has the same list.
    async fn resolve(&self, backend: &Backend) -> Vec<Arc<Backend>> {
        if !backend.config.discover {
            return Vec::new();
        }

        let lookup =
            tokio::time::timeout(self.config.timeouts.connect, backend.link.addresses()).await;
        let addresses: BTreeSet<_> = lookup.into_iter().flatten().flatten().collect();
        // An engine with an address of each family would otherwise count twice.
        let is_ipv4 = addresses.first().is_some_and(|address| address.is_ipv4());
        let at = |address| {
            Backend::new(
                &backend.name,
                backend.config.clone(),
                backend.link.at(address),
                self.models.clone(),
            )
        };

        addresses
            .into_iter()
            .filter(|address| address.is_ipv4() == is_ipv4)
            .map(at)
            .map(Arc::new)
            .collect()
    }
}
