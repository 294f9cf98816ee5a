//! The one forwarding path: a request's calls on one backend, and on another if that fails in time.

mod calls;
mod capture;
mod exchange;
mod inbound;
mod mirror;
mod recorder;
mod retry;
mod verbatim;

pub(crate) use inbound::{CARRIED_HEADERS, Inbound, KEY_HEADERS, SESSION_NAMES, Shared};
pub(crate) use retry::answer;
pub(crate) use verbatim::Verbatim;
