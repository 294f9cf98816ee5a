//! Requests and their arrival times, written down for `paceline bench` to replay.

use std::hash::BuildHasher;
use std::sync::Arc;

use bytes::Bytes;
use paceline_catalog::{Served, chat_text};
use paceline_protocol::Prompt;
use serde_json::json;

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
        || !(capture.lengths_only || inbound.request.endpoint.is_opaque());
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
        let inbound = self.inbound.clone();
        let counts = self.counts;
        match (self.served.take(), self.body.take()) {
            (Some(_), Some(body)) => inbound.shared.capture.write(|| {
                // Valid JSON has raw line breaks only between its tokens.
                let body = String::from_utf8_lossy(&body).replace(['\n', '\r'], " ");
                let at = inbound.received_at;
let url = inbound.request.endpoint.path();
let output = json!(counts.1);
                format!(r#"{{"format":{FORMAT},"at":"{at:.6}","url":"{url}","output_length":{output},"body":{body}}}"#)
            }),
            // Not under `stopping`: this is quick, and the line should survive a shutdown.
            (Some(served), None) => _ = self.inbound.shared.background.spawn(write_lengths(inbound, served, counts)),
            (None, _) => {}
        }
    }
}

async fn write_lengths(
    inbound: Arc<Inbound>,
    served: Arc<Served>,
    (prompt_tokens, output_tokens): (Option<u32>, Option<u32>),
) {
    let Some(output_length) = output_tokens
        .or(inbound.request.max_tokens)
        .filter(|&length| length > 0)
    else {
        return;
    };

    let fields = &inbound.request.fields;
    let said = || {
        ["system", "instructions", "input"]
            .into_iter()
            .filter_map(|key| fields.raw(key))
            .collect::<String>()
            + &chat_text(fields)
    };
    let messages = inbound
        .request
        .prompts
        .is_empty()
        .then(|| Prompt::Text(said()));
    for prompt in inbound.request.prompts.iter().chain(&messages) {
        let ids = match (prompt, &served.model.tokenizer) {
            (Prompt::Tokens(ids), _) => ids.clone(),
            (Prompt::Text(text), Some(local)) => paceline_catalog::Tokenizer::Local(local.clone())
                .encode(text, false)
                .await
                .unwrap_or_default(),
            // Four bytes stand in for a token.
            (Prompt::Text(text), None) => text
                .as_bytes()
                .chunks(4)
                .map(|bytes| bytes.iter().fold(0, |id, &byte| id << 8 | u32::from(byte)))
                .collect(),
        };

        // Each hash covers all that came before it. 48 bits survive any JSON reader.
        let hashes = ids.chunks(BLOCK_TOKENS).scan(0, |prefix, block| {
            *prefix = inbound.shared.capture_hasher.hash_one((*prefix, block)) >> 16;
            Some(*prefix)
        });
        let line = json!({
            "format": FORMAT, "at": format!("{:.6}", inbound.received_at),
            "input_length": prompt_tokens.map_or(ids.len(), |count| count as usize), "output_length": output_length,
            "block_tokens": BLOCK_TOKENS, "hash_ids": hashes.collect::<Vec<u64>>(),
        });
        inbound.shared.capture.write(|| line.to_string());
    }
}
