//! `paceline bench` and `paceline report`.

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use clap::Parser;
use jiff::Timestamp;
use jiff::tz::Offset;
use paceline_bench::{
    Bench, BenchError, GateFlags, Overrides, Period, Profile, Report, Sharding, Trend, Tune,
    choose_settings, new_folder_name,
};
use paceline_catalog::{Catalog, Config, SetupError};

use crate::backends::Backends;
use crate::bundled;
use crate::logging::wants_colour;
use crate::os::on_interruption;
use crate::print;
use crate::progress::Display;

const BUILT_IN: [(&str, &str); 7] = [
    ("smoke", include_str!("../configs/profiles/smoke.toml")),
    ("chat", include_str!("../configs/profiles/chat.toml")),
    (
        "long-prompt",
        include_str!("../configs/profiles/long-prompt.toml"),
    ),
    (
        "long-output",
        include_str!("../configs/profiles/long-output.toml"),
    ),
    (
        "shared-prefix",
        include_str!("../configs/profiles/shared-prefix.toml"),
    ),
    ("agent", include_str!("../configs/profiles/agent.toml")),
    ("sweep", include_str!("../configs/profiles/sweep.toml")),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A profile file, or one of: smoke, chat, long-prompt, long-output, shared-prefix, agent, sweep
    profile: Option<PathBuf>,
    #[command(flatten)]
    targets: Targets,
    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Check the profile and its file, show the plan, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// Finish the interrupted run in this folder, with its own profile
    #[arg(long, value_name = "DIR", conflicts_with_all = ["profile", "out", "rounds", "requests", "duration", "concurrency", "rate", "file", "seed"])]
    resume: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(clap::Parser)]
struct Targets {
    #[command(flatten)]
    backends: Backends,
    /// Send through this running gateway, to each of its backends
    #[arg(long, value_name = "URL")]
    gateway: Option<String>,
    /// A command that starts llama-server, vllm, sglang or `paceline local`. A tune finds the flags to add to it
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "gateway")]
    launch: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Run folders or request logs. The first is the baseline; shards of one run are merged. A folder of runs gives their trend
    #[arg(required = true, value_name = "RUN_DIR_OR_LOG")]
    sources: Vec<PathBuf>,
    /// Where the report's files go [default: a single run's own folder, or a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Only a log's requests from this time on: "2026-03-01 14:00" in UTC, a time with its offset, or 2h for that long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    #[command(flatten)]
    gate: GateFlags,
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let text = text
        .trim()
        .trim_end_matches("UTC")
        .trim_end_matches("ago")
        .trim_end();
    let in_utc = || Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    let ago = || {
        Timestamp::now()
            .checked_sub(humantime::parse_duration(text).ok()?)
            .ok()
    };
    let time = text.parse().ok().or_else(in_utc).or_else(ago);
    time.ok_or("write it with its date, as \"2026-03-01 14:00\" or 2026-03-01T14:00:00+01:00, or as a time ago, such as 2h")
}

/// What the command line asks for, beside the arguments that a bench and a tune share.
enum Request {
    Bench {
        max_kl: Option<f64>,
        sharding: Sharding,
    },
    Tune(Tune),
}

/// A bench or a tune that has been checked. No backend has been reached yet.
struct Prepared {
    bench: Bench,
    tune: Option<Tune>,
    targets: Targets,
    config: Config,
    out: PathBuf,
}

pub(crate) async fn bench(
    args: Args,
    max_kl: Option<f64>,
    sharding: Sharding,
) -> anyhow::Result<()> {
    run(args, Request::Bench { max_kl, sharding }).await
}

pub(crate) async fn tune(args: Args, tune: Tune) -> anyhow::Result<()> {
    run(args, Request::Tune(tune)).await
}

async fn run(args: Args, request: Request) -> anyhow::Result<()> {
    let is_dry_run = args.dry_run;
    let Prepared {
        bench,
        tune,
        targets,
        config,
        out,
    } = match args.resume {
        Some(folder) => Prepared::resumed(folder, args.targets, request)?,
        None => Prepared::new(args, request).await?,
    };

    let describe = |names: &[String]| match &tune {
        Some(tune) => tune.describe(&bench, names),
        None => bench.describe(names),
    };

    let catalog = if let Some(url) = &targets.gateway {
        targets
            .backends
            .behind_gateway(config, url, bench.backends())
            .await?
    } else {
        // Before any model is loaded, since these find what is wrong with the plan.
        let names: Vec<String> = config.backends.keys().cloned().collect();
        let plan = match &tune {
            Some(tune) => tune.describe_for(&bench, &config)?,
            None => bench.describe(&names)?,
        };
        if let Some(tune) = &tune {
            tune.check(&bench, &config)?;
        }
        if is_dry_run {
            print(&plan);
            return Ok(());
        }
        targets.backends.direct(config, bench.backends()).await?
    };

    if is_dry_run {
        let names: Vec<String> = catalog
            .backends
            .iter()
            .map(|backend| backend.name.clone())
            .collect();
        print(&describe(&names)?);
        return Ok(());
    }
    match tune {
        Some(tune) => search(&tune, bench, &catalog, &out).await,
        None => measure(bench, &catalog, &out).await,
    }
}

impl Prepared {
    async fn new(args: Args, request: Request) -> anyhow::Result<Self> {
        let profile = match &args.profile {
            Some(path) => load_profile(path)?,
            None => Bench::profile_of_gate(&args.overrides)?.unwrap_or_default(),
        };
        let mut profile = profile.with(args.overrides, args.targets.backends.model.clone());
        let tuned = matches!(request, Request::Tune(_)).then(|| profile.clone());
        let config = args.targets.config(&mut profile, tuned.as_ref())?;
        profile.fetch().await?;

        let (bench, tune, out) = match request {
            Request::Tune(tune) => {
                let out = args.out.unwrap_or_else(new_folder_name);
                (Bench::new(profile, Sharding::default())?, Some(tune), out)
            }
            Request::Bench {
                max_kl,
                mut sharding,
            } => {
                let out = folder_of_shard(sharding.ask_scheduler()?, args.out)?;
                (
                    Bench::new(profile.with_max_kl(max_kl), sharding)?,
                    None,
                    out,
                )
            }
        };

        Ok(Self {
            bench,
            tune,
            targets: args.targets,
            config,
            out,
        })
    }

    /// The folder says whether it holds a bench or a tune, and which backends it had unless some are named.
    fn resumed(out: PathBuf, mut targets: Targets, request: Request) -> anyhow::Result<Self> {
        let bench = Bench::resume(&out)?;
        if !targets.backends.names_any() && targets.gateway.is_none() && targets.launch.is_empty() {
            let program = String::new();
            let stored = std::iter::once(&program).chain(bench.backend_arguments());
            targets = Targets::try_parse_from(stored).unwrap_or_else(|error| error.exit());
        }

        let tune = bench.resumes_a_tune().then(|| match request {
            Request::Tune(tune) => tune,
            Request::Bench { .. } => Tune::default(),
        });
        let tuned = tune.is_some().then(|| bench.profile());
        let config = targets.config(&mut Profile::default(), tuned)?;
        Ok(Self {
            bench,
            tune,
            targets,
            config,
            out,
        })
    }
}

impl Targets {
    /// With each `vary` expanded, in the profile's list of backends too. `tuned` is the work of a tune,
    /// which alone has a use for `vary = "auto"`.
    fn config(&self, profile: &mut Profile, tuned: Option<&Profile>) -> Result<Config, SetupError> {
        let mut config = self.backends.load()?;
        if !self.launch.is_empty() {
            self.backends.add_launch(&mut config, &self.launch)?;
        }
        if let Some(work) = tuned {
            choose_settings(&mut config, work)?;
        }
        if self.gateway.is_none() {
            profile.expand(&mut config);
            bundled::check(&config)?;
        }
        Ok(config)
    }
}

/// `own` is this shard's folder within the job's, where a scheduler made it a shard.
fn folder_of_shard(own: Option<String>, out: Option<PathBuf>) -> Result<PathBuf, SetupError> {
    match (own, out) {
        (None, out) => Ok(out.unwrap_or_else(new_folder_name)),
        (Some(own), Some(shared)) => Ok(shared.join(own)),
        (Some(_), None) => Err(SetupError::new(
            "--out",
            "must name a folder for all of the job's shards",
        )),
    }
}

async fn search(tune: &Tune, bench: Bench, catalog: &Catalog, out: &Path) -> anyhow::Result<()> {
    let progress = Arc::new(Display::default());
    let result = tune
        .run(bench, catalog, out, progress, &on_interruption()?)
        .await;
    conclude(result.map(drop), out)?;
    let best = out.join("best.toml");
    let best = best.display();
    print(&format!(
        "The config to use is {best}. Serve it with:\n  paceline serve -c {best}\n"
    ));
    Ok(())
}

/// Runs, then reports on whatever was recorded.
pub(crate) async fn measure(bench: Bench, catalog: &Catalog, out: &Path) -> anyhow::Result<()> {
    conclude(
        bench
            .run(
                catalog,
                out,
                Arc::new(Display::default()),
                &on_interruption()?,
            )
            .await,
        out,
    )
}

/// Reports on whatever a job has recorded, however it ended.
pub(crate) fn conclude(result: Result<(), BenchError>, out: &Path) -> anyhow::Result<()> {
    let report = match (Report::read(&[out.to_owned()]), &result) {
        // The folder may be another run's, or hold nothing yet.
        (_, Err(BenchError::Setup(_))) | (Err(_), Err(_)) => return Ok(result?),
        (report, _) => report?,
    };
    show(&report, out)?;
    result?;
    fail_on(&report.failures()?)
}

fn fail_on(failures: &[String]) -> anyhow::Result<()> {
    match failures {
        [] => Ok(()),
        failures => bail!("{}", failures.join("\n       ")),
    }
}

pub(crate) fn report(args: &ReportArgs) -> anyhow::Result<()> {
    let period = Period {
        since: args.since,
        until: args.until,
    };
    if let [only] = &args.sources[..]
        && period == Period::default()
        && let Some(trend) = Trend::read(only)?
    {
        let out = args.out.clone().unwrap_or(only.join("trend"));
        trend.write(&out)?;
        print(&format!(
            "{}Saved in {}, where report.html has the charts.\n",
            trend.to_terminal(),
            out.display()
        ));
        return Ok(());
    }

    let own_folder = match &args.sources[..] {
        [only] if only.is_dir() => Some(only.clone()),
        _ => None,
    };
    let report = Report::read_during(&args.sources, &args.gate, period)?;
    show(
        &report,
        &args
            .out
            .clone()
            .or(own_folder)
            .unwrap_or_else(new_folder_name),
    )?;
    fail_on(&report.gate_misses())
}

fn show(report: &Report, out: &Path) -> Result<(), SetupError> {
    print(&report.to_terminal(wants_colour(&stdout())));
    report.write(out)?;
    print(&format!(
        "Saved in {}, where report.html has the charts.\n",
        out.display()
    ));
    Ok(())
}

fn load_profile(path: &Path) -> Result<Profile, SetupError> {
    let name = path
        .to_string_lossy()
        .to_lowercase()
        .replace(['_', ' '], "-");
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        Some((name, text)) if !path.is_file() => Profile::parse(text, name),
        None if !path.exists() => Err(SetupError::new(
            path.display(),
            format!(
                "no such file; the built-in profiles are {}",
                BUILT_IN.map(|(name, _)| name).join(", ")
            ),
        )),
        _ => Profile::load(path),
    }
}
