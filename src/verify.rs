//! `paceline verify`.

use std::path::PathBuf;

use paceline_bench::{Verify, new_folder_name};

use crate::backends::Backends;
use crate::bench::conclude;
use crate::os::on_interruption;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    backends: Backends,
    /// Ask through this running gateway
    #[arg(long, value_name = "URL")]
    gateway: Option<String>,
    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    verify: Verify,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let mut config = args.backends.load()?;
    let out = args.out.unwrap_or_else(new_folder_name);
    config.expand();
    let catalog = match &args.gateway {
        Some(url) => args.backends.behind_gateway(config, url, &[]).await?,
        None => args.backends.direct(config, &[]).await?,
    };
    conclude(
        args.verify
            .run(&catalog, args.backends.model, &out, &on_interruption()?)
            .await,
        &out,
    )
}
