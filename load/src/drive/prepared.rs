//! Makes a turn of the workload into calls to one backend.

use std::sync::Arc;

use paceline_catalog::Served;
use paceline_protocol::{ApiError, CacheSwitch, Call, Endpoint, Object, Request, RequestLimits};
use paceline_run::BenchError;
use paceline_workload::{Body, CacheScope, Prefix, Seed, Turn, raw};
use serde::de::IgnoredAny;

use super::measurement::Measurement;

/// A turn, ready to send. One that the backend cannot take is recorded as its failure.
pub(super) struct Prepared {
    pub(super) served: Arc<Served>,
    /// The texts that it embeds or ranks.
    pub(super) inputs: Option<u32>,
    pub(super) request: Option<Request>,
    pub(super) calls: Result<Vec<Call>, ApiError>,
    pub(super) planned_cache: Option<u32>,
    /// `None` for a request to an encoder, which has no cache.
    pub(super) prefix: Option<Prefix>,
    pub(super) is_greedy: bool,
}

impl Prepared {
    pub(super) async fn new(
        measurement: &Measurement,
        turn: Turn,
        session: Option<u64>,
    ) -> Result<Self, BenchError> {
        let Measurement {
            client, workload, ..
        } = measurement;
        let Turn {
            output_tokens,
            cache_scope,
            ..
        } = turn;
        let served = client.served_for(turn.model).clone();
        let mut body = workload.body(turn, client.form())?;

        let generates = body.endpoint.generates();
        if generates {
            fix_the_output(&mut body, output_tokens, &served);
            if let Some(scope) = cache_scope {
                confine_the_cache(&mut body, scope, &served, client.name());
            }
        }
        for (key, value) in &workload.spec.extra {
            body.fields.insert(key.clone(), raw(value));
        }

        let (request, mut calls) = match fit(&body, &served).await {
            Ok((request, calls)) => (Some(request), Ok(calls)),
            Err(refusal) => (None, Err(refusal)),
        };
        for call in calls.iter_mut().flatten() {
            call.session = session;
            call.output_tokens_asked = call
                .output_tokens_asked
                .or(generates.then_some(output_tokens));
        }

        let is_greedy = |request: &Request| {
            request.fields.get("temperature") == Some(0.0) && request.choices() == 1
        };
        // Samples of one prompt share it, by design.
        let has_samples = request.as_ref().is_some_and(|request| request.n > 1);
        Ok(Self {
            inputs: request.as_ref().filter(|_| !generates).map(input_count),
            planned_cache: body.planned_cache.filter(|_| !has_samples),
            prefix: generates.then(|| confined(body.prefix, cache_scope, &served)),
            is_greedy: request.as_ref().is_some_and(is_greedy),
            served,
            request,
            calls,
        })
    }

    pub(super) fn body_bytes(&self) -> usize {
        self.calls
            .iter()
            .flatten()
            .map(|call| call.body.len())
            .sum()
    }
}

/// No cache has anything for a prompt from another scope or another model.
fn confined(mut prefix: Prefix, scope: Option<CacheScope>, served: &Served) -> Prefix {
    let Seed(salt) = scope
        .map_or(Seed(0), |scope| scope.id)
        .with(&served.name, 0);
    for part in &mut prefix.parts {
        part.key ^= salt;
    }
    prefix
}

/// Asks for a greedy stream of exactly the turn's length. A row's own sampling settings are kept.
fn fix_the_output(body: &mut Body, output_tokens: u32, served: &Served) {
    // Always sent, because the engines' defaults differ.
    let mut defaults = served.greedy_settings();
    // An engine that would ignore it is not asked; the audit then says what came of that.
    if !served.dialect.quirks.ignores.contains(&"ignore_eos") {
        defaults.insert("ignore_eos".to_owned(), true.into());
    }
    for (key, value) in defaults {
        body.fields.entry(key).or_insert(raw(&value));
    }

    let limit = match body.endpoint {
        Endpoint::Responses => "max_output_tokens",
        _ => "max_tokens",
    };
    body.fields.insert(limit.to_owned(), raw(&output_tokens));
    body.fields.insert("stream".to_owned(), raw(&true));
}

/// Keeps the engine from reusing a prefix from outside `scope`, as far as it can be told to.
fn confine_the_cache(body: &mut Body, scope: CacheScope, served: &Served, backend: &str) {
    match served.dialect.quirks.cache {
        CacheSwitch::CachePrompt if !scope.is_shared => {
            body.fields.insert("cache_prompt".to_owned(), raw(&false));
        }
        CacheSwitch::Salt => {
            // With the name, since two backends may be one engine.
            let salt = format!("{:016x}", scope.id.with(backend, 0).0);
            body.fields.insert("cache_salt".to_owned(), raw(&salt));
        }
        _ => {}
    }
}

/// Adapts the turn to the engine, with the code that the gateway uses for a client's request.
async fn fit(body: &Body, served: &Served) -> Result<(Request, Vec<Call>), ApiError> {
    let written = raw(&body.fields);
    let limits = RequestLimits::default();
    let (fields, _) = Request::open(written.get().as_bytes(), &limits)?;
    let request = Request::new(body.endpoint, fields, &Object::default(), &limits)?;
    let plan = served.fit(&request, false).await?.plan;

    let mut calls = Vec::new();
    for number in 0..plan.call_count() {
        let mut call = plan.call(number);
        call.prompt_tokens_sent = body.prompt_tokens.or(call.prompt_tokens_sent);
        calls.push(call);
    }
    Ok((request, calls))
}

fn input_count(request: &Request) -> u32 {
    let documents: Vec<IgnoredAny> = request.fields.get("documents").unwrap_or_default();
    request.prompts.len().max(documents.len()) as u32
}
