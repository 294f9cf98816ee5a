//! A gate's result, fit to be posted on a pull request: pass or fail and why, then the figures.

use paceline_analysis::{GateCheck, GateResult, GateStatus, Run, Summary};
use serde::Serialize;

use crate::layout::table::{Row, Table, Value, number, ratio_with_interval};

#[derive(Serialize)]
pub(crate) struct GateSection {
    /// PASS or FAIL, as the exit status has it.
    pub(crate) word: &'static str,
    pub(crate) why: String,
    /// Before, after and the limit.
    pub(crate) table: Option<Table>,
    pub(crate) heading: String,
    /// A sentence for each check.
    pub(crate) checks: Vec<String>,
    pub(crate) notes: Vec<String>,
}

/// The limit on the answers' distance, and each backend that is not shown to be within it.
pub(crate) fn answer_limit(runs: &[Run], summary: &Summary) -> Option<(f64, Vec<String>)> {
    let mut manifests = runs.iter().filter_map(|run| run.manifest.as_ref());
    let max_kl = manifests.find_map(|manifest| manifest.profile.fidelity.max_kl)?;
    let misses = summary.fidelity.iter().filter_map(|fidelity| {
        let backend = &fidelity.backend;
        let why = fidelity.excess(max_kl)?;
        Some(format!(
            "`{backend}` is not shown to give the baseline's answers: {why}"
        ))
    });
    // In a tune, it only rules candidates out.
    (summary.tune.is_none() && !summary.fidelity.is_empty()).then(|| (max_kl, misses.collect()))
}

impl GateSection {
    /// The gate and the limit on the answers, as far as the run has them. One that fails comes first.
    pub(crate) fn all(runs: &[Run], summary: &Summary) -> Vec<Self> {
        let gate = summary.gate.as_ref().map(Self::new);
        let limit =
            answer_limit(runs, summary).map(|(max_kl, misses)| Self::of_answers(max_kl, &misses));
        let mut sections: Vec<Self> = gate.into_iter().chain(limit).collect();
        sections.sort_by_key(|section| section.word != "FAIL");
        sections
    }

    fn of_answers(max_kl: f64, misses: &[String]) -> Self {
        let (word, why) = match misses {
            [] => (
                "PASS",
                format!("every backend's answers are within --max-kl {max_kl}."),
            ),
            _ => (
                "FAIL",
                format!("the answers are not all within --max-kl {max_kl}."),
            ),
        };
        Self {
            word,
            why,
            table: None,
            heading: String::new(),
            checks: Vec::new(),
            notes: misses.iter().map(|miss| format!("{miss}.")).collect(),
        }
    }

    pub(crate) fn new(gate: &GateResult) -> Self {
        let (word, heading) = match gate.status {
            GateStatus::Pass => ("PASS", "Gate: pass"),
            GateStatus::Inconclusive => (
                "PASS, but inconclusive",
                "Gate: inconclusive, which fails only with --strict",
            ),
            GateStatus::Fail => ("FAIL", "Gate: FAIL"),
        };
        let sentence =
            |check: &GateCheck| format!("{}: {}.", status_word(check.status), check.sentence);
        Self {
            word,
            why: gate.sentence.clone(),
            table: table(&gate.checks),
            heading: heading.to_owned(),
            checks: gate.checks.iter().map(sentence).collect(),
            notes: gate.notes.clone(),
        }
    }
}

fn status_word(status: GateStatus) -> &'static str {
    match status {
        GateStatus::Pass => "pass",
        GateStatus::Inconclusive => "inconclusive",
        GateStatus::Fail => "FAIL",
    }
}

/// The worst first.
fn table(checks: &[GateCheck]) -> Option<Table> {
    let mut checks: Vec<&GateCheck> = checks.iter().collect();
    checks.sort_by_key(|check| std::cmp::Reverse(check.status));
    let rows: Vec<Row> = checks.into_iter().filter_map(row).collect();
    let columns = ["before", "after", "limit", "after / before", "result"].map(str::to_owned);
    (!rows.is_empty()).then(|| Table::new("check", columns.into(), rows))
}

fn row(check: &GateCheck) -> Option<Row> {
    let subject = check.subject.as_ref()?;
    let backend = check.backend.as_ref()?;
    let label = match check.load {
        Some(load) => format!("{backend}, {load}: {subject}"),
        None => format!("{backend}: {subject}"),
    };

    // A KL divergence needs a digit more than anything else.
    let format = |value: f64| {
        if value < 0.1 {
            format!("{value:.4}")
        } else {
            number(value)
        }
    };
    let figure = |value: Option<f64>| Value::or_dash(value.map(format));
    let change = check
        .ratio
        .map(|ratio| ratio_with_interval(ratio, check.interval));
    let result = Value {
        is_failure: check.status == GateStatus::Fail,
        ..Value::text(status_word(check.status))
    };
    let cells = vec![
        figure(check.before),
        figure(check.after),
        figure(check.limit),
        Value::or_dash(change),
        result,
    ];
    Some(Row { label, cells })
}
