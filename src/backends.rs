//! The arguments that say which backends there are, and the sockets and signals that commands share.

use std::path::PathBuf;

use anyhow::Context;
use paceline_catalog::{BackendConfig, Config, SetupError};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A bench opens thousands of connections at once; the kernel caps this at its own limit.
const BACKLOG: u32 = 16_384;

#[derive(clap::Args)]
pub(crate) struct Backends {
    /// The config file
    #[arg(short, long, value_name = "CONFIG")]
    pub(crate) config: Option<PathBuf>,
    /// An engine; its kind and models are found out. Repeat for more
    #[arg(long = "backend", value_name = "NAME=URL", value_parser = parse_backend)]
    backends: Vec<(String, String)>,
    /// The model's name, whatever each engine calls it
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// A hub id, folder, tokenizer.json or GGUF [default: the engines' own]
    #[arg(long, value_name = "SOURCE")]
    pub(crate) tokenizer: Option<String>,
    /// The environment variable that holds the key for --backend or --gateway
    #[arg(long, value_name = "VARIABLE")]
    pub(crate) api_key_env: Option<String>,
}

fn parse_backend(text: &str) -> Result<(String, String), &'static str> {
    let (name, url) = text
        .split_once('=')
        .filter(|(name, _)| !name.contains("://"))
        .ok_or("write it as NAME=URL, such as llama=http://127.0.0.1:8001")?;
    Ok((name.trim().to_owned(), url.to_owned()))
}

impl Backends {
    /// The file, then the environment, then the flags.
    pub(crate) fn load(&self) -> Result<Config, SetupError> {
        let mut config = Config::load(self.config.as_deref())?;
        for (position, (name, url)) in self.backends.iter().enumerate() {
            if self.backends[..position].iter().any(|(earlier, _)| earlier == name) {
                return Err(SetupError::new("--backend", format!("`{name}` is given twice")));
            }
            let backend: &mut BackendConfig = config.backends.entry(name.clone()).or_default();
            backend.url = Some(url.clone());
            backend.model = self.model.clone().or(backend.model.take());
            backend.api_key_env = self.api_key_env.clone().or(backend.api_key_env.take());
        }
        Ok(config)
    }
}

pub(crate) async fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let bad = |cause: &dyn std::fmt::Display| {
        SetupError::new(format!("`listen` = \"{address}\""), format!("{cause}; write it as 127.0.0.1:8080"))
    };
    let resolved = tokio::net::lookup_host(address)
        .await
        .map_err(|error| bad(&error))?
        .min_by_key(|address| address.is_ipv6());
    let resolved = resolved.ok_or_else(|| bad(&"it has no address"))?;
    let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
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

/// Cancelled by the first of these signals. They no longer end the process by themselves.
pub(crate) fn on_signals(kinds: &[SignalKind]) -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for &kind in kinds {
        let (mut arrivals, token) = (signal(kind)?, token.clone());
        tokio::spawn(async move {
            arrivals.recv().await;
            token.cancel();
        });
    }
    Ok(token)
}
