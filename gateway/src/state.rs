//! What lasts as long as the gateway, and what a reload replaces.

use std::collections::HashMap;
use std::hash::RandomState;
use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use paceline_catalog::{Catalog, Config, SetupError};
use parking_lot::Mutex;
use pingora_core::connectors::TransportConnector;
use pingora_core::listeners::tls::Acceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::Keys;
use crate::budget::Budget;
use crate::journal::{Destination, Journal};
use crate::metrics::Metrics;
use crate::node::Node;
use crate::{health, tls};

pub(crate) struct Shared {
    setup: ArcSwap<Setup>,
    pub(crate) metrics: Metrics,
    pub(crate) buffered_bytes: Budget,
    pub(crate) request_log: Journal,
    pub(crate) capture: Journal,
    /// Keyed at random, so that captured hashes cannot be matched against guessed text.
    pub(crate) capture_hasher: RandomState,
    pub(crate) draining: CancellationToken,
    pub(crate) stopping: CancellationToken,
    pub(crate) connections: TaskTracker,
    /// Mirrors, captures and health checks: a drain does not wait for them.
    pub(crate) background: TaskTracker,
}

/// One config, ready for use. A request keeps the one that it began with.
pub(crate) struct Setup {
    pub(crate) catalog: Catalog,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) keys: Keys,
    pub(crate) tls: Option<Acceptor>,
    pub(crate) connector: TransportConnector,
    /// Requests routed so far, per model, for the policies that take turns.
    pub(crate) turns: Mutex<HashMap<String, u64>>,
    pub(crate) retired: CancellationToken,
}

impl Shared {
    pub(crate) fn new(catalog: Catalog) -> Result<Arc<Self>, SetupError> {
        let (metrics, stopping) = (Metrics::new(), CancellationToken::new());
        let setup = Setup::new(catalog, None, &stopping)?;
        let files = open_files(&setup.catalog.config)?;
        let shared = Arc::new(Self {
            setup: ArcSwap::from_pointee(setup),
            request_log: Journal::start(metrics.dropped_lines("request_log")),
            capture: Journal::start(metrics.dropped_lines("capture")),
            metrics,
            buffered_bytes: Budget::default(),
            capture_hasher: RandomState::new(),
            draining: CancellationToken::new(),
            stopping,
            connections: TaskTracker::new(),
            background: TaskTracker::new(),
        });
        shared.activate(files);
        Ok(shared)
    }

    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.setup.load_full()
    }

    pub(crate) fn reload(self: &Arc<Self>, catalog: Catalog) -> Result<(), SetupError> {
        let old = self.setup();
        if catalog.config.listen != old.catalog.config.listen {
            tracing::warn!("`listen` has changed, which takes a restart");
        }
        let setup = Setup::new(catalog, Some(&old), &self.stopping)?;
        let files = open_files(&setup.catalog.config)?;
        old.retired.cancel();
        self.setup.store(Arc::new(setup));
        self.activate(files);
        Ok(())
    }

    /// Runs `task` beside the requests, until the gateway stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.background.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    fn activate(self: &Arc<Self>, [request_log, capture]: [Option<Destination>; 2]) {
        self.request_log.switch_to(request_log);
        self.capture.switch_to(capture);
        let setup = self.setup();
        for node in &setup.nodes {
            let watching = health::watch(self.clone(), node.clone(), setup.catalog.config.health);
            self.background.spawn(setup.retired.clone().run_until_cancelled_owned(watching));
        }
    }
}

impl Setup {
    fn new(catalog: Catalog, old: Option<&Self>, stopping: &CancellationToken) -> Result<Self, SetupError> {
        let config = &catalog.config;
        let nodes = catalog.backends.iter().map(|backend| {
            let earlier = old.and_then(|old| {
                old.named(&backend.name).iter().find(|node| node.backend.link.base() == backend.link.base())
            });
            Arc::new(Node::new(backend.clone(), earlier.map(Arc::as_ref)))
        });
        Ok(Self {
            nodes: nodes.collect(),
            keys: Keys::new(&config.api_keys, old.map(|old| &old.keys)),
            tls: tls::acceptor(config)?,
            connector: tls::connector(config)?,
            turns: Mutex::default(),
            retired: stopping.child_token(),
            catalog,
        })
    }

    /// The engines of each backend.
    pub(crate) fn backends(&self) -> impl Iterator<Item = &[Arc<Node>]> {
        self.nodes.chunk_by(|a, b| a.name() == b.name())
    }

    /// Empty if there is no such backend.
    pub(crate) fn named(&self, name: &str) -> &[Arc<Node>] {
        self.backends().find(|nodes| nodes[0].name() == name).unwrap_or_default()
    }
}

fn file_paths(config: &Config) -> [(&'static str, Option<&Path>); 2] {
    let capture = config.capture.as_ref().map(|capture| capture.path.as_path());
    [("request_log", config.request_log.as_deref()), ("capture.path", capture)]
}

fn open_files(config: &Config) -> Result<[Option<Destination>; 2], SetupError> {
    let [request_log, capture] = file_paths(config).map(|(key, path)| {
        let open = |path| {
            Destination::open(path, &config.limits)
                .map_err(|error| config.error(key, format!("{}: {error}", Path::display(path))))
        };
        path.map(open).transpose()
    });
    Ok([request_log?, capture?])
}

pub(crate) fn check(config: &Config) -> Result<(), SetupError> {
    for (key, path) in file_paths(config) {
        if let Some(folder) =
            path.and_then(Path::parent).filter(|folder| !Path::new(".").join(folder).is_dir())
        {
            return Err(config.error(key, format!("there is no folder {}", folder.display())));
        }
    }
    tls::acceptor(config).and(tls::connector(config)).map(drop)
}
