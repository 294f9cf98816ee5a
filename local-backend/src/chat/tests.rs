//! Each form of call, through the grammar and the parser.

use paceline_protocol::Object;
use serde_json::{Value, json};

use super::form::{CallForm, GRANITE_3, HERMES, LLAMA_3, MISTRAL, NEWER_MISTRAL};
use super::grammar::{Thinking, allows};
use super::parser::{Parser, Piece};
use super::tools::{Tools, spell_out};

const ARGUMENTS: &str = r#"{"city": "é} \"{"}"#;
/// `@` stands for the arguments.
const REPLIES: [(&CallForm, &str, usize); 5] = [
    (
        &HERMES,
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call>\n<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call>",
        2,
    ),
    (&LLAMA_3, r#"{"name": "weather", "parameters": @}"#, 1),
    (
        &MISTRAL,
        r#"[TOOL_CALLS][{"name": "weather", "arguments": @}, {"name": "weather", "arguments": @}]"#,
        2,
    ),
    (
        &NEWER_MISTRAL,
        "[TOOL_CALLS]weather[ARGS]@[TOOL_CALLS]weather[ARGS]@",
        2,
    ),
    (
        &GRANITE_3,
        r#"<|tool_call|>[{"name": "weather", "arguments": @}]"#,
        1,
    ),
];

fn request(choice: &str) -> String {
    let parameters = json!({"properties": {"city": {"type": "string"}}, "required": ["city"]});
    let tools = ["weather", "her"]
        .map(|name| json!({"function": {"name": name, "parameters": parameters}}));
    json!({"tools": tools, "tool_choice": choice}).to_string()
}

fn tools(form: &'static CallForm, choice: &str) -> Tools {
    let tools = Tools::of(&Object::parse(&request(choice)).unwrap(), "");
    Tools {
        form,
        ..tools.unwrap().unwrap()
    }
}

/// With the pieces of one part joined.
fn parsed(mut parser: Parser, text: &str, at_once: usize) -> Vec<Piece> {
    let characters: Vec<char> = text.chars().collect();
    let mut pieces = Vec::new();
    for token in characters.chunks(at_once) {
        pieces.extend(parser.push(&token.iter().collect::<String>(), false));
    }
    pieces.extend(parser.push("", true));
    pieces.dedup_by(|later, earlier| match (earlier, later) {
        (Piece::Content(all), Piece::Content(more))
        | (Piece::Reasoning(all), Piece::Reasoning(more))
        | (Piece::Arguments(all), Piece::Arguments(more)) => {
            all.push_str(more);
            true
        }
        _ => false,
    });
    pieces
}

#[test]
fn each_form_is_parsed_wherever_its_tokens_end() {
    for (form, reply, calls) in REPLIES {
        let prose = if form.opens_reply {
            ""
        } else {
            "If a < b, [so].\n"
        };
        let text = format!(
            "<think>\nHm <\n</think>\n\n{prose}{}",
            reply.replace('@', ARGUMENTS)
        );
        let mut expected = vec![Piece::Reasoning("Hm <".to_owned())];
        expected.extend((!prose.is_empty()).then(|| Piece::Content(prose.trim().to_owned())));
        for _ in 0..calls {
            expected.extend([
                Piece::Call("weather".to_owned()),
                Piece::Arguments(ARGUMENTS.to_owned()),
            ]);
        }
        for at_once in [1, 2, 3, 7, 1000] {
            let parser = Parser::new(Some(tools(form, "auto")), true, false);
            assert_eq!(parsed(parser, &text, at_once), expected, "{text}");
        }
    }
}

#[test]
fn plain_text_comes_through_whole() {
    let text = " a <tool_c\n{\"name\": \"x <thi ";
    for (form, ..) in REPLIES {
        let parser = Parser::new(Some(tools(form, "auto")), true, false);
        assert_eq!(parsed(parser, text, 1), [Piece::Content(text.to_owned())]);
    }
}

#[test]
fn a_call_must_name_a_tool_and_keep_to_its_schema() {
    for (form, reply, _) in REPLIES {
        for choice in ["auto", "required"] {
            let tools = tools(form, choice);
            let allows = |text: &str| allows((None, Some(&tools), Thinking::Perhaps), text);
            let good = reply.replace('@', ARGUMENTS);
            assert!(allows(&good), "{choice}: {good}");
            assert!(
                allows(&format!("<think>a</think>\n\n{good}")),
                "{choice}: {good}"
            );
            assert!(
                !allows(&good.replace("weather", "news")),
                "{choice}: {good}"
            );
            assert!(
                !allows(&reply.replace('@', r#"{"city": 1}"#)),
                "{choice}: {good}"
            );
            assert!(
                !allows(&format!("<think>a</think>\n\n{}", reply.replace('@', "{}"))),
                "{choice}: {good}"
            );
            assert_eq!(allows("Just words."), choice == "auto");
        }
    }
}

#[test]
fn reasoning_that_the_template_has_opened_comes_before_the_json() {
    let schema = json!({"type": "array", "items": {"type": "integer"}});
    assert!(allows(
        (Some(&schema), None, Thinking::Begun),
        "So.</think>\n\n[1, 2]"
    ));
    assert!(!allows((Some(&schema), None, Thinking::Begun), "[1, 2]"));
    assert!(!allows((Some(&schema), None, Thinking::Never), "[1.5]"));
}

#[test]
fn a_template_without_tools_is_told_of_them_in_its_messages() {
    let call = json!({"function": {"name": "weather", "arguments": "{}"}});
    let mut fields = Object::parse(&request("auto")).unwrap().into_owned();
    fields.set(
        "messages",
        json!([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]),
    );
    spell_out(&mut fields, "{{ messages }}");

    let messages: Vec<Value> = fields.get("messages").unwrap();
    assert!(
        messages[0]["content"]
            .as_str()
            .unwrap()
            .contains(r#"{"name":"weather""#)
    );
    assert_eq!(
        messages[1]["content"],
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {}}\n</tool_call>"
    );
    assert_eq!(
        messages[2],
        json!({"role": "user", "content": "<tool_response>\nrain\n</tool_response>"})
    );
}
