//! What an engine uses while it is watched: memory, CPU and power.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use paceline_catalog::Backend;
use sysinfo::{ProcessRefreshKind, System};
use tokio_util::sync::CancellationToken;

use crate::descendants::{Descendants, KeeperIds, inspect};
use crate::power::{PowerReading, PowerSource};
use crate::process::RunningEngine;

const INTERVAL: Duration = Duration::from_millis(250);

/// All but the power are known only of an engine that we started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub peak_memory_mib: Option<f64>,
    pub cpu_cores: Option<f64>,
    pub power_watts: Option<f64>,
}

#[derive(Default)]
pub struct Readings {
    peak_bytes: Option<u64>,
    cpu_seconds: Rates,
    joules: Rates,
}

/// How fast a counter rose, over each span between two readings of it.
#[derive(Default)]
struct Rates {
    spans: Vec<(Range<Timestamp>, f64)>,
    /// The latest value, and since when the counter has had it, where that is known.
    latest: Option<(f64, Option<Timestamp>)>,
}

/// The processes of one engine.
struct ProcessMeter {
    descendants: Descendants,
    system: System,
    /// By process, so that the time of one that has ended stays in the sum.
    cpu_millis: HashMap<sysinfo::Pid, u64>,
}

impl Readings {
    /// Watches until `over` is cancelled. `engine` is given if we started it.
    pub async fn take(
        backend: &Backend,
        engine: Option<RunningEngine>,
        over: &CancellationToken,
    ) -> Self {
        let in_sight = engine.filter(|engine| !engine.is_remote);
        let mut processes = in_sight.map(|engine| ProcessMeter::new(engine.ids));
        let mut power = PowerSource::of(backend, engine.map(|engine| engine.ids));
        let mut readings = Self::default();

        while processes.is_some() || power.is_some() {
            let is_last = over.is_cancelled();
            if let Some(processes) = &mut processes {
                let (cpu_seconds, bytes) = processes.read();
                readings
                    .cpu_seconds
                    .add_total(Timestamp::now(), cpu_seconds);
                readings.peak_bytes = readings.peak_bytes.max(Some(bytes));
            }
            if let Some(power) = &mut power
                && let Some(reading) = power.read().await
            {
                readings.joules.add_power(Timestamp::now(), reading);
            }

            if is_last {
                break;
            }
            over.run_until_cancelled(tokio::time::sleep(INTERVAL)).await;
        }
        readings.warn_of_missing_power(backend);
        readings
    }

    /// The means over a window of time, or over all of it, and the peak.
    pub fn usage(&self, window: Option<Range<Timestamp>>) -> Usage {
        let window = window.unwrap_or(Timestamp::MIN..Timestamp::MAX);
        Usage {
            peak_memory_mib: self
                .peak_bytes
                .map(|bytes| bytes as f64 / f64::from(1 << 20)),
            cpu_cores: self.cpu_seconds.mean_within(&window),
            power_watts: self.joules.mean_within(&window),
        }
    }

    fn warn_of_missing_power(&self, backend: &Backend) {
        let is_asked_for = backend
            .config
            .power
            .as_ref()
            .is_some_and(|source| source != "none");
        if !is_asked_for || !self.joules.spans.is_empty() {
            return;
        }
        if self.joules.latest.is_some() {
            tracing::warn!(
                backend = backend.name,
                "the energy counter was not updated twice during this round; lower the exporter's \
                 --collect-interval, or make rounds longer"
            );
        } else {
            tracing::warn!(backend = backend.name, "`power` cannot be read");
        }
    }
}

impl Rates {
    fn add_total(&mut self, now: Timestamp, total: f64) {
        if let Some((before, Some(since))) = self.latest.replace((total, Some(now)))
            && total >= before
            && now > since
        {
            let seconds = now.duration_since(since).as_secs_f64();
            self.spans.push((since..now, (total - before) / seconds));
        }
    }

    fn add_power(&mut self, now: Timestamp, reading: PowerReading) {
        match (reading, self.latest) {
            (PowerReading::Joules(total), _) => self.add_total(now, total),
            // Its age is unknown until it has been seen to change.
            (PowerReading::SampledJoules(total), None) => self.latest = Some((total, None)),
            (PowerReading::SampledJoules(total), Some((before, _))) if total == before => {}
            (PowerReading::SampledJoules(total), _) => self.add_total(now, total),
            (PowerReading::Watts(watts), latest) => {
                let (before, since) = latest.unwrap_or_default();
                let seconds = now.duration_since(since.unwrap_or(now)).as_secs_f64();
                self.add_total(now, before + watts * seconds);
            }
        }
    }

    fn mean_within(&self, window: &Range<Timestamp>) -> Option<f64> {
        let mut amount = 0.0;
        let mut seconds = 0.0;
        for (span, rate) in &self.spans {
            let overlap = span
                .end
                .min(window.end)
                .duration_since(span.start.max(window.start));
            let overlap = overlap.as_secs_f64().max(0.0);
            amount += rate * overlap;
            seconds += overlap;
        }
        (seconds > 0.0).then(|| amount / seconds)
    }
}

impl ProcessMeter {
    fn new(keeper: KeeperIds) -> Self {
        Self {
            descendants: Descendants::of(keeper),
            system: System::new(),
            cpu_millis: HashMap::new(),
        }
    }

    /// The CPU seconds so far, and the bytes resident now.
    fn read(&mut self) -> (f64, u64) {
        let details = ProcessRefreshKind::nothing().with_cpu().with_memory();
        let mut bytes = 0;
        for process in inspect(&mut self.system, &self.descendants.list(), details) {
            self.cpu_millis
                .insert(process.pid(), process.accumulated_cpu_time());
            bytes += process.memory();
        }
        (self.cpu_millis.values().sum::<u64>() as f64 / 1e3, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of an exporter that copies a counter of 200 W every 30 s, read each second from second 29 on.
    fn sampled_watts(until: i64) -> Option<f64> {
        let mut rates = Rates::default();
        for second in 29..until {
            let joules = 200.0 * (second / 30 * 30) as f64;
            rates.add_power(
                Timestamp::from_second(second).unwrap(),
                PowerReading::SampledJoules(joules),
            );
        }
        rates.mean_within(&(Timestamp::MIN..Timestamp::MAX))
    }

    #[test]
    fn a_counter_that_is_seldom_updated_gives_the_true_power_or_none() {
        assert_eq!(sampled_watts(40), None);
        assert_eq!(sampled_watts(100), Some(200.0));
    }
}
