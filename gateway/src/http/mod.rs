//! The side that faces clients: the listener, TLS, keys, the routes and the live page.

mod auth;
mod generate;
mod routes;
mod server;
mod socket;
mod state;
mod status;
mod tls;
mod tokenize;
mod ui;

pub(crate) use server::accept;
pub(crate) use state::{State, check};
