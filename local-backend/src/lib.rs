//! The bundled engine: Llama, Mistral, Qwen, Granite and Gemma models on candle, behind the OpenAI API.
//!
//! [`Engine::load`] reads the weights and starts the thread that runs them; [`Engine::serve`]
//! answers HTTP. Inside, `schedule` plans each pass without knowing the model, `model` runs it
//! through `compute` without knowing the schedule, and `run` joins the two.
//!
//! It is an engine like any other, and knows nothing of the gateway or the bench.

mod api;
mod chat;
mod compute;
mod cuda;
mod device_check;
mod engine;
mod model;
mod options;
mod placement;
mod run;
mod sample;
mod schedule;
mod shape;
mod weights;

pub use device_check::DeviceCheck;
pub use engine::Engine;
pub use options::{DeviceChoice, Dtype, KvDtype, Options};

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;
