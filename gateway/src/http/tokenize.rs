//! `/tokenize` and `/detokenize`, by the model's tokenizer or an engine's.

use paceline_catalog::{PIN_HEADER, block_in_place_if_large};
use paceline_protocol::{ApiError, Engine, Request};
use serde_json::Value;

use crate::client::Client;
use crate::forward::Shared;
use crate::route::Fleet;

pub(super) async fn tokenize(
    shared: &Shared,
    fleet: &Fleet,
    client: &mut Client,
    to_ids: bool,
) -> Result<Value, ApiError> {
    let limits = &fleet.catalog.config.limits;
    let mut body_bytes = shared.buffered_bytes.reserve_up_to(limits.buffered_bytes);
    let body = client.read_body(limits.body_bytes, &mut body_bytes).await?;
    let (fields, asked) =
        block_in_place_if_large(body.len(), || Request::open(&body, &limits.request()))?;
    let mut route = fleet
        .route(asked.as_deref(), client.header(PIN_HEADER))
        .await?;
    let mut _lease = None;
    let (tokenizer, vocabulary) = match &fleet.catalog.model(&route.model).tokenizer {
        Some(local) => (
            paceline_catalog::Tokenizer::Local(local.clone()),
            Some(local.vocabulary()),
        ),
        None => {
            route.nodes.sort_by_key(|node| {
                (
                    node.state(),
                    node.served(&route.model)
                        .is_none_or(|served| served.dialect.engine == Engine::Openai),
                )
            });
            let mut found = Err(ApiError::unreachable("no backend is left to try"));

            // One at a time: a backend may be a gateway that lists this one.
            for node in &route.nodes {
                let asking = async {
                    _lease = node.lease(&fleet.catalog.config).await?;
                    let served = node.identify(&route.model).await?;
                    let details = served.details().await?;
                    Ok((served.tokenizer(details)?.clone(), details.vocabulary))
                };
                found = asking.await;
                if found.is_ok() {
                    break;
                }
            }
            found?
        }
    };

    if to_ids {
        tokenizer.answer_tokenize(&fields).await
    } else {
        tokenizer.answer_detokenize(&fields, vocabulary).await
    }
}
