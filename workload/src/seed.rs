//! The source of every random draw.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Splits into independent streams by name, so that no draw depends on how many came before it.
#[derive(Clone, Copy)]
pub struct Seed(pub u64);

impl Seed {
    pub fn with(self, purpose: &str, number: u64) -> Self {
        Self(xxh3_64_with_seed(
            &number.to_le_bytes(),
            xxh3_64_with_seed(purpose.as_bytes(), self.0),
        ))
    }

    /// ChaCha's output is fixed for good, unlike that of `StdRng`.
    pub fn rng(self) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.0)
    }
}

/// What tells one round's requests from another's.
#[derive(Clone, Copy)]
pub struct RoundSeeds {
    pub prompts: Seed,
    /// New in every run, whatever its seed, so that no engine has seen it.
    pub fresh: Seed,
    /// Which stretch of a file's rows it takes.
    pub stretch: u64,
}
