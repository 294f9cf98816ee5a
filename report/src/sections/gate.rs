//! A gate's result, fit to be posted on a pull request: pass or fail and why, then the figures.

use paceline_analysis::{GateCheck, GateResult, GateStatus};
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

impl GateSection {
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
