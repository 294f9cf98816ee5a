//! Whether a run is shown to be worse than a saved one, or misses its SLOs.

mod answers;
mod check;
mod saved;
mod speed;

use paceline_catalog::SetupError;
use serde::Serialize;

pub use check::{GateCheck, GateStatus};
pub use saved::SavedRuns;

use crate::compare::Coverage;
use crate::eligibility::SloResult;
use crate::read::run::{Entry, Run};
use paceline_run::profile::Gate;

#[derive(Debug, Serialize)]
pub struct GateResult {
    /// The worst of the checks', with "inconclusive" as "fail" if the gate is strict.
    #[serde(rename = "outcome")]
    pub status: GateStatus,
    /// Why, in a sentence.
    pub sentence: String,
    pub(crate) margin: f64,
    pub(crate) strict: bool,
    /// How many earlier runs it was compared with.
    pub(crate) saved_runs: usize,
    pub checks: Vec<GateCheck>,
    /// What the gate could not know.
    pub notes: Vec<String>,
}

impl GateResult {
    /// `saved` is what the gate is against, if it is against anything.
    pub fn new(gate: &Gate, saved: Option<&Result<SavedRuns, SetupError>>, runs: &[Run]) -> Self {
        let mut result = Self {
            status: GateStatus::Fail,
            sentence: String::new(),
            margin: gate.margin,
            strict: gate.strict,
            saved_runs: 0,
            checks: Vec::new(),
            notes: Vec::new(),
        };

        for now in runs {
            if now.stopped_early {
                let sentence = "the run was not finished; --resume finishes it";
                result
                    .checks
                    .push(GateCheck::of_run(GateStatus::Fail, sentence));
            }
            match saved {
                Some(Ok(saved)) => match saved.read_those_before(now) {
                    Ok(earlier) => result.add_regressions(gate, &earlier, now),
                    Err(error) => result.add_unreadable(&error),
                },
                Some(Err(error)) => result.add_unreadable(error),
                None => {}
            }
            result.checks.extend(slo_checks(now));
        }

        if result.checks.is_empty() {
            let sentence = "there is neither a saved run nor an SLO to check";
            result
                .checks
                .push(GateCheck::of_run(GateStatus::Fail, sentence));
        }
        result.conclude();
        result
    }

    /// The checks that made it fail.
    pub fn misses(&self) -> impl Iterator<Item = &GateCheck> {
        let least = if self.strict {
            GateStatus::Inconclusive
        } else {
            GateStatus::Fail
        };
        self.checks
            .iter()
            .filter(move |check| check.status >= least)
    }

    fn add_unreadable(&mut self, error: &SetupError) {
        let sentence = format!("the saved run cannot be read: {error}");
        self.checks
            .push(GateCheck::of_run(GateStatus::Inconclusive, sentence));
    }

    /// `earlier` has the oldest run first.
    fn add_regressions(&mut self, gate: &Gate, earlier: &[Run], now: &Run) {
        let Some((latest, history)) = earlier.split_last() else {
            let sentence =
                "the folder has no earlier run that was finished and passed its own gate";
            self.checks
                .push(GateCheck::of_run(GateStatus::Fail, sentence));
            return;
        };
        self.saved_runs = earlier.len();
        let checks = speed::checks(gate, history, latest, now);
        self.notes.extend(coverage_note(&checks, earlier.len()));
        self.checks.extend(checks);
        match answers::checks(latest, now) {
            Ok(checks) => self.checks.extend(checks),
            Err(why_not) => self.notes.push(why_not.to_owned()),
        }
    }

    fn conclude(&mut self) {
        let worst = self
            .checks
            .iter()
            .map(|check| check.status)
            .max()
            .unwrap_or(GateStatus::Fail);
        let mut deciding = self.checks.iter().filter(|check| check.status == worst);
        let first = deciding.next().map_or("", |check| &check.sentence);
        let others = match deciding.count() {
            0 => String::new(),
            1 => " One more check says so too.".to_owned(),
            count => format!(" {count} more checks say so too."),
        };
        self.sentence = match worst {
            GateStatus::Pass => "every check is within its limit.".to_owned(),
            GateStatus::Inconclusive => {
                format!("a regression is neither shown nor ruled out. {first}.{others}")
            }
            GateStatus::Fail => format!("{first}.{others}"),
        };

        let fails_for_doubt = self.strict && worst == GateStatus::Inconclusive;
        self.status = if fails_for_doubt {
            GateStatus::Fail
        } else {
            worst
        };
    }
}

fn coverage_note(checks: &[GateCheck], saved_runs: usize) -> Option<String> {
    let advice = "Give --gate a folder of three or more earlier runs, and it learns that.";
    Some(
        match checks.iter().filter_map(|check| check.covers).min()? {
            Coverage::Runs => {
                format!("The intervals count how much {saved_runs} earlier runs differed.")
            }
            Coverage::Starts => format!(
                "The intervals count the engine's starts. A single saved run cannot show how much \
             separate runs differ. {advice}"
            ),
            Coverage::Processes => format!(
                "The intervals hold for these two processes of the engine only. A single saved run \
             cannot show how much separate starts and runs differ. {advice}"
            ),
        },
    )
}

/// A search is meant to find loads that miss the SLOs, so only its lightest is held to them.
fn slo_checks(now: &Run) -> Vec<GateCheck> {
    let is_held = |entry: &Entry| !now.is_search() || entry.cell.load == now.cells[0].load;
    now.entries()
        .filter(is_held)
        .filter_map(slo_check)
        .collect()
}

fn slo_check(entry: Entry) -> Option<GateCheck> {
    let required = entry.run.slo()?.attainment;
    let attained = entry.cell.attainment();
    let is_met = entry.slo_result() == Some(SloResult::Met);

    let mut what = entry
        .attainment_in_words()
        .unwrap_or("no request was finished".to_owned());
    if !is_met && attained >= Some(required) {
        what += ", but it did not keep up with the load";
    }

    let status = if is_met {
        GateStatus::Pass
    } else {
        GateStatus::Fail
    };
    Some(GateCheck {
        subject: Some("within SLOs, %".to_owned()),
        after: attained.map(|share| share * 100.0),
        limit: Some(required * 100.0),
        ..GateCheck::of_entry(status, entry, &format!(": {what}"))
    })
}
