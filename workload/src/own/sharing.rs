//! How much of each row's opening some other row has too.

use std::collections::HashMap;

use paceline_protocol::{History, Object};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::request::{Body, Part, Prefix, raw};

pub(crate) const BLOCK_BYTES: usize = 32;
/// Less than this is a common turn of phrase, and under one block of an engine's cache.
const FEWEST_SHARED_BLOCKS: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Overlap {
    #[default]
    None,
    /// `own_words` follow what is shared. `None` where that was not looked into.
    Prefix { own_words: Option<u32> },
}

/// `is_thorough` finds where each overlap ends, which takes memory in proportion to the text.
pub(crate) fn overlaps(
    texts: impl Iterator<Item = String> + Clone,
    is_thorough: bool,
) -> Vec<Overlap> {
    let depth = if is_thorough {
        usize::MAX
    } else {
        FEWEST_SHARED_BLOCKS
    };
    let prefixes = |text: &str| -> Vec<u64> { prefix_hashes(text).take(depth).collect() };

    let mut is_shared = HashMap::new();
    for prefix in texts.clone().flat_map(|text| prefixes(&text)) {
        is_shared
            .entry(prefix)
            .and_modify(|is_shared| *is_shared = true)
            .or_insert(false);
    }

    let overlap = |text: String| {
        let blocks = prefixes(&text)
            .iter()
            .take_while(|prefix| is_shared[prefix])
            .count();
        // The overlap may reach into the next block, and a word may straddle that block's end.
        let own = &text[text.ceil_char_boundary((blocks + 1) * BLOCK_BYTES)..];
        let own_words = is_thorough.then(|| own.split_whitespace().skip(1).count() as u32);
        if blocks < FEWEST_SHARED_BLOCKS {
            Overlap::None
        } else {
            Overlap::Prefix { own_words }
        }
    };
    texts.map(overlap).collect()
}

/// For each whole block of a text, a hash of it and of all before it.
pub(crate) fn prefix_hashes(text: &str) -> impl Iterator<Item = u64> {
    let extend = |hash: &mut u64, block| {
        *hash = xxh3_64_with_seed(block, *hash);
        Some(*hash)
    };
    text.as_bytes().chunks_exact(BLOCK_BYTES).scan(0, extend)
}

/// In bytes, since only an engine knows how it renders tools and their results.
pub(crate) fn prefix_of(body: &Body) -> Prefix {
    let written = raw(&body.fields);
    let fields = Object::parse(written.get()).unwrap_or_default();
    let prompt = || fields.raw("prompt").unwrap_or_default().to_owned();
    let text = History::of(&fields).map_or_else(prompt, |history| history.text());

    let ends = (1..).map(|block| block * BLOCK_BYTES as u32);
    let parts = prefix_hashes(&text).zip(ends);
    Prefix {
        parts: parts.map(|(key, end)| Part { key, end }).collect(),
        rough_length: Some(text.len() as u32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_overlap_from_64_bytes_and_their_own_words_are_never_overcounted() {
        let system = "abc ".repeat(16);
        let texts = [
            format!("{system}{}", "one ".repeat(20)),
            format!("{system}two"),
            "abc ".repeat(15) + "three four",
        ];
        let prefix = |own_words| Overlap::Prefix { own_words };
        assert_eq!(
            overlaps(texts.iter().cloned(), true),
            [prefix(Some(11)), prefix(Some(0)), Overlap::None]
        );
        assert_eq!(
            overlaps(texts.iter().cloned(), false),
            [prefix(None), prefix(None), Overlap::None]
        );
    }
}
