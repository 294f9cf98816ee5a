//! Requests and their arrival times, written down for `paceline bench` to replay.

use std::hash::BuildHasher;
use std::sync::Arc;

use bytes::Bytes;
use paceline_catalog::{Served, chat_text};
use paceline_protocol::Prompt;
use serde_json::json;

use super::exchange::FinishedCall;
use super::job::Job;

const FORMAT: u32 = 1;
/// Shared prefixes are kept to this resolution.
const BLOCK_TOKENS: usize = 64;

/// Writes its line when dropped, since only then is the output's length known.
pub(crate) struct Captured {
    job: Arc<Job>,
    /// `None` when only lengths are kept.
    body: Option<Bytes>,
    served: Option<Arc<Served>>,
    /// Prompt and output tokens of the first call.
    counts: (Option<u32>, Option<u32>),
}

pub(crate) fn begin(job: &Arc<Job>, body: Bytes) -> Option<Captured> {
    let capture = job.config().capture.as_ref()?;
    let replayable = job.request.endpoint.generates()
        || !(capture.lengths_only || job.request.endpoint.is_opaque());
    replayable.then(|| Captured {
        job: job.clone(),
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
            && self.job.request.n == 1
        {
            self.counts = (only.prompt_tokens, only.output_tokens);
        }
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        let job = self.job.clone();
        let counts = self.counts;
        match (self.served.take(), self.body.take()) {
            (Some(_), Some(body)) => job.shared.capture.write(|| {
                // Valid JSON has raw line breaks only between its tokens.
                let body = String::from_utf8_lossy(&body).replace(['\n', '\r'], " ");
                let at = job.received_at;
let url = job.request.endpoint.path();
let output = json!(counts.1);
                format!(r#"{{"format":{FORMAT},"at":"{at:.6}","url":"{url}","output_length":{output},"body":{body}}}"#)
            }),
            // Not under `stopping`: this is quick, and the line should survive a shutdown.
            (Some(served), None) => _ = self.job.shared.background.spawn(write_lengths(job, served, counts)),
            (None, _) => {}
        }
    }
}

async fn write_lengths(
    job: Arc<Job>,
    served: Arc<Served>,
    (prompt_tokens, output_tokens): (Option<u32>, Option<u32>),
) {
    let Some(output_length) = output_tokens
        .or(job.request.max_tokens)
        .filter(|&length| length > 0)
    else {
        return;
    };
    let fields = &job.request.fields;
    let said = || {
        ["system", "instructions", "input"]
            .into_iter()
            .filter_map(|key| fields.raw(key))
            .collect::<String>()
            + &chat_text(fields)
    };
    let messages = job.request.prompts.is_empty().then(|| Prompt::Text(said()));
    for prompt in job.request.prompts.iter().chain(&messages) {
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
            *prefix = job.shared.capture_hasher.hash_one((*prefix, block)) >> 16;
            Some(*prefix)
        });
        let line = json!({
            "format": FORMAT, "at": format!("{:.6}", job.received_at),
            "input_length": prompt_tokens.map_or(ids.len(), |count| count as usize), "output_length": output_length,
            "block_tokens": BLOCK_TOKENS, "hash_ids": hashes.collect::<Vec<u64>>(),
        });
        job.shared.capture.write(|| line.to_string());
    }
}
