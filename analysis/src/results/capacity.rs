//! The most load that each backend carries within the SLOs.

use paceline_protocol::Load;
use paceline_run::metric::{Count, Metric};
use paceline_run::profile::{Bracket, LoadSpec, Shape, users};
use paceline_run::store::RunKind;
use serde::Serialize;

use super::figures::Figures;
use crate::digits::tidy;
use crate::eligibility::{Exclusion, SloResult};
use crate::read::run::{Entry, Run};

const HOURS_PER_MONTH: f64 = 365.0 * 24.0 / 12.0;

/// The heaviest load tried that met the SLOs, with every lighter one meeting them too.
#[derive(Debug, Serialize)]
pub struct Capacity {
    pub backend: String,
    pub rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<usize>,
    #[serde(flatten)]
    pub fleet: Option<Fleet>,
    /// The lowest rate, the fewest users or the most replicas that did not.
    pub failed_at: Option<f64>,
    /// The heaviest load that met them in every round, and the lightest that missed them in every round.
    pub interval: [Option<f64>; 2],
    #[serde(rename = "outcome")]
    pub extent: Extent,
    /// Why this capacity is not to be set against the others.
    pub ineligible: Option<Exclusion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Shape>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_million_output_tokens: Option<f64>,
    #[serde(skip)]
    pub counts_users: bool,
}

/// What a search over replicas found.
#[derive(Debug, Serialize)]
pub struct Fleet {
    /// `None` if no number that was tried is enough.
    pub replicas: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_hour: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_month: Option<f64>,
    /// Of all the replicas together.
    #[serde(skip)]
    pub traffic: Load,
    /// How many the measured one got.
    #[serde(skip)]
    pub requests: u64,
    #[serde(skip)]
    pub ends_with_growing_queue: bool,
}

impl Fleet {
    fn of(best: Option<Entry>, traffic: Load) -> Self {
        let replicas = best.and_then(|entry| entry.cell.load.replicas);
        let of_one = best.and_then(|entry| entry.run.facts(&entry.cell.backend)?.cost_per_hour);
        let hourly = of_one
            .zip(replicas)
            .map(|(cost, count)| cost * f64::from(count));
        Self {
            replicas,
            cost_per_hour: hourly.map(tidy),
            cost_per_month: hourly.map(|hourly| tidy(hourly * HOURS_PER_MONTH)),
            traffic,
            requests: best.map_or(0, |entry| entry.cell.ok()),
            ends_with_growing_queue: best.is_some_and(|entry| entry.cell.ends_with_growing_queue()),
        }
    }
}

/// How far the loads that were tried pin a capacity down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Extent {
    /// A load met the SLOs, and the next missed them.
    Found,
    AboveRange,
    BelowRange,
    /// The bench could not put on the next load.
    LoadNotReached,
    Unfinished,
}

pub(crate) fn capacities(run: &Run) -> Vec<Capacity> {
    let Some(manifest) = &run.manifest else {
        return Vec::new();
    };
    if manifest.profile.slo.is_none() || manifest.kind != RunKind::Bench {
        return Vec::new();
    }

    let spec = &manifest.profile.load;
    // Each depth would have a capacity of its own.
    if spec.depth.len() > 1 {
        return Vec::new();
    }
    let mut capacities = Vec::new();
    for shape in spec.each_shape() {
        for backend in run.backend_names() {
            let is_own = |entry: &Entry| {
                let load = entry.cell.load;
                let has_capacity = load.replay.is_none() || load.replicas.is_some();
                entry.cell.backend == backend && load.shape == shape && has_capacity
            };
            let lightest_first: Vec<Entry> = run.entries().filter(is_own).collect();
            capacities.extend(Capacity::from_loads(&lightest_first, spec));
        }
    }
    capacities
}

impl Capacity {
    /// `tried` are one backend's loads, the lightest first.
    fn from_loads(tried: &[Entry], spec: &LoadSpec) -> Option<Self> {
        let lightest = tried.first()?.cell;
        let counts_users = users(&lightest.load).is_some();
        let is_sweep = spec.search.is_some() || spec.concurrency.len() > 1;
        if counts_users && !is_sweep {
            return None;
        }

        let meets = |entry: &&Entry| entry.slo_result() == Some(SloResult::Met);
        let (met, beyond) = tried.split_at(tried.iter().take_while(meets).count());
        let best = met.last().copied();
        let first_miss = beyond
            .iter()
            .find(|entry| entry.slo_result() == Some(SloResult::Missed));
        let bracket = Bracket {
            met: best.map(size),
            missed: first_miss.copied().map(size),
        };

        let always_met = met
            .iter()
            .rfind(|entry| entry.unanimous_slo_result() == Some(SloResult::Met));
        let always_missed = beyond
            .iter()
            .find(|entry| entry.unanimous_slo_result() == Some(SloResult::Missed));
        let cost = Metric::cost_per_million(Count::OutputTokens);
        Some(Self {
            backend: lightest.backend.clone(),
            rate: best.and_then(|entry| entry.cell.load.rate),
            users: best.and_then(|entry| users(&entry.cell.load)),
            fleet: spec
                .searches_replicas()
                .then(|| Fleet::of(best, lightest.load.load())),
            failed_at: first_miss.map(number),
            interval: [always_met, always_missed].map(|entry| entry.map(number)),
            extent: extent(tried, beyond.first().copied(), bracket, spec),
            ineligible: best.and_then(Entry::exclusion),
            shape: lightest.load.shape,
            cost_per_million_output_tokens: best.and_then(|entry| Figures::of(entry).get(cost)),
            counts_users,
        })
    }
}

fn number(entry: &Entry) -> f64 {
    entry.cell.load.number()
}

fn size(entry: Entry) -> f64 {
    entry.cell.load.size()
}

/// `next` is the lightest of `tried` that did not meet the SLOs.
fn extent(tried: &[Entry], next: Option<Entry>, bracket: Bracket, spec: &LoadSpec) -> Extent {
    if let Some(next) = next.filter(|next| next.slo_result() == Some(SloResult::Unknown)) {
        let has_round = next.cell.finished_rounds().next().is_some();
        return if has_round {
            Extent::LoadNotReached
        } else {
            Extent::Unfinished
        };
    }

    let shape = tried[0].cell.load.shape;
    let planned = spec
        .steps()
        .into_iter()
        .filter(|load| load.shape == shape)
        .count();
    let has_more_to_try = match spec.search {
        Some(range) => range.next(bracket).is_some(),
        None => tried.len() < planned && bracket.missed.is_none(),
    };
    match (bracket.met, bracket.missed) {
        _ if has_more_to_try || tried[0].run.stopped_early => Extent::Unfinished,
        (Some(_), Some(_)) => Extent::Found,
        (Some(_), None) => Extent::AboveRange,
        (None, _) => Extent::BelowRange,
    }
}
