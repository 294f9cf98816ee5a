//! A trace's block hashes: how many tokens each stands for, and what they say that prompts share.

use serde::de::{Deserialize, Deserializer, Error, Visitor};
use xxhash_rust::xxh3::xxh3_64;

use super::content::Row;
use crate::tree::{Branch, HashIndex, PromptTree};

/// Mooncake's.
pub(super) const USUAL: u32 = 512;

/// A number or a string, which is the same hash if it spells that number.
pub(super) struct HashId(pub(super) u64);

impl<'de> Deserialize<'de> for HashId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for HashId {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a hash, as a whole number or a string")
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Self, E> {
        Ok(Self(number as u64))
    }

    /// A number of more than 64 bits, or one that pandas wrote as `12.0`.
    fn visit_f64<E: Error>(self, number: f64) -> Result<Self, E> {
        let whole = number as u64;
        Ok(Self(if whole as f64 == number {
            whole
        } else {
            number.to_bits()
        }))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(
            text.parse().unwrap_or_else(|_| xxh3_64(text.as_bytes())),
        ))
    }
}

/// Gives each prompt that has hashes its place in the tree.
pub(super) fn grow(tree: &mut PromptTree, rows: &mut [Row], is_capture: bool) {
    let mut index = HashIndex::default();
    for row in rows {
        // Each turn's prompt, and how many hashes it had.
        let mut earlier: Vec<Option<(Branch, usize)>> = Vec::new();
        for position in 0..row.requests().len() {
            let continued = row
                .links()
                .get(position)
                .and_then(|link| earlier[link.continues?]);
            earlier.push(None);
            let Some(sizes) = row.requests_mut()[position].sizes_mut() else {
                continue;
            };
            let Some(hashes) = sizes.hashes.take() else {
                continue;
            };

            let blocks: Vec<u64> = hashes.blocks.iter().copied().map(u64::from).collect();
            let found = index.find(&blocks);
            // A capture's hashes may cover less than the engine counted, and its last is of a part of a block.
            let shared = match continued {
                Some((prompt, count)) if is_capture && found.blocks + 1 >= count => Some(prompt),
                _ => found.shared(hashes.block_tokens),
            };
            let prompt = tree.add(shared, sizes.prompt);
            index.insert(&blocks, found, prompt.node);
            sizes.node = Some(prompt.node);
            earlier[position] = Some((prompt, blocks.len()));
        }
    }
}

/// Gives a size to the rows that state none, and returns it. The number of hashes against the length tells.
pub(super) fn settle(rows: &mut [Row], stated: Option<u32>) -> Result<Option<u32>, String> {
    let requests = rows.iter_mut().flat_map(Row::requests_mut);
    let mut open: Vec<_> = requests
        .filter_map(|request| request.sizes_mut())
        .filter_map(|sizes| Some((sizes.prompt, sizes.hashes.as_mut()?)))
        .filter(|(_, hashes)| hashes.block_tokens == 0)
        .collect();
    if open.is_empty() {
        return Ok(None);
    }
    let counts = open
        .iter()
        .map(|(tokens, hashes)| (*tokens, hashes.blocks.len() as u32));
    let size = stated.map_or_else(|| infer(counts), Ok)?;
    for (_, hashes) in &mut open {
        hashes.block_tokens = size;
    }
    Ok(Some(size))
}

/// From pairs of a length and a number of hashes. A last, partial block may have a hash or not.
fn infer(rows: impl Iterator<Item = (u32, u32)>) -> Result<u32, String> {
    let mut least_if_whole = 1;
    let mut least = 1;
    let mut most = u32::MAX;
    for (tokens, hashes) in rows {
        least_if_whole = least_if_whole.max(tokens / (hashes + 1) + 1);
        least = least.max(tokens.div_ceil(hashes));
        most = most.min((tokens - 1).checked_div(hashes - 1).unwrap_or(u32::MAX));
    }

    let only_power = |from: u32| {
        let power = from.next_power_of_two();
        (power <= most && most / 2 < power).then_some(power)
    };
    let found = (least_if_whole..=most).contains(&USUAL).then_some(USUAL);
    let only_size = (least == most).then_some(least);
    found.or(only_size).or(only_power(least)).or(only_power(least_if_whole)).ok_or_else(|| {
        "its lengths and `hash_ids` do not show how many tokens a hash stands for; set `block_tokens`"
            .to_owned()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_size_is_found_where_the_rows_leave_only_one() {
        for (rows, size) in [
            (&[(6755, 14), (300, 1)][..], Some(512)),
            (&[(128, 8)], Some(16)),
            (&[(1000, 15), (700, 10)], Some(64)),
            (&[(300, 3), (301, 4)], Some(100)),
            (&[(4000, 1)], None),
            (&[(128, 8), (128, 2)], None),
        ] {
            assert_eq!(super::infer(rows.iter().copied()).ok(), size, "{rows:?}");
        }
    }
}
