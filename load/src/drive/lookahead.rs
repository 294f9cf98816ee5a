//! Builds sessions ahead of time, on a thread of its own, so that none is built on the timed path.

use std::sync::Arc;

use paceline_run::BenchError;
use paceline_run::profile::users;
use paceline_workload::{Place, Turn};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::measurement::{Measurement, Purpose};
use super::ready::{Ready, SessionPlan};

/// Sessions are built ahead until they fill this.
const LOOKAHEAD_BYTES: usize = 16 << 20;
/// A trace's session may have hundreds, and a few spread the users as well.
const MOST_LEAD_IN_TURNS: usize = 2;

/// A queue of built sessions. Each holds its share of the queue's room until it is taken.
pub(super) struct Lookahead(
    mpsc::UnboundedReceiver<Result<(Ready, OwnedSemaphorePermit), BenchError>>,
);

impl Lookahead {
    /// The sessions that this shard counts.
    pub(super) async fn counted(measurement: &Arc<Measurement>) -> Self {
        let owner = measurement.clone();
        let purpose = measurement.purpose;
        let place = if purpose == Purpose::Measure {
            Place::Counted
        } else {
            Place::Uncounted
        };
        let own = (0..measurement.count.unwrap_or(u64::MAX)).filter(move |&seq| owner.sends(seq));
        Self::start(measurement.clone(), own.map(place), 1000).await
    }

    /// Those that bring a steady load up and keep it there, without end.
    pub(super) async fn uncounted(measurement: &Arc<Measurement>) -> Self {
        let count = if measurement.is_steady() { u64::MAX } else { 0 };
        let own =
            (measurement.shard.index.into()..count).step_by(measurement.shard.count.get() as usize);
        Self::start(
            measurement.clone(),
            own.map(Place::Uncounted),
            3 * measurement.own_users().unwrap_or(0) + 32,
        )
        .await
    }

    /// Returns when `most_ahead` are built, or all, or as many as fit.
    async fn start(
        measurement: Arc<Measurement>,
        places: impl Iterator<Item = Place> + Send + 'static,
        most_ahead: usize,
    ) -> Self {
        let (built, lookahead) = mpsc::unbounded_channel();
        let (filling, is_filled) = oneshot::channel::<()>();
        let building = async move {
            let room = Arc::new(Semaphore::new(LOOKAHEAD_BYTES));
            let mut filling = Some(filling);
            for place in places {
                let ready = prepare(&measurement, place).await;
                let bytes = ready.as_ref().map_or(0, Ready::bytes);
                let cost = bytes.clamp(LOOKAHEAD_BYTES.div_ceil(most_ahead), LOOKAHEAD_BYTES);
                if room.available_permits() < cost {
                    filling.take();
                }

                let space = tokio::select! {
                    Ok(space) = room.clone().acquire_many_owned(cost as u32) => space,
                    () = built.closed() => return,
                };
                if measurement.stop.is_cancelled()
                    || built.send(ready.map(|ready| (ready, space))).is_err()
                {
                    return;
                }
            }
        };

        tokio::task::spawn_blocking(|| Handle::current().block_on(building));
        // Its sender is only ever dropped.
        let _ = is_filled.await;
        Self(lookahead)
    }

    /// Blocks if the builder has fallen behind.
    pub(super) fn next(&mut self) -> Result<Option<Ready>, BenchError> {
        Ok(self
            .0
            .blocking_recv()
            .transpose()?
            .map(|(ready, _space)| ready))
    }
}

async fn prepare(measurement: &Measurement, place: Place) -> Result<Ready, BenchError> {
    let mut session = measurement.session(place)?;
    let is_long = measurement.workload.has_recorded_sessions;
    let mut rest = measurement.rest;
    let turns = &mut session.turns;
    match (measurement.purpose, staggered_share(measurement, place)) {
        (
            Purpose::WarmUp {
                longest_output: Some(longest),
            },
            _,
        ) => {
            turns.truncate(1);
            turns[0].output_tokens = turns[0].output_tokens.min(longest);
        }
        (Purpose::WarmUp { .. }, _) if is_long => turns.truncate(1),
        (_, Some(share)) => {
            if is_long {
                turns.truncate(MOST_LEAD_IN_TURNS);
            }
            cut_short(turns, share);
            rest = rest.mul_f64(share);
        }
        (_, None) => {}
    }

    let plan = SessionPlan {
        rest,
        ..SessionPlan::new(measurement, place, &session)
    };
    Ready::build(measurement, plan, session.turns).await
}

/// Users who began together would stay in step, so each one's first session is cut to another
/// share of its length. `None` for all other sessions.
fn staggered_share(measurement: &Measurement, place: Place) -> Option<f64> {
    let Place::Uncounted(user) = place else {
        return None;
    };
    let users = users(&measurement.load)? as u64;
    let is_first = measurement.purpose == Purpose::Measure && user < users;
    is_first.then(|| (user + 1) as f64 / users as f64)
}

/// Keeps the first `share` of a session.
fn cut_short(turns: &mut Vec<Turn>, share: f64) {
    let length = share * turns.len() as f64;
    turns.truncate(length.ceil() as usize);
    let of_last = length + 1.0 - length.ceil();
    if let Some(last) = turns.last_mut() {
        last.output_tokens = (f64::from(last.output_tokens) * of_last).ceil() as u32;
    }
}
