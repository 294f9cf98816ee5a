//! Rows that are conversations: OpenAI's messages, ShareGPT's, and lists of turns.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Rows;
use super::columns::{Cell, Cells, Members, Role, delay, request_fields};
use crate::own::literal::{self, Exchange, Script};
use crate::request::raw;

/// A request as it stands, unless it holds its own answers or an agent's steps: then each is a turn.
pub(super) fn messages(
    main: Cell,
    row: &Cells,
    images: Vec<String>,
    rows: &mut Rows,
) -> Result<Script, String> {
    let written: Vec<Value> = main.parse("a list of messages")?;
    let mut messages = written.clone();
    let mut fields = request_fields(row);

    // A table gives every message every key.
    for message in messages.iter_mut().filter_map(Value::as_object_mut) {
        message.retain(|key, value| key == "content" || !value.is_null());
    }
    rows.images.check_in(&messages)?;
    attach_images(&mut messages, &images);
    let lacks_system = messages
        .first()
        .is_some_and(|first| first["role"] != "system");
    if lacks_system && let Some(system) = row.text(Role::System) {
        messages.insert(0, json!({"role": "system", "content": system}));
    }

    let continues_reply = fields
        .get("continue_final_message")
        .is_some_and(|value| value.get() == "true");
    if !continues_reply && let Some(ends) = ends_of_turns(&messages) {
        return Ok(Script::Transcript {
            fields: raw(&fields),
            messages: messages.iter().map(raw).collect(),
            ends,
        });
    }

    // In its own place and spelling, so that the file's fingerprint is that of what it says.
    let before = row
        .0
        .iter()
        .take_while(|cell| cell.name != main.name)
        .filter(|cell| cell.role == Role::Field)
        .count();
    let sent = if messages == written {
        main.value.to_owned()
    } else {
        raw(&messages)
    };
    fields.shift_insert(before.min(fields.len()), "messages".to_owned(), sent);
    let mut script = Script::request(fields, None, rows.spec);
    if let Script::Request { answer, .. } = &mut script {
        *answer = row.text(Role::Answer).map(Into::into);
    }
    Ok(script)
}

/// Puts them in the user's first message.
fn attach_images(messages: &mut [Value], images: &[String]) {
    if images.is_empty() {
        return;
    }

    let Some(first) = messages
        .iter_mut()
        .find(|message| message["role"] == "user")
    else {
        return;
    };

    let text: String = match &first["content"] {
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        content => content.as_str().unwrap_or_default().to_owned(),
    };
    first["content"] = literal::content(&text, images);
}

/// How many of the messages each turn sends. `None` if they are only one request.
fn ends_of_turns(messages: &[Value]) -> Option<Vec<usize>> {
    let is_reply = |position: usize| messages[position]["role"] == "assistant";
    let opens_a_reply = |&position: &usize| is_reply(position) && !is_reply(position - 1);
    let mut ends: Vec<usize> = (1..messages.len()).filter(opens_a_reply).collect();
    if !ends.is_empty() && is_reply(messages.len() - 1) {
        return Some(ends);
    }

    ends.push(messages.len());
    let is_agents_step =
        |message: &Value| message["role"] == "tool" || message["tool_calls"][0].is_object();
    messages.iter().any(is_agents_step).then_some(ends)
}

#[derive(Deserialize)]
struct ShareGptMessage {
    #[serde(alias = "role")]
    from: String,
    #[serde(alias = "content")]
    value: String,
}

/// Real ShareGPT has conversations that open with a reply, or have two questions in a row.
pub(super) fn share_gpt(main: Cell, images: Vec<String>) -> Result<Option<Script>, String> {
    let messages: Vec<ShareGptMessage> =
        main.parse("a list of messages with `from` and `value`")?;
    let mut system = None;
    let mut exchanges = Vec::<Exchange>::new();
    for ShareGptMessage { from, value } in messages
        .into_iter()
        .filter(|message| !message.value.trim().is_empty())
    {
        match (from.trim().to_lowercase().as_str(), exchanges.last_mut()) {
            ("system", _) => system = Some(value),
            (
                "human" | "user",
                Some(Exchange {
                    question,
                    reply: None,
                    ..
                }),
            ) => *question += &format!("\n\n{value}"),
            ("human" | "user" | "tool" | "observation", _) => exchanges.push(Exchange {
                question: value,
                ..Exchange::default()
            }),
            (
                "gpt" | "assistant" | "chatgpt" | "bing" | "bard" | "model" | "function_call",
                last,
            ) => last
                .into_iter()
                .for_each(|last| _ = last.reply.get_or_insert(value.clone())),
            _ => {
                return Err(format!(
                    "`from` is \"{from:.40}\", which is neither human, gpt nor system"
                ));
            }
        }
    }
    Ok(dialogue(system, exchanges, images))
}

/// Questions, as in MT-Bench; or objects with a prompt, a delay and a length, as in AIPerf's files.
pub(super) fn turns(
    main: Cell,
    row: &Cells,
    images: Vec<String>,
    rows: &mut Rows,
) -> Result<Option<Script>, String> {
    let replies = row
        .get(Role::Answer)
        .and_then(|cell| cell.parse::<Vec<Value>>("").ok())
        .unwrap_or_default();
    let exchange = |(position, turn): (usize, &RawValue)| {
        if let Ok(question) = serde_json::from_str(turn.get()) {
            let reply = replies
                .get(position)
                .and_then(Value::as_str)
                .filter(|reply| !reply.trim().is_empty());
            return Ok(Exchange {
                question,
                reply: reply.map(str::to_owned),
                ..Exchange::default()
            });
        }

        let members: Members =
            serde_json::from_str(turn.get()).map_err(|_| "a turn must be text or an object")?;
        let turn = rows.columns.read(&members, None);
        if let Some(cell) = turn.get(Role::Unsendable) {
            return Err(format!(
                "`{}` would change the work, and the bench sends only text and images",
                cell.name
            ));
        }

        let question = [Role::Prompt, Role::Question, Role::Text]
            .into_iter()
            .find_map(|role| turn.text(role));
        Ok(Exchange {
            question: question
                .ok_or_else(|| format!("a turn has no `text`; it has: {}", turn.names()))?,
            images: rows.images.of_row(&turn)?,
            reply: turn.text(Role::Answer),
            output: turn.count(Role::OutputLength)?.filter(|&length| length > 0),
            delay: delay(&turn)?,
        })
    };

    let turns: Vec<&RawValue> = main.parse("a list of questions")?;
    let exchanges = turns
        .into_iter()
        .enumerate()
        .map(exchange)
        .collect::<Result<_, String>>()?;
    Ok(dialogue(row.text(Role::System), exchanges, images))
}

fn dialogue(
    system: Option<String>,
    mut exchanges: Vec<Exchange>,
    images: Vec<String>,
) -> Option<Script> {
    exchanges.first_mut()?.images.extend(images);
    Some(Script::Dialogue { system, exchanges })
}
