//! A loaded model, with the thread that runs it.

use std::hash::RandomState;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use paceline_catalog::{LocalTokenizer, SetupError};
use tokio::sync::Semaphore;

use crate::chat::Grammars;
use crate::run::{self, Metrics};
use crate::shape::{BLOCK_TOKENS, Shape};
use crate::weights::Checkpoint;
use crate::{Options, placement};

/// Choices that are waiting or running.
pub(crate) const MAX_QUEUED: usize = 8192;

pub struct Engine {
    pub(crate) name: String,
    pub(crate) shape: Shape,
    pub(crate) parameters: usize,
    /// What it tells of its settings, in llama.cpp's words.
    pub(crate) props: serde_json::Value,
    pub(crate) tokenizer: Arc<LocalTokenizer>,
    pub(crate) jobs: mpsc::Sender<Vec<run::Job>>,
    pub(crate) worker: JoinHandle<()>,
    pub(crate) grammars: Grammars,
    pub(crate) queue: Arc<Semaphore>,
    /// Secret, so that nobody can craft a prompt that collides with another. `None` turns the prefix cache off.
    pub(crate) cache_salts: Option<RandomState>,
    pub(crate) metrics: Arc<Metrics>,
}

impl Engine {
    /// `weights` is a hub id, a folder or a GGUF; `name` is what `/v1/models` lists.
    pub async fn load(weights: &str, name: &str, options: Options) -> Result<Self, SetupError> {
        let device =
            placement::open(options.device).map_err(|error| SetupError::new("device", error))?;
        let mut checkpoint = Checkpoint::open(weights).await?;
        checkpoint.kind = options.dtype.0;
        let mut shape = checkpoint.shape.clone();
        let tokenizer = Arc::new(LocalTokenizer::load(weights).await?);
        let loading = tokio::task::spawn_blocking(move || {
            let parameters = checkpoint
                .matrices()?
                .iter()
                .map(|(_, numbers)| numbers)
                .sum();
            let kind = checkpoint.main_kind()?;
            placement::load(&checkpoint, &device, &options).map(|loaded| (loaded, parameters, kind))
        });

        let loaded = loading
            .await
            .map_err(|error| SetupError::new(weights, error))?;
        let ((model, capacity), parameters, kind) =
            loaded.map_err(|error| SetupError::new(weights, error))?;
        shape.context = shape.context.min(capacity.blocks * BLOCK_TOKENS);
        let metrics = Arc::new(Metrics::new());
        let (jobs, worker) = run::start(model, capacity, metrics.clone());
        Ok(Self {
            grammars: Grammars::new(tokenizer.clone(), &shape),
            name: name.to_owned(),
            shape,
            parameters,
            props: serde_json::json!({"model_ftype": format!("{kind:?}"), "total_slots": capacity.sequences}),
            tokenizer,
            jobs,
            worker,
            queue: Arc::new(Semaphore::new(MAX_QUEUED)),
            cache_salts: (!options.no_prefix_cache).then(RandomState::new),
            metrics,
        })
    }
}
