//! The OpenAI API in front of the model.

mod generation;
mod request;
mod server;
