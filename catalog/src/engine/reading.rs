//! The loop that reads an engine's reply, whichever HTTP client brings its bytes.

use std::pin::Pin;
use std::time::{Duration, Instant};

use paceline_protocol::{ApiError, Event, Reader};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Sleep;

use crate::Timeouts;

/// How long to wait for the end of the body after `[DONE]`, in order to reuse the connection.
pub const TAIL_PATIENCE: Duration = Duration::from_secs(1);
/// Parsing more than this takes over 2 ms, which is felt by the streams that share the thread.
const LARGE_BODY_BYTES: usize = 256 << 10;

pub struct Reading<'a> {
    pub reader: &'a mut Reader,
    timeouts: &'a Timeouts,
    deadline: Pin<&'a mut Sleep>,
    /// When the deadline was last put off.
    events: u64,
}

impl<'a> Reading<'a> {
    /// `deadline` is that for the first token.
    pub fn new(
        reader: &'a mut Reader,
        timeouts: &'a Timeouts,
        deadline: Pin<&'a mut Sleep>,
    ) -> Self {
        Self {
            reader,
            timeouts,
            deadline,
            events: 0,
        }
    }

    /// Waits for the head of the reply.
    pub async fn head<T>(
        &mut self,
        sending: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        self.timeouts
            .for_next_read(false, self.deadline.as_mut(), sending)
            .await?
    }

    /// Takes in the next bytes, which are `None` at the body's end or where it broke.
    /// Returns whether the reply goes on.
    pub async fn next(
        &mut self,
        read: impl Future<Output = Option<impl AsRef<[u8]>>>,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<bool, ApiError> {
        let has_token = self.reader.has_token();
        let events = self.reader.event_count();
        // Comments and pings keep a connection open, and are no sign of an engine at work.
        if has_token && std::mem::replace(&mut self.events, events) != events {
            self.deadline
                .as_mut()
                .reset(tokio::time::Instant::now() + self.timeouts.idle);
        }

        let bytes = self
            .timeouts
            .until(has_token, self.deadline.as_mut(), read)
            .await?;
        let now = Instant::now();
        if let Some(bytes) = bytes {
            self.reader.feed(bytes.as_ref(), now, &mut sink)?;
            if !self.reader.is_done() {
                return Ok(true);
            }
        }
        block_in_place_if_large(self.reader.buffered(), || self.reader.end(now, sink))
            .map(|()| false)
    }
}

/// Hands this thread's other tasks to another while a large body is worked on.
pub fn block_in_place_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LARGE_BODY_BYTES && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread
    {
        return tokio::task::block_in_place(work);
    }
    work()
}
