//! Prompts that are made up to an exact length.

pub(crate) mod agent;
pub(crate) mod composer;
pub(crate) mod corpus;
pub(crate) mod words;
