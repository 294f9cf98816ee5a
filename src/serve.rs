//! `paceline serve`, and its signals.

use paceline_catalog::{BackendConfig, Catalog, Config, SetupError};
use paceline_gateway::Gateway;
use tokio::signal::unix::{SignalKind, signal};

use crate::backends::Backends;
use crate::bundled::{self, Bundled};
use crate::os::{listen, on_signals};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    backends: Backends,
    /// The address to serve on [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Check the config, its tokenizers and its certificates, and exit
    #[arg(long)]
    check: bool,
}

impl Args {
    pub(crate) fn config(&self) -> Result<Config, SetupError> {
        let mut config = self.backends.load()?;
        config.listen = self.listen.clone().unwrap_or(config.listen);
        Ok(config)
    }

    async fn catalog(&self, bundled: &mut Bundled) -> anyhow::Result<Catalog> {
        let mut config = self.config()?;
        say_which_commands_are_not_run(&config);
        bundled::as_commands(&mut config, BackendConfig::is_started_by_serve)?;
        bundled.start(&mut config).await?;
        let catalog = Catalog::load(config, self.backends.tokenizer.as_deref()).await?;
        Ok(catalog.rediscover().await.unwrap_or(catalog))
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    if args.check {
        return check(&args).await;
    }

    let mut hangups = signal(SignalKind::hangup())?;
    let mut bundled = Bundled::default();
    let mut catalog = args.catalog(&mut bundled).await?;
    let interrupted = on_signals(&[SignalKind::interrupt()])?;
    let terminated = on_signals(&[SignalKind::terminate()])?;
    let listener = listen(&catalog.config.listen).await?;
    let gateway = Gateway::start(catalog.clone(), listener)?;
    tracing::info!("listening on {}", gateway.url());

    let reloading = async {
        loop {
            let (what, newer) = tokio::select! {
                _ = hangups.recv() => ("reloaded the config", args.catalog(&mut bundled).await),
                found = next_discovery(&catalog) => ("found other engines by DNS", Ok(found)),
            };
            match newer.and_then(|newer| Ok(gateway.reload(newer.clone()).map(|()| newer)?)) {
                Ok(newer) => {
                    tracing::info!(engines = newer.backends.len(), "{what}");
                    catalog = newer;
                }
                Err(error) => tracing::error!("keeping the old config: {error:#}"),
            }
        }
    };

    let serving = async {
        terminated.run_until_cancelled(reloading).await;
        tracing::info!("draining: no new connections, and those under way may finish");
        gateway.drain().await;
    };
    interrupted.run_until_cancelled(serving).await;
    gateway.stop().await;
    Ok(())
}

fn say_which_commands_are_not_run(config: &Config) {
    for (name, backend) in &config.backends {
        if !backend.command.is_empty() && backend.start.is_none() {
            tracing::warn!(
                backend = name,
                "`serve` does not run its `command`; set `start` to \"always\" or \"on-demand\" for that, \
                 or to \"never\" if you start the engine yourself"
            );
        }
    }
}

async fn next_discovery(catalog: &Catalog) -> Catalog {
    loop {
        tokio::time::sleep(catalog.config.health.interval).await;
        if let Some(found) = catalog.rediscover().await {
            return found;
        }
    }
}

async fn check(args: &Args) -> anyhow::Result<()> {
    let mut config = args.config()?;
    say_which_commands_are_not_run(&config);
    bundled::as_commands(&mut config, BackendConfig::is_started_by_serve)?;
    // Loading weights is not part of a check; any address will do in their place.
    for name in bundled::check(&config)? {
        config.backends[&name].url = Some("http://127.0.0.1".to_owned());
    }
    let catalog = Catalog::load(config, args.backends.tokenizer.as_deref()).await?;
    Gateway::check(&catalog)?;
    crate::print(&format!(
        "{}: valid, with {} backend(s)\n",
        catalog.config.origin,
        catalog.backends.len()
    ));
    Ok(())
}
