//! Keeps the Prometheus metrics. Label values come from the config and the engines, never from a request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_catalog::{Fitted, Served};
use paceline_protocol::{ApiError, Outcome, Record};
use parking_lot::{Mutex, RwLock};
use prometheus::{Histogram, IntCounter, IntGauge, Registry, TextEncoder};

use super::families::{BackendMetrics, CallMetrics, GatewayMetrics, KeyMetrics};
use super::output::OutputMeter;
use super::stats::Stats;

const RECENT_REQUESTS: usize = 50;

pub(crate) struct Metrics {
    registry: Registry,
    series: RwLock<Vec<Arc<Series>>>,
    /// Of everybody, and of the live page, whose own must outlast a flood of the others.
    recent: Mutex<[VecDeque<Record>; 2]>,
    calls: CallMetrics,
    keys: KeyMetrics,
    gateway: GatewayMetrics,
    /// Set when scraped, under the lock.
    backends: Mutex<BackendMetrics>,
}

/// The handles for one backend and model, looked up once per call.
pub(crate) struct Series {
    pub(crate) backend: String,
    pub(crate) model: String,
    pub(crate) is_mirror: bool,
    pub(crate) outcomes: [IntCounter; 5],
    pub(crate) in_flight: IntGauge,
    pub(crate) prompt_tokens: IntCounter,
    pub(crate) cached_tokens: IntCounter,
    pub(crate) output: Mutex<OutputMeter>,
    pub(crate) retries: IntCounter,
    pub(crate) queue: Histogram,
    pub(crate) stats: Mutex<Stats>,
    ttft: Histogram,
    first_answer: Histogram,
    itl: Histogram,
    tpot: Histogram,
    duration: Histogram,
}

/// One engine's state, read when the metrics are scraped.
pub(crate) struct BackendGauges<'a> {
    pub(crate) backend: &'a str,
    pub(crate) models: Vec<String>,
    pub(crate) is_up: bool,
    /// Each state, and whether the engine is in it.
    pub(crate) states: [(&'static str, bool); 4],
    pub(crate) queued: usize,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let registry = Registry::new();
        Self {
            calls: CallMetrics::new(&registry),
            keys: KeyMetrics::new(&registry),
            gateway: GatewayMetrics::new(&registry),
            backends: Mutex::new(BackendMetrics::new(&registry)),
            series: RwLock::default(),
            recent: Mutex::default(),
            registry,
        }
    }

    pub(crate) fn series(&self, backend: &str, model: &str, is_mirror: bool) -> Arc<Series> {
        let is_wanted = |series: &&Arc<Series>| {
            series.backend == backend && series.model == model && series.is_mirror == is_mirror
        };
        if let Some(series) = self.series.read().iter().find(is_wanted) {
            return series.clone();
        }

        // Another thread may have added it between the two locks.
        let mut all = self.series.write();
        if let Some(series) = all.iter().find(is_wanted) {
            return series.clone();
        }
        let series = Arc::new(Series::new(&self.calls, backend, model, is_mirror));
        all.push(series.clone());
        series
    }

    pub(crate) fn all_series(&self) -> Vec<Arc<Series>> {
        self.series.read().clone()
    }

    pub(crate) fn fitted(&self, served: &Served, fitted: &Fitted, overhead: Option<Duration>) {
        if let Some(overhead) = overhead {
            self.gateway.overhead.observe(overhead.as_secs_f64());
        }
        for kind in &fitted.repairs {
            self.repaired(served, kind);
        }
        if fitted.drift.is_some() {
            self.gateway
                .drift
                .with_label_values(&[&served.backend, &served.name])
                .inc();
        }
    }

    pub(crate) fn repaired(&self, served: &Served, kind: &str) {
        self.gateway
            .repairs
            .with_label_values(&[served.backend.as_str(), &served.name, kind])
            .inc();
    }

    pub(crate) fn mirror_dropped(&self, backend: &str, model: &str, reason: &str) {
        self.gateway
            .mirror_drops
            .with_label_values(&[backend, model, reason])
            .inc();
    }

    pub(crate) fn error_answered(&self, error: &ApiError) {
        self.gateway
            .errors
            .with_label_values(&[error.status.to_string()])
            .inc();
    }

    pub(crate) fn dropped_lines(&self, file: &str) -> IntCounter {
        self.gateway.dropped_lines.with_label_values(&[file])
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
        self.keys
            .requests
            .with_label_values(&[key, endpoint, &record.outcome.to_string()])
            .inc();
        for (kind, tokens) in [
            ("prompt", record.prompt_tokens),
            ("output", record.output_tokens),
        ] {
            self.keys
                .tokens
                .with_label_values(&[key, endpoint, kind])
                .inc_by(tokens.unwrap_or(0).into());
        }
    }

    pub(crate) fn render<'a>(
        &self,
        engines: impl Iterator<Item = BackendGauges<'a>>,
        buffered_bytes: usize,
    ) -> String {
        let BackendMetrics {
            up,
            engines: by_state,
            queued,
        } = &*self.backends.lock();
        // A reload may have removed backends.
        up.reset();
        by_state.reset();
        queued.reset();
        for engine in engines {
            let mut models = engine.models;
            // A backend that has never answered has no models yet, and must still show as down.
            if models.is_empty() {
                models.push(String::new());
            }
            for model in models {
                let up = up.with_label_values(&[engine.backend, &model]);
                // A backend is up if any of its engines is.
                up.set(up.get().max(engine.is_up.into()));
            }
            for (state, is_in_it) in engine.states {
                let count = by_state.with_label_values(&[engine.backend, state]);
                count.add(is_in_it.into());
            }
            queued
                .with_label_values(&[engine.backend])
                .add(engine.queued as i64);
        }

        self.gateway.buffered_bytes.set(buffered_bytes as i64);
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }
}

impl Series {
    fn new(calls: &CallMetrics, backend: &str, model: &str, is_mirror: bool) -> Self {
        let traffic = if is_mirror { "mirror" } else { "live" };
        let labels = [backend, model, traffic];
        let requests_with = |outcome: Outcome| {
            let labels = [backend, model, traffic, &outcome.to_string()];
            calls.requests.with_label_values(&labels)
        };
        let output_tokens = calls.output_tokens.with_label_values(&labels);
        let now = Instant::now();
        Self {
            backend: backend.to_owned(),
            model: model.to_owned(),
            is_mirror,
            outcomes: Outcome::ALL.map(requests_with),
            in_flight: calls.in_flight.with_label_values(&labels),
            prompt_tokens: calls.prompt_tokens.with_label_values(&labels),
            cached_tokens: calls.cached_tokens.with_label_values(&labels),
            output: Mutex::new(OutputMeter::new(output_tokens, now)),
            retries: calls.retries.with_label_values(&[backend, model]),
            queue: calls.queue.with_label_values(&labels),
            stats: Mutex::new(Stats::new(now)),
            ttft: calls.ttft.with_label_values(&labels),
            first_answer: calls.first_answer.with_label_values(&labels),
            itl: calls.itl.with_label_values(&labels),
            tpot: calls.tpot.with_label_values(&labels),
            duration: calls.duration.with_label_values(&labels),
        }
    }

    pub(crate) fn observe(&self, record: &Record) {
        self.outcomes[record.outcome as usize].inc();
        self.prompt_tokens
            .inc_by(record.prompt_tokens.unwrap_or(0).into());
        self.cached_tokens
            .inc_by(record.cached_tokens.unwrap_or(0).into());
        self.stats.lock().record(record, Instant::now());
        if record.outcome != Outcome::Ok {
            return;
        }

        let Self {
            ttft,
            first_answer,
            itl,
            tpot,
            duration,
            ..
        } = self;
        for (histogram, millis) in [
            (ttft, record.ttft_ms),
            (first_answer, record.first_answer_ms),
            (tpot, record.tpot_ms),
            (duration, record.e2e_ms),
        ] {
            if let Some(millis) = millis {
                histogram.observe(millis / 1e3);
            }
        }
        for &gap in &record.gaps_ms {
            itl.observe(f64::from(gap) / 1e3);
        }
    }
}
