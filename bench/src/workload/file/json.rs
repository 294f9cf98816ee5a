//! Rows that are JSON: prompts, ids, OpenAI requests, ShareGPT, MT-Bench, Mooncake and captures.

use std::io::Read;

use paceline_protocol::{Endpoint, Object};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Content, Fault, Rows, Sizes, time, unreadable};
use crate::profile::MAX_TOKENS;
use crate::workload::Fields;
use crate::workload::literal::{self, Exchange, Script};

const CAPTURE_FORMAT: u32 = 1;
const MOONCAKE_BLOCK_TOKENS: u32 = 512;
/// In order of precedence: what was generated, then what was allowed.
const OUTPUT_KEYS: [&str; 4] = ["output_length", "output_tokens", "max_completion_tokens", "max_tokens"];
const PROMPT_KEYS: [&str; 6] = ["prompt", "text", "prompt_token_ids", "input_ids", "token_ids", "tokens"];
/// A row's own, or the bench's to set.
const NOT_SENT: [&str; 6] = ["format", "at", "timestamp", "model", "stream", "stream_options"];

pub(super) fn read_array(mut reader: impl Read, rows: &mut Rows) -> Result<(), Fault> {
    let mut text = String::new();
    reader.read_to_string(&mut text).map_err(|error| (1, unreadable(&error)))?;
    let elements: Vec<&RawValue> = serde_json::from_str(&text)
        .map_err(|error| (error.line() as u32, format!("is not valid JSON: {error}")))?;
    let (mut line, mut counted) = (1, 0);
    for (index, element) in elements.into_iter().map(RawValue::get).enumerate() {
        let offset = element.as_ptr() as usize - text.as_ptr() as usize;
        line += text[counted..offset].matches('\n').count() as u32;
        counted = offset;
        read_row(line, element, rows).map_err(|problem| (line, format!("entry {}: {problem}", index + 1)))?;
    }
    Ok(())
}

pub(super) fn read_row(line: u32, text: &str, rows: &mut Rows) -> Result<(), String> {
    let invalid = |error: serde_json::Error| {
        format!("is not valid JSON at column {}; each line must hold one whole row", error.column())
    };
    if !text.starts_with('{') {
        let prompt = serde_json::from_str(text).map_err(invalid)?;
        let script =
            checked(Script::request(Fields::from([("prompt".to_owned(), prompt)]), None, rows.spec))?;
        return rows.push(line, script.into(), 0, || Ok(None));
    }
    let row = Object::parse(text).map_err(invalid)?;
    if row.get::<u32>("format") > Some(CAPTURE_FORMAT) {
        return Err("was captured by a newer Paceline".to_owned());
    }
    let body: Option<Object> = row.get("body");
    let stated = [Some(&row), body.as_ref()]
        .into_iter()
        .flatten()
        .flat_map(|holder| OUTPUT_KEYS.map(|key| length(holder, key)));
    let output = stated.filter_map(Result::transpose).next().transpose()?;
    let content = if let Some(prompt) = length(&row, "input_length")? {
        (prompt > 0 && output != Some(0)).then(|| sizes(&row, prompt)).transpose()?
    } else if row.raw("conversations").is_some() {
        share_gpt(required(&row, "conversations", "a list of messages with `from` and `value`")?)?
            .map(Content::from)
    } else if row.raw("turns").is_some() {
        let questions: Vec<String> = required(&row, "turns", "a list of strings")?;
        dialogue(None, questions.into_iter().map(|question| Exchange { question, reply: None }).collect())
            .map(Content::from)
    } else {
        Some(request(&row, row.raw("body").unwrap_or(text), rows)?.into())
    };
    let Some(content) = content else {
        rows.empty += 1;
        return Ok(());
    };
    rows.push(line, content, output.unwrap_or(0), || time::from_json(row.raw("at").or(row.raw("timestamp"))))
}

fn request(row: &Object, body: &str, rows: &Rows) -> Result<Script, String> {
    let mut body: Fields = serde_json::from_str(body).map_err(|_| "`body` must be an object")?;
    let endpoint = match row.get::<String>("url").filter(|_| row.raw("body").is_some()) {
        Some(url) => match Endpoint::from_path(&url) {
            known @ Some(Endpoint::Completions | Endpoint::Chat | Endpoint::Embeddings) => known,
            _ => return Err(format!("`url` is {url}; the bench sends completions, chat and embeddings")),
        },
        None => None,
    };
    body.retain(|key, value| {
        value.get() != "null" && !NOT_SENT.iter().chain(&OUTPUT_KEYS).any(|dropped| key == dropped)
    });
    if !body.contains_key("messages")
        && let Some(prompt) = PROMPT_KEYS.iter().find_map(|key| body.shift_remove(*key))
    {
        body.insert("prompt".to_owned(), prompt);
    }
    if !["prompt", "messages", "input"].iter().any(|key| body.contains_key(*key)) {
        let found: Vec<&str> = body.keys().map(String::as_str).take(8).collect();
        return Err(format!(
            "has none of `prompt`, `text`, `input_ids`, `messages`, `input`, `body`, `conversations`, `turns` and `input_length` \
             (keys are in lower case); its keys are: {}",
            found.join(", ")
        ));
    }
    checked(Script::request(body, endpoint, rows.spec))
}

fn checked(script: Script) -> Result<Script, String> {
    if let Script::Request { endpoint, body } = &script {
        literal::parse(*endpoint, body.get())?;
    }
    Ok(script)
}

fn sizes(row: &Object, prompt: u32) -> Result<Content, String> {
    let hashes: Vec<i128> = if row.raw("hash_ids").is_some() {
        required(row, "hash_ids", "a list of whole numbers")?
    } else {
        Vec::new()
    };
    // Halves the memory of a long trace. A collision would have to be at the same place after the same prefix.
    let blocks = hashes.into_iter().map(|hash| (hash ^ (hash >> 32)) as u32).collect();
    let block_tokens = length(row, "block_tokens")?.unwrap_or(MOONCAKE_BLOCK_TOKENS);
    Ok(Content::Sizes(Sizes { prompt, block_tokens, blocks }))
}

#[derive(Deserialize)]
struct Said {
    #[serde(alias = "role")]
    from: String,
    #[serde(alias = "content")]
    value: String,
}

/// Real ShareGPT has conversations that open with a reply, or have two questions in a row.
fn share_gpt(messages: Vec<Said>) -> Result<Option<Script>, String> {
    let (mut system, mut exchanges) = (None, Vec::<Exchange>::new());
    for Said { from, value } in messages.into_iter().filter(|said| !said.value.trim().is_empty()) {
        match (from.trim().to_lowercase().as_str(), exchanges.last_mut()) {
            ("system", _) => system = Some(value),
            ("human" | "user", Some(Exchange { question, reply: None })) => {
                *question += &format!("\n\n{value}")
            }
            ("human" | "user", _) => exchanges.push(Exchange { question: value, reply: None }),
            ("gpt" | "assistant" | "chatgpt" | "bing" | "bard" | "model", last) => {
                last.into_iter().for_each(|last| _ = last.reply.get_or_insert(value.clone()))
            }
            _ => return Err(format!("`from` is \"{from:.40}\", which is neither human, gpt nor system")),
        }
    }
    Ok(dialogue(system, exchanges))
}

fn dialogue(system: Option<String>, exchanges: Vec<Exchange>) -> Option<Script> {
    (!exchanges.is_empty()).then_some(Script::Dialogue { system, exchanges })
}

/// pandas writes whole numbers as `12.0`, and some tools quote them.
fn length(row: &Object, key: &str) -> Result<Option<u32>, String> {
    let whole = |raw: &str| {
        let number = raw
            .trim_matches('"')
            .parse::<f64>()
            .ok()
            .filter(|number| number.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(number));
        number
            .map(|number| number as u32)
            .ok_or_else(|| format!("`{key}` is {raw:.40}, not a whole number from 0 to {MAX_TOKENS}"))
    };
    row.raw(key).map(whole).transpose()
}

fn required<'a, T: Deserialize<'a>>(row: &'a Object, key: &str, kind: &str) -> Result<T, String> {
    row.get(key).ok_or_else(|| format!("`{key}` must be {kind}"))
}
