//! Makes sure that what answers at an engine's address is the engine that we started.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use paceline_catalog::Link;
use reqwest::{Method, StatusCode};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::descendants::KeeperIds;
use crate::process::POLL;

/// An engine that was killed with the run before takes a moment to go.
const ORPHAN_PATIENCE: Duration = Duration::from_millis(2500);
const REPLY_PATIENCE: Duration = Duration::from_secs(3);

/// What is at an address before its engine is started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occupant {
    Nothing,
    /// A tunnel or a proxy, with nothing behind it.
    Relay,
    /// Even one that is still loading, and so answers with an error or not at all.
    Engine,
}

/// Gives an engine that is there a little time to leave.
pub(crate) async fn settled_occupant(link: &Link) -> Occupant {
    let started = Instant::now();
    loop {
        let occupant = occupant(link).await;
        if occupant != Occupant::Engine || started.elapsed() > ORPHAN_PATIENCE {
            return occupant;
        }
        sleep(POLL).await;
    }
}

async fn occupant(link: &Link) -> Occupant {
    let addresses = link.addresses().await.unwrap_or_default();
    let connecting = timeout(REPLY_PATIENCE, TcpStream::connect(&addresses[..]));
    if !matches!(connecting.await, Ok(Ok(_))) {
        return Occupant::Nothing;
    }
    let asking = link
        .request(Method::GET, "/v1/models")
        .timeout(REPLY_PATIENCE);
    match asking.send().await.map(|response| response.status()) {
        Ok(StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT) => Occupant::Relay,
        Err(error) if !error.is_timeout() => Occupant::Relay,
        _ => Occupant::Engine,
    }
}

/// The process that listens at a loopback address, if it was launched before the process `ours`.
/// Some engines open their port only once they have loaded, which can be after we looked.
pub(crate) async fn older_listener(link: &Link, ours: KeeperIds) -> Option<String> {
    let mut addresses = link.addresses().await.ok()?;
    addresses.retain(|address| address.ip().is_loopback());
    find_older_listener(&addresses, ours)
}

#[cfg(not(target_os = "linux"))]
fn find_older_listener(_: &[SocketAddr], _: KeeperIds) -> Option<String> {
    None
}

#[cfg(target_os = "linux")]
fn find_older_listener(addresses: &[SocketAddr], ours: KeeperIds) -> Option<String> {
    use procfs::net::{self, TcpState};
    use procfs::process::{FDTarget, Process, all_processes};

    use crate::descendants::Descendants;

    /// These run for long, and open ports on behalf of a container or a remote engine.
    const FORWARDERS: [&str; 8] = [
        "conmon",
        "docker",
        "pasta",
        "rootless",
        "slirp4netns",
        "ssh",
        "systemd",
        "wsl",
    ];

    let serves = |own: SocketAddr, wanted: &SocketAddr| {
        own.port() == wanted.port() && (own.ip() == wanted.ip() || own.ip().is_unspecified())
    };
    let mut listeners: Vec<_> = [net::tcp(), net::tcp6()]
        .into_iter()
        .flatten()
        .flatten()
        .collect();
    listeners.retain(|socket| socket.state == TcpState::Listen);
    listeners.retain(|socket| {
        addresses
            .iter()
            .any(|wanted| serves(socket.local_address, wanted))
    });
    let mut unexplained: Vec<u64> = listeners.iter().map(|socket| socket.inode).collect();

    let sockets_of = |process: &Process| -> Vec<u64> {
        let descriptors = process.fd().into_iter().flatten().flatten();
        let inode = |target| {
            if let FDTarget::Socket(inode) = target {
                Some(inode)
            } else {
                None
            }
        };
        descriptors
            .filter_map(|descriptor| inode(descriptor.target))
            .collect()
    };

    for own in Descendants::of(ours)
        .list()
        .into_iter()
        .filter_map(|id| Process::new(id as i32).ok())
    {
        let sockets = sockets_of(&own);
        unexplained.retain(|inode| !sockets.contains(inode));
    }
    if unexplained.is_empty() {
        return None;
    }

    let holds_a_listener = |process: &Process| {
        sockets_of(process)
            .iter()
            .any(|inode| unexplained.contains(inode))
    };
    let start_time = |id: i32| Some(Process::new(id).ok()?.stat().ok()?.starttime);
    let our_start = start_time(ours.keeper as i32)?;
    for process in all_processes().ok()?.flatten() {
        let Ok(stat) = process.stat() else { continue };
        // An old script may have started its server only just now.
        let launched = start_time(stat.pgrp).unwrap_or(stat.starttime);
        let is_forwarder = FORWARDERS.iter().any(|name| stat.comm.starts_with(name));
        if launched < our_start && !is_forwarder && holds_a_listener(&process) {
            return Some(format!("`{}` (process {})", stat.comm, stat.pid));
        }
    }
    None
}
