//! One decoder for every architecture and device. It knows nothing of scheduling.

mod decoder;

#[cfg(test)]
mod tests;

use crate::Result;
use crate::sample::Logits;
use crate::shape::Chunk;
pub(crate) use decoder::Decoder;

pub(crate) trait Model: Send {
    /// Runs every chunk in one pass.
    fn forward(&mut self, chunks: &[Chunk]) -> Result<()>;

    /// What follows some tokens of the last pass, which are counted across its chunks.
    fn logits(&self, rows: &[u32]) -> Result<Logits>;
}
