//! The sockets and signals that commands share.

use anyhow::Context;
use paceline_catalog::SetupError;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A bench opens thousands of connections at once; the kernel caps this at its own limit.
const BACKLOG: u32 = 16_384;

pub(crate) async fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let bad = |cause: &dyn std::fmt::Display| {
        SetupError::new(
            format!("`listen` = \"{address}\""),
            format!("{cause}; write it as 127.0.0.1:8080"),
        )
    };
    let resolved = tokio::net::lookup_host(address)
        .await
        .map_err(|error| bad(&error))?
        .min_by_key(|address| address.is_ipv6());
    let resolved = resolved.ok_or_else(|| bad(&"it has no address"))?;
    let socket = if resolved.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket
        .bind(resolved)
        .and_then(|()| socket.listen(BACKLOG))
        .with_context(|| format!("cannot listen on {address}"))
}

/// Listens, and logs where.
pub(crate) async fn announced(address: &str) -> anyhow::Result<TcpListener> {
    let listener = listen(address).await?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

/// For a job that has engines to stop and a report to write when it is told to end.
pub(crate) fn on_interruption() -> std::io::Result<CancellationToken> {
    let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
    if !is_under_nohup() {
        kinds.push(SignalKind::hangup());
    }
    on_signals(&kinds)
}

fn is_under_nohup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Cancelled by the first of these signals. They no longer end the process by themselves.
pub(crate) fn on_signals(kinds: &[SignalKind]) -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for &kind in kinds {
        let mut arrivals = signal(kind)?;
        let token = token.clone();
        tokio::spawn(async move {
            arrivals.recv().await;
            token.cancel();
        });
    }
    Ok(token)
}
