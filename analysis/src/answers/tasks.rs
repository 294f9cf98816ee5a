//! Requests with tools or a schema, and what to make of the replies.

use paceline_run::store::Suite;
use serde_json::{Value, json};

/// How models open a call in their own text, before an engine has parsed it.
const CALL_MARKS: [&str; 6] = [
    "<tool_call",
    "<|tool_call",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<function",
    "\"arguments\"",
];
/// How models open and close their thinking, where an engine leaves it in the text.
const THINKING_MARKS: [(&str, &str); 2] = [("<think>", "</think>"), ("[THINK]", "[/THINK]")];

pub struct Task {
    pub name: &'static str,
    pub suite: Suite,
    question: &'static str,
    schema: Value,
    tool_choice: &'static str,
}

/// What a reply to a task came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskOutcome {
    /// A parsed call or a reply that fits the schema.
    Valid,
    /// A parsed call whose name or arguments are wrong, or a reply that does not fit.
    Invalid,
    LeftInText,
    NoCall,
    /// It was cut short while it could still have come right.
    Unfinished,
}

impl TaskOutcome {
    pub(super) fn is_call(self) -> bool {
        matches!(self, Self::Valid | Self::Invalid | Self::LeftInText)
    }
}

impl Task {
    pub fn all() -> Vec<Self> {
        let text = json!({"type": "string"});
        let number = json!({"type": "integer"});
        let texts = json!({"type": "array", "items": text});
        let unit = json!({"type": "string", "enum": ["celsius", "fahrenheit"]});
        let mood = json!({"type": "string", "enum": ["good", "bad"]});
        vec![
            Self::tool(
                "get_weather",
                "What is the weather in Lisbon, in celsius?",
                "auto",
                &json!({"city": text, "unit": unit}),
            ),
            Self::tool(
                "set_timer",
                "Set a timer for 12 minutes.",
                "auto",
                &json!({"minutes": number}),
            ),
            Self::tool(
                "find_order",
                "Please look up order 4821 for me.",
                "auto",
                &json!({"order_number": number}),
            ),
            Self::tool(
                "translate",
                "Translate \"good morning\" into Polish.",
                "required",
                &json!({"text": text, "language": text}),
            ),
            Self::tool(
                "book_table",
                "Book a table for 4 people on Friday.",
                "required",
                &json!({"people": number, "day": text}),
            ),
            Self::tool(
                "add_to_list",
                "Put eggs and rice on my shopping list.",
                "required",
                &json!({"items": texts}),
            ),
            Self::schema(
                "city",
                "Give the capital of Kenya and its country, as JSON.",
                &json!({"city": text, "country": text}),
            ),
            Self::schema(
                "sum",
                "What is 17 plus 25? Answer as JSON.",
                &json!({"result": number}),
            ),
            Self::schema(
                "mood",
                "Classify as JSON: \"The soup was cold.\"",
                &json!({"mood": mood, "is_about_food": {"type": "boolean"}}),
            ),
            Self::schema(
                "colours",
                "List three colours as JSON.",
                &json!({"colours": texts}),
            ),
        ]
    }

    fn tool(
        name: &'static str,
        question: &'static str,
        tool_choice: &'static str,
        properties: &Value,
    ) -> Self {
        Self {
            suite: Suite::Tools,
            tool_choice,
            ..Self::schema(name, question, properties)
        }
    }

    fn schema(name: &'static str, question: &'static str, properties: &Value) -> Self {
        let required: Vec<&String> = properties
            .as_object()
            .into_iter()
            .flat_map(|members| members.keys())
            .collect();
        let schema = json!({
            "type": "object", "properties": properties, "required": required, "additionalProperties": false,
        });
        Self {
            name,
            suite: Suite::Schema,
            question,
            schema,
            tool_choice: "",
        }
    }

    pub fn request(&self, max_tokens: u32) -> Value {
        let mut body = json!({"messages": [{"role": "user", "content": self.question}], "max_tokens": max_tokens});
        if self.suite == Suite::Tools {
            let description = self.name.replace('_', " ");
            let function =
                json!({"name": self.name, "description": description, "parameters": self.schema});
            body["tools"] = json!([{"type": "function", "function": function}]);
            body["tool_choice"] = self.tool_choice.into();
        } else {
            let json_schema = json!({"name": self.name, "strict": true, "schema": self.schema});
            body["response_format"] = json!({"type": "json_schema", "json_schema": json_schema});
        }
        body
    }

    pub(super) fn judge(&self, message: &Value, is_cut_short: bool) -> TaskOutcome {
        let function = &message["tool_calls"][0]["function"];
        let content = message["content"].as_str().unwrap_or_default();
        let is_right = match self.suite {
            Suite::Schema => self.accepts(content),
            _ => {
                function["name"] == self.name
                    && self.accepts(function["arguments"].as_str().unwrap_or_default())
            }
        };

        let has_begun_json = self.suite == Suite::Schema && content.trim_start().starts_with('{');

        if is_right {
            TaskOutcome::Valid
        } else if is_cut_short && (is_thinking(message) || has_begun_json || function.is_object()) {
            TaskOutcome::Unfinished
        } else if self.suite == Suite::Schema || function.is_object() {
            TaskOutcome::Invalid
        } else if self.has_call_in(after_thinking(content)) {
            TaskOutcome::LeftInText
        } else {
            TaskOutcome::NoCall
        }
    }

    fn accepts(&self, json: &str) -> bool {
        serde_json::from_str(json).is_ok_and(|value| fits(&value, &self.schema))
    }

    fn has_call_in(&self, text: &str) -> bool {
        CALL_MARKS.iter().any(|mark| text.contains(mark))
            || text.contains(&format!("\"{}\"", self.name))
    }
}

/// Whether a reply shows a model that thinks before it answers. One that hides its thinking has no text yet.
pub fn is_thinking(message: &Value) -> bool {
    let text = |key: &str| message[key].as_str().unwrap_or_default();
    let content = text("content");
    let has_mark = THINKING_MARKS
        .iter()
        .any(|(open, close)| content.contains(open) || content.contains(close));
    let has_said_nothing = content.is_empty() && message["tool_calls"][0].is_null();
    has_mark
        || has_said_nothing
        || !text("reasoning_content").is_empty()
        || !text("reasoning").is_empty()
}

/// A model may well name a tool while it thinks.
fn after_thinking(content: &str) -> &str {
    let after_mark = THINKING_MARKS
        .iter()
        .find_map(|(_, close)| content.rsplit_once(close));
    after_mark.map_or(content, |(_, answer)| answer)
}

/// For the schemas above, whose objects need all their members and allow no others.
fn fits(value: &Value, schema: &Value) -> bool {
    if let Some(allowed) = schema["enum"].as_array() {
        return allowed.contains(value);
    }
    match (schema["type"].as_str(), value) {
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
        let text = |content: &str| json!({"content": content});
        for (message, outcome) in [
            (call("set_timer", r#"{"minutes": 12}"#), TaskOutcome::Valid),
            (
                call("set_timer", r#"{"minutes": "12"}"#),
                TaskOutcome::Invalid,
            ),
            (call("set_timer", r#"{"minute": 12}"#), TaskOutcome::Invalid),
            (call("timer", r#"{"minutes": 12}"#), TaskOutcome::Invalid),
            (
                text(r#"<tool_call>[{"name": "set_timer"}]"#),
                TaskOutcome::LeftInText,
            ),
            (text("I have set a timer."), TaskOutcome::NoCall),
            (
                text(r#"<think>Call "set_timer"?</think>No."#),
                TaskOutcome::NoCall,
            ),
        ] {
            assert_eq!(Task::all()[1].judge(&message, false), outcome, "{message}");
        }
    }

    #[test]
    fn a_model_that_was_cut_short_while_thinking_is_not_judged() {
        let judge = |message: Value| Task::all()[1].judge(&message, true);
        assert_eq!(
            judge(json!({"reasoning_content": "Let me see"})),
            TaskOutcome::Unfinished
        );
        assert_eq!(
            judge(json!({"content": "<think>Let me see"})),
            TaskOutcome::Unfinished
        );
        assert_eq!(
            judge(json!({"content": "Timers are devices that"})),
            TaskOutcome::NoCall
        );
    }
}
