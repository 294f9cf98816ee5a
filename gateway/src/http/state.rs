//! What lasts as long as the gateway, and what a reload replaces.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use paceline_catalog::{Catalog, Config, SetupError};
use pingora_core::listeners::tls::Acceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::auth::Keys;
use super::tls;
use crate::forward::Shared;
use crate::observe::Destination;
use crate::route::{self, Fleet};

pub(crate) struct State {
    active: ArcSwap<ActiveConfig>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) draining: CancellationToken,
    pub(crate) connections: TaskTracker,
}

/// One config, ready for use. A request keeps the one that it began with.
pub(crate) struct ActiveConfig {
    pub(crate) fleet: Arc<Fleet>,
    pub(super) keys: Keys,
    pub(crate) tls: Option<Acceptor>,
    retired: CancellationToken,
}

impl State {
    pub(crate) fn new(catalog: Catalog) -> Result<Arc<Self>, SetupError> {
        let stopping = CancellationToken::new();
        let active = ActiveConfig::new(catalog, None, &stopping)?;
        let files = open_files(active.config())?;
        let state = Arc::new(Self {
            active: ArcSwap::from_pointee(active),
            shared: Arc::new(Shared::new(stopping)),
            draining: CancellationToken::new(),
            connections: TaskTracker::new(),
        });
        state.activate(files);
        Ok(state)
    }

    pub(crate) fn active(&self) -> Arc<ActiveConfig> {
        self.active.load_full()
    }

    pub(crate) fn reload(&self, catalog: Catalog) -> Result<(), SetupError> {
        let old = self.active();
        if catalog.config.listen != old.config().listen {
            tracing::warn!("`listen` has changed, which takes a restart");
        }
        let active = ActiveConfig::new(catalog, Some(&old), &self.shared.stopping)?;
        let files = open_files(active.config())?;
        old.retired.cancel();
        old.fleet.groups.make_way_for(&active.fleet.groups);
        self.active.store(Arc::new(active));
        self.activate(files);
        Ok(())
    }

    fn activate(&self, [request_log, capture]: [Option<Destination>; 2]) {
        let shared = &self.shared;
        let active = self.active();
        shared.request_log.switch_to(request_log);
        shared.capture.switch_to(capture);
        active.fleet.groups.activate();
        for node in &active.fleet.nodes {
            node.apply_cap();
            let watching = route::watch(shared.metrics.clone(), node.clone(), active.fleet.clone());
            shared
                .background
                .spawn(active.retired.clone().run_until_cancelled_owned(watching));
        }
    }
}

impl ActiveConfig {
    fn new(
        catalog: Catalog,
        old: Option<&Self>,
        stopping: &CancellationToken,
    ) -> Result<Self, SetupError> {
        let config = &catalog.config;
        let connector = tls::connector(&catalog.config)?;
        Ok(Self {
            keys: Keys::new(&config.api_keys, old.map(|old| &old.keys)),
            tls: tls::acceptor(config)?,
            retired: stopping.child_token(),
            fleet: Arc::new(Fleet::new(catalog, connector, old.map(|old| &*old.fleet))),
        })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.fleet.catalog.config
    }
}

fn file_paths(config: &Config) -> [(&'static str, Option<&Path>); 2] {
    let capture = config
        .capture
        .as_ref()
        .map(|capture| capture.path.as_path());
    [
        ("request_log", config.request_log.as_deref()),
        ("capture.path", capture),
    ]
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
        if let Some(folder) = path
            .and_then(Path::parent)
            .filter(|folder| !Path::new(".").join(folder).is_dir())
        {
            return Err(config.error(key, format!("there is no folder {}", folder.display())));
        }
    }
    tls::acceptor(config).and(tls::connector(config)).map(drop)
}
