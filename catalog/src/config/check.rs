//! The rules of a config that its types cannot state.

use std::time::Duration;

use paceline_protocol::Engine;

use super::address::{Address, header_map};
use super::{BackendConfig, Config, ModelConfig, Start, TemplateOwner, Timeouts};
use crate::SetupError;

/// Far longer would overflow the clock.
const LONGEST_WAIT: Duration = Duration::from_hours(366 * 24);

type Fault = (&'static str, String);

impl Config {
    pub fn check(&self) -> Result<(), SetupError> {
        if self.backends.is_empty() {
            return Err(self.error(
                "backends",
                "there is none; add a [backends.NAME] table, or pass --backend NAME=URL",
            ));
        }
        if let Some(position) = self.api_keys.iter().position(|key| key.secret().is_empty()) {
            return Err(self.error(
                &format!("api_keys.{position}"),
                "is empty, or its variable is not set",
            ));
        }

        if self
            .listen
            .rsplit_once(':')
            .is_none_or(|(host, port)| host.is_empty() || port.parse::<u16>().is_err())
        {
            return Err(self.error(
                "listen",
                "must be a host and a port, such as 127.0.0.1:8080",
            ));
        }

        let Timeouts {
            connect,
            first_token,
            idle,
            queue,
            headers,
            body,
            client_read,
            drain: _,
            keep_alive,
        } = self.timeouts;

        let waits = [
            ("timeouts.connect", connect),
            ("timeouts.first_token", first_token),
            ("timeouts.idle", idle),
            ("timeouts.queue", queue),
            ("timeouts.headers", headers),
            ("timeouts.body", body),
            ("timeouts.client_read", client_read),
            ("timeouts.keep_alive", keep_alive.unwrap_or(idle)),
            ("health.interval", self.health.interval),
        ];

        if let Some((key, _)) = waits
            .iter()
            .find(|(_, wait)| wait.is_zero() || *wait > LONGEST_WAIT)
        {
            return Err(self.error(key, "must be more than zero, and at most a year"));
        }
        for (name, backend) in &self.backends {
            check_backend(name, backend)
                .and_then(|()| self.check_start(name, backend))
                .map_err(|(key, problem)| self.error(&format!("backends.{name}{key}"), problem))?;
        }

        for (name, model) in &self.models {
            self.check_model(name, model)
                .map_err(|(key, problem)| self.error(&format!("models.{name}{key}"), problem))?;
        }
        match &self.default_model {
            Some(name)
                if !self.may_serve(name)
                    && !self
                        .models
                        .values()
                        .any(|model| model.aliases.contains(name)) =>
            {
                Err(self.error("default_model", format!("no backend serves `{name}`")))
            }
            _ => Ok(()),
        }
    }

    /// An error that names this config and one of its keys.
    pub fn error(&self, key: &str, problem: impl std::fmt::Display) -> SetupError {
        SetupError::new(format!("{}: `{key}`", self.origin), problem)
    }

    /// A backend that names no model serves whatever its engine turns out to list.
    fn may_serve(&self, model: &str) -> bool {
        self.backends
            .values()
            .any(|backend| backend.model.as_deref().is_none_or(|name| name == model))
    }

    fn check_start(&self, name: &str, backend: &BackendConfig) -> Result<(), Fault> {
        let is_started = backend.is_started_by_serve();
        let is_on_demand = backend.start == Some(Start::OnDemand);
        let is_bundled = backend.weights.is_some() && backend.url.is_none();
        let may_be_stopped = is_on_demand || backend.group.is_some();
        let is_mirror = self
            .models
            .values()
            .any(|model| model.mirror.iter().any(|it| it == name));
        let is_always_in_its_group = |other: &&BackendConfig| {
            other.start == Some(Start::Always)
                && other.group.is_some()
                && other.group == backend.group
        };
        let rules = [
            (
                is_started && backend.command.is_empty() && !is_bundled,
                ".start",
                "needs a `command`",
            ),
            (
                is_started && backend.discover,
                ".start",
                "is for one engine, so it does not go with `discover`",
            ),
            (
                backend.stop_after.is_some() && !is_on_demand,
                ".stop_after",
                "needs `start = \"on-demand\"`",
            ),
            (
                backend.stop_after > Some(LONGEST_WAIT),
                ".stop_after",
                "must be at most a year",
            ),
            (
                backend.group.is_some() && !is_started,
                ".group",
                "needs `start = \"on-demand\"` or `\"always\"`",
            ),
            (
                self.backends
                    .values()
                    .filter(is_always_in_its_group)
                    .count()
                    > 1,
                ".group",
                "runs one backend at a time, so only one of them can have `start = \"always\"`",
            ),
            (
                may_be_stopped && backend.model.is_none() && !is_bundled,
                ".model",
                "is missing: an engine that is stopped cannot be asked what it serves",
            ),
            (
                may_be_stopped && is_mirror,
                ".start",
                "must be \"always\" for a mirror, with no `group`: copies of requests start nothing",
            ),
            (
                backend
                    .directory
                    .as_ref()
                    .is_some_and(|path| !path.is_dir()),
                ".directory",
                "is not a folder",
            ),
        ];
        match rules.into_iter().find(|(is_broken, ..)| *is_broken) {
            Some((_, key, problem)) => Err((key, problem.to_owned())),
            None => Ok(()),
        }
    }

    fn check_model(&self, name: &str, model: &ModelConfig) -> Result<(), Fault> {
        if !self.may_serve(name) {
            return Err(("", format!("no backend has `model = \"{name}\"`")));
        }
        self.check_mirrors(name, model)?;

        if model.template == TemplateOwner::Gateway && model.tokenizer.is_none() {
            let problem = "\"gateway\" needs a `tokenizer`, which holds the template";
            return Err((".template", problem.to_owned()));
        }
        if let Some(alias) = model
            .aliases
            .iter()
            .find(|alias| self.is_taken(alias, name))
        {
            return Err((".aliases", format!("`{alias}` already names a model")));
        }
        Ok(())
    }

    fn check_mirrors(&self, name: &str, model: &ModelConfig) -> Result<(), Fault> {
        let may_serve =
            |backend: &BackendConfig| backend.model.as_deref().is_none_or(|served| served == name);
        for mirror in &model.mirror {
            let Some(backend) = self.backends.get(mirror) else {
                return Err((".mirror", format!("there is no backend `{mirror}`")));
            };
            if !may_serve(backend) {
                return Err((
                    ".mirror",
                    format!("backend `{mirror}` serves another model"),
                ));
            }
        }

        let mut live = self
            .backends
            .iter()
            .filter(|(backend, _)| !model.mirror.contains(backend));
        if !live.any(|(_, backend)| may_serve(backend)) {
            return Err((".mirror", "leaves no backend for live traffic".to_owned()));
        }
        if !(0.0..=1.0).contains(&model.mirror_share.unwrap_or(1.0)) {
            return Err((".mirror_share", "must be between 0 and 1".to_owned()));
        }
        Ok(())
    }

    /// Whether `alias` is the name of any model, or an alias of a model other than `owner`.
    fn is_taken(&self, alias: &String, owner: &str) -> bool {
        let mut served = self.backends.values().flat_map(|backend| &backend.model);
        let others = self.models.iter().filter(|(name, _)| *name != owner);
        let mut their_aliases = others.flat_map(|(_, model)| &model.aliases);
        self.models.contains_key(alias)
            || served.any(|name| name == alias)
            || their_aliases.any(|name| name == alias)
    }
}

fn check_backend(name: &str, backend: &BackendConfig) -> Result<(), Fault> {
    if name.is_empty() || name.trim() != name || name.chars().any(char::is_control) {
        return Err((
            "",
            "a name goes into a header: no control characters, and no space at either end"
                .to_owned(),
        ));
    }

    let is_local = backend.engine == Some(Engine::Local);
    let local_settings = [
        (".weights", backend.weights.is_some()),
        (".dtype", backend.dtype.is_some()),
        (".device", backend.device.is_some()),
        (".kv_dtype", backend.kv_dtype.is_some()),
        (".kv_cache_mib", backend.kv_cache_mib.is_some()),
        (".max_sequences", backend.max_sequences.is_some()),
        (".prefix_cache", backend.prefix_cache.is_some()),
    ];
    if let Some((key, _)) = local_settings
        .into_iter()
        .find(|(_, is_set)| *is_set && !is_local)
    {
        return Err((key, "is only for `engine = \"local\"`".to_owned()));
    }

    match (&backend.url, &backend.weights) {
        (Some(url), _) => {
            let is_api_base = backend.api_base.as_ref() == Some(url);
            let url = Address::parse(url, is_api_base)
                .map_err(|problem| (if is_api_base { ".api_base" } else { ".url" }, problem))?
                .base;
            if backend.discover && url.scheme() != "http" {
                return Err((
                    ".discover",
                    "needs an http:// URL, since no certificate names a pod's address".to_owned(),
                ));
            }
        }
        (None, None) if is_local => {
            return Err((
                ".weights",
                "is missing: give a hub id, a folder or a GGUF".to_owned(),
            ));
        }
        (None, None) if backend.command.is_empty() => {
            return Err((".url", "is missing".to_owned()));
        }
        (None, None) => {
            let problem = "is missing: give it, or write {port} in the command";
            return Err((".url", problem.to_owned()));
        }
        (None, Some(_)) => {}
    }

    header_map(&backend.headers).map_err(|problem| (".headers", problem))?;
    let amounts = backend
        .price
        .iter()
        .flat_map(|price| [(".price", price.input), (".price", price.output)]);
    let mut amounts = amounts.chain(backend.cost_per_hour.map(|cost| (".cost_per_hour", cost)));
    if let Some((key, _)) = amounts.find(|(_, amount)| !(amount.is_finite() && *amount >= 0.0)) {
        return Err((key, "must be 0 or more".to_owned()));
    }
    match &backend.api_key_env {
        // The name is left out, since a common slip is to put the key itself here.
        Some(variable) if std::env::var(variable).unwrap_or_default().is_empty() => Err((
            ".api_key_env",
            "must name an environment variable that is set".to_owned(),
        )),
        _ => Ok(()),
    }
}
