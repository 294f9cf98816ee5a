//! The pingora gateway: one OpenAI API in front of every backend in a catalog, timed throughout.
//!
//! [`Gateway`] is all of its interface. Inside, a request flows one way: `routes` parses it,
//! `routing` picks a backend, `forward` runs its calls and retries them, and each `exchange`
//! sends one call and leaves a record. Whatever is counted is released by a guard, so dropping a
//! request's future is all that cancelling it takes.

mod auth;
mod budget;
mod capture;
mod client;
mod exchange;
mod forward;
mod health;
mod job;
mod journal;
mod ledger;
mod metrics;
mod mirror;
mod node;
mod pool;
mod routes;
mod routing;
mod server;
mod socket;
mod state;
mod stats;
mod status;
mod tls;
mod ui;

use std::net::SocketAddr;
use std::sync::Arc;

use paceline_catalog::{Catalog, SetupError};
use tokio::net::TcpListener;

use state::Shared;

/// A running gateway. Dropping it cuts every connection; [`Gateway::stop`] also flushes the logs.
pub struct Gateway {
    shared: Arc<Shared>,
    address: SocketAddr,
}

impl Gateway {
    /// Serves on `listener`, whether or not the backends are up.
    pub fn start(catalog: Catalog, listener: TcpListener) -> Result<Self, SetupError> {
        let address = listener.local_addr().map_err(|error| catalog.config.error("listen", error))?;
        if !address.ip().is_loopback() && catalog.config.api_keys.is_empty() {
            tracing::warn!(
                "listening on {address}, beyond loopback, with no `api_keys`: anyone who can reach it can \
                 use the engines"
            );
        }
        let shared = Shared::new(catalog)?;
        shared.connections.spawn(server::accept(shared.clone(), listener));
        Ok(Self { shared, address })
    }

    /// Finds what [`Gateway::start`] would refuse, and writes nothing.
    pub fn check(catalog: &Catalog) -> Result<(), SetupError> {
        state::check(&catalog.config)
    }

    pub fn url(&self) -> String {
        let scheme = if self.shared.setup().tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// New requests use `catalog`; those under way finish as they began. On an error nothing changes.
    pub fn reload(&self, catalog: Catalog) -> Result<(), SetupError> {
        self.shared.reload(catalog)
    }

    /// Stops accepting, and waits for the requests under way, for at most `timeouts.drain`.
    pub async fn drain(&self) {
        self.shared.draining.cancel();
        self.shared.connections.close();
        let _ = tokio::time::timeout(
            self.shared.setup().catalog.config.timeouts.drain,
            self.shared.connections.wait(),
        )
        .await;
    }

    /// Cancels what is still under way, and writes out its records.
    pub async fn stop(self) {
        let shared = self.shared.clone();
        drop(self);
        for tasks in [&shared.connections, &shared.background] {
            tasks.close();
            tasks.wait().await;
        }
        shared.request_log.flush().await;
        shared.capture.flush().await;
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.shared.draining.cancel();
        self.shared.stopping.cancel();
    }
}
