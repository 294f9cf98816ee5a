//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::transcript::{Api, Change, Heading, Kind, Transcript};
use crate::Usage;

pub(super) struct Responses;

impl Api for Responses {
    fn opening(&self, heading: &Heading) -> Vec<Value> {
        let mut response = self.whole(heading, &Transcript::default());
        response["status"] = "in_progress".into();
        ["response.created", "response.in_progress"]
            .map(|kind| json!({"type": kind, "response": response}))
            .into()
    }

    fn events(&self, heading: &Heading, transcript: &Transcript, change: Change) -> Vec<Value> {
        let (Change::Opened(number) | Change::Grew(number, _) | Change::Closed(number)) = change;
        let block = &transcript.blocks[number];
        let (stem, key) = match block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let event = |kind: &str, key: &str, value: Value| {
            let mut event = json!({
                "type": format!("response.{kind}"), "item_id": item_id(heading, number), "output_index": number,
                key: value,
            });
            match &block.kind {
                Kind::Call { name, .. } => event["name"] = name.as_str().into(),
                _ => event["content_index"] = 0.into(),
            }
            if kind.starts_with("output_text") {
                event["logprobs"] = json!([]);
            }
            event
        };
        let of_item = |kind: &str, text: Option<&str>| {
            let item = item(&block.kind, item_id(heading, number), text);
            json!({"type": format!("response.output_item.{kind}"), "output_index": number, "item": item})
        };
        let of_part =
            |kind: &str, text: &str| part(&block.kind, text).map(|part| event(kind, "part", part));

        let events = match change {
            Change::Opened(_) => vec![
                Some(of_item("added", None)),
                of_part("content_part.added", ""),
            ],
            Change::Grew(_, text) => {
                vec![Some(event(&format!("{stem}.delta"), "delta", text.into()))]
            }
            Change::Closed(_) => vec![
                Some(event(
                    &format!("{stem}.done"),
                    key,
                    block.text.as_str().into(),
                )),
                of_part("content_part.done", &block.text),
                Some(of_item("done", Some(&block.text))),
            ],
        };
        events.into_iter().flatten().collect()
    }

    fn closing(&self, heading: &Heading, transcript: &Transcript) -> Vec<Value> {
        let kind = format!("response.{}", status(transcript));
        vec![json!({"type": kind, "response": self.whole(heading, transcript)})]
    }

    fn whole(&self, heading: &Heading, transcript: &Transcript) -> Value {
        let blocks = transcript.blocks.iter().enumerate();
        let output = blocks
            .map(|(number, block)| item(&block.kind, item_id(heading, number), Some(&block.text)));
        let [prompt, cached, generated] = transcript.counts();
        let usage = transcript.usage.as_ref().map(|usage| json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": generated, "output_tokens_details": {"reasoning_tokens": Usage::reasoning(usage).unwrap_or(0)},
            "total_tokens": prompt.saturating_add(generated),
        }));
        json!({
            "id": format!("resp_{}", heading.id), "object": "response", "created_at": heading.created,
            "model": heading.model, "status": status(transcript), "output": output.collect::<Value>(),
            "incomplete_details": shortfall(transcript).map(|reason| json!({"reason": reason})),
            "error": null, "store": false, "usage": usage,
        })
    }
}

fn item_id(heading: &Heading, number: usize) -> String {
    format!("item_{}_{number}", heading.id)
}

/// `text` is `None` while it is under way.
fn item(kind: &Kind, id: String, text: Option<&str>) -> Value {
    let status = if text.is_some() {
        "completed"
    } else {
        "in_progress"
    };
    let content: Value = text.and_then(|text| part(kind, text)).into_iter().collect();
    match kind {
        Kind::Reasoning => {
            json!({"type": "reasoning", "id": id, "summary": [], "content": content})
        }
        Kind::Text => {
            json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
        }
        Kind::Call {
            id: call_id, name, ..
        } => json!({
            "type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name,
            "arguments": text.unwrap_or_default(),
        }),
    }
}

fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        Kind::Call { .. } => None,
    }
}

fn shortfall(transcript: &Transcript) -> Option<&'static str> {
    match transcript.finish_reason.as_str() {
        "length" => Some("max_output_tokens"),
        "content_filter" => Some("content_filter"),
        _ => None,
    }
}

fn status(transcript: &Transcript) -> &'static str {
    shortfall(transcript).map_or("completed", |_| "incomplete")
}
