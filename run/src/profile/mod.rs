//! The bench profile. `docs/profile.md` describes every key.

mod check;
mod lengths;
mod load;
mod overrides;
mod search;
mod step;
mod workload;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use figment::Figment;
use figment::providers::{Format, Toml};
use paceline_catalog::{Config, HubFile, SetupError, extract, read_toml};
use serde::{Deserialize, Serialize};

pub use lengths::{Lengths, MAX_TOKENS};
pub use load::{Arrivals, LoadSpec, users};
pub use overrides::{GateFlags, Overrides};
pub use search::{Bracket, Over, SearchRange};
pub use step::{Shape, Step};
pub use workload::{Api, ImageSpec, TimeUnit, WorkloadSpec};

/// Per round and backend, for a synthetic workload that states neither a count nor a duration.
const FEWEST_DEFAULT_REQUESTS: u64 = 20;
const DEFAULT_REQUESTS_PER_USER: u64 = 2;
const DEFAULT_TURNS_PER_USER: u64 = 8;
const DEFAULT_SECONDS_OF_A_RATE: f64 = 4.0;
const DEFAULT_MARGIN: f64 = 0.05;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    #[doc(hidden)]
    pub backends: Vec<String>,
    #[doc(hidden)]
    pub model: Option<String>,
    #[doc(hidden)]
    pub rounds: u32,
    /// `None` goes on until times level off.
    #[doc(hidden)]
    pub warmup: Option<u64>,
    #[doc(hidden)]
    pub seed: Option<u64>,
    /// Go on until the interval reaches this far to either side of the ratio, as a share of it.
    #[doc(hidden)]
    pub precision: Option<f64>,
    #[doc(hidden)]
    pub max_rounds: u32,
    /// How long a tune may take.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub budget: Option<Duration>,
    /// The metric that a tune makes best, in place of throughput.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub objective: Option<String>,
    #[doc(hidden)]
    pub workload: WorkloadSpec,
    #[doc(hidden)]
    pub load: LoadSpec,
    #[doc(hidden)]
    pub slo: Option<Slo>,
    #[doc(hidden)]
    pub gate: Option<Gate>,
    #[doc(hidden)]
    pub fidelity: FidelitySpec,
    #[serde(skip)]
    #[doc(hidden)]
    pub origin: String,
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
            budget: None,
            objective: None,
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
        for relative in profile.local_paths() {
            *relative = path.with_file_name("").join(&relative);
        }
        Ok(profile)
    }

    /// `origin` names the text in messages.
    pub fn parse(toml: &str, origin: &str) -> Result<Self, SetupError> {
        let profile: Self = extract(&Figment::from(Toml::string(toml)), origin)?;
        Ok(Self {
            origin: origin.to_owned(),
            ..profile
        })
    }

    /// Downloads its file, if that is on the hub and not in the cache.
    pub async fn fetch(&self) -> Result<(), SetupError> {
        if let Some(path) = &self.workload.file
            && let Some(file) = HubFile::of_dataset(path)?
        {
            let fetched = file.fetch().await;
            fetched.map_err(|problem| self.error("workload.file", problem))?;
        }
        Ok(())
    }

    /// Replaces each backend that has `vary` by all its combinations, in the config and in this profile.
    pub fn expand(&mut self, config: &mut Config) {
        for name in std::mem::take(&mut self.backends) {
            match config.backends.get(&name) {
                Some(backend) if !backend.variants.is_empty() => {
                    let names = backend.variants.iter().map(|(name, _)| name.clone());
                    self.backends.extend(names);
                }
                _ => self.backends.push(name),
            }
        }
        config.expand();
    }

    /// The backends that it names, the baseline first. Empty means all.
    pub fn backends(&self) -> &[String] {
        &self.backends
    }

    /// A backend whose answers are further than this from the baseline's, or from a gate's saved run, fails the job.
    #[doc(hidden)]
    pub fn with_max_kl(mut self, nats: Option<f64>) -> Self {
        self.fidelity.max_kl = nats.or(self.fidelity.max_kl);
        self
    }

    /// The same work and prompts, for whichever backends there are now.
    #[doc(hidden)]
    pub fn to_repeat(&self) -> Self {
        Self {
            backends: Vec::new(),
            gate: None,
            origin: "the saved run's profile".to_owned(),
            ..self.clone()
        }
    }

    /// Those that name something on this machine.
    #[doc(hidden)]
    pub fn local_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let has_corpus_file = self.workload.corpus_file().is_some();
        let saved_run = self.gate.as_mut().and_then(|gate| gate.against.as_mut());
        let corpus = self.workload.corpus.as_mut().filter(|_| has_corpus_file);
        let paths = [saved_run, self.workload.file.as_mut(), corpus];
        paths
            .into_iter()
            .flatten()
            .filter(|path| !HubFile::names_one(path))
    }

    #[doc(hidden)]
    pub fn error(&self, key: &str, problem: impl std::fmt::Display) -> SetupError {
        SetupError::new(format!("{}: `{key}`", self.origin), problem)
    }

    /// The counted sessions of a round, or in a window its counted turns. `None` runs for the duration, or through the whole file.
    #[doc(hidden)]
    pub fn requests(&self, load: Step) -> Option<u64> {
        let joins_sessions = self.load.is_windowed(load) && load.depth.is_none();
        let takes_whole_file = self.workload.file.is_some() && !joins_sessions;
        let is_open_ended = self.load.duration.is_some() || takes_whole_file;
        let users = load.concurrency.unwrap_or(0) as u64;
        let for_the_load = match load.rate {
            Some(rate) => (rate * DEFAULT_SECONDS_OF_A_RATE).ceil() as u64,
            None if joins_sessions => users * DEFAULT_TURNS_PER_USER,
            None => users * DEFAULT_REQUESTS_PER_USER,
        };
        let fewest = FEWEST_DEFAULT_REQUESTS * load.stride();
        let by_default = (!is_open_ended).then_some(for_the_load.max(fewest));
        self.load.requests.map(u64::from).or(by_default)
    }

    /// Whether a user also thinks after a conversation's last turn.
    #[doc(hidden)]
    pub fn thinks_between_conversations(&self, load: Step) -> bool {
        let seeks_users = self
            .load
            .search
            .is_some_and(|range| range.over == Over::Users);
        users(&load).is_some()
            && (seeks_users || (self.workload.turn_count() == 1 && self.workload.file.is_none()))
    }

    /// As stated, or the default under no load.
    #[doc(hidden)]
    pub fn base_requests(&self) -> Option<u64> {
        self.requests(Step::default())
    }

    #[doc(hidden)]
    pub fn most_rounds(&self) -> u32 {
        if self.precision.is_some() {
            self.max_rounds
        } else {
            self.rounds
        }
    }

    /// Takes over how a saved run was measured, where this profile does not say.
    #[doc(hidden)]
    pub fn measure_like(&mut self, saved: &Self) {
        let load = &mut self.load;
        if saved.predates_steady_state() {
            load.steady = load.steady.or(Some(false));
            load.exact_rate = load.exact_rate.or(Some(false));
            self.load.requests = self.base_requests().and_then(NonZero::new);
        }
        self.load.steady = self.load.steady.or(saved.load.steady);
        self.load.exact_rate = self.load.exact_rate.or(saved.load.exact_rate);
        self.warmup = self.warmup.or(saved.warmup);
        self.workload.cache = self.workload.cache.or(saved.workload.cache);
        if self.workload.agent && saved.workload.agent {
            self.workload.scale = self.workload.scale.or(saved.workload.scale);
        }
    }

    /// Of the profile in a `run.json`, where `steady` has been written for as long as it has existed.
    #[doc(hidden)]
    pub fn predates_steady_state(&self) -> bool {
        self.load.steady.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slo {
    #[serde(with = "humantime_serde")]
    pub ttft: Option<Duration>,
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub first_answer: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub tpot: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub e2e: Option<Duration>,
    /// The share of requests that must meet all of them.
    pub attainment: f64,
}

impl Default for Slo {
    fn default() -> Self {
        Self {
            ttft: None,
            first_answer: None,
            tpot: None,
            e2e: None,
            attainment: 0.95,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gate {
    /// `None` gates on the SLOs alone.
    pub against: Option<PathBuf>,
    pub margin: f64,
    /// Empty means the headline metrics.
    pub metrics: Vec<String>,
    /// Whether "inconclusive" fails.
    pub strict: bool,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            against: None,
            margin: DEFAULT_MARGIN,
            metrics: Vec::new(),
            strict: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FidelitySpec {
    /// 0 leaves the comparison of answers out.
    pub positions: u32,
    /// A backend past it fails the job.
    pub max_kl: Option<f64>,
}

impl Default for FidelitySpec {
    fn default() -> Self {
        Self {
            positions: 256,
            max_kl: None,
        }
    }
}

/// Each is stored with its alternatives, and more narrow the interval no further than more prompts do.
pub const MAX_POSITIONS: u32 = 100_000;
