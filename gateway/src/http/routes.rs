//! The routes. Only these reach an engine, so its admin routes stay closed.

use http::Method;
use paceline_protocol::{ApiError, Endpoint};
use serde_json::json;

use super::generate::generate;
use super::state::{ActiveConfig, State};
use super::tokenize::tokenize;
use super::{status, ui};
use crate::client::{Client, JSON};
use crate::route::{Fleet, Status};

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
    Root,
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
            "/" => Self::Root,
            _ => match path.strip_prefix("/v1/models/") {
                Some(name) => Self::Model(
                    percent_encoding::percent_decode_str(name)
                        .decode_utf8_lossy()
                        .into_owned(),
                ),
                None => Self::Generate(Endpoint::from_path(path)?),
            },
        })
    }
}

pub(super) async fn handle(
    state: &State,
    active: &ActiveConfig,
    client: &mut Client,
) -> Result<(), ApiError> {
    let shared = &state.shared;
    let fleet = &active.fleet;
    let method = client.head().method.clone();
    let page = Page::at(client.head().uri.path());
    if method == Method::OPTIONS
        && client
            .reply_headers
            .contains_key("access-control-allow-origin")
    {
        return preflight(client).await;
    }
    let takes_body = matches!(
        page,
        Some(Page::Generate(_) | Page::Tokenize | Page::Detokenize)
    );
    if !matches!(page, Some(Page::Health | Page::Ready | Page::Root))
        && let Err(refusal) = active.keys.admit(client, takes_body)
    {
        let is_browser = client
            .header("accept")
            .is_some_and(|types| types.contains("text/html"));
        if !(is_browser && matches!(page, Some(Page::Ui))) {
            return Err(refusal);
        }
        ui::respond(client, refusal.status).await;
        return Ok(());
    }
    let page = page.ok_or_else(|| {
        ApiError::new(
            404,
            "not_found",
            format!("there is no route {:.200}", client.head().uri.path()),
        )
    })?;
    let allowed = if takes_body {
        Method::POST
    } else {
        Method::GET
    };
    let is_stored = matches!(page, Page::Generate(Endpoint::StoredResponse))
        && matches!(method, Method::GET | Method::DELETE);
    if method != allowed && (takes_body || method != Method::HEAD) && !is_stored {
        client.set_header("allow", allowed.as_str());
        return Err(ApiError::new(
            405,
            "method_not_allowed",
            format!("this route takes {allowed}"),
        ));
    }
    let answer = match page {
        Page::Generate(endpoint) => return generate(shared, fleet, client, endpoint).await,
        Page::Ui => {
            ui::respond(client, 200).await;
            return Ok(());
        }
        Page::Root => {
            client.set_header("location", "ui");
            client.respond(302, "text/plain", b"See /ui\n").await;
            return Ok(());
        }
        Page::Metrics => {
            client
                .respond(
                    200,
                    prometheus::TEXT_FORMAT,
                    status::metrics(shared, fleet).as_bytes(),
                )
                .await;
            return Ok(());
        }
        Page::Tokenize | Page::Detokenize => {
            Box::pin(tokenize(
                shared,
                fleet,
                client,
                matches!(page, Page::Tokenize),
            ))
            .await?
        }
        Page::Models => json!({"object": "list", "data": Box::pin(status::models(fleet)).await}),
        Page::Model(name) => Box::pin(status::model(fleet, &name)).await?,
        Page::Stats => status::stats(shared, fleet),
        Page::Health => json!({"status": "ok"}),
        Page::Ready if !state.draining.is_cancelled() && is_ready(fleet) => {
            json!({"status": "ready"})
        }
        Page::Ready => return Err(ApiError::new(503, "not_ready", "no backend can serve")),
    };
    client
        .respond(200, JSON, answer.to_string().as_bytes())
        .await;
    Ok(())
}

fn is_ready(fleet: &Fleet) -> bool {
    let takes_live_traffic = |name: &String, models: Vec<String>| {
        models
            .iter()
            .any(|model| !fleet.catalog.model(model).config.mirror.contains(name))
    };
    let mut nodes = fleet.nodes.iter();
    nodes.any(|node| {
        node.health.status() == Status::Up
            && takes_live_traffic(&node.backend.name, node.model_names())
    })
}

async fn preflight(client: &mut Client) -> Result<(), ApiError> {
    let asked = client
        .header("access-control-request-headers")
        .unwrap_or("authorization, content-type")
        .to_owned();
    client.set_header("access-control-allow-headers", asked);
    client.set_header("access-control-allow-methods", "GET, POST, DELETE");
    client.set_header("access-control-max-age", "600");
    client.respond(204, "text/plain", b"").await;
    Ok(())
}
