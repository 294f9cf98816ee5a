//! Answers a client from one backend, or from another if that fails before the first byte.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use paceline_catalog::{Fitted, PIN_HEADER, Served};
use paceline_protocol::{ApiError, ErrorKind, Plan};

use tokio::time::sleep;

use super::capture;
use super::exchange::{FinishedCall, STALE_CONNECTION};
use super::inbound::{Attempt, Inbound, Outbox, Outgoing};
use super::mirror;
use crate::client::{Client, JSON};
use crate::route::Route;

const DRIFT_HEADER: &str = "x-paceline-prompt-drift";
const TRANSLATED_HEADER: &str = "x-paceline-translated";
const TEMPLATE_HEADER: &str = "x-paceline-template";

/// `body` is the client's, for the capture.
pub(crate) async fn answer(
    inbound: &Arc<Inbound>,
    body: Bytes,
    mut route: Route,
    client: &mut Client,
) -> Result<(), ApiError> {
    let captured = &mut capture::begin(inbound, body);
    let mut retry = 0;
    let mut is_mirrored = inbound.is_pinned || inbound.verbatim.is_some();
    let mut node = inbound.fleet.pick(&mut route, &inbound.request)?;
    let mut failure: Option<ApiError> = None;
    loop {
        let _assigned = node.assigned.one();
        let began = if failure.is_some() {
            Instant::now()
        } else {
            inbound.received
        };
        let attempt = Attempt {
            inbound,
            node: &node,
            retry,
            is_mirror: false,
            began,
        };

        client.set_header(PIN_HEADER, node.name());
        let tried = async {
            let preparing = async {
                let lease = node.lease(inbound.config()).await;
                let lease = lease.map_err(|error| attempt.record_failure(error))?;
                Ok::<_, ApiError>((lease, attempt.fit().await?))
            };
            let (_lease, (served, fitted)) = tokio::select! {
                biased;
                prepared = Box::pin(preparing) => prepared?,
                left = client.left() => return Err(attempt.record_failure(left)),
            };
            describe_fit(client, &fitted);
            if !std::mem::replace(&mut is_mirrored, true) {
                mirror::copy(inbound);
            }
            if let Some(captured) = captured {
                captured.accepted_by(&served);
            }
            relay_in_any_api(&attempt, &served, &fitted, client).await
        };

        let error = match tried.await {
            Ok(calls) => {
                if let Some(captured) = captured {
                    captured.completed(&calls);
                }
                finish(inbound, calls, client).await;
                return Ok(());
            }
            Err(error) => error,
        };

        let is_fault = is_worth_a_retry(&error);
        let is_misfit = is_for_another_backend(&error, inbound);
        let was_stale = error.code == STALE_CONNECTION && !error.from_engine;
        let error = match failure.take() {
            // If one backend was down and the next lacks a feature, the outage is the real cause.
            Some(earlier) if is_misfit && earlier.kind != ErrorKind::Unsupported => earlier,
            _ => error,
        };

        let has_retry = is_fault && retry < inbound.config().retries;
        if client.has_events() || !(is_misfit || has_retry) {
            return Err(error);
        }

        let next = match inbound.fleet.pick(&mut route, &inbound.request) {
            Ok(other) => other,
            Err(_) if was_stale => node.clone(),
            Err(_) => return Err(error),
        };
        if is_fault {
            retry += 1;
            let metrics = &inbound.shared.metrics;
            metrics
                .series(node.name(), &inbound.model, false)
                .retries
                .inc();
        }
        node = next;
        failure = Some(error);
    }
}

/// After a timeout the client has waited long enough.
fn is_worth_a_retry(error: &ApiError) -> bool {
    match error.kind {
        ErrorKind::Busy => true,
        ErrorKind::Timeout => false,
        kind => kind.blames_backend(),
    }
}

/// Whether this backend lacks a feature or a stored response that another may have. Going on to that one
/// uses up no retry.
fn is_for_another_backend(error: &ApiError, inbound: &Inbound) -> bool {
    error.kind == ErrorKind::Unsupported
        || (inbound.seeks_stored && error.kind == ErrorKind::Client)
}

fn describe_fit(client: &mut Client, fitted: &Fitted) {
    for (name, value) in [
        (DRIFT_HEADER, fitted.drift.map(|drift| drift.to_string())),
        (
            TRANSLATED_HEADER,
            fitted.is_translated.then(|| "chat".to_owned()),
        ),
        (TEMPLATE_HEADER, fitted.template.map(str::to_owned)),
    ] {
        match value {
            Some(value) => client.set_header(name, value),
            None => _ = client.reply_headers.remove(name),
        }
    }
}

/// An engine may show only now that it lacks the request's route.
async fn relay_in_any_api(
    attempt: &Attempt<'_>,
    served: &Served,
    fitted: &Fitted,
    client: &mut Client,
) -> Result<Vec<FinishedCall>, ApiError> {
    let request = &attempt.inbound.request;
    match relay(attempt, served, &fitted.plan, client).await {
        Err(error)
            if !fitted.is_translated
                && !client.has_events()
                && served.learns_to_translate(request, &error) =>
        {
            Box::pin(async {
                let attempt = Attempt {
                    retry: attempt.retry + 1,
                    began: Instant::now(),
                    ..*attempt
                };
                let (served, fitted) = attempt.fit().await?;
                describe_fit(client, &fitted);
                relay(&attempt, &served, &fitted.plan, client).await
            })
            .await
        }
        result => result,
    }
}

/// Sends events on as they come. While the client is slow the calls are not polled, so only its
/// own upstream waits.
async fn relay(
    attempt: &Attempt<'_>,
    served: &Served,
    plan: &Plan,
    client: &mut Client,
) -> Result<Vec<FinishedCall>, ApiError> {
    let outbox = Outbox::default();
    let mut sending = Outgoing::default();
    let keep_alive = attempt
        .inbound
        .config()
        .timeouts
        .keep_alive
        .filter(|_| attempt.inbound.request.stream);
    let mut calls = pin!(attempt.run(served, plan, Some(&outbox)));
    loop {
        // Only polling the calls fills the outbox, so it needs no waker of its own.
        let progress = poll_fn(|context| match calls.as_mut().poll(context) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending if outbox.lock().as_bytes().is_empty() => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
        });
        let result = tokio::select! {
            biased;
            result = progress => result,
            () = async { Box::pin(sleep(keep_alive.unwrap_or_default())).await }, if keep_alive.is_some() => {
                client.keep_alive().await?;
                continue;
            }
            left = client.left() => return Err(left),
        };

        // What came before a failure still belongs to the client.
        std::mem::swap(&mut sending, &mut outbox.lock());
        if !sending.as_bytes().is_empty() {
            client.stream_type = sending.content_type.take().or(client.stream_type.take());
            client.send(sending.as_bytes()).await?;
            sending.clear();
        }
        if let Some(result) = result {
            return result;
        }
    }
}

async fn finish(inbound: &Inbound, mut calls: Vec<FinishedCall>, client: &mut Client) {
    let content_type = calls.first_mut().and_then(|call| call.content_type.take());
    let (parts, _reserved): (Vec<_>, Vec<_>) = calls
        .into_iter()
        .map(|call| (call.part, call.reserved))
        .unzip();
    let ending = inbound.reply.finish(parts);
    if inbound.request.stream || client.is_streaming() {
        client.end_stream(&ending).await;
    } else {
        let content_type = content_type.as_deref().unwrap_or(JSON);
        client.respond(200, content_type, ending.as_bytes()).await;
    }
}
