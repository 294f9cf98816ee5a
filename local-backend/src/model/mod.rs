//! One decoder for every architecture and device. It knows nothing of scheduling.

mod decoder;
mod mlp;

#[cfg(test)]
mod tests;

use crate::Result;
use crate::sample::Logits;
use crate::shape::Chunk;
pub(crate) use decoder::Decoder;

pub(crate) const NOT_NUMBERS: &str =
    "the model gives logits that are not numbers: its weights are damaged, or overflow this dtype";

pub(crate) trait Model: Send {
    /// Runs every chunk in one pass.
    fn forward(&mut self, chunks: &[Chunk]) -> Result<()>;

    /// What follows some tokens of the last pass, which are counted across its chunks.
    fn logits(&self, rows: &[u32]) -> Result<Logits>;

    /// One token's pass, which shows most damaged weights before any request does.
    fn try_out(&mut self) -> Result<()> {
        self.forward(&[Chunk {
            tokens: &[0],
            start: 0,
            blocks: vec![0],
        }])?;
        match self.logits(&[0])?.finite_rows()?[..] {
            [true] => Ok(()),
            _ => Err(candle_core::Error::msg(NOT_NUMBERS)),
        }
    }
}
