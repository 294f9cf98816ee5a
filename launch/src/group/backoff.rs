//! How long an engine that keeps failing waits for its next start.

use std::time::Duration;

use tokio::time::Instant;

use crate::supervisor::LaunchError;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Backoff {
    failures: u32,
    pub(crate) until: Instant,
    pub(crate) cause: LaunchError,
}

impl Backoff {
    /// The first failure brings no pause. An engine that `lasted` long has its earlier ones forgotten.
    pub(crate) fn after(earlier: Option<&Self>, lasted: Duration, cause: LaunchError) -> Self {
        let earlier = earlier.filter(|_| lasted < LONGEST_PAUSE);
        let failures = earlier.map_or(1, |earlier| earlier.failures.saturating_add(1));
        let pause = Duration::from_secs(2u64.saturating_pow(failures) / 4).min(LONGEST_PAUSE);
        tracing::warn!("{cause}. It may be started again in {pause:?}");
        Self {
            failures,
            until: Instant::now() + pause,
            cause,
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.until <= Instant::now()
    }
}
