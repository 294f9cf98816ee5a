//! What an engine's own `/metrics` showed while it had its turn.

use std::time::Duration;

use paceline_catalog::Link;
use reqwest::Method;
use tokio_util::sync::CancellationToken;

use crate::store::EngineLoad;

const INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(2);

const RUNNING: &[&str] = &[
    "llamacpp:requests_processing",
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "paceline_local_sequences_running",
];
const WAITING: &[&str] = &[
    "llamacpp:requests_deferred",
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "paceline_local_sequences_waiting",
];
const KV_USE: &[&str] = &[
    "llamacpp:kv_cache_usage_ratio",
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "paceline_local_kv_cache_usage_ratio",
];
const CACHE_HITS: &[&str] =
    &["vllm:prefix_cache_hits_total", "sglang:cached_tokens_total", "paceline_local_cached_tokens_total"];

pub(super) struct Scraper<'a> {
    link: &'a Link,
    hits_before: Option<f64>,
}

impl<'a> Scraper<'a> {
    /// `None` for an engine that has none of these metrics, which is then left in peace.
    pub(super) async fn start(link: &'a Link) -> Option<Self> {
        let is_known =
            |page: &String| [RUNNING, WAITING, KV_USE].iter().any(|names| total(page, names).is_some());
        let page = fetch(link).await.filter(is_known)?;
        Some(Self { link, hits_before: total(&page, CACHE_HITS) })
    }

    pub(super) async fn watch(self, over: &CancellationToken) -> EngineLoad {
        let mut seen = EngineLoad::default();
        // The first look comes soon, so that even a short turn is seen under load.
        let mut pause = INTERVAL / 10;
        loop {
            let is_last = over.run_until_cancelled(tokio::time::sleep(pause)).await.is_none();
            let page = fetch(self.link).await.unwrap_or_default();
            let [running_max, waiting_max, kv_use_max] =
                [RUNNING, WAITING, KV_USE].map(|names| total(&page, names));
            let hits = total(&page, CACHE_HITS).filter(|_| is_last);
            let cache_hit_tokens =
                hits.map(|after| after - self.hits_before.unwrap_or(0.0)).filter(|&rise| rise >= 0.0);
            seen = seen.merge(EngineLoad { running_max, waiting_max, kv_use_max, cache_hit_tokens });
            if is_last {
                return seen;
            }
            pause = INTERVAL;
        }
    }
}

async fn fetch(link: &Link) -> Option<String> {
    link.request(Method::GET, "/metrics")
        .timeout(PATIENCE)
        .send()
        .await
        .ok()?
        .error_for_status()
        .ok()?
        .text()
        .await
        .ok()
}

/// The sum over labels, of the first of `names` that is there. A share is the largest instead.
fn total(page: &str, names: &[&str]) -> Option<f64> {
    names.iter().find_map(|name| {
        let values = page.lines().filter_map(|line| {
            let rest = line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?;
            rest.rsplit('}')
                .next()?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
                .filter(|value| value.is_finite())
        });
        values.reduce(|a, b| if names == KV_USE { a.max(b) } else { a + b })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_is_summed_over_its_labels_and_not_confused_with_a_longer_name() {
        let page = "# HELP vllm:num_requests_waiting 9\nvllm:num_requests_waiting{engine=\"0\",model=\"a b\"} 2.0\n\
                    vllm:num_requests_waiting{engine=\"1\"} 3 1700000000\nvllm:num_requests_waiting_by_reason{r=\"x\"} 50\n";
        assert_eq!((total(page, WAITING), total(page, RUNNING)), (Some(5.0), None));
    }
}
