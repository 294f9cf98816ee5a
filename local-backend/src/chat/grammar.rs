//! Keeps a reply to a JSON schema or to its tools, with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use paceline_catalog::LocalTokenizer;
use paceline_protocol::ApiError;
use serde_json::{Value, json};

use super::form::MARKERS;
use super::parser::{THINK, THOUGHT};
use super::tools::{Tool, Tools};
use crate::shape::Shape;

/// Whether a reply begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Thinking {
    Never,
    Perhaps,
    /// The template has opened it.
    Begun,
}

/// Compiles the grammars of one model.
#[derive(Clone)]
pub(crate) struct Grammars {
    tokenizer: Arc<LocalTokenizer>,
    vocabulary: usize,
    stop_tokens: Vec<u32>,
    /// Made at its first use, since that takes a moment and some memory.
    factory: Arc<OnceLock<Result<ParserFactory, String>>>,
}

/// Where one choice stands in its grammar.
pub(crate) struct Constraint(Matcher);

impl Grammars {
    pub(crate) fn new(tokenizer: Arc<LocalTokenizer>, shape: &Shape) -> Self {
        Self {
            tokenizer,
            vocabulary: shape.vocabulary,
            stop_tokens: shape.stop_tokens.clone(),
            factory: Arc::default(),
        }
    }

    /// A tool that is not strict may have a schema that cannot be compiled. Its arguments are then any object.
    pub(super) fn compile(
        &self,
        schema: Option<&Value>,
        tools: Option<&Tools>,
        thinking: Thinking,
    ) -> Result<Constraint, String> {
        let exact = self.matcher(lark(schema, tools, thinking));
        let (Err(_), Some(tools)) = (&exact, tools) else {
            return exact;
        };
        let mut tools = tools.clone();
        for tool in tools.offered.iter_mut().filter(|tool| !tool.is_strict) {
            if self
                .matcher(format!("start: {}", json_rule(&tool.parameters, true)))
                .is_err()
            {
                tool.parameters = json!({"type": "object"});
            }
        }
        self.matcher(lark(schema, Some(&tools), thinking))
    }

    fn matcher(&self, lark: String) -> Result<Constraint, String> {
        let factory = self.factory.get_or_init(|| self.make_factory()).as_ref()?;
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        match matcher.get_error() {
            Some(error) => Err(first_line(&error)),
            None => Ok(Constraint(matcher)),
        }
    }

    fn make_factory(&self) -> Result<ParserFactory, String> {
        let mut words = self.tokenizer.bytes_by_id();
        words.resize(self.vocabulary, Vec::new());
        for (id, word) in (0..).zip(&mut words) {
            let is_marker = MARKERS.iter().any(|marker| marker.as_bytes() == word);
            if self.stop_tokens.contains(&id) || (self.tokenizer.is_special(id) && !is_marker) {
                word.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }

        let mut stops = self.stop_tokens.clone();
        stops.retain(|&id| (id as usize) < words.len());
        let first = *stops
            .first()
            .ok_or("the model has no token that ends a reply")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stops)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Constraint {
    pub(crate) fn for_another_choice(&self) -> Self {
        Self(self.0.deep_clone())
    }

    /// Trying one token costs far less than listing all that may come. `pick` gets that list if `likely` may not.
    pub(crate) fn advance(
        &mut self,
        likely: u32,
        pick: impl FnOnce(&SimpleVob) -> Result<u32, ApiError>,
    ) -> Result<u32, ApiError> {
        let failed = |error: &dyn std::fmt::Display| {
            let message = format!(
                "the reply cannot be kept to its schema: {}",
                first_line(&error.to_string())
            );
            ApiError::invalid("response_format", message)
        };
        let is_allowed = self
            .0
            .validate_tokens(&[likely])
            .map_err(|error| failed(&error))?
            == 1;
        let token = if is_allowed {
            likely
        } else {
            pick(&self.0.compute_mask().map_err(|error| failed(&error))?)?
        };
        self.0
            .consume_token(token)
            .map_err(|error| failed(&error))?;
        Ok(token)
    }

    /// Whether nothing more may follow.
    pub(crate) fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}

fn first_line(error: &str) -> String {
    error.lines().next().unwrap_or_default().to_owned()
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Without free whitespace, in which a small model would lose its way.
fn json_rule(schema: &Value, is_lenient: bool) -> String {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({"allOf": [schema]})
    };
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "coerce_one_of": is_lenient, "lenient": is_lenient,
    });
    format!("%json {schema}")
}

fn lark(schema: Option<&Value>, tools: Option<&Tools>, thinking: Thinking) -> String {
    let mut rules = vec![r"TEXT: /(?s:.*)/".to_owned()];
    let mut replies = Vec::new();
    let is_call_required = tools.is_some_and(|tools| tools.is_required);
    if let Some(schema) = schema.filter(|_| !is_call_required) {
        rules.push(format!("answer: {}", json_rule(schema, false)));
        replies.push("answer".to_owned());
    }
    let is_free = schema.is_none() && !is_call_required;
    if let Some(tools) = tools {
        rules.extend(call_rules(tools));
        let form = tools.form;
        let openers: Vec<String> = form.openers.iter().copied().map(quoted).collect();
        if is_free {
            // A lazy lexeme ends at its first match, and takes over from the text that it overlaps.
            let before = if form.opens_reply {
                r"/\s*(<think>(?s:.*)<\/think>)?\s*/"
            } else {
                "TEXT"
            };
            rules.push(format!("opening[lazy]: {before} ({})", openers.join(" | ")));
            rules.push("prose: TEXT".to_owned());
            replies.extend(["opening calls".to_owned(), "prose".to_owned()]);
        } else {
            replies.push(format!("{} calls", openers[0]));
        }
    }

    let replies = replies.join(" | ");
    rules.push(format!("thought[lazy]: TEXT {}", quoted(THOUGHT)));
    let gap = if is_free { "" } else { r#""\n\n""# };
    rules.push(match thinking {
        Thinking::Never => format!("start: {replies}"),
        Thinking::Perhaps if is_free => format!("start: {replies}"),
        Thinking::Perhaps => format!("start: ({} thought {gap})? ({replies})", quoted(THINK)),
        Thinking::Begun => format!("start: thought {gap} ({replies})"),
    });
    rules.join("\n")
}

fn call_rules(tools: &Tools) -> Vec<String> {
    let form = tools.form;
    let literal = |text: &str| {
        if text.is_empty() {
            String::new()
        } else {
            quoted(text)
        }
    };
    let arguments = |(number, tool): (usize, &Tool)| {
        format!(
            "arguments_{number}: {}",
            json_rule(&tool.parameters, !tool.is_strict)
        )
    };
    let call = |(number, tool): (usize, &Tool)| {
        format!(
            "{} arguments_{number}",
            quoted(&[&tool.name, form.after_name].concat())
        )
    };
    let each = || tools.offered.iter().enumerate();
    let calls: Vec<String> = each().map(call).collect();
    let between = form.between.filter(|_| tools.allows_several);
    let more = between.map_or(String::new(), |between| {
        format!("({} call)*", quoted(between))
    });

    let mut rules: Vec<String> = each().map(arguments).collect();
    rules.push(format!(
        "call: ({}) {}",
        calls.join(" | "),
        literal(form.after_arguments)
    ));
    rules.push(format!(
        "calls: {} call {more} {}",
        literal(form.start),
        literal(form.end)
    ));
    rules
}

#[cfg(test)]
pub(super) fn allows(lark_of: (Option<&Value>, Option<&Tools>, Thinking), text: &str) -> bool {
    let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let grammar = TopLevelGrammar::from_lark(lark(lark_of.0, lark_of.1, lark_of.2));
    let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).unwrap()));
    let is_taken = |byte: u8| {
        matcher
            .validate_tokens(&[byte.into()])
            .is_ok_and(|count| count == 1)
            && matcher.consume_token(byte.into()).is_ok()
    };
    text.bytes().all(is_taken) && matcher.is_accepting().unwrap()
}
