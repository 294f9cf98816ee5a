//! What was compared: each engine's settings side by side, and a tune's candidates.

use indexmap::{IndexMap, IndexSet};
use paceline_analysis::{CandidateStatus, Effect, Run, Tuning};
use paceline_run::store::BackendFacts;

use crate::layout::table::{Row, Table, Value, count, keyword, number, ratio_with_interval};

/// `None` where no engine told of itself and nothing was varied.
pub(crate) fn settings(runs: &[Run]) -> Option<Table> {
    let all: Vec<_> = runs
        .iter()
        .flat_map(|run| &run.manifest)
        .flat_map(|manifest| &manifest.backends)
        .collect();
    all.iter()
        .find(|facts| !facts.settings.is_empty() || !facts.reported.is_empty())?;
    let columns: Vec<_> = all.iter().map(|facts| described(facts)).collect();
    let labels: IndexSet<&String> = columns.iter().flat_map(IndexMap::keys).collect();
    let row = |label: &String| Row {
        label: label.clone(),
        cells: columns
            .iter()
            .map(|column| Value::or_dash(column.get(label).cloned()))
            .collect(),
    };

    Some(Table::new(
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
        ("context", facts.context.map(|tokens| count(tokens.into()))),
    ];
    let told = facts.reported.iter().map(|(name, value)| {
        let text = value.as_str().map(str::to_owned);
        let text = text.or(value.as_u64().map(count));
        (name.clone(), text.unwrap_or(value.to_string()))
    });

    let varied = facts.settings.iter();
    let varied = varied.map(|(name, value)| (format!("{{{name}}}"), setting_text(value)));
    known
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .chain(told)
        .chain(varied)
        .collect()
}

fn setting_text(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.clone(),
        toml::Value::Array(words) if words.is_empty() => "left out".to_owned(),
        toml::Value::Array(words) => words.iter().map(setting_text).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// The greatest gain first. `None` unless the tune screened its settings.
pub(crate) fn effects(tuning: &Tuning) -> Option<Table> {
    let first = tuning.effects.first()?;
    let has_one_backend = tuning.effects.iter().all(|it| it.backend == first.backend);
    let mut effects: Vec<&Effect> = tuning.effects.iter().collect();
    effects.sort_by(|first, second| second.ratio.total_cmp(&first.ratio));

    let row = |effect: &Effect| {
        let finding = match effect {
            _ if effect.helps() => "helps",
            _ if effect.hurts() => "hurts",
            _ if effect.is_negligible() => "no matter",
            _ => "too noisy to tell",
        };
        let worth = ratio_with_interval(effect.ratio, effect.interval);
        let owner = (!has_one_backend).then(|| format!("{}: ", effect.backend));
        let cells = [
            setting_text(&effect.value),
            setting_text(&effect.baseline_value),
            worth,
            finding.to_owned(),
        ];
        Row {
            label: owner.unwrap_or_default() + &effect.setting,
            cells: cells.map(Value::text).into(),
        }
    };
    let headings = ["value", "against", "worth", "finding"].map(str::to_owned);
    let mut table = Table::new(
        "setting",
        headings.into(),
        effects.into_iter().map(row).collect(),
    );
    table.notes.push(format!(
        "Each worth is in {}, and above 1 is better. It comes from the short trials, and assumes that the \
         settings' effects multiply. The 95% intervals hold for all of a backend's settings at once.",
        tuning.objective
    ));
    Some(table)
}

/// The one that is kept comes first, and then the best.
pub(crate) fn candidates(tuning: &Tuning) -> Table {
    let mut results: Vec<_> = tuning.candidates.iter().collect();
    results.sort_by(|first, second| {
        let by_score = second
            .trial_score
            .unwrap_or(0.0)
            .total_cmp(&first.trial_score.unwrap_or(0.0));
        let by_score = if tuning.lower_is_better {
            by_score.reverse()
        } else {
            by_score
        };
        first.status.cmp(&second.status).then(by_score)
    });
    let is_kept = |name: &String| tuning.best.as_ref() == Some(name);
    results.sort_by_key(|result| !is_kept(&result.candidate.name));

    let title = format!("candidate, by {}", tuning.objective);
    let headings = ["outcome", "short trials", "final rounds"].map(str::to_owned);
    let mut table = Table::new(&title, headings.into(), Vec::new());
    for result in results {
        let name = &result.candidate.name;
        let is_winner = result.status == CandidateStatus::Winner;
        let word = if is_kept(name) && !is_winner {
            "kept".to_owned()
        } else {
            keyword(result.status).replace('-', " ")
        };
        let status = Value {
            is_winner,
            is_failure: result.why.is_some(),
            ..Value::text(word)
        };
        let score = |score: Option<f64>| Value::or_dash(score.map(number));
        let cells = vec![status, score(result.trial_score), score(result.final_score)];
        table.rows.push(Row {
            label: name.clone(),
            cells,
        });
        table.notes.extend(result.why.as_ref().map(|why| {
            if why.starts_with(name) {
                why.clone()
            } else {
                format!("{name}: {why}")
            }
        }));
    }
    table
}
