//! Results for other tools: CSV for a spreadsheet, and HdrHistogram's log format.

use std::error::Error;
use std::time::Duration;

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use paceline_analysis::{Entry, Sample, Summary};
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
    for (cell, round) in entries.iter().flat_map(|entry| {
        entry
            .cell
            .rounds
            .values()
            .map(move |round| (entry.cell, round))
    }) {
        for latency in Latency::ALL
            .into_iter()
            .filter(|&latency| round.sample(latency).count() > 0)
        {
            let mut histogram = Histogram::<u64>::new(3)?;
            match round.sample(latency) {
                Sample::Sorted(times) => times.iter().try_for_each(|&millis| {
                    histogram.record((f64::from(millis) * 1e3).round() as u64)
                })?,
                Sample::Micros(gaps) => histogram.add(gaps)?,
            }

            let tag = format!(
                "{}/{}/{}",
                cell.backend,
                cell.load.to_string().replace('/', " per "),
                latency.name()
            )
            .replace(
                |character: char| character == ',' || character.is_whitespace(),
                "_",
            );

            let start = Duration::from_micros(round.flow.started_micros().max(0) as u64);
            let length = Duration::from_secs_f64(round.flow.seconds());
            writer
                .write_histogram(&histogram, start, length, Tag::new(&tag))
                .map_err(|error| error.to_string())?;
        }
    }
    Ok(log)
}
