//! The routes. Only these reach an engine, so its admin routes stay closed.

use std::sync::Arc;

use http::Method;
use paceline_protocol::{ApiError, Endpoint};
use serde_json::json;

use super::generate::generate;
use super::state::{ActiveConfig, State};
use super::tokenize::tokenize;
use super::{status, ui};
use crate::client::{Client, JSON};
use crate::route::Fleet;

/// What a path names.
enum Resource {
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
    /// A path that people type for the live page, with the way from there to it.
    NearUi(&'static str),
}

impl Resource {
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
            "/" => Self::NearUi("ui"),
            "/ui/" => Self::NearUi("../ui"),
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

    fn takes_body(&self) -> bool {
        matches!(self, Self::Generate(_) | Self::Tokenize | Self::Detokenize)
    }

    fn needs_no_key(&self) -> bool {
        matches!(self, Self::Health | Self::Ready | Self::NearUi(_))
    }

    fn allows(&self, method: &Method) -> bool {
        match self {
            Self::Generate(Endpoint::StoredResponse) => {
                matches!(*method, Method::POST | Method::GET | Method::DELETE)
            }
            _ if self.takes_body() => method == Method::POST,
            _ => matches!(*method, Method::GET | Method::HEAD),
        }
    }
}

/// Answers one request. An error is left for the caller to send.
pub(super) async fn handle(
    state: &State,
    active: &ActiveConfig,
    client: &mut Client,
) -> Result<(), ApiError> {
    let is_allowed_origin = || {
        client
            .reply_headers
            .contains_key("access-control-allow-origin")
    };
    if client.head().method == Method::OPTIONS && is_allowed_origin() {
        return preflight(client).await;
    }

    // The key comes first, so that a stranger cannot learn which paths there are.
    let resource = Resource::at(client.head().uri.path());
    let takes_body = resource.as_ref().is_some_and(Resource::takes_body);
    let is_open = resource.as_ref().is_some_and(Resource::needs_no_key);
    if !is_open && let Err(refusal) = active.keys.admit(client, takes_body) {
        // A browser gets the live page all the same, which then asks for a key.
        let is_browser = client
            .header("accept")
            .is_some_and(|types| types.contains("text/html"));
        if is_browser && matches!(resource, Some(Resource::Ui)) {
            ui::respond(client, refusal.status).await;
            return Ok(());
        }
        return Err(refusal);
    }

    let Some(resource) = resource else {
        let message = format!("there is no route {:.200}", client.head().uri.path());
        return Err(ApiError::new(404, "not_found", message));
    };
    if !resource.allows(&client.head().method) {
        let allowed = if takes_body { "POST" } else { "GET" };
        client.set_header("allow", allowed);
        let message = format!("this route takes {allowed}");
        return Err(ApiError::new(405, "method_not_allowed", message));
    }
    serve(resource, state, &active.fleet, client).await
}

async fn serve(
    resource: Resource,
    state: &State,
    fleet: &Arc<Fleet>,
    client: &mut Client,
) -> Result<(), ApiError> {
    let shared = &state.shared;
    // The rarer routes are boxed, or their futures would enlarge that of every open stream.
    let answer = match resource {
        Resource::Generate(endpoint) => return generate(shared, fleet, client, endpoint).await,
        Resource::Ui => {
            ui::respond(client, 200).await;
            return Ok(());
        }
        Resource::NearUi(location) => {
            client.set_header("location", location);
            client.respond(302, "text/plain", b"See /ui\n").await;
            return Ok(());
        }
        Resource::Metrics => {
            let page = status::metrics(shared, fleet);
            client
                .respond(200, prometheus::TEXT_FORMAT, page.as_bytes())
                .await;
            return Ok(());
        }
        Resource::Tokenize | Resource::Detokenize => {
            let encodes = matches!(resource, Resource::Tokenize);
            Box::pin(tokenize(shared, fleet, client, encodes)).await?
        }
        Resource::Models => {
            let models = Box::pin(status::models(fleet)).await;
            json!({"object": "list", "data": models})
        }
        Resource::Model(name) => Box::pin(status::model(fleet, &name)).await?,
        Resource::Stats => status::stats(shared, fleet),
        Resource::Health => json!({"status": "ok"}),
        Resource::Ready => status::readiness(fleet, state.draining.is_cancelled())?,
    };

    let body = answer.to_string();
    client.respond(200, JSON, body.as_bytes()).await;
    Ok(())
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
