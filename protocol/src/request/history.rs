//! What a chat, Messages or Responses request says, in a form that shows which earlier request it continues.

use std::hash::BuildHasher;

use serde_json::Value;

use crate::json::Object;

/// By these, routers keep a session on one engine. The second is that of sglang's.
#[doc(hidden)]
pub const SESSION_HEADERS: [&str; 2] = ["x-session-id", "x-smg-routing-key"];

/// Clients move, respell or drop these as a session goes on. Pictures are left out for their size.
const UNSTEADY_KEYS: [&str; 15] = [
    "annotations",
    "cache_control",
    "citations",
    "encrypted_content",
    "id",
    "image_url",
    "reasoning",
    "reasoning_content",
    "role",
    "signature",
    "source",
    "status",
    "summary",
    "thinking",
    "type",
];

#[doc(hidden)]
pub struct History {
    /// The tools and the system prompt, which a client may change in mid-session.
    preamble: String,
    messages: Vec<String>,
    /// How many messages come before the model's last reply.
    before_last_reply: Option<usize>,
}

impl History {
    /// `None` for a request without messages.
    pub fn of(fields: &Object) -> Option<Self> {
        let items = match fields.get("messages").or_else(|| fields.get("input"))? {
            Value::Array(items) if items.first()?.is_object() => items,
            text @ Value::String(_) => vec![text],
            _ => return None,
        };

        let mut preamble = fields.raw("tools").unwrap_or_default().to_owned();
        for key in ["system", "instructions"] {
            append_text(&fields.get(key).unwrap_or_default(), &mut preamble);
        }
        let said = |item: &Value| {
            let mut text = format!("\n{}", item["role"].as_str().unwrap_or("user"));
            append_text(item, &mut text);
            text
        };
        let opens_a_reply = |&at: &usize| is_reply(&items[at]) && !is_reply(&items[at - 1]);
        Some(Self {
            preamble,
            messages: items.iter().map(said).collect(),
            before_last_reply: (1..items.len()).rfind(opens_a_reply),
        })
    }

    /// In the order in which a model reads it.
    pub fn text(&self) -> String {
        self.preamble.clone() + &self.messages.concat()
    }

    /// It has 48 bits, which survive any JSON reader.
    pub fn hash(&self, hasher: &impl BuildHasher) -> u64 {
        hasher.hash_one(&self.messages) >> 16
    }

    /// The [`Self::hash`] of the request that got this one's last reply.
    pub fn earlier_hash(&self, hasher: &impl BuildHasher) -> Option<u64> {
        Some(hasher.hash_one(&self.messages[..self.before_last_reply?]) >> 16)
    }
}

/// In the Responses API, a reply's reasoning and calls are items of their own.
fn is_reply(item: &Value) -> bool {
    let kind = item["type"].as_str().unwrap_or_default();
    item["role"] == "assistant" || kind == "reasoning" || kind.ends_with("_call")
}

fn append_text(value: &Value, text: &mut String) {
    match value {
        Value::String(words) => {
            text.push(' ');
            text.push_str(words);
        }
        Value::Array(parts) => {
            for part in parts {
                append_text(part, text);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                if !UNSTEADY_KEYS.contains(&key.as_str()) {
                    append_text(member, text);
                }
            }
        }
        Value::Number(number) => text.push_str(&number.to_string()),
        Value::Null | Value::Bool(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use std::hash::RandomState;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_names_the_one_that_it_continues_in_each_api() {
        let hasher = RandomState::new();
        let history =
            |body: &Value| History::of(&Object::parse(&body.to_string()).unwrap()).unwrap();
        let marked =
            json!([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]);
        let question = json!({"role": "user", "content": "Hi"});
        let call = json!({"role": "assistant", "content": [{"type": "tool_use", "name": "ls"}]});
        let result =
            json!({"role": "user", "content": [{"type": "tool_result", "content": "a.rs"}]});
        let items = json!([
            question,
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "name": "ls"},
            {"type": "function_call_output", "output": "a.rs"},
        ]);

        for (first, second) in [
            (
                json!({"system": "At 9:00", "messages": [{"role": "user", "content": marked}]}),
                json!({"system": "At 9:01", "messages": [question, call, result]}),
            ),
            (json!({"input": "Hi"}), json!({"input": items})),
        ] {
            let first = history(&first);
            let second = history(&second);
            assert_eq!(first.earlier_hash(&hasher), None);
            assert_eq!(second.earlier_hash(&hasher), Some(first.hash(&hasher)));
            assert_ne!(second.hash(&hasher), first.hash(&hasher));
            assert!(second.text().ends_with("a.rs"));
        }
    }
}
