//! An entry of `results`: one backend at one load, over all rounds.

use std::collections::BTreeMap;

use paceline_protocol::Load;
use serde::Serialize;

use super::metric::{Latency, Sample};
use super::{Cell, Metric};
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
    pub(crate) requests_per_s: Option<f64>,
    pub(crate) output_tokens_per_s: Option<f64>,
    pub(crate) output_tokens_per_s_per_user: Option<f64>,
    pub(crate) goodput_per_s: Option<f64>,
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
        let [ttft_ms, itl_ms, tpot_ms, e2e_ms] = Latency::ALL.map(|latency| Spread::of(latency.of(&all)));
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
            requests_per_s: Metric::RequestsPerS.of(&all).map(tidy),
            output_tokens_per_s: Metric::OutputTokensPerS.of(&all).map(tidy),
            output_tokens_per_s_per_user: tpot_ms.p50.filter(|&tpot| tpot > 0.0).map(|tpot| tidy(1e3 / tpot)),
            goodput_per_s: Metric::GoodputPerS.of(&all).filter(|_| has_slo).map(tidy),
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
        match metric {
            Metric::Time(latency, percentile) => {
                let spread = [&self.ttft_ms, &self.itl_ms, &self.tpot_ms, &self.e2e_ms][latency as usize];
                [(50, spread.p50), (90, spread.p90), (99, spread.p99)]
                    .into_iter()
                    .find(|(at, _)| *at == percentile)?
                    .1
            }
            Metric::OutputTokensPerS => self.output_tokens_per_s,
            Metric::RequestsPerS => self.requests_per_s,
            Metric::GoodputPerS => self.goodput_per_s,
        }
    }
}

/// Drops the digits that are only floating-point noise.
pub(super) fn tidy(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}
