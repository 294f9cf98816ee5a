//! The answer that a report opens with, and the chart that shows it.

use indexmap::{IndexMap, IndexSet};
use paceline_analysis::{Comparison, Figures, Ranking, Run, Standing, Summary, Tuning};
use paceline_run::metric::{Better, Count, Latency, Metric, Prominence};
use paceline_run::profile::Step;

use super::figures;
use crate::layout::chart::{Bar, Bars};
use crate::layout::table::list;

pub(super) fn leading_rankings(summary: &Summary) -> Vec<&Ranking> {
    let is_leading = |metric: Metric| {
        metric.prominence == Prominence::Headline
            || metric.counts(Count::GoodRequests)
            || metric.counts(Count::Inputs)
            || metric == Metric::median(Latency::Session)
    };
    let rankings = summary.rankings.iter();
    rankings
        .filter(|ranking| is_leading(ranking.metric))
        .collect()
}

/// Those of the heaviest load at which any backend is eligible.
fn deciding<'a>(leading: &[&'a Ranking]) -> Vec<&'a Ranking> {
    let last = leading.iter().rfind(|ranking| !ranking.order.is_empty());
    let is_at_that_load = |ranking: &&Ranking| last.is_some_and(|last| last.load == ranking.load);
    leading.iter().copied().filter(is_at_that_load).collect()
}

/// Empty where nothing was compared, or where a search has a capacity to tell instead.
pub(super) fn conclusions(runs: &[Run], summary: &Summary) -> Vec<String> {
    if let Some(tune) = &summary.tune {
        return vec![tune.sentence.clone()];
    }
    let changes = changes_between_runs(runs, summary);
    let leading = leading_rankings(summary);
    if !changes.is_empty() || leading.is_empty() || runs.iter().any(Run::is_search) {
        return changes;
    }

    let deciding = deciding(&leading);
    if deciding.is_empty() {
        return vec!["No backend is eligible to win, at any load.".to_owned()];
    }
    let mut text = format!("At {}, {}.", deciding[0].load, outcome(&deciding));
    if has_other_winners(&leading, &deciding) {
        text += " Other loads have other winners.";
    }
    vec![text]
}

/// Each backend against itself in an earlier run, at the heaviest load at which it has a verdict.
fn changes_between_runs(runs: &[Run], summary: &Summary) -> Vec<String> {
    let own_name = |name: &String| runs.iter().find_map(|run| run.former_name(name));
    let is_with_itself = |comparison: &&Comparison| {
        let name = own_name(&comparison.backend);
        name.is_some() && name == own_name(&comparison.baseline)
    };

    let mut by_backend = IndexMap::<&String, Vec<&Comparison>>::new();
    for comparison in summary.comparisons.iter().filter(is_with_itself) {
        if comparison.metric.prominence == Prominence::Headline {
            let own = by_backend.entry(&comparison.backend).or_default();
            own.push(comparison);
        }
    }

    let sentence = |own: &Vec<&Comparison>| {
        let at_loads: Vec<_> = own.chunk_by(|a, b| a.load == b.load).collect();
        let has_verdict = |verdicts: &&&[&Comparison]| verdicts.iter().any(|it| it.has_verdict());
        let heaviest = at_loads.iter().rfind(has_verdict).unwrap_or(&at_loads[0]);
        let mut text = figures::headline(heaviest, summary);
        let differs = |verdicts: &&[&Comparison]| {
            let theirs = heaviest.iter().map(|it| it.verdict);
            !verdicts.iter().map(|it| it.verdict).eq(theirs)
        };
        if at_loads.iter().any(differs) {
            text += " Other loads have other verdicts.";
        }
        text
    };
    by_backend.values().map(sentence).collect()
}

/// `rankings` are all of one load.
fn outcome(rankings: &[&Ranking]) -> String {
    let eligible: IndexSet<&String> = rankings.iter().flat_map(|it| &it.order).collect();
    if eligible.len() == 1 {
        return format!("{} is the only backend that is eligible", eligible[0]);
    }

    let mut wins = IndexMap::<&String, Vec<&str>>::new();
    for ranking in rankings {
        if let Some(winner) = &ranking.winner {
            wins.entry(winner).or_default().push(ranking.metric.label);
        }
    }

    let has_left_out = rankings.iter().any(|ranking| !ranking.left_out.is_empty());
    let among = if has_left_out {
        "of the eligible backends, "
    } else {
        ""
    };
    let all_are = |standing| rankings.iter().all(|ranking| ranking.standing == standing);
    let finding = if !wins.is_empty() {
        let clause =
            |(winner, labels): (&&String, &Vec<&str>)| format!("{winner} wins on {}", list(labels));
        let clauses: Vec<String> = wins.iter().map(clause).collect();
        clauses.join("; ")
    } else if all_are(Standing::Unfair) {
        "there is no verdict, since the comparison was not fair".to_owned()
    } else {
        let best: IndexSet<&String> = rankings
            .iter()
            .flat_map(|ranking| ranking.order.first().into_iter().chain(&ranking.tied))
            .collect();
        let standing = if all_are(Standing::Equal) {
            "these are equally fast"
        } else {
            "none of these is shown to be the fastest"
        };
        format!("{standing}: {}", list(best))
    };
    format!("{among}{finding}")
}

fn has_other_winners(leading: &[&Ranking], deciding: &[&Ranking]) -> bool {
    let is_same_win = |ranking: &Ranking| {
        let mut same_metric = deciding.iter().filter(|it| it.metric == ranking.metric);
        same_metric.any(|it| it.order.first() == ranking.winner.as_ref())
    };
    let mut wins = leading.iter().filter(|ranking| ranking.winner.is_some());
    wins.any(|ranking| !is_same_win(ranking))
}

/// The figure that the answer rests on. `backends` are all of the report's, in the order of their colours.
pub(crate) fn bars(summary: &Summary, backends: &[String]) -> Option<Bars> {
    let mut bars = match &summary.tune {
        Some(tune) => final_scores(tune, summary)?,
        None => deciding_figure(summary)?,
    };
    for bar in &mut bars.bars {
        bar.position = backends.iter().position(|name| *name == bar.backend)?;
    }
    Some(bars)
}

fn deciding_figure(summary: &Summary) -> Option<Bars> {
    let leading = leading_rankings(summary);
    let deciding = deciding(&leading);
    // At a fixed rate, every backend that keeps up has the same throughput.
    let tells_most = |ranking: &&&Ranking| {
        let is_rate = ranking.metric.better == Better::Higher;
        let suits_load = is_rate == ranking.load.concurrency.is_some();
        (ranking.winner.is_some(), suits_load)
    };
    let ranking = deciding.iter().max_by_key(tells_most).or(leading.last())?;

    let left_out = ranking.left_out.iter().map(|absent| &absent.backend);
    let bar = |backend: &String| {
        let figures = summary.figures_of(backend, ranking.load)?;
        Some(Bar {
            is_ineligible: !ranking.order.contains(backend),
            ..bar_of(figures, figures.get(ranking.metric)?)
        })
    };
    let bars = ranking.order.iter().chain(left_out).filter_map(bar);
    let is_lower_better = ranking.metric.better == Better::Lower;
    let heading = ranking.metric.heading();
    Some(titled(
        &heading,
        ranking.load,
        is_lower_better,
        bars.collect(),
    ))
}

fn final_scores(tune: &Tuning, summary: &Summary) -> Option<Bars> {
    let load = tune.load?;
    let mut bars = Vec::new();
    for result in &tune.candidates {
        let figures = summary.figures_of(&result.candidate.name, load);
        if let Some((figures, score)) = figures.zip(result.final_score) {
            bars.push(bar_of(figures, score));
        }
    }
    bars.sort_by_key(|bar| (Some(&bar.backend) != tune.best.as_ref(), bar.is_ineligible));
    Some(titled(&tune.objective, load, tune.lower_is_better, bars))
}

fn bar_of(figures: &Figures, value: f64) -> Bar {
    Bar {
        backend: figures.backend.clone(),
        position: 0,
        value,
        is_ineligible: figures.ineligible.is_some(),
    }
}

fn titled(figure: &str, load: Step, is_lower_better: bool, bars: Vec<Bar>) -> Bars {
    let better = if is_lower_better { "less" } else { "more" };
    Bars {
        name: "lead".to_owned(),
        title: format!("{figure} at {load} ({better} is better)"),
        bars,
    }
}
