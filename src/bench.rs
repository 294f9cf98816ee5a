//! `paceline bench` and `paceline report`.

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use paceline_bench::{
    Bench, BenchError, GateFlags, Overrides, Profile, Report, Sharding, Trend, Tune,
    new_folder_name,
};
use paceline_catalog::{Catalog, SetupError};

use crate::backends::Backends;
use crate::bundled;
use crate::logging::wants_colour;
use crate::os::on_interruption;
use crate::print;
use crate::progress::Display;

const BUILT_IN: [(&str, &str); 6] = [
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
    ("sweep", include_str!("../configs/profiles/sweep.toml")),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A profile file, or one of: smoke, chat, long-prompt, long-output, shared-prefix, sweep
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
}

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Run folders or request logs. The first is the baseline; shards of one run are merged. A folder of runs gives their trend
    #[arg(required = true, value_name = "RUN_DIR_OR_LOG")]
    sources: Vec<PathBuf>,
    /// Where the report's files go [default: a single run's own folder, or a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    gate: GateFlags,
}

/// A bench, or with `tune` a tune.
pub(crate) async fn run(
    args: Args,
    mut sharding: Sharding,
    mut tune: Option<Tune>,
) -> anyhow::Result<()> {
    let (mut targets, resumed) = (
        args.targets,
        args.resume.as_deref().map(Bench::resume).transpose()?,
    );
    if let Some(bench) = &resumed {
        tune = bench.resumes_a_tune().then(|| tune.unwrap_or_default());
        if !targets.backends.names_any() && targets.gateway.is_none() {
            targets = clap::Parser::try_parse_from(
                [String::new()].iter().chain(bench.backend_arguments()),
            )?;
        }
    }
    let Targets { backends, gateway } = targets;
    let mut profile =
        load_profile(args.profile.as_deref())?.with(args.overrides, backends.model.clone());
    let mut config = backends.load()?;
    if gateway.is_none() {
        profile.expand(&mut config);
        bundled::check(&config)?;
    }
    let shard_folder = if tune.is_none() && resumed.is_none() {
        sharding.ask_scheduler()?
    } else {
        None
    };
    let out = match (shard_folder, args.resume.or(args.out)) {
        (None, out) => out.unwrap_or_else(new_folder_name),
        (Some(own), Some(shared)) => shared.join(own),
        (Some(_), None) => bail!(SetupError::new(
            "--out",
            "must name a folder for all of the job's shards"
        )),
    };
    profile.fetch().await?;
    let bench = resumed.map_or_else(|| Bench::new(profile, sharding), Ok)?;
    if let Some(tune) = tune.as_ref().filter(|_| gateway.is_none()) {
        tune.check(&bench, &config)?;
    }
    let mut names: Vec<String> = config.backends.keys().cloned().collect();
    let catalog = if let Some(url) = &gateway {
        let catalog = backends
            .behind_gateway(config, url, bench.backends())
            .await?;
        names = catalog
            .backends
            .iter()
            .map(|backend| backend.name.clone())
            .collect();
        Some(catalog)
    } else if args.dry_run {
        None
    } else {
        bench.describe(&names)?;
        Some(backends.direct(config, bench.backends()).await?)
    };
    match (catalog.filter(|_| !args.dry_run), tune) {
        (Some(catalog), None) => measure(bench, &catalog, &out).await,
        (Some(catalog), Some(tune)) => {
            let result = tune
                .run(
                    bench,
                    &catalog,
                    &out,
                    Arc::new(Display::default()),
                    &on_interruption()?,
                )
                .await;
            let command = result.as_ref().ok().cloned().flatten();
            conclude(result.map(drop), &out)?;
            let start = command.map_or(String::new(), |command| {
                format!(" Start it with:\n  {command}")
            });
            print(&format!(
                "The config to use is {}.{start}\n",
                out.join("best.toml").display()
            ));
            Ok(())
        }
        (None, tune) => {
            print(&tune.map_or_else(
                || bench.describe(&names),
                |tune| tune.describe(&bench, &names),
            )?);
            Ok(())
        }
    }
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
    if let [only] = &args.sources[..]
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
    let report = Report::read_with_gate(&args.sources, &args.gate)?;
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

fn load_profile(path: Option<&Path>) -> Result<Profile, SetupError> {
    let Some(path) = path else {
        return Ok(Profile::default());
    };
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
