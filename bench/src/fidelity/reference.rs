//! Takes down the baseline's continuation of a prompt, with all that it takes to give another
//! backend the same prefixes when the baseline and its tokenizer are gone.

use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, Object, Prompt, PromptForm};
use serde_json::Value;

use super::prompts::Question;
use super::subject::Subject;
use crate::store::{Choice, Reference, Suite};
use crate::workload::Opening;

/// `None` for a question that cannot be put in this suite's form.
pub(super) async fn record(
    baseline: &Subject,
    tokenizer: Option<&Tokenizer>,
    (suite, prompt): (Suite, usize),
    question: &Question,
    positions: usize,
) -> Result<Option<Reference>, ApiError> {
    let (topic, text) = (question.topic.clone(), question.plain_text());
    let mut reference = Reference {
        suite,
        prompt,
        topic,
        text,
        messages: None,
        ids: None,
        prompt_tokens: None,
        prefixes_as_text: 0,
        choices: Vec::new(),
    };
    let input = if suite == Suite::Chat {
        reference.messages = question.as_messages();
        reference.messages.clone()
    } else {
        as_prompt(
            &mut reference,
            &question.opening,
            tokenizer,
            baseline.form(),
        )
        .await?
    };
    let Some(input) = input else { return Ok(None) };
    let said = baseline.go_on(&input, positions).await?;
    reference.prompt_tokens = said.prompt_tokens.or(reference.prompt_tokens);
    reference.choices = if said.choices.is_empty() {
        split(&said.text, tokenizer).await
    } else {
        said.choices
    };
    // After half a character, engines no longer list the same positions.
    let is_whole = |choice: &&Choice| {
        let is_listed =
            choice.top.is_empty() || choice.top.iter().any(|(token, _)| *token == choice.token);
        Choice::is_spelled_alike(&choice.token) && is_listed && !choice.is_nan
    };
    reference.choices.truncate(
        reference
            .choices
            .iter()
            .take_while(is_whole)
            .count()
            .min(positions),
    );
    match tokenizer.filter(|_| reference.ids.is_some()) {
        Some(tokenizer) => add_ids(&mut reference, tokenizer).await?,
        None => reference.prefixes_as_text = reference.choices.len(),
    }
    Ok(Some(reference))
}

/// Fills in the prompt's text and ids, and gives the form that the baseline takes.
async fn as_prompt(
    reference: &mut Reference,
    opening: &Opening,
    tokenizer: Option<&Tokenizer>,
    form: PromptForm,
) -> Result<Option<Value>, ApiError> {
    let Some(tokenizer) = tokenizer else {
        return Ok(matches!(opening, Opening::Prompt(Prompt::Text(_)))
            .then(|| reference.text.as_str().into()));
    };
    let ids = match opening {
        Opening::Prompt(Prompt::Text(text)) => tokenizer.encode(text, true).await?,
        Opening::Prompt(Prompt::Tokens(ids)) => ids.clone(),
        Opening::Messages(messages) => {
            let mut body = Object::default();
            body.set("messages", messages);
            let Ok(ids) = tokenizer.encode_chat(&body).await else {
                return Ok(None);
            };
            ids
        }
    };
    if !matches!(opening, Opening::Prompt(Prompt::Text(_))) {
        let (text, again) = tokenizer.to_text_prompt(&ids).await?;
        if again != ids && form != PromptForm::Tokens {
            return Ok(None);
        }
        reference.text = text;
    }
    let input = if form == PromptForm::Tokens {
        ids.as_slice().into()
    } else {
        reference.text.as_str().into()
    };
    (reference.prompt_tokens, reference.ids) = (Some(ids.len() as u32), Some(ids));
    Ok(Some(input))
}

/// Ends the reference at a token whose id cannot be told, since no prefix past it can be given.
async fn add_ids(reference: &mut Reference, tokenizer: &Tokenizer) -> Result<(), ApiError> {
    // After a line break, so that SentencePiece does not take the token for the start of a word.
    let anchor = tokenizer.encode("\n", false).await?;
    let (mut ids, mut text) = (
        reference.ids.take().unwrap_or_default(),
        reference.text.clone(),
    );
    let prompt_length = ids.len();
    for Choice { token, .. } in &reference.choices {
        let own = match tokenizer
            .encode(&format!("\n{token}"), false)
            .await?
            .strip_prefix(&anchor[..])
        {
            Some(&[id]) => vec![id],
            _ => tokenizer.encode(token, false).await?,
        };
        let [id] = own[..] else { break };
        ids.push(id);
        text += token;
    }
    reference.choices.truncate(ids.len() - prompt_length + 1);
    let again = tokenizer.encode(&text, true).await?;
    let alike = ids
        .iter()
        .zip(&again)
        .take_while(|(id, again)| id == again)
        .count();
    reference.prefixes_as_text = (alike + 1).saturating_sub(prompt_length);
    // The prompt's last token may have joined with the first of the continuation.
    if reference.prefixes_as_text == 0
        && tokenizer.encode(&reference.text, true).await? == ids[..prompt_length]
    {
        reference.prefixes_as_text = 1;
    }
    reference.ids = Some(ids);
    Ok(())
}

/// The tokens of a reply that came without logprobs; or its words, where nothing can tell its tokens.
async fn split(text: &str, tokenizer: Option<&Tokenizer>) -> Vec<Choice> {
    let tokens = async {
        let (tokenizer, mut pieces) = (tokenizer?, Vec::new());
        for id in tokenizer.encode(text, false).await.ok()? {
            pieces.push(tokenizer.decode(&[id]).await.ok()?);
        }
        (pieces.concat() == text).then_some(pieces)
    };
    let words = || {
        let starts = Vec::from_iter(
            text.match_indices(' ')
                .map(|(at, _)| at)
                .filter(|&at| at > 0),
        );
        let bounds = [&[0], &starts[..], &[text.len()]].concat();
        bounds
            .windows(2)
            .map(|word| text[word[0]..word[1]].to_owned())
            .collect()
    };
    tokens
        .await
        .unwrap_or_else(words)
        .into_iter()
        .map(|token| Choice {
            token,
            ..Choice::default()
        })
        .collect()
}
