//! The `paceline` binary: arguments, wiring and terminal output.

mod bench;
mod demo;
mod doctor;
mod engines;
mod logging;
mod progress;
mod serve;
mod setup;

use std::io::Write;
use std::num::NonZero;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use paceline_bench::BenchError;
use paceline_catalog::SetupError;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Which LLM engine is faster on your work? A gateway that gives every engine the same API and
/// times it, a bench that sends them identical tokens, and an engine of its own.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How diagnostics on stderr are written; RUST_LOG sets their level
    #[arg(long, global = true, value_enum, default_value_t)]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Fetch a small model, and compare two bundled backends through the gateway
    Demo(demo::Args),
    /// Run the gateway
    Serve(serve::Args),
    /// Send identical work to each backend, and say which won
    Bench(Box<bench::Args>),
    /// Report on saved runs or a gateway's request log, or compare runs
    Report(bench::ReportArgs),
    /// Try each backend: what works, what the gateway mends, and what it cannot
    Doctor(doctor::Args),
    /// Run the bundled engine by itself
    Local(engines::LocalArgs),
    /// Run a simulated engine with known timing
    Sim(engines::SimArgs),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    set_inference_threads(if let Command::Local(args) = &cli.command { args.threads } else { None });
    logging::start(cli.log_format);
    allow_many_connections();
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            match error.downcast_ref() {
                Some(BenchError::Interrupted) => 130,
                Some(BenchError::Setup(_)) => 2,
                _ if error.is::<SetupError>() => 2,
                _ => 1,
            }
            .into()
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Command::Serve(args) = &command
        && let Some(threads) = args.config()?.threads
    {
        runtime.worker_threads(threads.get());
    }
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Bench(args) => bench::run(*args).await,
            Command::Report(args) => bench::report(&args),
            Command::Doctor(args) => doctor::run(args).await,
            Command::Local(args) => engines::local(args).await,
            Command::Sim(args) => engines::sim(args).await,
        }
    });
    // A tokenizer at work on a huge prompt must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Writes to stdout. A reader that has gone, as after `| head`, is no failure of ours.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// candle takes its thread count only from the environment, and by default ignores CPU quotas.
fn set_inference_threads(asked: Option<NonZero<usize>>) {
    const VARIABLE: &str = "RAYON_NUM_THREADS";
    let by_default =
        || std::thread::available_parallelism().ok().filter(|_| std::env::var_os(VARIABLE).is_none());
    if let Some(threads) = asked.or_else(by_default) {
        // SAFETY: no other thread has been started yet.
        unsafe { std::env::set_var(VARIABLE, threads.to_string()) };
    }
}

/// The usual soft limit of 1,024 files is 500 streams through a gateway.
fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
