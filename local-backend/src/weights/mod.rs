//! A model's weights, from safetensors, a GGUF or a seed, checked and converted one tensor at a time.

mod gguf;
mod matrix;
mod name;
mod safetensors;
mod seeded;

use std::path::Path;

use candle_core::Error;
use candle_core::quantized::GgmlDType;
use paceline_catalog::SetupError;

use crate::Result;
use crate::shape::Shape;
pub(crate) use matrix::Weights;
pub(crate) use name::{Name, Role};

/// What a file's index says of a tensor.
struct Stored {
    kind: GgmlDType,
    dimensions: Vec<usize>,
}

trait Source: Send {
    fn spell(&self, name: Name) -> String;
    fn find(&self, name: Name) -> Option<Stored>;
    /// Only for a tensor that was found, and is as large as it should be.
    fn read(&self, name: Name) -> Result<Vec<u8>>;
}

pub(crate) struct Checkpoint {
    pub(crate) shape: Shape,
    pub(crate) has_own_head: bool,
    /// What matrices are converted to. `None` leaves them as they are stored.
    pub(crate) kind: Option<GgmlDType>,
    source: Box<dyn Source>,
}

impl Checkpoint {
    /// `place` is a hub id, a folder or a GGUF.
    pub(crate) async fn open(place: &str) -> Result<Self, SetupError> {
        if Path::new(place).is_file() {
            gguf::open(Path::new(place)).map_err(|problem| SetupError::new(place, problem))
        } else {
            safetensors::open(place).await
        }
    }

    pub(crate) fn has(&self, name: Name) -> bool {
        self.source.find(name).is_some()
    }

    pub(crate) fn matrix(&self, name: Name) -> Result<Weights> {
        self.read(name)?.convert(self.kind_of(name)?)
    }

    pub(crate) fn vector(&self, name: Name) -> Result<Vec<f32>> {
        self.read(name)?.to_floats()
    }

    /// What most of the model will be held as.
    pub(crate) fn main_kind(&self) -> Result<GgmlDType> {
        self.kind_of(Role::Gate.of(0))
    }

    /// The memory that the matrices will take. It also shows early whether one is missing.
    pub(crate) fn bytes(&self) -> Result<usize> {
        let embedding = if self.has_own_head { self.bytes_of(Role::Embedding.of(0))? } else { 0 };
        Ok(embedding + self.bytes_read_per_token()?)
    }

    pub(crate) fn bytes_read_per_token(&self) -> Result<usize> {
        let head = if self.has_own_head { Role::Head } else { Role::Embedding };
        self.layer_matrices().chain([head.of(0)]).map(|name| self.bytes_of(name)).sum()
    }

    /// Of the matrices, which are all but a thousandth of them.
    pub(crate) fn parameters(&self) -> usize {
        let outer = [Role::Embedding.of(0)].into_iter().chain(self.has_own_head.then_some(Role::Head.of(0)));
        self.layer_matrices()
            .chain(outer)
            .map(|name| name.dimensions(&self.shape).iter().product::<usize>())
            .sum()
    }

    fn layer_matrices(&self) -> impl Iterator<Item = Name> {
        (0..self.shape.layers).flat_map(|layer| Role::LAYER_MATRICES.map(|role| role.of(layer)))
    }

    fn bytes_of(&self, name: Name) -> Result<usize> {
        Ok(matrix::byte_count(self.kind_of(name)?, name.dimensions(&self.shape).iter().product()))
    }

    fn kind_of(&self, name: Name) -> Result<GgmlDType> {
        let stored = self.checked(name)?;
        let kind = self.kind.unwrap_or(stored.kind);
        // The K kinds need rows of whole 256s, which small models do not have.
        Ok(if stored.dimensions[1].is_multiple_of(kind.block_size()) { kind } else { GgmlDType::Q8_0 })
    }

    fn checked(&self, name: Name) -> Result<Stored> {
        let refused =
            |problem: String| Error::msg(format!("the tensor `{}` {problem}", self.source.spell(name)));
        let stored = self.source.find(name).ok_or_else(|| refused("is missing".to_owned()))?;
        let (found, expected) = (&stored.dimensions, name.dimensions(&self.shape));
        if *found != expected {
            return Err(refused(format!("is {found:?}, and the model's settings make it {expected:?}")));
        } else if !expected[expected.len() - 1].is_multiple_of(stored.kind.block_size()) {
            return Err(refused(format!("has rows that are not whole blocks of {:?}", stored.kind)));
        }
        Ok(stored)
    }

    fn read(&self, name: Name) -> Result<Weights> {
        let Stored { kind, dimensions } = self.checked(name)?;
        Ok(Weights { kind, columns: dimensions[dimensions.len() - 1], bytes: self.source.read(name)? })
    }
}
