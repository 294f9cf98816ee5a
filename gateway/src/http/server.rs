//! Accepts connections and reads requests from them, until the gateway drains.

use std::sync::Arc;
use std::time::Duration;

use paceline_protocol::ApiError;
use pingora_core::ErrorType;
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_core::protocols::l4::stream::Stream as Transport;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::state::State;
use super::{routes, socket};
use crate::client::Client;

/// A request may already be on its way over a connection that looks idle when a drain begins.
const DRAIN_GRACE: Duration = Duration::from_millis(250);
/// Out of file descriptors, accepting again at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn accept(state: Arc<State>, listener: TcpListener) {
    while let Some(accepted) = state.draining.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                let serving = converse(state.clone(), stream);
                state.connections.spawn(
                    state
                        .shared
                        .stopping
                        .child_token()
                        .run_until_cancelled_owned(serving),
                );
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Returns `None` when the connection is over, for whatever reason.
async fn converse(state: Arc<State>, socket: TcpStream) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let mut stream = secure(&state, socket::buffered(socket)).await?;
    // Its own token, so that connections do not contend for one lock on every wake-up.
    let draining = state.draining.child_token();
    loop {
        let mut session = HttpSession::new(stream);
        session.set_read_timeout(None);
        let patience = state.active().config().timeouts.headers;
        let head = tokio::select! {
            biased;
            head = timeout(patience, session.read_request()) => head.ok()?,
            () = async { draining.cancelled().await; sleep(DRAIN_GRACE).await } => return None,
        };
        let active = state.active();
        match head {
            Ok(Some(_)) => {}
            Err(error) if error.etype() == &ErrorType::InvalidHTTPHeader => {
                Client::refuse_unread(
                    session,
                    &ApiError::new(400, "invalid_http", "the request is not valid HTTP/1.1"),
                )
                .await;
                return None;
            }
            _ => return None,
        }

        if draining.is_cancelled() {
            session.set_server_keepalive(None);
        }
        let mut client = Client::new(session, active.config());
        if let Err(error) = routes::handle(&state, &active, &mut client).await {
            state.shared.metrics.error_answered(&error);
            client.fail(&error).await;
        }
        stream = client.reuse().await?;
    }
}

async fn secure(state: &State, plain: Transport) -> Option<Stream> {
    let active = state.active();
    let Some(acceptor) = &active.tls else {
        return Some(Box::new(plain));
    };
    let handshake = timeout(
        active.config().timeouts.headers,
        Box::pin(acceptor.tls_handshake(plain)),
    );
    Some(Box::new(handshake.await.ok()?.ok()?))
}
