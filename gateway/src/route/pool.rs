//! Connections to one engine, kept between calls.
//!
//! pingora's own pool spawns a task and makes a system call for each use. This one only looks, when
//! it takes a connection out, whether the engine has closed it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use async_trait::async_trait;
use futures::FutureExt;
use paceline_catalog::{Link, POOL_IDLE, network_error};
use paceline_protocol::{ApiError, ErrorKind};
use parking_lot::Mutex;
use pingora_core::connectors::{L4Connect, TransportConnector};
use pingora_core::protocols::http::v1::client::HttpSession;
use pingora_core::protocols::{Stream, l4};
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{ErrorType, OrErr};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

const MAX_IDLE_CONNECTIONS: usize = 1024;

#[derive(Default)]
pub(crate) struct Pool {
    /// The oldest first.
    idle: Mutex<VecDeque<(Stream, Instant)>>,
    /// The address that last worked.
    peer: ArcSwapOption<HttpPeer>,
}

impl Pool {
    pub(crate) fn take(&self) -> Option<Stream> {
        self.close_expired();
        let is_silent = |stream: &mut Stream| {
            tokio::task::unconstrained(stream.read_u8())
                .now_or_never()
                .is_none()
        };
        std::iter::from_fn(|| self.idle.lock().pop_back())
            .find_map(|(mut stream, _)| is_silent(&mut stream).then_some(stream))
    }

    /// Reads what is left of the reply, and keeps the connection if the engine allows.
    pub(crate) async fn give_back(&self, mut session: HttpSession) {
        while let Ok(Some(_)) = session.read_body_ref().await {}
        session.respect_keepalive();
        if let Some(stream) = session.reuse().await {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE_CONNECTIONS {
                idle.push_back((stream, Instant::now()));
            }
        }
    }

    pub(crate) fn close_expired(&self) {
        let mut idle = self.idle.lock();
        while idle
            .pop_front_if(|(_, since)| since.elapsed() > POOL_IDLE)
            .is_some()
        {}
    }

    /// Tries the address that last worked, then whatever the name resolves to now.
    pub(crate) async fn connect(
        &self,
        link: &Link,
        connector: &TransportConnector,
        patience: Duration,
    ) -> Result<Stream, ApiError> {
        let known = self.peer.load_full();
        let mut cause = "its name has no address".to_owned();
        if let Some(peer) = &known {
            match connector.new_stream(&**peer).await {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = theirs(&error)?,
            }
        }

        let failed = |cause: &dyn std::fmt::Display| {
            ApiError::unreachable(format!("cannot connect: {cause}"))
        };
        let addresses = timeout(patience, link.addresses()).await;
        for address in addresses
            .map_err(|error| failed(&error))?
            .map_err(|error| network_error(&error).within("cannot connect"))?
        {
            let mut peer = HttpPeer::new(
                address,
                link.base().scheme() == "https",
                link.host().to_owned(),
            );
            peer.options.total_connection_timeout = Some(patience);
            peer.options.custom_l4 = Some(Arc::new(PlainTcp(address)));
            if known
                .as_ref()
                .is_some_and(|known| known._address == peer._address)
            {
                continue;
            }

            match connector.new_stream(&peer).await {
                Ok(stream) => {
                    self.peer.store(Some(Arc::new(peer)));
                    return Ok(stream);
                }
                Err(error) => cause = theirs(&error)?,
            }
        }
        Err(failed(&cause))
    }
}

/// pingora's own way insists on `IP_BIND_ADDRESS_NO_PORT`, which emulators such as qemu-user refuse.
#[derive(Debug)]
struct PlainTcp(SocketAddr);

#[async_trait]
impl L4Connect for PlainTcp {
    async fn connect(
        &self,
        _: &l4::socket::SocketAddr,
    ) -> pingora_core::Result<l4::stream::Stream> {
        let connected = TcpStream::connect(self.0).await;
        Ok(connected
            .or_err(ErrorType::ConnectError, "no connection")?
            .into())
    }
}

/// The cause, unless it is this machine that has run short.
fn theirs(error: &pingora_core::Error) -> Result<String, ApiError> {
    Some(network_error(error.root_cause()))
        .filter(|error| error.kind == ErrorKind::Local)
        .map_or_else(|| Ok(cause_of(error)), Err)
}

/// The operating system's words where there are any, and otherwise all of pingora's.
pub(crate) fn cause_of(error: &pingora_core::Error) -> String {
    let whole = error.to_string();
    let innermost = whole
        .rsplit(" cause: ")
        .next()
        .filter(|cause| cause.contains("os error"));
    innermost.unwrap_or(&whole).trim().to_owned()
}
