//! A folder of runs, as each backend's figures over time.

use std::path::Path;

use indexmap::IndexMap;
use jiff::Timestamp;
use paceline_catalog::SetupError;
use serde::Serialize;

use super::chart::{Axis, Chart, Mark, Series};
use super::grid::{Grid, Row, Value, number};
use super::{page, plan, terminal};
use crate::analysis::{Figures, Run, summarize};
use crate::metric::{Metric, Prominence};
use crate::store::{FORMAT, MANIFEST, REQUESTS, Shard};

/// The runs in one folder. Only those of the same workload and load are set side by side.
#[derive(Serialize)]
pub struct Trend {
    format: u32,
    trend: Vec<Track>,
    /// Folders that could not be read.
    skipped: Vec<String>,
}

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
}

impl Trend {
    /// `None` for a path that is not a folder of runs.
    pub fn read(folder: &Path) -> Result<Option<Self>, SetupError> {
        let entries = std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let paths = Vec::from_iter(entries.filter(|path| path.join(MANIFEST).exists()));
        if paths.is_empty() || folder.join(REQUESTS).exists() {
            return Ok(None);
        }
        let (mut skipped, mut tracks) = (Vec::new(), IndexMap::new());
        // All at once if they can be, which joins the shards of a run.
        let mut runs = Run::read_all(&paths).unwrap_or_else(|_| {
            paths
                .iter()
                .filter_map(|path| {
                    Run::read(path)
                        .inspect_err(|error| skipped.push(error.to_string()))
                        .ok()
                })
                .collect()
        });
        if matches!(&runs[..], [only] if only.manifest.as_ref().is_some_and(|manifest| manifest.shard != Shard::WHOLE))
        {
            return Ok(None);
        }
        runs.sort_by_key(|run| run.manifest.as_ref().map(|manifest| manifest.started_at));
        for (run, manifest) in runs
            .iter()
            .filter_map(|run| Some((run, run.manifest.as_ref()?)))
        {
            for figures in summarize(std::slice::from_ref(run)).results {
                let is_steady = manifest.profile.load.is_steady(figures.load);
                let track = tracks
                    .entry((&manifest.fingerprint, figures.load.to_string(), is_steady))
                    .or_insert_with(|| Track {
                        fingerprint: manifest.fingerprint.clone(),
                        workload: format!(
                            "{}; {}",
                            plan::workload(&manifest.profile),
                            figures.load
                        ),
                        points: Vec::new(),
                    });
                let name = Path::new(&run.label)
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned();
                track.points.push(Point {
                    run: name,
                    started_at: manifest.started_at,
                    figures,
                });
            }
        }
        if tracks.is_empty() {
            return Err(SetupError::new(
                folder.display(),
                "holds no run that measured anything",
            ));
        }
        Ok(Some(Self {
            format: FORMAT,
            trend: tracks.into_values().collect(),
            skipped,
        }))
    }

    pub fn to_terminal(&self) -> String {
        let tables = self.trend.iter().map(|track| {
            terminal::wrap(&track.workload) + &terminal::section(&track.grid(), false)
        });
        tables
            .chain(self.notes().iter().map(|note| terminal::wrap(note)))
            .collect()
    }

    pub fn write(&self, folder: &Path) -> Result<(), SetupError> {
        if folder.join(MANIFEST).exists() {
            return Err(SetupError::new(
                folder.display(),
                "holds a run, whose own report this would replace; choose another --out",
            ));
        }
        let sections =
            self.trend.iter().enumerate().map(|(number, track)| {
                (track.workload.clone(), track.grid(), track.charts(number))
            });
        let write = || -> Result<(), Box<dyn std::error::Error>> {
            std::fs::create_dir_all(folder.join("charts"))?;
            std::fs::write(
                folder.join("summary.json"),
                serde_json::to_string_pretty(self)? + "\n",
            )?;
            for (name, text) in page::trend_files(sections.collect(), self.notes())? {
                std::fs::write(folder.join(name), text)?;
            }
            Ok(())
        };
        write().map_err(|error| SetupError::new(folder.display(), error))
    }

    fn notes(&self) -> Vec<String> {
        let legend = "Ratios are to the backend's run before, and are no verdict: `paceline report OLD NEW` gives one. ✗ marks a run that failed the audit or its SLO.";
        [legend.to_owned()]
            .into_iter()
            .chain(self.skipped.iter().map(|why| format!("Passed over {why}")))
            .collect()
    }
}

impl Track {
    fn metrics(&self) -> impl Iterator<Item = Metric> + Clone {
        Metric::at_least(Prominence::Headline).filter(|&metric| {
            self.points
                .iter()
                .any(|point| point.figures.get(metric).is_some())
        })
    }

    fn by_backend(&self) -> IndexMap<&String, Vec<&Point>> {
        let mut backends = IndexMap::<_, Vec<_>>::new();
        self.points.iter().for_each(|point| {
            backends
                .entry(&point.figures.backend)
                .or_default()
                .push(point)
        });
        backends
    }

    fn grid(&self) -> Grid {
        let mut rows = Vec::new();
        for (backend, points) in self.by_backend() {
            for (position, point) in points.iter().enumerate() {
                let cell = |metric| {
                    let (now, before) = (
                        point.figures.get(metric),
                        points[..position]
                            .last()
                            .and_then(|it| it.figures.get(metric)),
                    );
                    let ratio = now
                        .zip(before.filter(|&it| it > 0.0))
                        .map(|(now, before)| format!("{:.2}×", now / before));
                    Value {
                        ratio,
                        is_failure: !point.figures.is_sound,
                        ..Value::plain(now.map(number))
                    }
                };
                let label = format!(
                    "{backend}, {} ({})",
                    point.started_at.strftime("%Y-%m-%d %H:%M"),
                    point.run
                );
                rows.push(Row {
                    label,
                    cells: self.metrics().map(cell).collect(),
                });
            }
        }
        Grid::new("run", self.metrics().map(Metric::heading).collect(), rows)
    }

    fn charts(&self, number_of_track: usize) -> Vec<Chart> {
        let days = |point: &Point| {
            point
                .started_at
                .duration_since(self.points[0].started_at)
                .as_secs_f64()
                / 86_400.0
        };
        let (scale, unit) = if self.points.iter().any(|point| days(point) > 2.0) {
            (1.0, "days since the first run")
        } else {
            (24.0, "hours since the first run")
        };
        let chart =
            |metric: Metric| {
                let mark = |point: &&Point| {
                    let value = point.figures.get(metric)?;
                    Some(Mark {
                        failed: !point.figures.is_sound,
                        ..Mark::new(
                            (days(point) * scale, value),
                            format!("{} in {}", number(value), point.run),
                        )
                    })
                };
                let series = self.by_backend().into_iter().enumerate().map(
                    |(position, (backend, points))| Series {
                        backend: backend.clone(),
                        position,
                        marks: points.iter().filter_map(mark).collect(),
                    },
                );
                let (name, title) = (
                    format!("{}-over-time-{}", metric.name, number_of_track + 1),
                    format!("{} over time", metric.label),
                );
                Chart {
                    name,
                    title,
                    x: Axis::Linear(unit),
                    y_label: metric.heading(),
                    has_lines: true,
                    series: series.collect(),
                }
            };
        self.metrics().map(chart).collect()
    }
}
