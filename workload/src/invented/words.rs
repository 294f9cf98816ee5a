//! Tokens that are the same whether an engine gets their ids or their text.
//!
//! Random ids do not survive being decoded and encoded again. Whole words with a leading space do.

use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexSet;
use paceline_catalog::{SetupError, Tokenizer};
use paceline_protocol::{ApiError, ErrorKind};
use paceline_run::BenchError;
use rand::Rng;

use crate::seed::Seed;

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

/// Random words before a stretch of a corpus, so that no two prompts open alike.
const OPENING_WORDS: u32 = 3;
/// An engine's tokenizer is asked for each different word of this many.
const ENGINE_CORPUS_WORDS: usize = 20_000;
/// Past this mean, a stretch would seldom fit a prompt.
const MAX_TOKENS_PER_WORD: usize = 16;

const PIECE_TOKENS: u32 = 256;

/// A position in the pool, or past it among a corpus's words.
pub(crate) type Word = u32;

#[derive(Default)]
pub(crate) struct Words {
    /// The pool's, one each.
    ids: Vec<u32>,
    /// The words of a corpus, which are numbered on from the pool's.
    pieces: Vec<Vec<u32>>,
    /// That corpus, word by word.
    prose: Vec<Word>,
    /// Each with its leading space. Empty if there was no tokenizer to ask.
    texts: Vec<String>,
    /// SentencePiece supplies the first word's space itself.
    drops_first_space: bool,
    before: Vec<u32>,
    after: Vec<u32>,
}

impl Words {
    /// Enough when every backend takes ids.
    pub(crate) fn ids_only(vocabulary: Option<u32>) -> Self {
        let end = vocabulary.unwrap_or(BLIND_IDS.end).clamp(1, BLIND_IDS.end);
        let ids = (BLIND_IDS.start.min(end / 2)..end).collect();
        Self {
            ids,
            ..Self::default()
        }
    }

    /// `None` if the tokenizer has too few such words.
    pub(crate) async fn find(
        tokenizer: &Tokenizer,
        vocabulary: Option<u32>,
    ) -> Result<Option<Self>, ApiError> {
        let wanted = if matches!(tokenizer, Tokenizer::Local(_)) {
            LOCAL_POOL
        } else {
            ENGINE_POOL
        };
        let size = u64::from(vocabulary.unwrap_or(BLIND_IDS.end));
        let (before, after) = tokenizer.frame();
        let mut words = Self {
            before: before.to_vec(),
            after: after.to_vec(),
            ..Self::default()
        };
        let candidates = (0..size)
            .take(wanted * CANDIDATES_PER_WORD)
            .map(|step| (step * STRIDE % size) as u32);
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

    pub(crate) fn has_text(&self) -> bool {
        !self.texts.is_empty()
    }

    /// How many of a prompt's tokens are a BOS or the like.
    pub(crate) fn frame_length(&self) -> u32 {
        (self.before.len() + self.after.len()) as u32
    }

    /// From now on, what is drawn is cut from this text. Returns its length in tokens.
    pub(crate) async fn adopt(
        &mut self,
        corpus: &str,
        tokenizer: &Tokenizer,
    ) -> Result<u32, BenchError> {
        let most = if matches!(tokenizer, Tokenizer::Local(_)) {
            usize::MAX
        } else {
            ENGINE_CORPUS_WORDS
        };
        let spaced = format!(" {}", corpus.trim());
        let mut known = IndexSet::new();
        let numbered = split_before_words(&spaced)
            .take(most)
            .map(|word| known.insert_full(word).0 + self.ids.len());
        self.prose = numbered.map(|word| word as Word).collect();
        let skip = usize::from(self.drops_first_space);
        let encodings: Vec<_> = known
            .iter()
            .map(|word| tokenizer.encode(&word[skip..], false))
            .collect();
        self.pieces = stream::iter(encodings).buffered(4).try_collect().await?;
        self.texts.extend(known.into_iter().map(str::to_owned));
        let tokens = self.length(&self.prose);
        if tokens as usize > MAX_TOKENS_PER_WORD * self.prose.len() || tokens == 0 {
            return Err(SetupError::new(
                "`workload.corpus`",
                "needs text with spaces between its words",
            )
            .into());
        }
        Ok(tokens)
    }

    /// Words of just `tokens` tokens.
    pub(crate) fn draw(&self, tokens: u32, rng: &mut impl Rng) -> Vec<Word> {
        let mut left = tokens.saturating_sub(OPENING_WORDS);
        let mut stretch = Vec::new();
        if !self.prose.is_empty() {
            let (earlier, later) = self.prose.split_at(rng.random_range(0..self.prose.len()));
            let fitting = later.iter().chain(earlier).cycle().map_while(|word| {
                left = left.checked_sub(self.ids_of(word).len() as u32)?;
                Some(*word)
            });
            stretch.extend(fitting);
        }
        let opening =
            (self.length(&stretch)..tokens).map(|_| rng.random_range(0..self.ids.len() as Word));
        opening.chain(stretch).collect()
    }

    /// Just `tokens` tokens, which open as any longer run from this seed does.
    pub(crate) fn opening(&self, tokens: u32, seed: Seed) -> Vec<Word> {
        let mut words = Vec::with_capacity(tokens as usize);
        let mut left = tokens;
        for piece in 0..tokens.div_ceil(PIECE_TOKENS) {
            let rng = &mut seed.with("piece", piece.into()).rng();
            let fitting = self.draw(PIECE_TOKENS, rng).into_iter().map_while(|word| {
                left = left.checked_sub(self.ids_of(&word).len() as u32)?;
                Some(word)
            });
            words.extend(fitting);
        }
        // In place of a corpus's word that is cut in two.
        words.extend((0..left).map(|word| word % self.ids.len() as Word));
        words
    }

    pub(crate) fn length(&self, words: &[Word]) -> u32 {
        words
            .iter()
            .map(|word| self.ids_of(word).len() as u32)
            .sum()
    }

    /// With the BOS, since engines add none to ids.
    pub(crate) fn ids(&self, words: &[Word]) -> Vec<u32> {
        let ids = words.iter().flat_map(|word| self.ids_of(word));
        self.before
            .iter()
            .chain(ids)
            .chain(&self.after)
            .copied()
            .collect()
    }

    fn ids_of(&self, &word: &Word) -> &[u32] {
        match (word as usize).checked_sub(self.ids.len()) {
            Some(piece) => &self.pieces[piece],
            None => std::slice::from_ref(&self.ids[word as usize]),
        }
    }

    /// To follow other text.
    pub(crate) fn text(&self, words: &[Word]) -> String {
        words
            .iter()
            .map(|&word| self.texts[word as usize].as_str())
            .collect()
    }

    /// To stand alone.
    pub(crate) fn prompt_text(&self, words: &[Word]) -> String {
        let text = self.text(words);
        if self.drops_first_space {
            text.trim_start().to_owned()
        } else {
            text
        }
    }
}

/// Cuts at each lone space between two other characters, where every tokenizer cuts too.
fn split_before_words(text: &str) -> impl Iterator<Item = &str> {
    let is_solid =
        |character: Option<char>| character.is_some_and(|character| !character.is_whitespace());
    let cuts = text.match_indices(' ').map(|(at, _)| at);
    let cuts = cuts.filter(move |&at| {
        is_solid(text[..at].chars().next_back()) && is_solid(text[at + 1..].chars().next())
    });
    cuts.chain([text.len()]).scan(0, |start, end| {
        Some(&text[std::mem::replace(start, end)..end])
    })
}
