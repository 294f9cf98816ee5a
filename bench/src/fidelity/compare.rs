//! Walks a backend along the baseline's continuation. Where it parts from that, it is asked again
//! from the baseline's next prefix.

use paceline_protocol::{ApiError, PromptForm};
use serde_json::Value;

use super::subject::{Continuation, Subject};
use crate::store::{Choice, Reference};

/// An engine that says nothing this many times running is asked no further on this prompt.
const MAX_SILENCES: usize = 3;

/// `shares_ids` is whether the backend has the baseline's vocabulary.
pub(super) async fn follow(
    subject: &Subject,
    reference: &Reference,
    shares_ids: bool,
) -> Result<Vec<Option<Choice>>, ApiError> {
    let (mut seen, mut silences) = (Vec::new(), 0);
    while seen.len() < reference.choices.len() && silences < MAX_SILENCES {
        let (at, rest) = (seen.len(), &reference.choices[seen.len()..]);
        let Some(prefix) = prefix(
            reference,
            at,
            shares_ids && subject.form() == PromptForm::Tokens,
        ) else {
            break;
        };
        let said = subject.go_on(&prefix, rest.len()).await?;
        // The count shows a prefix that became other tokens on its way.
        if said
            .prompt_tokens
            .zip(reference.prompt_tokens)
            .is_some_and(|(seen, sent)| seen != sent + at as u32)
        {
            seen.push(None);
            if at == 0 {
                break;
            }
            continue;
        }
        silences = if said.text.is_empty() {
            silences + 1
        } else {
            0
        };
        seen.extend(until_parting(said, rest).into_iter().map(Some));
    }
    seen.resize(reference.choices.len(), None);
    Ok(seen)
}

/// What stands before position `at`, if it can be given as the same tokens.
fn prefix(reference: &Reference, at: usize, takes_ids: bool) -> Option<Value> {
    if let Some(messages) = &reference.messages {
        return (at == 0).then(|| messages.clone());
    }
    if let Some((ids, prompt)) = reference
        .ids
        .as_ref()
        .zip(reference.prompt_tokens)
        .filter(|_| takes_ids)
    {
        return ids.get(..prompt as usize + at).map(Value::from);
    }
    let continuation = reference.choices[..at]
        .iter()
        .map(|choice| choice.token.as_str());
    (at < reference.prefixes_as_text).then(|| {
        [reference.text.as_str()]
            .into_iter()
            .chain(continuation)
            .collect::<String>()
            .into()
    })
}

/// Its choices up to and with the first that is not the baseline's. There is at least one.
fn until_parting(said: Continuation, expected: &[Choice]) -> Vec<Choice> {
    let mut rest = said.text.as_str();
    let from_text = expected.iter().map_while(|Choice { token, .. }| {
        let first_word = || {
            &rest[..rest
                .char_indices()
                .skip(1)
                .find(|&(_, it)| it == ' ')
                .map_or(rest.len(), |(at, _)| at)]
        };
        let own = if rest.starts_with(token) {
            token
        } else {
            first_word()
        }
        .to_owned();
        rest = &rest[own.len()..];
        (!own.is_empty()).then(|| Choice {
            token: own,
            ..Choice::default()
        })
    });
    let mut choices = if said.choices.is_empty() {
        from_text.collect()
    } else {
        said.choices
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
