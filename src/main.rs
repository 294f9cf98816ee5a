//! The `paceline` binary: arguments, wiring and terminal output.

mod backends;
mod bench;
#[cfg_attr(not(feature = "local"), path = "unbundled.rs")]
mod bundled;
mod demo;
mod doctor;
mod init;
mod logging;
mod os;
mod progress;
mod serve;
mod sim;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use paceline_bench::{BenchError, Sharding, Tune};
use paceline_catalog::SetupError;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::signal::unix::SignalKind;

/// A request is a hundred small allocations, and glibc keeps what loading a model has freed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    Bench {
        #[command(flatten)]
        args: Box<bench::Args>,
        /// Exit with 1 if a backend's answers are further than this KL divergence from the baseline's, or from
        /// the saved run's [default: 0.01 against a saved run, and no limit otherwise]
        #[arg(long, value_name = "NATS", conflicts_with = "resume")]
        max_kl: Option<f64>,
        #[command(flatten)]
        sharding: Sharding,
    },
    /// Find the backend and settings that serve a workload cheapest, with the same answers
    Tune {
        #[command(flatten)]
        tune: Tune,
        #[command(flatten)]
        args: Box<bench::Args>,
    },
    /// Say whether each backend gives the same answers as the first
    Verify(Box<verify::Args>),
    /// Report on saved runs or a gateway's request log, or compare runs
    Report(bench::ReportArgs),
    /// Try each backend: what works, what the gateway repairs, and what it cannot
    Doctor(doctor::Args),
    /// Run the bundled engine by itself
    #[cfg(feature = "local")]
    Local(bundled::Args),
    /// Check the bundled engine on a GPU against the CPU and time it, with no download
    #[cfg(feature = "local")]
    CheckDevice(paceline_local_backend::DeviceCheck),
    /// Run a simulated engine with known timing
    Sim(sim::Args),
    /// Write a commented config and profile to start from
    Init(init::Args),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    #[cfg(feature = "local")]
    match &cli.command {
        Command::Local(args) => bundled::set_threads(args.threads),
        _ => bundled::set_threads(None),
    }
    let prints_json = matches!(&cli.command, Command::Doctor(args) if args.json);
    logging::start(cli.log_format, !prints_json);
    allow_many_connections();
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            exit_status(&error).into()
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Command::Serve(args) = &command {
        // Threads that wake each other cost more per event than one that has enough to do.
        let by_default =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
        runtime.worker_threads(args.config()?.threads.map_or(by_default, usize::from));
    }

    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(async {
        // Past a limit on a file's size, a write then fails, where the signal would end the process.
        os::on_signals(&[SignalKind::from_raw(Signal::XFSZ.as_raw())])?;
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Bench {
                args,
                max_kl,
                sharding,
            } => bench::bench(*args, max_kl, sharding).await,
            Command::Tune { args, tune } => bench::tune(*args, tune).await,
            Command::Verify(args) => verify::run(*args).await,
            Command::Report(args) => bench::report(&args),
            Command::Doctor(args) => doctor::run(args).await,
            #[cfg(feature = "local")]
            Command::Local(args) => bundled::run(args).await,
            #[cfg(feature = "local")]
            Command::CheckDevice(check) => bundled::check_device(&check),
            Command::Sim(args) => sim::run(args).await,
            Command::Init(args) => init::run(&args),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "paceline", &mut script);
                print(&String::from_utf8_lossy(&script));
                Ok(())
            }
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

/// The usual soft limit of 1,024 files is 500 streams through a gateway.
fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
}

/// `docs/compare.md` lists them.
fn exit_status(error: &anyhow::Error) -> u8 {
    let of_setup = |error: &SetupError| if error.is_lack_of_space() { 1 } else { 2 };
    match error.downcast_ref() {
        Some(BenchError::Interrupted) => 130,
        Some(BenchError::Setup(error)) => of_setup(error),
        None => error.downcast_ref().map_or(1, of_setup),
        _ => 1,
    }
}
