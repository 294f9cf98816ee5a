//! `paceline demo`: the whole path, with nothing to set up.

use std::path::PathBuf;

use paceline_bench::{Bench, Profile, Sharding, new_folder_name};
use paceline_catalog::{Catalog, Config};
use paceline_gateway::Gateway;

use crate::bundled::Bundled;
use crate::os::listen;
use crate::{bench, print};

const NEXT_STEPS: &str = "
Next, with your own engines:
  paceline doctor --backend llama=http://127.0.0.1:8001 --backend vllm=http://127.0.0.1:8002
  paceline bench  --backend llama=http://127.0.0.1:8001 --backend vllm=http://127.0.0.1:8002
  paceline serve  --backend llama=http://127.0.0.1:8001 --backend vllm=http://127.0.0.1:8002
";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    print(
        "SmolLM2-135M-Instruct on the bundled engine, through the gateway:\nF32 weights taking token ids, \
         against Q8_0 weights taking only text.\n\n",
    );
    let mut config = Config::parse(include_str!("../configs/demo.toml"), "the demo")?;
    Bundled::default().start(&mut config).await?;
    let gateway = Gateway::start(
        Catalog::load(config.clone(), None).await?,
        listen("127.0.0.1:0").await?,
    )?;
    let through_gateway = Catalog::behind_gateway(config, None, &gateway.url(), None).await??;
    let bench = Bench::new(
        Profile::parse(include_str!("../configs/profiles/demo.toml"), "the demo")?,
        Sharding::default(),
    )?;
    bench::measure(
        bench,
        &through_gateway,
        &args.out.unwrap_or_else(new_folder_name),
    )
    .await?;
    gateway.stop().await;
    print(NEXT_STEPS);
    Ok(())
}
