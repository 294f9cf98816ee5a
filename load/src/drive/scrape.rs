//! What an engine's own `/metrics` showed while it was measured.

use std::time::Duration;

use paceline_catalog::{Link, MetricsPage};
use paceline_run::store::EngineLoad;
use tokio_util::sync::CancellationToken;

const INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Scraper<'a> {
    link: &'a Link,
    before: MetricsPage,
}

impl<'a> Scraper<'a> {
    /// `None` for an engine that has none of the known metrics, which is then left in peace.
    pub(super) async fn start(link: &'a Link) -> Option<Self> {
        let is_known =
            |page: &MetricsPage| requests(page).or(page.max(|names| names.kv_use)).is_some();
        Some(Self {
            link,
            before: MetricsPage::fetch(link).await.filter(is_known)?,
        })
    }

    /// `our_peak` is the most sequences that we have had in flight, if nobody else should have any.
    /// The peak is used because an engine's gauges lag.
    pub(super) async fn watch(
        self,
        over: &CancellationToken,
        our_peak: impl Fn() -> Option<usize>,
    ) -> EngineLoad {
        let mut seen = EngineLoad::default();
        let mut others: Vec<_> = requests(&self.before).into_iter().collect();
        // The first look comes soon, so that even a short measurement is seen under load.
        let mut pause = INTERVAL / 10;
        let after = loop {
            let is_last = over
                .run_until_cancelled(tokio::time::sleep(pause))
                .await
                .is_none();
            let page = MetricsPage::fetch(self.link).await.unwrap_or_default();
            seen = seen.merge(EngineLoad {
                running_max: page.sum(|names| names.running),
                waiting_max: page.sum(|names| names.waiting),
                kv_use_max: page.max(|names| names.kv_use),
                acceptance: page
                    .max(|names| names.acceptance)
                    .filter(|&share| share > 0.0),
                ..EngineLoad::default()
            });

            if is_last {
                break page;
            }
            others.extend(
                requests(&page)
                    .zip(our_peak())
                    .map(|(all, ours)| all - ours as f64),
            );
            pause = INTERVAL;
        };

        let rise = |names| {
            Some(after.sum(names)? - self.before.sum(names).unwrap_or(0.0))
                .filter(|&rise| rise >= 0.0)
        };
        others.sort_by(f64::total_cmp);
        EngineLoad {
            cache_hit_tokens: rise(|names| names.cache_hit_tokens),
            output_tokens: rise(|names| names.output_tokens),
            draft_tokens: rise(|names| names.draft_tokens),
            draft_tokens_accepted: rise(|names| names.accepted_tokens),
            other_requests: (others.len() > 1).then(|| others[(others.len() - 1) / 2].max(0.0)),
            ..seen
        }
    }
}

fn requests(page: &MetricsPage) -> Option<f64> {
    Some(page.sum(|names| names.running)? + page.sum(|names| names.waiting).unwrap_or(0.0))
}
