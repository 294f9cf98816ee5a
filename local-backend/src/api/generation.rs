//! Turns a request into jobs, and their steps into its reply.

use std::hash::BuildHasher;
use std::sync::Arc;

use paceline_catalog::LocalTokenizer;
use paceline_protocol::{
    ApiError, Endpoint, Object, Part, Prompt, Reply, Request, RequestLimits, TokenLogprob, Usage,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::request;
use crate::chat::{Constraint, Splitter, Structure};
use crate::engine::{Engine, MAX_QUEUED};
use crate::run::{Job, Output, Step, Update};
use crate::sample::{Sampler, Scores};

/// Enough to hold a tag of reasoning that is spelt out.
const END_OF_PROMPT_TOKENS: usize = 8;

/// A request that is being generated. Dropping it cancels what is left.
pub(crate) struct Generation {
    pub(crate) request: Request,
    prompts: Vec<Arc<[u32]>>,
    updates: UnboundedReceiver<Result<(usize, Update), ApiError>>,
    tokenizer: Arc<LocalTokenizer>,
    pub(super) reply: Reply,
    splitters: Vec<Splitter>,
    part: Part,
    cached_tokens: usize,
    output_tokens: usize,
    unfinished: usize,
}

pub(super) fn stopped() -> ApiError {
    ApiError::new(500, "engine_stopped", "the model's thread has stopped")
}

impl Generation {
    pub(crate) async fn start(
        engine: &Engine,
        endpoint: Endpoint,
        body: &[u8],
    ) -> Result<Self, ApiError> {
        let limits = RequestLimits::default();
        let no_defaults = Object::default();
        let mut request = Request::new(
            endpoint,
            Request::open(body, &limits)?.0,
            &no_defaults,
            &limits,
        )?;
        let id = format!("{:016x}", rand::random::<u64>());
        let reply = Reply::new(
            &request,
            &id,
            &engine.name,
            jiff::Timestamp::now().as_second(),
        );
        if endpoint.can_be_chat() {
            request = request.as_chat()?;
        }
        Self::begin(engine, request, reply).await
    }

    async fn begin(engine: &Engine, mut request: Request, reply: Reply) -> Result<Self, ApiError> {
        let template =
            (request.endpoint == Endpoint::Chat).then(|| engine.tokenizer.template_source());
        let mut structure = Structure::of(&mut request.fields, template)?;
        let (sampling, rules) = request::settings(engine, &request)?;
        let full = |_| {
            ApiError::new(
                429,
                "overloaded",
                format!("the queue of {MAX_QUEUED} choices is full"),
            )
        };

        let mut places = engine
            .queue
            .clone()
            .try_acquire_many_owned(request.choices() as u32)
            .map_err(full)?;
        let prompts = request::tokenize(engine, &request).await?;
        let end_of_prompt = &prompts[0][prompts[0].len().saturating_sub(END_OF_PROMPT_TOKENS)..];
        structure.follow(&engine.tokenizer.decode(end_of_prompt)?);
        let constraint = structure.constraint(&engine.grammars).await?;

        // A cached prefix has no logits left to score.
        let scores_prompt = request.scores_prompt();
        let salts = engine.cache_salts.as_ref().filter(|_| !scores_prompt);
        let (sender, updates) = unbounded_channel();
        let job = |choice: usize| {
            let prompt = &prompts[choice / request.n];
            let room = engine.shape.context - prompt.len();
            let max_tokens = request
                .max_tokens
                .map_or(room, |asked| room.min(asked as usize));
            Job {
                choice,
                prompt: prompt.clone(),
                cache_salt: salts.map(|salts| salts.hash_one(request.fields.raw("cache_salt"))),
                sampler: Sampler::new(sampling.clone(), (choice % request.n) as u64),
                constraint: constraint.as_ref().map(Constraint::for_another_choice),
                output: Output::new(engine.tokenizer.clone(), rules.clone(), prompt, max_tokens),
                top_logprobs: request.top_logprobs,
                prompt_scores: scores_prompt.then(Vec::new),
                updates: sender.clone(),
                _place_in_queue: places.split(1),
            }
        };

        engine
            .jobs
            .send((0..request.choices()).map(job).collect())
            .map_err(|_| stopped())?;

        Ok(Self {
            prompts,
            updates,
            tokenizer: engine.tokenizer.clone(),
            reply,
            splitters: vec![structure.splitter(); request.choices()],
            part: Part::of_choices(request.choices()),
            cached_tokens: 0,
            output_tokens: 0,
            unfinished: request.choices(),
            request,
        })
    }

    /// Takes in the next token of any choice, or its echoed prompt, and gives a stream's event for it.
    /// `None` when all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<String>, ApiError> {
        while self.unfinished > 0 {
            let (choice, update) = self.updates.recv().await.ok_or_else(stopped)??;
            let steps = match update {
                Update::Step(step) => {
                    self.output_tokens += 1;
                    vec![step]
                }
                Update::Prefilled { cached, scores } => {
                    // Usage counts each prompt once.
                    self.cached_tokens += if choice % self.request.n == 0 {
                        cached
                    } else {
                        0
                    };
                    self.echo(choice / self.request.n, scores)?
                }
            };

            if let Some(last) = steps.last() {
                self.unfinished -= usize::from(last.finish_reason.is_some());
                let text: String = steps.iter().map(|step| step.text.as_str()).collect();
                let logprobs = self.request.top_logprobs.map(|_| {
                    steps
                        .iter()
                        .map(|step| self.logprob(step))
                        .collect::<Vec<_>>()
                });
                let mut event = String::new();
                let (delta, finish_reason) = self.splitters[choice].push(&text, last.finish_reason);
                self.part.push_delta(
                    &self.reply,
                    (choice, delta),
                    logprobs.as_deref(),
                    finish_reason,
                    &mut event,
                )?;
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn echo(&self, prompt: usize, scores: Vec<Scores>) -> Result<Vec<Step>, ApiError> {
        if !self.request.echo {
            return Ok(Vec::new());
        }

        let tokens = &self.prompts[prompt];
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        let step = |&token| Step {
            token,
            text: String::new(),
            scores: scores.next().flatten(),
            finish_reason: None,
        };
        let mut steps: Vec<Step> = tokens.iter().map(step).collect();
        steps[0].text = match &self.request.prompts[prompt] {
            Prompt::Text(text) => text.clone(),
            Prompt::Tokens(_) => self.tokenizer.decode(tokens)?,
        };
        steps[tokens.len() - 1].finish_reason =
            (self.request.max_tokens == Some(0)).then_some("length");
        Ok(steps)
    }

    fn logprob(&self, step: &Step) -> TokenLogprob {
        let entry = |id, logprob: Option<f32>| {
            TokenLogprob::new(
                self.tokenizer.decode(&[id]).unwrap_or_default(),
                logprob.map(f64::from),
            )
        };
        let mut chosen = entry(step.token, step.scores.as_ref().map(|scores| scores.chosen));
        chosen.top_logprobs = step
            .scores
            .iter()
            .flat_map(|scores| &scores.top)
            .map(|&(id, logprob)| entry(id, Some(logprob)))
            .collect();
        chosen
    }

    /// The end of a stream, or all of a whole reply.
    pub(super) fn finish(mut self) -> String {
        let prompt_tokens: usize = self.prompts.iter().map(|prompt| prompt.len()).sum();
        let usage = Usage::new(prompt_tokens as u32, self.output_tokens as u32)
            .with_cached(self.cached_tokens as u32);
        self.part.set_usage(Some(usage));
        self.reply.finish(vec![self.part])
    }
}
