//! What was compared: each engine's settings side by side, and a tune's candidates.

use indexmap::{IndexMap, IndexSet};

use super::grid::{Grid, Row, Value, number};
use crate::analysis::{Outcome, Run, Tuning};
use crate::store::BackendFacts;

/// `None` where no engine told of itself and nothing was varied.
pub(super) fn settings(runs: &[Run]) -> Option<Grid> {
    let all = Vec::from_iter(
        runs.iter()
            .flat_map(|run| &run.manifest)
            .flat_map(|manifest| &manifest.backends),
    );
    all.iter()
        .find(|facts| !facts.settings.is_empty() || !facts.reported.is_empty())?;
    let columns = Vec::from_iter(all.iter().map(|facts| described(facts)));
    let labels: IndexSet<&String> = columns.iter().flat_map(IndexMap::keys).collect();
    let row = |label: &String| Row {
        label: label.clone(),
        cells: columns
            .iter()
            .map(|column| Value::plain(column.get(label).cloned()))
            .collect(),
    };
    Some(Grid::new(
        "what was compared",
        all.iter().map(|facts| facts.name.clone()).collect(),
        labels.into_iter().map(row).collect(),
    ))
}

fn described(facts: &BackendFacts) -> IndexMap<String, String> {
    let engine = facts
        .version
        .as_ref()
        .map_or(facts.engine.clone(), |version| {
            format!("{} {version}", facts.engine)
        });
    let known = [
        ("engine", Some(engine)),
        ("context", facts.context.map(|tokens| tokens.to_string())),
    ];
    let told = facts.reported.iter().map(|(name, value)| {
        (
            name.clone(),
            value.as_str().map_or(value.to_string(), str::to_owned),
        )
    });
    let varied = facts.settings.iter().map(|(name, value)| {
        (
            format!("{{{name}}}"),
            value.as_str().map_or(value.to_string(), str::to_owned),
        )
    });
    known
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .chain(told)
        .chain(varied)
        .collect()
}

/// The best first.
pub(super) fn candidates(tuning: &Tuning) -> Grid {
    let mut fates = Vec::from_iter(&tuning.candidates);
    fates.sort_by(|a, b| {
        a.outcome.cmp(&b.outcome).then(
            b.trial_score
                .unwrap_or(0.0)
                .total_cmp(&a.trial_score.unwrap_or(0.0)),
        )
    });
    let rows = fates.iter().map(|fate| {
        let outcome = serde_json::json!(fate.outcome)
            .as_str()
            .map(|word| word.replace('-', " "));
        let outcome = Value {
            is_winner: fate.outcome == Outcome::Winner,
            is_failure: fate.why.is_some(),
            ..Value::plain(outcome)
        };
        let [trials, finals] =
            [fate.trial_score, fate.final_score].map(|score| Value::plain(score.map(number)));
        Row {
            label: fate.candidate.name.clone(),
            cells: vec![outcome, trials, finals],
        }
    });
    let headings = ["outcome", "short trials", "final rounds"]
        .map(str::to_owned)
        .into();
    let notes = fates
        .iter()
        .filter_map(|fate| Some(format!("{}: {}", fate.candidate.name, fate.why.as_ref()?)))
        .collect();
    Grid {
        notes,
        ..Grid::new(
            &format!("candidate, by {}", tuning.objective),
            headings,
            rows.collect(),
        )
    }
}
