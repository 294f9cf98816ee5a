//! The power that an engine's hardware draws: from NVML, from RAPL, or from a DCGM exporter.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use paceline_catalog::{Backend, MetricsPage};

const POWERCAP: &str = "/sys/class/powercap";
const DCGM_WATTS: &str = "DCGM_FI_DEV_POWER_USAGE";
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum PowerSource {
    /// The GPUs with these numbers.
    Nvml(&'static Nvml, Vec<u32>),
    /// Each package's counter, and what they all read last.
    Rapl(Vec<PathBuf>, Option<(Instant, Vec<u64>)>),
    Dcgm(reqwest::Client, String),
}

impl PowerSource {
    /// Unasked, only an engine that runs here for certain is taken to be what this machine draws.
    pub(super) fn of(backend: &Backend) -> Option<Self> {
        let is_ours = !backend.config.command.is_empty() || backend.config.weights.is_some();
        let Some(named) = backend.config.power.as_deref().map(str::trim) else {
            return is_ours.then(|| Self::nvml("").or_else(|| Self::rapl(POWERCAP.as_ref())))?;
        };
        match named.to_lowercase().as_str() {
            "none" => None,
            "rapl" => Self::rapl(POWERCAP.as_ref()),
            name if let Some(numbers) = name.strip_prefix("nvml") => Self::nvml(numbers),
            name if name.starts_with("http") => Some(Self::Dcgm(
                reqwest::Client::builder()
                    .no_proxy()
                    .timeout(PATIENCE)
                    .build()
                    .ok()?,
                named.to_owned(),
            )),
            _ => Self::rapl(named.as_ref()),
        }
    }

    fn nvml(numbers: &str) -> Option<Self> {
        static LIBRARY: OnceLock<Option<Nvml>> = OnceLock::new();
        let nvml = LIBRARY.get_or_init(|| Nvml::init().ok()).as_ref()?;
        let numbers = match numbers.strip_prefix(':') {
            Some(list) => list
                .split(',')
                .map(|number| number.trim().parse().ok())
                .collect::<Option<_>>()?,
            None => (0..nvml.device_count().ok()?).collect(),
        };
        Some(Self::Nvml(nvml, numbers))
    }

    /// A package's parts, such as `intel-rapl:0:0`, are counted in it, and the platform's holds all the packages.
    fn rapl(folder: &Path) -> Option<Self> {
        let is_package = |zone: &PathBuf| {
            zone.file_name()
                .and_then(|name| {
                    name.to_str()?
                        .strip_prefix("intel-rapl:")?
                        .parse::<u32>()
                        .ok()
                })
                .is_some()
                && !fs::read_to_string(zone.join("name")).is_ok_and(|name| name.starts_with("psys"))
        };
        let zones = Vec::from_iter(
            fs::read_dir(folder)
                .ok()?
                .flatten()
                .map(|entry| entry.path())
                .filter(is_package),
        );
        (!zones.is_empty()).then_some(Self::Rapl(zones, None))
    }

    /// Now, or since the last call.
    pub(super) async fn watts(&mut self) -> Option<f64> {
        match self {
            Self::Nvml(nvml, numbers) => {
                let milliwatts =
                    |&number: &u32| nvml.device_by_index(number).ok()?.power_usage().ok();
                numbers
                    .iter()
                    .map(milliwatts)
                    .sum::<Option<u32>>()
                    .filter(|_| !numbers.is_empty())
                    .map(|all| f64::from(all) / 1e3)
            }
            Self::Dcgm(client, url) => {
                MetricsPage(client.get(&*url).send().await.ok()?.text().await.ok()?)
                    .total(DCGM_WATTS)
            }
            Self::Rapl(zones, last) => {
                let read = |zone: &Path, name| {
                    fs::read_to_string(zone.join(name))
                        .ok()?
                        .trim()
                        .parse::<u64>()
                        .ok()
                };
                let now: Vec<u64> = zones
                    .iter()
                    .map(|zone| read(zone, "energy_uj"))
                    .collect::<Option<_>>()?;
                let (then, before) = last.replace((Instant::now(), now.clone()))?;
                let rises = zones
                    .iter()
                    .zip(now)
                    .zip(before)
                    .map(|((zone, now), before)| {
                        now.checked_sub(before).or_else(|| {
                            (now + read(zone, "max_energy_range_uj")?).checked_sub(before)
                        })
                    });
                Some(rises.sum::<Option<u64>>()? as f64 / 1e6 / then.elapsed().as_secs_f64())
            }
        }
    }
}
