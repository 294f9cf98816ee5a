//! GPUs' energy from a DCGM exporter's page.

use std::collections::BTreeMap;
use std::time::Duration;

use paceline_catalog::{MetricsPage, Series};

use super::PowerReading;
use super::gpus::GpuList;

const MILLIJOULES: &str = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION";
const WATTS: &str = "DCGM_FI_DEV_POWER_USAGE";
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Dcgm {
    client: reqwest::Client,
    url: String,
    /// `None` for all that the page lists.
    gpus: Option<GpuList>,
}

impl Dcgm {
    /// A URL that ends in `#0,1` names the GPUs. Otherwise `engine_gpus` is asked.
    pub(super) fn open(url: &str, engine_gpus: impl FnOnce() -> Option<GpuList>) -> Option<Self> {
        let (url, gpus) = match url.split_once('#') {
            Some((url, list)) => (url, Some(GpuList::parse(list))),
            None => (url, engine_gpus()),
        };
        let client = reqwest::Client::builder()
            .no_proxy()
            .timeout(PATIENCE)
            .build()
            .ok()?;
        Some(Self {
            client,
            url: url.to_owned(),
            gpus,
        })
    }

    pub(super) async fn read(&self) -> Option<PowerReading> {
        let response = self.client.get(&self.url).send().await.ok()?;
        let page = MetricsPage(response.text().await.ok()?);
        match self.sum(&page, MILLIJOULES) {
            Some(millijoules) => Some(PowerReading::SampledJoules(millijoules / 1e3)),
            None => self.sum(&page, WATTS).map(PowerReading::Watts),
        }
    }

    /// Under MIG, the page repeats a GPU's figure for each of its slices.
    fn sum(&self, page: &MetricsPage, metric: &str) -> Option<f64> {
        let mut by_gpu = BTreeMap::new();
        for series in page.series(metric) {
            let [host, number, uuid] = identity(&series);
            if self
                .gpus
                .as_ref()
                .is_none_or(|gpus| gpus.contains(number, uuid))
            {
                by_gpu
                    .entry((host, if number.is_empty() { uuid } else { number }))
                    .or_insert(series.value);
            }
        }
        by_gpu.into_values().reduce(|sum, value| sum + value)
    }
}

fn identity<'a>(series: &Series<'a>) -> [&'a str; 3] {
    ["Hostname", "gpu", "UUID"].map(|label| series.label(label).unwrap_or_default())
}
