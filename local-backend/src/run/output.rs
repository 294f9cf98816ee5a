//! Turns one choice's tokens into text as they come, and decides when it is finished.

use std::sync::Arc;

use paceline_catalog::LocalTokenizer;
use paceline_protocol::ApiError;

use crate::chat::is_marker;
use crate::sample::Scores;

/// A character is at most four bytes, so this many tokens either complete it or never will.
const MAX_HELD_TOKENS: usize = 4;

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) token: u32,
    /// Empty for a special token, half a character, or what may be the start of a stop string.
    pub(crate) text: String,
    pub(crate) scores: Option<Scores>,
    pub(crate) finish_reason: Option<&'static str>,
}

#[derive(Debug, Default)]
pub(crate) struct StopRules {
    pub(crate) strings: Vec<String>,
    /// Empty under `ignore_eos`.
    pub(crate) tokens: Vec<u32>,
    pub(crate) min_tokens: usize,
    /// Whether the special tokens that tell a chat's parts are in the text.
    pub(crate) shows_markers: bool,
}

pub(crate) struct Output {
    tokenizer: Arc<LocalTokenizer>,
    rules: Arc<StopRules>,
    max_tokens: usize,
    count: usize,
    /// Tokens already turned into text. Decoding after them gets SentencePiece's spaces right.
    before: Vec<u32>,
    undecoded: Vec<u32>,
    unsent: String,
}

impl Output {
    pub(crate) fn new(
        tokenizer: Arc<LocalTokenizer>,
        rules: Arc<StopRules>,
        prompt: &[u32],
        max_tokens: usize,
    ) -> Self {
        let before = prompt[prompt.len().saturating_sub(MAX_HELD_TOKENS)..].to_vec();
        Self {
            tokenizer,
            rules,
            max_tokens,
            count: 0,
            before,
            undecoded: Vec::new(),
            unsent: String::new(),
        }
    }

    /// Only the prompt's scores were asked for.
    pub(crate) fn wants_nothing(&self) -> bool {
        self.max_tokens == 0
    }

    pub(crate) fn banned(&self) -> &[u32] {
        if self.count < self.rules.min_tokens {
            &self.rules.tokens
        } else {
            &[]
        }
    }

    /// `completes` says that a grammar lets nothing follow this token.
    pub(crate) fn push(
        &mut self,
        token: u32,
        scores: Option<Scores>,
        completes: bool,
    ) -> Result<Step, ApiError> {
        self.count += 1;
        let is_stop = self.rules.tokens.contains(&token);
        let mut finish_reason = if is_stop || completes {
            Some("stop")
        } else {
            (self.count >= self.max_tokens).then_some("length")
        };
        let is_hidden = self.tokenizer.is_special(token)
            && !(self.rules.shows_markers && is_marker(&self.tokenizer.decode(&[token])?));
        if !is_hidden && !is_stop {
            self.undecoded.push(token);
        }

        self.decode(finish_reason.is_some())?;
        let stops = if self.count > self.rules.min_tokens {
            &self.rules.strings[..]
        } else {
            &[]
        };
        let (text, stopped) = release(&mut self.unsent, stops, finish_reason.is_some());
        if stopped {
            finish_reason = Some("stop");
        }

        Ok(Step {
            token,
            text,
            scores,
            finish_reason,
        })
    }

    fn decode(&mut self, is_last: bool) -> Result<(), ApiError> {
        let old = self.tokenizer.decode(&self.before)?;
        let all = self
            .tokenizer
            .decode(&[&self.before[..], &self.undecoded].concat())?;
        let is_partial =
            all.ends_with(char::REPLACEMENT_CHARACTER) && self.undecoded.len() < MAX_HELD_TOKENS;
        if self.undecoded.is_empty() || (is_partial && !is_last) {
            return Ok(());
        }

        let shared: usize = old
            .chars()
            .zip(all.chars())
            .take_while(|(old, new)| old == new)
            .map(|(old, _)| old.len_utf8())
            .sum();
        self.unsent.push_str(&all[shared..]);
        self.before = std::mem::take(&mut self.undecoded);
        Ok(())
    }
}

/// Takes the text that is safe to send, and says whether a stop string was found.
fn release(unsent: &mut String, stops: &[String], is_last: bool) -> (String, bool) {
    let found = stops
        .iter()
        .filter_map(|stop| unsent.find(stop.as_str()))
        .min();
    let may_become_stop =
        |&start: &usize| !is_last && stops.iter().any(|stop| stop.starts_with(&unsent[start..]));
    let end = found.or_else(|| {
        unsent
            .char_indices()
            .map(|(start, _)| start)
            .find(may_become_stop)
    });

    (
        unsent.drain(..end.unwrap_or(unsent.len())).collect(),
        found.is_some(),
    )
}

#[cfg(test)]
mod tests {
    use super::release;

    #[test]
    fn a_stop_string_is_found_across_tokens_and_never_sent() {
        let stops = ["é\nB".to_owned()];
        let mut unsent = String::new();
        let sent = ["caf", "é", "\n", "A é", "\nB and on"].map(|token| {
            unsent.push_str(token);
            release(&mut unsent, &stops, false)
        });
        let expected = [
            ("caf", false),
            ("", false),
            ("", false),
            ("é\nA ", false),
            ("", true),
        ];

        assert_eq!(
            sent,
            expected.map(|(text, stopped)| (text.to_owned(), stopped))
        );
    }
}
