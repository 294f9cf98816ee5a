//! Strikes what an engine's error quotes of a prompt, since a bench's errors go into reports that are shared.

use std::collections::HashSet;

use serde_json::Value;

const STRUCK: &str = "[prompt]";
/// In letters and digits. Fewer could be alike by chance.
const SHORTEST_QUOTE: usize = 12;
/// A text that is shorter than a quote counts if it is quoted whole, and has this many.
const SHORTEST_TEXT: usize = 6;
/// The members of a request that hold no text of the user's.
const NOT_TEXT: [&str; 4] = ["model", "role", "type", "cache_salt"];

/// Only letters and digits are compared, since engines escape the rest in their own ways.
pub(super) fn strike(message: &str, request: &[u8]) -> String {
    let kept = message
        .char_indices()
        .filter(|(_, it)| it.is_alphanumeric());
    let (offsets, letters): (Vec<usize>, Vec<char>) = kept.unzip();

    let mut texts = Vec::new();
    let request = serde_json::from_slice(request).unwrap_or_default();
    collect_texts(&request, &mut texts);
    let in_message: HashSet<&[char]> = letters.windows(SHORTEST_QUOTE).collect();
    let mut quotes: HashSet<&[char]> = HashSet::new();
    for text in &texts {
        if (SHORTEST_TEXT..SHORTEST_QUOTE).contains(&text.len()) {
            quotes.insert(text);
        }
        quotes.extend(
            text.windows(SHORTEST_QUOTE)
                .filter(|it| in_message.contains(it)),
        );
    }

    let mut is_quoted = vec![false; letters.len()];
    for length in SHORTEST_TEXT..=SHORTEST_QUOTE {
        for (start, stretch) in letters.windows(length).enumerate() {
            if quotes.contains(stretch) {
                is_quoted[start..start + length].fill(true);
            }
        }
    }

    let mut struck = String::new();
    let mut rest = 0;
    for position in (0..letters.len()).filter(|&position| is_quoted[position]) {
        if position == 0 || !is_quoted[position - 1] {
            struck += &message[rest..offsets[position]];
            struck += STRUCK;
        }
        rest = offsets[position] + letters[position].len_utf8();
    }
    struck + &message[rest..]
}

fn collect_texts(value: &Value, texts: &mut Vec<Vec<char>>) {
    let letters_of = |text: &str| text.chars().filter(|it| it.is_alphanumeric()).collect();
    match value {
        Value::String(text) => texts.push(letters_of(text)),
        Value::Array(ids) if ids.first().is_some_and(Value::is_number) => {
            texts.push(letters_of(&value.to_string()));
        }
        Value::Array(items) => {
            for item in items {
                collect_texts(item, texts);
            }
        }
        Value::Object(members) => {
            for (_, member) in members
                .iter()
                .filter(|(key, _)| !NOT_TEXT.contains(&key.as_str()))
            {
                collect_texts(member, texts);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::strike;

    #[test]
    fn what_is_quoted_goes_and_the_reason_stays() {
        let chat = r#"{"model":"big-model-name","messages":[{"role":"user","content":"Der Plan für\n\"Q3\" ist streng geheim"}]}"#;
        for (request, message, struck) in [
            (
                chat,
                "big-model-name refuses 'Der Plan für\n\"Q3\" ist str...': no",
                "big-model-name refuses '[prompt]...': no",
            ),
            (
                chat,
                "`max_tokens` is too large",
                "`max_tokens` is too large",
            ),
            (
                r#"{"prompt":"my secret"}"#,
                "bad: my secret!",
                "bad: [prompt]!",
            ),
            (
                r#"{"prompt":[1001,1002,1003,1004]}"#,
                "input=[1001, 1002, 1003, 1004]",
                "input=[[prompt]]",
            ),
        ] {
            assert_eq!(strike(message, request.as_bytes()), struck);
        }
    }
}
