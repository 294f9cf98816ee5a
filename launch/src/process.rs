//! One engine's processes, which end with us however we end.

use std::collections::HashSet;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::{sleep, timeout};

use crate::descendants::{Descendants, KeeperIds};

pub(crate) const POLL: Duration = Duration::from_millis(50);
const TERM_PATIENCE: Duration = Duration::from_secs(20);
const KILL_PATIENCE: Duration = Duration::from_secs(2);
/// A shell adds this to the number of the signal that ended a command.
const SIGNALLED: i32 = 128;
const KEEPER: &str = include_str!("keeper.sh");

/// An engine that we started, and that answers.
#[derive(Clone, Copy, Debug)]
pub struct RunningEngine {
    pub(crate) ids: KeeperIds,
    /// Whether it runs out of our sight, as in a container.
    pub(crate) is_remote: bool,
    /// Tells this start from every other.
    pub start_id: u32,
    pub ready_in: Duration,
}

/// A command under its keeper. Dropping it kills them all.
pub(crate) struct ProcessTree {
    keeper: Child,
    pub(crate) ids: KeeperIds,
    reports: Lines<BufReader<ChildStdout>>,
    status: Option<ExitStatus>,
    /// After that, the ids may be another's.
    is_stopped: bool,
    _lifeline: Option<ChildStdin>,
}

impl ProcessTree {
    pub(crate) async fn spawn(
        words: &[String],
        directory: Option<&Path>,
        output: Stdio,
    ) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", KEEPER, "sh"]).args(words);
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(output);
        // Ctrl-C does not reach a group of its own.
        command.process_group(0);
        if let Some(directory) = directory {
            command.current_dir(directory);
        }
        // SAFETY: the closure makes two system calls, and allocates nothing.
        #[cfg(target_os = "linux")]
        unsafe {
            use rustix::process::{getpid, set_child_subreaper};
            command.pre_exec(|| Ok(set_child_subreaper(Some(getpid()))?));
        }

        let mut keeper = command.spawn()?;
        let id = keeper.id().expect("it has not been waited for");
        let mut reports = BufReader::new(keeper.stdout.take().expect("it is piped")).lines();
        let first_line = reports.next_line().await?.unwrap_or_default();
        let watcher = first_line.parse().map_err(io::Error::other)?;
        Ok(Self {
            _lifeline: keeper.stdin.take(),
            keeper,
            ids: KeeperIds {
                keeper: id,
                watcher,
            },
            reports,
            status: None,
            is_stopped: false,
        })
    }

    pub(crate) async fn is_alive(&mut self) -> bool {
        timeout(Duration::ZERO, self.exit()).await.is_err()
    }

    /// Waits for the end of the command itself.
    pub(crate) async fn exit(&mut self) -> ExitStatus {
        if let Some(status) = self.status {
            return status;
        }
        let line = self.reports.next_line().await.ok().flatten();
        let wait_status = match line.and_then(|line| line.parse::<i32>().ok()) {
            Some(code) if (SIGNALLED + 1..SIGNALLED + 32).contains(&code) => code - SIGNALLED,
            Some(code) => code << 8,
            // Nothing else keeps the keeper from reporting.
            None => Signal::KILL.as_raw(),
        };
        *self.status.insert(ExitStatus::from_raw(wait_status))
    }

    /// Returns once its memory is free. If this is interrupted, it can be called again.
    pub(crate) async fn stop(&mut self) {
        if self.is_stopped {
            return;
        }
        let mut descendants = Descendants::of(self.ids);
        let group_of = |id: u32| getpgid(Some(pid(id))).ok();
        let mut groups: HashSet<Pid> = descendants
            .list()
            .into_iter()
            .filter_map(group_of)
            .collect();
        groups.insert(pid(self.ids.keeper));
        for group in groups {
            let _ = kill_process_group(group, Signal::TERM);
        }

        let leaving = async {
            while !descendants.list().is_empty() {
                sleep(POLL).await;
            }
        };
        let _ = timeout(TERM_PATIENCE, leaving).await;
        let killing = async {
            while kill_all(&mut descendants) {
                sleep(POLL).await;
            }
        };
        let _ = timeout(KILL_PATIENCE, killing).await;

        // Without its watcher the keeper ends by itself, and leaves no zombie.
        let _ = kill_process(pid(self.ids.watcher), Signal::KILL);
        let _ = timeout(KILL_PATIENCE, self.keeper.wait()).await;
        let _ = kill_process_group(pid(self.ids.keeper), Signal::KILL);
        self.is_stopped = true;
    }
}

impl Drop for ProcessTree {
    /// The keeper sees to any that this misses.
    fn drop(&mut self) {
        if !self.is_stopped {
            kill_all(&mut Descendants::of(self.ids));
        }
    }
}

/// Returns whether there were any.
fn kill_all(descendants: &mut Descendants) -> bool {
    let ids = descendants.list();
    for &id in &ids {
        let _ = kill_process(pid(id), Signal::KILL);
    }
    !ids.is_empty()
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32).expect("no child has the id 0")
}
