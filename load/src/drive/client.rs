//! One backend of a run, and how a turn of the workload becomes calls to it.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use paceline_catalog::{Backend, Config, Details, Identity, Served, Tokenizer};
use paceline_launch::Supervisor;
use paceline_protocol::{
    ApiError, CacheSwitch, Call, Endpoint, Object, PromptForm, Request, RequestLimits,
};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, WorkloadSpec};
use paceline_run::store::BackendFacts;
use paceline_workload::{CacheScope, Constraints, Turn, raw};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::fidelity::GreedyClient;

pub struct BackendClient {
    pub backend: Arc<Backend>,
    pub(crate) served: Arc<Served>,
    /// For each model that a capture names, if it has them all.
    by_name: Vec<Arc<Served>>,
    version: Option<String>,
    details: Details,
    reported: IndexMap<String, serde_json::Value>,
}

/// A turn, ready to send. One that the backend cannot take is recorded as its failure.
pub(crate) struct Prepared {
    pub(crate) served: Arc<Served>,
    pub(crate) pause: Option<Duration>,
    /// The texts that it embeds or ranks.
    pub(crate) inputs: Option<u32>,
    pub(crate) request: Option<Request>,
    pub(crate) calls: Result<Vec<Call>, ApiError>,
    pub(crate) planned_cache: Option<u32>,
    pub(crate) is_greedy: bool,
}

impl BackendClient {
    pub(crate) async fn new(
        backend: Arc<Backend>,
        identity: &Identity,
        profile: &Profile,
        models: &[String],
    ) -> Result<Self, BenchError> {
        let by_name: Vec<_> = models
            .iter()
            .map(|model| identity.find(model).cloned())
            .collect::<Option<_>>()
            .unwrap_or_default();
        let served = match (
            profile
                .model
                .as_ref()
                .and_then(|model| identity.find(model))
                .or(by_name.first()),
            &identity.served[..],
        ) {
            (Some(served), _) => served.clone(),
            (None, [only]) if profile.model.is_none() => only.clone(),
            (None, all) => {
                let names: Vec<&str> = all.iter().map(|served| served.name.as_str()).collect();
                let problem = format!(
                    "backend `{}` serves {}; choose one with `model` or --model",
                    backend.name,
                    names.join(", ")
                );
                return Err(profile.error("model", problem).into());
            }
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

    pub fn name(&self) -> &str {
        &self.backend.name
    }

    pub fn has_command(&self) -> bool {
        !self.backend.config.command.is_empty()
    }

    pub(crate) fn form(&self) -> PromptForm {
        self.served.dialect.prompts
    }

    pub(crate) async fn prepare(
        &self,
        turn: Turn,
        spec: &WorkloadSpec,
        cache: Option<CacheScope>,
    ) -> Prepared {
        let Turn {
            endpoint,
            mut fields,
            prompt_tokens,
            output_tokens,
            planned_cache,
            model,
            pause,
        } = turn;
        let served = model
            .and_then(|model| self.by_name.get(model))
            .unwrap_or(&self.served)
            .clone();
        let mut own = json!({});
        if endpoint.generates() {
            // Always sent, because the engines' defaults differ.
            let mut settings = served.greedy_settings();
            // An engine that would ignore it is not asked; the audit then says what came of that.
            if !served.dialect.quirks.ignores.contains(&"ignore_eos") {
                settings.insert("ignore_eos".to_owned(), true.into());
            }
            settings
                .into_iter()
                .for_each(|(key, value)| _ = fields.entry(key).or_insert(raw(&value)));
            let limit = if endpoint == Endpoint::Responses {
                "max_output_tokens"
            } else {
                "max_tokens"
            };
            own = json!({limit: output_tokens, "stream": true});
            match (served.dialect.quirks.cache, cache) {
                (CacheSwitch::CachePrompt, Some(scope)) if !scope.is_shared => {
                    own["cache_prompt"] = false.into()
                }
                // With the name, since two backends may be one engine.
                (CacheSwitch::Salt, Some(scope)) => {
                    own["cache_salt"] = format!("{:016x}", scope.id.with(self.name(), 0).0).into()
                }
                _ => {}
            }
        }
        fields.extend(
            own.as_object()
                .into_iter()
                .flatten()
                .chain(&spec.extra)
                .map(|(key, value)| (key.clone(), raw(value))),
        );
        let body = raw(&fields);
        let limits = RequestLimits::default();
        let no_defaults = Object::default();
        let fitting = async {
            let request = Request::new(
                endpoint,
                Request::open(body.get().as_bytes(), &limits)?.0,
                &no_defaults,
                &limits,
            )?;
            Ok((served.fit(&request, false).await?.plan, request))
        };
        let (plan, request) = match fitting.await {
            Ok(fitted) => fitted,
            Err(error) => {
                return Prepared {
                    served,
                    pause,
                    inputs: None,
                    request: None,
                    calls: Err(error),
                    planned_cache,
                    is_greedy: false,
                };
            }
        };
        let with_lengths = |mut call: Call| {
            call.prompt_tokens_sent = prompt_tokens.or(call.prompt_tokens_sent);
            call.output_tokens_asked = call
                .output_tokens_asked
                .or(endpoint.generates().then_some(output_tokens));
            call
        };
        let documents = || {
            request
                .fields
                .get::<Vec<IgnoredAny>>("documents")
                .map_or(0, |all| all.len())
        };
        Prepared {
            calls: Ok((0..plan.call_count())
                .map(|number| with_lengths(plan.call(number)))
                .collect()),
            inputs: (!endpoint.generates()).then(|| request.prompts.len().max(documents()) as u32),
            // Samples of one prompt share it, by design.
            planned_cache: planned_cache.filter(|_| request.n == 1),
            is_greedy: request.fields.get("temperature") == Some(0.0) && request.choices() == 1,
            request: Some(request),
            served,
            pause,
        }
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
    Ok(clients)
}

/// What all can take, and the position of the backend whose engine must be up to tokenize.
pub fn constraints(clients: &[Arc<BackendClient>]) -> (Constraints, Option<usize>) {
    // The configured tokenizer first, then an engine that uses the model's own template.
    let preference = |client: &BackendClient| {
        (
            client.served.model.tokenizer.is_none(),
            client.served.dialect.quirks.own_template,
        )
    };
    // Several models have no one tokenizer, context or vocabulary.
    let known = || clients.iter().filter(|client| client.has_one_model());
    let with_tokenizer = clients
        .iter()
        .enumerate()
        .filter(|(_, client)| client.details.tokenizer.is_some() && client.has_one_model());
    let preferred = with_tokenizer.min_by_key(|(_, client)| preference(client));
    let tokenizer = preferred.and_then(|(_, client)| client.details.tokenizer.clone());
    let must_be_up = preferred
        .map(|(position, _)| position)
        .filter(|_| !matches!(tokenizer, Some(Tokenizer::Local(_))));
    let constraints = Constraints {
        tokenizer,
        context: known().filter_map(|client| client.details.context).min(),
        vocabulary: known().filter_map(|client| client.details.vocabulary).min(),
        caches_without_salt: clients.iter().any(|client| {
            matches!(
                client.served.dialect.quirks.cache,
                CacheSwitch::CachePrompt | CacheSwitch::Missing
            )
        }),
        text_only: clients
            .iter()
            .find(|client| client.form() != PromptForm::Tokens)
            .map(|client| client.name().to_owned()),
    };
    (constraints, must_be_up)
}
