//! The routes that are forwarded to an engine.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use paceline_catalog::{PIN_HEADER, block_in_place_if_large};
use paceline_protocol::{ApiError, Endpoint, Reply, Request};

use crate::client::Client;
use crate::forward::{self, CARRIED_HEADERS, Job, KEY_HEADERS, Shared};
use crate::route::Fleet;

pub(super) async fn generate(
    shared: &Arc<Shared>,
    fleet: &Arc<Fleet>,
    client: &mut Client,
    endpoint: Endpoint,
) -> Result<(), ApiError> {
    let config = &fleet.catalog.config;
    let mut body_bytes = shared.buffered_bytes.reserve_up_to(config.limits.buffered_bytes);
    let body = client.read_body(config.limits.body_bytes, &mut body_bytes).await?;
    let (received, received_at, limits) = (Instant::now(), Timestamp::now(), config.limits.request());

    let (fields, asked) = block_in_place_if_large(body.len(), || Request::open(&body, &limits))?;
    let pin = client.header(PIN_HEADER).map(str::to_owned);
    let route = fleet.route(asked.as_deref(), pin.as_deref()).await?;
    let settings = fleet.catalog.model(&route.model);
    let request =
        block_in_place_if_large(body.len(), || Request::new(endpoint, fields, &settings.defaults, &limits))?;
    let headers = CARRIED_HEADERS
        .into_iter()
        .chain(KEY_HEADERS)
        .filter_map(|name| Some((name, client.head().headers.get(name)?.clone())));
    let job = Arc::new(Job {
        shared: shared.clone(),
        fleet: fleet.clone(),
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
    match forward::answer(&job, body, route, client).await {
        Err(error) if client.is_streaming() => {
            client.end_stream(&job.reply.error_event(&error)).await;
            Ok(())
        }
        result => result,
    }
}
