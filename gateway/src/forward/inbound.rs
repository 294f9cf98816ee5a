//! One client request, as its attempts, mirrors and capture share it.

use std::hash::RandomState;
use std::sync::Arc;
use std::time::Instant;

use http::HeaderValue;
use jiff::Timestamp;
use paceline_catalog::Config;
use paceline_protocol::{Reply, Request, SESSION_HEADERS};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::verbatim::{StoredResponses, Verbatim};
use crate::budget::{Budget, Reservation};
use crate::observe::{Journal, Metrics};
use crate::route::{Fleet, Node};

/// The only headers of a client's that reach an engine, beside its request id.
pub(crate) const CARRIED_HEADERS: [&str; 7] = [
    "via",
    "traceparent",
    "tracestate",
    "anthropic-version",
    "anthropic-beta",
    SESSION_HEADERS[0],
    SESSION_HEADERS[1],
];
/// Where clients name their session: the usual header, Claude Code's, and the two spellings of Codex's.
pub(crate) const SESSION_NAMES: [&str; 4] = [
    SESSION_HEADERS[0],
    "x-claude-code-session-id",
    "session-id",
    "session_id",
];
/// These go only to a backend with `forward_client_key`.
pub(crate) const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

/// What every request uses, and lasts as long as the gateway.
pub(crate) struct Shared {
    /// Goes into `Via`, so that a request which comes round again is known.
    pub(crate) name: String,
    pub(crate) stored_responses: StoredResponses,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) buffered_bytes: Budget,
    pub(crate) request_log: Journal,
    pub(crate) capture: Journal,
    /// Keyed at random, so that captured hashes cannot be matched against guessed text.
    pub(super) capture_hasher: RandomState,
    pub(crate) stopping: CancellationToken,
    /// Mirrors, captures and health checks: a drain does not wait for them.
    pub(crate) background: TaskTracker,
}

impl Shared {
    pub(crate) fn new(stopping: CancellationToken) -> Self {
        let metrics = Arc::new(Metrics::new());
        Self {
            request_log: Journal::start(metrics.dropped_lines("request_log")),
            capture: Journal::start(metrics.dropped_lines("capture")),
            metrics,
            name: format!("paceline-{:012x}", rand::random::<u64>() >> 16),
            stored_responses: StoredResponses::default(),
            buffered_bytes: Budget::default(),
            capture_hasher: RandomState::new(),
            stopping,
            background: TaskTracker::new(),
        }
    }

    /// Runs `task` beside the requests, until the gateway stops.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.background
            .spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }
}

pub(crate) struct Inbound {
    pub(crate) shared: Arc<Shared>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) id: String,
    pub(crate) request_id: String,
    pub(crate) model: String,
    pub(crate) request: Request,
    pub(crate) verbatim: Option<Verbatim>,
    /// The name of the client's key.
    pub(crate) key: Option<String>,
    /// A hash of the name that the client gave its session.
    pub(crate) session: Option<u64>,
    /// Whether it is about a stored response, which a backend may just not have.
    pub(crate) seeks_stored: bool,
    pub(crate) reply: Reply,
    pub(crate) headers: Vec<(&'static str, HeaderValue)>,
    pub(crate) is_pinned: bool,
    pub(crate) received: Instant,
    pub(crate) received_at: Timestamp,
    pub(crate) body_size: usize,
    pub(crate) _body_bytes: Reservation,
}

impl Inbound {
    pub(crate) fn config(&self) -> &Config {
        &self.fleet.catalog.config
    }
}

/// Events on their way from the calls to the client.
pub(crate) type Outbox = Mutex<Outgoing>;

#[derive(Default)]
pub(crate) struct Outgoing {
    pub(super) events: String,
    /// In their place, for a reply that goes on as it comes.
    pub(super) bytes: Vec<u8>,
    pub(super) content_type: Option<String>,
}

impl Outgoing {
    pub(super) fn as_bytes(&self) -> &[u8] {
        if self.bytes.is_empty() {
            self.events.as_bytes()
        } else {
            &self.bytes
        }
    }

    pub(super) fn clear(&mut self) {
        self.events.clear();
        self.bytes.clear();
    }
}

/// One backend's try at an inbound request.
pub(crate) struct Attempt<'a> {
    pub(crate) inbound: &'a Inbound,
    pub(crate) node: &'a Node,
    /// How many tries failed before this one.
    pub(crate) retry: u32,
    pub(crate) is_mirror: bool,
    /// What its times count from: a backend does not answer for the tries before its own.
    pub(crate) began: Instant,
}
