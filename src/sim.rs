//! `paceline sim`.

use crate::os::announced;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8002")]
    listen: String,
    #[command(flatten)]
    options: paceline_sim::Options,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    Ok(paceline_sim::serve(announced(&args.listen).await?, args.options).await?)
}
