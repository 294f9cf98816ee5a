//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{
    Fields, add_call, content, function, image_part, list, named_choice, of_unknown_type, rename,
    response_format, sift, text_part,
};
use crate::ApiError;

const DROPPED: [&str; 9] = [
    "store",
    "include",
    "metadata",
    "truncation",
    "service_tier",
    "stream_options",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
];
const REFUSED: [&str; 5] = [
    "previous_response_id",
    "conversation",
    "prompt",
    "background",
    "max_tool_calls",
];

pub(crate) fn from_responses(fields: &mut Fields) -> Result<(), ApiError> {
    sift(fields, &DROPPED, &REFUSED)?;
    rename(fields, "max_output_tokens", "max_tokens");

    let instructions = fields.remove("instructions");
    let mut messages: Vec<Value> = instructions
        .iter()
        .map(|text| json!({"role": "system", "content": text}))
        .collect();
    match fields.remove("input").unwrap_or_default() {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        items => {
            for item in list("input", &items)? {
                add_item(&mut messages, item)?;
            }
        }
    }
    fields.insert("messages".to_owned(), messages.into());

    if let Some(format) = fields
        .remove("text")
        .and_then(|text| text.get("format").cloned())
    {
        fields.insert("response_format".to_owned(), response_format(&format));
    }
    if let Some(effort) = fields
        .remove("reasoning")
        .and_then(|reasoning| reasoning.get("effort").cloned())
    {
        fields.insert("reasoning_effort".to_owned(), effort);
    }
    translate_tools(fields)
}

fn translate_tools(fields: &mut Fields) -> Result<(), ApiError> {
    let choice = fields.remove("tool_choice");
    let Some(tools) = fields.remove("tools").filter(|tools| *tools != json!([])) else {
        fields.remove("parallel_tool_calls");
        return Ok(());
    };
    let translate = |tool: &Value| match tool["type"].as_str() {
        Some("function") => Ok(function(tool, &tool["parameters"])),
        _ => Err(of_unknown_type("tools", tool)),
    };
    let tools: Result<Value, _> = list("tools", &tools)?.iter().map(translate).collect();
    fields.insert("tools".to_owned(), tools?);

    let translated = match choice {
        None => return Ok(()),
        Some(word @ Value::String(_)) => word,
        Some(choice) if choice["type"] == "function" => named_choice(&choice["name"]),
        Some(choice) => return Err(of_unknown_type("tool_choice", &choice)),
    };
    fields.insert("tool_choice".to_owned(), translated);
    Ok(())
}

fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<(), ApiError> {
    match (
        item["type"].as_str().unwrap_or("message"),
        item["role"].as_str(),
    ) {
        ("message", Some("assistant")) => {
            let text = parts(&item["content"])?;
            let reply = reply_under_way(messages);
            if reply["content"] == "" {
                reply["content"] = text;
            } else {
                messages.push(json!({"role": "assistant", "content": text}));
            }
        }
        ("message", role) => {
            let role = role.map(|role| if role == "developer" { "system" } else { role });
            messages.push(json!({"role": role, "content": parts(&item["content"])?}));
        }
        ("function_call", _) => {
            add_call(
                reply_under_way(messages),
                &item["call_id"],
                &item["name"],
                item["arguments"].clone(),
            );
        }
        ("function_call_output", _) => {
            messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": parts(&item["output"])?}));
        }
        ("reasoning", _) if item["content"].is_array() => {
            reply_under_way(messages)["reasoning_content"] = parts(&item["content"])?;
        }
        ("reasoning", _) => {}
        _ => return Err(of_unknown_type("input", item)),
    }
    Ok(())
}

/// One reply's reasoning, text and calls are items of their own here, and one message in a chat.
fn reply_under_way(messages: &mut Vec<Value>) -> &mut Value {
    if messages
        .last()
        .is_none_or(|last| last["role"] != "assistant")
    {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn parts(given: &Value) -> Result<Value, ApiError> {
    if given.is_string() {
        return Ok(given.clone());
    }
    let part = |part: &Value| match part["type"].as_str() {
        Some("input_text" | "output_text" | "reasoning_text") => Ok(text_part(&part["text"])),
        Some("refusal") => Ok(text_part(&part["refusal"])),
        Some("input_image") if part["image_url"].is_string() => {
            Ok(image_part(part["image_url"].clone()))
        }
        _ => Err(of_unknown_type("input", part)),
    };
    Ok(content(
        list("input", given)?
            .iter()
            .map(part)
            .collect::<Result<_, _>>()?,
    ))
}
