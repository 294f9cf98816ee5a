//! The bundled engine in this binary: `paceline local`, `check-device` and `engine = "local"`.

use std::collections::HashMap;
use std::num::NonZero;

use paceline_catalog::{BackendConfig, Config, SetupError};
use paceline_local_backend::{DeviceCheck, Engine, Options};
use tokio::signal::unix::SignalKind;

use crate::os::{announced, listen, on_signals};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The model: a hub id, a folder with safetensors, or a GGUF
    #[arg(long, value_name = "HUB_ID|DIR|FILE.gguf")]
    weights: String,
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001")]
    listen: String,
    /// How many threads compute on the CPU [default: all cores]
    #[arg(long, value_name = "N")]
    pub(crate) threads: Option<NonZero<usize>>,
    /// The name to list at /v1/models [default: --weights]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let engine = Engine::load(
        &args.weights,
        args.model.as_ref().unwrap_or(&args.weights),
        args.options,
    )
    .await?;
    let terminated = on_signals(&[SignalKind::terminate()])?;
    Ok(engine
        .serve_until(announced(&args.listen).await?, terminated.cancelled_owned())
        .await?)
}

pub(crate) fn check_device(check: &DeviceCheck) -> anyhow::Result<()> {
    let agrees = check.run(|finding| crate::print(&(finding + "\n")))?;
    anyhow::ensure!(agrees, "the device's results differ from the CPU's");
    Ok(())
}

/// candle takes its thread counts only from the environment, and by default ignores CPU quotas.
pub(crate) fn set_threads(asked: Option<NonZero<usize>>) {
    const ALL: &str = "RAYON_NUM_THREADS";
    let by_default = || {
        std::thread::available_parallelism()
            .ok()
            .filter(|_| std::env::var_os(ALL).is_none())
    };
    let all = asked
        .or_else(by_default)
        .map(|threads| (ALL, threads.get()));
    // The engine's threads each call candle's kernels on a strip of their own.
    for (variable, threads) in all.into_iter().chain([("CANDLE_NUM_THREADS", 1)]) {
        // SAFETY: `main` calls this before it starts any other thread.
        unsafe { std::env::set_var(variable, threads.to_string()) };
    }
}

/// The URLs of the engines inside this process, by backend, model, weights and options.
/// They outlive a reload, since streams may still be on them.
#[derive(Default)]
pub(crate) struct Bundled(HashMap<([String; 3], Options), String>);

impl Bundled {
    /// Starts each `engine = "local"` backend on a loopback port, and fills in its `url`.
    pub(crate) async fn start(&mut self, config: &mut Config) -> anyhow::Result<()> {
        for name in check(config)? {
            let backend = &config.backends[&name];
            let options = options(config, &name)?;
            let weights = backend.weights.clone().unwrap_or_default();
            let model = backend.model.clone().unwrap_or(weights.clone());
            let key = ([name.clone(), model.clone(), weights.clone()], options);
            if !self.0.contains_key(&key) {
                let loaded = Engine::load(&weights, &model, options).await;
                let engine = loaded
                    .map_err(|error| config.error(&format!("backends.{name}.weights"), error))?;
                let listener = listen("127.0.0.1:0").await?;
                self.0
                    .insert(key.clone(), format!("http://{}", listener.local_addr()?));
                tokio::spawn(engine.serve(listener));
            }
            config.backends[&name].url = Some(self.0[&key].clone());
        }
        Ok(())
    }
}

/// Checks the config, and names the backends that are ours to start.
pub(crate) fn check(config: &Config) -> Result<Vec<String>, SetupError> {
    config.check()?;
    let ours = config
        .backends
        .iter()
        .filter(|(_, backend)| backend.url.is_none());
    ours.map(|(name, _)| options(config, name).map(|_| name.clone()))
        .collect()
}

fn options(config: &Config, name: &str) -> Result<Options, SetupError> {
    let backend = &config.backends[name];
    let mut options = Options::default();
    let at = |key: &'static str| {
        move |problem: String| config.error(&format!("backends.{name}.{key}"), problem)
    };
    options.dtype = backend
        .dtype
        .as_deref()
        .unwrap_or("auto")
        .parse()
        .map_err(at("dtype"))?;

    options.device = backend
        .device
        .as_deref()
        .unwrap_or("auto")
        .parse()
        .map_err(at("device"))?;
    let kv_dtype = backend.kv_dtype.as_deref().unwrap_or("auto");
    options.kv_dtype = kv_dtype.parse().map_err(at("kv_dtype"))?;
    options.kv_cache_mib = backend.kv_cache_mib;
    options.max_sequences = backend.max_sequences;
    options.no_prefix_cache = backend.prefix_cache == Some(false);
    Ok(options)
}

/// Gives the bundled backends that are `wanted` a `command`, which runs this binary.
pub(crate) fn as_commands(
    config: &mut Config,
    wanted: fn(&BackendConfig) -> bool,
) -> anyhow::Result<()> {
    let mut names = check(config)?;
    names.retain(|name| wanted(&config.backends[name]));
    for name in names {
        let program = std::env::current_exe()?;
        let backend = &mut config.backends[&name];
        let flags = [
            ("--weights", backend.weights.clone()),
            ("--model", backend.model.clone()),
            ("--dtype", backend.dtype.clone()),
            ("--kv-dtype", backend.kv_dtype.clone()),
            ("--device", backend.device.clone()),
            (
                "--kv-cache-mib",
                backend.kv_cache_mib.map(|size| size.to_string()),
            ),
            (
                "--max-sequences",
                backend.max_sequences.map(|count| count.to_string()),
            ),
            ("--listen", Some("127.0.0.1:{port}".to_owned())),
        ];

        backend.command = vec![program.display().to_string(), "local".to_owned()];
        backend.command.extend(
            flags
                .into_iter()
                .filter_map(|(flag, value)| Some([flag.to_owned(), value?]))
                .flatten(),
        );
        backend
            .command
            .extend((backend.prefix_cache == Some(false)).then(|| "--no-prefix-cache".to_owned()));
        backend.choose_port(&name);
        if backend.is_started_by_serve() {
            backend.model = backend.model.take().or(backend.weights.clone());
        }
    }
    Ok(())
}
