//! Which backends get traffic: ejected after failures, and back when a check passes.

use paceline_catalog::HealthConfig;
use paceline_protocol::ApiError;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    #[default]
    Unchecked,
    Up,
    Down,
}

#[derive(Default)]
pub(crate) struct Health(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    status: Status,
    /// Apart from each other, since an engine can pass its checks and fail every request.
    failed_checks: u32,
    failed_requests: u32,
}

impl Health {
    pub(crate) fn status(&self) -> Status {
        self.0.lock().status
    }

    pub(crate) fn request_succeeded(&self) {
        self.0.lock().failed_requests = 0;
    }

    pub(crate) fn request_failed(&self, name: &str, config: &HealthConfig, error: &ApiError) {
        let mut tally = self.0.lock();
        tally.failed_requests += 1;
        if tally.failed_requests >= config.failures.get()
            && std::mem::replace(&mut tally.status, Status::Down) != Status::Down
        {
            tracing::warn!(
                backend = name,
                code = error.code,
                "ejected after {} failed requests in a row",
                tally.failed_requests
            );
        }
    }

    /// Whether it has stopped answering checks, so that another engine may be there when it is back.
    pub(super) fn is_away(&self) -> bool {
        let tally = self.0.lock();
        tally.status == Status::Down && tally.failed_checks > 0
    }

    /// Returns whether that brought it up.
    pub(super) fn check_passed(&self) -> bool {
        let mut tally = self.0.lock();
        let comes_up = tally.status != Status::Up;
        *tally = Tally {
            status: Status::Up,
            failed_checks: 0,
            failed_requests: if comes_up { 0 } else { tally.failed_requests },
        };
        comes_up
    }

    pub(super) fn check_failed(&self, config: &HealthConfig, error: &ApiError) {
        let mut tally = self.0.lock();
        tally.failed_checks += 1;
        if tally.status == Status::Unchecked
            || (tally.status == Status::Up && tally.failed_checks >= config.failures.get())
        {
            tally.status = Status::Down;
            tracing::warn!("{error}");
        }
    }
}
