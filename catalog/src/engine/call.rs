//! Sends a call straight to an engine, as the bench does. The gateway has connections of its own.

use std::pin::pin;

use paceline_protocol::{ApiError, Call, Event, Reader};
use reqwest::Method;
use reqwest::header::{CONNECTION, CONTENT_TYPE};
use tokio::time::{sleep, timeout};

use super::backend::Served;
use super::reading::{Reading, TAIL_PATIENCE};
use crate::{Timeouts, network_error};

impl Served {
    /// With `leaves_early`, it hangs up at the first token.
    #[doc(hidden)]
    pub async fn send(
        &self,
        call: &Call,
        reader: &mut Reader,
        timeouts: &Timeouts,
        leaves_early: bool,
        mut sink: impl FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let deadline = pin!(sleep(timeouts.first_token));
        let mut reading = Reading::new(reader, timeouts, deadline);
        let mut request = self.link.request(Method::POST, call.wire.path());
        // The next request could take the connection before we see it close, and be counted as failed.
        if self.dialect.quirks.hangs_up {
            request = request.header(CONNECTION, "close");
        }
        let sending = request.header(CONTENT_TYPE, "application/json").body(call.body.clone()).send();
        let mut response =
            reading.head(async { sending.await.map_err(|error| network_error(&error)) }).await?;
        reading.reader.status(response.status().as_u16());
        while reading.next(async { response.chunk().await.ok()? }, &mut sink).await? {
            if leaves_early && reading.reader.has_token() {
                return Err(ApiError::cancelled());
            }
        }
        if reading.reader.is_done() {
            tokio::spawn(timeout(TAIL_PATIENCE, response.bytes()));
        }
        Ok(())
    }
}
