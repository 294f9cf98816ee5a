//! A toy language model whose next token depends on its prefix alone, with a known distribution.

use crate::words;

/// How many tokens can follow a prefix.
const CANDIDATES: u32 = 8;

/// Tokens and their logprobs, the likeliest first. Each is half as likely as the one before it, until
/// `distortion` adds that much to or takes it from each logit.
pub(crate) fn next_tokens(prefix: &[u32], distortion: f64) -> Vec<(u32, f64)> {
    let first = (words::hash(prefix) % 17_000) as u32;
    let logit = |rank: u32| {
        let sign = if words::hash((prefix, rank)).is_multiple_of(2) {
            1.0
        } else {
            -1.0
        };
        -f64::from(rank) * std::f64::consts::LN_2 + sign * distortion
    };

    let total = (0..CANDIDATES)
        .map(|rank| logit(rank).exp())
        .sum::<f64>()
        .ln();
    let mut tokens: Vec<_> = (0..CANDIDATES)
        .map(|rank| (first + rank, logit(rank) - total))
        .collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens
}
