//! Requests with tools or a schema, and what to make of the replies.

use serde_json::{Value, json};

use crate::store::Suite;

/// How models open a call in their own text, before an engine has parsed it.
const CALL_MARKS: [&str; 6] = [
    "<tool_call",
    "<|tool_call",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<function",
    "\"arguments\"",
];
const MAX_TOKENS: u32 = 128;

pub(super) struct Task {
    pub(super) name: &'static str,
    pub(super) suite: Suite,
    question: &'static str,
    schema: Value,
    tool_choice: &'static str,
}

/// What a reply to a task came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// A parsed call or a reply that fits the schema.
    Valid,
    /// A parsed call whose name or arguments are wrong.
    Invalid,
    LeftInText,
    Nothing,
}

pub(super) fn all() -> Vec<Task> {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let object = |properties: Value| {
        let required = Vec::from_iter(
            properties
                .as_object()
                .into_iter()
                .flat_map(|members| members.keys().cloned()),
        );
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
    };
    let tool = |name, question, tool_choice, properties| Task {
        name,
        suite: Suite::Tools,
        question,
        schema: object(properties),
        tool_choice,
    };
    let schema = |name, question, properties| Task {
        suite: Suite::Schema,
        ..tool(name, question, "", properties)
    };
    let unit = json!({"type": "string", "enum": ["celsius", "fahrenheit"]});
    vec![
        tool(
            "get_weather",
            "What is the weather in Lisbon, in celsius?",
            "auto",
            json!({"city": text, "unit": unit}),
        ),
        tool(
            "set_timer",
            "Set a timer for 12 minutes.",
            "auto",
            json!({"minutes": number}),
        ),
        tool(
            "find_order",
            "Please look up order 4821 for me.",
            "auto",
            json!({"order_number": number}),
        ),
        tool(
            "translate",
            "Translate \"good morning\" into Polish.",
            "required",
            json!({"text": text, "language": text}),
        ),
        tool(
            "book_table",
            "Book a table for 4 people on Friday.",
            "required",
            json!({"people": number, "day": text}),
        ),
        tool(
            "add_to_list",
            "Put eggs and rice on my shopping list.",
            "required",
            json!({"items": {"type": "array", "items": text}}),
        ),
        schema(
            "city",
            "Give the capital of Kenya and its country, as JSON.",
            json!({"city": text, "country": text}),
        ),
        schema(
            "sum",
            "What is 17 plus 25? Answer as JSON.",
            json!({"result": number}),
        ),
        schema(
            "mood",
            "Classify as JSON: \"The soup was cold.\"",
            json!({"mood": {"type": "string", "enum": ["good", "bad"]}, "is_about_food": {"type": "boolean"}}),
        ),
        schema(
            "colours",
            "List three colours as JSON.",
            json!({"colours": {"type": "array", "items": text}}),
        ),
    ]
}

impl Task {
    pub(super) fn request(&self) -> Value {
        let mut body = json!({"messages": [{"role": "user", "content": self.question}], "max_tokens": MAX_TOKENS});
        if self.suite == Suite::Tools {
            let function = json!({"name": self.name, "description": self.name.replace('_', " "), "parameters": self.schema});
            (body["tools"], body["tool_choice"]) = (
                json!([{"type": "function", "function": function}]),
                self.tool_choice.into(),
            );
        } else {
            body["response_format"] = json!({"type": "json_schema", "json_schema": {"name": self.name, "strict": true, "schema": self.schema}});
        }
        body
    }

    pub(super) fn judge(&self, message: &Value) -> Outcome {
        let is_valid = |json: &Value| {
            serde_json::from_str(json.as_str().unwrap_or_default())
                .is_ok_and(|value| fits(&value, &self.schema))
        };
        let (function, content) = (
            &message["tool_calls"][0]["function"],
            message["content"].as_str().unwrap_or_default(),
        );
        match self.suite {
            Suite::Schema if is_valid(&message["content"]) => Outcome::Valid,
            Suite::Schema => Outcome::Invalid,
            _ if function["name"] == self.name && is_valid(&function["arguments"]) => {
                Outcome::Valid
            }
            _ if function.is_object() => Outcome::Invalid,
            _ if CALL_MARKS.iter().any(|mark| content.contains(mark))
                || content.contains(&format!("\"{}\"", self.name)) =>
            {
                Outcome::LeftInText
            }
            _ => Outcome::Nothing,
        }
    }
}

/// For the schemas above, whose objects need all their members and allow no others.
fn fits(value: &Value, schema: &Value) -> bool {
    match (schema["type"].as_str(), value) {
        _ if let Some(allowed) = schema["enum"].as_array() => allowed.contains(value),
        (Some("object"), Value::Object(members)) => {
            let wanted = schema["required"].as_array().map_or(0, Vec::len);
            members.len() == wanted
                && members
                    .iter()
                    .all(|(key, member)| fits(member, &schema["properties"][key]))
        }
        (Some("array"), Value::Array(items)) => {
            items.iter().all(|item| fits(item, &schema["items"]))
        }
        (Some("integer"), Value::Number(number)) => {
            number.as_f64().is_some_and(|number| number.fract() == 0.0)
        }
        (Some("string"), Value::String(_)) | (Some("boolean"), Value::Bool(_)) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_valid_only_with_its_name_and_arguments_of_the_right_types() {
        let call = |name: &str, arguments: &str| json!({"tool_calls": [{"function": {"name": name, "arguments": arguments}}]});
        for (message, outcome) in [
            (call("set_timer", r#"{"minutes": 12}"#), Outcome::Valid),
            (call("set_timer", r#"{"minutes": "12"}"#), Outcome::Invalid),
            (call("set_timer", r#"{"minute": 12}"#), Outcome::Invalid),
            (call("timer", r#"{"minutes": 12}"#), Outcome::Invalid),
            (
                json!({"content": r#"<tool_call>[{"name": "set_timer"}]"#}),
                Outcome::LeftInText,
            ),
            (json!({"content": "I have set a timer."}), Outcome::Nothing),
        ] {
            assert!(all()[1].judge(&message) == outcome, "{message}");
        }
    }
}
