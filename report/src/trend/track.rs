//! The runs of one workload at one load, as a table and charts.

use indexmap::{IndexMap, IndexSet};
use jiff::Timestamp;
use paceline_analysis::{Comparison, Entry, Figures, Margin};
use paceline_run::metric::{Metric, Prominence};
use paceline_run::store::Manifest;
use serde::Serialize;

use super::headlines::{headlines, without_a_shift};
use crate::layout::chart::{Axis, Chart, Mark, Series};
use crate::layout::table::{Row, Table, Value, number, ratio_with_interval};
use crate::plan;
use crate::sections::eligibility::why_not;

#[derive(Serialize)]
pub(super) struct Track {
    fingerprint: String,
    pub(super) workload: String,
    /// What changed.
    pub(super) headlines: Vec<String>,
    /// On each backend that has no headline.
    #[serde(skip)]
    pub(super) steady: Vec<String>,
    /// Oldest first.
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    run: String,
    started_at: Timestamp,
    #[serde(flatten)]
    figures: Figures,
    /// Against the backend's run before.
    changes: Vec<Comparison>,
}

impl Track {
    /// `entries` has the oldest first.
    pub(super) fn new(entries: &[(Entry, &Manifest)]) -> Self {
        let mut points = Vec::new();
        let mut by_backend = IndexMap::<&String, Vec<Entry>>::new();
        for &(entry, manifest) in entries {
            let earlier = by_backend.entry(&entry.cell.backend).or_default();
            points.push(Point::new(entry, manifest, earlier.last().copied()));
            earlier.push(entry);
        }

        let mut changes = Vec::new();
        let mut steady = Vec::new();
        for runs in by_backend.values() {
            let own = headlines(runs);
            steady.extend(own.is_empty().then(|| without_a_shift(runs)));
            changes.extend(own);
        }

        let (first, manifest) = entries[0];
        Self {
            fingerprint: manifest.fingerprint.clone(),
            workload: format!("{}; {}", plan::workload(&manifest.profile), first.cell.load),
            headlines: changes,
            steady,
            points,
        }
    }

    pub(super) fn backends(&self) -> impl Iterator<Item = &String> {
        self.points.iter().map(|point| &point.figures.backend)
    }

    fn metrics(&self) -> impl Iterator<Item = Metric> {
        let has_figure = |&metric: &Metric| {
            self.points
                .iter()
                .any(|point| point.figures.get(metric).is_some())
        };
        Metric::at_least(Prominence::Headline).filter(has_figure)
    }

    fn by_backend(&self) -> IndexMap<&String, Vec<&Point>> {
        let mut backends = IndexMap::<_, Vec<_>>::new();
        for point in &self.points {
            backends
                .entry(&point.figures.backend)
                .or_default()
                .push(point);
        }
        backends
    }

    pub(super) fn table(&self) -> Table {
        let row = |point: &Point| {
            let date = point.started_at.strftime("%Y-%m-%d %H:%M");
            Row {
                label: format!("{}, {date} ({})", point.figures.backend, point.run),
                cells: self.metrics().map(|metric| point.cell(metric)).collect(),
            }
        };
        let rows = self.by_backend().into_values().flatten().map(row).collect();
        let mut table = Table::new("run", self.metrics().map(Metric::heading).collect(), rows);

        let reason = |point: &Point| {
            let why = why_not(&point.figures)?;
            let backend = &point.figures.backend;
            Some(format!("✗ {backend} in {}: {why}.", point.run))
        };
        table.notes = self.points.iter().filter_map(reason).collect();
        table
    }

    /// `backends` are those of the whole page, whose order gives each its colour.
    pub(super) fn charts(&self, track_number: usize, backends: &IndexSet<&String>) -> Vec<Chart> {
        let chart = |metric: Metric| {
            let series = |(backend, points): (&String, Vec<&Point>)| Series {
                backend: backend.clone(),
                position: backends.get_index_of(backend).unwrap_or_default(),
                is_ineligible: points.iter().all(|it| it.figures.ineligible.is_some()),
                marks: points.iter().filter_map(|it| it.mark(metric)).collect(),
            };
            Chart {
                name: format!("{}-over-time-{}", metric.name, track_number + 1),
                title: format!(
                    "{} over time, at {}",
                    metric.label, self.points[0].figures.load
                ),
                x: Axis::Dates,
                y_label: metric.heading(),
                has_lines: true,
                series: self.by_backend().into_iter().map(series).collect(),
            }
        };
        self.metrics().map(chart).collect()
    }
}

impl Point {
    fn new(entry: Entry, manifest: &Manifest, before: Option<Entry>) -> Self {
        let change = |metric| Comparison::new(before?, entry, metric, Margin::ANY_DIFFERENCE);
        Self {
            run: entry.run.short_name(),
            started_at: manifest.started_at,
            figures: Figures::of(entry),
            changes: Metric::at_least(Prominence::Headline)
                .filter_map(change)
                .collect(),
        }
    }

    fn cell(&self, metric: Metric) -> Value {
        let change = self
            .changes
            .iter()
            .find(|change| change.metric == metric && change.is_fair());
        Value {
            ratio: change
                .and_then(|change| Some(ratio_with_interval(change.ratio?, change.interval))),
            is_failure: self.figures.ineligible.is_some(),
            ..Value::or_dash(self.figures.get(metric).map(number))
        }
    }

    /// A run in which everything failed has no figure, and is a cross at zero.
    fn mark(&self, metric: Metric) -> Option<Mark> {
        let why = why_not(&self.figures);
        let value = self.figures.get(metric);
        let mut tooltip = match value {
            Some(value) => format!("{} in {}", number(value), self.run),
            None => format!("no figure in {}", self.run),
        };
        if let Some(why) = &why {
            tooltip += &format!("; not eligible, since {why}");
        }

        let seconds = self.started_at.as_duration().as_secs_f64();
        let height = value.or(why.as_ref().map(|_| 0.0))?;
        Some(Mark {
            failed: why.is_some(),
            ..Mark::new((seconds, height), tooltip)
        })
    }
}
