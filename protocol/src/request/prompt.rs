//! The four forms of `prompt`: a string, strings, token ids, and arrays of token ids.

use std::fmt;
use std::hint::select_unpredictable;

use serde::de::{Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::ApiError;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub(super) fn parse(key: &str, raw: Option<&str>, limit: usize) -> Result<Vec<Prompt>, ApiError> {
    let invalid = |message| ApiError::invalid(key, message);
    let raw = raw.ok_or_else(|| invalid(format!("`{key}` is required")))?;
    let first_element = raw
        .strip_prefix('[')
        .and_then(|rest| rest.trim_start().chars().next());
    let Some(kind @ ('"' | '[')) = first_element else {
        return Ok(vec![one(key, raw).map_err(invalid)?]);
    };

    let mut prompts = Vec::new();
    each_element(raw, |position, element| {
        if position == limit {
            return Err(format!(
                "`{key}` holds more than the limit of {limit} prompts"
            ));
        }
        if !element.starts_with(kind) {
            return Err(mixed(key, position));
        }
        prompts.push(one(&format!("{key}[{position}]"), element)?);
        Ok(())
    })
    .map_err(invalid)?;
    Ok(prompts)
}

fn one(place: &str, raw: &str) -> Result<Prompt, String> {
    let prompt = if raw.starts_with('"') {
        let text = serde_json::from_str(raw);
        Prompt::Text(text.map_err(|error| format!("`{place}` is not valid text: {error}"))?)
    } else if raw.starts_with('[') {
        Prompt::Tokens(ids(raw).ok_or_else(|| first_bad_id(place, raw))?)
    } else {
        return Err(format!(
            "`{place}` must be a string, strings, token ids or arrays of token ids"
        ));
    };

    match &prompt {
        Prompt::Text(text) if !text.is_empty() => Ok(prompt),
        Prompt::Tokens(ids) if !ids.is_empty() => Ok(prompt),
        _ => Err(format!("`{place}` is empty")),
    }
}

/// From an array that is known to be valid JSON. The lengths of ids cannot be predicted, so a loop
/// with no branch on them is several times as fast as parsing the array again.
fn ids(array: &str) -> Option<Vec<u32>> {
    let inside = array[1..array.len() - 1].trim_ascii().as_bytes();
    let mut ids =
        vec![0; memchr::memchr_iter(b',', inside).count() + usize::from(!inside.is_empty())];
    let mut position = 0;
    let mut id = 0u64;
    let mut is_bad = false;
    for &byte in inside {
        let is_digit = byte.is_ascii_digit();
        let is_comma = byte == b',';
        id = select_unpredictable(
            is_digit,
            id.wrapping_mul(10).wrapping_add(u64::from(byte & 15)),
            id,
        );
        is_bad |= (id > u32::MAX.into()) | !(is_digit | is_comma | (byte <= b' '));
        ids[position] = id as u32;
        position += usize::from(is_comma);
        id = select_unpredictable(is_comma, 0, id);
    }
    (!is_bad).then_some(ids)
}

/// The slow path, taken only to say what is wrong.
fn first_bad_id(place: &str, raw: &str) -> String {
    let search = each_element(raw, |position, element| {
        let cause = match element.as_bytes()[0] {
            _ if u32::deserialize(&mut serde_json::Deserializer::from_str(element)).is_ok() => {
                return Ok(());
            }
            b'-' => "is negative",
            b'0'..=b'9' if element.contains(['.', 'e', 'E']) => "is fractional, not a whole number",
            b'0'..=b'9' => "is outside the vocabulary",
            _ => return Err(mixed(place, position)),
        };
        Err(format!(
            "token id {element:.24} at `{place}[{position}]` {cause}"
        ))
    });
    search
        .err()
        .unwrap_or_else(|| format!("`{place}` is not an array of token ids"))
}

fn mixed(place: &str, position: usize) -> String {
    format!(
        "`{place}` is a mixed array: `{place}[{position}]` does not fit. \
         Send only strings, only token ids, or only arrays of token ids"
    )
}

/// Visits an array's elements without collecting them, so that a refusal costs no memory.
fn each_element(
    array: &str,
    visit: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), String> {
    struct Elements<'r, F>(F, &'r mut Result<(), String>);

    impl<'de, F: FnMut(usize, &str) -> Result<(), String>> Visitor<'de> for Elements<'_, F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
            let mut position = 0;
            while self.1.is_ok()
                && let Some(element) = elements.next_element::<&RawValue>()?
            {
                *self.1 = (self.0)(position, element.get());
                position += 1;
            }
            Ok(())
        }
    }

    let mut result = Ok(());
    // The text is known to be valid JSON, so this fails only when `visit` stops it early.
    let _ = serde_json::Deserializer::from_str(array).deserialize_seq(Elements(visit, &mut result));
    result
}

/// Refuses an id that the model does not have. One such id can bring an engine down.
pub fn check_vocabulary(key: &str, prompts: &[Prompt], size: u32) -> Result<(), ApiError> {
    let ids = prompts.iter().map(|prompt| {
        if let Prompt::Tokens(ids) = prompt {
            &ids[..]
        } else {
            &[]
        }
    });
    check_ids(key, ids, size)
}

#[doc(hidden)]
pub fn check_ids<'a>(
    key: &str,
    prompts: impl ExactSizeIterator<Item = &'a [u32]>,
    size: u32,
) -> Result<(), ApiError> {
    let count = prompts.len();
    for (index, ids) in prompts.enumerate() {
        if let Some(position) = ids.iter().position(|&id| id >= size) {
            let outer = if count > 1 {
                format!("[{index}]")
            } else {
                String::new()
            };
            let message = format!(
                "token id {} at `{key}{outer}[{position}]` is outside the vocabulary of {size} tokens",
                ids[position]
            );
            return Err(ApiError::invalid(key, message));
        }
    }
    Ok(())
}
