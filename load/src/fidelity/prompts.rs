//! What the backends are asked to go on with.

use indexmap::IndexMap;
use paceline_catalog::{Tokenizer, chat_text};
use paceline_protocol::{Object, Prompt};
use paceline_workload::{CORPUS, Opening};
use serde_json::{Value, json};

/// Stated at the start of the long text, and asked for at its end.
const NOTES: [(&str, &str); 4] = [
    (
        "The key to the boat shed is kept",
        "under a green flower pot behind the bakery, next to the third rain barrel.",
    ),
    (
        "The night watchman's dog is",
        "a grey terrier with one white ear, and it is afraid of geese and umbrellas.",
    ),
    (
        "The cellar lock opens with",
        "the numbers 47, 12 and 83, turned first to the left and then twice to the right.",
    ),
    (
        "The spring fair was moved to",
        "the second Tuesday in May, because the meadow by the tannery was under water.",
    ),
];

#[derive(Clone)]
pub struct Question {
    pub(super) topic: String,
    pub(super) opening: Opening,
}

impl Question {
    /// The topics take turns, so that any number from the start is a fair mix.
    pub fn built_in() -> Vec<Self> {
        let topics: IndexMap<String, Vec<String>> =
            toml::from_str(include_str!("prompts.toml")).expect("our prompts are valid");
        let longest = topics.values().map(Vec::len).max().unwrap_or(0);
        let nth = |number: usize| {
            topics.iter().filter_map(move |(topic, texts)| {
                Some(Self::text(topic, texts.get(number)?.clone()))
            })
        };
        (0..longest).flat_map(nth).collect()
    }

    pub fn from_file(openings: impl Iterator<Item = Opening>) -> Vec<Self> {
        openings
            .map(|opening| Self {
                topic: "file".to_owned(),
                opening,
            })
            .collect()
    }

    /// Questions that follow about `tokens` of text, and whose answers stand at its start.
    pub(super) async fn after_long_text(tokens: u32, tokenizer: Option<&Tokenizer>) -> Vec<Self> {
        // Without a tokenizer, a safe guess.
        let counted = async { Some(tokenizer?.encode(CORPUS, false).await.ok()?.len()) }.await;
        let bytes = tokens as usize * CORPUS.len() / counted.unwrap_or(CORPUS.len() / 3).max(1);
        let mut text: String = NOTES
            .iter()
            .map(|(start, rest)| format!("Note: {start} {rest}\n"))
            .collect();
        for (number, passage) in (1..).zip(CORPUS.split("\n\n").cycle()) {
            if text.len() + passage.len() > bytes * 19 / 20 {
                break;
            }
            text += &format!("\n{number}. {}\n", passage.trim());
        }

        NOTES
            .map(|(start, _)| {
                Self::text(
                    "recall",
                    format!("{text}\nThe notes from the beginning, once more.\nNote: {start}"),
                )
            })
            .into()
    }

    fn text(topic: &str, text: String) -> Self {
        Self {
            topic: topic.to_owned(),
            opening: Opening::Prompt(Prompt::Text(text)),
        }
    }

    /// `None` for token ids.
    pub(super) fn as_messages(&self) -> Option<Value> {
        match &self.opening {
            Opening::Messages(messages) => Some(messages.clone()),
            Opening::Prompt(Prompt::Text(text)) => Some(json!([{"role": "user", "content": text}])),
            Opening::Prompt(Prompt::Tokens(_)) => None,
        }
    }

    /// Without any template. Empty for token ids.
    pub(super) fn plain_text(&self) -> String {
        let mut body = Object::default();
        body.set("messages", self.as_messages());
        chat_text(&body)
    }
}
