//! A model's Jinja chat template, rendered as Hugging Face transformers does.

use minijinja::{Environment, Error, ErrorKind};
use paceline_protocol::{ApiError, Object};
use serde_json::{Map, Value};

const NAME: &str = "chat";

pub(super) struct ChatTemplate {
    /// A template that does not compile spoils chat, but not the tokenizer that came with it.
    environment: Result<Environment<'static>, String>,
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// The template in a `tokenizer_config.json`: one, or a list of named ones.
    pub(super) fn source_in(config: &Value) -> Option<String> {
        let template = match &config["chat_template"] {
            Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
            template => template,
        };
        template.as_str().map(str::to_owned)
    }

    pub(super) fn new(source: String, config: &Value) -> Self {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now())
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        let compiled = environment.add_template_owned(NAME, source).map_err(|error| error.to_string());
        let special_tokens =
            ["bos_token", "eos_token", "unk_token", "pad_token"].into_iter().filter_map(|name| {
                let token = config[name].as_str().or(config[name]["content"].as_str())?;
                Some((name.to_owned(), token.into()))
            });
        Self { environment: compiled.map(|()| environment), special_tokens: special_tokens.collect() }
    }

    pub(super) fn render(&self, fields: &Object) -> Result<String, ApiError> {
        let refused = |cause: &dyn std::fmt::Display| {
            ApiError::invalid("messages", format!("the chat template cannot render these messages: {cause}"))
        };
        let mut messages: Vec<Map<String, Value>> =
            fields.get("messages").ok_or_else(|| refused(&"each must be an object"))?;
        for (position, message) in messages.iter_mut().enumerate() {
            let content = message.entry("content").or_insert(Value::Null);
            let (text, complete) = text_of(content);
            if !complete {
                return Err(refused(&format_args!(
                    "`messages[{position}]` holds more than text, such as an image"
                )));
            }
            *content = text.into();
            if !message.get("role").is_some_and(Value::is_string) {
                return Err(refused(&format_args!("`messages[{position}]` has no `role`")));
            }
        }
        let mut context: Map<String, Value> = fields.get("chat_template_kwargs").unwrap_or_default();
        context.extend(self.special_tokens.clone());
        context.insert("messages".into(), messages.into());
        context.insert(
            "add_generation_prompt".into(),
            fields.get("add_generation_prompt").unwrap_or(true).into(),
        );
        let environment = self.environment.as_ref().map_err(|error| refused(error))?;
        environment
            .get_template(NAME)
            .and_then(|template| template.render(context))
            .map_err(|error| refused(&error))
    }
}

/// Everything that a request's messages say, without a template.
pub fn chat_text(fields: &Object) -> String {
    let messages: Vec<Value> = fields.get("messages").unwrap_or_default();
    messages.iter().map(|message| text_of(&message["content"]).0).collect::<Vec<_>>().join("\n")
}

/// A message's text, and whether that is all that it holds.
fn text_of(content: &Value) -> (String, bool) {
    match content {
        Value::String(text) => (text.clone(), true),
        Value::Array(parts) => {
            let texts: Vec<&str> = parts.iter().filter_map(|part| part["text"].as_str()).collect();
            (texts.join("\n"), texts.len() == parts.len())
        }
        other => (String::new(), other.is_null()),
    }
}
