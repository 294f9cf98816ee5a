//! Which charts a report has, and what is on them.

use std::iter::StepBy;
use std::slice;

use paceline_analysis::{Entry, Figures, Point, Sample, Summary};
use paceline_run::metric::{Count, Latency, Metric};
use paceline_run::profile::Step;

use crate::layout::chart::{Axis, Chart, Mark, Series, nines};
use crate::layout::table::number;

const PERCENTILES: [f64; 13] = [
    0.0, 25.0, 50.0, 70.0, 80.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.99, 99.999,
];
/// These two keep the page small, however long the run.
const MAX_MARKS: usize = 2000;
const MAX_LOADS: usize = 12;

pub(crate) struct Charts<'a> {
    pub(crate) backends: &'a [String],
    pub(crate) entries: &'a [Entry<'a>],
    pub(crate) results: &'a [Figures],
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

        let marks = |backend: &str, latency| match pooled
            .iter()
            .find(|(cell, _)| cell.backend == backend)
        {
            Some((cell, all)) => percentile_marks(all.sample(latency), cell.failed() > 0),
            None => Vec::new(),
        };
        let chart = |(latency, name, label)| Chart {
            name: format!("{name}-by-percentile-{number}"),
            title: format!("{label} by percentile"),
            x: Axis::Percentile,
            y_label: "milliseconds".to_owned(),
            has_lines: true,
            series: self.series(|backend| marks(backend, latency)),
        };
        Latency::CHARTED.map(chart).into()
    }

    /// At the heaviest load. The baseline is at no distance from itself.
    pub(crate) fn speed_against_distance(&self, summary: &Summary) -> Vec<Chart> {
        let (Some(first), Some(heaviest)) = (summary.fidelity.first(), self.results.last()) else {
            return Vec::new();
        };

        let point = |backend: &str| {
            let kl = if backend == first.baseline {
                0.0
            } else {
                summary.fidelity_of(backend)?.distance.kl?
            };
            let figures = self
                .results
                .iter()
                .find(|figures| figures.backend == backend && figures.load == heaviest.load)?;
            let speed = figures.get(Metric::per_second(Count::OutputTokens))?;
            let mark = Mark::new(
                (kl, speed),
                format!("{} tokens/s, KL {kl:.4}", number(speed)),
            );
            Some(crossed_if_ineligible(mark, figures))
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
            series: self.series(|backend| point(backend).into_iter().collect::<Vec<_>>()),
        }]
    }

    /// The charts that have a point for each request.
    pub(crate) fn requests(&self) -> Vec<Chart> {
        let by_length = Chart {
            name: "ttft-against-prompt-length".to_owned(),
            title: "TTFT against prompt length".to_owned(),
            x: Axis::Linear("prompt tokens"),
            y_label: "TTFT, ms".to_owned(),
            has_lines: false,
            series: self.scatter(|entry, points| {
                points
                    .filter_map(|point| length_mark(point, entry.cell.load))
                    .collect()
            }),
        };

        let timeline = Chart {
            name: "timeline".to_owned(),
            title: "Timeline of requests (× failed)".to_owned(),
            x: Axis::Linear("start, seconds into the run"),
            y_label: "end-to-end, ms".to_owned(),
            has_lines: false,
            series: self.scatter(|entry, points| {
                // Each run has its own start, so that runs of different days lie side by side.
                let all = entry.run.cells.iter().flat_map(|cell| &cell.scatter.points);
                let start = all.map(|point| point.started_micros).min().unwrap_or(0);
                points.map(|point| timeline_mark(point, start)).collect()
            }),
        };
        vec![by_length, timeline]
    }

    /// `marks` gets each entry, with as many of its requests as a page has room for.
    fn scatter(
        &self,
        marks: impl Fn(Entry, StepBy<slice::Iter<Point>>) -> Vec<Mark>,
    ) -> Vec<Series> {
        let counts = self
            .entries
            .iter()
            .map(|entry| entry.cell.scatter.points.len());
        let stride = counts.sum::<usize>().div_ceil(MAX_MARKS).max(1);
        self.series(|backend| {
            let own = self
                .entries
                .iter()
                .filter(|entry| entry.cell.backend == backend);
            own.flat_map(|&entry| marks(entry, entry.cell.scatter.points.iter().step_by(stride)))
                .collect()
        })
    }

    /// A series for each backend that has any marks.
    pub(super) fn series(&self, marks: impl Fn(&str) -> Vec<Mark>) -> Vec<Series> {
        let all = self
            .backends
            .iter()
            .enumerate()
            .map(|(position, backend)| Series {
                backend: backend.clone(),
                position,
                marks: marks(backend),
            });
        all.filter(|series| !series.marks.is_empty()).collect()
    }
}

pub(super) fn crossed_if_ineligible(mut mark: Mark, figures: &Figures) -> Mark {
    if let Some(exclusion) = figures.ineligible.as_ref().filter(|_| !mark.failed) {
        mark.failed = true;
        mark.tooltip += &format!("; not eligible, since {}", exclusion.why);
    }
    mark
}

/// As far into the tail as has a sample beyond it.
fn percentile_marks(sample: Sample, failed: bool) -> Vec<Mark> {
    let is_reached = |percentile: &f64| sample.count() as f64 * (100.0 - percentile) > 99.9;
    let mark = |percentile: f64| {
        let millis = sample.quantile(percentile / 100.0)?;
        let tooltip = format!("p{percentile} is {} ms", number(millis));
        Some(Mark {
            failed,
            ..Mark::new((nines(percentile), millis), tooltip)
        })
    };
    PERCENTILES
        .into_iter()
        .filter(is_reached)
        .filter_map(mark)
        .collect()
}

fn length_mark(point: &Point, load: Step) -> Option<Mark> {
    let tokens = point.prompt_tokens?;
    let ttft_ms = point.ttft_ms.filter(|_| !point.failed)?;
    let tooltip = format!("{tokens} tokens, {} ms ({load})", number(ttft_ms));
    Some(Mark::new((tokens.into(), ttft_ms), tooltip))
}

fn timeline_mark(point: &Point, run_start_micros: i64) -> Mark {
    let seconds = (point.started_micros - run_start_micros) as f64 / 1e6;
    let e2e_ms = point.e2e_ms.unwrap_or(0.0);
    let verb = if point.failed { "failed after" } else { "took" };
    let tooltip = format!("at {} s, {verb} {} ms", number(seconds), number(e2e_ms));
    Mark {
        failed: point.failed,
        ..Mark::new((seconds, e2e_ms), tooltip)
    }
}
