//! Makes a turn of the workload into calls to one backend.

use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::Served;
use paceline_protocol::{ApiError, CacheSwitch, Call, Endpoint, Object, Request, RequestLimits};
use paceline_run::profile::WorkloadSpec;
use paceline_workload::{CacheScope, Turn, raw};
use serde::de::IgnoredAny;

use super::client::BackendClient;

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

impl Prepared {
    pub(super) async fn new(
        client: &BackendClient,
        mut turn: Turn,
        spec: &WorkloadSpec,
        cache: Option<CacheScope>,
    ) -> Self {
        let served = client.served_for(turn.model).clone();
        if turn.endpoint.generates() {
            fix_the_output(&mut turn, &served);
            if let Some(scope) = cache {
                confine_the_cache(&mut turn, scope, &served, client.name());
            }
        }
        for (key, value) in &spec.extra {
            turn.fields.insert(key.clone(), raw(value));
        }

        match fit(&turn, &served).await {
            Ok((request, calls)) => Self {
                served,
                pause: turn.pause,
                inputs: (!turn.endpoint.generates()).then(|| input_count(&request)),
                calls: Ok(calls),
                // Samples of one prompt share it, by design.
                planned_cache: turn.planned_cache.filter(|_| request.n == 1),
                is_greedy: request.fields.get("temperature") == Some(0.0) && request.choices() == 1,
                request: Some(request),
            },
            Err(refusal) => Self {
                served,
                pause: turn.pause,
                inputs: None,
                calls: Err(refusal),
                planned_cache: turn.planned_cache,
                is_greedy: false,
                request: None,
            },
        }
    }
}

/// Asks for a greedy stream of exactly the turn's length. A row's own sampling settings are kept.
fn fix_the_output(turn: &mut Turn, served: &Served) {
    // Always sent, because the engines' defaults differ.
    let mut defaults = served.greedy_settings();
    // An engine that would ignore it is not asked; the audit then says what came of that.
    if !served.dialect.quirks.ignores.contains(&"ignore_eos") {
        defaults.insert("ignore_eos".to_owned(), true.into());
    }
    for (key, value) in defaults {
        turn.fields.entry(key).or_insert(raw(&value));
    }

    let limit = match turn.endpoint {
        Endpoint::Responses => "max_output_tokens",
        _ => "max_tokens",
    };
    turn.fields
        .insert(limit.to_owned(), raw(&turn.output_tokens));
    turn.fields.insert("stream".to_owned(), raw(&true));
}

/// Keeps the engine from reusing a prefix from outside `scope`, as far as it can be told to.
fn confine_the_cache(turn: &mut Turn, scope: CacheScope, served: &Served, backend: &str) {
    match served.dialect.quirks.cache {
        CacheSwitch::CachePrompt if !scope.is_shared => {
            turn.fields.insert("cache_prompt".to_owned(), raw(&false));
        }
        CacheSwitch::Salt => {
            // With the name, since two backends may be one engine.
            let salt = format!("{:016x}", scope.id.with(backend, 0).0);
            turn.fields.insert("cache_salt".to_owned(), raw(&salt));
        }
        _ => {}
    }
}

/// Adapts the turn to the engine, with the code that the gateway uses for a client's request.
async fn fit(turn: &Turn, served: &Served) -> Result<(Request, Vec<Call>), ApiError> {
    let body = raw(&turn.fields);
    let limits = RequestLimits::default();
    let (fields, _) = Request::open(body.get().as_bytes(), &limits)?;
    let request = Request::new(turn.endpoint, fields, &Object::default(), &limits)?;
    let plan = served.fit(&request, false).await?.plan;

    let mut calls = Vec::new();
    for number in 0..plan.call_count() {
        let mut call = plan.call(number);
        call.prompt_tokens_sent = turn.prompt_tokens.or(call.prompt_tokens_sent);
        if turn.endpoint.generates() {
            call.output_tokens_asked.get_or_insert(turn.output_tokens);
        }
        calls.push(call);
    }
    Ok((request, calls))
}

fn input_count(request: &Request) -> u32 {
    let documents: Vec<IgnoredAny> = request.fields.get("documents").unwrap_or_default();
    request.prompts.len().max(documents.len()) as u32
}
