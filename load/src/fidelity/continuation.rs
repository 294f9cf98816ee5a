//! Reads the tokens and logprobs out of a reply, in whichever shape its engine gives them.

use std::fmt::Write;

use paceline_run::store::Choice;
use serde_json::Value;

pub(super) struct Continuation {
    /// For a chat, its reasoning and then its content.
    pub(super) text: String,
    /// As far as the engine lists them one by one.
    pub(super) choices: Vec<Choice>,
    pub(super) has_logprobs: bool,
    pub(super) prompt_tokens: Option<u32>,
}

/// One of the tokens that an engine lists at a position.
struct Alternative {
    token: String,
    logprob: f64,
    id: Option<u32>,
}

impl Continuation {
    pub(super) fn read(reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let message = &choice["message"];
        let reasoning = message["reasoning_content"]
            .as_str()
            .or(message["reasoning"].as_str());
        let answer = choice["text"].as_str().or(message["content"].as_str());
        let text = [reasoning, answer].map(Option::unwrap_or_default).concat();

        let logprobs = &choice["logprobs"];
        let mut choices: Vec<Choice> = elements(&logprobs["content"])
            .iter()
            .map(from_entry)
            .collect();
        choices.extend(
            (0..elements(&logprobs["tokens"]).len()).map(|position| from_lists(logprobs, position)),
        );
        restore_spaces(&mut choices, &text);
        let has_logprobs = !choices.is_empty();

        // llama.cpp lists a character of several tokens as one, with the odds of its last byte.
        let usage = &reply["usage"];
        if usage["completion_tokens"].as_u64() > Some(choices.len() as u64) {
            choices.truncate(
                choices
                    .iter()
                    .take_while(|choice| choice.token.is_ascii())
                    .count(),
            );
        }

        Self {
            text,
            choices,
            has_logprobs,
            prompt_tokens: usage["prompt_tokens"].as_u64().map(|tokens| tokens as u32),
        }
    }

    /// Ends the list before the first token that speculation drafted, for which llama.cpp gives no
    /// probabilities. The first token of a reply is never drafted.
    pub(super) fn drop_drafted(&mut self) {
        let scored = self
            .choices
            .iter()
            .take_while(|choice| choice.is_scored())
            .count();
        if scored > 0 {
            self.choices.truncate(scored);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.text.trim().is_empty()
    }
}

fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Chat's shape: an entry for each token.
fn from_entry(entry: &Value) -> Choice {
    let alternative = |listed: &Value| {
        Some(Alternative {
            token: spelling(listed),
            logprob: listed["logprob"].as_f64()?,
            id: listed["id"].as_u64().and_then(|id| id.try_into().ok()),
        })
    };
    let alternatives = elements(&entry["top_logprobs"])
        .iter()
        .filter_map(alternative);
    choice(spelling(entry), &entry["logprob"], alternatives.collect())
}

/// The completions shape: parallel lists, with the alternatives keyed by their text.
fn from_lists(logprobs: &Value, position: usize) -> Choice {
    let chosen = logprobs["tokens"][position].as_str().unwrap_or_default();
    let chosen_logprob = &logprobs["token_logprobs"][position];
    let alternative = |(token, logprob): (&String, &Value)| {
        // Another token of the same text may have overwritten the chosen one's.
        let logprob = if token == chosen {
            chosen_logprob
        } else {
            logprob
        };
        Some(Alternative {
            token: token.clone(),
            logprob: logprob.as_f64()?,
            id: None,
        })
    };

    let listed = logprobs["top_logprobs"][position]
        .as_object()
        .into_iter()
        .flatten();
    choice(
        chosen.to_owned(),
        chosen_logprob,
        listed.filter_map(alternative).collect(),
    )
}

/// JSON has no NaN, so engines send null in its place.
fn choice(token: String, logprob: &Value, mut alternatives: Vec<Alternative>) -> Choice {
    alternatives.sort_by(|first, second| second.logprob.total_cmp(&first.logprob));
    let ids: Option<Vec<u32>> = alternatives
        .iter()
        .map(|alternative| alternative.id)
        .collect();
    Choice {
        token,
        top: alternatives
            .into_iter()
            .map(|alternative| (alternative.token, alternative.logprob))
            .collect(),
        top_ids: ids.unwrap_or_default(),
        is_nan: !logprob.is_number(),
    }
}

/// From its bytes where those are given. Part of a character is written as OpenAI does, such as `bytes:\xe4`.
fn spelling(entry: &Value) -> String {
    let bytes: Vec<u8> = serde_json::from_value(entry["bytes"].clone()).unwrap_or_default();
    if bytes.is_empty() {
        return entry["token"].as_str().unwrap_or_default().to_owned();
    }
    String::from_utf8(bytes).unwrap_or_else(|error| {
        let mut escaped = "bytes:".to_owned();
        for byte in error.as_bytes() {
            let _ = write!(escaped, "\\x{byte:02x}");
        }
        escaped
    })
}

/// sglang decodes each token alone, which drops a SentencePiece token's leading space. The reply's
/// text still has them.
fn restore_spaces(choices: &mut [Choice], text: &str) {
    let joined: String = choices.iter().map(|choice| choice.token.as_str()).collect();
    let lacks_only_spaces =
        joined.len() < text.len() && joined.replace(' ', "") == text.replace(' ', "");
    if !lacks_only_spaces {
        return;
    }
    let mut rest = text;
    for choice in choices {
        let spaced = format!(" {}", choice.token);
        if rest.starts_with(&spaced) {
            choice.token = spaced;
        }
        rest = rest.strip_prefix(&choice.token).unwrap_or(rest);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tokens(reply: &Value) -> Vec<String> {
        Continuation::read(reply)
            .choices
            .into_iter()
            .map(|choice| choice.token)
            .collect()
    }

    #[test]
    fn a_character_that_was_several_tokens_ends_the_list() {
        let entries = [" riso", " è"].map(|token| json!({"token": token, "logprob": -0.1}));
        let reply = |generated: u32| json!({"choices": [{"logprobs": {"content": entries}}], "usage": {"completion_tokens": generated}});
        assert_eq!(tokens(&reply(2)), [" riso", " è"]);
        assert_eq!(tokens(&reply(3)), [" riso"]);
    }

    #[test]
    fn dropped_spaces_come_back_from_the_text() {
        let logprobs = json!({"tokens": ["It", "is", "", "1", "2", "  ", "x"]});
        let reply = json!({"choices": [{"text": " It is 12   x", "logprobs": logprobs}]});
        assert_eq!(tokens(&reply), [" It", " is", " ", "1", "2", "   ", "x"]);
    }

    #[test]
    fn bytes_go_before_a_tokens_text() {
        let entries =
            json!([{"token": "▁a", "bytes": [32, 97]}, {"token": "\u{fffd}", "bytes": [228]}]);
        assert_eq!(
            tokens(&json!({"choices": [{"logprobs": {"content": entries}}]})),
            [" a", "bytes:\\xe4"]
        );
    }
}
