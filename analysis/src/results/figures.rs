//! An entry of `results`: one backend at one load, over all rounds.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use paceline_run::metric::{Count, Latency, Metric, Source};
use paceline_run::profile::Step;
use paceline_run::store::{EngineLoad, Resources};
use serde::Serialize;
use statrs::statistics::Statistics;

use crate::digits::tidy;
use crate::eligibility::Exclusion;
use crate::read::run::Entry;
use crate::reduce::cell::Cell;
use crate::reduce::sample::Sample;

#[derive(Debug, Serialize)]
pub struct Figures {
    pub backend: String,
    pub load: Step,
    pub(crate) rounds: usize,
    pub requests: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub exact: u64,
    pub(crate) failures: BTreeMap<String, u64>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// What a cache without limit would have reached.
    pub cache_hit_rate_possible: Option<f64>,
    /// Whether the work has anything to cache.
    #[serde(skip)]
    pub uses_cache: bool,
    pub(crate) output_tokens: Option<u64>,
    #[serde(flatten, serialize_with = "all_but_latencies")]
    metrics: Vec<(Metric, Option<f64>)>,
    pub output_tokens_per_s_per_user: Option<f64>,
    pub in_flight_mean: Option<f64>,
    pub offered_per_s: Option<f64>,
    pub(crate) tokens_per_event: Option<f64>,
    pub speculative_acceptance: Option<f64>,
    pub slo_attainment: Option<f64>,
    #[serde(flatten)]
    pub resources: Resources,
    /// Why it can win nothing at this load.
    pub ineligible: Option<Exclusion>,
    pub(crate) ttft_ms: Spread,
    pub(crate) itl_ms: Spread,
    pub(crate) tpot_ms: Spread,
    pub(crate) e2e_ms: Spread,
    pub(crate) first_answer_ms: Spread,
    pub(crate) first_turn_ttft_ms: Spread,
    pub(crate) later_turn_ttft_ms: Spread,
    pub(crate) session_ms: Spread,
    pub(crate) lag_ms: Spread,
    pub engine: Option<EngineLoad>,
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
        let [p50, p90, p99, max] =
            [0.5, 0.9, 0.99, 1.0].map(|quantile| sample.quantile(quantile).map(tidy));
        Self {
            mean: sample.mean().map(tidy),
            p50,
            p90,
            p99,
            max,
        }
    }
}

impl Figures {
    pub fn of(entry: Entry) -> Self {
        let cell = entry.cell;
        let has_slo = entry.run.slo().is_some();
        let resources = resources(cell);
        let mut all = cell.pooled();
        all.power_watts = resources.power_watts;

        let spread = |latency| Spread::of(all.sample(latency));
        let tpot_ms = spread(Latency::Tpot);
        let value = |&metric: &Metric| {
            let applies = has_slo || !metric.counts(Count::GoodRequests);
            let value = entry.value(&all, metric).filter(|_| applies);
            (metric, value.map(|value| tidy_for(metric, value)))
        };
        Self {
            backend: cell.backend.clone(),
            load: cell.load,
            rounds: cell.rounds.len(),
            requests: cell.requests,
            failed: cell.failed(),
            cancelled: cell.cancelled,
            exact: cell.counts.exact_requests,
            failures: cell
                .failures
                .by_cause
                .iter()
                .map(|(name, cause)| (name.clone(), cause.count))
                .collect(),
            prompt_tokens: all.prompt_tokens,
            cached_tokens: cell.counts.cached_tokens,
            cache_hit_rate_possible: all.cache_hits.possible_rate().map(tidy),
            uses_cache: all.cache_hits.matter(),
            output_tokens: all.output_tokens,
            metrics: Metric::ALL.iter().map(value).collect(),
            output_tokens_per_s_per_user: tpot_ms
                .p50
                .filter(|&tpot| tpot > 0.0)
                .map(|tpot| tidy(1e3 / tpot)),
            in_flight_mean: all.flow.rate_of(all.flow.busy_seconds).map(tidy),
            offered_per_s: cell.offered_per_s().map(tidy),
            tokens_per_event: cell.outputs.tokens_per_event().map(tidy),
            speculative_acceptance: cell.acceptance().map(tidy),
            slo_attainment: cell.attainment().filter(|_| has_slo).map(tidy),
            resources,
            ineligible: entry.exclusion(),
            ttft_ms: spread(Latency::Ttft),
            itl_ms: spread(Latency::Itl),
            tpot_ms,
            e2e_ms: spread(Latency::E2e),
            first_answer_ms: spread(Latency::FirstAnswer),
            first_turn_ttft_ms: spread(Latency::FirstTurnTtft),
            later_turn_ttft_ms: spread(Latency::LaterTurnTtft),
            session_ms: spread(Latency::Session),
            lag_ms: Spread::of(Sample::Sorted(&cell.lags_ms)),
            engine: cell.engine,
        }
    }

    pub fn get(&self, metric: Metric) -> Option<f64> {
        self.metrics.iter().find(|(own, _)| *own == metric)?.1
    }
}

/// The peak of the memory, and the means of the rest.
fn resources(cell: &Cell) -> Resources {
    let each = |pick: fn(&Resources) -> Option<f64>| cell.resources.iter().filter_map(pick);
    let mean = |pick| Some(tidy(each(pick).mean())).filter(|mean| !mean.is_nan());
    Resources {
        ready_s: mean(|measurement| measurement.ready_s),
        peak_memory_mib: each(|measurement| measurement.peak_memory_mib)
            .reduce(f64::max)
            .map(tidy),
        cpu_cores: mean(|measurement| measurement.cpu_cores),
        power_watts: mean(|measurement| measurement.power_watts),
    }
}

/// The latencies are written whole, each as a [`Spread`].
fn all_but_latencies<S: serde::Serializer>(
    metrics: &[(Metric, Option<f64>)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let rates = metrics
        .iter()
        .filter(|(metric, _)| !matches!(metric.source, Source::Percentile(..)));
    rates
        .map(|(metric, value)| (metric.name, value))
        .collect::<IndexMap<_, _>>()
        .serialize(serializer)
}

/// Costs and energies are small numbers, and keep more digits.
fn tidy_for(metric: Metric, value: f64) -> f64 {
    match metric.source {
        Source::CostPerMillion(_) | Source::JoulesPer(_) => (value * 1e6).round() / 1e6,
        _ => tidy(value),
    }
}
