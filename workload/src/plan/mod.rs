//! How much work a profile asks for, before any of it is made.

mod forecast;
mod size;

pub use forecast::{Forecast, Speed};
