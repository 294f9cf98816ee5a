//! Starts and stops the backends that have a `command`, so that only one holds the GPU at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use paceline_catalog::Backend;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::BenchError;
use crate::profile::Step;
use crate::store::EngineStart;

const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(900);
/// How long an engine gets to exit by itself before it is killed.
const STOP_PATIENCE: Duration = Duration::from_secs(20);
const MAX_FILE_NAME_BYTES: usize = 200;
const LOG_END_BYTES: u64 = 600;
const ORPHAN_PATIENCE: Duration = Duration::from_millis(2500);
const POLL: Duration = Duration::from_millis(50);

/// Reads a process group's id, and ends that group when its input closes: which it does however we die.
const WATCHDOG: &str = r#"read group || exit; read _; kill -s TERM -- "-$group" && sleep 2 && kill -s KILL -- "-$group""#;

pub(crate) struct Supervisor {
    log_folder: PathBuf,
    running: Option<Process>,
}

/// In a process group of its own, since engines start workers. Dropping it kills them all.
struct Process {
    backend: String,
    child: Child,
    group: Option<Pid>,
    log_path: PathBuf,
    /// Once it answers.
    ready: Option<RunningEngine>,
    /// The loads at which this start has had a turn.
    measured_loads: Vec<Step>,
    _watchdog: Child,
}

/// An engine that we started, and that answers.
#[derive(Clone, Copy)]
pub(super) struct RunningEngine {
    pub(super) group: Pid,
    pub(super) start: EngineStart,
    pub(super) ready_in: Duration,
}

impl Supervisor {
    pub(crate) fn new(log_folder: &Path) -> Self {
        Self {
            log_folder: log_folder.to_owned(),
            running: None,
        }
    }

    /// Makes `backend` the only managed one that runs. Returns whether it has just been started.
    pub(crate) async fn switch_to(&mut self, backend: &Backend) -> Result<bool, BenchError> {
        if let Some(process) = &mut self.running
            && process.backend == backend.name
            && matches!(process.child.try_wait(), Ok(None))
        {
            return Ok(false);
        }
        self.stop().await;
        let Some((program, arguments)) = backend.config.command.split_first() else {
            return Ok(false);
        };
        let failed =
            |problem: String| BenchError::Failed(format!("backend `{}`: {problem}", backend.name));
        // One that was killed with the run before takes a moment to go.
        let falls_silent = async {
            while backend.check_health().await.is_ok() {
                sleep(POLL).await;
            }
        };
        if timeout(ORPHAN_PATIENCE, falls_silent).await.is_err()
            && backend.check_health().await.is_ok()
        {
            return Err(failed(format!(
                "something already answers at {}, and would be measured instead of its `command`",
                backend.link.base()
            )));
        }
        let log_path = self.log_path(&backend.name);
        let spawn = || {
            let log = File::options().create(true).append(true).open(&log_path)?;
            Command::new(program)
                .args(arguments)
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log)
                .process_group(0)
                .spawn()
        };
        tracing::info!(backend = backend.name, "starting");
        let mut watchdog =
            watchdog().map_err(|error| failed(format!("cannot run `sh`: {error}")))?;
        let child = spawn().map_err(|error| failed(format!("cannot run `{program}`: {error}")))?;
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        if let Some((input, id)) = watchdog.stdin.as_mut().zip(child.id()) {
            let _ = input.write_all(format!("{id}\n").as_bytes()).await;
        }
        let name = backend.name.clone();
        let process = self.running.insert(Process {
            backend: name,
            child,
            group,
            log_path,
            ready: None,
            measured_loads: Vec::new(),
            _watchdog: watchdog,
        });

        let started = std::time::Instant::now();
        let patience = backend
            .config
            .start_timeout
            .unwrap_or(DEFAULT_START_TIMEOUT);
        let ready = async {
            while backend.check_health().await.is_err() || backend.identify().await.is_err() {
                sleep(POLL).await;
            }
        };
        let problem = tokio::select! {
            ready = timeout(patience, ready) => ready.err().map(|_| format!("not ready within {patience:?} (`start_timeout`)")),
            status = process.child.wait() => {
                let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                Some(format!("its `command` ended before it was ready ({status})"))
            }
        };
        if let Some(problem) = problem {
            let error = failed(format!(
                "{problem}; its output is in {}",
                process.log_path.display()
            ));
            self.stop().await;
            return Err(error);
        }
        process.ready = group.map(|group| RunningEngine {
            group,
            start: EngineStart(rand::random()),
            ready_in: started.elapsed(),
        });
        Ok(true)
    }

    /// Like [`Self::switch_to`], but never leaves a start running that has had a turn at this load.
    /// Rounds that shared a start would share its luck, and be one sample.
    pub(super) async fn start_for_measuring(
        &mut self,
        backend: &Backend,
        load: Step,
    ) -> Result<bool, BenchError> {
        if let Some(process) = &self.running
            && process.measured_loads.contains(&load)
        {
            self.stop().await;
        }
        let is_new = self.switch_to(backend).await?;
        if let Some(process) = &mut self.running {
            process.measured_loads.push(load);
        }
        Ok(is_new)
    }

    pub(super) fn current(&self) -> Option<RunningEngine> {
        self.running.as_ref()?.ready
    }

    /// `why`, followed by the last lines that the backend's command wrote.
    pub(crate) fn with_end_of_log(&self, why: &str, backend: &str) -> String {
        match self.end_of_log(backend) {
            Some(end) => format!("{why}. Its log ends: {end}"),
            None => why.to_owned(),
        }
    }

    fn end_of_log(&self, backend: &str) -> Option<String> {
        let (mut log, mut end) = (File::open(self.log_path(backend)).ok()?, Vec::new());
        let skipped = log.metadata().ok()?.len().saturating_sub(LOG_END_BYTES);
        log.seek(SeekFrom::Start(skipped))
            .and_then(|_| log.read_to_end(&mut end))
            .ok()?;
        let text = String::from_utf8_lossy(&end);
        let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
        (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(3)..].join(" | "))
    }

    fn log_path(&self, backend: &str) -> PathBuf {
        let name = backend.replace(|character: char| !character.is_alphanumeric(), "-");
        // The end of a long name is what tells it from the others.
        let name = &name[name.ceil_char_boundary(name.len().saturating_sub(MAX_FILE_NAME_BYTES))..];
        self.log_folder.join(format!("{name}.log"))
    }

    /// How the engine that should be running has ended, if it has.
    pub(crate) async fn death(&mut self) -> Option<String> {
        let process = self.running.as_mut()?;
        // Its sockets close a moment before it can be waited for.
        let status = timeout(4 * POLL, process.child.wait()).await.ok()?.ok()?;
        Some(format!(
            "its `command` died ({status}); its output is in {}",
            process.log_path.display()
        ))
    }

    /// Returns once the engine's memory is free.
    pub(crate) async fn stop(&mut self) {
        // It stays in `self` meanwhile, so that a stop which is interrupted can be taken up again.
        let Some(Process {
            child,
            group: Some(group),
            ..
        }) = &mut self.running
        else {
            return;
        };
        for signal in [Signal::TERM, Signal::KILL] {
            let _ = kill_process_group(*group, signal);
            let gone = async {
                let _ = child.wait().await;
                while test_kill_process_group(*group).is_ok() {
                    sleep(POLL).await;
                }
            };
            if timeout(
                if signal == Signal::TERM {
                    STOP_PATIENCE
                } else {
                    STOP_PATIENCE / 10
                },
                gone,
            )
            .await
            .is_ok()
            {
                break;
            }
        }
        if let Some(mut stopped) = self.running.take() {
            // The id may be another's by now.
            stopped.group = None;
        }
    }
}

/// In a group of its own, which Ctrl-C does not reach. Dropping it kills it before it can act.
fn watchdog() -> std::io::Result<Child> {
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", WATCHDOG])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.process_group(0).kill_on_drop(true).spawn()
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
