//! The thread that runs the model: plan a pass, compute it, sample, and send each choice its token.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use paceline_protocol::ApiError;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use super::output::{Output, Step};
use crate::Result;
use crate::chat::Constraint;
use crate::model::{Model, NOT_NUMBERS};
use crate::sample::{Logits, Sampler, SamplingParams, Scores};
use crate::schedule::{Capacity, Scheduler, Sequence};

/// A prompt's logits are as large as the vocabulary each, so they are scored a few at a time.
const SCORED_AT_ONCE: usize = 24;

/// One choice to generate.
pub(crate) struct Job {
    pub(crate) choice: usize,
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) cache_salt: Option<u64>,
    pub(crate) sampler: Sampler,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) output: Output,
    pub(crate) top_logprobs: Option<usize>,
    /// `Some` while the prompt's own scores are wanted. The first token has none.
    pub(crate) prompt_scores: Option<Vec<Scores>>,
    /// Unbounded, but a job sends no more than the context has tokens.
    pub(crate) updates: UnboundedSender<Result<(usize, Update), ApiError>>,
    pub(crate) _place_in_queue: Option<OwnedSemaphorePermit>,
}

pub(crate) enum Update {
    /// The prompt has been computed. It comes once, before any step.
    Prefilled {
        cached: usize,
        scores: Vec<Scores>,
    },
    Step(Step),
}

struct Running {
    job: Job,
    is_over: bool,
}

/// The thread ends when the sender is dropped and its work is done.
pub(crate) fn start(
    mut model: Box<dyn Model>,
    capacity: Capacity,
    metrics: Arc<Metrics>,
) -> (mpsc::Sender<Vec<Job>>, JoinHandle<()>) {
    let (sender, arrivals) = mpsc::channel::<Vec<Job>>();
    let worker = std::thread::spawn(move || {
        let mut scheduler = Scheduler::<Running>::new(capacity);
        loop {
            scheduler.retain(|running| !running.is_over && !running.job.updates.is_closed());
            metrics.observe(&scheduler);
            let awaited = match scheduler.counts() {
                (0, 0) => arrivals.recv(),
                _ => Ok(Vec::new()),
            };
            let Ok(awaited) = awaited else { return };
            for jobs in [awaited].into_iter().chain(arrivals.try_iter()) {
                scheduler.add(jobs.into_iter().map(|job| {
                    let prompt = job.prompt.to_vec();
                    let salt = job.cache_salt;
                    Sequence::new(
                        Running {
                            job,
                            is_over: false,
                        },
                        prompt,
                        salt,
                    )
                }));
            }

            let mut planned = scheduler.plan();
            match pass(&mut *model, &mut planned, &metrics) {
                Ok(()) => scheduler.finish_pass(),
                Err(error) => {
                    tracing::error!("inference failed: {error}");
                    let error = ApiError::new(500, "inference_failed", error.to_string());
                    for sequence in &mut planned {
                        sequence.state.send(Err(error.clone()));
                    }
                }
            }
        }
    });
    (sender, worker)
}

fn pass(
    model: &mut dyn Model,
    sequences: &mut [&mut Sequence<Running>],
    metrics: &Metrics,
) -> Result<()> {
    model.forward(
        &sequences
            .iter()
            .map(|sequence| sequence.chunk())
            .collect::<Vec<_>>(),
    )?;
    let mut due = Vec::new();
    let mut rows = Vec::new();
    let mut row = 0;
    for sequence in sequences {
        score_prompt(model, sequence, row)?;
        row += sequence.positions().len();
        if sequence.is_due() {
            rows.push(row as u32 - 1);
            due.push(sequence);
        }
    }

    if due.is_empty() {
        return Ok(());
    }
    let params = due.iter_mut().map(|sequence| {
        let job = &mut sequence.state.job;
        job.sampler.params(
            &job.prompt,
            &sequence.tokens[job.prompt.len()..],
            job.output.banned(),
        )
    });

    let params: Vec<_> = params.collect();
    let logits = model.logits(&rows)?;
    let is_finite = logits.finite_rows()?;
    let picks = logits.pick(&params)?.into_iter().zip(params);
    for (row, (sequence, (likely, params))) in due.into_iter().zip(picks).enumerate() {
        let Sequence {
            state: running,
            tokens,
            cached,
            ..
        } = &mut **sequence;
        if !is_finite[row] {
            running.send(Err(ApiError::new(500, "inference_failed", NOT_NUMBERS)));
        } else if tokens.len() == running.job.prompt.len() {
            let cached = cached.unwrap_or(0);
            let scores = running.job.prompt_scores.take().unwrap_or_default();
            metrics.prefilled(tokens.len(), cached);
            running.send(Ok(Update::Prefilled { cached, scores }));
        }

        if !running.is_over {
            let step = running.job.step((&logits, row), likely, params);
            metrics.output_tokens.inc();
            tokens.push(step.as_ref().map_or(likely, |step| step.token));
            running.send(step.map(Update::Step));
        }
    }
    Ok(())
}

/// Scores the prompt tokens that follow this pass's, but not again after a preemption.
fn score_prompt(
    model: &dyn Model,
    sequence: &mut Sequence<Running>,
    first_row: usize,
) -> Result<()> {
    let positions = sequence.positions();
    let Job {
        prompt,
        top_logprobs: Some(top),
        prompt_scores: Some(scores),
        ..
    } = &mut sequence.state.job
    else {
        return Ok(());
    };

    let unscored: Vec<_> = (scores.len()..positions.end.min(prompt.len() - 1)).collect();
    for group in unscored.chunks(SCORED_AT_ONCE) {
        let logits = model.logits(
            &group
                .iter()
                .map(|at| (first_row + at - positions.start) as u32)
                .collect::<Vec<_>>(),
        )?;
        for (row, position) in group.iter().enumerate() {
            scores.push(logits.scores(row, prompt[position + 1], *top)?);
        }
    }
    Ok(())
}

impl Job {
    /// Takes the token that was drawn or, if the grammar forbids it, draws again among those that it allows.
    fn step(
        &mut self,
        (logits, row): (&Logits, usize),
        likely: u32,
        params: SamplingParams,
    ) -> Result<Step, ApiError> {
        let failed =
            |error: candle_core::Error| ApiError::new(500, "inference_failed", error.to_string());
        let mut token = likely;
        if let Some(constraint) = &mut self.constraint {
            token = constraint.advance(likely, |allowed| {
                let mut row = logits.row(row).map_err(failed)?;
                for (id, logit) in (0..).zip(&mut row) {
                    *logit = if allowed.is_allowed(id) {
                        *logit
                    } else {
                        f32::NEG_INFINITY
                    };
                }
                Ok(self.sampler.draw_again(params, &row))
            })?;
        }

        let scores = self.top_logprobs.map(|top| logits.scores(row, token, top));
        let completes = self
            .constraint
            .as_ref()
            .is_some_and(Constraint::is_complete);
        self.output
            .push(token, scores.transpose().map_err(failed)?, completes)
    }
}

impl Running {
    fn send(&mut self, update: Result<Update, ApiError>) {
        self.is_over = match &update {
            Ok(Update::Prefilled { .. }) => self.job.output.wants_nothing(),
            Ok(Update::Step(step)) => step.finish_reason.is_some(),
            Err(_) => true,
        };
        // A closed channel is noticed before the next pass.
        let _ = self
            .job
            .updates
            .send(update.map(|update| (self.job.choice, update)));
    }
}
