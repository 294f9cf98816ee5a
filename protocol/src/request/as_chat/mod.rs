//! A request of the Messages or the Responses API as a chat, for an engine that lacks those routes.

mod messages;
mod responses;

use serde_json::{Map, Value, json};

use crate::{ApiError, ErrorKind};

pub(super) use messages::from_messages;
pub(super) use responses::from_responses;

/// The members that neither API knows stay as they are, for the engine.
type Fields = Map<String, Value>;

/// Another backend may have the route itself.
fn cannot_carry(param: &str, what: impl std::fmt::Display) -> ApiError {
    let message = format!("{what} cannot be translated for an engine that has only chat");
    ApiError::new(400, "unsupported_feature", message)
        .with_param(param)
        .with_kind(ErrorKind::Unsupported)
}

fn of_unknown_type(param: &str, item: &Value) -> ApiError {
    let kind = item["type"].as_str().unwrap_or("none");
    cannot_carry(param, format_args!("the type `{kind:.60}` in `{param}`"))
}

/// Takes out the members that ask for nothing of the reply, and refuses those that a chat cannot do.
fn sift(fields: &mut Fields, dropped: &[&str], refused: &[&str]) -> Result<(), ApiError> {
    fields.retain(|key, value| !value.is_null() && !dropped.contains(&key.as_str()));
    for &key in refused {
        if fields
            .remove(key)
            .is_some_and(|value| value != false && value != json!([]))
        {
            return Err(cannot_carry(key, format_args!("`{key}`")));
        }
    }
    Ok(())
}

fn rename(fields: &mut Fields, from: &str, to: &str) {
    if let Some(value) = fields.remove(from) {
        fields.insert(to.to_owned(), value);
    }
}

fn list<'a>(param: &str, value: &'a Value) -> Result<&'a [Value], ApiError> {
    let wrong = || {
        ApiError::invalid(
            param,
            format!("`{param}` is missing, or has something else where a list belongs"),
        )
    };
    value.as_array().map(Vec::as_slice).ok_or_else(wrong)
}

fn text_part(text: &Value) -> Value {
    json!({"type": "text", "text": text})
}

fn image_part(url: impl Into<Value>) -> Value {
    json!({"type": "image_url", "image_url": {"url": url.into()}})
}

/// A plain string where it can be, since not every engine takes a list.
fn content(parts: Vec<Value>) -> Value {
    let texts: Option<Vec<&str>> = parts.iter().map(|part| part["text"].as_str()).collect();
    match texts {
        Some(texts) => texts.join("\n").into(),
        None => parts.into(),
    }
}

fn function(tool: &Value, parameters: &Value) -> Value {
    let mut function = json!({"name": tool["name"]});
    for (key, value) in [
        ("description", &tool["description"]),
        ("parameters", parameters),
        ("strict", &tool["strict"]),
    ] {
        if !value.is_null() {
            function[key] = value.clone();
        }
    }
    json!({"type": "function", "function": function})
}

fn named_choice(name: &Value) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

fn add_call(message: &mut Value, id: &Value, name: &Value, arguments: Value) {
    let call =
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    match &mut message["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        none => *none = json!([call]),
    }
}

fn response_format(format: &Value) -> Value {
    let mut schema =
        json!({"name": format["name"].as_str().unwrap_or("reply"), "schema": format["schema"]});
    if format["strict"].is_boolean() {
        schema["strict"] = format["strict"].clone();
    }
    match format["type"].as_str() {
        Some("json_schema") => json!({"type": "json_schema", "json_schema": schema}),
        _ => format.clone(),
    }
}
