//! What the simulator shares between requests: its slots, its clock, its cache and its counts.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

use crate::{Options, words};

const CACHE_BLOCK_TOKENS: usize = 16;

pub(crate) struct Engine {
    pub(crate) options: Options,
    pub(crate) requests: AtomicU64,
    pub(crate) running: AtomicU64,
    /// Set by an id outside the vocabulary, in sglang's dialect.
    pub(crate) crashed: AtomicBool,
    /// The headers and body of the latest generation request, for tests to look at.
    pub(crate) latest: Mutex<(Value, axum::body::Bytes)>,
    slots: Arc<Semaphore>,
    first_request: OnceLock<Instant>,
    cache: Mutex<HashSet<u64>>,
}

/// Holds a slot, and counts as running, until it is dropped.
pub(crate) struct Turn {
    engine: Arc<Engine>,
    start: Instant,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Engine {
    pub(crate) fn new(options: Options) -> Self {
        let slots = options.slots.map_or(Semaphore::MAX_PERMITS, |slots| slots.get() as usize);
        Self {
            options,
            requests: AtomicU64::new(0),
            running: AtomicU64::new(0),
            crashed: AtomicBool::new(false),
            latest: Mutex::default(),
            slots: Arc::new(Semaphore::new(slots)),
            first_request: OnceLock::new(),
            cache: Mutex::default(),
        }
    }

    pub(crate) async fn take_turn(self: &Arc<Self>, arrived: Instant) -> Turn {
        self.first_request.get_or_init(|| arrived);
        let slot = self.slots.clone().acquire_owned().await.ok();
        self.running.fetch_add(1, Relaxed);
        let start = if self.options.slots.is_some() { Instant::now() } else { arrived };
        Turn { engine: self.clone(), start, _slot: slot }
    }

    /// How much of the prompt was seen before. From now on, all of it has been.
    pub(crate) fn cached_tokens(&self, ids: &[u32], salt: &str) -> usize {
        if !self.options.prefix_cache {
            return 0;
        }
        let (mut cache, mut prefix) = (self.cache.lock(), words::hash(salt));
        let seen = ids.chunks_exact(CACHE_BLOCK_TOKENS).filter(|block| {
            prefix = words::hash((prefix, block));
            !cache.insert(prefix)
        });
        seen.count() * CACHE_BLOCK_TOKENS
    }
}

impl Turn {
    /// Deadlines are absolute, so that the timer's lateness does not add up.
    pub(crate) async fn wait_for_token(&self, position: usize) {
        let options = &self.engine.options;
        let mut due = self.start + options.ttft + options.itl * position as u32;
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
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.engine.running.fetch_sub(1, Relaxed);
    }
}
