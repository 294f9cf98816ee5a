//! The whole pipeline, from a client's body to its reply, with no socket and no sleep.

mod properties;
mod recordings;
mod requests;
mod timing;

use std::time::Instant;

use serde_json::Value;

use crate::*;

fn parse(endpoint: Endpoint, body: &str) -> Result<Request, ApiError> {
    let limits = RequestLimits::default();
    let no_defaults = Object::default();
    Request::new(
        endpoint,
        Request::open(body.as_bytes(), &limits)?.0,
        &no_defaults,
        &limits,
    )
}

fn plan(request: &Request, engine: Engine) -> Result<Plan, ApiError> {
    let dialect = Dialect::new(engine, None);
    let target = Target {
        backend: "b",
        upstream_model: "up",
        dialect: &dialect,
        render_chat: false,
        always_stream: false,
    };
    let inputs = request.prompts.iter().map(|prompt| Input {
        prompt: Some(prompt.clone()),
        ..Input::default()
    });
    let inputs = if request.prompts.is_empty() {
        vec![Input::default()]
    } else {
        inputs.collect()
    };
    Ok(Plan::new(
        request,
        &target,
        Wire::choose(request, &target)?,
        inputs,
        request.max_tokens,
        100,
    ))
}

/// What the client gets when each call is answered with the given status and pieces of body.
fn answer(
    request: &Request,
    engine: Engine,
    upstream: impl Fn(&Call) -> (u16, Vec<Vec<u8>>),
) -> Result<String, ApiError> {
    let plan = plan(request, engine)?;
    let reply = Reply::new(request, "1", "mine", 7);
    let now = Instant::now();
    let mut out = String::new();
    let mut parts = Vec::new();

    // Backwards, since calls finish in any order.
    for call in (0..plan.call_count()).rev().map(|number| plan.call(number)) {
        let mut reader = Reader::new(&call, now, ReplyLimits::default());
        let mut part = Part::new(&call);
        let (status, pieces) = upstream(&call);
        reader.status(status);
        for piece in pieces {
            reader.feed(&piece, now, |event| part.push(&reply, event, &mut out))?;
        }
        reader.end(now, |event| part.push(&reply, event, &mut out))?;
        part.set_usage(reader.usage().cloned());
        parts.push(part);
    }
    Ok(out + &reply.finish(parts))
}

/// A stream's chunks, after checking its framing.
fn chunks(stream: &str) -> Vec<Value> {
    let events = stream
        .strip_suffix("data: [DONE]\n\n")
        .expect("the stream ends in [DONE]")
        .split_terminator("\n\n");
    events
        .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
        .collect()
}

fn json_of(bytes: impl AsRef<[u8]>) -> Value {
    serde_json::from_slice(bytes.as_ref()).unwrap()
}
