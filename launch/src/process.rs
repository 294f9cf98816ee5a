//! One engine's process group, which ends with us however we end.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

pub(crate) const POLL: Duration = Duration::from_millis(50);
/// Each signal, and how long the engine then gets to go.
const STOP_SIGNALS: [(Signal, Duration); 2] = [
    (Signal::TERM, Duration::from_secs(20)),
    (Signal::KILL, Duration::from_secs(2)),
];

/// Reads a process group's id, and ends that group when its input closes: which it does however we die.
const WATCHDOG: &str = r#"read group || exit; read _; kill -s TERM -- "-$group" && sleep 2 && kill -s KILL -- "-$group""#;

/// An engine that we started, and that answers.
#[derive(Clone, Copy, Debug)]
pub struct RunningEngine {
    pub(crate) group: Pid,
    /// Tells this start from every other.
    pub start_id: u32,
    pub ready_in: Duration,
}

/// Engines start workers, so each gets a group of its own. Dropping it kills them all.
pub(crate) struct ProcessGroup {
    leader: Child,
    pub(crate) id: Pid,
    /// After that, the id may be another's.
    is_stopped: bool,
    _watchdog: Child,
}

impl ProcessGroup {
    /// Its output is added to the file `log`.
    pub(crate) async fn spawn(program: &str, arguments: &[String], log: &Path) -> io::Result<Self> {
        let mut watchdog = spawn_watchdog()?;
        let log = File::options().create(true).append(true).open(log)?;
        let leader = Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()?;

        let id = leader.id().and_then(|id| Pid::from_raw(id as i32));
        let id = id.expect("a child has an id until it is waited for");
        if let Some(input) = &mut watchdog.stdin {
            let _ = input
                .write_all(format!("{}\n", id.as_raw_pid()).as_bytes())
                .await;
        }
        Ok(Self {
            leader,
            id,
            is_stopped: false,
            _watchdog: watchdog,
        })
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        matches!(self.leader.try_wait(), Ok(None))
    }

    pub(crate) async fn exit(&mut self) -> io::Result<ExitStatus> {
        self.leader.wait().await
    }

    /// Returns once its memory is free. If this is interrupted, it can be called again.
    pub(crate) async fn stop(&mut self) {
        for (signal, patience) in STOP_SIGNALS {
            let _ = kill_process_group(self.id, signal);
            if timeout(patience, self.until_empty()).await.is_ok() {
                break;
            }
        }
        self.is_stopped = true;
    }

    async fn until_empty(&mut self) {
        let _ = self.leader.wait().await;
        while test_kill_process_group(self.id).is_ok() {
            sleep(POLL).await;
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if !self.is_stopped {
            let _ = kill_process_group(self.id, Signal::KILL);
        }
    }
}

/// In a group of its own, which Ctrl-C does not reach. Dropping it kills it before it can act.
fn spawn_watchdog() -> io::Result<Child> {
    Command::new("/bin/sh")
        .args(["-c", WATCHDOG])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
}

/// The ids of a group's processes.
pub(crate) fn members(group: Pid) -> Vec<u32> {
    // SAFETY: it takes and gives plain numbers. rustix's own cannot give the 0 of a kernel thread.
    let group_of = |id: u32| unsafe { libc::getpgid(id as i32) };
    let mut ids = all_process_ids();
    ids.retain(|&id| group_of(id) == group.as_raw_pid());
    ids
}

/// Reading each process's files, as sysinfo does, would take CPU from the engine that is measured.
#[cfg(target_os = "linux")]
fn all_process_ids() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn all_process_ids() -> Vec<u32> {
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing());
    system.processes().keys().map(|id| id.as_u32()).collect()
}

/// Those of `ids` that still exist, in that order, with the `details` that are asked for.
pub(crate) fn inspect<'a>(
    system: &'a mut System,
    ids: &[u32],
    details: ProcessRefreshKind,
) -> Vec<&'a Process> {
    let ids: Vec<sysinfo::Pid> = ids.iter().copied().map(sysinfo::Pid::from_u32).collect();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&ids),
        true,
        details.without_tasks(),
    );
    ids.iter().filter_map(|&id| system.process(id)).collect()
}
