//! What made-up prompts share: each opens with part of an earlier one, and goes on with words of its own.

use std::collections::HashMap;

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::request::Part;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd)]
pub(crate) struct NodeId(u32);

/// One prompt: the first `tokens` of a node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Branch {
    pub(crate) node: NodeId,
    pub(crate) tokens: u32,
}

/// Its parent's tokens up to `start`, and from there its own, without end.
#[derive(Debug)]
struct Node {
    parent: Option<NodeId>,
    start: u32,
    /// Seeds its words.
    key: u64,
}

#[derive(Debug, Default)]
pub(crate) struct PromptTree {
    nodes: Vec<Node>,
    /// Tells its words from those of other trees.
    salt: u64,
}

impl PromptTree {
    pub(crate) fn salted(salt: u64) -> Self {
        Self {
            nodes: Vec::new(),
            salt,
        }
    }

    /// A prompt of `tokens`, which opens with `shared`.
    pub(crate) fn add(&mut self, shared: Option<Branch>, tokens: u32) -> Branch {
        let key = xxh3_64_with_seed(&(self.nodes.len() as u64).to_le_bytes(), self.salt);
        let start = shared.map_or(0, |shared| shared.tokens.min(tokens));
        let parent = shared.map(|shared| shared.node);
        self.push(Node { parent, start, key }, tokens)
    }

    /// A prompt that is the same in every tree that has this `key`.
    pub(crate) fn add_common(&mut self, key: u64, tokens: u32) -> Branch {
        self.push(
            Node {
                parent: None,
                start: 0,
                key,
            },
            tokens,
        )
    }

    fn push(&mut self, node: Node, tokens: u32) -> Branch {
        self.nodes.push(node);
        let node = NodeId(self.nodes.len() as u32 - 1);
        Branch { node, tokens }
    }

    /// How many of its tokens an earlier prompt had.
    pub(crate) fn shared_tokens(&self, prompt: Branch) -> u32 {
        self.nodes[prompt.node.0 as usize].start.min(prompt.tokens)
    }

    /// From the prompt's start.
    pub(crate) fn parts(&self, prompt: Branch) -> Vec<Part> {
        let mut parts = Vec::new();
        let mut end = prompt.tokens;
        let mut next = Some(prompt.node);
        while let Some(NodeId(position)) = next {
            let node = &self.nodes[position as usize];
            if node.start < end {
                parts.push(Part { key: node.key, end });
                end = node.start;
            }
            next = node.parent;
        }
        parts.reverse();
        parts
    }

    /// The branches' lengths are their holders' to scale.
    pub(crate) fn scale(&mut self, factor: f64) {
        for node in &mut self.nodes {
            node.start = (f64::from(node.start) * factor).round() as u32;
        }
    }

    pub(crate) fn add_to_digest(&self, hasher: &mut Xxh3) {
        for node in &self.nodes {
            let parent = node.parent.map_or(u32::MAX, |NodeId(position)| position);
            hasher.update(&parent.to_le_bytes());
            hasher.update(&node.start.to_le_bytes());
        }
    }
}

pub(crate) fn scaled(tokens: u32, factor: f64) -> u32 {
    ((f64::from(tokens) * factor).round() as u32).max(1)
}

/// Finds what a list of a trace's block hashes shares with the earlier lists. It keeps each hash once, as a radix tree.
#[derive(Default)]
pub(crate) struct HashIndex {
    /// By where a run of hashes parts from the rest, and its first hash.
    runs: HashMap<(Found, u64), Run>,
}

struct Run {
    node: NodeId,
    hashes: Box<[u64]>,
}

/// How many blocks are known, and whose the last of them is.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Found {
    pub(crate) blocks: usize,
    node: Option<NodeId>,
}

impl Found {
    pub(crate) fn shared(self, block_tokens: u32) -> Option<Branch> {
        Some(Branch {
            node: self.node?,
            tokens: block_tokens.saturating_mul(self.blocks as u32),
        })
    }
}

impl HashIndex {
    pub(crate) fn find(&self, hashes: &[u64]) -> Found {
        let mut found = Found::default();
        while let Some(&next) = hashes.get(found.blocks)
            && let Some(run) = self.runs.get(&(found, next))
        {
            let pairs = run.hashes.iter().zip(&hashes[found.blocks..]);
            found.blocks += pairs.take_while(|(known, new)| known == new).count();
            found.node = Some(run.node);
        }
        found
    }

    /// The hashes past those that were `found` become `node`'s.
    pub(crate) fn insert(&mut self, hashes: &[u64], found: Found, node: NodeId) {
        if let Some(&first) = hashes.get(found.blocks) {
            let hashes = hashes[found.blocks..].into();
            self.runs.insert((found, first), Run { node, hashes });
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// The key of each token's node.
    fn tokens(tree: &PromptTree, prompt: Branch) -> Vec<u64> {
        let mut tokens = Vec::new();
        for part in tree.parts(prompt) {
            tokens.resize(part.end as usize, part.key);
        }
        tokens
    }

    fn common<T: PartialEq>(first: &[T], second: &[T]) -> usize {
        first.iter().zip(second).take_while(|(a, b)| a == b).count()
    }

    #[test]
    fn any_two_prompts_share_just_the_blocks_that_their_hashes_do() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut tree = PromptTree::default();
        let mut index = HashIndex::default();
        let mut earlier: Vec<(Vec<u64>, Vec<u64>)> = Vec::new();
        for _ in 0..200 {
            let hashes: Vec<u64> = (0..rng.random_range(0..8))
                .map(|_| rng.random_range(0..2))
                .collect();
            let found = index.find(&hashes);
            let prompt = tree.add(found.shared(4), 4 * hashes.len() as u32);
            index.insert(&hashes, found, prompt.node);

            let own = tokens(&tree, prompt);
            assert_eq!(own.len(), 4 * hashes.len());
            for (other_hashes, other) in &earlier {
                assert_eq!(common(&own, other), 4 * common(&hashes, other_hashes));
            }
            earlier.push((hashes, own));
        }
    }
}
