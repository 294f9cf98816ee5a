//! Requests and their arrival times, written down for `paceline bench` to replay.

use std::hash::BuildHasher;
use std::sync::Arc;

use bytes::Bytes;
use paceline_catalog::{Served, Tokenizer};
use paceline_protocol::{History, Prompt, Record};
use serde_json::{Value, json};

use super::exchange::FinishedCall;
use super::inbound::Inbound;

const FORMAT: u32 = 1;
/// Shared prefixes are kept to this resolution.
const BLOCK_TOKENS: usize = 64;

/// Writes its line when dropped, since only then is the output's length known.
pub(crate) struct Captured {
    inbound: Arc<Inbound>,
    /// `None` when only lengths are kept.
    body: Option<Bytes>,
    served: Option<Arc<Served>>,
    /// Prompt and output tokens of the first call.
    counts: (Option<u32>, Option<u32>),
}

pub(crate) fn begin(inbound: &Arc<Inbound>, body: Bytes) -> Option<Captured> {
    let capture = inbound.config().capture.as_ref()?;
    let replayable = inbound.request.endpoint.generates()
        || !(capture.lengths_only || inbound.request.endpoint.has_opaque_reply());
    replayable.then(|| Captured {
        inbound: inbound.clone(),
        body: (!capture.lengths_only).then_some(body),
        served: None,
        counts: (None, None),
    })
}

impl Captured {
    /// A request that no backend would take is not worth replaying.
    pub(crate) fn accepted_by(&mut self, served: &Arc<Served>) {
        self.served = Some(served.clone());
    }

    pub(crate) fn completed(&mut self, calls: &[FinishedCall]) {
        if let [only] = calls
            && self.inbound.request.n == 1
        {
            self.counts = (only.prompt_tokens, only.output_tokens);
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let Some(served) = self.served.take() else {
            return;
        };
        let inbound = self.inbound.clone();
        let (_, output_tokens) = self.counts;
        let mut line = timing(&inbound);

        let Some(body) = self.body.take() else {
            // Not under `stopping`: this is quick, and the line should survive a shutdown.
            let writing = write_lengths(inbound, served, line, self.counts);
            self.inbound.shared.background.spawn(writing);
            return;
        };
        inbound.shared.capture.write(|| {
            line["url"] = inbound.request.endpoint.path().into();
            line["output_length"] = output_tokens.into();
            let line = line.to_string();
            // Valid JSON has raw line breaks only between its tokens.
            let body = String::from_utf8_lossy(&body).replace(['\n', '\r'], " ");
            format!(r#"{},"body":{body}}}"#, &line[..line.len() - 1])
        });
    }
}

/// What both forms of a line open with.
fn timing(inbound: &Inbound) -> Value {
    let mut line = json!({
        "format": FORMAT,
        "at": format!("{:.6}", inbound.received_at),
        "duration_ms": Record::millis(inbound.received.elapsed()),
    });
    if let Some(session) = inbound.session {
        let keyed = inbound.shared.capture_hasher.hash_one(session);
        line["session_id"] = format!("{keyed:016x}").into();
    }
    line
}

async fn write_lengths(
    inbound: Arc<Inbound>,
    served: Arc<Served>,
    mut line: Value,
    (prompt_tokens, output_tokens): (Option<u32>, Option<u32>),
) {
    let request = &inbound.request;
    let Some(output_length) = output_tokens
        .or(request.max_tokens)
        .filter(|&length| length > 0)
    else {
        return;
    };
    line["model"] = inbound.model.as_str().into();
    line["output_length"] = output_length.into();
    line["block_tokens"] = BLOCK_TOKENS.into();

    let hasher = &inbound.shared.capture_hasher;
    let history = History::of(&request.fields).filter(|_| request.prompts.is_empty());
    if let Some(history) = &history {
        line["history_hash"] = history.hash(hasher).into();
        line["earlier_hash"] = history.earlier_hash(hasher).into();
    }

    let messages = history.map(|history| Prompt::Text(history.text()));
    for prompt in request.prompts.iter().chain(&messages) {
        let ids = ids_of(prompt, &served).await;
        // Each hash covers all that came before it. 48 bits survive any JSON reader.
        let hashes = ids.chunks(BLOCK_TOKENS).scan(0, |prefix, block| {
            *prefix = hasher.hash_one((*prefix, block)) >> 16;
            Some(*prefix)
        });
        line["input_length"] = prompt_tokens
            .map_or(ids.len(), |count| count as usize)
            .into();
        line["hash_ids"] = hashes.collect();
        inbound.shared.capture.write(|| line.to_string());
    }
}

async fn ids_of(prompt: &Prompt, served: &Served) -> Vec<u32> {
    match (prompt, &served.model.tokenizer) {
        (Prompt::Tokens(ids), _) => ids.clone(),
        (Prompt::Text(text), Some(local)) => {
            let tokenizer = Tokenizer::Local(local.clone());
            tokenizer.encode(text, false).await.unwrap_or_default()
        }
        // Four bytes stand in for a token.
        (Prompt::Text(text), None) => text
            .as_bytes()
            .chunks(4)
            .map(|bytes| bytes.iter().fold(0, |id, &byte| id << 8 | u32::from(byte)))
            .collect(),
    }
}
