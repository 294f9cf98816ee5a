//! Sends one call, reads its reply and makes its record.

use std::pin::pin;
use std::time::{Duration, Instant};

use paceline_catalog::{Config, network_error};
use paceline_protocol::{ApiError, Call, ErrorKind, Reader, Record};
use reqwest::Method;
use reqwest::header::{CONNECTION, CONTENT_TYPE};
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::contender::{Contender, Prepared};
use crate::store::{INTERRUPTED, PLANNED_CANCEL};

/// Outputs that agree this far chose the same first few tokens.
const OPENING_BYTES: usize = 16;
/// How long to wait for the end of the body after `[DONE]`, in order to reuse the connection.
const TAIL_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Cancel {
    Never,
    AtFirstToken,
    After(Duration),
}

pub(super) struct Sending<'a> {
    pub(super) contender: &'a Contender,
    pub(super) config: &'a Config,
    pub(super) prepared: &'a Prepared,
    pub(super) call: &'a Call,
    pub(super) cancel: Cancel,
}

impl Sending<'_> {
    /// Times are counted from `start`, which is in the past if the request is late.
    pub(super) async fn run(
        &self,
        start: Instant,
        record: &mut Record,
        interrupted: impl Future<Output = ()>,
    ) {
        let mut reader = Reader::new(self.call, start, self.config.limits.reply());
        let deadline = async {
            match self.cancel {
                Cancel::After(delay) => sleep(delay).await,
                _ => std::future::pending().await,
            }
        };
        let (result, ended_by_us) = tokio::select! {
            biased;
            result = self.converse(&mut reader) => (result, PLANNED_CANCEL),
            () = deadline => (Err(ApiError::cancelled()), PLANNED_CANCEL),
            () = interrupted => (Err(ApiError::cancelled()), INTERRUPTED),
        };
        let ended = Instant::now();
        match (result, &self.prepared.request) {
            (Ok(()), Some(request)) => {
                self.contender.served.count_missing_usage(request, self.call, &mut reader).await;
                record.output_digest =
                    self.prepared.is_greedy.then(|| digest(reader.texts()?.first()?)).flatten();
            }
            (Ok(()), None) => {}
            (Err(error), _) => {
                record.fail(&error);
                if error.kind == ErrorKind::Cancelled {
                    record.error_code = Some(ended_by_us.to_owned());
                }
            }
        }
        (record.prompt_tokens_sent, record.output_tokens_asked) =
            (self.call.prompt_tokens_sent, self.call.output_tokens_asked);
        reader.write_to(record, ended);
    }

    async fn converse(&self, reader: &mut Reader) -> Result<(), ApiError> {
        let timeouts = self.config.timeouts;
        let mut deadline = pin!(sleep(timeouts.first_token));
        let served = &self.contender.served;
        let mut request = served.link.request(Method::POST, self.call.wire.path());
        // The next request could take the connection before we see it close, and be counted as failed.
        if served.dialect.quirks.hangs_up {
            request = request.header(CONNECTION, "close");
        }
        let sending = request.header(CONTENT_TYPE, "application/json").body(self.call.body.clone()).send();
        let response = timeouts.for_next_read(false, deadline.as_mut(), sending).await?;
        let mut response = response.map_err(|error| network_error(&error))?;
        reader.status(response.status().as_u16());
        while !reader.is_done() {
            let read =
                timeouts.for_next_read(reader.has_token(), deadline.as_mut(), response.chunk()).await?;
            let Ok(Some(bytes)) = read else { break };
            reader.feed(&bytes, Instant::now(), |_| Ok(()))?;
            if matches!(self.cancel, Cancel::AtFirstToken) && reader.has_token() {
                return Err(ApiError::cancelled());
            }
        }
        if reader.is_done() {
            tokio::spawn(timeout(TAIL_PATIENCE, response.bytes()));
        }
        reader.end(Instant::now(), |_| Ok(()))
    }
}

/// Hashes of an output's opening and of all of it: enough to compare, and no text.
fn digest(text: &str) -> Option<String> {
    let text = text.trim().as_bytes();
    let [opening, whole] = [&text[..text.len().min(OPENING_BYTES)], text].map(|part| xxh3_64(part) as u32);
    Some(format!("{opening:08x}-{whole:08x}"))
}
