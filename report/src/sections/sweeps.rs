//! The charts that have a point for each load: throughput, latency and cost, against the load and each other.

use paceline_analysis::Figures;
use paceline_run::metric::{Count, Latency, Metric, Source};
use paceline_run::profile::Step;

use super::charts::{Charts, crossed_if_ineligible};
use super::eligibility::failures;
use crate::layout::chart::{Axis, Chart, Mark};
use crate::layout::table::number;

/// What an axis shows.
#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Load,
    Depth,
    PrefillSpeed,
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

const BY_DEPTH: [Sweep; 2] = [
    Sweep {
        name: "prefill-against-depth",
        title: "Prefill speed at each depth",
        x: Quantity::Depth,
        y: Quantity::PrefillSpeed,
    },
    Sweep {
        name: "decode-against-depth",
        title: "Decode speed at each depth",
        x: Quantity::Depth,
        y: Quantity::SpeedPerUser,
    },
];

impl Quantity {
    /// `load` is any of the chart's loads, which are all of one kind.
    fn label(self, load: Step) -> &'static str {
        match self {
            Self::Load if load.replicas.is_some() => "replicas",
            Self::Load if load.rate.is_some() => "requests/s asked for",
            Self::Load if load.replay.is_some() => "speed of replay",
            Self::Load => "users at once",
            Self::Depth => "tokens of cached context",
            Self::PrefillSpeed => "prefill tokens/s",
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
            Self::Load => Some(figures.load.number()),
            Self::Depth => figures.load.depth.map(f64::from),
            Self::PrefillSpeed => figures.get(Metric::of(Source::PrefillSpeed)),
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
    /// A set for each shape and depth, after those against the depth.
    pub(crate) fn sweeps(&self, loads: &[Step]) -> Vec<Chart> {
        let mut charts = self.by_depth(loads);
        for of_shape in loads.chunk_by(|a, b| a.shape == b.shape && a.depth == b.depth) {
            if of_shape.len() == 1 && of_shape[0].depth.is_some() {
                continue;
            }
            for sweep in &SWEEPS {
                // A frontier is worth showing with one point for each backend.
                let has_enough_loads = of_shape.len() > 1 || sweep.x == Quantity::SpeedPerUser;
                let has_values = self
                    .summary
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

    /// A pair for each shape and number of users.
    fn by_depth(&self, loads: &[Step]) -> Vec<Chart> {
        let shallowest = loads.iter().filter_map(|load| load.depth).min();
        let mut charts = Vec::new();
        for first in loads
            .iter()
            .filter(|load| load.depth.is_some() && load.depth == shallowest)
        {
            let mut deeper = loads.to_vec();
            deeper.retain(|load| load.shape == first.shape && load.load() == first.load());
            charts.extend(BY_DEPTH.iter().map(|sweep| self.sweep(sweep, &deeper)));
        }
        charts
    }

    /// `loads` all have one shape, and differ in their size or else in their depth.
    fn sweep(&self, sweep: &Sweep, loads: &[Step]) -> Chart {
        let first = loads[0];
        let mut name = sweep.name.to_owned();
        let mut title = sweep.title.to_owned();
        match sweep.x {
            Quantity::Load => {}
            Quantity::Depth => {
                name += &format!("-{}", first.size());
                title += &format!(", {}", first.load());
            }
            _ => title += &format!(", by {}", Quantity::Load.label(first)),
        }
        if let Some(depth) = first.depth.filter(|_| sweep.x != Quantity::Depth) {
            name += &format!("-depth-{depth}");
            title += &format!(", depth {depth}");
        }
        if let Some(shape) = first.shape {
            name += &format!("-{}x{}", shape.prompt, shape.output);
            title += &format!(", {} tokens", String::from(shape));
        }

        let marks = |backend: &str| {
            let is_shown =
                |figures: &&Figures| figures.backend == backend && loads.contains(&figures.load);
            let shown = self.summary.results.iter().filter(is_shown);
            let marks = shown.filter_map(|figures| sweep.mark(figures));
            // With one load, every label would be the same.
            let is_labelled = loads.len() > 1;
            let relabel = |mark: Mark| Mark {
                label: mark.label.filter(|_| is_labelled),
                ..mark
            };
            marks.map(relabel).collect()
        };
        let x = match sweep.x {
            Quantity::Load | Quantity::Depth => Axis::Steps(sweep.x.label(first)),
            _ => Axis::Linear(sweep.x.label(first)),
        };
        Chart {
            name,
            title,
            x,
            y_label: sweep.y.label(first).to_owned(),
            has_lines: true,
            series: self.series(loads, marks),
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

        let tooltip = match failures(figures) {
            Some(_) if figures.ineligible.is_some() => load.to_string(),
            Some(failures) => format!("{load}: {failures}"),
            None => {
                let x_label = self.x.label(load);
                let y_label = self.y.label(load);
                format!("{load}: {} {x_label}, {} {y_label}", number(x), number(y))
            }
        };

        let is_on_the_axis = matches!(self.x, Quantity::Load | Quantity::Depth);
        let label = (!is_on_the_axis).then(|| load.number().to_string());
        let mark = Mark {
            at: (x, y),
            tooltip,
            failed,
            label,
        };
        Some(crossed_if_ineligible(mark, figures))
    }
}
