//! For each load, the backends' figures side by side, and the verdicts on them.

use paceline_analysis::{Comparison, EQUAL_WITHIN, Fidelity, Figures, Run, Summary, Verdict};
use paceline_run::metric::{Count, Latency, Metric, Prominence, Source};
use paceline_run::profile::Step;

use super::eligibility::why_not;
use crate::layout::table::{
    Row, Table, Value, count, list, money, number, paragraph, percent, ratio_with_interval,
};

const MARKS: &str = "★ marks a clear winner, and ✗ a backend that is not eligible to win.";
const TERMS: &str = "TTFT is the time to the first token, ITL the gap between tokens, and TPOT a \
    request's mean time for each token after the first. p50 is the median.";
const RATIOS: &str = "Ratios in the tables are to the first backend unless they name another, with their 95% \
    intervals.";
const EXACT: &str = "A request is exact if its prompt and output had just the lengths asked for.";

/// What the overview's marks and words mean.
pub(crate) fn terms(summary: &Summary) -> String {
    let has_marks =
        !summary.comparisons.is_empty() || summary.results.iter().any(|it| why_not(it).is_some());
    let parts = has_marks.then_some(MARKS).into_iter().chain([TERMS]);
    parts.collect::<Vec<_>>().join(" ")
}

/// The same for the tables. `None` where they have neither ratios nor lengths to be exact to.
pub(crate) fn table_terms(summary: &Summary) -> Option<String> {
    let has_ratios = !summary.comparisons.is_empty();
    let has_lengths = summary.loads().iter().any(|&load| load != Step::default());
    let parts = [has_ratios.then_some(RATIOS), has_lengths.then_some(EXACT)];
    paragraph(parts.into_iter().flatten().map(str::to_owned))
}

/// A row that has no verdict: its label, and how a backend's figures give its text.
type PlainRow = (&'static str, fn(&Figures) -> Option<String>);

const LOAD_ROWS: [PlainRow; 5] = [
    ("tokens/s per user", |figures| {
        figures.output_tokens_per_s_per_user.map(number)
    }),
    ("offered, requests/s", |figures| {
        figures.offered_per_s.map(number)
    }),
    ("in flight, mean", |figures| {
        figures
            .in_flight_mean
            .filter(|_| figures.load.concurrency != Some(1))
            .map(number)
    }),
    ("drafts accepted", |figures| {
        figures.speculative_acceptance.map(percent)
    }),
    ("within SLOs", |figures| figures.slo_attainment.map(percent)),
];

const ENGINE_ROWS: [PlainRow; 6] = [
    ("power, W", |figures| {
        figures.resources.power_watts.map(number)
    }),
    ("CPU, cores", |figures| {
        figures.resources.cpu_cores.map(number)
    }),
    ("peak memory, MiB", |figures| {
        figures.resources.peak_memory_mib.map(number)
    }),
    ("time to ready, s", |figures| {
        figures.resources.ready_s.map(number)
    }),
    ("engine queue, peak", |figures| {
        figures.engine?.waiting_max.map(|peak| format!("{peak:.0}"))
    }),
    ("engine KV use, peak", |figures| {
        figures.engine?.kv_use_max.map(percent)
    }),
];

/// All that the summary has at one load.
struct AtLoad<'a> {
    summary: &'a Summary,
    load: Step,
    columns: Vec<&'a Figures>,
    comparisons: Vec<&'a Comparison>,
    /// Whether some backend is compared with itself in another run.
    pairs_runs: bool,
}

pub(crate) fn tables(runs: &[Run], summary: &Summary) -> Vec<Table> {
    let mut entries = runs.iter().flat_map(Run::entries);
    let pairs_runs = entries.any(|entry| entry.run.former_name(&entry.cell.backend).is_some());
    let table = |load: Step| {
        let at_load = AtLoad {
            summary,
            load,
            pairs_runs,
            columns: summary
                .results
                .iter()
                .filter(|figures| figures.load == load)
                .collect(),
            comparisons: summary
                .comparisons
                .iter()
                .filter(|comparison| comparison.load == load)
                .collect(),
        };
        at_load.table()
    };
    summary.loads().into_iter().map(table).collect()
}

impl AtLoad<'_> {
    fn table(&self) -> Table {
        let names = self
            .columns
            .iter()
            .map(|figures| figures.backend.clone())
            .collect();
        let mut table = Table::new(&self.load.to_string(), names, self.rows());

        let mut leading = self.comparisons.clone();
        leading.retain(|comparison| comparison.metric.prominence == Prominence::Headline);
        // With more backends, the table of winners says it in fewer words.
        if self.columns.len() <= 2 || self.summary.rankings.is_empty() || self.pairs_runs {
            let by_pair =
                leading.chunk_by(|a, b| a.backend == b.backend && a.baseline == b.baseline);
            table.headlines = by_pair
                .map(|verdicts| headline(verdicts, self.summary))
                .collect();
        }

        leading.retain(|comparison| comparison.has_verdict());
        table.sentences = leading
            .iter()
            .map(|comparison| comparison.sentence.clone())
            .collect();
        table
    }

    fn rows(&self) -> Vec<Row> {
        let plain = |(label, text): PlainRow| self.plain_row(label, text);
        let mut rows = Vec::new();
        for metric in
            Metric::at_least(Prominence::Shown).filter(|&metric| self.tells_anything(metric))
        {
            rows.extend(self.metric_row(metric));
            if metric.source == Source::CacheHitRate {
                rows.extend(self.plain_row("possible hit rate", |figures| {
                    figures.cache_hit_rate_possible.map(percent)
                }));
            }
        }
        // At a depth, it would count the cached context.
        rows.extend(self.prompt_rate_row().filter(|_| self.load.depth.is_none()));
        rows.extend(LOAD_ROWS.into_iter().filter_map(plain));
        rows.extend(ENGINE_ROWS.into_iter().filter_map(plain));
        rows.extend(self.requests_row());
        rows.extend(self.plain_row("cancelled", |figures| {
            (figures.cancelled > 0).then(|| count(figures.cancelled))
        }));

        let has_failures = self.columns.iter().any(|figures| figures.failed > 0);
        let place = if has_failures { 0 } else { rows.len() };
        rows.insert(place, self.failures_row());
        self.eligibility_row().into_iter().chain(rows).collect()
    }

    /// `None` where all are.
    fn eligibility_row(&self) -> Option<Row> {
        let cell = |figures: &&Figures| match why_not(figures) {
            Some(why) => Value {
                is_failure: true,
                ..Value::text(format!("no: {why}"))
            },
            None => Value::text("yes"),
        };
        let cells: Vec<Value> = self.columns.iter().map(cell).collect();
        cells.iter().any(|cell| cell.is_failure).then(|| Row {
            label: "eligible to win".to_owned(),
            cells,
        })
    }

    fn ratio(&self, comparison: &Comparison) -> Option<String> {
        let ratio = ratio_with_interval(comparison.ratio?, comparison.interval);
        if comparison.baseline == self.columns[0].backend && !self.pairs_runs {
            return Some(ratio);
        }
        Some(format!("{ratio} of {}", comparison.baseline))
    }

    fn plain_row(&self, label: &str, text: fn(&Figures) -> Option<String>) -> Option<Row> {
        Row::of_texts(label, self.columns.iter().map(|figures| text(figures)))
    }

    fn prompt_rate_row(&self) -> Option<Row> {
        let inputs = Metric::per_second(Count::Inputs);
        let is_encoder = self
            .columns
            .iter()
            .any(|figures| figures.get(inputs).is_some());
        let label = if is_encoder {
            "input tokens/s"
        } else {
            "prompt tokens/s"
        };
        self.plain_row(label, |figures| {
            figures
                .get(Metric::per_second(Count::PromptTokens))
                .map(number)
        })
    }

    fn tells_anything(&self, metric: Metric) -> bool {
        let ttft = Metric::median(Latency::Ttft);
        self.columns.iter().any(|figures| match metric.source {
            Source::CacheHitRate => figures.uses_cache,
            // Without reasoning, it is the TTFT.
            Source::Percentile(Latency::FirstAnswer, _) => figures.get(metric) != figures.get(ttft),
            _ => true,
        })
    }

    /// Live traffic has no lengths to be exact to.
    fn requests_row(&self) -> Option<Row> {
        if self.load == Step::default() {
            return self.plain_row("requests", |figures| Some(count(figures.requests)));
        }
        self.plain_row("exact / requests", |figures| {
            Some(format!(
                "{} / {}",
                count(figures.exact),
                count(figures.requests)
            ))
        })
    }

    fn failures_row(&self) -> Row {
        let cell = |figures: &&Figures| match figures.failed {
            0 => Value::text("0"),
            failed => Value {
                is_failure: true,
                ..Value::text(format!("{} of {}", count(failed), count(figures.requests)))
            },
        };
        Row {
            label: "failed".to_owned(),
            cells: self.columns.iter().map(cell).collect(),
        }
    }

    fn metric_row(&self, metric: Metric) -> Option<Row> {
        self.columns
            .iter()
            .find_map(|figures| figures.get(metric))?;
        let mut judged = self.comparisons.clone();
        judged.retain(|comparison| comparison.metric == metric && comparison.has_verdict());

        let mut rankings = self.summary.rankings.iter();
        let ranking =
            rankings.find(|ranking| ranking.metric == metric && ranking.load == self.load);
        let winner = match ranking {
            Some(ranking) => ranking.winner.as_ref(),
            None => winner_of_mirror(&judged),
        };
        let format = match metric.source {
            Source::CostPerMillion(_) => money,
            Source::CacheHitRate => percent,
            _ => number,
        };

        let cell = |figures: &&Figures| {
            let comparison = judged
                .iter()
                .find(|comparison| comparison.backend == figures.backend);
            Value {
                ratio: comparison.and_then(|comparison| self.ratio(comparison)),
                is_winner: winner == Some(&figures.backend),
                is_failure: match ranking {
                    Some(ranking) => !ranking.order.contains(&figures.backend),
                    None => why_not(figures).is_some(),
                },
                ..Value::or_dash(figures.get(metric).map(format))
            }
        };

        Some(Row {
            label: metric.heading(),
            cells: self.columns.iter().map(cell).collect(),
        })
    }
}

/// Live traffic has no ranking, only a verdict on its mirror.
fn winner_of_mirror<'a>(judged: &[&'a Comparison]) -> Option<&'a String> {
    match judged {
        [only] if only.verdict == Verdict::Better => Some(&only.backend),
        [only] if only.verdict == Verdict::Worse => Some(&only.baseline),
        _ => None,
    }
}

/// One backend's verdicts against the baseline, in one sentence.
pub(super) fn headline(verdicts: &[&Comparison], summary: &Summary) -> String {
    let Comparison {
        baseline,
        backend,
        load,
        metric,
        sentence,
        ..
    } = verdicts[0];
    if !verdicts.iter().any(|comparison| comparison.has_verdict()) {
        return sentence.replacen(&format!(" on {}:", metric.label), ":", 1);
    }

    let is_equal = format!("is equal to within {}% on", EQUAL_WITHIN * 100.0);
    let mut clauses = Vec::new();
    for (verdict, words) in [
        (Verdict::Better, "is better on"),
        (Verdict::Worse, "is worse on"),
        (Verdict::Equal, &is_equal),
        (Verdict::TooNoisy, "is too noisy to tell apart on"),
        (
            Verdict::Unfinished,
            "has too few finished rounds for a verdict on",
        ),
    ] {
        let matching = verdicts
            .iter()
            .filter(|comparison| comparison.verdict == verdict);
        let metrics = list(matching.map(|comparison| metric_with_ratio(comparison)));
        if !metrics.is_empty() {
            clauses.push(format!("{words} {metrics}"));
        }
    }

    let has_gain = verdicts
        .iter()
        .any(|comparison| comparison.verdict == Verdict::Better);
    let price = summary
        .fidelity_of(backend)
        .filter(|_| has_gain)
        .and_then(Fidelity::price);
    clauses.extend(price.map(|price| format!("but {price}")));
    let mut text = format!(
        "Against {baseline} ({load}), {backend} {}.",
        clauses.join("; ")
    );
    if let Some(why) = summary.figures_of(backend, *load).and_then(why_not) {
        text += &format!(" It is not eligible to win, since {why}.");
    }
    text
}

fn metric_with_ratio(comparison: &Comparison) -> String {
    let label = comparison.metric.label;
    match (comparison.verdict, comparison.ratio) {
        (Verdict::Better | Verdict::Worse, Some(ratio)) => format!("{label} ({ratio:.2}×)"),
        _ => label.to_owned(),
    }
}
