//! A toy tokenizer: each word is one token, and each id spells a word.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

/// Large enough for the ids of any real tokenizer.
pub(crate) const VOCABULARY: u32 = 270_000;

pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The id in bijective base 26, after a space.
pub(crate) fn spell(id: u32) -> String {
    let mut word = " ".to_owned();
    let mut rest = u64::from(id) + 1;
    while rest > 0 {
        word.push(char::from(b'a' + ((rest - 1) % 26) as u8));
        rest = (rest - 1) / 26;
    }
    word
}

pub(crate) fn decode(ids: &[u32]) -> String {
    ids.iter().copied().map(spell).collect()
}

/// One token for each word. A word that no token spells gets one by its hash.
pub(crate) fn encode(text: &str) -> Vec<u32> {
    let by_hash = |word| (hash(word) % u64::from(VOCABULARY)) as u32;
    let token = |word| token_spelled(word).unwrap_or_else(|| by_hash(word));
    text.split_whitespace().map(token).collect()
}

/// The letters are digits from 1 to 26, the least significant first.
fn token_spelled(word: &str) -> Option<u32> {
    let mut number = 0u32;
    for letter in word.bytes().rev() {
        if !letter.is_ascii_lowercase() {
            return None;
        }
        let digit = u32::from(letter - b'a') + 1;
        number = number.checked_mul(26)?.checked_add(digit)?;
    }
    number.checked_sub(1).filter(|&id| id < VOCABULARY)
}

/// The chat template. The model's own has a system prompt, which an engine's built-in one lacks.
pub(crate) fn render(messages: &Value, with_system_prompt: bool) -> String {
    let mut text = if with_system_prompt {
        "<system> Be brief. "
    } else {
        ""
    }
    .to_owned();
    for message in messages.as_array().into_iter().flatten() {
        let [role, content] =
            ["role", "content"].map(|key| message[key].as_str().unwrap_or_default());
        text += &format!("<{role}> {content} ");
    }
    text + "<assistant>"
}
