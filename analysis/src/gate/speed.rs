//! A gate's checks of speed, at every load that the saved run has.

use paceline_run::metric::{Better, Metric, Prominence};
use paceline_run::profile::Gate;

use super::check::{GateCheck, GateStatus};
use crate::audit;
use crate::compare::{Coverage, Decision, Margin, Reason, Verdict, compare_with_history};
use crate::digits::tidy;
use crate::eligibility::Cause;
use crate::read::run::{Entry, Run};
use crate::warning::{Kind, Warning};

/// `history` holds the runs before `saved`.
pub(super) fn checks(gate: &Gate, history: &[Run], saved: &Run, now: &Run) -> Vec<GateCheck> {
    let mut checks = Vec::new();
    let mut has_common_load = false;
    for before in saved.entries() {
        let Some(after) = twin(before, now) else {
            checks.extend(absence(before, now));
            continue;
        };
        has_common_load = true;
        if !is_only_a_probe(before) && !is_only_a_probe(after) {
            let earlier: Vec<Entry> = history.iter().filter_map(|run| twin(after, run)).collect();
            checks.extend(at_one_load(gate, &earlier, before, after));
        }
    }

    if !has_common_load {
        let sentence = "the saved run has no backend and load in common with this one";
        return vec![GateCheck::of_run(GateStatus::Fail, sentence)];
    }
    if checks.is_empty() {
        let sentence =
            "the two searches have no load in common at which both took all their rounds";
        checks.push(GateCheck::of_run(GateStatus::Inconclusive, sentence));
    }
    checks
}

/// What a backend of one run is called in another. Lone backends match whatever their names.
pub(super) fn name_in(other: &Run, own: &Run, backend: &str) -> Option<String> {
    let mut names = other.backend_names();
    if names.len() != 1 || own.backend_names().len() != 1 {
        names.retain(|name| name == backend);
    }
    names.pop()
}

fn twin<'a>(entry: Entry, other: &'a Run) -> Option<Entry<'a>> {
    let name = name_in(other, entry.run, &entry.cell.backend)?;
    other.entry(&name, entry.cell.load)
}

/// A load that a search passed through with a single round.
fn is_only_a_probe(entry: Entry) -> bool {
    let planned = entry
        .run
        .manifest
        .as_ref()
        .map_or(1, |manifest| manifest.profile.rounds);
    entry.run.is_search() && planned > 1 && entry.cell.rounds.len() == 1
}

/// Of a backend and load that only the saved run has. Two searches choose their own loads.
fn absence(before: Entry, now: &Run) -> Option<GateCheck> {
    let status = match name_in(now, before.run, &before.cell.backend) {
        None => GateStatus::Inconclusive,
        Some(_) if before.run.is_search() && now.is_search() => return None,
        Some(_) => GateStatus::Fail,
    };
    Some(GateCheck::of_entry(
        status,
        before,
        " is in the saved run, and was not measured in this one",
    ))
}

fn at_one_load(gate: &Gate, earlier: &[Entry], before: Entry, after: Entry) -> Vec<GateCheck> {
    let mut metrics: Vec<Metric> = gate
        .metrics
        .iter()
        .filter_map(|name| Metric::named(name))
        .collect();
    if metrics.is_empty() {
        metrics.extend(Metric::at_least(Prominence::Headline));
    }

    let mut checks = Vec::new();
    for metric in metrics {
        let is_comparable = |&entry: &Entry| audit::objection(entry, after, metric).is_none();
        let history: Vec<Entry> = earlier.iter().copied().filter(is_comparable).collect();
        let margin = Margin::Regression(gate.margin);
        match compare_with_history(&history, before, after, metric, margin) {
            Some(Decision {
                reason: Some(Reason::Audit(warning)),
                ..
            }) => {
                checks.extend(unfairness(before, after, &warning));
            }
            Some(decision) => checks.push(of_metric(after, metric, gate.margin, &decision)),
            None => {}
        }
    }

    checks.dedup_by(|later, earlier| later.sentence == earlier.sentence);

    if checks.is_empty() {
        let rest = " has none of the gate's metrics in both runs";
        checks.push(GateCheck::of_entry(GateStatus::Fail, after, rest));
    }
    checks.extend(lost_eligibility(before, after));
    checks
}

/// `None` for a flaw that is as it was in the saved run, and leaves other metrics to be checked.
fn unfairness(before: Entry, after: Entry, warning: &Warning) -> Option<GateCheck> {
    let facts = after.run.facts(&after.cell.backend);
    let is_as_before = match warning.kind {
        Kind::OutputLength => facts.is_some_and(|facts| facts.ignores_eos_setting),
        Kind::Overloaded => before.cell.is_overloaded(),
        _ => false,
    };
    let rest = format!(
        " cannot be compared with the saved run: {}",
        warning.message
    );
    (!is_as_before).then(|| GateCheck::of_entry(GateStatus::Fail, after, &rest))
}

/// For the causes that neither a comparison nor the check of the SLOs tells of.
fn lost_eligibility(before: Entry, after: Entry) -> Option<GateCheck> {
    let exclusion = after.exclusion()?;
    let is_new = before
        .exclusion()
        .is_none_or(|old| old.cause != exclusion.cause);
    let rest = format!(" is no longer eligible: {}", exclusion.detail);
    (is_new && matches!(exclusion.cause, Cause::GivenUpOn | Cause::FarAnswers))
        .then(|| GateCheck::of_entry(GateStatus::Fail, after, &rest))
}

fn of_metric(after: Entry, metric: Metric, margin: f64, decision: &Decision) -> GateCheck {
    let status = match decision.verdict {
        Verdict::Better | Verdict::Equal => GateStatus::Pass,
        Verdict::TooNoisy | Verdict::Unfinished => GateStatus::Inconclusive,
        Verdict::Worse | Verdict::Unfair => GateStatus::Fail,
    };
    let level = after.level(metric);
    let ratio = decision.ratio.filter(|&ratio| ratio > 0.0);
    let saved_level = level.zip(ratio).map(|(level, ratio)| level / ratio);
    let worst_ratio = match metric.better {
        Better::Lower => 1.0 + margin,
        Better::Higher => 1.0 - margin,
    };

    let change = change_in_words(metric, decision);
    let percent = tidy(margin * 100.0);
    let rest = format!(
        ": {} {change}; the margin is {percent}%{}",
        metric.label,
        advice(decision)
    );
    GateCheck {
        metric: Some(metric),
        subject: Some(metric.heading()),
        before: saved_level.map(tidy),
        after: level.map(tidy),
        limit: saved_level.map(|level| tidy(level * worst_ratio)),
        ratio: decision.ratio.map(tidy),
        interval: decision.interval.map(|ends| ends.map(tidy)),
        covers: Some(decision.coverage),
        ..GateCheck::of_entry(status, after, &rest)
    }
}

fn change_in_words(metric: Metric, decision: &Decision) -> String {
    let saved = if decision.coverage == Coverage::Runs {
        "the saved runs"
    } else {
        "the saved run"
    };
    let Some(ratio) = decision.ratio else {
        return format!("was zero in {saved}");
    };

    let worse_by = metric.worse_by(ratio) * 100.0;
    let direction = if worse_by > 0.0 { "worse" } else { "better" };
    let ends = decision.interval.map_or(String::new(), |[low, high]| {
        format!(" [{low:.2}, {high:.2}]")
    });
    format!(
        "is {:.1}% {direction} than in {saved} ({ratio:.2}×{ends})",
        worse_by.abs()
    )
}

fn advice(decision: &Decision) -> String {
    match (
        decision.verdict,
        &decision.reason,
        decision.rounds_to_settle,
    ) {
        (_, Some(Reason::OneSample), _) => {
            ". One round gives no interval: 5 rounds in both runs would".to_owned()
        }
        (_, Some(reason), _) => format!(", but {}", reason.in_words()),
        (_, _, Some(rounds)) => format!(". About {rounds} rounds in both runs would settle it"),
        (Verdict::TooNoisy, ..) if decision.coverage == Coverage::Runs => {
            ". The runs differ too much to tell: choose a wider margin".to_owned()
        }
        (Verdict::TooNoisy, ..) => {
            ". It is too near the margin for more rounds to settle it: choose another".to_owned()
        }
        _ => String::new(),
    }
}
