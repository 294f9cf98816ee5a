//! A model's weights, from safetensors, a GGUF or a seed, checked and converted one tensor at a time.

mod config;
mod gguf;
mod matrix;
mod name;
mod safetensors;
mod seeded;

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::Error;
use candle_core::quantized::GgmlDType;
use paceline_catalog::SetupError;
use parking_lot::Mutex;

use crate::Result;
use crate::shape::Shape;
pub(crate) use matrix::{Weights, byte_count};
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
    /// Of the tensors that the model is wrong without.
    fn names(&self) -> BTreeSet<String>;
}

pub(crate) struct Checkpoint {
    pub(crate) shape: Shape,
    pub(crate) has_own_head: bool,
    /// What matrices are converted to. `None` leaves them as they are stored.
    pub(crate) kind: Option<GgmlDType>,
    /// Gemma's safetensors hold each norm's weights less one.
    norm_offset: f32,
    source: Box<dyn Source>,
    unread: Mutex<BTreeSet<String>>,
}

impl Checkpoint {
    fn new(shape: Shape, has_own_head: bool, source: Box<dyn Source>) -> Self {
        let mut unread = source.names();
        if !has_own_head {
            // Some files hold a copy of the embedding under this name.
            unread.remove(&source.spell(Role::Head.of(0)));
        }
        Self {
            shape,
            has_own_head,
            kind: None,
            norm_offset: 0.0,
            source,
            unread: unread.into(),
        }
    }

    /// After loading. A tensor that is left is a part of the model that would be missing in silence.
    pub(crate) fn check_all_are_used(&self) -> Result<()> {
        let unread = self.unread.lock();
        match unread.first() {
            Some(name) => Err(Error::msg(format!(
                "has {} tensor(s) that the bundled engine has no use for, such as `{name}`, so it would compute another model",
                unread.len()
            ))),
            None => Ok(()),
        }
    }

    /// `place` is a hub id, a folder or a GGUF.
    pub(crate) async fn open(place: &str) -> Result<Self, SetupError> {
        let checkpoint = if Path::new(place).is_file() {
            gguf::open(Path::new(place)).map_err(|problem| SetupError::new(place, problem))?
        } else {
            safetensors::open(place).await?
        };
        let layers = checkpoint.shape.layers.len();
        if checkpoint.has(Role::Query.of(layers)) {
            return Err(SetupError::new(
                place,
                format!("has weights for more than the {layers} layers that its settings name"),
            ));
        }
        Ok(checkpoint)
    }

    pub(crate) fn has(&self, name: Name) -> bool {
        self.source.find(name).is_some()
    }

    pub(crate) fn matrix(&self, name: Name) -> Result<Weights> {
        let stored = self.read(name)?;
        let kind = self.kind_of(name)?;
        if kind == stored.kind {
            Ok(stored)
        } else {
            stored.converted(kind)
        }
    }

    pub(crate) fn vector(&self, name: Name) -> Result<Vec<f32>> {
        let offset = if name.is_bias { 0.0 } else { self.norm_offset };
        Ok(self
            .read(name)?
            .to_floats()?
            .into_iter()
            .map(|value| value + offset)
            .collect())
    }

    /// What most of the model will be held as.
    pub(crate) fn main_kind(&self) -> Result<GgmlDType> {
        self.kind_of(Role::Query.of(0))
    }

    /// The kind of each matrix, and how many numbers it has. It also shows early whether one is missing.
    pub(crate) fn matrices(&self) -> Result<Vec<(GgmlDType, usize)>> {
        let mut names = vec![Role::Embedding.of(0)];
        if self.has_own_head {
            names.push(Role::Head.of(0));
        }
        for (layer, shape) in self.shape.layers.iter().enumerate() {
            let attention = [Role::Query, Role::Key, Role::Value, Role::AttentionOut];
            names.extend(attention.map(|role| role.of(layer)));

            let mlp = |expert| {
                [Role::Gate, Role::Up, Role::Down].map(|role| role.of(layer).of_expert(expert))
            };
            if let Some(experts) = shape.experts {
                names.push(Role::Router.of(layer));
                names.extend((0..experts.count).map(Some).flat_map(mlp));
            } else {
                names.extend(mlp(None));
            }
        }

        let describe = |name: Name| {
            let numbers = name.dimensions(&self.shape).iter().product();
            Ok((self.kind_of(name)?, numbers))
        };
        names.into_iter().map(describe).collect()
    }

    fn kind_of(&self, name: Name) -> Result<GgmlDType> {
        let stored = self.checked(name)?;
        // Rounding a router would send tokens to other experts.
        let kind = self
            .kind
            .filter(|_| name.role != Role::Router)
            .unwrap_or(stored.kind);
        // The K kinds need rows of whole 256s, which small models do not have.
        Ok(if stored.dimensions[1].is_multiple_of(kind.block_size()) {
            kind
        } else {
            GgmlDType::Q8_0
        })
    }

    fn checked(&self, name: Name) -> Result<Stored> {
        let refused = |problem: String| {
            Error::msg(format!(
                "the tensor `{}` {problem}",
                self.source.spell(name)
            ))
        };
        let stored = self
            .source
            .find(name)
            .ok_or_else(|| refused("is missing".to_owned()))?;
        let found = &stored.dimensions;
        let expected = name.dimensions(&self.shape);
        if *found != expected {
            return Err(refused(format!(
                "is {found:?}, and the model's settings make it {expected:?}"
            )));
        } else if !expected[expected.len() - 1].is_multiple_of(stored.kind.block_size()) {
            return Err(refused(format!(
                "has rows that are not whole blocks of {:?}",
                stored.kind
            )));
        }
        Ok(stored)
    }

    fn read(&self, name: Name) -> Result<Weights> {
        let Stored { kind, dimensions } = self.checked(name)?;
        self.unread.lock().remove(&self.source.spell(name));
        Ok(Weights {
            kind,
            columns: dimensions[dimensions.len() - 1],
            bytes: self.source.read(name)?,
        })
    }
}
