//! Takes down the baseline's continuation of a prompt, with all that it takes to give another
//! backend the same prefixes when the baseline and its tokenizer are gone.

use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, Object, Prompt, PromptForm};
use paceline_run::store::{Choice, Reference, Suite};
use paceline_workload::Opening;
use serde_json::Value;

use super::client::GreedyClient;
use super::follow::{is_same_prefix, prefix};
use super::prompts::Question;

pub(super) struct Baseline<'a> {
    pub(super) client: &'a GreedyClient,
    pub(super) tokenizer: Option<&'a Tokenizer>,
}

impl Baseline<'_> {
    /// `None` for a question that cannot be put in this suite's form, or that got no answer to follow.
    pub(super) async fn record(
        &self,
        suite: Suite,
        number: usize,
        question: &Question,
        positions: usize,
    ) -> Result<Option<Reference>, ApiError> {
        let mut reference = Reference {
            suite,
            prompt: number,
            topic: question.topic.clone(),
            text: question.plain_text(),
            messages: question.as_messages().filter(|_| suite == Suite::Chat),
            ids: None,
            prompt_tokens: None,
            prefixes_as_text: 0,
            choices: Vec::new(),
            is_empty: false,
        };

        let input = match suite {
            Suite::Chat => reference.messages.clone(),
            _ => self.as_prompt(&mut reference, &question.opening).await?,
        };
        let Some(input) = input else {
            return Ok(None);
        };

        let reply = self.client.continue_from(&input, positions).await?;
        reference.prompt_tokens = reply.prompt_tokens.or(reference.prompt_tokens);
        reference.is_empty = suite == Suite::Chat && reply.is_empty();
        reference.choices = if reply.has_logprobs {
            reply.choices
        } else {
            self.split(&reply.text).await
        };
        let usable = reference
            .choices
            .iter()
            .take_while(|choice| can_be_followed(choice, suite))
            .count();
        reference.choices.truncate(usable.min(positions));

        // Even an empty chat shows its template's length.
        if suite == Suite::Chat {
            return Ok(Some(reference));
        }
        match self.tokenizer {
            Some(tokenizer) => add_ids(&mut reference, tokenizer).await?,
            None => reference.prefixes_as_text = reference.choices.len(),
        }
        self.score_drafted_tokens(&mut reference).await?;
        Ok((!reference.choices.is_empty()).then_some(reference))
    }

    /// Fills in the prompt's text and ids, and gives the form that the baseline takes.
    async fn as_prompt(
        &self,
        reference: &mut Reference,
        opening: &Opening,
    ) -> Result<Option<Value>, ApiError> {
        let is_text = matches!(opening, Opening::Prompt(Prompt::Text(_)));
        let Some(tokenizer) = self.tokenizer else {
            return Ok(is_text.then(|| reference.text.as_str().into()));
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

        let takes_ids = self.client.form() == PromptForm::Tokens;
        if !is_text {
            let (text, ids_of_text) = tokenizer.to_text_prompt(&ids).await?;
            if ids_of_text != ids && !takes_ids {
                return Ok(None);
            }
            reference.text = text;
        }

        let input = if takes_ids {
            ids.as_slice().into()
        } else {
            reference.text.as_str().into()
        };
        reference.prompt_tokens = Some(ids.len() as u32);
        reference.ids = Some(ids);
        Ok(Some(input))
    }

    /// llama.cpp gives no probabilities for a token that speculation drafted, so each is asked for alone.
    async fn score_drafted_tokens(&self, reference: &mut Reference) -> Result<(), ApiError> {
        if !reference.choices.first().is_some_and(Choice::is_scored) {
            return Ok(());
        }

        let takes_ids = self.client.form() == PromptForm::Tokens;
        for position in 0..reference.choices.len() {
            if reference.choices[position].is_scored() {
                continue;
            }

            let Some(prefix) = prefix(reference, position, takes_ids) else {
                break;
            };
            let reply = self.client.continue_from(&prefix, 1).await?;
            if is_same_prefix(&reply, reference, position)
                && let Some(again) = reply.choices.into_iter().next()
            {
                // At a near-tie it may now pick another, but the continuation has been made.
                let drafted = &mut reference.choices[position];
                drafted.top = again.top;
                drafted.top_ids = again.top_ids;
            }
        }
        Ok(())
    }

    /// The tokens of a reply that came without logprobs; or its words, where nothing can tell its tokens.
    async fn split(&self, text: &str) -> Vec<Choice> {
        let pieces = self.tokens_of(text).await.unwrap_or_else(|| words_of(text));
        pieces.into_iter().map(Choice::without_logprobs).collect()
    }

    async fn tokens_of(&self, text: &str) -> Option<Vec<String>> {
        let tokenizer = self.tokenizer?;
        let mut pieces = Vec::new();
        for id in tokenizer.encode(text, false).await.ok()? {
            pieces.push(tokenizer.decode(&[id]).await.ok()?);
        }
        (pieces.concat() == text).then_some(pieces)
    }
}

/// After half a character, engines no longer list the same positions. A special token cannot be put in
/// a prefix, but a chat needs none, and may well open with `<think>`.
fn can_be_followed(choice: &Choice, suite: Suite) -> bool {
    let is_text = match suite {
        Suite::Chat => Choice::is_whole_text(&choice.token),
        _ => Choice::is_spelled_alike(&choice.token),
    };
    let is_chosen = |(token, _): &(String, f64)| {
        token.trim_start_matches(' ') == choice.token.trim_start_matches(' ')
    };
    let is_listed = choice.top.is_empty() || choice.top.iter().any(is_chosen);
    is_text && is_listed && !choice.is_nan
}

/// Each with the space before it.
fn words_of(text: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    for (at, character) in text.char_indices() {
        if character == ' ' && at > 0 {
            words.push(String::new());
        }
        words
            .last_mut()
            .expect("it starts with a word")
            .push(character);
    }
    words
}

/// Ends the reference at a token whose id cannot be told, since no prefix past it can be given.
async fn add_ids(reference: &mut Reference, tokenizer: &Tokenizer) -> Result<(), ApiError> {
    let mut ids = reference.ids.take().unwrap_or_default();
    let mut text = reference.text.clone();
    let prompt_length = ids.len();
    let line_break = tokenizer.encode("\n", false).await?;
    for Choice { token, .. } in &reference.choices {
        let Some(id) = id_of(token, &line_break, tokenizer).await? else {
            break;
        };
        ids.push(id);
        text += token;
    }

    reference.choices.truncate(ids.len() - prompt_length + 1);

    let ids_of_text = tokenizer.encode(&text, true).await?;
    let alike = ids
        .iter()
        .zip(&ids_of_text)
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

/// It is encoded after a line break, so that SentencePiece does not take it for the start of a word.
async fn id_of(
    token: &str,
    line_break: &[u32],
    tokenizer: &Tokenizer,
) -> Result<Option<u32>, ApiError> {
    let after_break = tokenizer.encode(&format!("\n{token}"), false).await?;
    if let Some(&[id]) = after_break.strip_prefix(line_break) {
        return Ok(Some(id));
    }
    Ok(match tokenizer.encode(token, false).await?[..] {
        [id] => Some(id),
        _ => None,
    })
}
