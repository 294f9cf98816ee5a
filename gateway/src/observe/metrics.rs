//! Prometheus metrics. Label values come from the config and the engines, never from a request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_catalog::{Fitted, Served};
use paceline_protocol::{ApiError, Outcome, Record};
use parking_lot::{Mutex, RwLock};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};

use super::stats::Stats;

/// From 0.1 ms to 12 minutes. No bound is more than half again the last, which bounds a quantile's error.
const BUCKET_MANTISSAS: [f64; 7] = [1.0, 1.5, 2.0, 3.0, 4.0, 5.5, 7.5];
const RECENT_REQUESTS: usize = 50;

pub(crate) struct Metrics {
    registry: Registry,
    series: RwLock<Vec<Arc<Series>>>,
    /// Of everybody, and of the live page, whose own must outlast a flood of the others.
    recent: Mutex<[VecDeque<Record>; 2]>,
    key_requests: IntCounterVec,
    key_tokens: IntCounterVec,
    requests: IntCounterVec,
    in_flight: IntGaugeVec,
    /// Prompt, cached and output.
    tokens: [IntCounterVec; 3],
    /// TTFT, ITL, TPOT, duration and queue.
    times: [HistogramVec; 5],
    retries: IntCounterVec,
    repairs: IntCounterVec,
    drift: IntCounterVec,
    mirror_drops: IntCounterVec,
    errors: IntCounterVec,
    dropped_lines: IntCounterVec,
    overhead: Histogram,
    /// Set when scraped, under the lock.
    up_and_queued: Mutex<[IntGaugeVec; 2]>,
    buffered_bytes: IntGauge,
}

/// The handles for one backend and model, looked up once per call.
pub(crate) struct Series {
    pub(crate) backend: String,
    pub(crate) model: String,
    pub(crate) is_mirror: bool,
    pub(crate) outcomes: [IntCounter; 5],
    pub(crate) in_flight: IntGauge,
    pub(crate) tokens: [IntCounter; 3],
    pub(crate) retries: IntCounter,
    pub(crate) queue: Histogram,
    pub(crate) stats: Mutex<Stats>,
    latencies: [Histogram; 4],
}

/// One engine's state, read when the metrics are scraped.
pub(crate) struct BackendGauges<'a> {
    pub(crate) backend: &'a str,
    pub(crate) models: Vec<String>,
    pub(crate) is_up: bool,
    pub(crate) queued: usize,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        const SERIES: &[&str] = &["backend", "model", "traffic"];
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(format!("paceline_{name}"), help);
        let counter = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(opts(name, help), labels))
        };
        let gauge = |name, help, labels: &[&str]| {
            register(&registry, IntGaugeVec::new(opts(name, help), labels))
        };
        let histogram = |name, help, labels: &[&str]| {
            let bounds = (-4..=2).flat_map(|exponent| {
                BUCKET_MANTISSAS
                    .map(|mantissa| format!("{mantissa}e{exponent}").parse().unwrap_or(mantissa))
            });
            register(
                &registry,
                HistogramVec::new(
                    HistogramOpts::from(opts(name, help)).buckets(bounds.collect()),
                    labels,
                ),
            )
        };
        gauge("build_info", "The gateway's version", &["version"])
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        Self {
            requests: counter(
                "requests_total",
                "Upstream requests, by how they ended",
                &["backend", "model", "traffic", "outcome"],
            ),
            key_requests: counter(
                "key_requests_total",
                "Upstream requests, by the name of the client's key",
                &["key", "endpoint", "outcome"],
            ),
            key_tokens: counter(
                "key_tokens_total",
                "Tokens, by the name of the client's key",
                &["key", "endpoint", "kind"],
            ),
            in_flight: gauge("requests_in_flight", "Upstream requests under way", SERIES),
            tokens: [
                counter("prompt_tokens_total", "Prompt tokens", SERIES),
                counter(
                    "cached_tokens_total",
                    "Prompt tokens that the engine took from its cache",
                    SERIES,
                ),
                counter("output_tokens_total", "Output tokens", SERIES),
            ],
            times: [
                histogram(
                    "time_to_first_token_seconds",
                    "From receiving a request to its first token",
                    SERIES,
                ),
                histogram(
                    "inter_token_latency_seconds",
                    "Gaps between events with tokens",
                    SERIES,
                ),
                histogram(
                    "time_per_output_token_seconds",
                    "A request's mean time per token after its first",
                    SERIES,
                ),
                histogram(
                    "request_duration_seconds",
                    "From receiving a request to the end of its reply",
                    SERIES,
                ),
                histogram(
                    "queue_time_seconds",
                    "Time spent waiting for room under max_in_flight",
                    SERIES,
                ),
            ],
            retries: counter(
                "retries_total",
                "Requests that failed on this backend and went to another",
                &["backend", "model"],
            ),
            repairs: counter(
                "repairs_total",
                "Requests that needed mending for this backend",
                &["backend", "model", "kind"],
            ),
            drift: counter(
                "prompt_drift_total",
                "Requests whose token ids changed in detokenizing",
                &["backend", "model"],
            ),
            mirror_drops: counter(
                "mirror_dropped_total",
                "Copies that were not sent",
                &["backend", "model", "reason"],
            ),
            errors: counter(
                "error_replies_total",
                "Error replies to clients, refusals included",
                &["status"],
            ),
            dropped_lines: counter(
                "log_lines_dropped_total",
                "Lines lost to a full or slow disk",
                &["file"],
            ),
            overhead: histogram(
                "gateway_overhead_seconds",
                "From receiving a request to having it ready to send",
                &[],
            )
            .with_label_values::<&str>(&[]),
            up_and_queued: Mutex::new([
                gauge(
                    "backend_up",
                    "Whether the backend is getting traffic",
                    &["backend", "model"],
                ),
                gauge(
                    "requests_queued",
                    "Requests waiting for room under max_in_flight",
                    &["backend"],
                ),
            ]),
            buffered_bytes: gauge(
                "buffered_bytes",
                "Bytes of requests and whole replies being held",
                &[],
            )
            .with_label_values::<&str>(&[]),
            series: RwLock::default(),
            recent: Mutex::default(),
            registry,
        }
    }

    pub(crate) fn series(&self, backend: &str, model: &str, is_mirror: bool) -> Arc<Series> {
        let find = |all: &[Arc<Series>]| {
            all.iter()
                .find(|series| {
                    series.backend == backend
                        && series.model == model
                        && series.is_mirror == is_mirror
                })
                .cloned()
        };
        if let Some(series) = find(&self.series.read()) {
            return series;
        }
        let mut all = self.series.write();
        find(&all).unwrap_or_else(|| {
            let traffic = if is_mirror { "mirror" } else { "live" };
            let labels = [backend, model, traffic];
            let [ttft, itl, tpot, duration, queue] = self
                .times
                .each_ref()
                .map(|family| family.with_label_values(&labels));
            let series = Arc::new(Series {
                backend: backend.to_owned(),
                model: model.to_owned(),
                is_mirror,
                outcomes: Outcome::ALL.map(|outcome| {
                    self.requests.with_label_values(&[
                        backend,
                        model,
                        traffic,
                        &outcome.to_string(),
                    ])
                }),
                in_flight: self.in_flight.with_label_values(&labels),
                tokens: self
                    .tokens
                    .each_ref()
                    .map(|family| family.with_label_values(&labels)),
                retries: self.retries.with_label_values(&[backend, model]),
                queue,
                stats: Mutex::new(Stats::new(Instant::now())),
                latencies: [ttft, itl, tpot, duration],
            });
            all.push(series.clone());
            series
        })
    }

    pub(crate) fn all_series(&self) -> Vec<Arc<Series>> {
        self.series.read().clone()
    }

    pub(crate) fn fitted(&self, served: &Served, fitted: &Fitted, overhead: Option<Duration>) {
        overhead.inspect(|overhead| self.overhead.observe(overhead.as_secs_f64()));
        for kind in &fitted.repairs {
            self.repaired(served, kind);
        }
        if fitted.drift.is_some() {
            self.drift
                .with_label_values(&[&served.backend, &served.name])
                .inc();
        }
    }

    pub(crate) fn repaired(&self, served: &Served, kind: &str) {
        self.repairs
            .with_label_values(&[served.backend.as_str(), &served.name, kind])
            .inc();
    }

    pub(crate) fn mirror_dropped(&self, backend: &str, model: &str, reason: &str) {
        self.mirror_drops
            .with_label_values(&[backend, model, reason])
            .inc();
    }

    pub(crate) fn error_answered(&self, error: &ApiError) {
        self.errors
            .with_label_values(&[error.status.to_string()])
            .inc();
    }

    pub(crate) fn dropped_lines(&self, file: &str) -> IntCounter {
        self.dropped_lines.with_label_values(&[file])
    }

    pub(crate) fn remember(&self, mut record: Record) {
        record.gaps_ms = Vec::new();
        let [all, of_page] = &mut *self.recent.lock();
        if record
            .request_id
            .as_ref()
            .is_some_and(|id| id.starts_with("ui-"))
        {
            of_page.truncate(RECENT_REQUESTS - 1);
            of_page.push_front(record.clone());
        }
        all.truncate(RECENT_REQUESTS - 1);
        all.push_front(record);
    }

    /// The newest first, without their gaps: everybody's, and the live page's.
    pub(crate) fn recent(&self) -> [VecDeque<Record>; 2] {
        self.recent.lock().clone()
    }

    pub(crate) fn count_for_key(&self, record: &Record) {
        let Some((key, endpoint)) = record
            .key
            .as_deref()
            .zip(record.endpoint.as_deref())
            .filter(|_| !record.mirror)
        else {
            return;
        };
        self.key_requests
            .with_label_values(&[key, endpoint, &record.outcome.to_string()])
            .inc();
        for (kind, tokens) in [
            ("prompt", record.prompt_tokens),
            ("output", record.output_tokens),
        ] {
            self.key_tokens
                .with_label_values(&[key, endpoint, kind])
                .inc_by(tokens.unwrap_or(0).into());
        }
    }

    pub(crate) fn render<'a>(
        &self,
        engines: impl Iterator<Item = BackendGauges<'a>>,
        buffered_bytes: usize,
    ) -> String {
        let [up, queued] = &*self.up_and_queued.lock();
        // A reload may have removed backends.
        up.reset();
        queued.reset();
        for engine in engines {
            for model in Some(engine.models)
                .filter(|names| !names.is_empty())
                .unwrap_or(vec![String::new()])
            {
                let up = up.with_label_values(&[engine.backend, &model]);
                up.set(up.get().max(engine.is_up.into()));
            }
            queued
                .with_label_values(&[engine.backend])
                .add(engine.queued as i64);
        }
        self.buffered_bytes.set(buffered_bytes as i64);
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }
}

impl Series {
    pub(crate) fn observe(&self, record: &Record) {
        self.outcomes[record.outcome as usize].inc();
        for (counter, count) in self.tokens.iter().zip([
            record.prompt_tokens,
            record.cached_tokens,
            record.output_tokens,
        ]) {
            counter.inc_by(count.unwrap_or(0).into());
        }
        self.stats.lock().record(record, Instant::now());
        if record.outcome != Outcome::Ok {
            return;
        }
        let [ttft, itl, tpot, duration] = &self.latencies;
        for (histogram, millis) in [
            (ttft, record.ttft_ms),
            (tpot, record.tpot_ms),
            (duration, record.e2e_ms),
        ] {
            millis.inspect(|millis| histogram.observe(millis / 1e3));
        }
        record
            .gaps_ms
            .iter()
            .for_each(|&gap| itl.observe(f64::from(gap) / 1e3));
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> M {
    let metric = metric.expect("our metric names are valid");
    registry
        .register(Box::new(metric.clone()))
        .expect("our metric names are distinct");
    metric
}
