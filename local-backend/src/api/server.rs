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

use super::generation::{Generation, stopped};
use crate::Engine;

const MAX_BODY_BYTES: usize = 32 << 20;

type Shared = State<Arc<Engine>>;

struct Failure(ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (
            status,
            [(CONTENT_TYPE, "application/json")],
            self.0.to_json(),
        )
            .into_response()
    }
}

impl Engine {
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        self.serve_until(listener, std::future::pending()).await
    }

    /// After `drain`, it takes no more requests, and returns when those under way have ended.
    pub async fn serve_until(
        self,
        listener: TcpListener,
        drain: impl Future<Output = ()> + Send + 'static,
    ) -> std::io::Result<()> {
        axum::serve(
            listener.tap_io(|stream| _ = stream.set_nodelay(true)),
            router(self),
        )
        .with_graceful_shutdown(drain)
        .await
    }
}

fn router(engine: Engine) -> Router {
    let generating =
        |endpoint: Endpoint| post(move |engine, body| generate(engine, endpoint, body));
    Router::new()
        .route(
            Endpoint::Completions.path(),
            generating(Endpoint::Completions),
        )
        .route(Endpoint::Chat.path(), generating(Endpoint::Chat))
        .route(Endpoint::Messages.path(), generating(Endpoint::Messages))
        .route(Endpoint::Responses.path(), generating(Endpoint::Responses))
        .route("/v1/models", get(models))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route(
            "/metrics",
            get(async |State(engine): Shared| engine.metrics.render()),
        )
        .route(
            "/props",
            get(async |State(engine): Shared| Json(engine.props.clone())),
        )
        .route("/health", get(health))
        .route(
            "/version",
            get(Json(json!({"version": env!("CARGO_PKG_VERSION")}))),
        )
        .fallback(async || {
            Failure(ApiError::new(
                404,
                "not_found",
                "the bundled engine has no such route",
            ))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(engine))
}

async fn generate(
    State(engine): Shared,
    endpoint: Endpoint,
    body: Bytes,
) -> Result<Response, Failure> {
    let mut generation = Generation::start(&engine, endpoint, &body).await?;
    if generation.request.stream {
        let events = futures::stream::unfold(Some(generation), |generation| async move {
            let mut generation = generation?;
            let (text, rest) = match generation.next().await {
                Ok(Some(event)) => (event, Some(generation)),
                Ok(None) => (generation.finish(), None),
                Err(error) => (generation.reply.error_event(&error), None),
            };
            Some((Ok::<_, Infallible>(text), rest))
        });
        return Ok((
            [(CONTENT_TYPE, "text/event-stream")],
            Body::from_stream(events),
        )
            .into_response());
    }
    while generation.next().await?.is_some() {}
    Ok(([(CONTENT_TYPE, "application/json")], generation.finish()).into_response())
}

async fn health(State(engine): Shared) -> Result<Json<Value>, Failure> {
    if engine.worker.is_finished() {
        return Err(stopped().into());
    }
    Ok(Json(json!({"status": "ok"})))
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
    Ok(Json(
        Tokenizer::Local(engine.tokenizer.clone())
            .answer_tokenize(&fields)
            .await?,
    ))
}

async fn detokenize(State(engine): Shared, body: Bytes) -> Result<Json<Value>, Failure> {
    let (fields, _) = Request::open(&body, &RequestLimits::default())?;
    let vocabulary = Some(engine.tokenizer.vocabulary());
    Ok(Json(
        Tokenizer::Local(engine.tokenizer.clone())
            .answer_detokenize(&fields, vocabulary)
            .await?,
    ))
}
