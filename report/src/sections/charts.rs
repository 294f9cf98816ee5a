//! Which charts a report has, and what is on them.

use jiff::Timestamp;
use paceline_analysis::{Entry, Figures, Point, Sample, Summary};
use paceline_run::metric::{Count, Latency, Metric};
use paceline_run::profile::Step;

use super::eligibility::{is_never_eligible, why_not};
use crate::layout::chart::{Axis, Chart, Mark, Series};
use crate::layout::table::{count, number};

const PERCENTILES: [f64; 13] = [
    0.0, 25.0, 50.0, 70.0, 80.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.99, 99.999,
];
/// These two keep the page small, however long the run.
const MAX_MARKS: usize = 2000;
const MAX_LOADS: usize = 12;
/// The longest prompt over the shortest. Less would make a stripe.
const LEAST_SPREAD: f64 = 1.2;

pub(crate) struct Charts<'a> {
    pub(crate) backends: &'a [String],
    pub(crate) entries: &'a [Entry<'a>],
    pub(crate) summary: &'a Summary,
}

impl Charts<'_> {
    /// For each load, a chart of each latency by percentile.
    pub(crate) fn by_percentile(&self, loads: &[Step]) -> Vec<(Step, Vec<Chart>)> {
        let stride = loads.len().div_ceil(MAX_LOADS).max(1);
        let shown = loads.iter().zip(1..).step_by(stride);
        shown
            .map(|(&load, number)| (load, self.by_percentile_at(load, number)))
            .collect()
    }

    /// `number` tells this load's files from the others'.
    fn by_percentile_at(&self, load: Step, number: usize) -> Vec<Chart> {
        let cells = self.entries.iter().map(|entry| entry.cell);
        let at_load = cells.filter(|cell| cell.load == load);
        let pooled: Vec<_> = at_load.map(|cell| (cell, cell.pooled())).collect();

        let marks = |backend: &str, latency| {
            let (_, all) = pooled.iter().find(|(cell, _)| cell.backend == backend)?;
            let figures = self.summary.figures_of(backend, load)?;
            let marks = percentile_marks(all.sample(latency), figures.failed > 0);
            Some(
                marks
                    .map(|mark| crossed_if_ineligible(mark, figures))
                    .collect(),
            )
        };
        let chart = |(latency, name, label)| Chart {
            name: format!("{name}-by-percentile-{number}"),
            title: format!("{label} by percentile"),
            x: Axis::Percentile,
            y_label: "milliseconds".to_owned(),
            has_lines: true,
            series: self.series(&[load], |backend| {
                marks(backend, latency).unwrap_or_default()
            }),
        };
        Latency::CHARTED.map(chart).into()
    }

    /// At the heaviest load. The baseline is at no distance from itself.
    pub(crate) fn speed_against_distance(&self) -> Vec<Chart> {
        let summary = self.summary;
        let (Some(first), Some(heaviest)) = (summary.fidelity.first(), summary.results.last())
        else {
            return Vec::new();
        };

        let point = |backend: &str| {
            let kl = if backend == first.baseline {
                0.0
            } else {
                summary.fidelity_of(backend)?.distance.kl?
            };
            let figures = summary.figures_of(backend, heaviest.load)?;
            let speed = figures.get(Metric::per_second(Count::OutputTokens))?;
            let mark = Mark::new(
                (kl, speed),
                format!("{} tokens/s, KL {kl:.4}", number(speed)),
            );
            let failed = figures.failed > 0;
            Some(crossed_if_ineligible(Mark { failed, ..mark }, figures))
        };

        vec![Chart {
            name: "speed-against-distance".to_owned(),
            title: format!(
                "Speed against distance from the baseline, at {}",
                heaviest.load
            ),
            x: Axis::Linear("KL divergence, nats"),
            y_label: "output tokens/s".to_owned(),
            has_lines: true,
            series: self.series(&[heaviest.load], |backend| {
                point(backend).into_iter().collect()
            }),
        }]
    }

    /// The charts that have a point for each request.
    pub(crate) fn requests(&self) -> Vec<Chart> {
        let by_length =
            |name: &str, title: &str, label: &str, time: fn(&Point) -> Option<f64>| Chart {
                name: format!("{name}-against-prompt-length"),
                title: format!("{title} against prompt length"),
                x: Axis::Linear("prompt tokens"),
                y_label: format!("{label}, ms"),
                has_lines: false,
                series: self
                    .scatter(|entry, point| length_mark(point, time(point)?, entry.cell.load)),
            };
        let of_whole_reply = |point: &Point| point.e2e_ms.filter(|_| point.ttft_ms.is_none());
        let mut charts = vec![
            by_length("ttft", "TTFT", "TTFT", |point| point.ttft_ms),
            by_length("e2e", "Whole replies' time", "end-to-end", of_whole_reply),
        ];
        charts.retain(|chart| {
            let lengths = || chart.marks().map(|mark| mark.at.0);
            let shortest = lengths().fold(f64::INFINITY, f64::min);
            lengths().any(|length| length > shortest * LEAST_SPREAD)
        });

        let began = match self.entries {
            [first, .., last] if !std::ptr::eq(first.run, last.run) => None,
            entries => entries.first().and_then(|entry| entry.run.span),
        };
        let from = began.map(|[start, _]| format!(", from {} UTC", start.strftime("%F %T")));
        charts.push(Chart {
            name: "timeline".to_owned(),
            title: format!(
                "Timeline of requests{} (× failed)",
                from.unwrap_or_default()
            ),
            x: Axis::Linear("start, in seconds"),
            y_label: "end-to-end, ms".to_owned(),
            has_lines: false,
            // Each run has its own start, so that runs of different days lie side by side.
            series: self.scatter(|entry, point| Some(timeline_mark(point, entry.run.span?[0]))),
        });
        charts
    }

    /// `mark` gets as many of each entry's requests as a page has room for, and a log's longest prompts.
    fn scatter(&self, mark: impl Fn(Entry, &Point) -> Option<Mark>) -> Vec<Series> {
        let counts = self
            .entries
            .iter()
            .map(|entry| entry.cell.scatter.points.len());
        let stride = counts.sum::<usize>().div_ceil(MAX_MARKS).max(1);
        let marks_of = |&entry: &Entry| {
            let scatter = &entry.cell.scatter;
            let longest = if entry.run.has_rounds {
                &[]
            } else {
                &scatter.longest_prompts[..]
            };
            let sample = scatter.points.iter().step_by(stride);
            let points = sample
                .filter(|point| !longest.contains(point))
                .chain(longest);
            points
                .filter_map(|point| mark(entry, point))
                .collect::<Vec<_>>()
        };
        let loads = self.summary.loads();
        self.series(&loads, |backend| {
            let own = self
                .entries
                .iter()
                .filter(|entry| entry.cell.backend == backend);
            own.flat_map(marks_of).collect()
        })
    }

    /// A series for each backend that has any marks. `loads` are those that the chart shows.
    pub(super) fn series(&self, loads: &[Step], marks: impl Fn(&str) -> Vec<Mark>) -> Vec<Series> {
        let results = self.summary.results.iter();
        let shown = results.filter(|it| loads.contains(&it.load));
        let series = |(position, backend): (usize, &String)| Series {
            backend: backend.clone(),
            position,
            is_ineligible: is_never_eligible(backend, shown.clone()),
            marks: marks(backend),
        };
        let all = self.backends.iter().enumerate().map(series);
        all.filter(|series| !series.marks.is_empty()).collect()
    }
}

pub(super) fn crossed_if_ineligible(mut mark: Mark, figures: &Figures) -> Mark {
    if let Some(why) = why_not(figures) {
        mark.failed = true;
        mark.tooltip += &format!("; not eligible, since {why}");
    }
    mark
}

/// As far into the tail as has a sample beyond it.
fn percentile_marks(sample: Sample, failed: bool) -> impl Iterator<Item = Mark> {
    let is_reached = move |percentile: &f64| sample.count() as f64 * (100.0 - percentile) > 99.9;
    let mark = move |percentile: f64| {
        let millis = sample.quantile(percentile / 100.0)?;
        let tooltip = format!("p{percentile} is {} ms", number(millis));
        Some(Mark {
            failed,
            ..Mark::new((percentile, millis), tooltip)
        })
    };
    PERCENTILES.into_iter().filter(is_reached).filter_map(mark)
}

fn length_mark(point: &Point, millis: f64, load: Step) -> Option<Mark> {
    let tokens = point.prompt_tokens.filter(|_| !point.failed)?;
    let tooltip = format!(
        "{} tokens, {} ms ({load})",
        count(tokens.into()),
        number(millis)
    );
    Some(Mark::new((tokens.into(), millis), tooltip))
}

fn timeline_mark(point: &Point, run_start: Timestamp) -> Mark {
    let seconds = (point.started_micros - run_start.as_microsecond()) as f64 / 1e6;
    let at = Timestamp::from_microsecond(point.started_micros).unwrap_or(run_start);
    let e2e_ms = point.e2e_ms.unwrap_or(0.0);
    let verb = if point.failed { "failed after" } else { "took" };
    let tooltip = format!("at {} UTC, {verb} {} ms", at.strftime("%T"), number(e2e_ms));
    Mark {
        failed: point.failed,
        ..Mark::new((seconds, e2e_ms), tooltip)
    }
}
