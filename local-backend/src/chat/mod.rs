//! The structure of a reply: its reasoning, its tool calls, and the JSON schema that it must keep to.

mod form;
mod grammar;
mod parser;
mod tools;

#[cfg(test)]
mod tests;

use paceline_protocol::{ApiError, Object};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use grammar::Thinking;
pub(crate) use grammar::{Constraint, Grammars};
use parser::{Parser, Piece, THINK, THOUGHT};
use tools::Tools;

/// Mistral's templates refuse any other.
const CALL_ID_LENGTH: usize = 9;

/// Whether this special token is a part of a chat reply's text.
pub(crate) fn is_marker(token: &str) -> bool {
    form::MARKERS.contains(&token)
}

/// What a request asks of its reply's structure.
pub(crate) struct Structure {
    schema: Option<Value>,
    tools: Option<Tools>,
    thinking: Thinking,
}

impl Structure {
    /// `template` is `None` for a completion. A chat's messages get what that template would leave out.
    pub(crate) fn of(fields: &mut Object, template: Option<&str>) -> Result<Self, ApiError> {
        let mut structure = Self {
            schema: schema_in(fields)?,
            tools: None,
            thinking: Thinking::Never,
        };
        if let Some(template) = template {
            structure.tools = Tools::of(fields, template)?;
            tools::spell_out(fields, template);
            if template.contains(THOUGHT) {
                structure.thinking = Thinking::Perhaps;
            }
        } else if fields.is_set("tools") {
            let message = "`tools` are for a chat, and this is a completion";
            return Err(ApiError::new(400, "unsupported_feature", message).with_param("tools"));
        }
        Ok(structure)
    }

    /// A template may open the reasoning, or close it to turn it off.
    pub(crate) fn follow(&mut self, end_of_prompt: &str) {
        if self.thinking == Thinking::Never {
            return;
        }
        if end_of_prompt.trim_end().ends_with(THINK) {
            self.thinking = Thinking::Begun;
        } else if end_of_prompt.trim_end().ends_with(THOUGHT) {
            self.thinking = Thinking::Never;
        }
    }

    /// `None` if the reply may be any text.
    pub(crate) async fn constraint(
        &self,
        grammars: &Grammars,
    ) -> Result<Option<Constraint>, ApiError> {
        let key = match (&self.schema, &self.tools) {
            (None, None) => return Ok(None),
            (Some(_), _) => "response_format",
            (None, Some(_)) => "tools",
        };
        let grammars = grammars.clone();
        let schema = self.schema.clone();
        let tools = self.tools.clone();
        let thinking = self.thinking;
        let compiling = tokio::task::spawn_blocking(move || {
            grammars.compile(schema.as_ref(), tools.as_ref(), thinking)
        });
        let compiled = compiling
            .await
            .unwrap_or_else(|error| Err(error.to_string()));
        let unusable = |why| {
            ApiError::invalid(
                key,
                format!("the schema in `{key}` cannot be enforced: {why}"),
            )
        };
        compiled.map(Some).map_err(unusable)
    }

    pub(crate) fn splitter(&self) -> Splitter {
        let may_think = self.thinking != Thinking::Never;
        Splitter {
            parser: Parser::new(
                self.tools.clone(),
                may_think,
                self.thinking == Thinking::Begun,
            ),
            calls: 0,
        }
    }
}

fn schema_in(fields: &Object) -> Result<Option<Value>, ApiError> {
    let Some(format) = fields.get::<Value>("response_format") else {
        return Ok(None);
    };
    // The second is where llama.cpp takes it too.
    let given = format["json_schema"]
        .get("schema")
        .or(format.get("schema"))
        .cloned();
    match (format["type"].as_str(), given) {
        (Some("text"), _) => Ok(None),
        (Some("json_object" | "json_schema"), Some(schema)) => Ok(Some(schema)),
        (Some("json_object"), None) => Ok(Some(json!({"type": "object"}))),
        _ => Err(ApiError::invalid(
            "response_format",
            "`response_format` must have the `type` \"text\", \"json_object\", or \"json_schema\" with a `json_schema.schema`",
        )),
    }
}

/// Turns one choice's text into the deltas of a chat.
#[derive(Clone)]
pub(crate) struct Splitter {
    parser: Parser,
    calls: usize,
}

impl Splitter {
    /// Returns the delta, and the finish reason as the client is to see it.
    pub(crate) fn push(
        &mut self,
        text: &str,
        finish_reason: Option<&'static str>,
    ) -> (Object<'static>, Option<&'static str>) {
        let mut content = String::new();
        let mut reasoning = String::new();
        let mut calls: Vec<Value> = Vec::new();
        for piece in self.parser.push(text, finish_reason.is_some()) {
            match piece {
                Piece::Content(text) => content += &text,
                Piece::Reasoning(text) => reasoning += &text,
                Piece::Call(name) => {
                    let id = Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH);
                    let function = json!({"name": name, "arguments": ""});
                    calls.push(json!({"index": self.calls, "id": id, "type": "function", "function": function}));
                    self.calls += 1;
                }
                Piece::Arguments(text) => match calls.last_mut() {
                    Some(call) => call["function"]["arguments"] = text.into(),
                    None => calls
                        .push(json!({"index": self.calls - 1, "function": {"arguments": text}})),
                },
            }
        }

        let mut delta = Object::default();
        if !content.is_empty() || (reasoning.is_empty() && self.calls == 0) {
            delta.set("content", content);
        }
        if !reasoning.is_empty() {
            delta.set("reasoning_content", reasoning);
        }
        if !calls.is_empty() {
            delta.set("tool_calls", calls);
        }
        let has_called = self.calls > 0 && finish_reason == Some("stop");
        (
            delta,
            if has_called {
                Some("tool_calls")
            } else {
                finish_reason
            },
        )
    }
}
