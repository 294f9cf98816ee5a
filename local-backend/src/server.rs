//! The engine's HTTP routes.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use paceline_catalog::Tokenizer;
use paceline_protocol::{ApiError, Endpoint, Request, RequestLimits};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::Engine;
use crate::generation::Generation;

const MAX_BODY_BYTES: usize = 32 << 20;
const DONE: &str = "data: [DONE]\n\n";

type Shared = State<Arc<Engine>>;

struct Failure(ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(CONTENT_TYPE, "application/json")], self.0.to_json()).into_response()
    }
}

pub(crate) async fn serve(engine: Engine, listener: TcpListener) -> std::io::Result<()> {
    let generating = |endpoint: Endpoint| post(move |engine, body| generate(engine, endpoint, body));
    let router = Router::new()
        .route(Endpoint::Completions.path(), generating(Endpoint::Completions))
        .route(Endpoint::Chat.path(), generating(Endpoint::Chat))
        .route("/v1/models", get(models))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/metrics", get(async |State(engine): Shared| engine.metrics.render()))
        .route("/health", get(Json(json!({"status": "ok"}))))
        .route("/version", get(Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .fallback(async || Failure(ApiError::new(404, "not_found", "the bundled engine has no such route")))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(engine));
    axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router).await
}

async fn generate(State(engine): Shared, endpoint: Endpoint, body: Bytes) -> Result<Response, Failure> {
    let mut generation = Generation::start(&engine, endpoint, &body).await?;
    if generation.request.stream {
        let events = futures::stream::unfold(Some(generation), |generation| async move {
            let mut generation = generation?;
            let (text, goes_on) = next_event(&mut generation).await;
            Some((Ok::<_, Infallible>(text), goes_on.then_some(generation)))
        });
        return Ok(([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response());
    }
    let mut steps: Vec<Vec<_>> = (0..generation.request.choices()).map(|_| Vec::new()).collect();
    while let Some((choice, new)) = generation.next().await? {
        steps[choice].extend(new);
    }
    let choices = steps.iter().enumerate().map(|(index, steps)| generation.choice(index, steps)).collect();
    Ok(Json(generation.reply(choices, true)).into_response())
}

/// The next event, and whether another follows it.
async fn next_event(generation: &mut Generation) -> (String, bool) {
    match generation.next().await {
        Ok(Some((index, steps))) => {
            let choice = generation.choice(index, &steps);
            (format!("data: {}\n\n", generation.reply(vec![choice], false)), true)
        }
        Ok(None) if generation.request.include_usage => {
            (format!("data: {}\n\n{DONE}", generation.reply(Vec::new(), true)), false)
        }
        Ok(None) => (DONE.to_owned(), false),
        Err(error) => (format!("data: {}\n\n{DONE}", error.to_json()), false),
    }
}

async fn models(State(engine): Shared) -> Json<Value> {
    let model = json!({
        "id": engine.name, "object": "model", "created": 0, "owned_by": "paceline-local",
        "max_model_len": engine.shape.context, "meta": {"n_vocab": engine.shape.vocabulary, "n_params": engine.parameters},
    });
    Json(json!({"object": "list", "data": [model]}))
}

async fn tokenize(State(engine): Shared, body: Bytes) -> Result<Json<Value>, Failure> {
    let (fields, _) = Request::open(&body, &RequestLimits::default())?;
    Ok(Json(Tokenizer::Local(engine.tokenizer.clone()).answer_tokenize(&fields).await?))
}

async fn detokenize(State(engine): Shared, body: Bytes) -> Result<Json<Value>, Failure> {
    let (fields, _) = Request::open(&body, &RequestLimits::default())?;
    let vocabulary = Some(engine.tokenizer.vocabulary());
    Ok(Json(Tokenizer::Local(engine.tokenizer.clone()).answer_detokenize(&fields, vocabulary).await?))
}
