//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{
    Fields, add_call, cannot_carry, content, function, image_part, list, named_choice,
    of_unknown_type, rename, response_format, sift, text_part,
};
use crate::ApiError;

const DROPPED: [&str; 5] = [
    "metadata",
    "service_tier",
    "thinking",
    "cache_control",
    "context_management",
];
const REFUSED: [&str; 2] = ["container", "mcp_servers"];

pub(crate) fn from_messages(fields: &mut Fields) -> Result<(), ApiError> {
    sift(fields, &DROPPED, &REFUSED)?;
    rename(fields, "stop_sequences", "stop");

    let mut messages = Vec::new();
    if let Some(system) = fields.remove("system") {
        add_message(&mut messages, &"system".into(), &system)?;
    }
    for message in list("messages", &fields.remove("messages").unwrap_or_default())? {
        add_message(&mut messages, &message["role"], &message["content"])?;
    }
    if messages
        .last()
        .is_some_and(|last| last["role"] == "assistant")
    {
        return Err(cannot_carry(
            "messages",
            "a last message of the assistant's, for the reply to continue,",
        ));
    }
    fields.insert("messages".to_owned(), messages.into());

    let configured = fields
        .remove("output_config")
        .and_then(|config| config.get("format").cloned());
    if let Some(format) = configured.or(fields.remove("output_format")) {
        fields.insert("response_format".to_owned(), response_format(&format));
    }
    translate_tools(fields)
}

fn translate_tools(fields: &mut Fields) -> Result<(), ApiError> {
    let choice = fields.remove("tool_choice");
    let Some(tools) = fields.remove("tools").filter(|tools| *tools != json!([])) else {
        return Ok(());
    };
    let translate = |tool: &Value| match tool["type"].as_str() {
        None | Some("custom") => Ok(function(tool, &tool["input_schema"])),
        Some(_) => Err(of_unknown_type("tools", tool)),
    };
    let tools: Result<Value, _> = list("tools", &tools)?.iter().map(translate).collect();
    fields.insert("tools".to_owned(), tools?);

    let Some(choice) = choice else {
        return Ok(());
    };
    let translated = match choice["type"].as_str() {
        Some(same @ ("auto" | "none")) => same.into(),
        Some("any") => "required".into(),
        Some("tool") => named_choice(&choice["name"]),
        _ => return Err(of_unknown_type("tool_choice", &choice)),
    };
    fields.insert("tool_choice".to_owned(), translated);
    if choice["disable_parallel_tool_use"] == true {
        fields.insert("parallel_tool_calls".to_owned(), false.into());
    }
    Ok(())
}

/// Each result of a tool becomes a message of its own, before the rest.
fn add_message(messages: &mut Vec<Value>, role: &Value, blocks: &Value) -> Result<(), ApiError> {
    let mut message = json!({"role": role, "content": blocks.as_str()});
    if blocks.is_string() {
        messages.push(message);
        return Ok(());
    }

    let mut parts = Vec::new();
    for block in list("messages", blocks)? {
        match block["type"].as_str() {
            Some("tool_use") => add_call(
                &mut message,
                &block["id"],
                &block["name"],
                block["input"].to_string().into(),
            ),
            Some("tool_result") => {
                let result = match &block["content"] {
                    Value::Array(blocks) => {
                        content(blocks.iter().map(part).collect::<Result<_, _>>()?)
                    }
                    text => text.as_str().unwrap_or_default().into(),
                };
                messages.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}));
            }
            Some("thinking") => message["reasoning_content"] = block["thinking"].clone(),
            Some("redacted_thinking") => {}
            _ => parts.push(part(block)?),
        }
    }
    if !parts.is_empty() || role == "assistant" {
        message["content"] = content(parts);
        messages.push(message);
    }
    Ok(())
}

fn part(block: &Value) -> Result<Value, ApiError> {
    let source = |key: &str| block["source"][key].as_str().unwrap_or_default();
    match (block["type"].as_str(), source("type")) {
        (Some("text"), _) => Ok(text_part(&block["text"])),
        (Some("image"), "url") => Ok(image_part(source("url"))),
        (Some("image"), "base64") => Ok(image_part(format!(
            "data:{};base64,{}",
            source("media_type"),
            source("data")
        ))),
        _ => Err(of_unknown_type("messages", block)),
    }
}
