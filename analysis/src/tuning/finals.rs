//! Decides a tune from its final rounds: fresh starts of a few finalists, all at one load.

use paceline_run::profile::Step;
use paceline_run::store::Manifest;
use serde::Serialize;

use super::trials::{objective, score, trial_standings};
use crate::compare::{Decision, Margin, Verdict, compare};
use crate::eligibility::{Cause, Exclusion, SloResult};
use crate::read::run::{Entry, Run};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TuneOutcome {
    /// A candidate is shown to beat the baseline.
    Gain,
    /// The baseline is shown to beat the other finalists.
    BaselineBest,
    /// The baseline is not eligible, or none of its rivals is.
    BestEligible,
    Equal,
    TooNoisy,
    Unfinished,
    NoneEligible,
}

pub(super) struct Finalist<'a> {
    pub(super) name: &'a str,
    entry: Entry<'a>,
    pub(super) score: Option<f64>,
    pub(super) exclusion: Option<Exclusion>,
    /// `None` for the baseline itself.
    pub(super) over_baseline: Option<Decision>,
}

pub(super) struct Finals<'a> {
    pub(super) load: Step,
    /// The baseline first, if it got a round at all, and then the others from the best down.
    pub(super) finalists: Vec<Finalist<'a>>,
    pub(super) baseline: &'a str,
}

/// What the final rounds came to.
pub(super) struct Conclusion<'a> {
    pub(super) outcome: TuneOutcome,
    /// The candidate to use.
    pub(super) best: Option<&'a Finalist<'a>>,
    /// The finalist that is set against the baseline.
    pub(super) challenger: Option<&'a Finalist<'a>>,
}

impl TuneOutcome {
    pub(super) fn has_winner(self) -> bool {
        matches!(self, Self::Gain | Self::BaselineBest | Self::BestEligible)
    }
}

impl Finalist<'_> {
    fn verdict(&self) -> Verdict {
        self.over_baseline
            .as_ref()
            .map_or(Verdict::Unfair, |decision| decision.verdict)
    }

    /// Whether only chance may have put it out: it missed the SLO, but not in every round.
    fn is_narrowly_out(&self) -> bool {
        let misses_slo = self
            .exclusion
            .as_ref()
            .is_some_and(|exclusion| exclusion.cause == Cause::MissesSlo);
        misses_slo && self.entry.unanimous_slo_result() != Some(SloResult::Missed)
    }
}

/// Every finalist but the baseline is one chance of a false gain.
pub(super) fn margin(manifest: &Manifest) -> Margin {
    Margin::AnyDifference {
        rivals: manifest.backends.len().saturating_sub(1),
    }
}

impl<'a> Finals<'a> {
    /// `None` before the first final round. The load is the one that suited the leader of the trials,
    /// or a lighter one where no finalist was eligible there.
    pub(super) fn of(run: &'a Run, manifest: &'a Manifest) -> Option<Self> {
        let names: Vec<&str> = manifest
            .backends
            .iter()
            .map(|facts| facts.name.as_str())
            .collect();
        let leaders_load = trial_standings(&names, &run.attempts).first()?.load;

        let mut loads: Vec<Step> = run.cells.iter().map(|cell| cell.load).collect();
        loads.dedup();
        loads.retain(|load| load.size() <= leaders_load.size());
        let has_eligible = |&&load: &&Step| {
            run.entries()
                .any(|entry| entry.cell.load == load && entry.exclusion().is_none())
        };
        let load = *loads.iter().rfind(has_eligible).or(loads.first())?;

        let baseline = run.entry(names[0], load);
        let mut finalists = Vec::new();
        for &name in &names {
            let Some(entry) = run.entry(name, load) else {
                continue;
            };
            let rival = baseline.filter(|baseline| !baseline.is(entry));
            finalists.push(Finalist {
                name,
                entry,
                score: score(entry),
                exclusion: entry.exclusion(),
                over_baseline: rival.and_then(|baseline| {
                    compare(baseline, entry, objective(entry), margin(manifest))
                }),
            });
        }

        let challengers = &mut finalists[usize::from(baseline.is_some())..];
        challengers.sort_by(|first, second| {
            second
                .score
                .unwrap_or(0.0)
                .total_cmp(&first.score.unwrap_or(0.0))
        });
        Some(Self {
            load,
            finalists,
            baseline: names[0],
        })
    }

    pub(super) fn named(&self, name: &str) -> Option<&Finalist<'a>> {
        self.finalists.iter().find(|finalist| finalist.name == name)
    }

    pub(super) fn choose(&'a self) -> Conclusion<'a> {
        let eligible = self
            .finalists
            .iter()
            .filter(|finalist| finalist.exclusion.is_none());
        let (baseline, challengers): (Vec<_>, Vec<_>) =
            eligible.partition(|finalist| finalist.name == self.baseline);
        let has = |verdict| {
            challengers
                .iter()
                .any(|challenger| challenger.verdict() == verdict)
        };

        if let Some(&winner) = challengers
            .iter()
            .find(|challenger| challenger.verdict() == Verdict::Better)
        {
            return Conclusion {
                outcome: TuneOutcome::Gain,
                best: Some(winner),
                challenger: Some(winner),
            };
        }

        let challenger = challengers.first().copied();
        let best = baseline.first().copied().or(challenger);
        let outcome = match (baseline.first(), challenger) {
            (None, None) => TuneOutcome::NoneEligible,
            _ if has(Verdict::Unfinished) => TuneOutcome::Unfinished,
            (Some(_), Some(_)) if has(Verdict::TooNoisy) => TuneOutcome::TooNoisy,
            (Some(_), Some(_)) if has(Verdict::Equal) => TuneOutcome::Equal,
            (Some(_), Some(_)) if has(Verdict::Worse) => TuneOutcome::BaselineBest,
            _ if self.is_out_by_chance_alone() => TuneOutcome::TooNoisy,
            _ => TuneOutcome::BestEligible,
        };

        Conclusion {
            outcome,
            best,
            challenger,
        }
    }

    /// Whether the rivals of the best are out narrowly, with no difference in the objective shown.
    fn is_out_by_chance_alone(&self) -> bool {
        let is_undecided =
            |finalist: &Finalist| matches!(finalist.verdict(), Verdict::Equal | Verdict::TooNoisy);
        let baseline_is_narrowly_out = self
            .named(self.baseline)
            .is_some_and(Finalist::is_narrowly_out);
        self.finalists
            .iter()
            .filter(|finalist| is_undecided(finalist))
            .any(|finalist| baseline_is_narrowly_out || finalist.is_narrowly_out())
    }

    /// Another eligible challenger that `winner` is not shown to beat.
    pub(super) fn level_with(&self, winner: &Finalist) -> Option<&Finalist<'a>> {
        self.finalists.iter().find(|other| {
            let is_rival = other.name != winner.name
                && other.name != self.baseline
                && other.exclusion.is_none();
            let decision = || {
                compare(
                    other.entry,
                    winner.entry,
                    objective(winner.entry),
                    Margin::ANY_DIFFERENCE,
                )
            };
            is_rival && decision().is_some_and(|decision| decision.verdict != Verdict::Better)
        })
    }
}
