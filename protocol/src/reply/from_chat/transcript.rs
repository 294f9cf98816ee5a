//! A chat's deltas, gathered into blocks of reasoning, text and tool calls.

use serde_json::Value;

use crate::Usage;
use crate::upstream::Choice;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call {
        index: u64,
        id: String,
        name: String,
    },
}

#[derive(Debug)]
pub(super) struct Block {
    pub(super) kind: Kind,
    /// For a call, its arguments.
    pub(super) text: String,
}

/// What a stream has to tell, each with the number of its block.
pub(super) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Debug, Default)]
pub(super) struct Transcript {
    pub(super) blocks: Vec<Block>,
    pub(super) finish_reason: String,
    pub(super) usage: Option<Usage>,
}

impl Transcript {
    pub(super) fn add(&mut self, choice: &Choice, reply_id: &str) -> Vec<Change> {
        let mut changes = Vec::new();
        let text = |key| {
            choice
                .delta
                .get::<String>(key)
                .filter(|text| !text.is_empty())
        };
        let reasoning = text("reasoning_content").or_else(|| text("reasoning"));
        let content = text("content").or_else(|| text("refusal"));
        for (kind, text) in [(Kind::Reasoning, reasoning), (Kind::Text, content)] {
            let Some(text) = text else { continue };
            if self.blocks.last().is_none_or(|last| last.kind != kind) {
                self.open(kind, &mut changes);
            }
            self.extend(self.blocks.len() - 1, &text, &mut changes);
        }

        let calls: Vec<Value> = choice.delta.get("tool_calls").unwrap_or_default();
        for (place, call) in (0..).zip(&calls) {
            let number = self.block_of(
                call,
                call["index"].as_u64().unwrap_or(place),
                reply_id,
                &mut changes,
            );
            match &call["function"]["arguments"] {
                Value::Null => {}
                Value::String(text) => self.extend(number, text, &mut changes),
                parsed => self.extend(number, &parsed.to_string(), &mut changes),
            }
        }
        if let Some(reason) = &choice.finish_reason {
            reason.trim_matches('"').clone_into(&mut self.finish_reason);
        }
        changes
    }

    pub(super) fn close(&self) -> Option<Change> {
        self.blocks.len().checked_sub(1).map(Change::Closed)
    }

    pub(super) fn has_call(&self) -> bool {
        self.blocks
            .iter()
            .any(|block| matches!(block.kind, Kind::Call { .. }))
    }

    /// The prompt's tokens, those of them that were cached, and the output's. Both APIs require them.
    pub(super) fn counts(&self) -> [u32; 3] {
        [Usage::prompt, Usage::cached, Usage::output]
            .map(|count| self.usage.as_ref().and_then(count).unwrap_or(0))
    }

    /// Some engines number every call 0, and a new id tells them apart.
    fn block_of(
        &mut self,
        call: &Value,
        place: u64,
        reply_id: &str,
        changes: &mut Vec<Change>,
    ) -> usize {
        let given = call["id"].as_str().filter(|id| !id.is_empty());
        let is_it = |block: &Block| matches!(&block.kind, Kind::Call { index, id, .. } if *index == place && given.is_none_or(|given| given == id));
        self.blocks.iter().rposition(is_it).unwrap_or_else(|| {
            let number = self.blocks.len();
            let id = given.map_or_else(|| format!("call_{reply_id}_{number}"), str::to_owned);
            let name = call["function"]["name"]
                .as_str()
                .unwrap_or_default()
                .to_owned();
            self.open(
                Kind::Call {
                    index: place,
                    id,
                    name,
                },
                changes,
            );
            number
        })
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        changes.extend(self.close());
        changes.push(Change::Opened(self.blocks.len()));
        self.blocks.push(Block {
            kind,
            text: String::new(),
        });
    }

    fn extend(&mut self, number: usize, text: &str, changes: &mut Vec<Change>) {
        if !text.is_empty() {
            self.blocks[number].text.push_str(text);
            changes.push(Change::Grew(number, text.to_owned()));
        }
    }
}

/// What a reply says of itself, whatever the engine's was.
#[derive(Debug)]
pub(crate) struct Heading {
    pub(crate) id: String,
    pub(crate) model: String,
    pub(crate) created: i64,
}

/// How one API tells of a transcript.
pub(super) trait Api {
    fn opening(&self, heading: &Heading) -> Vec<Value>;
    fn events(&self, heading: &Heading, transcript: &Transcript, change: Change) -> Vec<Value>;
    fn closing(&self, heading: &Heading, transcript: &Transcript) -> Vec<Value>;
    fn whole(&self, heading: &Heading, transcript: &Transcript) -> Value;
}
