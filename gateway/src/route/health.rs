//! Which backends get traffic. One that fails its checks is back when they pass. One that fails
//! requests is kept out for longer each time, and then gets one request to prove itself with.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use paceline_catalog::HealthConfig;
use paceline_protocol::ApiError;
use parking_lot::Mutex;

const LONGEST_EJECTION: Duration = Duration::from_secs(60);
/// An engine that has said nothing for this long, while its peers have answered, may be hung.
const SILENCE: Duration = Duration::from_secs(1);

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
    /// When the first call was sent that no sign of life has followed.
    silent_since: Option<Instant>,
    answered_at: Option<Instant>,
    reason: Option<String>,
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
        if !self.is_awaited.swap(true, Relaxed) {
            self.tally.lock().silent_since = Some(Instant::now());
        }
    }

    /// A token, or any whole reply.
    pub(crate) fn heard_from(&self) {
        if self.is_awaited.load(Relaxed) {
            let mut tally = self.tally.lock();
            self.is_awaited.store(false, Relaxed);
            tally.silent_since = None;
            tally.answered_at = Some(Instant::now());
        }
    }

    pub(super) fn answered_at(&self) -> Option<Instant> {
        self.tally.lock().answered_at
    }

    /// `latest` is when any of its peers last answered.
    pub(super) fn is_silent(&self, latest: Option<Instant>) -> bool {
        self.tally
            .lock()
            .silent_since
            .is_some_and(|since| latest > Some(since) && since.elapsed() > SILENCE)
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.tally.lock().ejections > 0
    }

    pub(crate) fn request_succeeded(&self) {
        let mut tally = self.tally.lock();
        tally.failed_requests = 0;
        tally.ejections = 0;
        tally.ejected_until = None;
    }

    /// `reason` holds none of the engine's own words.
    pub(crate) fn request_failed(&self, name: &str, config: &HealthConfig, reason: &str) {
        let mut tally = self.tally.lock();
        tally.failed_requests += 1;
        if tally.failed_requests >= config.failures.get() && tally.status != Status::Down {
            let pause = config
                .interval
                .saturating_mul(1 << tally.ejections.min(16))
                .min(LONGEST_EJECTION.max(config.interval));
            tally.status = Status::Down;
            tally.ejected_until = Some(Instant::now() + pause);
            tally.ejections += 1;
            tally.reason = Some(reason.to_owned());
            tracing::warn!(
                backend = name,
                "ejected after {} failed requests in a row, for {pause:?}: {reason}",
                tally.failed_requests
            );
        }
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
