//! What a report leads with: who wins, by how much, with which answers, at what cost, and whether to believe it.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::answers;
use super::grid::{Grid, Row, Value, money};
use crate::analysis::{Capacity, Ranking, Run, Summary, Warning};
use crate::fidelity::Grade;
use crate::metric::{Count, Metric, Prominence};
use crate::profile::{Step, users};

#[derive(Serialize)]
pub(super) struct Glance {
    /// A tune's conclusion.
    pub(super) conclusion: Option<String>,
    /// A row for each load, and a column for each leading metric.
    pub(super) winners: Option<Grid>,
    /// Labelled sentences.
    pub(super) lines: Vec<(&'static str, String)>,
}

/// The warnings of one kind that say the same thing.
#[derive(Serialize)]
pub(super) struct Caution {
    pub(super) kind: String,
    pub(super) message: String,
    pub(super) withholds_verdict: bool,
}

pub(super) fn glance(runs: &[Run], summary: &Summary) -> Glance {
    let leading = Vec::from_iter(
        summary
            .rankings
            .iter()
            .filter(|ranking| is_leading(ranking.metric)),
    );
    let lines = [
        ("Left out", left_out(&leading, summary)),
        ("Answers", grades(summary)),
        ("Capacity", sentences(summary.capacity.iter().map(capacity))),
        ("Cost", cheapest(summary)),
        ("Setup", sentences(runs.iter().flat_map(too_few_slots))),
        (
            "Trust",
            trust(summary).filter(|_| !summary.results.is_empty()),
        ),
    ];
    Glance {
        conclusion: summary.tune.as_ref().map(|tune| tune.sentence.clone()),
        winners: winners(&leading, summary).filter(|_| summary.tune.is_none()),
        lines: lines
            .into_iter()
            .filter_map(|(label, text)| Some((label, text?)))
            .collect(),
    }
}

fn is_leading(metric: Metric) -> bool {
    metric.prominence == Prominence::Headline
        || [Count::GoodRequests, Count::Inputs]
            .map(Metric::per_second)
            .contains(&metric)
}

fn sentences(each: impl Iterator<Item = String>) -> Option<String> {
    Some(Vec::from_iter(each).join(" ")).filter(|text| !text.is_empty())
}

fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(names.into_iter().map(String::as_str)).join(", ")
}

fn winners(rankings: &[&Ranking], summary: &Summary) -> Option<Grid> {
    let metrics = Vec::from_iter(
        Metric::ALL
            .iter()
            .filter(|&&metric| rankings.iter().any(|it| it.metric == metric)),
    );
    let cell = |load: Step, metric: Metric| {
        let plain = |text: String| Value {
            text,
            ..Value::default()
        };
        let Some(ranking) = rankings
            .iter()
            .find(|it| it.load == load && it.metric == metric)
        else {
            return plain("–".to_owned());
        };
        match (&ranking.winner, &ranking.order[..]) {
            (Some(winner), _) => Value {
                is_winner: !summary.is_far(winner),
                ratio: ranking.ratio.map(|ratio| {
                    format!(
                        "{ratio:.2}×{}",
                        if summary.is_far(winner) {
                            ", far answers"
                        } else {
                            ""
                        }
                    )
                }),
                ..plain(winner.clone())
            },
            (_, []) => plain("no verdict".to_owned()),
            (_, [only]) => plain(format!("only {only}")),
            _ if ranking.interval.is_none() => plain("no verdict".to_owned()),
            (_, order) if ranking.tied.len() + 1 == order.len() && ranking.left_out.is_empty() => {
                plain("tie".to_owned())
            }
            (_, [first, ..]) => plain(format!(
                "tie: {}",
                list([first].into_iter().chain(&ranking.tied))
            )),
        }
    };
    let ranked = summary
        .loads()
        .into_iter()
        .filter(|&load| rankings.iter().any(|it| it.load == load));
    let row = |load: Step| Row {
        label: load.to_string(),
        cells: metrics.iter().map(|&&metric| cell(load, metric)).collect(),
    };
    let headings = metrics
        .iter()
        .map(|metric| metric.label.to_owned())
        .collect();
    (!rankings.is_empty()).then(|| {
        Grid::new(
            "winner, against the next best",
            headings,
            ranked.map(row).collect(),
        )
    })
}

fn left_out(rankings: &[&Ranking], summary: &Summary) -> Option<String> {
    let mut loads = IndexMap::<_, IndexSet<String>>::new();
    for (ranking, absent) in rankings
        .iter()
        .flat_map(|ranking| ranking.left_out.iter().map(move |it| (ranking, it)))
    {
        let figures = summary
            .results
            .iter()
            .find(|it| it.backend == absent.backend && it.load == ranking.load);
        let why = match figures.filter(|it| it.failed > 0) {
            Some(figures) => format!(
                "{} of its {} requests failed",
                figures.failed, figures.requests
            ),
            None => absent.why.to_owned(),
        };
        loads
            .entry((&absent.backend, why))
            .or_default()
            .insert(ranking.load.to_string());
    }
    sentences(
        loads
            .iter()
            .map(|((backend, why), loads)| format!("{backend} at {}: {why}.", list(loads))),
    )
}

fn grades(summary: &Summary) -> Option<String> {
    let is_shown = |name: &String| {
        summary.results.is_empty()
            || summary
                .results
                .iter()
                .any(|figures| figures.backend == *name)
    };
    match Vec::from_iter(summary.fidelity.iter().filter(|it| is_shown(&it.backend)))[..] {
        [] => None,
        [only] => Some(answers::sentence(only)),
        ref all => {
            let of = |(grade, words)| {
                let names = list(
                    all.iter()
                        .filter(|it| it.overall.grade == grade)
                        .map(|it| &it.backend),
                );
                (!names.is_empty()).then(|| format!("{words} {}'s: {names}.", all[0].baseline))
            };
            let grades = [
                (Grade::Same, "The same as"),
                (Grade::Close, "Close to"),
                (Grade::Far, "Far from"),
                (Grade::Unknown, "Not known to be"),
            ];
            sentences(grades.into_iter().filter_map(of))
        }
    }
}

fn capacity(capacity: &Capacity) -> String {
    let Capacity {
        backend, failed_at, ..
    } = capacity;
    let (unit, heaviest, lightest) = match capacity.counts_users {
        true => ("users", "the most tried", "the fewest tried"),
        false => (
            "requests/s",
            "the highest rate tried",
            "the lowest rate tried",
        ),
    };
    let subject = capacity.shape.map_or(backend.clone(), |shape| {
        format!("At {} tokens, {backend}", String::from(shape))
    });
    let cost = capacity
        .cost_per_million_output_tokens
        .map_or(String::new(), |cost| {
            format!(", at {} per million output tokens", money(cost))
        });
    match (capacity.rate, capacity.users, failed_at) {
        (Some(rate), _, Some(failed)) => {
            format!(
                "{subject} meets the SLOs up to {rate} {unit}{cost}, and misses them at {failed}."
            )
        }
        (Some(rate), _, None) => {
            format!("{subject} meets the SLOs at {rate} {unit}, {heaviest}{cost}.")
        }
        (_, Some(users), Some(failed)) => {
            format!(
                "{subject} carries {users} {unit} within the SLO{cost}, and misses it at {failed}."
            )
        }
        (_, Some(users), None) => {
            format!("{subject} carries {users} {unit} within the SLO, {heaviest}{cost}.")
        }
        _ => format!(
            "{subject} misses the SLOs at {} {unit}, {lightest}.",
            failed_at.unwrap_or_default()
        ),
    }
}

/// Each backend at its cheapest load, among those where its work was sound and within any SLO.
fn cheapest(summary: &Summary) -> Option<String> {
    let mut lowest = IndexMap::new();
    for figures in summary.results.iter().filter(|figures| figures.is_sound) {
        let costs = [
            ("output", figures.cost_per_million_output_tokens),
            ("input", figures.cost_per_million_prompt_tokens),
        ];
        let Some((kind, cost)) = costs
            .into_iter()
            .find_map(|(kind, cost)| Some((kind, cost?)))
        else {
            continue;
        };
        let best = lowest
            .entry((figures.load.shape.map(String::from), &figures.backend))
            .or_insert((cost, kind, figures.load));
        if cost < best.0 {
            *best = (cost, kind, figures.load);
        }
    }
    lowest.sort_by(|a, x, b, y| a.0.cmp(&b.0).then(x.0.total_cmp(&y.0)));
    let each = lowest
        .iter()
        .map(|((_, backend), (cost, _, load))| format!("{backend} {} ({load})", money(*cost)));
    Some(format!(
        "Per million {} tokens: {}.",
        lowest.first()?.1.1,
        Vec::from_iter(each).join("; ")
    ))
}

fn too_few_slots(run: &Run) -> impl Iterator<Item = String> {
    run.backend_names().into_iter().filter_map(|name| {
        let slots = run.facts(&name)?.reported.get("slots")?.as_u64()?;
        let most = run
            .cells
            .iter()
            .filter(|cell| cell.backend == name)
            .filter_map(|cell| users(&cell.load))
            .max()?;
        (most as u64 > slots && run.manifest.as_ref()?.profile.workload.think_time.is_zero()).then(
            || {
                format!(
                    "{name} has {slots} slots under {most} users, so the rest wait in its queue."
                )
            },
        )
    })
}

fn trust(summary: &Summary) -> Option<String> {
    let cautions = cautions(&summary.warnings);
    let kinds = |withholds| {
        list(
            cautions
                .iter()
                .filter(|it| it.withholds_verdict == withholds)
                .map(|it| &it.kind)
                .collect::<IndexSet<_>>(),
        )
    };
    Some(match (kinds(true), kinds(false)) {
        (grave, _) if !grave.is_empty() => {
            format!("Some verdicts are withheld: see the warnings on {grave}.")
        }
        (_, mild) if !mild.is_empty() => {
            format!("No warning withholds a leading verdict; see those on {mild}.")
        }
        _ => "The audit found no failures, and no sign of unequal work.".to_owned(),
    })
}

/// Each said once for all the backends and loads that it holds for, and those that withhold a verdict first.
pub(super) fn cautions(warnings: &[Warning]) -> Vec<Caution> {
    let mut groups = IndexMap::<_, IndexMap<&String, IndexSet<String>>>::new();
    for warning in warnings {
        let (backend, load) = (
            warning.backend.as_ref(),
            warning.load.map(|load| load.to_string()),
        );
        let opening = backend.map(|name| {
            load.as_ref()
                .map_or(format!("{name}: "), |load| format!("{name} ({load}): "))
        });
        let rest = opening.and_then(|opening| warning.message.strip_prefix(&opening));
        let group = groups
            .entry((
                !warning.withholds_verdict,
                warning.kind,
                rest.unwrap_or(&warning.message),
            ))
            .or_default();
        backend
            .filter(|_| rest.is_some())
            .into_iter()
            .for_each(|name| group.entry(name).or_default().extend(load.clone()));
    }
    groups.sort_by_cached_key(|&(is_mild, kind, _), _| (is_mild, kind as u8));
    let caution = |((is_mild, kind, text), backends): (
        (bool, _, &str),
        IndexMap<&String, IndexSet<String>>,
    )| {
        let mut by_loads = IndexMap::<_, Vec<_>>::new();
        backends
            .iter()
            .for_each(|(name, loads)| by_loads.entry(list(loads)).or_default().push(*name));
        let subject = |(loads, names): (String, Vec<&String>)| {
            if loads.is_empty() {
                list(names)
            } else {
                format!("{} ({loads})", list(names))
            }
        };
        let subjects = Vec::from_iter(by_loads.into_iter().map(subject)).join("; ");
        let message = if subjects.is_empty() {
            text.to_owned()
        } else {
            format!("{subjects}: {text}")
        };
        Caution {
            kind: serde_json::json!(kind)
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            message,
            withholds_verdict: !is_mild,
        }
    };
    groups.into_iter().map(caution).collect()
}
