//! Random weights in any shape, for checks that need no download.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use candle_core::quantized::GgmlDType;
use half::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use super::{Checkpoint, Name, Role, Source, Stored};
use crate::Result;
use crate::shape::Shape;

/// Each piece of a matrix has its own seed, so that threads can make them side by side.
const PIECE: usize = 1 << 20;

struct Seeded {
    shape: Shape,
    has_extras: bool,
}

impl Checkpoint {
    /// `has_extras` adds biases and head norms.
    pub(crate) fn seeded(shape: Shape, has_extras: bool, kind: Option<GgmlDType>) -> Self {
        let source = Box::new(Seeded {
            shape: shape.clone(),
            has_extras,
        });
        Self {
            kind,
            ..Self::new(shape, true, source)
        }
    }
}

impl Source for Seeded {
    fn names(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }

    fn spell(&self, name: Name) -> String {
        name.in_gguf()
    }

    fn find(&self, name: Name) -> Option<Stored> {
        let is_extra = name.is_bias || matches!(name.role, Role::QueryNorm | Role::KeyNorm);
        (self.has_extras || !is_extra).then(|| Stored {
            kind: GgmlDType::BF16,
            dimensions: name.dimensions(&self.shape),
        })
    }

    fn read(&self, name: Name) -> Result<Vec<u8>> {
        let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        let dimensions = name.dimensions(&self.shape);
        let (middle, spread) = match dimensions[..] {
            // This keeps a product as large as its input.
            [_, columns] => (0.0, (12.0 / columns as f32).sqrt()),
            _ => (if name.is_bias { 0.0 } else { 1.0 }, 1.0),
        };

        let mut numbers = vec![[0; 2]; dimensions.iter().product()];
        let pieces = numbers.par_chunks_mut(PIECE).enumerate();
        pieces.for_each(|(index, piece)| {
            let mut rng = SmallRng::seed_from_u64(seed.wrapping_add(index as u64));
            piece.fill_with(|| {
                bf16::from_f32(middle + spread * (rng.random::<f32>() - 0.5)).to_le_bytes()
            });
        });
        Ok(numbers.into_flattened())
    }
}
