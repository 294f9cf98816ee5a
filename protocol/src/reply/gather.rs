//! Joins a choice's chunks into the message that a whole reply would have held.

use crate::json::{Object, write_key};
use crate::upstream::Choice;

/// Deep enough for a tool call's `function`; anything below is kept as it comes.
const MAX_MERGE_DEPTH: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Strings {
    Append,
    Replace,
}

#[derive(Clone, Debug)]
enum Merged {
    Raw(String),
    Object(Members),
}

/// An object that grows by appending to its strings and arrays, in time linear in what is added.
#[derive(Clone, Debug, Default)]
pub(super) struct Members(Vec<(String, Merged)>);

impl Members {
    /// Later values replace earlier ones, but for arrays, which are appended.
    pub(super) fn update(&mut self, piece: &Object) {
        self.merge(piece, Strings::Replace, MAX_MERGE_DEPTH);
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| name != key);
    }

    fn raw(&self, key: &str) -> Option<&str> {
        match self.0.iter().find(|(name, _)| name == key)? {
            (_, Merged::Raw(raw)) => Some(raw),
            (_, Merged::Object(_)) => None,
        }
    }

    /// A member that is not there yet begins as null.
    fn member(&mut self, key: &str) -> &mut Merged {
        let Self(members) = self;
        let known = members.iter().position(|(name, _)| name == key);
        let position = known.unwrap_or(members.len());
        if known.is_none() {
            members.push((key.to_owned(), Merged::Raw("null".to_owned())));
        }
        let (_, value) = &mut members[position];
        value
    }

    /// Adds one event's piece of a message. Labels such as `role` are kept once, and other values joined.
    fn merge(&mut self, piece: &Object, strings: Strings, depth: usize) {
        for (key, new) in piece.members() {
            let old = self.member(key);
            if depth < MAX_MERGE_DEPTH
                && new.starts_with('{')
                && let Ok(inner) = Object::parse(new)
            {
                if let Merged::Raw(_) = old {
                    *old = Merged::Object(Members::default());
                }
                if let Merged::Object(members) = old {
                    members.merge(&inner, strings, depth + 1);
                }
            } else if new != "null" {
                let is_label = matches!(key, "role" | "id" | "type" | "name");
                match old {
                    Merged::Raw(old) if is_label && (old == new || new == "\"\"") => {}
                    Merged::Raw(old) => join(old, new, strings),
                    Merged::Object(_) => *old = Merged::Raw(new.to_owned()),
                }
            }
        }
    }

    /// Writes `,"key":value` for each member.
    pub(super) fn write_members(&self, out: &mut String) {
        for (key, value) in &self.0 {
            out.push(',');
            write_key(key, out);
            match value {
                Merged::Raw(raw) => out.push_str(raw),
                Merged::Object(members) => out.push_str(&members.to_json()),
            }
        }
    }

    fn to_json(&self) -> String {
        let mut members = String::new();
        self.write_members(&mut members);
        format!("{{{}}}", members.get(1..).unwrap_or_default())
    }
}

fn join(old: &mut String, new: &str, strings: Strings) {
    let is_empty_array = |raw: &str| raw[1..].trim_start().starts_with(']');
    match (old.as_bytes()[0], new.as_bytes()[0]) {
        (b'"', b'"') if strings == Strings::Append => {
            old.pop();
            old.push_str(&new[1..]);
        }
        (b'[', b'[') if is_empty_array(new) => {}
        (b'[', b'[') if !is_empty_array(old) => {
            old.pop();
            old.push(',');
            old.push_str(&new[1..]);
        }
        _ => new.clone_into(old),
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Gathered {
    message: Members,
    tool_calls: Vec<(usize, Members)>,
    logprobs: Option<Members>,
    finish_reason: Option<String>,
    extra: Members,
}

impl Gathered {
    pub(super) fn add(&mut self, mut choice: Choice) {
        let calls = choice.delta.take("tool_calls").unwrap_or_default();
        for mut call in serde_json::from_str::<Vec<Object>>(&calls).unwrap_or_default() {
            let index = call
                .take("index")
                .and_then(|raw| raw.parse().ok())
                .unwrap_or(0);

            // Some engines number every call 0; a new id tells them apart.
            let new_id = call.raw("id").filter(|_| call.is_set("id"));
            let continued = self
                .tool_calls
                .iter()
                .rposition(|(known, _)| *known == index)
                .filter(|&at| {
                    new_id
                        .zip(self.tool_calls[at].1.raw("id"))
                        .is_none_or(|(new, old)| new == old)
                });

            let position = continued.unwrap_or_else(|| {
                self.tool_calls.push((index, Members::default()));
                self.tool_calls.len() - 1
            });
            self.tool_calls[position].1.merge(&call, Strings::Append, 0);
        }

        self.message.merge(&choice.delta, Strings::Append, 0);
        if let Some(Ok(logprobs)) = choice.logprobs.as_deref().map(Object::parse) {
            self.logprobs.get_or_insert_default().update(&logprobs);
        }
        if let Some(reason) = choice.finish_reason {
            self.finish_reason = Some(reason.into_owned());
        }
        self.extra.update(&choice.extra);
    }

    pub(super) fn into_choice(self, index: usize) -> Choice<'static> {
        let owned = |members: &Members| {
            Object::parse(&members.to_json())
                .unwrap_or_default()
                .into_owned()
        };
        let mut delta = owned(&self.message);
        if !self.tool_calls.is_empty() {
            let calls: Vec<String> = self
                .tool_calls
                .iter()
                .map(|(_, call)| call.to_json())
                .collect();
            delta.set_raw("tool_calls", format!("[{}]", calls.join(",")));
            if !delta.is_set("content") {
                delta.set_raw("content", "null");
            }
        } else if delta.raw("content").is_none() {
            delta.set("content", "");
        }

        Choice {
            index,
            delta,
            logprobs: self.logprobs.map(|logprobs| logprobs.to_json().into()),
            finish_reason: self.finish_reason.map(Into::into),
            extra: owned(&self.extra),
            has_token: false,
        }
    }
}
