//! How each family of models writes a tool call.

use serde_json::Value;

/// Calls are `opener start NAME after_name ARGUMENTS after_arguments`, any more after `between`, and then `end`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct CallForm {
    /// The first is the one that the template teaches.
    pub(super) openers: &'static [&'static str],
    /// Whether an opener counts only at the start of a reply.
    pub(super) opens_reply: bool,
    pub(super) start: &'static str,
    pub(super) after_name: &'static str,
    pub(super) after_arguments: &'static str,
    /// `None` if a reply has one call at most.
    pub(super) between: Option<&'static str>,
    pub(super) end: &'static str,
}

/// Also Qwen's and Granite 4's.
pub(super) const HERMES: CallForm = CallForm {
    openers: &["<tool_call>"],
    opens_reply: false,
    start: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    after_arguments: "}\n</tool_call>",
    between: Some("\n<tool_call>\n{\"name\": \""),
    end: "",
};
pub(super) const LLAMA_3: CallForm = CallForm {
    openers: &["{\"name\": \""],
    opens_reply: true,
    start: "",
    after_name: "\", \"parameters\": ",
    after_arguments: "}",
    between: None,
    end: "",
};
pub(super) const MISTRAL: CallForm = CallForm {
    openers: &["[TOOL_CALLS]"],
    start: "[{\"name\": \"",
    after_arguments: "}",
    between: Some(", {\"name\": \""),
    end: "]",
    ..HERMES
};
/// From Mistral Small 3.2 on.
pub(super) const NEWER_MISTRAL: CallForm = CallForm {
    start: "",
    after_name: "[ARGS]",
    after_arguments: "",
    between: Some("[TOOL_CALLS]"),
    end: "",
    ..MISTRAL
};
/// The small models often spell the opener in other ways.
pub(super) const GRANITE_3: CallForm = CallForm {
    openers: &["<|tool_call|>", "<tool_call>", "<function_call>"],
    ..MISTRAL
};

/// What a template has in it, and the form that this shows. The first that fits counts.
const SIGNS: [(&str, Option<&CallForm>); 7] = [
    ("[ARGS]", Some(&NEWER_MISTRAL)),
    ("[TOOL_CALLS]", Some(&MISTRAL)),
    ("<function=", None),
    ("<arg_key>", None),
    ("<tool_call>", Some(&HERMES)),
    ("<|start_of_role|>", Some(&GRANITE_3)),
    ("<|start_header_id|>", Some(&LLAMA_3)),
];

/// The special tokens that are a part of a reply's text, since its parts are told by them.
pub(super) const MARKERS: [&str; 7] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
];

impl CallForm {
    /// `None` for a template that teaches a form which we cannot read.
    pub(super) fn of(template: &str) -> Option<&'static Self> {
        SIGNS.iter().find(|(sign, _)| template.contains(sign))?.1
    }

    /// As the model would have written these calls of an earlier reply.
    pub(super) fn write(&self, calls: &[Value]) -> String {
        let write_one = |call: &Value| {
            let [name, arguments] =
                ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap_or_default());
            [name, self.after_name, arguments, self.after_arguments].concat()
        };
        let calls: Vec<String> = calls.iter().map(write_one).collect();
        [
            self.openers[0],
            self.start,
            &calls.join(self.between.unwrap_or("\n")),
            self.end,
        ]
        .concat()
    }
}
