//! A folder of runs, as each backend's figures over time.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use jiff::Timestamp;
use paceline_analysis::{Comparison, Entry, Figures, Margin, Run};
use paceline_catalog::SetupError;
use paceline_run::metric::{Metric, Prominence};
use paceline_run::store::{FORMAT, MANIFEST, Manifest, REQUESTS, Shard};
use serde::Serialize;

use crate::forms::terminal::Screen;
use crate::forms::{output, page};
use crate::layout::chart::{Axis, Chart, Mark, Series};
use crate::layout::table::{Row, Table, Value, number, ratio_with_interval};
use crate::plan;

const LEGEND: &str = "Ratios are to the backend's run before. Their intervals do not count how much whole runs \
    differ: `paceline report NEW --gate FOLDER` does. ✗ marks a run in which the backend was not eligible.";

/// The runs in one folder. Only those of the same workload and load are set side by side.
#[derive(Serialize)]
pub struct Trend {
    format: u32,
    trend: Vec<Track>,
    /// Folders that could not be read.
    skipped: Vec<String>,
}

/// The runs of one workload at one load.
#[derive(Serialize)]
struct Track {
    fingerprint: String,
    workload: String,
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

impl Trend {
    /// `None` for a path that is not a folder of runs.
    pub fn read(folder: &Path) -> Result<Option<Self>, SetupError> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let paths: Vec<PathBuf> = entries
            .map(|entry| entry.path())
            .filter(|path| path.join(MANIFEST).exists())
            .collect();
        if paths.is_empty() || folder.join(REQUESTS).exists() {
            return Ok(None);
        }

        let (mut runs, skipped) = read_what_can_be(&paths);
        let is_sharded = |run: &Run| {
            run.manifest
                .as_ref()
                .is_some_and(|manifest| manifest.shard != Shard::WHOLE)
        };
        if runs.len() == 1 && is_sharded(&runs[0]) {
            return Ok(None);
        }
        runs.sort_by_key(|run| run.manifest.as_ref().map(|manifest| manifest.started_at));

        let trend = tracks(&runs);
        if trend.is_empty() {
            return Err(SetupError::new(
                folder.display(),
                "holds no run that measured anything",
            ));
        }
        Ok(Some(Self {
            format: FORMAT,
            trend,
            skipped,
        }))
    }

    pub fn to_terminal(&self) -> String {
        let mut screen = Screen::default();
        for track in &self.trend {
            screen.paragraph(&track.workload);
            screen.section(&track.table());
        }
        screen.paragraphs(&self.notes());
        screen.text
    }

    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        output::refuse_a_runs_folder(folder)?;
        let numbered = self.trend.iter().enumerate();
        let sections = numbered
            .map(|(number, track)| (track.workload.clone(), track.table(), track.charts(number)));
        output::write(folder, self, || {
            Ok(page::trend_files(sections.collect(), self.notes())?)
        })
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![LEGEND.to_owned()];
        notes.extend(self.skipped.iter().map(|why| format!("Passed over {why}")));
        notes
    }
}

/// The runs, and why any could not be read. They are read together if they can be, which joins shards.
fn read_what_can_be(paths: &[PathBuf]) -> (Vec<Run>, Vec<String>) {
    if let Ok(runs) = Run::read_all(paths) {
        return (runs, Vec::new());
    }
    let mut runs = Vec::new();
    let mut errors = Vec::new();
    for path in paths {
        match Run::read(path) {
            Ok(run) => runs.push(run),
            Err(error) => errors.push(error.to_string()),
        }
    }
    (runs, errors)
}

/// `runs` has the oldest first.
fn tracks(runs: &[Run]) -> Vec<Track> {
    let mut tracks = IndexMap::new();
    let mut latest = IndexMap::new();
    for entry in runs.iter().flat_map(Run::entries) {
        let Some(manifest) = &entry.run.manifest else {
            continue;
        };

        let load = entry.cell.load;
        let key = (
            &manifest.fingerprint,
            load.to_string(),
            manifest.profile.load.is_steady(load),
        );
        let before = latest.insert((key.clone(), &entry.cell.backend), entry);
        let track = tracks.entry(key).or_insert_with(|| Track {
            fingerprint: manifest.fingerprint.clone(),
            workload: format!("{}; {load}", plan::workload(&manifest.profile)),
            points: Vec::new(),
        });
        track.points.push(Point::new(entry, manifest, before));
    }
    tracks.into_values().collect()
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
}

impl Track {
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

    fn table(&self) -> Table {
        let row = |point: &Point| {
            let date = point.started_at.strftime("%Y-%m-%d %H:%M");
            Row {
                label: format!("{}, {date} ({})", point.figures.backend, point.run),
                cells: self.metrics().map(|metric| point.cell(metric)).collect(),
            }
        };
        let rows = self.by_backend().into_values().flatten().map(row).collect();
        Table::new("run", self.metrics().map(Metric::heading).collect(), rows)
    }

    fn charts(&self, track_number: usize) -> Vec<Chart> {
        self.metrics()
            .map(|metric| self.chart(metric, track_number))
            .collect()
    }

    fn chart(&self, metric: Metric, track_number: usize) -> Chart {
        let hours = |point: &Point| {
            point
                .started_at
                .duration_since(self.points[0].started_at)
                .as_secs_f64()
                / 3600.0
        };
        let (hours_per_unit, axis) = if self.points.iter().any(|point| hours(point) > 48.0) {
            (24.0, "days since the first run")
        } else {
            (1.0, "hours since the first run")
        };
        let mark = |point: &Point| {
            let value = point.figures.get(metric)?;
            let tooltip = format!("{} in {}", number(value), point.run);
            let mark = Mark::new((hours(point) / hours_per_unit, value), tooltip);
            Some(Mark {
                failed: point.figures.ineligible.is_some(),
                ..mark
            })
        };

        let series =
            self.by_backend()
                .into_iter()
                .enumerate()
                .map(|(position, (backend, points))| Series {
                    backend: backend.clone(),
                    position,
                    marks: points.into_iter().filter_map(mark).collect(),
                });
        Chart {
            name: format!("{}-over-time-{}", metric.name, track_number + 1),
            title: format!("{} over time", metric.label),
            x: Axis::Linear(axis),
            y_label: metric.heading(),
            has_lines: true,
            series: series.collect(),
        }
    }
}
