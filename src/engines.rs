//! The engines that come in this binary: `paceline local`, `engine = "local"` and `paceline sim`.

use std::collections::HashMap;
use std::num::NonZero;

use paceline_catalog::{Config, SetupError};
use paceline_local_backend::{DeviceChoice, Dtype, Engine};
use tokio::net::TcpListener;

use crate::setup::listen;

#[derive(clap::Args)]
pub(crate) struct LocalArgs {
    /// A hub id, or a folder with safetensors
    #[arg(long, value_name = "HUB_ID|DIR")]
    weights: String,
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001")]
    listen: String,
    /// [default: all cores]
    #[arg(long, value_name = "N")]
    pub(crate) threads: Option<NonZero<usize>>,
    /// f32 or q8_0
    #[arg(long, default_value = "f32")]
    dtype: Dtype,
    /// auto or cpu
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The name to list at /v1/models [default: --weights]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct SimArgs {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8002")]
    listen: String,
    #[command(flatten)]
    options: paceline_sim::Options,
}

pub(crate) async fn local(args: LocalArgs) -> anyhow::Result<()> {
    let engine =
        Engine::load(&args.weights, args.model.as_ref().unwrap_or(&args.weights), args.dtype, args.device)
            .await?;
    Ok(engine.serve(announced(&args.listen).await?).await?)
}

pub(crate) async fn sim(args: SimArgs) -> anyhow::Result<()> {
    Ok(paceline_sim::serve(announced(&args.listen).await?, args.options).await?)
}

async fn announced(address: &str) -> anyhow::Result<TcpListener> {
    let listener = listen(address).await?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

/// The bundled engines that run inside this process, by backend and what they were loaded from.
/// They outlive a reload, since streams may still be on them.
#[derive(Default)]
pub(crate) struct Bundled(HashMap<[Option<String>; 5], String>);

impl Bundled {
    /// Starts each `engine = "local"` backend on a loopback port, and fills in its `url`.
    pub(crate) async fn start(&mut self, config: &mut Config) -> anyhow::Result<()> {
        for (name, dtype, device) in check(config)? {
            let backend = &config.backends[&name];
            let weights = backend.weights.clone().unwrap_or_default();
            let key = [
                Some(name.clone()),
                backend.model.clone(),
                backend.weights.clone(),
                backend.dtype.clone(),
                backend.device.clone(),
            ];
            if !self.0.contains_key(&key) {
                let loading =
                    Engine::load(&weights, backend.model.as_ref().unwrap_or(&weights), dtype, device).await;
                let engine =
                    loading.map_err(|error| config.error(&format!("backends.{name}.weights"), error))?;
                let listener = listen("127.0.0.1:0").await?;
                self.0.insert(key.clone(), format!("http://{}", listener.local_addr()?));
                tokio::spawn(engine.serve(listener));
            }
            config.backends[&name].url = Some(self.0[&key].clone());
        }
        Ok(())
    }
}

/// Checks the config, and returns the settings of the backends that are ours to start.
pub(crate) fn check(config: &Config) -> Result<Vec<(String, Dtype, DeviceChoice)>, SetupError> {
    config.check()?;
    let bundled =
        config.backends.iter().filter(|(_, backend)| backend.url.is_none()).map(|(name, backend)| {
            let at = |key: &'static str| {
                move |problem: String| config.error(&format!("backends.{name}.{key}"), problem)
            };
            let dtype =
                backend.dtype.as_deref().map_or(Ok(Dtype::default()), str::parse).map_err(at("dtype"))?;
            let device = backend
                .device
                .as_deref()
                .map_or(Ok(DeviceChoice::default()), str::parse)
                .map_err(at("device"))?;
            Ok((name.clone(), dtype, device))
        });
    bundled.collect()
}
