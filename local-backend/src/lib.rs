//! The bundled engine: Llama, Mistral and Qwen models on candle, behind the OpenAI API.
//!
//! [`Engine::load`] reads the weights and starts the thread that runs them; [`Engine::serve`]
//! answers HTTP. Inside, `schedule` plans each pass without knowing the model, `model` runs it
//! through `cpu` or `device` without knowing the schedule, and `runner` joins the two.
//!
//! It is an engine like any other, and knows nothing of the gateway or the bench.

mod cpu;
mod device;
mod device_check;
mod generation;
mod metrics;
mod model;
mod options;
mod output;
mod placement;
mod request;
mod runner;
mod sampler;
mod schedule;
mod server;
mod weights;

use std::hash::RandomState;
use std::sync::{Arc, mpsc};

use paceline_catalog::{LocalTokenizer, SetupError};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use device_check::DeviceCheck;
use metrics::Metrics;
use model::{BLOCK_TOKENS, Shape};
pub use options::{DeviceChoice, Dtype, Options};
use weights::Checkpoint;

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// Choices that are waiting or running.
const MAX_QUEUED: usize = 8192;

pub struct Engine {
    name: String,
    shape: Shape,
    parameters: usize,
    tokenizer: Arc<LocalTokenizer>,
    jobs: mpsc::Sender<Vec<runner::Job>>,
    queue: Arc<Semaphore>,
    /// Secret, so that nobody can craft a prompt that collides with another. `None` turns the prefix cache off.
    cache_salts: Option<RandomState>,
    metrics: Arc<Metrics>,
}

impl Engine {
    /// `weights` is a hub id, a folder or a GGUF; `name` is what `/v1/models` lists.
    pub async fn load(weights: &str, name: &str, options: Options) -> Result<Self, SetupError> {
        let device = placement::open(options.device).map_err(|error| SetupError::new("device", error))?;
        let mut checkpoint = Checkpoint::open(weights).await?;
        checkpoint.kind = options.dtype.0;
        let (mut shape, tokenizer) =
            (checkpoint.shape.clone(), Arc::new(LocalTokenizer::load(weights).await?));
        let loading = tokio::task::spawn_blocking(move || {
            placement::load(&checkpoint, &device, &options).map(|loaded| (loaded, checkpoint.parameters()))
        });
        let loaded = loading.await.map_err(|error| SetupError::new(weights, error))?;
        let ((model, capacity), parameters) = loaded.map_err(|error| SetupError::new(weights, error))?;
        shape.context = shape.context.min(capacity.blocks * BLOCK_TOKENS);
        let metrics = Arc::new(Metrics::new());
        Ok(Self {
            name: name.to_owned(),
            shape,
            parameters,
            tokenizer,
            jobs: runner::start(model, capacity, metrics.clone()),
            queue: Arc::new(Semaphore::new(MAX_QUEUED)),
            cache_salts: (!options.no_prefix_cache).then(RandomState::new),
            metrics,
        })
    }

    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        server::serve(self, listener).await
    }
}
