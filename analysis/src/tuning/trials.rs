//! What a tune's short trials say of its candidates. They choose the finalists, and decide nothing.

use indexmap::IndexMap;
use paceline_run::metric::{Count, Metric};
use paceline_run::profile::Step;
use paceline_run::store::{Attempt, TrialResult};
use statrs::statistics::Statistics;

use crate::eligibility::Cause;
use crate::read::run::{Entry, Run};

/// Of a trial's log score, until [`FEWEST_REPEATS`] repeated trials show it.
const ASSUMED_NOISE: f64 = 0.1;
const FEWEST_REPEATS: usize = 3;
/// How far behind a candidate must be, for that to count as shown.
const STANDARD_ERRORS: f64 = 2.0;

/// A candidate that has never failed, over its trials so far.
#[derive(Clone, Copy, Debug)]
pub struct TrialStanding<'a> {
    pub name: &'a str,
    pub score: f64,
    /// In at least half of its trials. One slow request can cost a short trial its SLO.
    pub(crate) is_eligible: bool,
    /// The load that suited it best in its latest trial.
    pub load: Step,
    pub trials: usize,
}

impl TrialStanding<'_> {
    /// Whether its true score may be `ratio` times the leader's. `noise` is from [`trial_noise`].
    pub fn may_reach(&self, leader: &Self, ratio: f64, noise: f64) -> bool {
        let is_surely_out = leader.is_eligible && !self.is_eligible && self.trials > 1;
        let error = noise * (1.0 / self.trials as f64 + 1.0 / leader.trials as f64).sqrt();
        !is_surely_out && self.score * (STANDARD_ERRORS * error).exp() >= ratio * leader.score
    }
}

/// The standard deviation of a trial's log score, pooled over the candidates that were tried again.
pub fn trial_noise(attempts: &[Attempt]) -> f64 {
    let mut log_scores = IndexMap::<&str, Vec<f64>>::new();
    for attempt in attempts {
        if let TrialResult::Measured { score, .. } = attempt.result
            && score > 0.0
        {
            log_scores
                .entry(&attempt.name)
                .or_default()
                .push(score.ln());
        }
    }

    let mut squares = 0.0;
    let mut repeats = 0;
    for scores in log_scores.values().filter(|scores| scores.len() > 1) {
        squares += scores.variance() * (scores.len() - 1) as f64;
        repeats += scores.len() - 1;
    }
    if repeats < FEWEST_REPEATS {
        return ASSUMED_NOISE;
    }
    (squares / repeats as f64).sqrt()
}

/// The metric that the profile names, if any.
pub(super) fn stated_objective(run: &Run) -> Option<Metric> {
    Metric::named(run.manifest.as_ref()?.profile.objective.as_ref()?)
}

/// By default, work a second or, where it has a cost, work for one unit of that.
pub(super) fn objective(entry: Entry) -> Metric {
    if let Some(metric) = stated_objective(entry.run) {
        return metric;
    }
    let generates = entry.cell.flow().per_second(Count::Inputs).is_none();
    let work = match entry.run.slo() {
        Some(_) => Count::GoodRequests,
        None if generates => Count::OutputTokens,
        None => Count::Inputs,
    };
    match entry.run.facts(&entry.cell.backend) {
        Some(facts) if facts.has_cost() => Metric::per_unit_of_cost(work),
        _ => Metric::per_second(work),
    }
}

/// From the mean of its rounds. More is better.
pub(super) fn score(entry: Entry) -> Option<f64> {
    let metric = objective(entry);
    let rounds = entry.observations(metric);
    (!rounds.is_empty()).then(|| metric.as_score(rounds.iter().map(|round| round.value).mean()))
}

/// Of one trial's own run: the eligible load with the highest score, or else the lightest load.
pub fn trial_result(trial: &Run) -> TrialResult {
    let mut best: Option<(f64, Step)> = None;
    let mut lightest_ineligible = None;
    let mut failure = None;
    for entry in trial.entries() {
        let load = entry.cell.load;
        match (entry.exclusion(), score(entry)) {
            (None, Some(score)) => {
                if best.is_none_or(|(highest, _)| score > highest) {
                    best = Some((score, load));
                }
            }
            (Some(exclusion), Some(score))
                if matches!(exclusion.cause, Cause::MissesSlo | Cause::Overloaded) =>
            {
                lightest_ineligible.get_or_insert((score, load));
            }
            (Some(exclusion), _) => failure = failure.or(Some(exclusion.detail)),
            (None, None) => {
                failure.get_or_insert(format!("its trial gave no {}", objective(entry).label));
            }
        }
    }

    match best.or(lightest_ineligible) {
        Some((score, load)) => TrialResult::Measured {
            score,
            load,
            is_ineligible: best.is_none(),
        },
        None => TrialResult::Failed {
            why: failure.unwrap_or("it answered nothing".to_owned()),
        },
    }
}

/// Those of `names` that were tried and never failed: the eligible first, and then by their mean score.
pub fn trial_standings<'a>(names: &[&'a str], attempts: &[Attempt]) -> Vec<TrialStanding<'a>> {
    let mut standings: Vec<_> = names
        .iter()
        .filter_map(|name| standing(name, attempts))
        .collect();
    standings.sort_by(|first, second| {
        let by_eligibility = second.is_eligible.cmp(&first.is_eligible);
        by_eligibility.then(second.score.total_cmp(&first.score))
    });
    standings
}

fn standing<'a>(name: &'a str, attempts: &[Attempt]) -> Option<TrialStanding<'a>> {
    let mut scores = Vec::new();
    let mut ineligible_trials = 0;
    let mut latest_load = None;
    for attempt in attempts.iter().filter(|attempt| attempt.name == name) {
        let TrialResult::Measured {
            score,
            load,
            is_ineligible,
        } = attempt.result
        else {
            return None;
        };
        scores.push(score);
        ineligible_trials += usize::from(is_ineligible);
        latest_load = Some(load);
    }

    Some(TrialStanding {
        name,
        load: latest_load?,
        is_eligible: 2 * ineligible_trials <= scores.len(),
        trials: scores.len(),
        score: scores.mean(),
    })
}
