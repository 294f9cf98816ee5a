//! Finds all the processes of an engine, whatever groups and sessions they have made for themselves.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// These ask a daemon or another machine to run the engine.
const REMOTE_RUNNERS: [&str; 7] = [
    "docker",
    "docker-compose",
    "kubectl",
    "nerdctl",
    "srun",
    "ssh",
    "systemd-run",
];

/// The shell above an engine (see `keeper.sh`), and the one child of it that is not the engine's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeeperIds {
    pub(crate) keeper: u32,
    pub(crate) watcher: u32,
}

pub(crate) struct Descendants {
    of: KeeperIds,
    /// These never become descendants. Reading them again would take CPU from the engine that is measured.
    strangers: HashSet<u32>,
}

impl Descendants {
    pub(crate) fn of(keeper: KeeperIds) -> Self {
        Self {
            of: keeper,
            strangers: HashSet::new(),
        }
    }

    pub(crate) fn list(&mut self) -> Vec<u32> {
        let all = all_process_ids();
        self.strangers.retain(|id| all.contains(id));
        let unknown: Vec<u32> = all.difference(&self.strangers).copied().collect();
        let parents = parents_of(&unknown);

        let KeeperIds { keeper, watcher } = self.of;
        let parent_of = |id: &u32| parents.get(id).copied().flatten();
        let mut found = Vec::new();
        for &id in parents.keys().filter(|&&id| id != keeper && id != watcher) {
            let line: Vec<u32> = successors(Some(id), parent_of).take(all.len()).collect();
            let eldest = line[line.len() - 1];
            if line.contains(&keeper) {
                found.push(id);
            } else if parents.contains_key(&eldest) || self.strangers.contains(&eldest) {
                // Otherwise its parent has only just died, and the keeper may adopt it.
                self.strangers.insert(id);
            }
        }
        found.sort_unstable();
        found
    }

    /// The program that keeps the engine itself out of our sight, if there is one.
    pub(crate) fn remote_runner(&mut self) -> Option<&'static str> {
        let mut system = System::new();
        let processes = inspect(&mut system, &self.list(), ProcessRefreshKind::nothing());
        let is_running = |name: &&str| processes.iter().any(|process| process.name() == *name);
        REMOTE_RUNNERS.into_iter().find(is_running)
    }
}

fn parents_of(ids: &[u32]) -> HashMap<u32, Option<u32>> {
    let mut system = System::new();
    let processes = inspect(&mut system, ids, ProcessRefreshKind::nothing());
    let with_parent = |process: &Process| {
        let parent = process.parent().map(sysinfo::Pid::as_u32);
        (process.pid().as_u32(), parent)
    };
    processes.into_iter().map(with_parent).collect()
}

#[cfg(target_os = "linux")]
fn all_process_ids() -> HashSet<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn all_process_ids() -> HashSet<u32> {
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
