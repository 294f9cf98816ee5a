//! Builds conversations ahead of time, on a thread of its own, so that none is built on the timed path.

use std::sync::Arc;

use paceline_run::BenchError;
use paceline_workload::{Conversation, Place, Turn};
use rand::Rng;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::contender::Prepared;
use super::send::Cancel;
use super::trial::{Purpose, Trial};

/// Conversations are built ahead until they fill this.
const LOOKAHEAD_BYTES: usize = 16 << 20;

pub(super) struct Ready {
    pub(super) place: Place,
    pub(super) turns: Vec<Prepared>,
    pub(super) cancel: Cancel,
    /// Its user's pause afterwards.
    pub(super) rest: std::time::Duration,
}

pub(super) struct Supply(
    mpsc::UnboundedReceiver<Result<(Ready, OwnedSemaphorePermit), BenchError>>,
);

impl Supply {
    /// The conversations that this shard counts.
    pub(super) async fn counted(trial: &Arc<Trial>) -> Self {
        let shard = trial.shard;
        let load = trial.load;
        let purpose = trial.purpose;
        let place = if purpose == Purpose::Measure {
            Place::Counted
        } else {
            Place::Uncounted
        };
        let own =
            (0..trial.conversations.unwrap_or(u64::MAX)).filter(move |&seq| shard.sends(seq, load));
        Self::start(trial.clone(), own.map(place), 1000).await
    }

    /// Those that bring a steady load up and keep it there, without end.
    pub(super) async fn uncounted(trial: &Arc<Trial>) -> Self {
        let count = if trial.is_steady() { u64::MAX } else { 0 };
        let own = (trial.shard.index.into()..count).step_by(trial.shard.count.get() as usize);
        Self::start(
            trial.clone(),
            own.map(Place::Uncounted),
            3 * trial.own_users().unwrap_or(0) + 32,
        )
        .await
    }

    /// Returns when `most_ahead` are built, or all, or as many as fit.
    async fn start(
        trial: Arc<Trial>,
        places: impl Iterator<Item = Place> + Send + 'static,
        most_ahead: usize,
    ) -> Self {
        let (built, supply) = mpsc::unbounded_channel();
        let (filling, is_filled) = oneshot::channel::<()>();
        let building = async move {
            let room = Arc::new(Semaphore::new(LOOKAHEAD_BYTES));
            let mut filling = Some(filling);
            for place in places {
                let ready = prepare(&trial, place).await;
                let calls = ready
                    .iter()
                    .flat_map(|ready| &ready.turns)
                    .flat_map(|turn| turn.calls.iter().flatten());
                let cost = calls
                    .map(|call| call.body.len())
                    .sum::<usize>()
                    .clamp(LOOKAHEAD_BYTES.div_ceil(most_ahead), LOOKAHEAD_BYTES);
                if room.available_permits() < cost {
                    filling.take();
                }
                let space = tokio::select! {
                    Ok(space) = room.clone().acquire_many_owned(cost as u32) => space,
                    () = built.closed() => return,
                };
                if trial.stop.is_cancelled()
                    || built.send(ready.map(|ready| (ready, space))).is_err()
                {
                    return;
                }
            }
        };
        tokio::task::spawn_blocking(|| Handle::current().block_on(building));
        // Its sender is only ever dropped.
        let _ = is_filled.await;
        Self(supply)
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

async fn prepare(trial: &Trial, place: Place) -> Result<Ready, BenchError> {
    let Conversation {
        mut turns,
        cache_scopes,
    } = trial.workload.conversation(
        trial.seeds,
        place,
        trial.contender.form(),
        trial.load.shape,
    )?;
    let mut rest = trial.rest;
    match (
        trial.purpose,
        place,
        paceline_run::profile::users(&trial.load),
    ) {
        (
            Purpose::WarmUp {
                longest_output: Some(longest),
            },
            ..,
        ) => {
            turns.truncate(1);
            turns[0].output_tokens = turns[0].output_tokens.min(longest);
        }
        // Users who began together would stay in step, so each one's first conversation is cut elsewhere.
        (Purpose::Measure, Place::Uncounted(user), Some(users)) if user < users as u64 => {
            let share = (user + 1) as f64 / users as f64;
            cut_short(&mut turns, share);
            rest = rest.mul_f64(share);
        }
        _ => {}
    }
    let mut prepared = Vec::new();
    for (turn, cache) in turns.into_iter().zip(cache_scopes) {
        prepared.push(
            trial
                .contender
                .prepare(turn, &trial.workload.spec, cache)
                .await,
        );
    }
    let dice = match place {
        Place::Counted(seq) => trial.seeds.prompts.with("cancel", seq),
        Place::Uncounted(number) => trial.seeds.prompts.with("cancel uncounted", number),
    };
    let cancel = match dice.rng().random_bool(trial.spec.cancel) {
        true => trial
            .spec
            .cancel_after
            .map_or(Cancel::AtFirstToken, Cancel::After),
        false => Cancel::Never,
    };
    Ok(Ready {
        place,
        turns: prepared,
        cancel,
        rest,
    })
}

/// Keeps the first `share` of a conversation.
fn cut_short(turns: &mut Vec<Turn>, share: f64) {
    let length = share * turns.len() as f64;
    turns.truncate(length.ceil() as usize);
    let of_last = length + 1.0 - length.ceil();
    turns.last_mut().into_iter().for_each(|last| {
        last.output_tokens = (f64::from(last.output_tokens) * of_last).ceil() as u32;
    });
}
