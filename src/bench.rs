//! `paceline bench` and `paceline report`.

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use paceline_bench::{Bench, BenchError, GateFlags, Overrides, Profile, Report, Sharding, new_folder_name};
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
    ("long-prompt", include_str!("../configs/profiles/long-prompt.toml")),
    ("long-output", include_str!("../configs/profiles/long-output.toml")),
    ("shared-prefix", include_str!("../configs/profiles/shared-prefix.toml")),
    ("sweep", include_str!("../configs/profiles/sweep.toml")),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A profile file, or one of: smoke, chat, long-prompt, long-output, shared-prefix, sweep
    profile: Option<PathBuf>,
    #[command(flatten)]
    backends: Backends,
    /// Send through this running gateway, to each of its backends
    #[arg(long, value_name = "URL")]
    gateway: Option<String>,
    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Check the profile and its file, show the plan, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    sharding: Sharding,
}

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Run folders or request logs. The first is the baseline; shards of one run are merged
    #[arg(required = true, value_name = "RUN_DIR_OR_LOG")]
    sources: Vec<PathBuf>,
    /// Where the report's files go [default: a single run's own folder, or a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    gate: GateFlags,
}

pub(crate) async fn run(mut args: Args) -> anyhow::Result<()> {
    let profile = load_profile(args.profile.as_deref())?.with(args.overrides, args.backends.model.clone());
    let config = args.backends.load()?;
    if args.gateway.is_none() {
        bundled::check(&config)?;
    }
    let named = profile.backends().to_vec();
    let out = match (args.sharding.ask_scheduler()?, args.out) {
        (None, out) => out.unwrap_or_else(new_folder_name),
        (Some(own), Some(shared)) => shared.join(own),
        (Some(_), None) => bail!(SetupError::new("--out", "must name a folder for all of the job's shards")),
    };
    profile.fetch().await?;
    let bench = Bench::new(profile, args.sharding)?;
    let mut names: Vec<String> = config.backends.keys().cloned().collect();
    let catalog = if let Some(url) = &args.gateway {
        let catalog = args.backends.behind_gateway(config, url, &named).await?;
        names = catalog.backends.iter().map(|backend| backend.name.clone()).collect();
        Some(catalog)
    } else if args.dry_run {
        None
    } else {
        bench.describe(&names)?;
        Some(args.backends.direct(config, &named).await?)
    };
    match catalog.filter(|_| !args.dry_run) {
        Some(catalog) => measure(bench, &catalog, &out).await,
        None => {
            print(&bench.describe(&names)?);
            Ok(())
        }
    }
}

/// Runs, then reports on whatever was recorded.
pub(crate) async fn measure(bench: Bench, catalog: &Catalog, out: &Path) -> anyhow::Result<()> {
    conclude(bench.run(catalog, out, Arc::new(Display::default()), &on_interruption()?).await, out)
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
    let own_folder = match &args.sources[..] {
        [only] if only.is_dir() => Some(only.clone()),
        _ => None,
    };
    let report = Report::read_with_gate(&args.sources, &args.gate)?;
    show(&report, &args.out.clone().or(own_folder).unwrap_or_else(new_folder_name))?;
    fail_on(&report.gate_misses())
}

fn show(report: &Report, out: &Path) -> Result<(), SetupError> {
    print(&report.to_terminal(wants_colour(&stdout())));
    report.write(out)?;
    print(&format!("Saved in {}, where report.html has the charts.\n", out.display()));
    Ok(())
}

fn load_profile(path: Option<&Path>) -> Result<Profile, SetupError> {
    let Some(path) = path else { return Ok(Profile::default()) };
    let name = path.to_string_lossy().to_lowercase().replace(['_', ' '], "-");
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        Some((name, text)) if !path.is_file() => Profile::parse(text, name),
        None if !path.exists() => Err(SetupError::new(
            path.display(),
            format!("no such file; the built-in profiles are {}", BUILT_IN.map(|(name, _)| name).join(", ")),
        )),
        _ => Profile::load(path),
    }
}
