//! The arguments that say which backends there are.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::bail;
use paceline_bench::Launch;
use paceline_catalog::{BackendConfig, Catalog, Config, SetupError, Start};

use crate::bundled::Bundled;

/// Stands for a `--command` where a run is written down, since the real one may hold a key.
const UNSTORED: &str = "COMMAND";
const UNSTORED_QUERY: &str = "?QUERY";
const NOT_STORED: &str = "give the command again: a run does not store it";

#[derive(clap::Args)]
pub(crate) struct Backends {
    /// The config file
    #[arg(short, long, value_name = "CONFIG")]
    pub(crate) config: Option<PathBuf>,
    /// A running engine, under a name of your choice. Paceline finds out its kind and its models. Repeat the flag for each engine
    #[arg(long = "backend", value_name = "NAME=URL", value_parser = parse_backend)]
    backends: Vec<(String, String)>,
    /// An engine to start, as a line for the shell in which {port} stands for its port. Repeat the flag for each engine
    #[arg(long = "command", value_name = "NAME=COMMAND", value_parser = parse_command)]
    commands: Vec<(String, String)>,
    /// Treat the engines' models as one model of this name, whatever each engine calls it
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// The model's tokenizer: a hub id, a folder, a tokenizer.json or a GGUF [default: the engines' own]
    #[arg(long, value_name = "SOURCE")]
    pub(crate) tokenizer: Option<String>,
    /// The environment variable that holds the key for --backend, --command or --gateway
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

fn parse_command(text: &str) -> Result<(String, String), &'static str> {
    let is_whole =
        |(name, line): &(&str, &str)| !name.trim().contains(' ') && !line.trim().is_empty();
    match text.split_once('=').filter(is_whole) {
        Some((_, UNSTORED)) => Err(NOT_STORED),
        Some((name, line)) => Ok((name.trim().to_owned(), line.to_owned())),
        None => {
            Err("write it as NAME=COMMAND, such as llama='llama-server -m a.gguf --port {port}'")
        }
    }
}

/// For a run to store. A query may hold a key, unless it only names the API's version.
fn without_query(url: &str) -> String {
    match url.split_once('?') {
        Some((address, query)) if query.contains('&') || !query.starts_with("api-version=") => {
            format!("{address}{UNSTORED_QUERY}")
        }
        _ => url.to_owned(),
    }
}

fn refuse_an_unstored_query(flag: &str, url: &str) -> Result<(), SetupError> {
    if url.ends_with(UNSTORED_QUERY) {
        return Err(SetupError::new(
            flag,
            "give the URL again: a run does not store its query",
        ));
    }
    Ok(())
}

fn refuse_repeats(flag: &str, given: &[(String, String)]) -> Result<(), SetupError> {
    let mut names = HashSet::new();
    match given.iter().find(|(name, _)| !names.insert(name)) {
        Some((name, _)) => Err(SetupError::new(flag, format!("`{name}` is given twice"))),
        None => Ok(()),
    }
}

impl Backends {
    /// The file, then the environment, then the flags.
    pub(crate) fn load(&self) -> Result<Config, SetupError> {
        let mut config = Config::load(self.config.as_deref())?;
        self.add_backends(&mut config)?;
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
            .map(|(name, url)| ("--backend", Some(format!("{name}={}", without_query(url)))));
        let commands = self.commands.iter();
        let commands = commands.map(|(name, _)| ("--command", Some(format!("{name}={UNSTORED}"))));
        config.arguments = backends
            .chain(commands)
            .chain(flags)
            .filter_map(|(flag, value)| Some([flag.to_owned(), value?]))
            .flatten()
            .collect();
        Ok(config)
    }

    fn add_backends(&self, config: &mut Config) -> Result<(), SetupError> {
        refuse_repeats("--backend", &self.backends)?;
        refuse_repeats("--command", &self.commands)?;
        for (name, url) in &self.backends {
            refuse_an_unstored_query("--backend", url)?;
            self.backend_in(config, name).url = Some(url.clone());
        }

        for (name, line) in &self.commands {
            self.add_command(config, name, line)?;
        }
        Ok(())
    }

    /// Adds the command after `--`, as a backend with `vary = "auto"`.
    pub(crate) fn add_launch(
        &self,
        config: &mut Config,
        words: &[String],
    ) -> Result<(), SetupError> {
        if words == [UNSTORED] {
            return Err(SetupError::new("the command after `--`", NOT_STORED));
        }
        let Launch { name, line, url } = Launch::of(words)?;
        let backend = self.backend_in(config, name);
        backend.url = Some(url.clone());
        backend.written.table.insert("url".to_owned(), url.into());
        backend.written.is_auto = true;
        config
            .arguments
            .extend(["--".to_owned(), UNSTORED.to_owned()]);
        self.add_command(config, name, &line)
    }

    fn add_command(&self, config: &mut Config, name: &str, line: &str) -> Result<(), SetupError> {
        let backend = self.backend_in(config, name);
        if !backend.command.is_empty() {
            let problem = format!("`{name}` has a `command` in the config already");
            return Err(SetupError::new("--command", problem));
        }
        backend.command = ["sh", "-c", line].map(str::to_owned).into();
        backend
            .written
            .table
            .insert("command".to_owned(), line.into());
        backend.start = Some(Start::Always);
        backend.choose_port(name);
        Ok(())
    }

    fn backend_in<'a>(&self, config: &'a mut Config, name: &str) -> &'a mut BackendConfig {
        let backend = config.backends.entry(name.to_owned()).or_default();
        backend.model = self.model.clone().or(backend.model.take());
        backend.api_key_env = self.api_key_env.clone().or(backend.api_key_env.take());
        backend
    }

    pub(crate) fn names_any(&self) -> bool {
        self.config.is_some() || !self.backends.is_empty() || !self.commands.is_empty()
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
        // The combinations of a `vary` are started one at a time, as any engine with a command is.
        crate::bundled::as_commands(&mut config, |backend| !backend.written.settings.is_empty())?;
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
        refuse_an_unstored_query("--gateway", url)?;
        let names: Vec<_> = config.backends.keys().cloned().collect();
        config
            .arguments
            .extend(["--gateway".to_owned(), without_query(url)]);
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
