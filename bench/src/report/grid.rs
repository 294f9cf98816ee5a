//! The side-by-side table and the sentences under it, as plain text that any form can lay out.

use crate::analysis::{Comparison, Figures, GateOutcome, Run, Summary, Verdict};
use crate::fidelity::Fidelity;
use crate::metric::{Count, Metric, Prominence};
use crate::profile::Step;
use crate::store::CacheUse;

/// A table, most often one load's with a column per backend.
#[derive(serde::Serialize)]
pub(super) struct Grid {
    pub(super) title: String,
    pub(super) columns: Vec<String>,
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
    /// Not to be taken at face value.
    pub(super) is_failure: bool,
}

pub(super) const MARKS: &str =
    "★ marks a clear winner, and ✗ a figure that the audit left out of the ranking.";
pub(super) const TERMS: &str = "TTFT is the time to the first token, ITL the gap between tokens, and TPOT a request's mean time \
    per later token. p50 is the median.";
pub(super) const RATIOS: &str = "Ratios in the tables are to the first sound backend, with their 95% intervals. A request is \
    exact if its prompt and output had just the lengths asked for.";

impl Grid {
    pub(super) fn new(title: &str, columns: Vec<String>, rows: Vec<Row>) -> Self {
        Self {
            title: title.to_owned(),
            columns,
            rows,
            headlines: Vec::new(),
            sentences: Vec::new(),
            notes: Vec::new(),
        }
    }
}

impl Value {
    pub(super) fn plain(text: Option<String>) -> Self {
        Self {
            text: text.unwrap_or("–".to_owned()),
            ..Self::default()
        }
    }
}

pub(super) fn grids(summary: &Summary) -> Vec<Grid> {
    summary
        .loads()
        .into_iter()
        .map(|load| grid(summary, load))
        .collect()
}

fn grid(summary: &Summary, load: Step) -> Grid {
    let columns: Vec<&Figures> = summary
        .results
        .iter()
        .filter(|figures| figures.load == load)
        .collect();
    let comparisons: Vec<&Comparison> = summary
        .comparisons
        .iter()
        .filter(|comparison| comparison.load == load)
        .collect();
    let plain = |label: &str, text: &dyn Fn(&Figures) -> Option<String>| {
        let texts: Vec<Option<String>> = columns.iter().map(|figures| text(figures)).collect();
        let cells = texts.iter().cloned().map(Value::plain);
        texts.iter().any(Option::is_some).then(|| Row {
            label: label.to_owned(),
            cells: cells.collect(),
        })
    };
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let mut rows: Vec<Row> = Metric::at_least(Prominence::Shown)
        .filter_map(|metric| metric_row(metric, &columns, &comparisons, summary))
        .collect();
    let has_inputs = columns
        .iter()
        .any(|figures| figures.get(Metric::per_second(Count::Inputs)).is_some());
    let others = [
        plain(
            if has_inputs {
                "input tokens/s"
            } else {
                "prompt tokens/s"
            },
            &|figures| {
                figures
                    .get(Metric::per_second(Count::PromptTokens))
                    .map(number)
            },
        ),
        plain("tokens/s per user", &|figures| {
            figures.output_tokens_per_s_per_user.map(number)
        }),
        plain("offered, requests/s", &|figures| {
            figures.offered_per_s.map(number)
        }),
        plain("in flight, mean", &|figures| {
            figures
                .in_flight_mean
                .filter(|_| load.concurrency != Some(1))
                .map(number)
        }),
        plain("drafts accepted", &|figures| {
            figures.speculative_acceptance.map(percent)
        }),
        plain("within SLOs", &|figures| {
            figures.slo_attainment.map(percent)
        }),
        plain("prompt cached", &|figures| {
            let share = figures.cached_tokens? as f64
                / figures.prompt_tokens.filter(|&tokens| tokens > 0)? as f64;
            Some(percent(share)).filter(|_| {
                columns.iter().any(|figures| {
                    figures.cached_tokens.unwrap_or(0) * 100 > figures.prompt_tokens.unwrap_or(0)
                })
            })
        }),
        plain("per million output tokens", &|figures| {
            figures.cost_per_million_output_tokens.map(money)
        }),
        plain("per million input tokens", &|figures| {
            figures.cost_per_million_prompt_tokens.map(money)
        }),
        plain("joules per output token", &|figures| {
            figures.joules_per_output_token.map(number)
        }),
        plain("power, W", &|figures| {
            figures.resources.power_watts.map(number)
        }),
        plain("CPU, cores", &|figures| {
            figures.resources.cpu_cores.map(number)
        }),
        plain("peak memory, MiB", &|figures| {
            figures.resources.peak_memory_mib.map(number)
        }),
        plain("time to ready, s", &|figures| {
            figures.resources.ready_s.map(number)
        }),
        plain("engine queue, peak", &|figures| {
            figures.engine?.waiting_max.map(|peak| format!("{peak:.0}"))
        }),
        plain("engine KV use, peak", &|figures| {
            figures.engine?.kv_use_max.map(percent)
        }),
        plain(
            if load == Step::default() {
                "requests"
            } else {
                "exact / requests"
            },
            &|figures| {
                Some(if load == Step::default() {
                    figures.requests.to_string()
                } else {
                    format!("{} / {}", figures.exact, figures.requests)
                })
            },
        ),
        plain("cancelled", &|figures| {
            (figures.cancelled > 0).then(|| figures.cancelled.to_string())
        }),
    ];
    rows.extend(others.into_iter().flatten());
    let failed = |figures: &&Figures| match figures.failed {
        0 => Value::plain(Some("0".to_owned())),
        count => Value {
            is_failure: true,
            ..Value::plain(Some(format!("{count} of {}", figures.requests)))
        },
    };
    let place = if columns.iter().any(|figures| figures.failed > 0) {
        0
    } else {
        rows.len()
    };
    rows.insert(
        place,
        Row {
            label: "failed".to_owned(),
            cells: columns.iter().map(failed).collect(),
        },
    );

    let leading: Vec<&Comparison> = comparisons
        .iter()
        .copied()
        .filter(|comparison| comparison.metric.prominence == Prominence::Headline)
        .collect();
    let headlines = leading
        .chunk_by(|a, b| (&a.backend, &a.baseline) == (&b.backend, &b.baseline))
        // With more, the table of winners says it in fewer words.
        .filter(|_| columns.len() <= 2 || summary.rankings.is_empty())
        .map(|verdicts| headline(verdicts, summary))
        .collect();
    let sentences = leading
        .iter()
        .filter(|it| it.verdict != Verdict::NotComparable)
        .map(|it| it.sentence.clone())
        .collect();
    let names = columns
        .iter()
        .map(|figures| figures.backend.clone())
        .collect();
    Grid {
        headlines,
        sentences,
        ..Grid::new(&load.to_string(), names, rows)
    }
}

/// One backend's verdicts against the baseline, in one sentence.
fn headline(verdicts: &[&Comparison], summary: &Summary) -> String {
    let first = verdicts[0];
    if verdicts
        .iter()
        .all(|it| it.verdict == Verdict::NotComparable)
    {
        return first
            .sentence
            .replacen(&format!(" on {}:", first.metric.label), ":", 1);
    }
    let clauses = [
        (Verdict::Better, "is better on"),
        (Verdict::Worse, "is worse on"),
        (Verdict::NoDifference, "shows no difference on"),
    ];
    let has_gain = verdicts.iter().any(|it| it.verdict == Verdict::Better);
    let price = summary
        .fidelity_of(&first.backend)
        .filter(|_| has_gain)
        .and_then(Fidelity::price);
    let clauses = clauses.into_iter().filter_map(|(verdict, words)| {
        let named = verdicts
            .iter()
            .filter(|it| it.verdict == verdict)
            .map(|it| match it.ratio {
                Some(ratio) if verdict != Verdict::NoDifference => {
                    format!("{} ({ratio:.2}×)", it.metric.label)
                }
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
        .filter(|comparison| {
            comparison.metric == metric && comparison.verdict != Verdict::NotComparable
        })
        .collect();
    let ranking = summary
        .rankings
        .iter()
        .find(|it| it.metric == metric && it.load == columns[0].load);
    let winner = ranking
        .map_or_else(|| of_mirror(&judged), |ranking| ranking.winner.as_ref())
        .filter(|name| !summary.is_far(name));
    let cells = columns.iter().map(|figures| Value {
        text: figures.get(metric).map_or("–".to_owned(), number),
        ratio: judged
            .iter()
            .find(|comparison| comparison.backend == figures.backend)
            .and_then(|comparison| {
                let [low, high] = comparison.interval?;
                Some(format!("{:.2}× [{low:.2}, {high:.2}]", comparison.ratio?))
            }),
        is_winner: winner == Some(&figures.backend),
        is_failure: ranking.is_some_and(|ranking| {
            ranking
                .left_out
                .iter()
                .any(|it| it.backend == figures.backend)
        }),
    });
    Some(Row {
        label: metric.heading(),
        cells: cells.collect(),
    })
}

/// Live traffic has no ranking, only a verdict on its mirror.
fn of_mirror<'a>(judged: &[&'a Comparison]) -> Option<&'a String> {
    match judged {
        [only] if only.verdict == Verdict::Better => Some(&only.backend),
        [only] if only.verdict == Verdict::Worse => Some(&only.baseline),
        _ => None,
    }
}

/// What holds for the report as a whole, beside its warnings.
pub(super) fn closing_notes(runs: &[Run], summary: &Summary) -> Vec<String> {
    let skipped = (summary.skipped_rows > 0).then(|| {
        format!(
            "{} rows were too long for the model, and were skipped for every backend.",
            summary.skipped_rows
        )
    });
    let caches = runs
        .iter()
        .filter_map(|run| cache_note(run.manifest.as_ref()?.cache_use?))
        .map(str::to_owned);
    skipped
        .into_iter()
        .chain(caches.collect::<indexmap::IndexSet<_>>())
        .collect()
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
    let Some(gate) = &summary.gate else {
        return Vec::new();
    };
    let word = |outcome| ["pass", "inconclusive", "FAIL"][outcome as usize];
    let is_lenient = gate.outcome == GateOutcome::Inconclusive;
    let heading = format!(
        "Gate: {}{}",
        word(gate.outcome),
        if is_lenient {
            ", which fails only with --strict"
        } else {
            ""
        }
    );
    let checks = gate
        .checks
        .iter()
        .map(|check| format!("{}: {}.", word(check.outcome), check.sentence));
    [heading].into_iter().chain(checks).collect()
}

/// Three significant digits, and all of a whole number's.
pub(super) fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .take_while(|&&bound| value < bound)
        .count();
    format!("{value:.decimals$}")
}

/// To the cent, or to two digits where that is finer.
pub(super) fn money(amount: f64) -> String {
    let decimals = if amount > 0.0 {
        (1.0 - amount.log10().floor()).max(2.0) as usize
    } else {
        2
    };
    format!("${amount:.decimals$}")
}
