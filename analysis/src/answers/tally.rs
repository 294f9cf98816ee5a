//! Grades the replies to the tasks with tools or a schema.

use paceline_run::store::Suite;
use serde::Serialize;

use super::grade::{Grade, Part, PartGrade};
use super::sheet::Sheet;
use super::tasks::{Task, TaskOutcome};

/// One task in this many can go either way at a near-tie. More than that is a fault.
const NEAR_TIES_ONE_IN: usize = 4;

#[derive(Clone, Debug, Serialize)]
pub struct TaskResults {
    pub asked: usize,
    pub baseline: Tally,
    pub backend: Tally,
    /// Of the tasks in which the baseline made a call, those in which this backend made one too.
    pub calls_where_baseline_calls: usize,
    /// The tasks that both finished, and those of them that only one of the two got right.
    pub(crate) compared: usize,
    pub(crate) differing: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Tally {
    pub answered: usize,
    /// Parsed or not.
    pub calls: usize,
    pub left_in_text: usize,
    pub valid: usize,
    pub(crate) refusal: Option<String>,
}

impl TaskResults {
    /// `None` if the backend was not asked.
    pub(super) fn new(baseline: &Sheet, own: &Sheet, suite: Suite) -> Option<Self> {
        let expected = outcomes(baseline, suite);
        let seen = outcomes(own, suite);
        let mut results = Self {
            asked: expected.len(),
            baseline: Tally::new(baseline, suite),
            backend: Tally::new(own, suite),
            calls_where_baseline_calls: 0,
            compared: 0,
            differing: 0,
        };

        for pair in expected.into_iter().zip(seen) {
            let (Some(expected), Some(seen)) = pair else {
                continue;
            };
            if expected == TaskOutcome::Unfinished || seen == TaskOutcome::Unfinished {
                continue;
            }
            results.compared += 1;
            results.differing +=
                usize::from((expected == TaskOutcome::Valid) != (seen == TaskOutcome::Valid));
            results.calls_where_baseline_calls +=
                usize::from(suite == Suite::Tools && expected.is_call() && seen.is_call());
        }
        (results.backend.answered > 0 || results.backend.refusal.is_some()).then_some(results)
    }

    /// `None` where no task could be compared, as when one of the two has no such feature.
    pub(super) fn as_part(&self, part: Part) -> Option<PartGrade> {
        let grade = match self.differing {
            _ if self.compared == 0 => return None,
            0 => return Some(PartGrade::explained(part, Grade::Same, None)),
            differing if differing * NEAR_TIES_ONE_IN <= self.compared => Grade::Close,
            _ => Grade::Far,
        };
        let Self {
            asked,
            baseline,
            backend,
            ..
        } = self;

        let success = if part == Part::Tools {
            "were parsed and valid"
        } else {
            "fit their schema"
        };
        let things = if part == Part::Tools {
            "calls"
        } else {
            "replies"
        };
        let mut why = format!(
            "{} of {asked} {things} {success}, against the baseline's {}",
            backend.valid, baseline.valid
        );
        if backend.valid == baseline.valid {
            why += ", but for other tasks";
        }

        if backend.left_in_text > 0 {
            why += &format!(", and {} were left in the text", backend.left_in_text);
        }
        Some(PartGrade::explained(part, grade, Some(why)))
    }
}

impl Tally {
    fn new(sheet: &Sheet, suite: Suite) -> Self {
        let outcomes: Vec<TaskOutcome> = outcomes(sheet, suite).into_iter().flatten().collect();
        let count = |wanted| {
            outcomes
                .iter()
                .filter(|&&outcome| outcome == wanted)
                .count()
        };
        Self {
            answered: outcomes.len(),
            calls: outcomes
                .iter()
                .filter(|outcome| suite == Suite::Tools && outcome.is_call())
                .count(),
            left_in_text: count(TaskOutcome::LeftInText),
            valid: count(TaskOutcome::Valid),
            refusal: sheet.failure(suite).map(|failure| failure.why.clone()),
        }
    }
}

/// For each task of the suite, or `None` where there is no reply.
fn outcomes(sheet: &Sheet, suite: Suite) -> Vec<Option<TaskOutcome>> {
    let outcome = |task: &Task| {
        let (message, is_cut_short) = sheet.message(task.name)?;
        Some(task.judge(message, is_cut_short))
    };
    Task::all()
        .iter()
        .filter(|task| task.suite == suite)
        .map(outcome)
        .collect()
}
