//! Which charts a report has, and what is on them.

use paceline_protocol::Load;

use super::chart::{Axis, Chart, Mark, Series};
use super::grid::number;
use crate::analysis::{Cell, Entry, Figures, Point, Summary};
use crate::metric::{Count, Latency, Metric};

const PERCENTILES: [f64; 13] =
    [0.0, 25.0, 50.0, 70.0, 80.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.99, 99.999];
/// These two keep the page small, however long the run.
const MAX_MARKS: usize = 2000;
const MAX_LOADS: usize = 12;

pub(super) struct Charts<'a> {
    pub(super) backends: &'a [String],
    pub(super) entries: &'a [Entry<'a>],
    pub(super) results: &'a [Figures],
}

impl Charts<'_> {
    /// For each load, each latency as far into the tail as its samples reach.
    pub(super) fn by_percentile(&self, loads: &[Load]) -> Vec<(Load, Vec<Chart>)> {
        let at_load = |(step, &load): (usize, &Load)| {
            let cells = self.entries.iter().map(|entry| entry.cell).filter(|cell| cell.load == load);
            let pooled: Vec<_> = cells.map(|cell| (&cell.backend, cell.pooled())).collect();
            let chart = |latency: Latency| Chart {
                name: format!("{}-by-percentile-{}", latency.name(), step + 1),
                title: format!("{} by percentile", latency.label()),
                x: Axis::Percentile,
                y_label: "milliseconds",
                has_lines: true,
                series: self.series(|backend| {
                    let Some((_, all)) = pooled.iter().find(|(name, _)| *name == backend) else {
                        return Vec::new();
                    };
                    let sample = all.sample(latency);
                    let reached = PERCENTILES
                        .into_iter()
                        .filter(|percentile| sample.len() as f64 * (100.0 - percentile) > 99.9);
                    let mark = |percentile: f64| {
                        let millis = sample.quantile(percentile / 100.0)?;
                        Some(mark(
                            (-(1.0 - percentile / 100.0).log10(), millis),
                            format!("p{percentile} is {} ms", number(millis)),
                        ))
                    };
                    reached.filter_map(mark).collect()
                }),
            };
            (load, Latency::ALL.map(chart).into())
        };
        loads.iter().enumerate().step_by(loads.len().div_ceil(MAX_LOADS).max(1)).map(at_load).collect()
    }

    pub(super) fn sweeps(&self) -> Vec<Chart> {
        let chart = |name: &str,
                     title: &str,
                     (x_label, x): (&'static str, fn(&Figures) -> Option<f64>),
                     (y_label, y): (&'static str, fn(&Figures) -> Option<f64>)| Chart {
            name: name.to_owned(),
            title: title.to_owned(),
            x: Axis::Linear(x_label),
            y_label,
            has_lines: true,
            series: self.series(|backend| {
                let marks =
                    self.results.iter().filter(|figures| figures.backend == backend).filter_map(|figures| {
                        let at = (x(figures)?, y(figures)?);
                        Some(mark(
                            at,
                            format!(
                                "{}: {} {x_label}, {} {y_label}",
                                figures.load,
                                number(at.0),
                                number(at.1)
                            ),
                        ))
                    });
                marks.collect()
            }),
        };
        vec![
            chart(
                "throughput-against-latency",
                "Throughput against latency",
                ("requests/s", |figures| figures.get(Metric::per_second(Count::Requests))),
                ("end-to-end p50, ms", |figures| figures.get(Metric::median(Latency::E2e))),
            ),
            chart(
                "total-against-per-user",
                "Total against per-user speed",
                ("tokens/s per user", |figures| figures.output_tokens_per_s_per_user),
                ("tokens/s in total", |figures| figures.get(Metric::per_second(Count::OutputTokens))),
            ),
        ]
    }

    /// At the heaviest load. The baseline is at no distance from itself.
    pub(super) fn speed_against_distance(&self, summary: &Summary) -> Vec<Chart> {
        let (Some(first), Some(heaviest)) = (summary.fidelity.first(), self.results.last()) else {
            return Vec::new();
        };
        let point = |backend: &str| {
            let kl = if backend == first.baseline {
                0.0
            } else {
                summary.fidelity_of(backend)?.overall.distance.kl?
            };
            let figures = self.results.iter().find(|it| it.backend == backend && it.load == heaviest.load)?;
            let speed = figures.get(Metric::per_second(Count::OutputTokens))?;
            Some(mark((kl, speed), format!("{} tokens/s, KL {kl:.4}", number(speed))))
        };
        vec![Chart {
            name: "speed-against-distance".to_owned(),
            title: format!("Speed against distance from the baseline, at {}", heaviest.load),
            x: Axis::Linear("KL divergence, nats"),
            y_label: "output tokens/s",
            has_lines: true,
            series: self.series(|backend| Vec::from_iter(point(backend))),
        }]
    }

    pub(super) fn requests(&self) -> Vec<Chart> {
        let stride = self
            .entries
            .iter()
            .map(|entry| entry.cell.points.len())
            .sum::<usize>()
            .div_ceil(MAX_MARKS)
            .max(1);
        let scatter = |place: &dyn Fn(&Cell, &Point, i64) -> Option<Mark>| {
            self.series(|backend| {
                let own = self.entries.iter().filter(|entry| entry.cell.backend == backend);
                let marks = own.flat_map(|entry| {
                    // Each run has its own start, so that runs of different days lie side by side.
                    let start = entry
                        .run
                        .cells
                        .iter()
                        .flat_map(|cell| &cell.points)
                        .map(|point| point.started_micros)
                        .min()
                        .unwrap_or(0);
                    entry
                        .cell
                        .points
                        .iter()
                        .step_by(stride)
                        .filter_map(move |point| place(entry.cell, point, start))
                });
                marks.collect()
            })
        };
        let by_length = scatter(&|cell, point, _| {
            let (tokens, ttft) = (point.prompt_tokens?, point.ttft_ms.filter(|_| !point.failed)?);
            Some(mark((tokens.into(), ttft), format!("{tokens} tokens, {} ms ({})", number(ttft), cell.load)))
        });
        let timeline = scatter(&|_, point, start| {
            let at = ((point.started_micros - start) as f64 / 1e6, point.e2e_ms.unwrap_or(0.0));
            let tooltip = format!(
                "at {} s, {} {} ms",
                number(at.0),
                if point.failed { "failed after" } else { "took" },
                number(at.1)
            );
            Some(Mark { at, tooltip, failed: point.failed })
        });
        let chart = |name: &str, title: &str, x, y_label, series| Chart {
            name: name.to_owned(),
            title: title.to_owned(),
            x: Axis::Linear(x),
            y_label,
            has_lines: false,
            series,
        };
        vec![
            chart(
                "ttft-against-prompt-length",
                "TTFT against prompt length",
                "prompt tokens",
                "TTFT, ms",
                by_length,
            ),
            chart(
                "timeline",
                "Timeline of requests (× failed)",
                "start, seconds into the run",
                "end-to-end, ms",
                timeline,
            ),
        ]
    }

    fn series(&self, marks: impl Fn(&str) -> Vec<Mark>) -> Vec<Series> {
        let all = self.backends.iter().enumerate().map(|(position, backend)| Series {
            backend: backend.clone(),
            position,
            marks: marks(backend),
        });
        all.filter(|series| !series.marks.is_empty()).collect()
    }
}

fn mark(at: (f64, f64), tooltip: String) -> Mark {
    Mark { at, tooltip, failed: false }
}
