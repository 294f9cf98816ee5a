//! Sends one call, reads its reply and makes its record.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use paceline_catalog::Config;
use paceline_protocol::{ApiError, Call, ErrorKind, Reader, Record};
use paceline_run::store::{INTERRUPTED, PLANNED_CANCEL};
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64;

use super::prepared::Prepared;

/// Outputs that agree this far chose the same first few tokens.
const OPENING_BYTES: usize = 16;
/// About four words, which prose seldom repeats.
const PHRASE_BYTES: usize = 20;
const LOOP_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Cancel {
    Never,
    AtFirstToken,
    After(Duration),
}

pub(super) struct Sending<'a> {
    pub(super) config: &'a Config,
    /// The fields that the user asked for.
    pub(super) extra: &'a serde_json::Map<String, serde_json::Value>,
    pub(super) prepared: &'a Prepared,
    pub(super) call: &'a Call,
    pub(super) cancel: Cancel,
}

impl Sending<'_> {
    /// Sends the call and fills in its record. Times are counted from `start`, which is in the past
    /// if the request is late.
    pub(super) async fn run(
        &self,
        start: Instant,
        record: &mut Record,
        interrupted: impl Future<Output = ()>,
    ) {
        let mut reader = self.reader(start);
        let deadline = async {
            match self.cancel {
                Cancel::After(delay) => sleep(delay).await,
                _ => std::future::pending().await,
            }
        };
        let (result, code_if_cancelled) = tokio::select! {
            biased;
            result = self.send(&mut reader) => (result, PLANNED_CANCEL),
            () = deadline => (Err(ApiError::cancelled()), PLANNED_CANCEL),
            () = interrupted => (Err(ApiError::cancelled()), INTERRUPTED),
        };

        let ended = Instant::now();

        if let Err(error) = result {
            record.fail(&error);
            if error.kind == ErrorKind::Cancelled {
                record.error_code = Some(code_if_cancelled.to_owned());
            }
        } else if let Some(request) = &self.prepared.request {
            let served = &self.prepared.served;
            served
                .count_missing_usage(request, self.call, &mut reader)
                .await;
            if let Some(text) = reader.texts().unwrap_or_default().first() {
                record.output_digest = self.prepared.is_greedy.then(|| digest(text));
                record.loops = loops(text);
            }
        }
        record.prompt_tokens_sent = self.call.prompt_tokens_sent;
        record.output_tokens_asked = self.call.output_tokens_asked;
        reader.write_to(record, ended);
    }

    fn reader(&self, start: Instant) -> Reader {
        Reader::new(self.call, start, self.config.limits.reply())
    }

    /// Sends it again for as long as the engine refuses fields that the bench has added.
    async fn send(&self, reader: &mut Reader) -> Result<(), ApiError> {
        let served = &self.prepared.served;
        let timeouts = &self.config.timeouts;
        let leaves_early = matches!(self.cancel, Cancel::AtFirstToken);
        let is_added = |field: &str| !self.extra.contains_key(field);
        loop {
            let omitted = served.omitted_fields().len();
            let result = served
                .send(self.call, reader, timeouts, leaves_early, |_| Ok(()))
                .await;
            match result {
                // The refusal was of our own making, so its time is not the engine's.
                Err(error) if served.omits_after(&error, omitted, is_added) => {
                    *reader = self.reader(Instant::now());
                }
                result => return result,
            }
        }
    }
}

/// Hashes of an output's opening and of all of it: enough to compare, and no text.
fn digest(text: &str) -> String {
    let text = text.trim().as_bytes();
    let [opening, whole] =
        [&text[..text.len().min(OPENING_BYTES)], text].map(|part| xxh3_64(part) as u32);
    format!("{opening:08x}-{whole:08x}")
}

/// Whether a third of the output's end repeats what it has said before.
fn loops(text: &str) -> bool {
    let end = &text.as_bytes()[text.len().saturating_sub(LOOP_BYTES)..];
    let phrases = end.windows(PHRASE_BYTES);
    let distinct: HashSet<&[u8]> = phrases.clone().collect();
    let repeated = phrases.len() - distinct.len();
    3 * repeated > phrases.len()
}
