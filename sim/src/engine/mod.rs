//! What the simulator shares between requests: its slots, its clock, its cache and its counts.

mod batch;
mod cache;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until};

use self::batch::{Batch, Costs};
use self::cache::Cache;
use crate::Options;

pub(crate) struct Engine {
    pub(crate) options: Options,
    pub(crate) requests: AtomicU64,
    pub(crate) running: AtomicU64,
    pub(crate) generated_tokens: AtomicU64,
    pub(crate) cache_hit_tokens: AtomicU64,
    /// Set by an id outside the vocabulary, in sglang's dialect.
    pub(crate) crashed: AtomicBool,
    /// The headers and body of the latest generation request, for tests to look at.
    pub(crate) latest: Mutex<(Value, axum::body::Bytes)>,
    /// Models added by `/api/pull`.
    pub(crate) pulled: Mutex<Vec<String>>,
    slots: Arc<Semaphore>,
    batch: Option<Batch>,
    first_request: OnceLock<Instant>,
    cache: Mutex<Cache>,
}

/// Holds a slot, and counts as running, until it is dropped.
pub(crate) struct Slot {
    engine: Arc<Engine>,
    first_token: Instant,
    itl: Duration,
    batched: Option<watch::Receiver<usize>>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Engine {
    pub(crate) fn new(options: Options) -> Self {
        let slots = options
            .slots
            .map_or(Semaphore::MAX_PERMITS, |slots| slots.get() as usize);
        // A sum of twelve uniform numbers is close to normal.
        let uniform = |_| (RandomState::new().hash_one(0) >> 11) as f64 / (1u64 << 53) as f64;
        let pace =
            (options.noise.clamp(0.0, 1.0) * ((0..12).map(uniform).sum::<f64>() - 6.0)).exp();
        let [per_stream, prefill] =
            [options.per_stream, options.prefill].map(|cost| cost.mul_f64(pace));
        let step = options.step.map(|step| step.mul_f64(pace));
        let stall = options.stall_after.map(|after| (after, options.stall_for));
        Self {
            options,
            batch: step.map(|step| {
                Batch::start(Costs {
                    step,
                    per_stream,
                    prefill,
                    stall,
                })
            }),
            generated_tokens: AtomicU64::new(0),
            cache_hit_tokens: AtomicU64::new(0),
            requests: AtomicU64::new(0),
            running: AtomicU64::new(0),
            crashed: AtomicBool::new(false),
            latest: Mutex::default(),
            pulled: Mutex::default(),
            slots: Arc::new(Semaphore::new(slots)),
            first_request: OnceLock::new(),
            cache: Mutex::default(),
        }
    }

    pub(crate) async fn admit(
        self: &Arc<Self>,
        arrived: Instant,
        number: u64,
        uncached: usize,
        length: usize,
    ) -> Slot {
        crash_if_due(&self.options, number);
        self.first_request.get_or_init(|| arrived);
        let slot = self.slots.clone().acquire_owned().await.ok();
        self.running.fetch_add(1, Relaxed);
        let start = if self.options.slots.is_some() {
            Instant::now()
        } else {
            arrived
        };
        let slowdown = if number <= self.options.slow_start {
            10
        } else {
            1
        };
        let prefill = self.options.per_prompt_token * uncached as u32;
        Slot {
            engine: self.clone(),
            first_token: start + (self.options.ttft + prefill) * slowdown,
            itl: self.options.itl * slowdown,
            batched: self
                .batch
                .as_ref()
                .map(|batch| batch.submit(length, prefill)),
            _slot: slot,
        }
    }

    /// How much of the prompt was seen before.
    pub(crate) fn cached_tokens(&self, ids: &[u32], salt: &str, may_reuse: bool) -> usize {
        if !self.options.prefix_cache {
            return 0;
        }
        let held = self
            .cache
            .lock()
            .admit(ids, salt, self.options.cache_tokens);
        let hits = if may_reuse { held } else { 0 };
        self.cache_hit_tokens.fetch_add(hits as u64, Relaxed);
        hits
    }
}

impl Slot {
    /// Deadlines are absolute, so that the timer's lateness does not add up.
    pub(crate) async fn wait_for_token(&mut self, position: usize) {
        if let Some(generated) = &mut self.batched {
            let _ = generated.wait_for(|&generated| generated > position).await;
            return;
        }

        let options = &self.engine.options;
        let mut due = self.first_token + self.itl * position as u32;
        if let Some((first, after)) = self.engine.first_request.get().zip(options.stall_after) {
            let stall = *first + after..*first + after + options.stall_for;
            if stall.contains(&due) {
                due = stall.end;
            }
        }
        if due > Instant::now() {
            sleep_until(due).await;
        }
    }

    pub(crate) fn count_generated(&self, tokens: usize) {
        self.engine
            .generated_tokens
            .fetch_add(tokens as u64, Relaxed);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.engine.running.fetch_sub(1, Relaxed);
    }
}

pub(crate) fn crash_if_due(options: &Options, requests: u64) {
    if options.crash_after.is_some_and(|last| requests >= last) {
        eprintln!("simulated crash: out of memory");
        std::process::exit(1);
    }
}
