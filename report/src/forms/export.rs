//! Results for other tools: CSV for a spreadsheet, and HdrHistogram's log format.

use std::error::Error;
use std::time::Duration;

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use paceline_analysis::{Cell, Entry, Sample, Summary};
use paceline_run::metric::{Latency, Metric};

/// A row per backend, load and metric.
pub(crate) fn csv(summary: &Summary) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record([
        "backend",
        "concurrency",
        "rate",
        "replay",
        "requests",
        "failed",
        "exact",
        "metric",
        "value",
        "unit",
        "baseline",
        "ratio",
        "low",
        "high",
        "verdict",
        "shape",
        "outcome",
        "ineligible",
        "depth",
        "replicas",
    ])?;

    for figures in &summary.results {
        for (metric, value) in Metric::ALL
            .iter()
            .filter_map(|&metric| Some((metric, figures.get(metric)?)))
        {
            let versus = summary.comparisons.iter().find(|comparison| {
                comparison.backend == figures.backend
                    && comparison.load == figures.load
                    && comparison.metric == metric
            });
            let [low, high] = [0, 1].map(|end| Some(versus?.interval?[end]));
            table.serialize((
                (
                    as_text(&figures.backend),
                    figures.load.concurrency,
                    figures.load.rate,
                    figures.load.replay,
                ),
                (
                    figures.requests,
                    figures.failed,
                    figures.exact,
                    metric,
                    value,
                    metric.unit,
                ),
                (
                    versus.map(|comparison| as_text(&comparison.baseline)),
                    versus.and_then(|comparison| comparison.ratio),
                    low,
                    high,
                    versus.map(|comparison| comparison.coarse_verdict),
                    figures.load.shape,
                    versus.map(|comparison| comparison.verdict),
                    figures.ineligible.as_ref().map(|exclusion| exclusion.cause),
                    figures.load.depth,
                    figures.load.replicas,
                ),
            ))?;
        }
    }
    Ok(table.into_inner()?)
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_text(name: &str) -> String {
    if name.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{name}")
    } else {
        name.to_owned()
    }
}

/// A histogram per round, in microseconds, tagged `BACKEND/LOAD/LATENCY`.
pub(crate) fn histogram_log(entries: &[Entry]) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut log = Vec::new();
    let mut serializer = V2DeflateSerializer::new();
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("Values are in microseconds")
        .with_max_value_divisor(1e3)
        .begin_log_with(&mut log, &mut serializer)?;
    for Entry { cell, .. } in entries {
        for round in cell.rounds.values() {
            let start = Duration::from_micros(round.flow.started_micros().max(0) as u64);
            let length = Duration::from_secs_f64(round.flow.seconds());
            for (latency, name, _) in Latency::CHARTED {
                let histogram = in_microseconds(round.sample(latency))?;
                if histogram.is_empty() {
                    continue;
                }
                let tag = tag_of(cell, name);
                let written = writer.write_histogram(&histogram, start, length, Tag::new(&tag));
                written.map_err(|error| error.to_string())?;
            }
        }
    }
    Ok(log)
}

fn in_microseconds(sample: Sample) -> Result<Histogram<u64>, Box<dyn Error>> {
    let mut histogram = Histogram::new(3)?;
    match sample {
        Sample::Sorted(times) => {
            for &millis in times {
                histogram.record((f64::from(millis) * 1e3).round() as u64)?;
            }
        }
        Sample::Micros(gaps) => histogram.add(gaps)?,
    }
    Ok(histogram)
}

/// The format allows neither commas nor white space in a tag.
fn tag_of(cell: &Cell, latency: &str) -> String {
    let load = cell.load.to_string().replace('/', " per ");
    let tag = format!("{}/{load}/{latency}", cell.backend);
    tag.replace(
        |character: char| character == ',' || character.is_whitespace(),
        "_",
    )
}
