//! The arguments that say which backends there are.

use std::path::{Path, PathBuf};

use anyhow::bail;
use paceline_catalog::{BackendConfig, Catalog, Config, SetupError};

use crate::bundled::Bundled;

#[derive(clap::Args)]
pub(crate) struct Backends {
    /// The config file
    #[arg(short, long, value_name = "CONFIG")]
    pub(crate) config: Option<PathBuf>,
    /// A running engine, under a name of your choice. Paceline finds out its kind and its models. Repeat the flag for each engine
    #[arg(long = "backend", value_name = "NAME=URL", value_parser = parse_backend)]
    backends: Vec<(String, String)>,
    /// Treat the engines' models as one model of this name, whatever each engine calls it
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// The model's tokenizer: a hub id, a folder, a tokenizer.json or a GGUF [default: the engines' own]
    #[arg(long, value_name = "SOURCE")]
    pub(crate) tokenizer: Option<String>,
    /// The environment variable that holds the key for --backend or --gateway
    #[arg(long, value_name = "VARIABLE")]
    pub(crate) api_key_env: Option<String>,
    /// A private CA's certificate, to trust for https backends in place of the system's
    #[arg(long, value_name = "PEM", alias = "ca")]
    upstream_ca: Option<PathBuf>,
}

fn parse_backend(text: &str) -> Result<(String, String), &'static str> {
    let (name, url) = text
        .split_once('=')
        .filter(|(name, _)| !name.contains("://"))
        .ok_or("write it as NAME=URL, such as llama=http://127.0.0.1:8001")?;
    Ok((name.trim().to_owned(), url.to_owned()))
}

impl Backends {
    /// The file, then the environment, then the flags.
    pub(crate) fn load(&self) -> Result<Config, SetupError> {
        let mut config = Config::load(self.config.as_deref())?;
        for (position, (name, url)) in self.backends.iter().enumerate() {
            if self.backends[..position]
                .iter()
                .any(|(earlier, _)| earlier == name)
            {
                return Err(SetupError::new(
                    "--backend",
                    format!("`{name}` is given twice"),
                ));
            }
            let backend: &mut BackendConfig = config.backends.entry(name.clone()).or_default();
            backend.url = Some(url.clone());
            backend.model = self.model.clone().or(backend.model.take());
            backend.api_key_env = self.api_key_env.clone().or(backend.api_key_env.take());
        }

        config.upstream_ca = self.upstream_ca.clone().or(config.upstream_ca);
        let absolute = |path: &PathBuf| {
            std::path::absolute(path)
                .unwrap_or(path.clone())
                .display()
                .to_string()
        };
        let tokenizer = self.tokenizer.as_ref().map(|source| {
            if Path::new(source).exists() {
                absolute(&source.into())
            } else {
                source.clone()
            }
        });

        let flags = [
            ("--config", self.config.as_ref().map(absolute)),
            ("--model", self.model.clone()),
            ("--tokenizer", tokenizer),
            ("--api-key-env", self.api_key_env.clone()),
            ("--upstream-ca", self.upstream_ca.as_ref().map(absolute)),
        ];
        let backends = self
            .backends
            .iter()
            .map(|(name, url)| ("--backend", Some(format!("{name}={url}"))));
        config.arguments = backends
            .chain(flags)
            .filter_map(|(flag, value)| Some([flag.to_owned(), value?]))
            .flatten()
            .collect();
        Ok(config)
    }

    pub(crate) fn names_any(&self) -> bool {
        self.config.is_some() || !self.backends.is_empty()
    }

    /// The backends themselves, or those of them that are `named`, with the bundled ones started.
    pub(crate) async fn direct(
        &self,
        mut config: Config,
        named: &[String],
    ) -> anyhow::Result<Catalog> {
        // Backends that sit this run out are not loaded; the rules between them no longer apply.
        config
            .backends
            .retain(|name, _| named.is_empty() || named.contains(name));
        config.forget_routing();
        crate::bundled::as_commands(&mut config)?;
        Bundled::default().start(&mut config).await?;
        Ok(Catalog::load(config, self.tokenizer.as_deref()).await?)
    }

    /// A running gateway's backends: those that the config has or that are `named`, or else all.
    pub(crate) async fn behind_gateway(
        &self,
        mut config: Config,
        url: &str,
        named: &[String],
    ) -> anyhow::Result<Catalog> {
        let names: Vec<_> = config.backends.keys().cloned().collect();
        config
            .arguments
            .extend(["--gateway".to_owned(), url.to_owned()]);
        let unset = |_| {
            SetupError::new(
                "--api-key-env",
                "must name an environment variable that is set",
            )
        };

        let key = self
            .api_key_env
            .as_ref()
            .map(|variable| std::env::var(variable).map_err(unset))
            .transpose()?;
        let mut catalog =
            Catalog::behind_gateway(config, self.tokenizer.as_deref(), url, key).await??;
        let is_listed =
            |name: &String| catalog.backends.iter().any(|backend| backend.name == *name);
        if named.is_empty()
            && let Some(down) = names.iter().find(|name| !is_listed(name))
        {
            bail!("the gateway lists no backend `{down}`: is it up, and in the gateway's config?");
        }

        catalog.backends.retain(|backend| {
            names.is_empty() || names.contains(&backend.name) || named.contains(&backend.name)
        });
        Ok(catalog)
    }
}
