//! Measures a window of long sessions, or prompts at a depth.
//!
//! Each user has sessions of its own, and joins the first midway, with its history cached beforehand.
//! So every backend gets the same turns from each user, in the same order.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use paceline_run::BenchError;
use paceline_run::store::Shard;
use paceline_workload::{Place, Seed, Session};
use rand::Rng;

use super::measurement::{Halt, Measurement};
use super::ready::{Ready, SessionPlan, aside};
use super::send::Cancel;
use super::sender::Sender;
use super::session;

/// Where a user stands in its sessions.
#[derive(Clone, Copy)]
struct User {
    /// The number of its next session.
    seq: u64,
    /// Its turns that are still to be counted.
    quota: u64,
}

pub(super) struct Seated {
    user: User,
    session: Ready,
    quota: u64,
}

/// Readies each of this shard's users, and has the engine cache their histories.
pub(super) async fn seat_users(measurement: &Arc<Measurement>) -> Result<Vec<Seated>, Halt> {
    let own = (0..user_count(measurement))
        .filter(|&number| measurement.shard.sends(number, measurement.load));
    let sender = Arc::new(Sender::begin(measurement.clone()));
    let seating = own.map(async |number| {
        let measurement = measurement.clone();
        let (seated, primers) = aside(async move { seat(&measurement, number).await }).await?;
        session::run(&sender, primers, None).await;
        Ok::<_, BenchError>(seated)
    });
    let seated = try_join_all(seating.collect::<Vec<_>>()).await?;
    sender.check().map(|()| seated)
}

/// Returns when the last turn has ended. A failure is left with the sender.
pub(super) async fn send_all(sender: &Arc<Sender>, seated: Vec<Seated>) {
    let quotas = seated.iter().map(|user| user.quota);
    let total = quotas.fold(0, u64::saturating_add);
    let tasks: Vec<_> = seated
        .into_iter()
        .map(|seated| tokio::spawn(keep_busy(sender.clone(), seated)))
        .collect();

    sender
        .is_draining
        .run_until_cancelled(until_counted(sender, total))
        .await;
    sender.is_draining.cancel();
    for panic in join_all(tasks).await.into_iter().filter_map(Result::err) {
        sender.stop(BenchError::Failed(panic.to_string()));
    }
}

async fn until_counted(sender: &Sender, total: u64) {
    let Sender {
        measurement,
        counting,
        origin,
        ..
    } = sender;
    let opened = counting
        .until(|counted| counted.first_start.is_some() || total == 0)
        .await;
    let start = opened.first_start.unwrap_or_default();
    sender.set_window(start, None);

    let deadline = start.saturating_add(measurement.spec.duration.unwrap_or(Duration::MAX));
    let time_left = deadline.saturating_sub(origin.elapsed());
    let all_ended =
        tokio::time::timeout(time_left, counting.until(|counted| counted.ended >= total)).await;
    let end = match all_ended {
        Ok(counted) => counted.last_end,
        Err(_) => deadline.max(
            counting
                .until(|counted| counted.in_flight == 0)
                .await
                .last_end,
        ),
    };
    sender.set_window(start, Some(end));

    // A shard cannot see the others end, so it keeps its load up for longer.
    if measurement.shard != Shard::WHOLE && measurement.is_steady() {
        tokio::time::sleep(end.saturating_sub(start) / 10).await;
    }
}

async fn keep_busy(sender: Arc<Sender>, seated: Seated) {
    let Seated {
        mut user,
        mut session,
        ..
    } = seated;
    loop {
        let rest = session.plan.rest;
        let running = session::run(&sender, session, None);
        if user.quota == 0 && !sender.measurement.is_steady() {
            return running.await;
        }

        let measurement = sender.measurement.clone();
        let building = aside(async move {
            let session = measurement.session(Place::Counted(user.seq))?;
            let ready = user.take(&measurement, session, 0).await?;
            Ok((user, ready))
        });
        let ((), next) = tokio::join!(running, building);
        (user, session) = match next {
            Ok(next) => next,
            Err(error) => return sender.stop(error),
        };

        if !rest.is_zero() {
            sender
                .is_draining
                .run_until_cancelled(tokio::time::sleep(rest))
                .await;
        }
        if sender.is_draining.is_cancelled() {
            return;
        }
    }
}

/// With the requests that cache its history.
async fn seat(measurement: &Measurement, number: u64) -> Result<(Seated, Ready), BenchError> {
    let users = user_count(measurement);
    let own_share = |count: u64| count.saturating_sub(number).div_ceil(users);
    let quota = measurement.count.map_or(u64::MAX, own_share);
    let place = Place::Counted(number);
    let mut session = measurement.session(place)?;

    // The run's seed has no part in it, so that any two runs can be compared.
    let seed = Seed(measurement.seeds.stretch).with("first turn", number);
    let first = seed.rng().random_range(0..session.turns.len());
    let priming = SessionPlan {
        counted: 0..0,
        primes: true,
        cancel: Cancel::Never,
        ..SessionPlan::new(measurement, place, &session)
    };
    let primers = Ready::build(measurement, priming, session.primers(first)).await?;

    // Users who began together would stay in step. So each is at another point of its pause or,
    // at a depth, where there is none, opens with an uncounted request of another length.
    let opening = &mut session.turns[first];
    opening.link.pause = opening.link.pause.mul_f64(number as f64 / users as f64);
    let has_lead_in = measurement.is_steady() && measurement.load.depth.is_some();
    let mut user = User { seq: number, quota };
    if has_lead_in {
        let share = (number + 1) as f64 / users as f64;
        opening.output_tokens = (f64::from(opening.output_tokens) * share).ceil() as u32;
        user.quota = 0;
    }
    let session = user.take(measurement, session, first).await?;
    if has_lead_in {
        user.quota = quota;
    }
    Ok((
        Seated {
            user,
            session,
            quota,
        },
        primers,
    ))
}

impl User {
    /// Readies its next session, from the turn `first` on.
    async fn take(
        &mut self,
        measurement: &Measurement,
        mut session: Session,
        first: usize,
    ) -> Result<Ready, BenchError> {
        let count = self.quota.min((session.turns.len() - first) as u64);
        let plan = SessionPlan {
            first,
            counted: first..first + count as usize,
            ..SessionPlan::new(measurement, Place::Counted(self.seq), &session)
        };
        self.quota -= count;
        self.seq += user_count(measurement);

        if !measurement.is_steady() {
            session.turns.truncate(plan.counted.end);
        }
        Ready::build(measurement, plan, session.turns.split_off(first)).await
    }
}

fn user_count(measurement: &Measurement) -> u64 {
    measurement.load.concurrency.unwrap_or(1) as u64
}
