//! Tokens that are the same whether an engine gets their ids or their text.
//!
//! Random ids do not survive being decoded and encoded again. Whole words with a leading space do.

use futures::{StreamExt, stream};
use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, ErrorKind};
use rand::Rng;

const LOCAL_POOL: usize = 4096;
/// Each candidate costs two requests to an engine's tokenizer.
const ENGINE_POOL: usize = 256;
/// A vocabulary with fewer words than one in this many is not one that we can use.
const CANDIDATES_PER_WORD: usize = 30;
const MIN_POOL: usize = 8;
/// A prime, so that stepping by it visits a whole vocabulary, spread out.
const STRIDE: u64 = 1_000_003;
/// Past the special and byte tokens of any vocabulary, and inside the smallest in use.
const BLIND_IDS: std::ops::Range<u32> = 1000..30_000;

/// A position in the pool.
pub(super) type Word = u32;

pub(super) struct Words {
    ids: Vec<u32>,
    /// Each with its leading space. Empty if there was no tokenizer to ask.
    texts: Vec<String>,
    /// SentencePiece supplies the first word's space itself.
    drops_first_space: bool,
    before: Vec<u32>,
    after: Vec<u32>,
}

impl Words {
    /// Enough when every backend takes ids.
    pub(super) fn ids_only(vocabulary: Option<u32>) -> Self {
        let end = vocabulary.unwrap_or(BLIND_IDS.end).clamp(1, BLIND_IDS.end);
        let ids = (BLIND_IDS.start.min(end / 2)..end).collect();
        Self { ids, texts: Vec::new(), drops_first_space: false, before: Vec::new(), after: Vec::new() }
    }

    /// `None` if the tokenizer has too few such words.
    pub(super) async fn find(
        tokenizer: &Tokenizer,
        vocabulary: Option<u32>,
    ) -> Result<Option<Self>, ApiError> {
        let wanted = if matches!(tokenizer, Tokenizer::Local(_)) { LOCAL_POOL } else { ENGINE_POOL };
        let size = u64::from(vocabulary.unwrap_or(BLIND_IDS.end));
        let (before, after) = tokenizer.frame();
        let mut words = Self {
            ids: Vec::new(),
            texts: Vec::new(),
            drops_first_space: false,
            before: before.to_vec(),
            after: after.to_vec(),
        };
        let candidates =
            (0..size).take(wanted * CANDIDATES_PER_WORD).map(|step| (step * STRIDE % size) as u32);
        let mut trials = stream::iter(candidates)
            .map(|id| async move {
                let twice = [before, &[id, id], after].concat();
                (
                    id,
                    tokenizer
                        .to_text_prompt(&twice)
                        .await
                        .map(|(text, again)| (again == twice).then_some(text)),
                )
            })
            .buffered(4);
        while words.ids.len() < wanted
            && let Some((id, trial)) = trials.next().await
        {
            let text = match trial {
                Err(error) if matches!(error.kind, ErrorKind::Network | ErrorKind::Local) => {
                    return Err(error);
                }
                // An engine may fail on half a character, which is no word anyway.
                trial => trial.ok().flatten().unwrap_or_default(),
            };
            if let Some((first, second)) = text.strip_prefix(' ').unwrap_or(&text).split_once(' ')
                && first == second
                && !first.is_empty()
                && first.bytes().all(|byte| byte.is_ascii_alphabetic())
            {
                words.drops_first_space = !text.starts_with(' ');
                words.ids.push(id);
                words.texts.push(format!(" {first}"));
            }
        }
        Ok((words.ids.len() >= MIN_POOL).then_some(words))
    }

    pub(super) fn has_text(&self) -> bool {
        !self.texts.is_empty()
    }

    /// How many of a prompt's tokens are a BOS or the like.
    pub(super) fn frame_length(&self) -> u32 {
        (self.before.len() + self.after.len()) as u32
    }

    pub(super) fn draw(&self, count: u32, rng: &mut impl Rng) -> impl Iterator<Item = Word> {
        (0..count).map(|_| rng.random_range(0..self.ids.len() as Word))
    }

    /// With the BOS, since engines add none to ids.
    pub(super) fn ids(&self, words: &[Word]) -> Vec<u32> {
        let ids = words.iter().map(|&word| &self.ids[word as usize]);
        self.before.iter().chain(ids).chain(&self.after).copied().collect()
    }

    /// To follow other text.
    pub(super) fn text(&self, words: &[Word]) -> String {
        words.iter().map(|&word| self.texts[word as usize].as_str()).collect()
    }

    /// To stand alone.
    pub(super) fn prompt_text(&self, words: &[Word]) -> String {
        let text = self.text(words);
        if self.drops_first_space { text.trim_start().to_owned() } else { text }
    }
}
