//! One backend of a run, with what a probe of its engine found.

use std::sync::Arc;

use indexmap::IndexMap;
use paceline_catalog::{Backend, Config, Details, Identity, Served, Tokenizer};
use paceline_launch::Supervisor;
use paceline_protocol::{CacheSwitch, PromptForm};
use paceline_run::BenchError;
use paceline_run::profile::Profile;
use paceline_run::store::BackendFacts;
use paceline_workload::Constraints;

use crate::fidelity::GreedyClient;

pub struct BackendClient {
    pub backend: Arc<Backend>,
    pub(crate) served: Arc<Served>,
    /// One for each model that a file names. Empty unless every backend has them all.
    by_name: Vec<Arc<Served>>,
    version: Option<String>,
    details: Details,
    reported: IndexMap<String, serde_json::Value>,
}

impl BackendClient {
    /// `models` are those that a file's rows ask for by name.
    pub(crate) async fn new(
        backend: Arc<Backend>,
        identity: &Identity,
        profile: &Profile,
        models: &[String],
    ) -> Result<Self, BenchError> {
        let all_named: Option<Vec<_>> = models
            .iter()
            .map(|model| identity.find(model).cloned())
            .collect();
        let by_name = all_named.unwrap_or_default();

        let chosen = profile
            .model
            .as_ref()
            .and_then(|model| identity.find(model));
        let only = match &identity.served[..] {
            [only] if profile.model.is_none() => Some(only),
            _ => None,
        };
        let Some(served) = chosen.or(by_name.first()).or(only).cloned() else {
            let names: Vec<&str> = identity
                .served
                .iter()
                .map(|served| served.name.as_str())
                .collect();
            let problem = format!(
                "backend `{}` serves {}; choose one with `model` or --model",
                backend.name,
                names.join(", ")
            );
            return Err(profile.error("model", problem).into());
        };

        Ok(Self {
            details: served.details().await?.clone(),
            reported: served.settings().await,
            version: identity.version.clone(),
            backend,
            served,
            by_name,
        })
    }

    /// The model at this position among those that a file names, or else the run's one model.
    pub(super) fn served_for(&self, model: Option<usize>) -> &Arc<Served> {
        let named = model.and_then(|position| self.by_name.get(position));
        named.unwrap_or(&self.served)
    }

    pub fn name(&self) -> &str {
        &self.backend.name
    }

    pub fn has_command(&self) -> bool {
        !self.backend.config.command.is_empty()
    }

    pub(crate) fn form(&self) -> PromptForm {
        self.served.dialect.prompts
    }

    pub fn has_one_model(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn greedy_client(&self, config: &Config) -> GreedyClient {
        GreedyClient::new(self.served.clone(), config.timeouts)
    }

    /// For the prompts of this backend's answers: its own, unless another's needs no engine to be up.
    pub fn tokenizer<'a>(&'a self, all: &'a [Arc<Self>]) -> Option<&'a Tokenizer> {
        let is_at_hand = |other: &&Arc<Self>| {
            other.backend.config.command.is_empty()
                || matches!(other.details.tokenizer, Some(Tokenizer::Local(_)))
        };
        let others = || {
            all.iter()
                .filter(is_at_hand)
                .find_map(|other| other.details.tokenizer.as_ref())
        };
        self.details.tokenizer.as_ref().or_else(others)
    }

    pub fn facts(&self) -> BackendFacts {
        let dialect = self.served.dialect;
        let config = &self.backend.config;
        BackendFacts {
            name: self.name().to_owned(),
            url: self.backend.link.base().to_string(),
            engine: dialect.engine.to_string(),
            version: self.version.clone(),
            model: self.served.name.clone(),
            upstream_model: self.served.upstream.clone(),
            prompts: dialect.prompts.to_string(),
            context: self.details.context,
            vocabulary: self.details.vocabulary,
            parameters: self.details.parameters,
            ignores_eos_setting: dialect.quirks.ignores.contains(&"ignore_eos"),
            always_caches: dialect.quirks.cache == CacheSwitch::Missing,
            variant_of: (!config.written.settings.is_empty()).then(|| config.written.name.clone()),
            settings: config.written.settings.clone(),
            reported: self.reported.clone(),
            cost_per_hour: config.cost_per_hour,
            price: config.price,
        }
    }
}

/// Finds out what a backend is, starting it if it has a `command`.
pub async fn probe(
    backend: &Arc<Backend>,
    profile: &Profile,
    models: &[String],
    supervisor: &mut Supervisor,
) -> Result<Arc<BackendClient>, BenchError> {
    if !backend.config.command.is_empty() {
        supervisor.switch_to(backend).await?;
    }
    let identity = backend.identify().await?;
    let client = BackendClient::new(backend.clone(), &identity, profile, models).await?;
    Ok(Arc::new(client))
}

pub async fn probe_all(
    backends: &[Arc<Backend>],
    profile: &Profile,
    models: &[String],
    supervisor: &mut Supervisor,
) -> Result<Vec<Arc<BackendClient>>, BenchError> {
    let mut clients = Vec::new();
    // Backwards, so that the one left running is the first to be needed.
    for backend in backends.iter().rev() {
        clients.push(probe(backend, profile, models, supervisor).await?);
    }
    clients.reverse();

    // A mix that only some could serve would be other work for them.
    if clients.iter().any(|client| client.has_one_model()) {
        for client in clients.iter_mut().filter_map(Arc::get_mut) {
            client.by_name.clear();
        }
    }
    Ok(clients)
}

/// The backend whose tokenizer makes the prompts. One that was configured comes first, and then an
/// engine that uses the model's own template.
fn tokenizing(clients: &[Arc<BackendClient>]) -> Option<&Arc<BackendClient>> {
    let able = clients
        .iter()
        .filter(|client| client.has_one_model() && client.details.tokenizer.is_some());
    able.min_by_key(|client| {
        let is_configured = client.served.model.tokenizer.is_some();
        (!is_configured, client.served.dialect.quirks.own_template)
    })
}

/// The backend that must be started before the prompts can be made, since its engine tokenizes them.
pub fn needed_to_tokenize(clients: &[Arc<BackendClient>]) -> Option<&Arc<Backend>> {
    let client = tokenizing(clients)?;
    let is_local = matches!(client.details.tokenizer, Some(Tokenizer::Local(_)));
    (client.has_command() && !is_local).then_some(&client.backend)
}

/// The limits within which a workload suits all of these backends.
pub fn constraints(clients: &[Arc<BackendClient>]) -> Constraints {
    // Several models have no one context or vocabulary.
    let with_one_model = clients.iter().filter(|client| client.has_one_model());
    let details = with_one_model.map(|client| &client.details);

    let takes_no_salt = |client: &Arc<BackendClient>| {
        matches!(
            client.served.dialect.quirks.cache,
            CacheSwitch::CachePrompt | CacheSwitch::Missing
        )
    };
    let text_only = clients
        .iter()
        .find(|client| client.form() != PromptForm::Tokens);
    Constraints {
        tokenizer: tokenizing(clients).and_then(|client| client.details.tokenizer.clone()),
        context: details.clone().filter_map(|details| details.context).min(),
        vocabulary: details.filter_map(|details| details.vocabulary).min(),
        caches_without_salt: clients.iter().any(takes_no_salt),
        text_only: text_only.map(|client| client.name().to_owned()),
    }
}
