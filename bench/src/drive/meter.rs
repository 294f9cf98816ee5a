//! What an engine uses while it has its turn: memory, CPU and power.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use paceline_catalog::Backend;
use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio_util::sync::CancellationToken;

use super::power::PowerSource;
use crate::store::{Resources, Window};

const INTERVAL: Duration = Duration::from_millis(250);

/// The means over one interval.
struct Sample {
    span: Window,
    cores: Option<f64>,
    watts: Option<f64>,
}

#[derive(Default)]
pub(super) struct Readings {
    samples: Vec<Sample>,
    peak_bytes: Option<u64>,
}

/// `group` is the engine's process group, if we started it.
pub(super) async fn watch(
    backend: &Backend,
    group: Option<Pid>,
    over: &CancellationToken,
) -> Readings {
    let (mut power, mut readings) = (PowerSource::of(backend), Readings::default());
    let (mut system, mut cpu_ms, mut last) = (System::new(), HashMap::new(), None);
    while group.is_some() || power.is_some() {
        let is_last = over.is_cancelled();
        if let Some(group) = group {
            let wanted = ProcessRefreshKind::nothing()
                .with_cpu()
                .with_memory()
                .without_tasks();
            system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
            // SAFETY: it takes and gives plain numbers. rustix's own cannot give the 0 of a kernel thread.
            let is_member = |id: u32| unsafe { libc::getpgid(id as i32) } == group.as_raw_pid();
            let members = Vec::from_iter(
                system
                    .processes()
                    .values()
                    .filter(|process| is_member(process.pid().as_u32())),
            );
            // By process, so that the time of one that has ended stays in the sum.
            cpu_ms.extend(
                members
                    .iter()
                    .map(|process| (process.pid(), process.accumulated_cpu_time())),
            );
            readings.peak_bytes = readings
                .peak_bytes
                .max(Some(members.iter().map(|process| process.memory()).sum()));
        }
        let (now, used) = (
            (Timestamp::now(), Instant::now()),
            cpu_ms.values().sum::<u64>() as f64 / 1e3,
        );
        let watts = async { power.as_mut()?.watts().await }.await;
        if let Some(((start, then), before)) = last.replace((now, used)) {
            let cores = group.map(|_| (used - before) / (now.1 - then).as_secs_f64());
            readings.samples.push(Sample {
                span: Window { start, end: now.0 },
                cores,
                watts,
            });
        }
        if is_last {
            break;
        }
        over.run_until_cancelled(tokio::time::sleep(INTERVAL)).await;
    }
    if backend
        .config
        .power
        .as_ref()
        .is_some_and(|source| source != "none")
        && readings.samples.iter().all(|it| it.watts.is_none())
    {
        tracing::warn!(backend = backend.name, "`power` cannot be read");
    }
    readings
}

impl Readings {
    /// Over the time that throughput is counted for.
    pub(super) fn within(&self, window: Option<Window>, ready: Option<Duration>) -> Resources {
        let mean = |pick: fn(&Sample) -> Option<f64>| {
            let weighted = self.samples.iter().filter_map(|sample| {
                let Window { start, end } = window.unwrap_or(sample.span);
                let seconds = sample
                    .span
                    .end
                    .min(end)
                    .duration_since(sample.span.start.max(start))
                    .as_secs_f64();
                (seconds > 0.0).then_some((pick(sample)? * seconds, seconds))
            });
            weighted
                .reduce(|a, b| (a.0 + b.0, a.1 + b.1))
                .map(|(sum, seconds)| sum / seconds)
        };
        Resources {
            ready_s: ready.map(|time| time.as_secs_f64()),
            peak_memory_mib: self
                .peak_bytes
                .map(|bytes| bytes as f64 / f64::from(1 << 20)),
            cpu_cores: mean(|sample| sample.cores),
            power_watts: mean(|sample| sample.watts),
        }
    }
}
