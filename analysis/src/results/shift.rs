//! Where one backend's figure moved to another level and stayed there, in a series of runs.

use paceline_run::metric::{Metric, Prominence};

use crate::compare::{Coverage, Decision, FEWEST_RUNS, Margin, Verdict, compare_with_history};
use crate::digits::tidy;
use crate::read::run::{Entry, level};

/// Machines drift by less than this from night to night, and nobody wants a headline for that.
pub const SMALLEST_SHIFT: f64 = 0.1;
/// How many runs must show a shift, where there are that many. One slow night is none.
const LASTING_RUNS: usize = 3;
const MOST_HISTORY: usize = 20;

pub struct Shift<'a> {
    /// In the first run at the new level.
    pub entry: Entry<'a>,
    pub metric: Metric,
    pub verdict: Verdict,
    /// The new level over the old.
    pub ratio: f64,
    /// Whether there were runs enough to tell it from the differences that separate runs have anyway.
    pub counts_runs: bool,
    /// Whether a later run shows it too.
    pub is_repeated: bool,
}

/// `runs` are one backend's at one load, the oldest first. Those that the audit objects to are passed over.
pub fn shifts<'a>(runs: &[Entry<'a>], metric: Metric) -> Vec<Shift<'a>> {
    let mut runs = runs.to_vec();
    runs.retain(|run| run.level(metric).is_some() && run.own_figure_stands(metric));

    let mut shifts = Vec::new();
    let mut level_began = 0;
    for split in 1..runs.len() {
        let before = &runs[level_began.max(split.saturating_sub(MOST_HISTORY))..split];
        let after = &runs[split..runs.len().min(split + LASTING_RUNS)];
        if let Some(shift) = shift_between(before, after, metric) {
            shifts.push(shift);
            level_began = split;
        }
    }
    shifts
}

/// The side with runs enough shows how much runs differ, and each run of the other side must lie beyond that.
fn shift_between<'a>(before: &[Entry], after: &[Entry<'a>], metric: Metric) -> Option<Shift<'a>> {
    let looks_back = before.len() < FEWEST_RUNS && after.len() >= FEWEST_RUNS;
    let (known, tested) = if looks_back {
        (after, before)
    } else {
        (before, after)
    };

    // A lone run has a chance of a false shift on each metric.
    let rivals = match tested {
        [_] => Metric::at_least(Prominence::Headline).count(),
        _ => 1,
    };
    let margin = Margin::AnyDifference { rivals };
    let (&latest, history) = known.split_last()?;
    let decisions: Vec<Decision> = tested
        .iter()
        .map(|&run| compare_with_history(history, latest, run, metric, margin))
        .collect::<Option<_>>()?;

    let first = &decisions[0];
    let agrees = |decision: &Decision| decision.verdict == first.verdict && is_large(decision);
    let verdict = match (first.verdict, looks_back) {
        _ if !decisions.iter().all(agrees) => return None,
        (Verdict::Worse, false) | (Verdict::Better, true) => Verdict::Worse,
        (Verdict::Better, false) | (Verdict::Worse, true) => Verdict::Better,
        _ => return None,
    };
    Some(Shift {
        entry: after[0],
        metric,
        verdict,
        ratio: tidy(mean_level(after, metric)? / mean_level(before, metric)?),
        counts_runs: first.coverage == Coverage::Runs,
        is_repeated: after.len() > 1,
    })
}

fn is_large(decision: &Decision) -> bool {
    let factor = decision.ratio.map(|ratio| ratio.max(ratio.recip()));
    factor >= Some(1.0 + SMALLEST_SHIFT)
}

fn mean_level(runs: &[Entry], metric: Metric) -> Option<f64> {
    let levels: Vec<f64> = runs.iter().filter_map(|run| run.level(metric)).collect();
    level(&levels)
}
