//! What a tune found: what became of each candidate, and the gain that its final rounds show.

mod effects;
mod finals;
mod least_squares;
mod sentence;
mod trials;

#[cfg(test)]
mod tests;

use indexmap::IndexSet;
use serde::Serialize;
use statrs::statistics::Statistics;

pub use effects::{Effect, effects};
pub(crate) use finals::TuneOutcome;
pub use trials::{TrialStanding, trial_noise, trial_result, trial_standings};

use crate::compare::Margin;
use crate::digits::tidy;
use crate::eligibility::Cause;
use crate::read::run::Run;
use finals::Finals;
use paceline_run::metric::Better;
use paceline_run::profile::Step;
use paceline_run::store::{Attempt, Candidate, IncidentKind, Manifest, RunKind, TrialResult};

#[derive(Debug, Serialize)]
pub struct Tuning {
    pub objective: String,
    pub(crate) outcome: TuneOutcome,
    /// `None` unless one is confirmed.
    pub(crate) winner: Option<Candidate>,
    /// What `best.toml` holds: the winner, or else the first eligible finalist.
    pub best: Option<String>,
    /// What starts that one, with secrets struck.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The first candidate that ran.
    pub(crate) baseline: Option<String>,
    /// The one load of the final rounds.
    pub load: Option<Step>,
    /// The best challenger's score over the baseline's, in the final rounds.
    pub(crate) gain: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    pub sentence: String,
    /// Of a table that was screened, only those that were tried or should have been.
    pub candidates: Vec<CandidateResult>,
    /// Of the tables that were screened.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub effects: Vec<Effect>,
    #[serde(skip)]
    pub lower_is_better: bool,
    #[serde(skip)]
    pub(crate) margin: Margin,
}

#[derive(Debug, Serialize)]
pub struct CandidateResult {
    #[serde(flatten)]
    pub candidate: Candidate,
    #[serde(rename = "outcome")]
    pub status: CandidateStatus,
    /// The mean of its short trials, which flatters the leaders.
    pub trial_score: Option<f64>,
    pub final_score: Option<f64>,
    pub(crate) load: Option<Step>,
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CandidateStatus {
    Winner,
    Finalist,
    /// It had no final rounds, though its trials do not show that it is behind.
    Close,
    Behind,
    /// It missed the SLO, or was overloaded.
    Ineligible,
    FarAnswers,
    Failed,
    NotTried,
}

impl Tuning {
    /// `None` for a run that is no tune.
    pub fn of(run: &Run) -> Option<Self> {
        let manifest = run
            .manifest
            .as_ref()
            .filter(|manifest| manifest.kind == RunKind::Tune)?;
        let metric = trials::stated_objective(run).or(run.entries().next().map(trials::objective));
        let objective = metric.map_or("work/s", |metric| metric.label);
        let all = &manifest.candidates;
        let is_start = |candidate: &&Candidate| manifest.screened_from.contains(&candidate.name);
        let starts: Vec<&Candidate> = all.iter().filter(is_start).collect();
        let listed = all.iter().filter(|candidate| {
            let start = starts
                .iter()
                .find(|start| start.backend == candidate.backend);
            let is_due = start.is_none_or(|start| candidate.is_next_to(start));
            is_due || run.attempts.iter().any(|it| it.name == candidate.name)
        });
        let after_trials = |candidate| CandidateResult::after_trials(candidate, &run.attempts);
        let mut tuning = Self {
            objective: objective.to_owned(),
            outcome: TuneOutcome::Unfinished,
            winner: None,
            best: None,
            command: None,
            baseline: manifest.backends.first().map(|facts| facts.name.clone()),
            load: None,
            gain: None,
            interval: None,
            sentence: "Not finished: the tune did not reach its final rounds.".to_owned(),
            candidates: listed.map(after_trials).collect(),
            effects: starts
                .iter()
                .flat_map(|start| effects(all, start, &run.attempts))
                .collect(),
            lower_is_better: false,
            margin: finals::margin(manifest),
        };

        tuning.note_those_given_up_on(run);
        tuning.note_those_that_are_close(&run.attempts);

        if let Some(finals) = Finals::of(run, manifest) {
            tuning.note_finalists(&finals);
            tuning.decide(&finals, run.stopped_early);
        } else if tuning.candidates.iter().all(|result| result.why.is_some()) {
            tuning.outcome = TuneOutcome::NoneEligible;
            "No candidate got through, so none is chosen.".clone_into(&mut tuning.sentence);
        }

        for result in &mut tuning.candidates {
            for score in [&mut result.trial_score, &mut result.final_score] {
                *score =
                    score.map(|score| tidy(metric.map_or(score, |metric| metric.as_score(score))));
            }
        }
        tuning.lower_is_better = metric.is_some_and(|metric| metric.better == Better::Lower);

        tuning.say_how_it_ended(run, manifest);
        let mut of_best = run
            .attempts
            .iter()
            .filter(|it| Some(&it.name) == tuning.best.as_ref());
        tuning.command = of_best.find_map(|attempt| attempt.command.clone());
        Some(tuning)
    }

    fn say_how_it_ended(&mut self, run: &Run, manifest: &Manifest) {
        let can_go_on = run.stopped_early || run.cells.is_empty();
        if self.outcome == TuneOutcome::Unfinished && can_go_on {
            if manifest.ran_out_of_budget {
                self.keep_the_first_sound_one();
            } else {
                self.sentence += " `paceline tune --resume` finishes it.";
            }
        } else if manifest.shortened_trials.is_some() {
            self.sentence += " The rounds were shorter than the profile's, to fit the budget.";
        }
    }

    /// For a tune that was cut off, and so has confirmed nothing.
    fn keep_the_first_sound_one(&mut self) {
        let is_sound =
            |result: &&CandidateResult| result.why.is_none() && result.trial_score.is_some();
        let first = self.candidates.iter().find(is_sound);
        self.best = first.map(|result| result.candidate.name.clone());
        let kept = self
            .best
            .as_ref()
            .map(|name| format!(", so {name} is kept"));
        self.sentence = format!(
            "Not finished: the budget ran out before anything was confirmed{}. {} of {} candidates were tried. \
             `paceline tune --resume` with a larger --budget finishes it.",
            kept.unwrap_or_default(),
            self.tried(),
            self.candidates.len()
        );
    }

    fn tried(&self) -> usize {
        let statuses = self.candidates.iter().map(|result| result.status);
        statuses
            .filter(|&status| status != CandidateStatus::NotTried)
            .count()
    }

    fn note_those_that_are_close(&mut self, attempts: &[Attempt]) {
        let names: IndexSet<&str> = attempts.iter().map(|it| it.name.as_str()).collect();
        let standings = trial_standings(&names.into_iter().collect::<Vec<_>>(), attempts);
        let noise = trial_noise(attempts);
        for standing in &standings {
            if standing.may_reach(&standings[0], 1.0, noise)
                && let Some(result) = self.result_of(standing.name)
                && result.status == CandidateStatus::Behind
            {
                result.status = CandidateStatus::Close;
            }
        }
    }

    fn result_of(&mut self, name: &str) -> Option<&mut CandidateResult> {
        self.candidates
            .iter_mut()
            .find(|result| result.candidate.name == name)
    }

    fn note_those_given_up_on(&mut self, run: &Run) {
        for incident in run
            .incidents
            .iter()
            .filter(|incident| incident.kind == IncidentKind::GaveUp)
        {
            if let Some(result) = self.result_of(&incident.backend) {
                result.status = CandidateStatus::Failed;
                result.why = Some(incident.message.clone());
            }
        }
    }

    fn note_finalists(&mut self, finals: &Finals) {
        self.load = Some(finals.load);
        for finalist in &finals.finalists {
            let Some(result) = self.result_of(finalist.name) else {
                continue;
            };
            result.load = Some(finals.load);
            result.final_score = finalist.score;
            let exclusion = finalist
                .exclusion
                .as_ref()
                .filter(|exclusion| exclusion.cause != Cause::Unfinished);
            result.why = exclusion.map(|exclusion| exclusion.detail.clone());
            result.status = match exclusion.map(|exclusion| exclusion.cause) {
                None | Some(Cause::Unfinished) => CandidateStatus::Finalist,
                Some(Cause::MissesSlo | Cause::Overloaded) => CandidateStatus::Ineligible,
                Some(Cause::FarAnswers) => CandidateStatus::FarAnswers,
                Some(Cause::Audit | Cause::GivenUpOn) => CandidateStatus::Failed,
            };
        }
    }

    fn decide(&mut self, finals: &Finals, stopped_early: bool) {
        let mut conclusion = finals.choose();
        if stopped_early {
            conclusion.outcome = TuneOutcome::Unfinished;
        }
        self.outcome = conclusion.outcome;
        self.sentence = sentence::conclusion(finals, &conclusion, &self.objective);
        if let Some(decision) = conclusion
            .challenger
            .and_then(|challenger| challenger.over_baseline.as_ref())
        {
            self.gain = decision.ratio.map(tidy);
            self.interval = decision.interval.map(|ends| ends.map(tidy));
        }

        if conclusion.outcome == TuneOutcome::Unfinished {
            return;
        }

        self.best = conclusion.best.map(|best| best.name.to_owned());
        self.admit_the_untried();
        if let Some(best) = conclusion.best.filter(|_| self.outcome.has_winner())
            && let Some(result) = self.result_of(best.name)
        {
            result.status = CandidateStatus::Winner;
            self.winner = Some(result.candidate.clone());
        }
    }

    /// A gain stands whatever was left untried. That nothing better exists does not.
    fn admit_the_untried(&mut self) {
        let all = self.candidates.len();
        let tried = self.tried();
        if tried == all {
            return;
        }

        let shortfall =
            format!("only {tried} of {all} candidates were tried before the budget ran out");
        let so_far = &self.sentence;
        self.sentence = if self.outcome == TuneOutcome::Gain {
            format!("{so_far} But {shortfall}, so a larger --budget may find a better one.")
        } else {
            self.outcome = TuneOutcome::Unfinished;
            format!("Not finished: {shortfall}, so raise --budget. Of those tried: {so_far}")
        };
    }
}

impl CandidateResult {
    fn after_trials(candidate: &Candidate, attempts: &[Attempt]) -> Self {
        let mut result = Self {
            candidate: candidate.clone(),
            status: CandidateStatus::NotTried,
            trial_score: None,
            final_score: None,
            load: None,
            why: None,
        };
        let mut scores = Vec::new();
        for attempt in attempts
            .iter()
            .filter(|attempt| attempt.name == candidate.name)
        {
            match &attempt.result {
                TrialResult::Measured { score, load, .. } => {
                    scores.push(*score);
                    result.status = CandidateStatus::Behind;
                    result.load = Some(*load);
                }
                TrialResult::Failed { why } => result.rule_out(CandidateStatus::Failed, why),
                TrialResult::FarAnswers { why } => {
                    result.rule_out(CandidateStatus::FarAnswers, why);
                }
            }
        }

        result.trial_score = (!scores.is_empty()).then(|| scores.mean());

        if trial_standings(&[&candidate.name], attempts)
            .iter()
            .any(|standing| !standing.is_eligible)
        {
            result.rule_out(
                CandidateStatus::Ineligible,
                "in its trials, it missed the SLO or was overloaded at every load",
            );
        }
        result
    }

    fn rule_out(&mut self, status: CandidateStatus, why: &str) {
        self.status = status;
        self.why = Some(why.to_owned());
    }
}
