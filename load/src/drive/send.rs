//! Sends one call, reads its reply and makes its record.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use paceline_catalog::Config;
use paceline_protocol::{ApiError, Call, ErrorKind, Reader, Record};
use paceline_run::store::{INTERRUPTED, PLANNED_CANCEL};
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64;

use super::client::Prepared;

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
    /// Times are counted from `start`, which is in the past if the request is late.
    pub(super) async fn run(
        &self,
        start: Instant,
        record: &mut Record,
        interrupted: impl Future<Output = ()>,
    ) {
        let served = &self.prepared.served;
        let fresh = |start| Reader::new(self.call, start, self.config.limits.reply());
        let mut reader = fresh(start);
        let deadline = async {
            match self.cancel {
                Cancel::After(delay) => sleep(delay).await,
                _ => std::future::pending().await,
            }
        };
        let leaves_early = matches!(self.cancel, Cancel::AtFirstToken);
        let sending = async {
            loop {
                let omitted = served.omitted_fields().len();
                match served
                    .send(
                        self.call,
                        &mut reader,
                        &self.config.timeouts,
                        leaves_early,
                        |_| Ok(()),
                    )
                    .await
                {
                    // The refusal was of our own making, so its time is not the engine's.
                    Err(error)
                        if served.omits_after(&error, omitted, |field| {
                            !self.extra.contains_key(field)
                        }) =>
                    {
                        reader = fresh(Instant::now())
                    }
                    result => break result,
                }
            }
        };
        let (result, ended_by_us) = tokio::select! {
            biased;
            result = sending => (result, PLANNED_CANCEL),
            () = deadline => (Err(ApiError::cancelled()), PLANNED_CANCEL),
            () = interrupted => (Err(ApiError::cancelled()), INTERRUPTED),
        };
        let ended = Instant::now();
        match (result, &self.prepared.request) {
            (Ok(()), Some(request)) => {
                self.prepared
                    .served
                    .count_missing_usage(request, self.call, &mut reader)
                    .await;
                if let Some(text) = reader.texts().unwrap_or_default().first() {
                    record.output_digest = self.prepared.is_greedy.then(|| digest(text));
                    record.loops = loops(text);
                }
            }
            (Ok(()), None) => {}
            (Err(error), _) => {
                record.fail(&error);
                if error.kind == ErrorKind::Cancelled {
                    record.error_code = Some(ended_by_us.to_owned());
                }
            }
        }
        record.prompt_tokens_sent = self.call.prompt_tokens_sent;
        record.output_tokens_asked = self.call.output_tokens_asked;
        reader.write_to(record, ended);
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
    let phrases = text.as_bytes()[text.len().saturating_sub(LOOP_BYTES)..].windows(PHRASE_BYTES);
    let mut seen = HashSet::new();
    3 * phrases
        .clone()
        .filter(|phrase| !seen.insert(*phrase))
        .count()
        > phrases.len()
}
