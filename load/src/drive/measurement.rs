//! What one backend is asked to do in one round, and what comes of it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use paceline_catalog::Config;
use paceline_launch::RunningEngine;
use paceline_protocol::Record;
use paceline_run::BenchError;
use paceline_run::profile::{LoadSpec, Step, users};
use paceline_run::store::{EngineLoad, Resources, Shard, Window};
use paceline_workload::{Place, RoundSeeds, Session, Workload};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::client::BackendClient;
use super::failures::FailureStreak;
use super::ideal_cache::IdealCache;

/// Takes each record, whether it is counted, and the window as far as that is known.
pub(super) type Sink =
    dyn Fn(&Record, bool, Option<Window>) -> Result<(), BenchError> + Send + Sync;

pub(super) struct Measurement {
    pub(super) client: Arc<BackendClient>,
    pub(super) workload: Arc<Workload>,
    pub(super) config: Arc<Config>,
    pub(super) spec: LoadSpec,
    pub(super) load: Step,
    pub(super) round: u32,
    pub(super) shard: Shard,
    pub(super) starts_at: Option<Timestamp>,
    pub(super) seeds: RoundSeeds,
    /// Of its sessions, or in a window of its turns.
    pub(super) count: Option<u64>,
    pub(super) purpose: Purpose,
    /// A user's pause after a session.
    pub(super) rest: Duration,
    /// If we started the engine.
    pub(super) process: Option<RunningEngine>,
    /// Opens the id of each record.
    pub(super) label: String,
    pub(super) sink: Arc<Sink>,
    pub(super) ideal_cache: Mutex<IdealCache>,
    pub(super) streak: Arc<Mutex<FailureStreak>>,
    /// This measurement's own; cancelled on Ctrl-C, and when it cannot go on.
    pub(super) stop: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Measure,
    /// Nothing is counted, and the first sign of a failing backend ends it.
    WarmUp {
        /// Only a session's first turn is sent, for at most this many tokens.
        longest_output: Option<u32>,
    },
}

pub(super) struct Finished {
    pub(super) started_at: Timestamp,
    pub(super) engine: Option<EngineLoad>,
    pub(super) window: Option<Window>,
    pub(super) resources: Resources,
}

/// Why a measurement ended early.
pub(super) enum Halt {
    /// The other backends can go on.
    BackendFailing,
    Run(BenchError),
}

impl<E: Into<BenchError>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Run(error.into())
    }
}

impl Measurement {
    pub(super) fn session(&self, place: Place) -> Result<Session, BenchError> {
        self.workload
            .session(self.seeds, place, self.client.form(), self.load)
    }

    /// Whether this session is ours to send. Each round, and each pass through a looped trace, takes
    /// another replica's share, so that no row is always left out.
    pub(super) fn sends(&self, seq: u64) -> bool {
        let rows = self.load.replay.and(self.workload.row_count());
        let place = rows.map_or(seq, |rows| seq % rows + seq / rows);
        let is_this_replicas = (place + u64::from(self.round)).is_multiple_of(self.load.stride());
        is_this_replicas && self.shard.sends(seq, self.load)
    }

    pub(super) fn is_windowed(&self) -> bool {
        self.spec.is_windowed(self.load)
    }

    pub(super) fn starts_in(&self) -> Duration {
        self.starts_at
            .and_then(|at| at.duration_since(Timestamp::now()).try_into().ok())
            .unwrap_or_default()
    }

    /// Ends early if the measurement is stopped.
    pub(super) async fn pause(&self, length: Duration) {
        self.stop
            .run_until_cancelled(tokio::time::sleep(length))
            .await;
    }

    pub(super) fn is_steady(&self) -> bool {
        self.spec.is_steady(self.load)
    }

    /// This shard's users, in a closed loop.
    pub(super) fn own_users(&self) -> Option<usize> {
        users(&self.load).map(|all| self.shard.streams(all))
    }
}
