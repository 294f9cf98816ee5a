//! One client request, as its attempts, mirrors and capture share it.

use std::sync::Arc;
use std::time::Instant;

use http::HeaderValue;
use jiff::Timestamp;
use paceline_catalog::Config;
use paceline_protocol::{Reply, Request};

use crate::budget::Held;
use crate::state::{Setup, Shared};

/// The only headers of a client's that reach an engine, beside its request id.
pub(crate) const CARRIED_HEADERS: [&str; 4] =
    ["traceparent", "tracestate", "anthropic-version", "anthropic-beta"];
/// These go only to a backend with `forward_client_key`.
pub(crate) const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

pub(crate) struct Job {
    pub(crate) shared: Arc<Shared>,
    pub(crate) setup: Arc<Setup>,
    pub(crate) id: String,
    pub(crate) request_id: String,
    pub(crate) model: String,
    pub(crate) request: Request,
    pub(crate) reply: Reply,
    pub(crate) headers: Vec<(&'static str, HeaderValue)>,
    pub(crate) is_pinned: bool,
    pub(crate) received: Instant,
    pub(crate) received_at: Timestamp,
    pub(crate) body_size: usize,
    pub(crate) _body_bytes: Held,
}

impl Job {
    pub(crate) fn config(&self) -> &Config {
        &self.setup.catalog.config
    }
}
