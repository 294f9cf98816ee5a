//! The pingora gateway: one OpenAI API in front of every backend in a catalog, timed throughout.
//!
//! [`Gateway`] is all of its interface. Inside, a request flows one way: `http` parses it,
//! `route` picks a backend, `forward` runs its calls and retries them, and `observe` keeps a record
//! of each. Whatever is counted is released by a guard, so dropping a
//! request's future is all that cancelling it takes.

mod budget;
mod client;
mod forward;
mod http;
mod observe;
mod route;

use std::net::SocketAddr;
use std::sync::Arc;

use paceline_catalog::{Catalog, SetupError};
use tokio::net::TcpListener;

use crate::http::State;

/// A running gateway. Dropping it cuts every connection; [`Gateway::stop`] also flushes the logs.
pub struct Gateway {
    state: Arc<State>,
    address: SocketAddr,
}

impl Gateway {
    /// Serves on `listener`, whether or not the backends are up.
    pub fn start(catalog: Catalog, listener: TcpListener) -> Result<Self, SetupError> {
        let address = listener
            .local_addr()
            .map_err(|error| catalog.config.error("listen", error))?;
        if !address.ip().is_loopback() && catalog.config.api_keys.is_empty() {
            tracing::warn!(
                "listening on {address}, beyond loopback, with no `api_keys`: anyone who can reach it can \
                 use the engines"
            );
        }
        let state = State::new(catalog)?;
        state
            .connections
            .spawn(http::accept(state.clone(), listener));
        Ok(Self { state, address })
    }

    /// Finds what [`Gateway::start`] would refuse, and writes nothing.
    pub fn check(catalog: &Catalog) -> Result<(), SetupError> {
        http::check(&catalog.config)
    }

    pub fn url(&self) -> String {
        let scheme = if self.state.active().tls.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{}", self.address)
    }

    /// New requests use `catalog`; those under way finish as they began. On an error nothing changes.
    pub fn reload(&self, catalog: Catalog) -> Result<(), SetupError> {
        self.state.reload(catalog)
    }

    /// Stops accepting, and waits for the requests under way, for at most `timeouts.drain`.
    pub async fn drain(&self) {
        self.state.draining.cancel();
        self.state.connections.close();
        let _ = tokio::time::timeout(
            self.state.active().config().timeouts.drain,
            self.state.connections.wait(),
        )
        .await;
    }

    /// Cancels what is still under way, writes out its records, and stops the engines that it started.
    pub async fn stop(self) {
        let state = self.state.clone();
        drop(self);
        for tasks in [&state.connections, &state.shared.background] {
            tasks.close();
            tasks.wait().await;
        }
        state.shared.request_log.flush().await;
        state.shared.capture.flush().await;
        state.active().fleet.groups.close().await;
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.state.draining.cancel();
        self.state.shared.stopping.cancel();
    }
}
