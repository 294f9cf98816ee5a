//! What a tune found: each candidate's fate, and the gain that its final rounds show.

use indexmap::IndexMap;
use serde::Serialize;
use statrs::statistics::Statistics;

use super::figures::tidy;
use super::round::Round;
use super::source::{Entry, Run};
use super::verdict::SMALLEST_DIFFERENCE;
use super::{audit, interval};
use crate::metric::{Count, Metric};
use crate::profile::Step;
use crate::store::{Attempt, Candidate, IncidentKind, Job, Showing};

#[derive(Debug, Serialize)]
pub(crate) struct Tuning {
    pub(crate) objective: String,
    /// `None` in a tie.
    pub(crate) winner: Option<Candidate>,
    /// What `best.toml` holds: the winner, or in a tie the baseline.
    pub(crate) best: Option<String>,
    /// The first candidate that ran.
    pub(crate) baseline: Option<String>,
    /// The leader's score over the baseline's, in the final rounds.
    pub(crate) gain: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    pub(crate) sentence: String,
    pub(crate) candidates: Vec<Fate>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Fate {
    #[serde(flatten)]
    pub(crate) candidate: Candidate,
    pub(crate) outcome: Outcome,
    /// The mean of its short trials, which flatters the leaders.
    pub(crate) trial_score: Option<f64>,
    pub(crate) final_score: Option<f64>,
    pub(crate) load: Option<Step>,
    pub(crate) why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Outcome {
    Winner,
    Finalist,
    Behind,
    FarAnswers,
    Failed,
    NotTried,
}

fn objective(entry: Entry) -> Metric {
    let generates = entry.cell.flow().per_second(Count::Inputs).is_none();
    Metric::per_second(match entry.run.slo() {
        Some(_) => Count::GoodRequests,
        None if generates => Count::OutputTokens,
        None => Count::Inputs,
    })
}

/// By round: work a second or, where it has a cost, work for one unit of that. An error is why it cannot be scored.
fn scores(entry: Entry) -> Result<IndexMap<u32, f64>, String> {
    let incidents = entry
        .run
        .incidents
        .iter()
        .filter(|it| it.kind == IncidentKind::GaveUp && it.backend == entry.cell.backend);
    let death = incidents
        .filter(|it| it.load == entry.cell.load)
        .map(|incident| incident.message.clone())
        .next();
    if let Some(why) = death.or_else(|| {
        Some(audit::own_objection(entry, Metric::per_second(Count::OutputTokens))?.message)
    }) {
        return Err(why);
    }
    let score = |round: &Round| {
        Some(
            round.value(objective(entry))?
                / entry
                    .cost_per_second(&round.flow)
                    .filter(|&cost| cost > 0.0)
                    .unwrap_or(1.0),
        )
    };
    let finished = entry
        .cell
        .rounds
        .iter()
        .filter(|(_, round)| round.is_complete);
    let scores: IndexMap<_, _> = finished
        .filter_map(|(&number, round)| Some((number, score(round)?)))
        .collect();
    if scores.is_empty() {
        Err("it finished no round".to_owned())
    } else {
        Ok(scores)
    }
}

/// Of a trial: the load with the highest score.
pub(crate) fn best_load(run: &Run) -> Result<(Step, f64), String> {
    let scored = run
        .entries()
        .map(|entry| Ok((entry.cell.load, scores(entry)?.values().mean())));
    let better = |a: Result<(Step, f64), String>, b: Result<(Step, f64), String>| match (a, b) {
        (Ok(a), Ok(b)) => Ok(if b.1 > a.1 { b } else { a }),
        (Err(_), Ok(b)) => Ok(b),
        (a, _) => a,
    };
    scored
        .reduce(better)
        .unwrap_or(Err("it answered nothing".to_owned()))
}

struct Duel {
    ratio: Option<f64>,
    interval: Option<[f64; 2]>,
    is_won: bool,
}

/// Paired by round. A score of zero has no logarithm, so then the differences decide.
fn duel(own: &IndexMap<u32, f64>, other: &IndexMap<u32, f64>, claims: usize) -> Duel {
    let pairs = Vec::from_iter(
        own.iter()
            .filter_map(|(round, &own)| Some((own, *other.get(round)?))),
    );
    if pairs.iter().all(|&(own, other)| own > 0.0 && other > 0.0) {
        let known = interval::among(
            &Vec::from_iter(pairs.iter().map(|(own, other)| (own / other).ln())),
            claims,
        );
        let (ratio, interval) = known
            .map(|(mean, reach)| {
                (
                    tidy(mean.exp()),
                    [mean - reach, mean + reach].map(|end| tidy(end.exp())),
                )
            })
            .unzip();
        return Duel {
            ratio,
            interval,
            is_won: ratio > Some(1.0 + SMALLEST_DIFFERENCE)
                && interval.is_some_and(|[low, _]| low > 1.0),
        };
    }
    let known = interval::among(
        &Vec::from_iter(pairs.iter().map(|(own, other)| own - other)),
        claims,
    );
    let ratio =
        Some(tidy(own.values().mean() / other.values().mean())).filter(|ratio| ratio.is_finite());
    Duel {
        ratio,
        interval: None,
        is_won: known.is_some_and(|(mean, reach)| mean > reach),
    }
}

/// `None` for a run that is no tune.
pub(crate) fn tuning(run: &Run) -> Option<Tuning> {
    let manifest = run
        .manifest
        .as_ref()
        .filter(|manifest| manifest.job == Job::Tune)?;
    let (mut fates, mut finals) = (
        Vec::from_iter(manifest.candidates.iter().map(|it| fate(it, &run.attempts))),
        IndexMap::new(),
    );
    for facts in &manifest.backends {
        let Some(fate) = fates
            .iter_mut()
            .find(|fate| fate.candidate.name == facts.name)
        else {
            continue;
        };
        let entry = run
            .entries()
            .find(|entry| entry.cell.backend == facts.name && Some(entry.cell.load) == fate.load);
        fate.outcome = Outcome::Finalist;
        match entry.map(scores) {
            Some(Ok(scores)) => {
                fate.final_score = Some(tidy(scores.values().mean()));
                finals.insert(facts.name.clone(), scores);
            }
            Some(Err(why)) => (fate.outcome, fate.why) = (Outcome::Failed, Some(why)),
            None => {}
        }
    }
    let has_cost = manifest
        .backends
        .iter()
        .any(|facts| facts.cost_per_hour > Some(0.0) || facts.price.is_some());
    let label = run
        .entries()
        .next()
        .map_or("work/s", |entry| objective(entry).label);
    let objective = if has_cost {
        label
            .replace("goodput", "good requests")
            .replace("/s", " per $")
    } else {
        label.to_owned()
    };
    let baseline = finals.keys().next().cloned();
    let mut tuning = Tuning {
        objective,
        winner: None,
        best: baseline.clone(),
        baseline,
        gain: None,
        interval: None,
        sentence: String::new(),
        candidates: fates,
    };
    tuning.sentence = tuning.decide(&finals);
    Some(tuning)
}

impl Tuning {
    fn decide(&mut self, finals: &IndexMap<String, IndexMap<u32, f64>>) -> String {
        let Some((first, baseline)) = finals.first() else {
            return "The tune did not reach its final rounds; --resume finishes it.".to_owned();
        };
        let level = |scores: &IndexMap<u32, f64>| scores.values().mean();
        let (objective, claims) = (self.objective.clone(), finals.len() - 1);
        let mut rivals = Vec::from_iter(
            finals
                .iter()
                .skip(1)
                .map(|(name, scores)| (name, scores, duel(scores, baseline, claims))),
        );
        rivals.sort_by(|a, b| {
            b.2.is_won
                .cmp(&a.2.is_won)
                .then(level(b.1).total_cmp(&level(a.1)))
        });
        if finals.values().all(|scores| level(scores) == 0.0) {
            return format!(
                "No candidate served any request within the SLO, so {first} is kept. Try a lighter load."
            );
        }
        let Some((leader, scores, result)) = rivals.first() else {
            self.crown(first);
            return format!(
                "{first}, the first candidate, stays best on {objective}: no other came close or got through."
            );
        };
        (self.gain, self.interval) = (result.ratio, result.interval);
        let ends = result.interval.map_or(String::new(), |[low, high]| {
            format!("95% interval {low:.2}–{high:.2}, ")
        });
        let ratio = result
            .ratio
            .map_or("some, where there was none, of".to_owned(), |ratio| {
                format!("{ratio:.2}×")
            });
        let figures = format!(
            "{ratio} the {objective} of {first} ({ends}{} fresh paired rounds)",
            scores.len().min(baseline.len())
        );
        if result.is_won {
            self.crown(leader);
            let level_with = rivals
                .get(1)
                .filter(|(_, other, _)| !duel(scores, other, 1).is_won);
            let tie = level_with.map_or(String::new(), |(other, ..)| {
                format!(" It ties with {other}.")
            });
            format!("{leader} wins, with {figures}.{tie}")
        } else if rivals
            .iter()
            .all(|(_, scores, _)| duel(baseline, scores, 1).is_won)
        {
            self.crown(first);
            format!("{first}, the first candidate, stays best: the next, {leader}, has {figures}.")
        } else {
            format!("A tie, so the first candidate is kept: {leader} has {figures}.")
        }
    }

    fn crown(&mut self, name: &str) {
        for fate in self
            .candidates
            .iter_mut()
            .filter(|fate| fate.candidate.name == name)
        {
            (fate.outcome, self.winner, self.best) = (
                Outcome::Winner,
                Some(fate.candidate.clone()),
                Some(name.to_owned()),
            );
        }
    }
}

/// As far as the trials decided it.
fn fate(candidate: &Candidate, attempts: &[Attempt]) -> Fate {
    let (mut outcome, mut why, mut scores) = (Outcome::NotTried, None, Vec::new());
    for attempt in attempts
        .iter()
        .filter(|attempt| attempt.name == candidate.name)
    {
        (outcome, why) = match &attempt.result {
            Showing::Measured { score, .. } => {
                scores.push(*score);
                (Outcome::Behind, None)
            }
            Showing::Failed { why } => (Outcome::Failed, Some(why.clone())),
            Showing::FarAnswers { why } => (Outcome::FarAnswers, Some(why.clone())),
        };
    }
    let (trial_score, load) = (
        (!scores.is_empty()).then(|| tidy(scores.mean())),
        Attempt::last_load(attempts, &candidate.name),
    );
    Fate {
        candidate: candidate.clone(),
        outcome,
        trial_score,
        final_score: None,
        load,
        why,
    }
}
