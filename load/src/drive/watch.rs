//! Runs a measurement: its load, and beside it a watch on the engine's metrics and resources.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline_launch::Readings;
use paceline_run::store::{Resources, Shard, Window};
use tokio_util::sync::CancellationToken;

use super::lookahead::Lookahead;
use super::measurement::{Finished, Halt, Measurement, Purpose};
use super::scrape::Scraper;
use super::sender::Sender;
use super::{pace, window};

/// In a timetable, the engine's counters are first read this long before the load begins.
const FIRST_SCRAPE_LEAD: Duration = Duration::from_millis(100);

/// What has been built before the load begins.
enum Work {
    Sessions {
        counted: Lookahead,
        uncounted: Lookahead,
    },
    Window(Vec<window::Seated>),
}

pub(super) async fn run(measurement: Measurement) -> Result<Finished, Halt> {
    let measurement = Arc::new(measurement);
    let work = if measurement.is_windowed() {
        Work::Window(window::seat_users(&measurement).await?)
    } else {
        let (counted, uncounted) = tokio::join!(
            Lookahead::counted(&measurement),
            Lookahead::uncounted(&measurement)
        );
        Work::Sessions { counted, uncounted }
    };

    // Every shard would see the same engine.
    let is_watched = measurement.shard.index == 0 && measurement.purpose == Purpose::Measure;
    let mut scraper = None;
    measurement
        .pause(measurement.starts_in().saturating_sub(FIRST_SCRAPE_LEAD))
        .await;
    if is_watched {
        scraper = Scraper::start(&measurement.client.served.link).await;
    }
    measurement.pause(measurement.starts_in()).await;

    let sender = Arc::new(Sender::begin(measurement.clone()));
    let load_is_over = CancellationToken::new();
    let sending = async {
        match work {
            Work::Sessions { counted, uncounted } => {
                pace::send_all(&sender, counted, uncounted).await;
            }
            Work::Window(seated) => window::send_all(&sender, seated).await,
        }
        load_is_over.cancel();
    };

    // An engine takes a while to notice a client that has left, so cancelled requests look like another's.
    let is_alone = measurement.shard == Shard::WHOLE && measurement.spec.cancel == 0.0;
    let our_peak = || is_alone.then(|| sender.peak_sequences.load(Relaxed));
    let scraping = async { Some(scraper?.watch(&load_is_over, our_peak).await) };
    let metering = async {
        if !is_watched {
            return Readings::default();
        }
        Readings::take(
            &measurement.client.backend,
            measurement.process,
            &load_is_over,
        )
        .await
    };

    let (engine, readings, ()) = tokio::join!(scraping, metering, sending);

    sender.check()?;

    let window = *sender.window.lock();
    Ok(Finished {
        started_at: sender.started_at,
        engine,
        window,
        resources: resources(&measurement, &readings, window),
    })
}

/// Over the time that throughput is counted for.
fn resources(measurement: &Measurement, readings: &Readings, window: Option<Window>) -> Resources {
    let usage = readings.usage(window.map(|window| window.start..window.end));
    Resources {
        ready_s: measurement
            .process
            .map(|engine| engine.ready_in.as_secs_f64()),
        peak_memory_mib: usage.peak_memory_mib,
        cpu_cores: usage.cpu_cores,
        power_watts: usage.power_watts,
    }
}
