//! Which charts a report has, and what is on them.

use paceline_analysis::{Cell, Entry, Figures, Point, Summary};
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
    /// For each load, each latency as far into the tail as its samples reach.
    pub(crate) fn by_percentile(&self, loads: &[Step]) -> Vec<(Step, Vec<Chart>)> {
        let at_load = |(step, &load): (usize, &Step)| {
            let cells = self
                .entries
                .iter()
                .map(|entry| entry.cell)
                .filter(|cell| cell.load == load);
            let pooled: Vec<_> = cells.map(|cell| (&cell.backend, cell.pooled())).collect();
            let chart = |latency: Latency| Chart {
                name: format!("{}-by-percentile-{}", latency.name(), step + 1),
                title: format!("{} by percentile", latency.label()),
                x: Axis::Percentile,
                y_label: "milliseconds".to_owned(),
                has_lines: true,
                series: self.series(|backend| {
                    let Some((_, all)) = pooled.iter().find(|(name, _)| *name == backend) else {
                        return Vec::new();
                    };
                    let sample = all.sample(latency);
                    let reached = PERCENTILES
                        .into_iter()
                        .filter(|percentile| sample.count() as f64 * (100.0 - percentile) > 99.9);
                    let mark = |percentile: f64| {
                        let millis = sample.quantile(percentile / 100.0)?;
                        Some(Mark::new(
                            (nines(percentile), millis),
                            format!("p{percentile} is {} ms", number(millis)),
                        ))
                    };
                    let failed = self.results.iter().any(|figures| {
                        figures.backend == backend && figures.load == load && figures.failed > 0
                    });
                    reached
                        .filter_map(mark)
                        .map(|mark| Mark { failed, ..mark })
                        .collect()
                }),
            };
            (load, Latency::ALL.map(chart).into())
        };
        loads
            .iter()
            .enumerate()
            .step_by(loads.len().div_ceil(MAX_LOADS).max(1))
            .map(at_load)
            .collect()
    }

    /// A set for each shape.
    pub(crate) fn sweeps(&self, loads: &[Step]) -> Vec<Chart> {
        let unit = match loads.first() {
            Some(Step { rate: Some(_), .. }) => "requests/s asked for",
            Some(Step {
                replay: Some(_), ..
            }) => "speed of replay",
            _ => "users at once",
        };
        let load: Reading = (unit, |figures| Some(figures.load.size()));
        let tokens: Reading = ("output tokens/s", |figures| {
            figures.get(Metric::per_second(Count::OutputTokens))
        });
        let per_user: Reading = ("tokens/s per user", |figures| {
            figures.output_tokens_per_s_per_user
        });
        let ttft: Reading = ("TTFT p50, ms", |figures| {
            figures.get(Metric::median(Latency::Ttft))
        });
        let requests: Reading = ("requests/s", |figures| {
            figures.get(Metric::per_second(Count::Requests))
        });
        let e2e: Reading = ("end-to-end p50, ms", |figures| {
            figures.get(Metric::median(Latency::E2e))
        });
        let cost: Reading = ("$ per million tokens", |figures| {
            figures.get(Metric::cost_per_million(Count::OutputTokens))
        });
        let kinds = [
            (
                "throughput-against-load",
                "Throughput at each load",
                load,
                tokens,
            ),
            ("ttft-against-load", "TTFT at each load", load, ttft),
            (
                "total-against-per-user",
                "The frontier: total against per-user speed",
                per_user,
                tokens,
            ),
            (
                "cost-against-per-user",
                "The frontier: cost against per-user speed",
                per_user,
                cost,
            ),
            (
                "throughput-against-latency",
                "Throughput against latency",
                requests,
                e2e,
            ),
        ];
        let mut charts = Vec::new();
        for steps in loads.chunk_by(|a, b| a.shape == b.shape) {
            let shape = steps[0].shape.map(String::from);
            for (name, title, x, y) in kinds
                .into_iter()
                .filter(|(name, ..)| steps.len() > 1 || name.ends_with("per-user"))
            {
                let is_by_load = x.0 == unit;
                let marks = |backend: &str| {
                    let own = self.results.iter().filter(|figures| {
                        figures.backend == backend && steps.contains(&figures.load)
                    });
                    let marks: Vec<_> = own
                        .filter_map(|figures| sweep_mark(figures, x, y, is_by_load))
                        .collect();
                    if self.results.iter().any(|figures| y.1(figures).is_some()) {
                        marks
                    } else {
                        Vec::new()
                    }
                };
                let labels = if is_by_load {
                    String::new()
                } else {
                    format!(", by {unit}")
                };
                charts.push(Chart {
                    name: shape.as_ref().map_or(name.to_owned(), |shape| {
                        format!("{name}-{}", shape.replace(':', "x"))
                    }),
                    title: format!(
                        "{title}{labels}{}",
                        shape
                            .as_ref()
                            .map_or(String::new(), |shape| format!(", {shape} tokens"))
                    ),
                    x: Axis::Linear(x.0),
                    y_label: y.0.to_owned(),
                    has_lines: true,
                    series: self.series(marks),
                });
            }
        }
        charts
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

    pub(crate) fn requests(&self) -> Vec<Chart> {
        let stride = self
            .entries
            .iter()
            .map(|entry| entry.cell.scatter.points.len())
            .sum::<usize>()
            .div_ceil(MAX_MARKS)
            .max(1);
        let scatter = |place: &dyn Fn(&Cell, &Point, i64) -> Option<Mark>| {
            self.series(|backend| {
                let own = self
                    .entries
                    .iter()
                    .filter(|entry| entry.cell.backend == backend);
                let marks = own.flat_map(|entry| {
                    // Each run has its own start, so that runs of different days lie side by side.
                    let start = entry
                        .run
                        .cells
                        .iter()
                        .flat_map(|cell| &cell.scatter.points)
                        .map(|point| point.started_micros)
                        .min()
                        .unwrap_or(0);
                    entry
                        .cell
                        .scatter
                        .points
                        .iter()
                        .step_by(stride)
                        .filter_map(move |point| place(entry.cell, point, start))
                });
                marks.collect()
            })
        };
        let by_length = scatter(&|cell, point, _| {
            let tokens = point.prompt_tokens?;
            let ttft = point.ttft_ms.filter(|_| !point.failed)?;
            Some(Mark::new(
                (tokens.into(), ttft),
                format!("{tokens} tokens, {} ms ({})", number(ttft), cell.load),
            ))
        });
        let timeline = scatter(&|_, point, start| {
            let at = (
                (point.started_micros - start) as f64 / 1e6,
                point.e2e_ms.unwrap_or(0.0),
            );
            let tooltip = format!(
                "at {} s, {} {} ms",
                number(at.0),
                if point.failed { "failed after" } else { "took" },
                number(at.1)
            );
            Some(Mark {
                failed: point.failed,
                ..Mark::new(at, tooltip)
            })
        });
        let chart = |name: &str, title: &str, x, y_label: &str, series| Chart {
            name: name.to_owned(),
            title: title.to_owned(),
            x: Axis::Linear(x),
            y_label: y_label.to_owned(),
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

/// An axis: its label, and how a result gives its value.
type Reading = (&'static str, fn(&Figures) -> Option<f64>);

/// A load at which everything failed has no figures, and is a cross at zero.
fn sweep_mark(
    figures: &Figures,
    (x_label, x): Reading,
    (y_label, y): Reading,
    is_by_load: bool,
) -> Option<Mark> {
    let failed = figures.failed > 0;
    let load = figures.load;
    let at = (
        x(figures).or(failed.then_some(0.0))?,
        y(figures).or(failed.then_some(0.0))?,
    );
    let tooltip = match figures.failed {
        0 => format!(
            "{load}: {} {x_label}, {} {y_label}",
            number(at.0),
            number(at.1)
        ),
        count => format!("{load}: {count} of {} requests failed", figures.requests),
    };
    let label = (!is_by_load).then(|| load.size().to_string());
    Some(crossed_if_ineligible(
        Mark {
            at,
            tooltip,
            failed,
            label,
        },
        figures,
    ))
}

fn crossed_if_ineligible(mut mark: Mark, figures: &Figures) -> Mark {
    if let Some(exclusion) = figures.ineligible.as_ref().filter(|_| !mark.failed) {
        mark.failed = true;
        mark.tooltip += &format!("; not eligible, since {}", exclusion.why);
    }
    mark
}
