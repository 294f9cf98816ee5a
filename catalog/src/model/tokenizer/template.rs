//! A model's Jinja chat template, rendered as Hugging Face transformers does.

use minijinja::{Environment, Error, ErrorKind};
use paceline_protocol::{ApiError, Object};
use serde_json::{Map, Value};

use super::python;

const DEFAULT: &str = "default";
/// Some models have a template apart for requests with tools.
const WITH_TOOLS: &str = "tool_use";

pub(super) struct ChatTemplate {
    /// A template that does not compile spoils chat, but not the tokenizer that came with it.
    environment: Result<Environment<'static>, String>,
    special_tokens: Map<String, Value>,
    knows_developer: bool,
    pub(super) source_for_tools: String,
}

impl ChatTemplate {
    /// The template in a `tokenizer_config.json`: one, or a list of named ones.
    pub(super) fn source_in(config: &Value, name: &str) -> Option<String> {
        let template = match &config["chat_template"] {
            Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
            template => (name == DEFAULT).then_some(template)?,
        };
        template.as_str().map(str::to_owned)
    }

    pub(super) fn new(source: String, config: &Value) -> Self {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        environment.add_filter("tojson", python::tojson);
        environment.add_filter("string", python::string);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        let knows_developer = source.contains("developer");
        let source_for_tools = Self::source_in(config, WITH_TOOLS).unwrap_or(source.clone());
        let mut sources = [(DEFAULT, source)]
            .into_iter()
            .chain(Self::source_in(config, WITH_TOOLS).map(|source| (WITH_TOOLS, source)));
        let compiled = sources.try_for_each(|(name, source)| {
            environment.add_template_owned(name, without_generation_tags(&source))
        });
        let compiled = compiled.map_err(|error| error.to_string());
        let special_tokens = ["bos_token", "eos_token", "unk_token", "pad_token"]
            .into_iter()
            .filter_map(|name| {
                let token = config[name].as_str().or(config[name]["content"].as_str())?;
                Some((name.to_owned(), token.into()))
            });

        Self {
            environment: compiled.map(|()| environment),
            special_tokens: special_tokens.collect(),
            knows_developer,
            source_for_tools,
        }
    }

    pub(super) fn render(&self, fields: &Object) -> Result<String, ApiError> {
        let refused = |cause: &dyn std::fmt::Display| {
            ApiError::invalid(
                "messages",
                format!("the chat template cannot render these messages: {cause}"),
            )
        };
        let mut messages: Vec<Map<String, Value>> = fields
            .get("messages")
            .ok_or_else(|| refused(&"each must be an object"))?;
        for (position, message) in messages.iter_mut().enumerate() {
            let content = message.entry("content").or_insert(Value::Null);
            let (text, complete) = text_of(content);
            if !complete {
                return Err(refused(&format_args!(
                    "`messages[{position}]` holds more than text, such as an image"
                )));
            }
            if !content.is_null() {
                *content = text.into();
            }

            self.normalize(message);
            if !message.get("role").is_some_and(Value::is_string) {
                return Err(refused(&format_args!(
                    "`messages[{position}]` has no `role`"
                )));
            }
        }

        let mut context: Map<String, Value> =
            fields.get("chat_template_kwargs").unwrap_or_default();
        context.extend(self.special_tokens.clone());
        for key in ["tools", "documents"] {
            context.insert(
                key.into(),
                fields
                    .get(key)
                    .or(context.get(key).cloned())
                    .unwrap_or(Value::Null),
            );
        }

        context.insert(
            "add_generation_prompt".into(),
            fields.get("add_generation_prompt").unwrap_or(true).into(),
        );
        context.insert("messages".into(), messages.into());
        let environment = self.environment.as_ref().map_err(|error| refused(error))?;
        let for_tools = environment
            .get_template(WITH_TOOLS)
            .ok()
            .filter(|_| fields.is_set("tools"));
        let template = for_tools
            .map_or_else(|| environment.get_template(DEFAULT), Ok)
            .map_err(|error| refused(&error))?;
        let rendered = template.render(&context).or_else(|_| {
            // Clients send no content with a tool call, which many templates cannot take.
            let messages = context["messages"].as_array_mut().into_iter().flatten();
            for message in messages.filter(|message| message["content"].is_null()) {
                message["content"] = "".into();
            }
            template.render(&context)
        });
        rendered.map_err(|error| refused(&error))
    }

    /// From the API's form of a message to the one that templates are written for.
    fn normalize(&self, message: &mut Map<String, Value>) {
        message.retain(|key, value| key == "content" || !value.is_null());
        if let Some(role) = message
            .get_mut("role")
            .filter(|role| *role == "developer" && !self.knows_developer)
        {
            *role = "system".into();
        }

        let calls = message
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(parsed) = arguments
                .as_str()
                .and_then(|text| serde_json::from_str(text).ok())
            {
                *arguments = Value::Object(parsed);
            }
        }
    }
}

/// They mark what a model is trained on, and render their contents as a block that is always taken does.
fn without_generation_tags(source: &str) -> String {
    let piece = |piece: &str| {
        let name = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match name {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(piece).collect::<Vec<_>>().join("{%")
}

/// Everything that a request's messages say, without a template.
pub fn chat_text(fields: &Object) -> String {
    let messages: Vec<Value> = fields.get("messages").unwrap_or_default();
    messages
        .iter()
        .map(|message| text_of(&message["content"]).0)
        .collect::<Vec<_>>()
        .join("\n")
}

/// A message's text, and whether that is all that it holds.
fn text_of(content: &Value) -> (String, bool) {
    match content {
        Value::String(text) => (text.clone(), true),
        Value::Array(parts) => {
            let texts: Vec<&str> = parts
                .iter()
                .filter_map(|part| part["text"].as_str())
                .collect();
            (texts.join("\n"), texts.len() == parts.len())
        }
        other => (String::new(), other.is_null()),
    }
}
