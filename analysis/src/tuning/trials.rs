//! What a tune's short trials say of its candidates. They choose the finalists, and decide nothing.

use paceline_run::metric::{Count, Metric};
use paceline_run::profile::Step;
use paceline_run::store::{Attempt, TrialResult};
use statrs::statistics::Statistics;

use crate::eligibility::Cause;
use crate::read::run::{Entry, Run};

/// A candidate that has never failed, over its trials so far.
#[derive(Clone, Copy, Debug)]
pub struct TrialStanding<'a> {
    pub name: &'a str,
    pub score: f64,
    /// In at least half of its trials. One slow request can cost a short trial its SLO.
    pub(crate) is_eligible: bool,
    /// The load that suited it best in its latest trial.
    pub load: Step,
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
        score: scores.mean(),
    })
}
