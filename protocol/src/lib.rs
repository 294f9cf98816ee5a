//! The OpenAI API as engines really speak it, with no sockets and no clock.
//!
//! A client's body becomes a [`Request`]. A [`Plan`] expands it into [`Call`]s in one engine's
//! [`Dialect`]. A [`Reader`] decodes and times the bytes that come back and leaves a [`Record`];
//! a [`Reply`] merges what the readers saw into the one answer that the client gets.
//!
//! The gateway and the bench drive this same code, so they measure the same way.

mod dialect;
mod error;
mod json;
mod record;
mod reply;
mod request;
mod upstream;

#[cfg(test)]
mod tests;

pub use dialect::{CacheSwitch, Dialect, Engine, MetricNames, PromptForm, Quirks, TokenizeApi};
pub use error::{ApiError, ErrorKind};
pub use json::Object;
pub use record::{Load, Outcome, Record, TokenSource};
pub use reply::{Part, Reply, TokenLogprob};
pub use request::{
    Call, Endpoint, History, Input, Plan, Prompt, Request, RequestLimits, SESSION_HEADERS, Target,
    Wire, check_ids, check_vocabulary,
};
pub use upstream::{Event, Reader, ReplyLimits, Usage};
