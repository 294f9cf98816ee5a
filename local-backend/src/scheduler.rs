//! The thread that runs the model: each pass decodes every running sequence and prefills a little.

use std::sync::{Arc, mpsc};

use paceline_protocol::ApiError;
use tokio::sync::mpsc::UnboundedSender;

use crate::model::{Cache, Model, Slice};
use crate::output::{Output, Step};
use crate::sampler::{self, Sampler};

/// Each has a KV cache, so this bounds memory.
const MAX_RUNNING: usize = 16;
const MAX_WAITING: usize = 8192;
/// Prompt tokens per pass. Running streams wait for one such chunk, not for a whole prompt.
const PREFILL_CHUNK: usize = 256;

/// One choice to generate.
pub(crate) struct Job {
    pub(crate) choice: usize,
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) sampler: Sampler,
    pub(crate) output: Output,
    pub(crate) top_logprobs: Option<usize>,
    /// Unbounded, but a job sends no more steps than the context has tokens.
    pub(crate) steps: UnboundedSender<Result<(usize, Step), ApiError>>,
}

struct Sequence {
    job: Job,
    /// The prompt, then the output. The cache holds a prefix of it.
    tokens: Vec<u32>,
    cache: Cache,
}

pub(crate) struct Scheduler(mpsc::SyncSender<Job>);

impl Scheduler {
    /// The thread ends when the scheduler is dropped.
    pub(crate) fn start(model: Model) -> Self {
        let (sender, waiting) = mpsc::sync_channel(MAX_WAITING);
        std::thread::spawn(move || run(&model, &waiting));
        Self(sender)
    }

    pub(crate) fn submit(&self, job: Job) -> Result<(), ApiError> {
        self.0.try_send(job).map_err(|error| match error {
            mpsc::TrySendError::Full(_) => {
                ApiError::new(429, "overloaded", format!("{MAX_WAITING} choices are already waiting"))
            }
            mpsc::TrySendError::Disconnected(_) => {
                ApiError::new(500, "engine_stopped", "the model's thread has stopped")
            }
        })
    }
}

fn run(model: &Model, waiting: &mpsc::Receiver<Job>) {
    let admit = |job: Job| Sequence { tokens: job.prompt.to_vec(), cache: model.new_cache(), job };
    let mut running = Vec::new();
    loop {
        if running.is_empty() {
            let Ok(job) = waiting.recv() else { return };
            running.push(admit(job));
        }
        running.extend(waiting.try_iter().take(MAX_RUNNING - running.len()).map(admit));
        running.retain(|sequence| !sequence.job.steps.is_closed());
        if let Err(error) = pass(model, &mut running) {
            tracing::error!("inference failed: {error}");
            let error = ApiError::new(500, "inference_failed", error.to_string());
            running.drain(..).for_each(|sequence| _ = sequence.job.steps.send(Err(error.clone())));
        }
    }
}

fn pass(model: &Model, running: &mut Vec<Sequence>) -> candle_core::Result<()> {
    let mut budget = PREFILL_CHUNK;
    let (mut slices, mut is_scheduled) = (Vec::new(), Vec::new());
    for Sequence { tokens, cache, .. } in running.iter_mut() {
        let mut pending = &tokens[cache.len()..];
        if pending.len() > 1 {
            pending = &pending[..pending.len().min(budget)];
            budget -= pending.len();
        }
        is_scheduled.push(!pending.is_empty());
        slices.extend((!pending.is_empty()).then_some(Slice { tokens: pending, cache }));
    }
    if slices.is_empty() {
        return Ok(());
    }
    let mut rows = model.forward(&mut slices)?.into_iter();
    let mut logits = is_scheduled.into_iter().map(|scheduled| scheduled.then(|| rows.next())?);
    running.retain_mut(|sequence| match logits.next().flatten() {
        Some(logits) if sequence.cache.len() == sequence.tokens.len() => sequence.advance(&logits),
        _ => true,
    });
    Ok(())
}

impl Sequence {
    /// Samples and sends one token. Returns whether there is more to do.
    fn advance(&mut self, logits: &[f32]) -> bool {
        let job = &mut self.job;
        let token = job.sampler.pick(logits, job.output.banned());
        self.tokens.push(token);
        let step = job.output.push(token, job.top_logprobs.map(|top| sampler::scores(logits, token, top)));
        let goes_on = step.as_ref().is_ok_and(|step| step.finish_reason.is_none());
        job.steps.send(step.map(|step| (job.choice, step))).is_ok() && goes_on
    }
}
