//! A session that is ready to start, and the building of its turns off the timed path.

use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use paceline_run::BenchError;
use paceline_workload::{Link, Place, Session, Turn};
use rand::Rng;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::measurement::Measurement;
use super::prepared::Prepared;
use super::send::Cancel;

/// Past this, a session's turns are each built while the one before is under way.
const BYTES_BUILT_AHEAD: usize = 128 << 10;

/// Half of the cores are left to read replies on time.
static BUILDERS: LazyLock<Semaphore> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Semaphore::new(cores.div_ceil(2))
});

pub(super) struct Ready {
    pub(super) plan: SessionPlan,
    /// From the plan's first turn on.
    pub(super) turns: Vec<(Link, Pending)>,
}

/// Turns are named by their position in the whole session.
#[derive(Clone)]
pub(super) struct SessionPlan {
    pub(super) place: Place,
    pub(super) id: Option<u64>,
    pub(super) has_turns: bool,
    pub(super) first: usize,
    pub(super) counted: Range<usize>,
    /// Whether it only fills the cache.
    pub(super) primes: bool,
    pub(super) cancel: Cancel,
    /// Its user's pause afterwards.
    pub(super) rest: Duration,
}

pub(super) enum Pending {
    Built(Box<Prepared>),
    Drafted(Turn),
}

impl SessionPlan {
    /// To send all of a session.
    pub(super) fn new(measurement: &Measurement, place: Place, session: &Session) -> Self {
        let is_counted = matches!(place, Place::Counted(_));
        Self {
            place,
            id: session.id,
            has_turns: session.turns.len() > 1,
            first: 0,
            counted: 0..if is_counted { session.turns.len() } else { 0 },
            primes: false,
            cancel: planned_cancel(measurement, place),
            rest: measurement.rest,
        }
    }
}

impl Ready {
    /// Call it on a thread that may block.
    pub(super) async fn build(
        measurement: &Measurement,
        plan: SessionPlan,
        turns: Vec<Turn>,
    ) -> Result<Self, BenchError> {
        let mut ready = Self {
            plan,
            turns: Vec::new(),
        };
        let mut bytes = 0;
        for turn in turns {
            let link = turn.link.clone();
            let pending = if bytes < BYTES_BUILT_AHEAD {
                let prepared = Prepared::new(measurement, turn, ready.plan.id).await?;
                bytes += prepared.body_bytes();
                Pending::Built(prepared.into())
            } else {
                Pending::Drafted(turn)
            };
            ready.turns.push((link, pending));
        }
        Ok(ready)
    }

    pub(super) fn bytes(&self) -> usize {
        let of_turn = |(_, pending): &(Link, Pending)| match pending {
            Pending::Built(prepared) => prepared.body_bytes(),
            Pending::Drafted(turn) => size_of_val(turn),
        };
        self.turns.iter().map(of_turn).sum()
    }
}

impl Pending {
    pub(super) async fn finish(
        self,
        measurement: &Arc<Measurement>,
        session: Option<u64>,
    ) -> Result<Box<Prepared>, BenchError> {
        let turn = match self {
            Self::Built(prepared) => return Ok(prepared),
            Self::Drafted(turn) => turn,
        };
        let measurement = measurement.clone();
        aside(async move {
            Prepared::new(&measurement, turn, session)
                .await
                .map(Box::new)
        })
        .await
    }
}

/// Does work that takes milliseconds on a thread of its own.
pub(super) async fn aside<T: Send + 'static>(
    work: impl Future<Output = Result<T, BenchError>> + Send + 'static,
) -> Result<T, BenchError> {
    let _builder = BUILDERS.acquire().await;
    let done = tokio::task::spawn_blocking(|| Handle::current().block_on(work)).await;
    done.map_err(|panic| BenchError::Failed(panic.to_string()))?
}

/// Whether this session is among those that the profile abandons, and when.
fn planned_cancel(measurement: &Measurement, place: Place) -> Cancel {
    let seed = match place {
        Place::Counted(number) => measurement.seeds.prompts.with("cancel", number),
        Place::Uncounted(number) => measurement.seeds.prompts.with("cancel uncounted", number),
    };
    if !seed.rng().random_bool(measurement.spec.cancel) {
        return Cancel::Never;
    }
    measurement
        .spec
        .cancel_after
        .map_or(Cancel::AtFirstToken, Cancel::After)
}
