//! Turns rounds into independent samples. Rounds that share a start of an engine share its luck,
//! so together they are one sample.

use indexmap::IndexMap;
use paceline_run::metric::Metric;
use serde::Serialize;

use crate::read::run::{Entry, Observation, level};

/// Fewer runs than this say too little of how much runs differ.
pub(crate) const FEWEST_RUNS: usize = 3;

/// The sources of chance that an interval counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Coverage {
    /// An engine was not restarted, so the interval is about that one process.
    Processes,
    /// Each sample is a start of the engine.
    Starts,
    /// Each sample is a whole run.
    Runs,
}

pub(super) enum Samples {
    /// The baseline's value and the other's, in each round.
    Paired {
        pairs: Vec<(f64, f64)>,
        /// How many rounds were planned, where more were then added to reach a precision.
        pilot: Option<usize>,
    },
    Unpaired {
        baseline: Side,
        other: Side,
    },
}

pub(super) enum Side {
    /// The values of several starts or runs.
    Several(Vec<f64>),
    /// The rounds of a single one, which is taken to vary as the other side's do.
    Single(Vec<f64>),
}

/// How a backend's rounds were spread over starts of its engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Restarts {
    NotOurs,
    Never,
    Sometimes,
    EveryRound,
}

impl Samples {
    pub(super) fn between(
        history: &[Entry],
        baseline: Entry,
        other: Entry,
        metric: Metric,
    ) -> (Self, Coverage) {
        let runs = history.iter().chain([&baseline]);
        let run_levels: Vec<f64> = runs.filter_map(|run| run.level(metric)).collect();
        let mut other_rounds = other.observations(metric);
        if run_levels.len() >= FEWEST_RUNS {
            let samples = Self::Unpaired {
                baseline: Side::Several(run_levels),
                other: Side::Single(values(&other_rounds)),
            };
            return (samples, Coverage::Runs);
        }

        let mut baseline_rounds = baseline.observations(metric);
        keep_common_rounds(&mut baseline_rounds, &other_rounds);
        keep_common_rounds(&mut other_rounds, &baseline_rounds);
        let restarts = [restarts(&baseline_rounds), restarts(&other_rounds)];
        let has = |kind| restarts.contains(&kind);

        if has(Restarts::Sometimes) || (has(Restarts::Never) && has(Restarts::EveryRound)) {
            let samples = Self::Unpaired {
                baseline: by_start(&baseline_rounds),
                other: by_start(&other_rounds),
            };
            let coverage = if has(Restarts::NotOurs) {
                Coverage::Processes
            } else {
                Coverage::Starts
            };
            return (samples, coverage);
        }

        let profile = other
            .run
            .manifest
            .as_ref()
            .map(|manifest| &manifest.profile);
        let adds_rounds = profile.filter(|profile| profile.precision.is_some());
        let samples = Self::Paired {
            pairs: values(&baseline_rounds)
                .into_iter()
                .zip(values(&other_rounds))
                .collect(),
            pilot: adds_rounds.map(|profile| profile.rounds as usize),
        };

        let counts_starts = restarts == [Restarts::EveryRound; 2];
        (
            samples,
            if counts_starts {
                Coverage::Starts
            } else {
                Coverage::Processes
            },
        )
    }
}

impl Side {
    pub(super) fn values(&self) -> &[f64] {
        match self {
            Self::Several(values) | Self::Single(values) => values,
        }
    }
}

fn values(rounds: &[Observation]) -> Vec<f64> {
    rounds.iter().map(|round| round.value).collect()
}

/// Both lists are in the order of their rounds.
fn keep_common_rounds(rounds: &mut Vec<Observation>, others: &[Observation]) {
    rounds.retain(|own| {
        others
            .binary_search_by_key(&own.round, |other| other.round)
            .is_ok()
    });
}

/// A round of an engine that we did not start is a group by itself.
fn group_by_start(rounds: &[Observation]) -> Vec<Vec<f64>> {
    let mut groups = IndexMap::<_, Vec<f64>>::new();
    for round in rounds {
        let group = round.start.ok_or(round.round);
        groups.entry(group).or_default().push(round.value);
    }
    groups.into_values().collect()
}

fn restarts(rounds: &[Observation]) -> Restarts {
    if rounds.iter().all(|round| round.start.is_none()) {
        return Restarts::NotOurs;
    }
    match group_by_start(rounds).len() {
        starts if starts == rounds.len() => Restarts::EveryRound,
        1 => Restarts::Never,
        _ => Restarts::Sometimes,
    }
}

fn by_start(rounds: &[Observation]) -> Side {
    match group_by_start(rounds).as_slice() {
        [only] => Side::Single(only.clone()),
        starts => Side::Several(starts.iter().filter_map(|start| level(start)).collect()),
    }
}
