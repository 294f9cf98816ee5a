//! Starts and stops the backends that have a `command`, so that only one holds the GPU at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use paceline_catalog::{Backend, Secrets};
use tokio::time::{sleep, timeout};

use crate::descendants::Descendants;
use crate::port::{self, Occupant};
use crate::process::{POLL, ProcessTree, RunningEngine};

pub const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(900);
/// An engine's sockets close a moment before it can be waited for.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);
/// A shell's exit status.
const NOT_FOUND: i32 = 127;
const MAX_FILE_NAME_BYTES: usize = 200;
const LOG_END_BYTES: usize = 600;
/// More is read than is shown, so that no secret is cut in two before it is struck.
const LOG_READ_BYTES: u64 = 16_384;
const LOG_END_LINES: usize = 3;

#[derive(Clone, Debug, thiserror::Error)]
#[error("backend `{backend}`: {problem}")]
pub struct LaunchError {
    backend: String,
    problem: String,
}

impl LaunchError {
    pub(crate) fn new(backend: &Backend, problem: impl Into<String>) -> Self {
        Self {
            backend: backend.name.clone(),
            problem: problem.into(),
        }
    }
}

pub struct Supervisor {
    /// Without one, an engine's output joins our own diagnostics.
    log_folder: Option<PathBuf>,
    started: Option<Started>,
}

struct Started {
    backend: String,
    processes: ProcessTree,
    /// Once it answers.
    ready: Option<RunningEngine>,
    /// What [`Supervisor::fresh_for`] has given this start out for.
    uses: Vec<String>,
}

impl Supervisor {
    pub fn new(log_folder: &Path) -> Self {
        Self {
            log_folder: Some(log_folder.to_owned()),
            started: None,
        }
    }

    pub(crate) fn logging_to_stderr() -> Self {
        Self {
            log_folder: None,
            started: None,
        }
    }

    /// Stops any other engine of ours, and starts `backend` if it has a `command` and is not running.
    /// Returns whether it has just been started.
    pub async fn switch_to(&mut self, backend: &Backend) -> Result<bool, LaunchError> {
        if let Some(started) = &mut self.started
            && started.backend == backend.name
            && started.processes.is_alive().await
        {
            return Ok(false);
        }
        self.stop().await;
        if backend.config.command.is_empty() {
            return Ok(false);
        }

        if let Err(problem) = self.start(backend).await {
            self.stop().await;
            return Err(LaunchError::new(backend, problem));
        }
        Ok(true)
    }

    /// Like [`Self::switch_to`], but never gives one start out twice for the same `purpose`. Two
    /// measurements that shared a start would share its luck.
    pub async fn fresh_for(
        &mut self,
        backend: &Backend,
        purpose: String,
    ) -> Result<bool, LaunchError> {
        if self
            .started
            .as_ref()
            .is_some_and(|started| started.uses.contains(&purpose))
        {
            self.stop().await;
        }
        let is_new = self.switch_to(backend).await?;
        if let Some(started) = &mut self.started {
            started.uses.push(purpose);
        }
        Ok(is_new)
    }

    async fn start(&mut self, backend: &Backend) -> Result<(), String> {
        let address = backend.link.base();
        let is_taken = |by: &str| {
            format!(
                "{by} already answers at {address}, and would be taken for the engine of its `command`"
            )
        };
        let occupant = port::settled_occupant(&backend.link).await;
        if occupant == Occupant::Engine {
            return Err(is_taken("something"));
        }

        tracing::info!(backend = backend.name, "starting");
        let log = self.log_path(&backend.name);
        let processes = spawn(backend, log.as_deref()).await;
        let processes = processes.map_err(|error| format!("cannot run its `command`: {error}"))?;
        let started = self.started.insert(Started {
            backend: backend.name.clone(),
            processes,
            ready: None,
            uses: Vec::new(),
        });

        let waited = wait_until_ready(backend, &mut started.processes).await;
        let ready_in = waited.map_err(|problem| pointing_to(log.as_deref(), problem))?;
        let ids = started.processes.ids;
        if occupant == Occupant::Nothing
            && let Some(stranger) = port::older_listener(&backend.link, ids).await
        {
            return Err(is_taken(&stranger));
        }

        let runner = Descendants::of(ids).remote_runner();
        if let Some(runner) = runner {
            tracing::warn!(
                backend = backend.name,
                "the engine runs behind `{runner}`, out of sight: its memory and CPU are not measured, \
                 and it outlives us unless `{runner}` passes SIGTERM on"
            );
        }
        started.ready = Some(RunningEngine {
            ids,
            is_remote: runner.is_some(),
            start_id: rand::random(),
            ready_in,
        });
        Ok(())
    }

    pub fn current(&self) -> Option<RunningEngine> {
        self.started.as_ref()?.ready
    }

    /// How the engine that should be running has ended, if it has.
    pub async fn death(&mut self) -> Option<String> {
        let started = self.started.as_mut()?;
        let status = timeout(EXIT_PATIENCE, started.processes.exit())
            .await
            .ok()?;
        let log = self.log_path(&self.started.as_ref()?.backend);
        let problem = format!("its `command` died ({status})");
        Some(pointing_to(log.as_deref(), problem))
    }

    /// Waits for the engine's `command` to end by itself.
    pub(crate) async fn exit(&mut self) -> ExitStatus {
        match &mut self.started {
            Some(started) => started.processes.exit().await,
            None => std::future::pending().await,
        }
    }

    /// Returns once the engine's memory is free.
    pub async fn stop(&mut self) {
        // It stays in `self` meanwhile, so that a stop which is interrupted can be taken up again.
        if let Some(started) = &mut self.started {
            started.processes.stop().await;
        }
        self.started = None;
    }

    /// `why`, followed by the last lines that the backend's command wrote.
    pub fn with_end_of_log(&self, why: &str, backend: &Backend) -> String {
        let log = self.log_path(&backend.name);
        match log.and_then(|path| end_of_log(&path, &backend.config.secrets())) {
            Some(end) => format!("{why}. Its log ends: {end}"),
            None => why.to_owned(),
        }
    }

    fn log_path(&self, backend: &str) -> Option<PathBuf> {
        let name = backend.replace(|character: char| !character.is_alphanumeric(), "-");
        // The end of a long name is what tells it from the others.
        let cut = name.ceil_char_boundary(name.len().saturating_sub(MAX_FILE_NAME_BYTES));
        Some(
            self.log_folder
                .as_ref()?
                .join(format!("{}.log", &name[cut..])),
        )
    }
}

fn pointing_to(log: Option<&Path>, problem: String) -> String {
    match log {
        Some(log) => format!("{problem}; its output is in {}", log.display()),
        None => problem,
    }
}

async fn spawn(backend: &Backend, log: Option<&Path>) -> std::io::Result<ProcessTree> {
    let output = match log {
        Some(log) => File::options().create(true).append(true).open(log)?.into(),
        None => Stdio::inherit(),
    };
    let directory = backend.config.directory.as_deref();
    ProcessTree::spawn(&backend.config.launch_command(), directory, output).await
}

/// Returns how long that took.
async fn wait_until_ready(
    backend: &Backend,
    processes: &mut ProcessTree,
) -> Result<Duration, String> {
    let started = Instant::now();
    let patience = backend
        .config
        .start_timeout
        .unwrap_or(DEFAULT_START_TIMEOUT);
    let answering = async {
        while backend.check_health().await.is_err() || backend.identify().await.is_err() {
            sleep(POLL).await;
        }
    };
    tokio::select! {
        answered = timeout(patience, answering) => match answered {
            Ok(()) => Ok(started.elapsed()),
            Err(_) => Err(format!("not ready within {patience:?} (`start_timeout`)")),
        },
        status = processes.exit() => Err(match status.code() {
            Some(NOT_FOUND) => "its `command` names a program that was not found".to_owned(),
            _ => format!("its `command` ended before it was ready ({status})"),
        }),
    }
}

fn end_of_log(path: &Path, secrets: &Secrets) -> Option<String> {
    let mut log = File::open(path).ok()?;
    let skipped = log.metadata().ok()?.len().saturating_sub(LOG_READ_BYTES);
    log.seek(SeekFrom::Start(skipped)).ok()?;
    let mut end = Vec::new();
    log.read_to_end(&mut end).ok()?;

    let text = secrets.strike(&String::from_utf8_lossy(&end));
    let text = &text[text.ceil_char_boundary(text.len().saturating_sub(LOG_END_BYTES))..];
    let lines: Vec<&str> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .collect();
    let last_lines = &lines[lines.len().saturating_sub(LOG_END_LINES)..];
    (!last_lines.is_empty()).then(|| last_lines.join(" | "))
}
