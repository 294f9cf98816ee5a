//! Which backends get traffic. One that fails its checks is back when they pass.
//!
//! Failed requests only raise a suspicion, since one client's requests may be at fault. A request of the
//! gateway's own settles it. A backend that fails that too is kept out for longer each time, and then gets
//! one request to prove itself with.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use paceline_catalog::HealthConfig;
use paceline_protocol::ApiError;
use parking_lot::Mutex;
use tokio::sync::Notify;

const LONGEST_EJECTION: Duration = Duration::from_secs(60);
/// An engine that has said nothing for this long, while its peers have answered, may be hung.
const SILENCE: Duration = Duration::from_secs(1);
/// For this long after a suspicion proved false, a new one steers no request away.
const BENEFIT_OF_THE_DOUBT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    #[default]
    Unchecked,
    Up,
    Down,
}

#[derive(Default)]
pub(crate) struct Health {
    tally: Mutex<Tally>,
    /// Whether `silent_since` is set, so that a token costs no lock.
    is_awaited: AtomicBool,
    has_new_output: AtomicBool,
    suspicion_raised: Notify,
}

#[derive(Default)]
struct Tally {
    status: Status,
    /// Apart from each other, since an engine can pass its checks and fail every request.
    failed_checks: u32,
    failed_requests: u32,
    /// Since its last success.
    ejections: u32,
    ejected_until: Option<Instant>,
    /// The latest failure, while it is suspected.
    suspicion: Option<String>,
    failed_model: String,
    cleared_at: Option<Instant>,
    /// When the first call was sent that no sign of life has followed.
    silent_since: Option<Instant>,
    /// When the latest was, if there have been several.
    called_again_at: Option<Instant>,
    answered_at: Option<Instant>,
    reason: Option<String>,
}

impl Tally {
    fn is_silent(&self, latest: Option<Instant>) -> bool {
        self.silent_since
            .is_some_and(|since| latest > Some(since) && since.elapsed() > SILENCE)
    }

    fn acquit(&mut self) {
        self.failed_requests = 0;
        self.ejections = 0;
        self.ejected_until = None;
        self.suspicion = None;
    }
}

impl Health {
    pub(crate) fn status(&self) -> Status {
        self.tally.lock().status
    }

    /// Why it is down.
    pub(crate) fn reason(&self) -> Option<String> {
        let tally = self.tally.lock();
        tally
            .reason
            .clone()
            .filter(|_| tally.status == Status::Down)
    }

    pub(crate) fn request_sent(&self) {
        let mut tally = self.tally.lock();
        if self.is_awaited.swap(true, Relaxed) {
            tally.called_again_at = Some(Instant::now());
        } else {
            tally.silent_since = Some(Instant::now());
        }
    }

    /// A token, or any whole reply.
    pub(crate) fn heard_from(&self) {
        self.has_new_output.store(true, Relaxed);
        if self.is_awaited.load(Relaxed) {
            let mut tally = self.tally.lock();
            self.is_awaited.store(false, Relaxed);
            tally.silent_since = None;
            tally.called_again_at = None;
            tally.answered_at = Some(Instant::now());
        }
    }

    /// Whether it has been heard from since this was last asked.
    pub(super) fn take_new_output(&self) -> bool {
        self.has_new_output.swap(false, Relaxed)
    }

    pub(super) fn answered_at(&self) -> Option<Instant> {
        self.tally.lock().answered_at
    }

    /// `latest` is when any of its peers last answered.
    pub(super) fn is_silent(&self, latest: Option<Instant>) -> bool {
        self.tally.lock().is_silent(latest)
    }

    /// Whether a request had better go elsewhere. A silent engine may only have long requests, so it is
    /// called again each time that its silence has doubled.
    pub(super) fn is_doubtful(&self, latest: Option<Instant>, has_requests: bool) -> bool {
        let tally = self.tally.lock();
        let was_just_cleared = |at: Instant| at.elapsed() < BENEFIT_OF_THE_DOUBT;
        let is_suspected =
            tally.suspicion.is_some() && !tally.cleared_at.is_some_and(was_just_cleared);
        let calls = tally.silent_since.zip(tally.called_again_at);
        let was_called_lately =
            calls.is_some_and(|(first, last)| last.elapsed() < (last - first).max(SILENCE));
        let is_unproven = tally.ejections > 0 || (tally.is_silent(latest) && was_called_lately);
        is_suspected || (has_requests && is_unproven)
    }

    pub(crate) fn request_succeeded(&self) {
        self.tally.lock().acquit();
    }

    /// `reason` holds none of the engine's own words.
    pub(crate) fn request_failed(&self, config: &HealthConfig, model: &str, reason: &str) {
        let mut tally = self.tally.lock();
        model.clone_into(&mut tally.failed_model);
        tally.failed_requests = tally.failed_requests.saturating_add(1);
        if tally.failed_requests >= config.failures.get() && tally.status != Status::Down {
            tally.suspicion = Some(reason.to_owned());
            self.suspicion_raised.notify_one();
        }
    }

    pub(super) async fn until_suspected(&self) {
        while self.tally.lock().suspicion.is_none() {
            self.suspicion_raised.notified().await;
        }
    }

    pub(super) fn latest_failed_model(&self) -> String {
        self.tally.lock().failed_model.clone()
    }

    /// It has answered a request of the gateway's own.
    pub(super) fn clear(&self) {
        self.heard_from();
        let mut tally = self.tally.lock();
        tally.acquit();
        tally.cleared_at = Some(Instant::now());
    }

    /// Unless a request has succeeded since it was suspected.
    pub(super) fn eject(&self, name: &str, config: &HealthConfig) {
        let mut tally = self.tally.lock();
        let Some(reason) = tally.suspicion.take() else {
            return;
        };
        let pause = config
            .interval
            .saturating_mul(1 << tally.ejections.min(16))
            .min(LONGEST_EJECTION.max(config.interval));
        tally.status = Status::Down;
        tally.ejected_until = Some(Instant::now() + pause);
        tally.ejections += 1;
        tracing::warn!(
            backend = name,
            "ejected after {} failed requests in a row and one of the gateway's own, for {pause:?}: {reason}",
            tally.failed_requests
        );
        tally.reason = Some(reason);
    }

    /// Its engine has been stopped, so nothing that is known holds for the next one.
    pub(super) fn forget(&self) {
        let mut tally = self.tally.lock();
        *tally = Tally::default();
        self.is_awaited.store(false, Relaxed);
    }

    /// Whether it has stopped answering checks, so that another engine may be there when it is back.
    pub(super) fn is_away(&self) -> bool {
        let tally = self.tally.lock();
        tally.status == Status::Down && tally.failed_checks > 0
    }

    /// Returns whether that brought it up.
    pub(super) fn check_passed(&self) -> bool {
        let mut tally = self.tally.lock();
        if std::mem::take(&mut tally.failed_checks) > 0 && tally.status == Status::Down {
            *tally = Tally::default();
            self.is_awaited.store(false, Relaxed);
        }
        tally
            .ejected_until
            .is_none_or(|until| until <= Instant::now())
            && std::mem::replace(&mut tally.status, Status::Up) != Status::Up
    }

    pub(super) fn check_failed(&self, config: &HealthConfig, error: &ApiError) {
        let mut tally = self.tally.lock();
        tally.failed_checks += 1;
        tally.reason = Some(error.message.clone());
        if tally.status == Status::Unchecked
            || (tally.status == Status::Up && tally.failed_checks >= config.failures.get())
        {
            tally.status = Status::Down;
            tracing::warn!("{error}");
        }
    }
}
