//! An entry of `results`: one backend at one load, over all rounds.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use paceline_protocol::Load;
use serde::Serialize;

use super::cell::Cell;
use super::sample::Sample;
use crate::metric::{Count, Latency, Metric, Source};
use crate::store::EngineLoad;

#[derive(Debug, Serialize)]
pub(crate) struct Figures {
    pub(crate) backend: String,
    pub(crate) load: Load,
    pub(crate) rounds: usize,
    pub(crate) requests: u64,
    pub(crate) failed: u64,
    pub(crate) cancelled: u64,
    pub(crate) exact: u64,
    pub(crate) failures: BTreeMap<String, u64>,
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    #[serde(flatten, serialize_with = "only_rates")]
    metrics: Vec<(Metric, Option<f64>)>,
    pub(crate) output_tokens_per_s_per_user: Option<f64>,
    pub(crate) in_flight_mean: Option<f64>,
    pub(crate) offered_per_s: Option<f64>,
    pub(crate) tokens_per_event: Option<f64>,
    pub(crate) speculative_acceptance: Option<f64>,
    pub(crate) slo_attainment: Option<f64>,
    pub(crate) ttft_ms: Spread,
    pub(crate) itl_ms: Spread,
    pub(crate) tpot_ms: Spread,
    pub(crate) e2e_ms: Spread,
    pub(crate) lag_ms: Spread,
    pub(crate) engine: Option<EngineLoad>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Spread {
    pub(crate) mean: Option<f64>,
    pub(crate) p50: Option<f64>,
    pub(crate) p90: Option<f64>,
    pub(crate) p99: Option<f64>,
    pub(crate) max: Option<f64>,
}

impl Spread {
    fn of(sample: Sample) -> Self {
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|quantile| sample.quantile(quantile).map(tidy));
        Self { mean: sample.mean().map(tidy), p50, p90, p99, max }
    }
}

impl Figures {
    pub(super) fn of(cell: &Cell, has_slo: bool) -> Self {
        let all = cell.pooled();
        let [ttft_ms, itl_ms, tpot_ms, e2e_ms] = Latency::ALL.map(|latency| Spread::of(all.sample(latency)));
        let value = |&metric: &Metric| {
            let applies = has_slo || metric.source != Source::PerSecond(Count::GoodRequests);
            (metric, all.value(metric).filter(|_| applies).map(tidy))
        };
        Self {
            backend: cell.backend.clone(),
            load: cell.load,
            rounds: cell.rounds.len(),
            requests: cell.requests,
            failed: cell.failed(),
            cancelled: cell.cancelled,
            exact: cell.exact,
            failures: cell.failures.iter().map(|(cause, (count, _))| (cause.clone(), *count)).collect(),
            prompt_tokens: all.prompt_tokens,
            cached_tokens: cell.cached_tokens,
            output_tokens: all.output_tokens,
            metrics: Metric::ALL.iter().map(value).collect(),
            output_tokens_per_s_per_user: tpot_ms.p50.filter(|&tpot| tpot > 0.0).map(|tpot| tidy(1e3 / tpot)),
            in_flight_mean: all.flow.rate_of(all.flow.busy_seconds).map(tidy),
            offered_per_s: cell.offered_per_s().map(tidy),
            tokens_per_event: cell.tokens_per_event().map(tidy),
            speculative_acceptance: acceptance(cell).map(tidy),
            slo_attainment: cell.attainment().filter(|_| has_slo).map(tidy),
            ttft_ms,
            itl_ms,
            tpot_ms,
            e2e_ms,
            lag_ms: Spread::of(Sample::Sorted(&cell.lags_ms)),
            engine: cell.engine,
        }
    }

    pub(crate) fn get(&self, metric: Metric) -> Option<f64> {
        self.metrics.iter().find(|(own, _)| *own == metric)?.1
    }
}

/// The latencies are written whole, each as a [`Spread`].
fn only_rates<S: serde::Serializer>(
    metrics: &[(Metric, Option<f64>)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let rates = metrics.iter().filter(|(metric, _)| matches!(metric.source, Source::PerSecond(_)));
    rates.map(|(metric, value)| (metric.name, value)).collect::<IndexMap<_, _>>().serialize(serializer)
}

/// The share of drafted tokens that were accepted, from the replies or else from the engine's metrics.
pub(super) fn acceptance(cell: &Cell) -> Option<f64> {
    let scraped = cell.engine.and_then(|engine| engine.draft_tokens.zip(engine.draft_tokens_accepted));
    let counts = [Some((cell.drafts.0 as f64, cell.drafts.1 as f64)), scraped];
    let counted = counts.into_iter().flatten().find(|&(drafted, _)| drafted > 0.0);
    counted.map(|(drafted, accepted)| accepted / drafted).or(cell.engine?.acceptance)
}

/// Drops the digits that are only floating-point noise.
pub(crate) fn tidy(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}
