//! The routes. Only these reach an engine, so its admin routes stay closed.

use std::sync::Arc;
use std::time::Instant;

use http::Method;
use jiff::Timestamp;
use paceline_catalog::PIN_HEADER;
use paceline_protocol::{ApiError, Endpoint, Reply, Request};
use serde_json::{Value, json};

use crate::client::{Client, JSON};
use crate::health::Status;
use crate::job::{CARRIED_HEADERS, Job, KEY_HEADERS};
use crate::state::{Setup, Shared};
use crate::{capture, forward, status, ui};

/// Parsing more than this takes over 2 ms, which is felt by the streams that share the thread.
const LARGE_BODY_BYTES: usize = 256 << 10;

enum Page {
    Generate(Endpoint),
    Tokenize,
    Detokenize,
    Models,
    Model(String),
    Health,
    Ready,
    Metrics,
    Stats,
    Ui,
}

impl Page {
    fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/tokenize" => Self::Tokenize,
            "/detokenize" => Self::Detokenize,
            "/v1/models" => Self::Models,
            "/health" => Self::Health,
            "/ready" => Self::Ready,
            "/metrics" => Self::Metrics,
            "/stats" => Self::Stats,
            "/ui" => Self::Ui,
            _ => match path.strip_prefix("/v1/models/") {
                Some(name) => {
                    Self::Model(percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned())
                }
                None => Self::Generate(Endpoint::from_path(path)?),
            },
        })
    }
}

pub(crate) async fn handle(
    shared: &Arc<Shared>,
    setup: &Arc<Setup>,
    client: &mut Client,
) -> Result<(), ApiError> {
    let (method, page) = (client.head().method.clone(), Page::at(client.head().uri.path()));
    if method == Method::OPTIONS && client.reply_headers.contains_key("access-control-allow-origin") {
        return preflight(client).await;
    }
    let takes_body = matches!(page, Some(Page::Generate(_) | Page::Tokenize | Page::Detokenize));
    if !matches!(page, Some(Page::Health | Page::Ready))
        && let Err(refusal) = setup.keys.admit(client, takes_body)
    {
        let is_browser = client.header("accept").is_some_and(|types| types.contains("text/html"));
        if !(is_browser && matches!(page, Some(Page::Ui))) {
            return Err(refusal);
        }
        ui::respond(client, refusal.status).await;
        return Ok(());
    }
    let page = page.ok_or_else(|| {
        ApiError::new(404, "not_found", format!("there is no route {:.200}", client.head().uri.path()))
    })?;
    let allowed = if takes_body { Method::POST } else { Method::GET };
    if method != allowed && (takes_body || method != Method::HEAD) {
        client.set_header("allow", allowed.as_str());
        return Err(ApiError::new(405, "method_not_allowed", format!("this route takes {allowed}")));
    }
    let answer = match page {
        Page::Generate(endpoint) => return generate(shared, setup, client, endpoint).await,
        Page::Ui => {
            ui::respond(client, 200).await;
            return Ok(());
        }
        Page::Metrics => {
            client
                .respond(200, prometheus::TEXT_FORMAT, shared.metrics.render(setup, shared).as_bytes())
                .await;
            return Ok(());
        }
        Page::Tokenize | Page::Detokenize => {
            Box::pin(tokenize(shared, setup, client, matches!(page, Page::Tokenize))).await?
        }
        Page::Models => json!({"object": "list", "data": Box::pin(status::models(setup)).await}),
        Page::Model(name) => Box::pin(status::model(setup, &name)).await?,
        Page::Stats => status::stats(shared, setup),
        Page::Health => json!({"status": "ok"}),
        Page::Ready if is_ready(shared, setup) => json!({"status": "ready"}),
        Page::Ready => return Err(ApiError::new(503, "not_ready", "no backend can serve")),
    };
    client.respond(200, JSON, answer.to_string().as_bytes()).await;
    Ok(())
}

fn is_ready(shared: &Shared, setup: &Setup) -> bool {
    let takes_live_traffic = |name: &String, models: Vec<String>| {
        models.iter().any(|model| !setup.catalog.model(model).config.mirror.contains(name))
    };
    let mut nodes = setup.nodes.iter();
    !shared.draining.is_cancelled()
        && nodes.any(|node| {
            node.health.status() == Status::Up && takes_live_traffic(&node.backend.name, node.model_names())
        })
}

async fn preflight(client: &mut Client) -> Result<(), ApiError> {
    let asked =
        client.header("access-control-request-headers").unwrap_or("authorization, content-type").to_owned();
    client.set_header("access-control-allow-headers", asked);
    client.set_header("access-control-allow-methods", "GET, POST");
    client.set_header("access-control-max-age", "600");
    client.respond(204, "text/plain", b"").await;
    Ok(())
}

async fn generate(
    shared: &Arc<Shared>,
    setup: &Arc<Setup>,
    client: &mut Client,
    endpoint: Endpoint,
) -> Result<(), ApiError> {
    let config = &setup.catalog.config;
    let mut body_bytes = shared.buffered_bytes.holder(config.limits.buffered_bytes);
    let body = client.read_body(config.limits.body_bytes, &mut body_bytes).await?;
    let (received, received_at, limits) = (Instant::now(), Timestamp::now(), config.limits.request());

    let (fields, asked) = aside_if_large(body.len(), || Request::open(&body, &limits))?;
    let pin = client.header(PIN_HEADER).map(str::to_owned);
    let route = setup.route(asked.as_deref(), pin.as_deref()).await?;
    let settings = setup.catalog.model(&route.model);
    let request = aside_if_large(body.len(), || Request::new(endpoint, fields, &settings.defaults, &limits))?;
    let headers = CARRIED_HEADERS
        .into_iter()
        .chain(KEY_HEADERS)
        .filter_map(|name| Some((name, client.head().headers.get(name)?.clone())));
    let job = Arc::new(Job {
        shared: shared.clone(),
        setup: setup.clone(),
        id: client.id.clone(),
        request_id: client.request_id.clone(),
        model: route.model.clone(),
        reply: Reply::new(
            &request,
            &client.id,
            asked.as_deref().unwrap_or(&route.model),
            received_at.as_second(),
        ),
        request,
        headers: headers.collect(),
        is_pinned: pin.is_some(),
        received,
        received_at,
        body_size: body.len(),
        _body_bytes: body_bytes,
    });
    let mut captured = capture::begin(&job, body);
    match forward::answer(&job, route, client, &mut captured).await {
        Err(error) if client.is_streaming() => {
            client.end_stream(&job.reply.error_event(&error)).await;
            Ok(())
        }
        result => result,
    }
}

/// Hands this thread's other tasks to another while a large body is worked on.
pub(crate) fn aside_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let can_hand_over =
        tokio::runtime::Handle::current().runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread;
    if bytes > LARGE_BODY_BYTES && can_hand_over { tokio::task::block_in_place(work) } else { work() }
}

async fn tokenize(
    shared: &Shared,
    setup: &Setup,
    client: &mut Client,
    to_ids: bool,
) -> Result<Value, ApiError> {
    let limits = &setup.catalog.config.limits;
    let mut body_bytes = shared.buffered_bytes.holder(limits.buffered_bytes);
    let body = client.read_body(limits.body_bytes, &mut body_bytes).await?;
    let (fields, asked) = aside_if_large(body.len(), || Request::open(&body, &limits.request()))?;
    let mut route = setup.route(asked.as_deref(), client.header(PIN_HEADER)).await?;
    let (tokenizer, vocabulary) = match &setup.catalog.model(&route.model).tokenizer {
        Some(local) => (paceline_catalog::Tokenizer::Local(local.clone()), Some(local.vocabulary())),
        None => {
            route.nodes.sort_by_key(|node| node.health.status() == Status::Down);
            let lenders = route.nodes.iter().map(|node| {
                Box::pin(async {
                    let served = forward::served_by(node, &route.model).await?;
                    let details = served.details().await?;
                    Ok::<_, ApiError>((served.tokenizer(details)?.clone(), details.vocabulary))
                })
            });
            futures::future::select_ok(lenders.collect::<Vec<_>>()).await?.0
        }
    };
    if to_ids {
        tokenizer.answer_tokenize(&fields).await
    } else {
        tokenizer.answer_detokenize(&fields, vocabulary).await
    }
}
