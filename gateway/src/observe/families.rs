//! The name, help text and labels of each Prometheus metric. `docs/metrics.md` lists them too.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

/// From 0.1 ms to 12 minutes. No bound is more than half again the last, which bounds a quantile's error.
const BUCKET_MANTISSAS: [f64; 7] = [1.0, 1.5, 2.0, 3.0, 4.0, 5.5, 7.5];
const SERIES: &[&str] = &["backend", "model", "traffic"];

/// About the calls to each backend and model.
pub(super) struct CallMetrics {
    pub(super) requests: IntCounterVec,
    pub(super) in_flight: IntGaugeVec,
    pub(super) prompt_tokens: IntCounterVec,
    pub(super) cached_tokens: IntCounterVec,
    pub(super) output_tokens: IntCounterVec,
    pub(super) ttft: HistogramVec,
    pub(super) first_answer: HistogramVec,
    pub(super) itl: HistogramVec,
    pub(super) tpot: HistogramVec,
    pub(super) duration: HistogramVec,
    pub(super) queue: HistogramVec,
    pub(super) retries: IntCounterVec,
}

impl CallMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        Self {
            requests: counter(
                registry,
                "requests_total",
                "Upstream requests, by how they ended",
                &["backend", "model", "traffic", "outcome"],
            ),
            in_flight: gauge(
                registry,
                "requests_in_flight",
                "Upstream requests under way",
                SERIES,
            ),
            prompt_tokens: counter(registry, "prompt_tokens_total", "Prompt tokens", SERIES),
            cached_tokens: counter(
                registry,
                "cached_tokens_total",
                "Prompt tokens that the engine took from its cache",
                SERIES,
            ),
            output_tokens: counter(registry, "output_tokens_total", "Output tokens", SERIES),
            ttft: histogram(
                registry,
                "time_to_first_token_seconds",
                "From receiving a request to its first token",
                SERIES,
            ),
            first_answer: histogram(
                registry,
                "time_to_first_answer_seconds",
                "From receiving a request to its first token after any reasoning",
                SERIES,
            ),
            itl: histogram(
                registry,
                "inter_token_latency_seconds",
                "Gaps between events with tokens",
                SERIES,
            ),
            tpot: histogram(
                registry,
                "time_per_output_token_seconds",
                "A request's mean time per token after its first",
                SERIES,
            ),
            duration: histogram(
                registry,
                "request_duration_seconds",
                "From receiving a request to the end of its reply",
                SERIES,
            ),
            queue: histogram(
                registry,
                "queue_time_seconds",
                "Time spent waiting for room under max_in_flight",
                SERIES,
            ),
            retries: counter(
                registry,
                "retries_total",
                "Requests that failed on this backend and went to another",
                &["backend", "model"],
            ),
        }
    }
}

/// About the use of each client's key.
pub(super) struct KeyMetrics {
    pub(super) requests: IntCounterVec,
    pub(super) tokens: IntCounterVec,
}

impl KeyMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        Self {
            requests: counter(
                registry,
                "key_requests_total",
                "Upstream requests, by the name of the client's key",
                &["key", "endpoint", "outcome"],
            ),
            tokens: counter(
                registry,
                "key_tokens_total",
                "Tokens, by the name of the client's key",
                &["key", "endpoint", "kind"],
            ),
        }
    }
}

/// About the gateway's own work.
pub(super) struct GatewayMetrics {
    pub(super) repairs: IntCounterVec,
    pub(super) drift: IntCounterVec,
    pub(super) mirror_drops: IntCounterVec,
    pub(super) errors: IntCounterVec,
    pub(super) dropped_lines: IntCounterVec,
    pub(super) overhead: Histogram,
    pub(super) buffered_bytes: IntGauge,
}

impl GatewayMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let build = gauge(
            registry,
            "build_info",
            "The gateway's version",
            &["version"],
        );
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);

        Self {
            repairs: counter(
                registry,
                "repairs_total",
                "Requests that needed a repair for this backend",
                &["backend", "model", "kind"],
            ),
            drift: counter(
                registry,
                "prompt_drift_total",
                "Requests whose token ids changed in detokenizing",
                &["backend", "model"],
            ),
            mirror_drops: counter(
                registry,
                "mirror_dropped_total",
                "Copies that were not sent",
                &["backend", "model", "reason"],
            ),
            errors: counter(
                registry,
                "error_replies_total",
                "Error replies to clients, refusals included",
                &["status"],
            ),
            dropped_lines: counter(
                registry,
                "log_lines_dropped_total",
                "Lines lost to a full or slow disk",
                &["file"],
            ),
            overhead: histogram(
                registry,
                "gateway_overhead_seconds",
                "From receiving a request to having it ready to send",
                &[],
            )
            .with_label_values::<&str>(&[]),
            buffered_bytes: gauge(
                registry,
                "buffered_bytes",
                "Bytes of requests and whole replies being held",
                &[],
            )
            .with_label_values::<&str>(&[]),
        }
    }
}

/// About the state of each backend.
pub(super) struct BackendMetrics {
    pub(super) up: IntGaugeVec,
    pub(super) engines: IntGaugeVec,
    pub(super) queued: IntGaugeVec,
}

impl BackendMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        Self {
            up: gauge(
                registry,
                "backend_up",
                "Whether the backend is getting traffic",
                &["backend", "model"],
            ),
            engines: gauge(
                registry,
                "backend_engines",
                "The backend's engines that are up, starting, stopped or down",
                &["backend", "state"],
            ),
            queued: gauge(
                registry,
                "requests_queued",
                "Requests waiting for room under max_in_flight, or for their engine to start",
                &["backend"],
            ),
        }
    }
}

fn counter(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(registry, IntCounterVec::new(options(name, help), labels))
}

fn gauge(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register(registry, IntGaugeVec::new(options(name, help), labels))
}

fn histogram(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    let mut bounds = Vec::new();
    for exponent in -4..=2 {
        // Parsed, since multiplying would give labels such as 0.00030000000000000003.
        let bound = |mantissa| format!("{mantissa}e{exponent}").parse().unwrap_or(mantissa);
        bounds.extend(BUCKET_MANTISSAS.map(bound));
    }

    let options = HistogramOpts::from(options(name, help)).buckets(bounds);
    register(registry, HistogramVec::new(options, labels))
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(format!("paceline_{name}"), help)
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> M {
    let metric = metric.expect("our metric names are valid");
    let registered = registry.register(Box::new(metric.clone()));
    registered.expect("our metric names are distinct");
    metric
}
