//! The charts that have a point for each load: throughput, latency and cost, against the load and each other.

use paceline_analysis::Figures;
use paceline_run::metric::{Count, Latency, Metric};
use paceline_run::profile::Step;

use super::charts::{Charts, crossed_if_ineligible};
use crate::layout::chart::{Axis, Chart, Mark};
use crate::layout::table::number;

/// What an axis shows.
#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Load,
    Throughput,
    SpeedPerUser,
    Ttft,
    RequestRate,
    EndToEnd,
    Cost,
}

struct Sweep {
    name: &'static str,
    title: &'static str,
    x: Quantity,
    y: Quantity,
}

const SWEEPS: [Sweep; 5] = [
    Sweep {
        name: "throughput-against-load",
        title: "Throughput at each load",
        x: Quantity::Load,
        y: Quantity::Throughput,
    },
    Sweep {
        name: "ttft-against-load",
        title: "TTFT at each load",
        x: Quantity::Load,
        y: Quantity::Ttft,
    },
    Sweep {
        name: "total-against-per-user",
        title: "The frontier: total against per-user speed",
        x: Quantity::SpeedPerUser,
        y: Quantity::Throughput,
    },
    Sweep {
        name: "cost-against-per-user",
        title: "The frontier: cost against per-user speed",
        x: Quantity::SpeedPerUser,
        y: Quantity::Cost,
    },
    Sweep {
        name: "throughput-against-latency",
        title: "Throughput against latency",
        x: Quantity::RequestRate,
        y: Quantity::EndToEnd,
    },
];

impl Quantity {
    /// `load` is any of the chart's loads, which are all of one kind.
    fn label(self, load: Step) -> &'static str {
        match self {
            Self::Load if load.rate.is_some() => "requests/s asked for",
            Self::Load if load.replay.is_some() => "speed of replay",
            Self::Load => "users at once",
            Self::Throughput => "output tokens/s",
            Self::SpeedPerUser => "tokens/s per user",
            Self::Ttft => "TTFT p50, ms",
            Self::RequestRate => "requests/s",
            Self::EndToEnd => "end-to-end p50, ms",
            Self::Cost => "$ per million tokens",
        }
    }

    fn of(self, figures: &Figures) -> Option<f64> {
        match self {
            Self::Load => Some(figures.load.size()),
            Self::Throughput => figures.get(Metric::per_second(Count::OutputTokens)),
            Self::SpeedPerUser => figures.output_tokens_per_s_per_user,
            Self::Ttft => figures.get(Metric::median(Latency::Ttft)),
            Self::RequestRate => figures.get(Metric::per_second(Count::Requests)),
            Self::EndToEnd => figures.get(Metric::median(Latency::E2e)),
            Self::Cost => figures.get(Metric::cost_per_million(Count::OutputTokens)),
        }
    }
}

impl Charts<'_> {
    /// A set for each shape.
    pub(crate) fn sweeps(&self, loads: &[Step]) -> Vec<Chart> {
        let mut charts = Vec::new();
        for of_shape in loads.chunk_by(|first, second| first.shape == second.shape) {
            for sweep in &SWEEPS {
                // A frontier is worth showing with one point for each backend.
                let has_enough_loads = of_shape.len() > 1 || sweep.x == Quantity::SpeedPerUser;
                let has_values = self
                    .results
                    .iter()
                    .any(|figures| sweep.y.of(figures).is_some());
                if has_enough_loads && has_values {
                    charts.push(self.sweep(sweep, of_shape));
                }
            }
        }
        charts
    }

    /// `loads` all have one shape.
    fn sweep(&self, sweep: &Sweep, loads: &[Step]) -> Chart {
        let first = loads[0];
        let mut name = sweep.name.to_owned();
        let mut title = sweep.title.to_owned();
        if sweep.x != Quantity::Load {
            title += &format!(", by {}", Quantity::Load.label(first));
        }
        if let Some(shape) = first.shape {
            name += &format!("-{}x{}", shape.prompt, shape.output);
            title += &format!(", {} tokens", String::from(shape));
        }

        let marks = |backend: &str| {
            let is_shown =
                |figures: &&Figures| figures.backend == backend && loads.contains(&figures.load);
            let shown = self.results.iter().filter(is_shown);
            shown.filter_map(|figures| sweep.mark(figures)).collect()
        };
        Chart {
            name,
            title,
            x: Axis::Linear(sweep.x.label(first)),
            y_label: sweep.y.label(first).to_owned(),
            has_lines: true,
            series: self.series(marks),
        }
    }
}

impl Sweep {
    /// A load at which everything failed has no figures, and is a cross at zero.
    fn mark(&self, figures: &Figures) -> Option<Mark> {
        let load = figures.load;
        let failed = figures.failed > 0;
        let x = self.x.of(figures).or(failed.then_some(0.0))?;
        let y = self.y.of(figures).or(failed.then_some(0.0))?;

        let tooltip = if failed {
            format!(
                "{load}: {} of {} requests failed",
                figures.failed, figures.requests
            )
        } else {
            let x_label = self.x.label(load);
            let y_label = self.y.label(load);
            format!("{load}: {} {x_label}, {} {y_label}", number(x), number(y))
        };

        let label = (self.x != Quantity::Load).then(|| load.size().to_string());
        let mark = Mark {
            at: (x, y),
            tooltip,
            failed,
            label,
        };
        Some(crossed_if_ineligible(mark, figures))
    }
}
