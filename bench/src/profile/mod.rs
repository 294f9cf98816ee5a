//! The bench profile. `docs/profile.md` describes every key.

mod check;
mod lengths;
mod overrides;
mod workload;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use figment::Figment;
use figment::providers::{Format, Toml};
use paceline_catalog::{HubFile, SetupError, any_case, extract, read_toml};
use paceline_protocol::Load;
use serde::{Deserialize, Deserializer, Serialize};

pub(crate) use lengths::{Lengths, MAX_TOKENS};
pub use overrides::{GateFlags, Overrides};
pub(crate) use workload::{Api, ImageSpec, TimeUnit, WorkloadSpec};

/// Per round and backend, for a synthetic workload that states neither a count nor a duration.
const FEWEST_DEFAULT_REQUESTS: u64 = 20;
const DEFAULT_REQUESTS_PER_USER: u64 = 2;
const DEFAULT_SECONDS_OF_A_RATE: f64 = 4.0;
const DEFAULT_MARGIN: f64 = 0.05;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub(crate) backends: Vec<String>,
    pub(crate) model: Option<String>,
    pub(crate) rounds: u32,
    /// `None` goes on until times level off.
    pub(crate) warmup: Option<u64>,
    pub(crate) seed: Option<u64>,
    /// Go on until the interval reaches this far to either side of the ratio, as a share of it.
    pub(crate) precision: Option<f64>,
    pub(crate) max_rounds: u32,
    pub(crate) workload: WorkloadSpec,
    pub(crate) load: LoadSpec,
    pub(crate) slo: Option<Slo>,
    pub(crate) gate: Option<Gate>,
    pub(crate) fidelity: FidelitySpec,
    #[serde(skip)]
    pub(crate) origin: String,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            model: None,
            rounds: 5,
            warmup: None,
            seed: None,
            precision: None,
            max_rounds: 50,
            workload: WorkloadSpec::default(),
            load: LoadSpec::default(),
            slo: None,
            gate: None,
            fidelity: FidelitySpec::default(),
            origin: "the arguments".to_owned(),
        }
    }
}

impl Profile {
    pub fn load(path: &Path) -> Result<Self, SetupError> {
        let mut profile = Self::parse(&read_toml(path)?, &path.display().to_string())?;
        let saved_run = profile.gate.iter_mut().flat_map(|gate| &mut gate.against);
        let (has_corpus_file, workload) = (profile.workload.corpus_file().is_some(), &mut profile.workload);
        let files = workload.file.iter_mut().chain(workload.corpus.iter_mut().filter(|_| has_corpus_file));
        for relative in saved_run.chain(files).filter(|path| !HubFile::names_one(path)) {
            *relative = path.with_file_name("").join(&relative);
        }
        Ok(profile)
    }

    /// `origin` names the text in messages.
    pub fn parse(toml: &str, origin: &str) -> Result<Self, SetupError> {
        let profile: Self = extract(&Figment::from(Toml::string(toml)), origin)?;
        Ok(Self { origin: origin.to_owned(), ..profile })
    }

    /// Downloads its file, if that is on the hub and not in the cache.
    pub async fn fetch(&self) -> Result<(), SetupError> {
        match self.workload.file.as_deref().map(HubFile::of_dataset).transpose()?.flatten() {
            Some(file) => {
                file.fetch().await.map(drop).map_err(|problem| self.error("workload.file", problem))
            }
            None => Ok(()),
        }
    }

    /// The backends that it names, the baseline first. Empty means all.
    pub fn backends(&self) -> &[String] {
        &self.backends
    }

    pub(crate) fn error(&self, key: &str, problem: impl std::fmt::Display) -> SetupError {
        SetupError::new(format!("{}: `{key}`", self.origin), problem)
    }

    /// The counted requests of a round. `None` runs for the duration, or through the whole file.
    pub(crate) fn requests(&self, load: Load) -> Option<u64> {
        let is_open_ended = self.load.duration.is_some() || self.workload.file.is_some();
        let for_the_load = match load.rate {
            Some(rate) => (rate * DEFAULT_SECONDS_OF_A_RATE).ceil() as u64,
            None => load.concurrency.unwrap_or(0) as u64 * DEFAULT_REQUESTS_PER_USER,
        };
        let by_default = (!is_open_ended).then_some(for_the_load.max(FEWEST_DEFAULT_REQUESTS));
        self.load.requests.map(u64::from).or(by_default)
    }

    /// As stated, or the default under no load.
    pub(crate) fn base_requests(&self) -> Option<u64> {
        self.requests(Load::default())
    }

    pub(crate) fn most_rounds(&self) -> u32 {
        if self.precision.is_some() { self.max_rounds } else { self.rounds }
    }

    /// Takes over how a saved run was measured, where this profile does not say.
    pub(crate) fn measure_like(&mut self, saved: &Self) {
        let load = &mut self.load;
        if saved.predates_steady_state() {
            (load.steady, load.exact_rate) = (load.steady.or(Some(false)), load.exact_rate.or(Some(false)));
            self.load.requests = self.base_requests().and_then(NonZero::new);
        }
        self.load.steady = self.load.steady.or(saved.load.steady);
        self.load.exact_rate = self.load.exact_rate.or(saved.load.exact_rate);
        self.warmup = self.warmup.or(saved.warmup);
        self.workload.cache = self.workload.cache.or(saved.workload.cache);
    }

    /// Of the profile in a `run.json`, where `steady` has been written for as long as it has existed.
    pub(crate) fn predates_steady_state(&self) -> bool {
        self.load.steady.is_none()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LoadSpec {
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) concurrency: Vec<usize>,
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) rate: Vec<f64>,
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub(crate) replay: Vec<f64>,
    pub(crate) search: Option<SearchRange>,
    #[serde(deserialize_with = "any_case")]
    pub(crate) arrivals: Arrivals,
    pub(crate) burstiness: Option<f64>,
    /// Whether random arrivals are scaled so that each round has just the rate asked for.
    pub(crate) exact_rate: Option<bool>,
    pub(crate) steady: Option<bool>,
    pub(crate) requests: Option<NonZero<u64>>,
    #[serde(with = "humantime_serde")]
    pub(crate) duration: Option<Duration>,
    pub(crate) cancel: f64,
    #[serde(with = "humantime_serde")]
    pub(crate) cancel_after: Option<Duration>,
}

impl LoadSpec {
    /// The loads of the sweep. A search finds its own.
    pub(crate) fn steps(&self) -> Vec<Load> {
        let rates = self.rate.iter().map(|&rate| self.at_rate(rate));
        let speeds =
            self.replay.iter().map(|&speed| Load { replay: Some(speed), rate: None, ..self.at_rate(0.0) });
        let scheduled: Vec<Load> = rates.chain(speeds).collect();
        if !scheduled.is_empty() || self.search.is_some() {
            return scheduled;
        }
        let streams = if self.concurrency.is_empty() { &[1] } else { &self.concurrency[..] };
        streams.iter().map(|&streams| Load { concurrency: Some(streams), ..Load::default() }).collect()
    }

    /// Whether uncounted requests bring this load up and keep it there. One user and a trace need none.
    pub(crate) fn is_steady(&self, load: Load) -> bool {
        self.steady == Some(true)
            && load.replay.is_none()
            && (load.rate.is_some() || load.concurrency > Some(1))
    }

    /// The most users of any step. A rate has one, as far as can be known.
    pub(crate) fn most_users(&self) -> usize {
        self.steps().iter().filter_map(users).max().unwrap_or(1)
    }

    /// The standard deviation of the gaps between arrivals, over their mean.
    pub(crate) fn gap_spread(&self) -> f64 {
        match self.arrivals {
            Arrivals::Constant => 0.0,
            Arrivals::Poisson => 1.0,
            Arrivals::Bursty => self.burstiness.unwrap_or(3.0),
        }
    }

    pub(crate) fn at_rate(&self, rate: f64) -> Load {
        Load { concurrency: self.concurrency.first().copied(), rate: Some(rate), replay: None }
    }
}

/// How many send one request after another. `None` for a load that keeps a schedule.
pub(crate) fn users(load: &Load) -> Option<usize> {
    load.concurrency.filter(|_| load.rate.is_none() && load.replay.is_none())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Arrivals {
    #[default]
    Constant,
    Poisson,
    Bursty,
}

/// In requests per second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SearchRange {
    pub(crate) min: f64,
    pub(crate) max: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Slo {
    #[serde(with = "humantime_serde")]
    pub(crate) ttft: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub(crate) tpot: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub(crate) e2e: Option<Duration>,
    /// The share of requests that must meet all of them.
    pub(crate) attainment: f64,
}

impl Default for Slo {
    fn default() -> Self {
        Self { ttft: None, tpot: None, e2e: None, attainment: 0.95 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Gate {
    /// `None` gates on the SLOs alone.
    pub(crate) against: Option<PathBuf>,
    pub(crate) margin: f64,
    /// Empty means the headline metrics.
    pub(crate) metrics: Vec<String>,
    /// Whether "inconclusive" fails.
    pub(crate) strict: bool,
}

impl Default for Gate {
    fn default() -> Self {
        Self { against: None, margin: DEFAULT_MARGIN, metrics: Vec::new(), strict: false }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FidelitySpec {
    /// 0 leaves the comparison of answers out.
    pub(crate) positions: u32,
    /// A backend past it fails the job.
    pub(crate) max_kl: Option<f64>,
}

impl Default for FidelitySpec {
    fn default() -> Self {
        Self { positions: 256, max_kl: None }
    }
}

/// Each is stored with its alternatives, and more narrow the interval no further than more prompts do.
pub(crate) const MAX_POSITIONS: u32 = 100_000;

/// A list is a sweep.
fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "must be a number above 0 (for concurrency, a whole one), or a list of them"
    )]
    enum Values<T> {
        One(T),
        Many(Vec<T>),
    }
    match Values::deserialize(deserializer)? {
        Values::One(value) => Ok(vec![value]),
        Values::Many(values) if values.is_empty() => Err(serde::de::Error::custom("the list is empty")),
        Values::Many(values) => Ok(values),
    }
}
