//! What limits a workload, since every backend must be able to take it.

use paceline_catalog::Tokenizer;

/// What all the backends of a run have in common.
pub struct Constraints {
    pub tokenizer: Option<Tokenizer>,
    pub context: Option<u32>,
    pub vocabulary: Option<u32>,
    /// A backend that cannot be sent ids.
    pub text_only: Option<String>,
    /// Some backend has a prefix cache, and takes no `cache_salt`.
    pub caches_without_salt: bool,
}
