//! How long to wait, how much to take, and when to give up on a backend.

use std::num::NonZero;
use std::pin::Pin;
use std::time::Duration;

use paceline_protocol::{ApiError, ReplyLimits, RequestLimits};
use serde::Deserialize;
use tokio::time::{Instant, Sleep};

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Timeouts {
    #[serde(with = "humantime_serde")]
    pub connect: Duration,
    #[serde(with = "humantime_serde")]
    pub first_token: Duration,
    #[serde(with = "humantime_serde")]
    pub idle: Duration,
    #[serde(with = "humantime_serde")]
    pub queue: Duration,
    #[serde(with = "humantime_serde")]
    pub headers: Duration,
    #[serde(with = "humantime_serde")]
    pub body: Duration,
    #[serde(with = "humantime_serde")]
    pub client_read: Duration,
    #[serde(with = "humantime_serde")]
    pub drain: Duration,
    /// How often a waiting stream is sent a comment.
    #[serde(with = "humantime_serde")]
    pub keep_alive: Option<Duration>,
}

impl Timeouts {
    /// Waits for more of a reply: until `deadline` for the first token, then for `idle` each time.
    pub async fn for_next_read<T>(
        &self,
        has_token: bool,
        mut deadline: Pin<&mut Sleep>,
        read: impl Future<Output = T>,
    ) -> Result<T, ApiError> {
        if has_token {
            // Putting a timer off takes no lock, unlike making a new one.
            deadline.as_mut().reset(Instant::now() + self.idle);
        }
        self.until(has_token, deadline, read).await
    }

    /// Leaves the deadline where it is.
    pub(crate) async fn until<T>(
        &self,
        has_token: bool,
        deadline: Pin<&mut Sleep>,
        read: impl Future<Output = T>,
    ) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            value = read => Ok(value),
            () = deadline => Err(self.expired(has_token)),
        }
    }

    fn expired(&self, has_token: bool) -> ApiError {
        ApiError::timeout(if has_token {
            format!(
                "the stream was silent for {:?} (`timeouts.idle`)",
                self.idle
            )
        } else {
            format!(
                "no first token within {:?} (`timeouts.first_token`)",
                self.first_token
            )
        })
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self {
            connect: seconds(5),
            first_token: seconds(600),
            idle: seconds(120),
            queue: seconds(60),
            headers: seconds(30),
            body: seconds(60),
            client_read: seconds(120),
            drain: seconds(600),
            keep_alive: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    pub body_bytes: usize,
    pub json_depth: usize,
    pub prompts: usize,
    pub choices: usize,
    pub event_bytes: usize,
    pub reply_bytes: usize,
    pub buffered_bytes: usize,
    pub batch_concurrency: NonZero<usize>,
    pub queue: usize,
    pub mirrors_in_flight: usize,
    pub log_bytes: u64,
    pub log_files: u32,
}

impl Default for Limits {
    fn default() -> Self {
        let request = RequestLimits::default();
        let reply = ReplyLimits::default();
        Self {
            body_bytes: 32 << 20,
            json_depth: request.json_depth,
            prompts: request.prompts,
            choices: request.choices,
            event_bytes: reply.event_bytes,
            reply_bytes: reply.reply_bytes,
            buffered_bytes: 1 << 30,
            batch_concurrency: const { NonZero::new(32).unwrap() },
            queue: 256,
            mirrors_in_flight: 64,
            log_bytes: 1 << 30,
            log_files: 5,
        }
    }
}

impl Limits {
    pub fn request(&self) -> RequestLimits {
        RequestLimits {
            json_depth: self.json_depth,
            prompts: self.prompts,
            choices: self.choices,
        }
    }

    pub fn reply(&self) -> ReplyLimits {
        ReplyLimits {
            event_bytes: self.event_bytes,
            reply_bytes: self.reply_bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HealthConfig {
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    pub failures: NonZero<u32>,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(1),
            failures: const { NonZero::new(3).unwrap() },
        }
    }
}
