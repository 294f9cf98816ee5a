//! The user's own prompts, and what it takes to send them fairly.

pub(crate) mod images;
pub(crate) mod literal;
pub(crate) mod round_prefix;
pub(crate) mod sharing;
