//! The routes that are forwarded to an engine.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use indexmap::IndexSet;
use jiff::Timestamp;
use paceline_catalog::{PIN_HEADER, block_in_place_if_large};
use paceline_protocol::{ApiError, Endpoint, Object, Reply, Request};
use xxhash_rust::xxh3::xxh3_64;

use crate::budget::Reservation;
use crate::client::{Client, JSON};
use crate::forward::{
    self, CARRIED_HEADERS, Inbound, KEY_HEADERS, SESSION_NAMES, Shared, Verbatim,
};
use crate::route::Fleet;

pub(super) async fn generate(
    shared: &Arc<Shared>,
    fleet: &Arc<Fleet>,
    client: &mut Client,
    endpoint: Endpoint,
) -> Result<(), ApiError> {
    let config = &fleet.catalog.config;
    if client
        .header("via")
        .is_some_and(|hops| hops.contains(&shared.name))
    {
        return Err(ApiError::new(
            508,
            "loop_detected",
            "the request came back to this gateway: two gateways list each other",
        ));
    }

    let mut body_bytes = shared
        .buffered_bytes
        .reserve_up_to(config.limits.buffered_bytes);
    let body = Bytes::from(
        client
            .read_body(config.limits.body_bytes, &mut body_bytes)
            .await?,
    );
    if endpoint == Endpoint::StoredResponse {
        return Box::pin(find_stored(shared, fleet, client)).await;
    }
    body_bytes.resize(cost(&body, config.limits.buffered_bytes))?;
    forward(shared, fleet, client, endpoint, (body, body_bytes), None).await
}

/// What a body takes in memory while it is parsed and sent on. One that is alone is never refused for that.
fn cost(body: &[u8], budget: usize) -> usize {
    let as_ids = size_of::<u32>() * memchr::memchr_iter(b',', body).count();
    (2 * body.len() + as_ids.max(body.len()))
        .min(budget / 4 * 3)
        .max(body.len())
}

/// A response that this gateway did not see may be with any model's backends.
async fn find_stored(
    shared: &Arc<Shared>,
    fleet: &Arc<Fleet>,
    client: &mut Client,
) -> Result<(), ApiError> {
    let known = stored_id(client).and_then(|id| shared.stored_responses.find(id));
    let nodes = client
        .header(PIN_HEADER)
        .map_or(&fleet.nodes[..], |name| fleet.named(name));
    let mut result = Err(ApiError::new(
        404,
        "not_found",
        "no backend has that response",
    ));
    let first_models = nodes
        .iter()
        .filter_map(|node| node.model_names().into_iter().next());
    for model in known.map_or_else(
        || first_models.collect(),
        |(model, _)| IndexSet::from([model]),
    ) {
        let empty = (Bytes::new(), shared.buffered_bytes.reserve_up_to(0));
        result = forward(
            shared,
            fleet,
            client,
            Endpoint::StoredResponse,
            empty,
            Some(model),
        )
        .await;
        if result.is_ok() {
            break;
        }
    }
    result
}

fn stored_id(client: &Client) -> Option<&str> {
    client
        .head()
        .uri
        .path()
        .strip_prefix("/v1/responses/")?
        .split('/')
        .next()
}

async fn forward(
    shared: &Arc<Shared>,
    fleet: &Arc<Fleet>,
    client: &mut Client,
    endpoint: Endpoint,
    (body, body_bytes): (Bytes, Reservation),
    model: Option<String>,
) -> Result<(), ApiError> {
    let received = Instant::now();
    let received_at = Timestamp::now();
    let limits = fleet.catalog.config.limits.request();
    let verbatim = endpoint.is_opaque().then(|| Verbatim {
        method: client.head().method.clone(),
        path: client
            .head()
            .uri
            .path_and_query()
            .map_or(String::new(), ToString::to_string),
        content_type: client.header("content-type").unwrap_or(JSON).to_owned(),
        body: body.clone(),
    });

    let (fields, asked) = match &verbatim {
        Some(verbatim) => (Object::default(), model.or_else(|| verbatim.model())),
        None => block_in_place_if_large(body.len(), || Request::open(&body, &limits))?,
    };
    let pin = client.header(PIN_HEADER).map(str::to_owned);
    let mut route = fleet.route(asked.as_deref(), pin.as_deref()).await?;
    let stored = stored_id(client).or_else(|| {
        endpoint
            .continues_responses()
            .then(|| fields.get("previous_response_id"))?
    });
    route.holder = stored.and_then(|id| Some(shared.stored_responses.find(id)?.1));
    let seeks_stored = stored.is_some() && route.holder.is_none();
    let session_name = SESSION_NAMES
        .into_iter()
        .find_map(|name| client.header(name));
    route.session = session_name.map(|name| xxh3_64(name.as_bytes()));

    let settings = fleet.catalog.model(&route.model);
    let request = block_in_place_if_large(body.len(), || {
        Request::new(endpoint, fields, &settings.defaults, &limits)
    })?;
    let headers = CARRIED_HEADERS
        .into_iter()
        .chain(KEY_HEADERS)
        .filter_map(|name| Some((name, client.head().headers.get(name)?.clone())));
    let inbound = Arc::new(Inbound {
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
        verbatim,
        key: client.key.clone(),
        session: route.session,
        seeks_stored,
        headers: headers.collect(),
        is_pinned: pin.is_some(),
        received,
        received_at,
        body_size: body.len(),
        _body_bytes: body_bytes,
    });

    match forward::answer(&inbound, body, route, client).await {
        Err(error) if client.is_streaming() => {
            client.fail_stream(&inbound.reply.error_event(&error)).await;
            Ok(())
        }
        result => result,
    }
}
