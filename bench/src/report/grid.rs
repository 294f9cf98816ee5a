//! The side-by-side table and the sentences under it, as plain text that any form can lay out.

use paceline_protocol::Load;

use crate::analysis::{Comparison, Figures, GateOutcome, Run, Summary, Verdict};
use crate::fidelity::{Fidelity, Grade};
use crate::metric::{Better, Count, Metric, Prominence};
use crate::store::CacheUse;

/// One load's table: a column per backend.
#[derive(serde::Serialize)]
pub(super) struct Grid {
    pub(super) load: String,
    pub(super) backends: Vec<String>,
    pub(super) rows: Vec<Row>,
    /// One per backend but the baseline.
    pub(super) headlines: Vec<String>,
    /// One per headline verdict, with its evidence.
    pub(super) sentences: Vec<String>,
    pub(super) notes: Vec<String>,
}

#[derive(serde::Serialize)]
pub(super) struct Row {
    pub(super) label: String,
    pub(super) cells: Vec<Value>,
}

#[derive(Default, serde::Serialize)]
pub(super) struct Value {
    pub(super) text: String,
    /// The ratio to the baseline and its interval, unless the verdict is withheld.
    pub(super) ratio: Option<String>,
    pub(super) is_winner: bool,
}

pub(super) fn grids(summary: &Summary) -> Vec<Grid> {
    loads(summary).into_iter().map(|load| grid(summary, load)).collect()
}

pub(super) fn loads(summary: &Summary) -> Vec<Load> {
    let mut loads: Vec<Load> = Vec::new();
    for figures in &summary.results {
        if !loads.contains(&figures.load) {
            loads.push(figures.load);
        }
    }
    loads
}

fn grid(summary: &Summary, load: Load) -> Grid {
    let columns: Vec<&Figures> = summary.results.iter().filter(|figures| figures.load == load).collect();
    let comparisons: Vec<&Comparison> =
        summary.comparisons.iter().filter(|comparison| comparison.load == load).collect();
    let plain = |label: &str, text: &dyn Fn(&Figures) -> Option<String>| {
        let texts: Vec<Option<String>> = columns.iter().map(|figures| text(figures)).collect();
        let cells = texts
            .iter()
            .map(|text| Value { text: text.clone().unwrap_or("–".to_owned()), ..Value::default() });
        texts.iter().any(Option::is_some).then(|| Row { label: label.to_owned(), cells: cells.collect() })
    };
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let mut rows: Vec<Row> = Metric::at_least(Prominence::Shown)
        .filter_map(|metric| metric_row(metric, &columns, &comparisons, summary))
        .collect();
    let has_inputs = columns.iter().any(|figures| figures.get(Metric::per_second(Count::Inputs)).is_some());
    let others = [
        plain(if has_inputs { "input tokens/s" } else { "prompt tokens/s" }, &|figures| {
            figures.get(Metric::per_second(Count::PromptTokens)).map(number)
        }),
        plain("tokens/s per user", &|figures| figures.output_tokens_per_s_per_user.map(number)),
        plain("offered, requests/s", &|figures| figures.offered_per_s.map(number)),
        plain("in flight, mean", &|figures| {
            figures.in_flight_mean.filter(|_| load.concurrency != Some(1)).map(number)
        }),
        plain("drafts accepted", &|figures| figures.speculative_acceptance.map(percent)),
        plain("within SLOs", &|figures| figures.slo_attainment.map(percent)),
        plain("prompt cached", &|figures| {
            let share =
                figures.cached_tokens? as f64 / figures.prompt_tokens.filter(|&tokens| tokens > 0)? as f64;
            Some(percent(share)).filter(|_| {
                columns.iter().any(|figures| {
                    figures.cached_tokens.unwrap_or(0) * 100 > figures.prompt_tokens.unwrap_or(0)
                })
            })
        }),
        plain("engine queue, peak", &|figures| figures.engine?.waiting_max.map(|peak| format!("{peak:.0}"))),
        plain("engine KV use, peak", &|figures| figures.engine?.kv_use_max.map(percent)),
        plain(if load == Load::default() { "requests" } else { "exact / requests" }, &|figures| {
            Some(if load == Load::default() {
                figures.requests.to_string()
            } else {
                format!("{} / {}", figures.exact, figures.requests)
            })
        }),
        plain("failed", &|figures| Some(figures.failed.to_string())),
        plain("cancelled", &|figures| (figures.cancelled > 0).then(|| figures.cancelled.to_string())),
    ];
    rows.extend(others.into_iter().flatten());

    let leading: Vec<&Comparison> = comparisons
        .iter()
        .copied()
        .filter(|comparison| comparison.metric.prominence == Prominence::Headline)
        .collect();
    let headlines = leading
        .chunk_by(|a, b| (&a.backend, &a.baseline) == (&b.backend, &b.baseline))
        .map(|verdicts| headline(verdicts, summary))
        .collect();
    let sentences = leading
        .iter()
        .filter(|it| it.verdict != Verdict::NotComparable)
        .map(|it| it.sentence.clone())
        .collect();
    Grid {
        load: load.to_string(),
        backends: columns.iter().map(|figures| figures.backend.clone()).collect(),
        rows,
        headlines,
        sentences,
        notes: Vec::new(),
    }
}

/// One backend's verdicts against the baseline, in one sentence.
fn headline(verdicts: &[&Comparison], summary: &Summary) -> String {
    let first = verdicts[0];
    if verdicts.iter().all(|it| it.verdict == Verdict::NotComparable) {
        return first.sentence.replacen(&format!(" on {}:", first.metric.label), ":", 1);
    }
    let clauses = [
        (Verdict::Better, "is better on"),
        (Verdict::Worse, "is worse on"),
        (Verdict::NoDifference, "shows no difference on"),
    ];
    let has_gain = verdicts.iter().any(|it| it.verdict == Verdict::Better);
    let price = summary.fidelity_of(&first.backend).filter(|_| has_gain).and_then(Fidelity::price);
    let clauses = clauses.into_iter().filter_map(|(verdict, words)| {
        let named = verdicts.iter().filter(|it| it.verdict == verdict).map(|it| match it.ratio {
            Some(ratio) if verdict != Verdict::NoDifference => format!("{} ({ratio:.2}×)", it.metric.label),
            _ => it.metric.label.to_owned(),
        });
        Some(named.collect::<Vec<_>>().join(", "))
            .filter(|list| !list.is_empty())
            .map(|list| format!("{words} {list}"))
    });
    format!(
        "Against {} ({}), {} {}{}.",
        first.baseline,
        first.load,
        first.backend,
        clauses.collect::<Vec<_>>().join("; "),
        price.map_or(String::new(), |price| format!("; but {price}"))
    )
}

fn metric_row(
    metric: Metric,
    columns: &[&Figures],
    comparisons: &[&Comparison],
    summary: &Summary,
) -> Option<Row> {
    columns.iter().find_map(|figures| figures.get(metric))?;
    let judged: Vec<&Comparison> = comparisons
        .iter()
        .copied()
        .filter(|comparison| comparison.metric == metric && comparison.verdict != Verdict::NotComparable)
        .collect();
    let winner = winner(&judged, metric)
        .filter(|name| summary.fidelity_of(name).is_none_or(|it| it.overall.grade != Grade::Far));
    let cells = columns.iter().map(|figures| Value {
        text: figures.get(metric).map_or("–".to_owned(), number),
        ratio: judged.iter().find(|comparison| comparison.backend == figures.backend).and_then(
            |comparison| {
                let [low, high] = comparison.interval?;
                Some(format!("{:.2}× [{low:.2}, {high:.2}]", comparison.ratio?))
            },
        ),
        is_winner: winner == Some(&figures.backend),
    });
    let unit = if metric.unit == "ms" { ", ms" } else { "" };
    Some(Row { label: format!("{}{unit}", metric.label), cells: cells.collect() })
}

/// The baseline if it beats all the others; or one that beats it, with an interval clear of the rest.
fn winner<'a>(judged: &[&'a Comparison], metric: Metric) -> Option<&'a String> {
    if judged.iter().all(|comparison| comparison.verdict == Verdict::Worse) {
        return judged.first().map(|comparison| &comparison.baseline);
    }
    let beats = |a: &Comparison, b: &Comparison| {
        a.interval
            .zip(b.interval)
            .is_some_and(|(a, b)| if metric.better == Better::Higher { a[0] > b[1] } else { a[1] < b[0] })
    };
    let is_best = |candidate: &&&Comparison| {
        candidate.verdict == Verdict::Better
            && judged.iter().all(|other| other.backend == candidate.backend || beats(candidate, other))
    };
    judged.iter().find(is_best).map(|comparison| &comparison.backend)
}

/// What holds for the report as a whole, beside its warnings.
pub(super) fn closing_notes(runs: &[Run], summary: &Summary) -> Vec<String> {
    let capacities = summary.capacity.iter().map(|capacity| match (capacity.rate, capacity.failed_at) {
        (Some(rate), Some(failed)) => format!(
            "{} meets the SLOs up to {rate} requests/s, and misses them at {failed}.",
            capacity.backend
        ),
        (Some(rate), None) => {
            format!("{} meets the SLOs at {rate} requests/s, the highest rate tried.", capacity.backend)
        }
        (None, failed) => format!(
            "{} misses the SLOs at {} requests/s, the lowest rate tried.",
            capacity.backend,
            failed.unwrap_or_default()
        ),
    });
    let skipped = (summary.skipped_rows > 0).then(|| {
        format!(
            "{} rows were too long for the model, and were skipped for every backend.",
            summary.skipped_rows
        )
    });
    let caches =
        runs.iter().filter_map(|run| cache_note(run.manifest.as_ref()?.cache_use?)).map(str::to_owned);
    capacities.chain(skipped).chain(caches.collect::<indexmap::IndexSet<_>>()).collect()
}

fn cache_note(cache_use: CacheUse) -> Option<&'static str> {
    Some(match cache_use {
        CacheUse::Unneeded => return None,
        CacheUse::Off => {
            "The file's prompts share text, and `cache = false` kept the engines from reusing it."
        }
        CacheUse::WithinRounds => {
            "Prefix caches could reuse what the file's prompts share within a round, and not across rounds."
        }
        CacheUse::WithinMarkedRounds => {
            "Prefix caches could reuse what the file's prompts share within a round. An engine takes no cache \
             salt, so each round put a few digits of its own before every prompt; --cache sends them as written."
        }
        CacheUse::Untouched => {
            "Prefix caches were left alone, so a prompt that an engine had seen before cost it little."
        }
    })
}

/// The gate's outcome, and then each of its checks.
pub(super) fn gate_lines(summary: &Summary) -> Vec<String> {
    let Some(gate) = &summary.gate else { return Vec::new() };
    let word = |outcome| ["pass", "inconclusive", "FAIL"][outcome as usize];
    let is_lenient = gate.outcome == GateOutcome::Inconclusive;
    let heading = format!(
        "Gate: {}{}",
        word(gate.outcome),
        if is_lenient { ", which fails only with --strict" } else { "" }
    );
    let checks = gate.checks.iter().map(|check| format!("{}: {}.", word(check.outcome), check.sentence));
    [heading].into_iter().chain(checks).collect()
}

/// Three significant digits, and all of a whole number's.
pub(super) fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
