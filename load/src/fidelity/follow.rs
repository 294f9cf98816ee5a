//! Walks a backend along the baseline's continuation. Where it picks another token, it is asked again
//! from the baseline's next prefix.

use paceline_protocol::{ApiError, PromptForm};
use paceline_run::store::{Choice, Followed, Reference, Suite};
use serde_json::Value;

use super::client::GreedyClient;
use super::continuation::Continuation;

/// An engine that says nothing this many times running is asked no further on this prompt.
const MAX_SILENCES: usize = 3;
/// Enough of a chat reply to see whether it is empty.
const FEWEST_CHAT_TOKENS: usize = 4;

/// `shares_ids` is whether the backend has the baseline's vocabulary.
pub(super) async fn follow(
    client: &GreedyClient,
    reference: &Reference,
    suite: Suite,
    shares_ids: bool,
) -> Result<Followed, ApiError> {
    let mut followed = Followed {
        suite,
        prompt: reference.prompt,
        choices: Vec::new(),
        prompt_tokens: None,
        is_empty: false,
    };
    if let Some(messages) = &reference.messages {
        // No prefix of a reply can be given through a chat route, so there is one try.
        let reply = client
            .continue_from(messages, reference.choices.len().max(FEWEST_CHAT_TOKENS))
            .await?;
        followed.prompt_tokens = reply.prompt_tokens;
        followed.is_empty = reply.is_empty();
        followed.choices = until_difference(reply, &reference.choices)
            .into_iter()
            .map(Some)
            .collect();
    } else {
        let takes_ids = shares_ids && client.form() == PromptForm::Tokens;
        follow_prefixes(client, reference, takes_ids, &mut followed).await?;
    }

    followed.choices.resize(reference.choices.len(), None);
    if !shares_ids {
        for choice in followed.choices.iter_mut().flatten() {
            choice.top_ids.clear();
        }
    }
    Ok(followed)
}

async fn follow_prefixes(
    client: &GreedyClient,
    reference: &Reference,
    takes_ids: bool,
    followed: &mut Followed,
) -> Result<(), ApiError> {
    let mut silences = 0;
    while followed.choices.len() < reference.choices.len() && silences < MAX_SILENCES {
        let position = followed.choices.len();
        let expected = &reference.choices[position..];
        let Some(prefix) = prefix(reference, position, takes_ids) else {
            break;
        };

        let mut reply = client.continue_from(&prefix, expected.len()).await?;
        if position == 0 {
            followed.prompt_tokens = reply.prompt_tokens;
        }

        if !is_same_prefix(&reply, reference, position) {
            followed.choices.push(None);
            if position == 0 {
                break;
            }
            continue;
        }
        silences = if reply.text.is_empty() {
            silences + 1
        } else {
            0
        };
        reply.drop_drafted();
        followed
            .choices
            .extend(until_difference(reply, expected).into_iter().map(Some));
    }
    Ok(())
}

/// What stands before a position, if it can be given as the same tokens.
pub(super) fn prefix(reference: &Reference, position: usize, takes_ids: bool) -> Option<Value> {
    if takes_ids
        && let Some((ids, prompt_tokens)) = reference.ids.as_ref().zip(reference.prompt_tokens)
    {
        return ids
            .get(..prompt_tokens as usize + position)
            .map(Value::from);
    }
    if position >= reference.prefixes_as_text {
        return None;
    }

    let mut text = reference.text.clone();
    text.extend(
        reference.choices[..position]
            .iter()
            .map(|choice| choice.token.as_str()),
    );
    Some(text.into())
}

/// The engine's count shows a prefix that became other tokens on its way.
pub(super) fn is_same_prefix(reply: &Continuation, reference: &Reference, position: usize) -> bool {
    let counts = reply.prompt_tokens.zip(reference.prompt_tokens);
    counts.is_none_or(|(seen, bare_prompt)| seen == bare_prompt + position as u32)
}

/// Its choices up to and with the first that is not the baseline's. There is at least one.
fn until_difference(reply: Continuation, expected: &[Choice]) -> Vec<Choice> {
    let mut choices = if reply.choices.is_empty() {
        cut_like(&reply.text, expected)
    } else {
        reply.choices
    };
    let alike = choices
        .iter()
        .zip(expected)
        .take_while(|(own, baseline)| own.token == baseline.token)
        .count();
    choices.truncate((alike + 1).min(expected.len()));
    if choices.is_empty() {
        vec![Choice::default()]
    } else {
        choices
    }
}

/// Cuts a reply that came without logprobs into the baseline's tokens, or into words where it differs.
fn cut_like(mut text: &str, expected: &[Choice]) -> Vec<Choice> {
    let mut choices = Vec::new();
    for Choice { token, .. } in expected {
        let next_space = text.match_indices(' ').map(|(at, _)| at).find(|&at| at > 0);
        let length = if text.starts_with(token) {
            token.len()
        } else {
            next_space.unwrap_or(text.len())
        };
        if length == 0 {
            break;
        }
        let (piece, rest) = text.split_at(length);
        choices.push(Choice::without_logprobs(piece.to_owned()));
        text = rest;
    }
    choices
}
