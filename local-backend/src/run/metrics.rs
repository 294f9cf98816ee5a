//! The engine's own `/metrics`.

use prometheus::{
    Gauge, IntCounter, Registry, TextEncoder, register_gauge_with_registry,
    register_int_counter_with_registry,
};

use crate::schedule::Scheduler;

pub(crate) struct Metrics {
    registry: Registry,
    running: Gauge,
    waiting: Gauge,
    cache_use: Gauge,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    preemptions: IntCounter,
    pub(crate) output_tokens: IntCounter,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        const VALID: &str = "the names are valid and distinct";
        let registry = Registry::new();
        let gauge = |name, help| {
            register_gauge_with_registry!(format!("paceline_local_{name}"), help, registry)
                .expect(VALID)
        };
        let counter = |name, help| {
            register_int_counter_with_registry!(
                format!("paceline_local_{name}_total"),
                help,
                registry
            )
            .expect(VALID)
        };

        Self {
            running: gauge("sequences_running", "Choices in the batch"),
            waiting: gauge(
                "sequences_waiting",
                "Choices that wait for room in the batch or the KV cache",
            ),
            cache_use: gauge(
                "kv_cache_usage_ratio",
                "Share of the KV cache that running choices hold",
            ),
            prompt_tokens: counter("prompt_tokens", "Prompt tokens, cached ones included"),
            cached_tokens: counter(
                "cached_tokens",
                "Prompt tokens that came from the prefix cache",
            ),
            preemptions: counter("preemptions", "Times that a choice gave up its KV cache"),
            output_tokens: counter("output_tokens", "Tokens generated"),
            registry,
        }
    }

    pub(crate) fn observe<J>(&self, scheduler: &Scheduler<J>) {
        let (running, waiting) = scheduler.counts();
        self.running.set(running as f64);
        self.waiting.set(waiting as f64);
        self.cache_use.set(scheduler.cache_use());
        self.preemptions
            .inc_by(scheduler.preemptions - self.preemptions.get());
    }

    pub(crate) fn prefilled(&self, prompt_tokens: usize, cached: usize) {
        self.prompt_tokens.inc_by(prompt_tokens as u64);
        self.cached_tokens.inc_by(cached as u64);
    }

    pub(crate) fn render(&self) -> String {
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }
}
