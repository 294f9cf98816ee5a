//! From logits to the next token.

mod device;
mod logits;
mod sampler;

#[cfg(test)]
mod tests;

pub(crate) use logits::{Logits, Scores};
pub(crate) use sampler::{Sampler, SamplingFields, SamplingParams};
