//! A request's tools, and what a chat template needs to be told of them.

use paceline_protocol::{ApiError, Object};
use serde_json::{Value, json};

use super::form::{CallForm, HERMES};

const MOST_TOOLS: usize = 256;
/// For a model whose template says nothing of tools.
const INSTRUCTIONS: &str = "You can call the functions below. To call one, reply with\n\
    <tool_call>\n{\"name\": \"its name\", \"arguments\": {its arguments}}\n</tool_call>\nThe functions are:";

#[derive(Clone, Debug)]
pub(super) struct Tool {
    pub(super) name: String,
    pub(super) parameters: Value,
    pub(super) is_strict: bool,
}

/// Those that the reply may call.
#[derive(Clone, Debug)]
pub(super) struct Tools {
    pub(super) form: &'static CallForm,
    pub(super) offered: Vec<Tool>,
    pub(super) is_required: bool,
    pub(super) allows_several: bool,
}

impl Tools {
    /// `None` if the reply may call none.
    pub(super) fn of(fields: &Object, template: &str) -> Result<Option<Self>, ApiError> {
        let choice: Value = fields.get("tool_choice").unwrap_or(json!("auto"));
        let named = choice["function"]["name"].as_str();
        if named.is_none() && !matches!(choice.as_str(), Some("auto" | "none" | "required")) {
            let message = "`tool_choice` must be \"auto\", \"none\", \"required\" or one function";
            return Err(ApiError::invalid("tool_choice", message));
        }

        let mut offered = read(fields)?;
        offered.retain(|tool| choice != "none" && named.is_none_or(|name| name == tool.name));
        let is_required = named.is_some() || choice == "required";
        if offered.is_empty() && is_required {
            return Err(ApiError::invalid(
                "tool_choice",
                "`tool_choice` asks for a tool that `tools` does not have",
            ));
        } else if offered.is_empty() {
            return Ok(None);
        }
        let unknown = || {
            let message = "this model's template has a form of tool calls that the bundled engine does not read";
            ApiError::new(400, "unsupported_feature", message).with_param("tools")
        };
        Ok(Some(Self {
            form: form_of(template).ok_or_else(unknown)?,
            offered,
            is_required,
            allows_several: named.is_none() && fields.get("parallel_tool_calls") != Some(false),
        }))
    }
}

fn form_of(template: &str) -> Option<&'static CallForm> {
    if template.contains("tools") {
        CallForm::of(template)
    } else {
        Some(&HERMES)
    }
}

fn read(fields: &Object) -> Result<Vec<Tool>, ApiError> {
    let invalid = || {
        let message = format!(
            "`tools` must be a list of at most {MOST_TOOLS} functions, each named in letters, digits and `_-.:`"
        );
        ApiError::invalid("tools", message)
    };
    let tool = |entry: &Value| {
        let function = &entry["function"];
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "_-.:".contains(character);
        let name = function["name"]
            .as_str()
            .filter(|name| !name.is_empty() && name.chars().all(is_plain))?;
        let mut parameters = json!({"type": "object", "additionalProperties": false});
        for (key, value) in function["parameters"].as_object().into_iter().flatten() {
            parameters[key] = value.clone();
        }
        Some(Tool {
            name: name.to_owned(),
            parameters,
            is_strict: function["strict"] == true,
        })
    };
    if !fields.is_set("tools") {
        return Ok(Vec::new());
    }
    let listed: Option<Vec<Value>> = fields.get("tools");
    let listed = listed
        .filter(|all| all.len() <= MOST_TOOLS)
        .ok_or_else(invalid)?;
    listed
        .iter()
        .map(|entry| tool(entry).ok_or_else(invalid))
        .collect()
}

/// Writes into the messages whatever of tools, calls and results this template would leave out.
pub(super) fn spell_out(fields: &mut Object, template: &str) {
    let knows_tools = template.contains("tools");
    let messages: Option<Vec<Value>> = fields.get("messages");
    let (Some(mut messages), Some(form)) = (messages, form_of(template)) else {
        return;
    };

    for message in messages.iter_mut().filter(|message| message.is_object()) {
        if let Some(calls) = message["tool_calls"]
            .as_array()
            .filter(|calls| !calls.is_empty())
            && !template.contains("tool_calls")
        {
            let calls = form.write(calls);
            surround(message, "", &calls);
        }
        if message["role"] == "tool" && !knows_tools {
            message["role"] = "user".into();
            surround(message, "<tool_response>\n", "\n</tool_response>");
        }
    }

    let tools: Vec<Value> = fields.get("tools").unwrap_or_default();
    if !tools.is_empty() && !knows_tools {
        let listed: String = tools
            .iter()
            .map(|tool| format!("\n{}", tool["function"]))
            .collect();
        match messages
            .first_mut()
            .filter(|first| first["role"] == "system")
        {
            Some(system) => surround(system, "", &format!("\n\n{INSTRUCTIONS}{listed}")),
            None => messages.insert(
                0,
                json!({"role": "system", "content": format!("{INSTRUCTIONS}{listed}")}),
            ),
        }
    }
    fields.set("messages", messages);
}

fn surround(message: &mut Value, before: &str, after: &str) {
    match &mut message["content"] {
        Value::Array(parts) => {
            parts.insert(0, json!({"text": before.trim_end()}));
            parts.push(json!({"text": after.trim_start()}));
        }
        content => {
            *content = [before, content.as_str().unwrap_or_default(), after]
                .concat()
                .into();
        }
    }
}
