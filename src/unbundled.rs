//! Takes the place of `bundled.rs` in a build without the engine, and refuses what would need it.

use paceline_catalog::{BackendConfig, Config, SetupError};

#[derive(Default)]
pub(crate) struct Bundled(());

impl Bundled {
    pub(crate) async fn start(&mut self, config: &mut Config) -> anyhow::Result<()> {
        Ok(check(config).map(drop)?)
    }
}

pub(crate) fn check(config: &Config) -> Result<Vec<String>, SetupError> {
    config.check()?;
    match config
        .backends
        .iter()
        .find(|(_, backend)| backend.url.is_none())
    {
        Some((name, _)) => Err(config.error(
            &format!("backends.{name}.engine"),
            "this binary was built with --no-default-features, which leaves the bundled engine out",
        )),
        None => Ok(Vec::new()),
    }
}

pub(crate) fn as_commands(
    config: &mut Config,
    _: fn(&BackendConfig) -> bool,
) -> anyhow::Result<()> {
    Ok(check(config).map(drop)?)
}
