//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::transcript::{Api, Change, Heading, Kind, Transcript};

pub(super) struct Messages;

impl Api for Messages {
    fn opening(&self, heading: &Heading) -> Vec<Value> {
        let mut message = self.whole(heading, &Transcript::default());
        message["stop_reason"] = Value::Null;
        vec![json!({"type": "message_start", "message": message})]
    }

    fn events(&self, _: &Heading, transcript: &Transcript, change: Change) -> Vec<Value> {
        let kind = |index: usize| &transcript.blocks[index].kind;
        vec![match change {
            Change::Opened(index) => {
                json!({"type": "content_block_start", "index": index, "content_block": block(kind(index), "")})
            }
            Change::Grew(index, text) => {
                let delta = match kind(index) {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        }]
    }

    fn closing(&self, _: &Heading, transcript: &Transcript) -> Vec<Value> {
        let delta = json!({"stop_reason": stop_reason(transcript), "stop_sequence": null});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage(transcript)}),
            json!({"type": "message_stop"}),
        ]
    }

    fn whole(&self, heading: &Heading, transcript: &Transcript) -> Value {
        let content: Value = transcript
            .blocks
            .iter()
            .map(|it| block(&it.kind, &it.text))
            .collect();
        json!({
            "id": format!("msg_{}", heading.id), "type": "message", "role": "assistant", "model": heading.model,
            "content": content, "stop_reason": stop_reason(transcript), "stop_sequence": null,
            "usage": usage(transcript),
        })
    }
}

fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name, .. } => {
            // Arguments that were cut short are no object, and the stop reason says why.
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn stop_reason(transcript: &Transcript) -> &'static str {
    match transcript.finish_reason.as_str() {
        "length" => "max_tokens",
        "content_filter" => "refusal",
        _ if transcript.has_call() => "tool_use",
        _ => "end_turn",
    }
}

/// Here the input does not include what was cached.
fn usage(transcript: &Transcript) -> Value {
    let [prompt, cached, output] = transcript.counts();
    json!({"input_tokens": prompt.saturating_sub(cached), "cache_read_input_tokens": cached, "output_tokens": output})
}
