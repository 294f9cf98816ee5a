//! A few tokens before a prompt that are new in each round: the only way to keep an engine that takes
//! no cache salt from reusing an earlier round, and yet let it reuse this one.

use paceline_protocol::Endpoint;
use rand::Rng;
use serde_json::{Value, json};

use crate::request::{Fields, raw};
use crate::seed::Seed;

/// Digits that stand alone are the same number of tokens whichever they are.
const DIGITS: usize = 6;
/// Byte or word tokens in every vocabulary.
const IDS: std::ops::Range<u32> = 100..250;

pub(crate) fn put_before(endpoint: Endpoint, body: &mut Fields, round: Seed) {
    let first = ["system", "instructions"]
        .into_iter()
        .find(|key| body.contains_key(*key));
    let Some(input) = body.get_mut(first.unwrap_or(endpoint.input_key())) else {
        return;
    };

    let rng = &mut round.rng();
    let mut value = serde_json::from_str(input.get()).unwrap_or(Value::Null);
    let digits: String = (0..DIGITS)
        .map(|_| format!(" {}", rng.random_range(0..10)))
        .collect();
    let prefix = format!("#{digits}\n");
    let first = if value[0]["role"].is_string() {
        &mut value[0]["content"]
    } else {
        &mut value
    };
    match first {
        Value::String(text) => text.insert_str(0, &prefix),
        Value::Array(parts) if parts.first().is_some_and(Value::is_object) => {
            parts.insert(0, json!({"type": "text", "text": prefix}));
        }
        // After the first, which may be a BOS.
        Value::Array(ids) if ids.first().is_some_and(Value::is_number) => {
            ids.splice(1..1, (0..DIGITS / 2).map(|_| rng.random_range(IDS).into()));
        }
        _ => return,
    }
    *input = raw(&value);
}
