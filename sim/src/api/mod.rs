//! Requests and replies, as each imitated engine reads and writes them.

mod generation;
mod reply;
mod routes;

pub(crate) use routes::router;
