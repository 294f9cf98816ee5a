//! The eligible backends at one load on one metric, in order, and whether the first is shown to be first.

use paceline_run::metric::{Better, Metric};
use paceline_run::profile::Step;
use serde::Serialize;

use crate::audit;
use crate::compare::{self, Decision, Margin, Verdict, compare};
use crate::digits::tidy;
use crate::eligibility::{Cause, Exclusion};
use crate::read::run::Entry;

#[derive(Debug, Serialize)]
pub struct Ranking {
    pub load: Step,
    pub metric: Metric,
    #[serde(rename = "outcome")]
    pub standing: Standing,
    pub order: Vec<String>,
    pub winner: Option<String>,
    /// The first's figure over the second's.
    pub ratio: Option<f64>,
    pub(crate) interval: Option<[f64; 2]>,
    /// Those that the first is not shown to beat.
    pub tied: Vec<String>,
    pub left_out: Vec<LeftOut>,
}

/// How the first stands against the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Winner,
    /// To all those that it does not beat.
    Equal,
    TooNoisy,
    Unfinished,
    Unfair,
    OnlyOneEligible,
    NoneEligible,
}

#[derive(Debug, Serialize)]
pub struct LeftOut {
    pub backend: String,
    #[serde(flatten)]
    pub exclusion: Exclusion,
}

/// A winner must beat every other backend at 5%, two-sided. That needs no correction for their number:
/// with more equal backends, it only gets rarer for one to beat them all.
pub(crate) fn rank(entries: &[Entry], metric: Metric) -> Option<Ranking> {
    let has_figure =
        |&entry: &Entry| entry.level(metric).is_some() && compare::applies(metric, entry, entry);
    if !entries.iter().any(has_figure) {
        return None;
    }

    let (eligible, left_out) = eligible_best_first(entries, metric);

    let mut decisions = Vec::new();
    let mut tied = Vec::new();
    for &rival in eligible.iter().skip(1) {
        let decision = compare(rival, eligible[0], metric, Margin::ANY_DIFFERENCE);
        if verdict_of(decision.as_ref()) != Verdict::Better {
            tied.push(rival.cell.backend.clone());
        }
        decisions.push(decision);
    }

    let verdicts: Vec<Verdict> = decisions
        .iter()
        .map(|decision| verdict_of(decision.as_ref()))
        .collect();
    let standing = standing(eligible.len(), &verdicts);
    let order: Vec<String> = eligible
        .iter()
        .map(|entry| entry.cell.backend.clone())
        .collect();
    let over_second = decisions.first().and_then(Option::as_ref);
    Some(Ranking {
        load: entries[0].cell.load,
        metric,
        standing,
        winner: (standing == Standing::Winner).then(|| order[0].clone()),
        order,
        ratio: over_second.and_then(|decision| decision.ratio).map(tidy),
        interval: over_second
            .and_then(|decision| decision.interval)
            .map(|ends| ends.map(tidy)),
        tied,
        left_out,
    })
}

/// Two backends with no round in common have no decision.
fn verdict_of(decision: Option<&Decision>) -> Verdict {
    decision.map_or(Verdict::Unfinished, |decision| decision.verdict)
}

fn eligible_best_first<'a>(
    entries: &[Entry<'a>],
    metric: Metric,
) -> (Vec<Entry<'a>>, Vec<LeftOut>) {
    // The first sound backend stands for the work that all were meant to do.
    let reference = entries.iter().find(|entry| entry.own_figure_stands(metric));
    let unequal_work = |entry: Entry| {
        let warning = audit::objection(*reference?, entry, metric)?;
        Some(Exclusion::from_audit(warning.kind, warning.message))
    };
    let no_figure = || Exclusion {
        cause: Cause::Unfinished,
        why: "it finished no round with this figure",
        detail: String::new(),
    };

    let mut eligible = Vec::new();
    let mut left_out = Vec::new();
    for &entry in entries {
        let exclusion = entry.exclusion_from(metric).or_else(|| unequal_work(entry));
        match (exclusion, entry.level(metric)) {
            (None, Some(level)) => eligible.push((entry, level)),
            (exclusion, _) => left_out.push(LeftOut {
                backend: entry.cell.backend.clone(),
                exclusion: exclusion.unwrap_or_else(no_figure),
            }),
        }
    }

    eligible.sort_by(|(_, first), (_, second)| match metric.better {
        Better::Lower => first.total_cmp(second),
        Better::Higher => second.total_cmp(first),
    });
    (
        eligible.into_iter().map(|(entry, _)| entry).collect(),
        left_out,
    )
}

/// `verdicts` are the first backend's against each of the others.
fn standing(eligible: usize, verdicts: &[Verdict]) -> Standing {
    let has = |verdict| verdicts.contains(&verdict);
    match eligible {
        0 => Standing::NoneEligible,
        1 => Standing::OnlyOneEligible,
        _ if has(Verdict::Unfair) => Standing::Unfair,
        _ if has(Verdict::Unfinished) => Standing::Unfinished,
        _ if has(Verdict::TooNoisy) || has(Verdict::Worse) => Standing::TooNoisy,
        _ if has(Verdict::Equal) => Standing::Equal,
        _ => Standing::Winner,
    }
}
