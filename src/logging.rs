//! Diagnostics, on stderr.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

/// `shows_progress` sets the level, unless `RUST_LOG` does.
pub(crate) fn start(format: Format, shows_progress: bool) {
    let asked = std::env::var("RUST_LOG").unwrap_or(
        if shows_progress {
            "warn,paceline=info"
        } else {
            "warn"
        }
        .to_owned(),
    );

    // At their finer levels these write out whole requests, with their keys and prompts.
    let filter = EnvFilter::builder().parse_lossy(format!(
        "{asked},pingora_core=off,tokenizers=off,rustls=off"
    ));
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Format::Text => logger.with_ansi(wants_colour(&stderr())).init(),
        Format::Json => logger.json().flatten_event(true).init(),
    }
}

pub(crate) fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
