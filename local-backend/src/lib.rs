//! The bundled engine: a Llama-family model on candle, behind the OpenAI API.
//!
//! [`Engine::load`] reads the weights and starts the thread that runs them; [`Engine::serve`]
//! answers HTTP. It is an engine like any other, and knows nothing of the gateway or the bench.

mod api;
mod config;
mod model;
mod output;
mod sampler;
mod scheduler;
mod server;

use std::str::FromStr;
use std::sync::Arc;

use candle_core::Device;
use paceline_catalog::{LocalTokenizer, ModelFiles, SetupError};
use tokio::net::TcpListener;

use config::ModelShape;
use model::Model;
use scheduler::Scheduler;

/// How the weights are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    #[default]
    F32,
    Q8_0,
}

impl FromStr for Dtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "q8_0" => Ok(Self::Q8_0),
            _ => Err(format!("`{name}` is not a supported dtype: use f32 or q8_0")),
        }
    }
}

/// Where the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            _ => Err(format!("`{name}` is not a device of this build: use auto or cpu")),
        }
    }
}

pub struct Engine {
    name: String,
    shape: Arc<ModelShape>,
    tokenizer: Arc<LocalTokenizer>,
    scheduler: Scheduler,
}

impl Engine {
    /// `weights` is a hub id or a folder; `name` is what `/v1/models` lists.
    pub async fn load(
        weights: &str,
        name: &str,
        dtype: Dtype,
        device: DeviceChoice,
    ) -> Result<Self, SetupError> {
        let files = ModelFiles::locate(weights)?;
        let shape = Arc::new(ModelShape::read(&files, weights).await?);
        let tokenizer = Arc::new(LocalTokenizer::load(weights).await?);
        let paths = config::weight_files(&files).await?;
        let device = match device {
            DeviceChoice::Auto | DeviceChoice::Cpu => Device::Cpu,
        };
        let model_shape = shape.clone();
        let loading = tokio::task::spawn_blocking(move || Model::load(&paths, model_shape, dtype, device));
        let model = loading.await.map_err(|error| SetupError::new(weights, error))?;
        let model =
            model.map_err(|error| SetupError::new(weights, format!("cannot load the weights: {error}")))?;
        Ok(Self { name: name.to_owned(), shape, tokenizer, scheduler: Scheduler::start(model) })
    }

    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        server::serve(self, listener).await
    }
}
