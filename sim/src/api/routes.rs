//! The routes that each dialect has.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::generation::{self, Api, Generation};
use super::reply;
use crate::dialect::{Dialect, Refusal, refuse};
use crate::engine::Engine;
use crate::{Options, words};

const MAX_BODY_BYTES: usize = 256 << 20;

pub(crate) fn router(options: Options) -> Router {
    Router::new()
        .fallback(handle)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(Engine::new(options)))
}

async fn handle(
    State(engine): State<Arc<Engine>>,
    uri: Uri,
    headers: HeaderMap,
    bytes: Bytes,
) -> Response {
    use Dialect::{AiToolkit, OldLlama, Ollama};
    let arrived = Instant::now();
    let dialect = engine.options.dialect;
    let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let api = match (uri.path(), dialect) {
        _ if engine.crashed.load(Relaxed) => {
            return dialect.answer(refuse::<()>(500, "the server has exited"));
        }
        ("/v1/chat/completions", _) => Api::Chat,
        ("/v1/completions", _) if dialect != AiToolkit => Api::Completions,
        ("/api/generate", Ollama) if !body["prompt"].is_null() => Api::OllamaGenerate,
        ("/v1/responses", _) if !matches!(dialect, OldLlama | AiToolkit) => Api::Responses,
        ("/v1/messages", _) if !matches!(dialect, OldLlama | AiToolkit) => Api::Messages,
        // It hears the form that it is sent.
        ("/v1/audio/transcriptions", _) => {
            return String::from_utf8_lossy(&bytes).into_owned().into_response();
        }
        ("/completion" | "/infill", Dialect::Llama) => {
            return native_completion(&engine, &body).into_response();
        }
        ("/metrics", _) => return metrics(&engine).into_response(),
        (path, _) => return dialect.answer(answer_at_once(&engine, path, &body).map(Json)),
    };

    let headers = headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().ok()));
    *engine.latest.lock() = (headers.collect(), bytes);
    match Generation::read(&engine, api, &body) {
        Ok(generation) => reply::respond(engine, generation, arrived).await,
        Err(refusal) => dialect.answer(Err::<(), _>(refusal)),
    }
}

/// One token, in llama.cpp's own API.
fn native_completion(engine: &Engine, body: &Value) -> String {
    let first = json!({"content": " a", "stop": false});
    let last = json!({
        "content": "",
        "stop": true,
        "model": engine.options.model,
        "tokens_evaluated": 3,
        "tokens_predicted": 1,
    });
    if body["stream"] == true {
        format!("data: {first}\n\ndata: {last}\n\n")
    } else {
        last.to_string()
    }
}

/// The routes that generate nothing.
fn answer_at_once(engine: &Engine, path: &str, body: &Value) -> Result<Value, Refusal> {
    use Dialect::{AiToolkit, Llama, OldLlama, Ollama};
    let options = &engine.options;
    let dialect = options.dialect;
    let render = || words::render(&body["messages"], !dialect.is_text_only());
    let stored_response = format!("/v1/responses/resp_{}", std::process::id());

    Ok(match (path, dialect) {
        ("/sim/state", _) => state(engine),
        ("/v1/models", _) => models(engine),
        ("/api/pull", Ollama) => {
            let name = body["model"].as_str().map(str::to_owned);
            engine.pulled.lock().extend(name);
            json!({"status": "success"})
        }
        ("/api/version", Ollama) => json!({"version": "sim"}),
        ("/api/ps", Ollama) => {
            let name = format!("{}:latest", options.model);
            json!({"models": [{"name": name, "context_length": options.context}]})
        }
        ("/v1/embeddings", _) if dialect != AiToolkit => embeddings(engine, body)?,
        ("/v1/rerank", _) if !dialect.is_text_only() => rerank(engine, body)?,
        (_, Ollama | AiToolkit) => return refuse(404, "not found"),
        ("/v1/messages/count_tokens", _) => json!({"input_tokens": words::encode(&render()).len()}),
        ("/health", _) => json!({"status": "ok"}),
        ("/props", Llama | OldLlama) => json!({
            "default_generation_settings": {"n_ctx": options.context},
            "total_slots": options.slots,
            "modalities": {"vision": options.vision},
        }),
        ("/apply-template", Llama | OldLlama) => json!({"prompt": render()}),
        ("/tokenize", Llama | OldLlama) => {
            let text = body["content"].as_str().unwrap_or_default();
            json!({"tokens": words::encode(text)})
        }
        ("/tokenize", _) => {
            let text = body["prompt"].as_str().map_or_else(render, str::to_owned);
            json!({"tokens": words::encode(&text)})
        }
        ("/detokenize", _) => detokenize(dialect, body)?,
        _ if path == stored_response => json!({"object": "response", "status": "completed"}),
        _ => return refuse(404, "not found"),
    })
}

/// What the simulator has been sent, for tests to look at.
fn state(engine: &Engine) -> Value {
    let (headers, body) = &*engine.latest.lock();
    json!({
        "requests": engine.requests.load(Relaxed),
        "running": engine.running.load(Relaxed),
        "headers": headers,
        "body": String::from_utf8_lossy(body),
    })
}

fn models(engine: &Engine) -> Value {
    let options = &engine.options;
    let owner = options.dialect.owner();
    let mut model =
        json!({"id": options.model, "object": "model", "created": 1, "owned_by": owner});
    match options.dialect {
        Dialect::Llama => {
            model["meta"] = json!({
                "n_vocab": words::VOCABULARY,
                "n_ctx": options.context,
                "n_params": options.parameters,
            });
        }
        Dialect::OldLlama => {
            model["meta"] = json!({"n_vocab": words::VOCABULARY, "n_params": options.parameters});
        }
        Dialect::Ollama => model["id"] = format!("{}:latest", options.model).into(),
        Dialect::AiToolkit => {}
        _ => model["max_model_len"] = options.context.into(),
    }

    let mut models = vec![model];
    for name in engine.pulled.lock().iter() {
        models.push(json!({"id": name, "owned_by": owner}));
    }
    json!({"object": "list", "data": models})
}

/// A text's vector is its length and its first token.
fn embeddings(engine: &Engine, body: &Value) -> Result<Value, Refusal> {
    let mut data = Vec::new();
    let mut tokens = 0;
    for (index, input) in generation::split(engine, &body["input"])?
        .iter()
        .enumerate()
    {
        let first_token = input.ids.first().copied().unwrap_or(0);
        let embedding = [input.ids.len() as f64, first_token.into()];
        data.push(json!({"object": "embedding", "index": index, "embedding": embedding}));
        tokens += input.ids.len();
    }

    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(json!({"object": "list", "model": engine.options.model, "data": data, "usage": usage}))
}

/// The documents keep their order.
fn rerank(engine: &Engine, body: &Value) -> Result<Value, Refusal> {
    let query = generation::split(engine, &body["query"])?;
    let mut results = Vec::new();
    let mut tokens = 0;
    for (index, document) in generation::split(engine, &body["documents"])?
        .iter()
        .enumerate()
    {
        results.push(json!({"index": index, "relevance_score": 1.0 / (index + 1) as f64}));
        tokens += query[0].ids.len() + document.ids.len();
    }

    if engine.options.dialect == Dialect::Sglang {
        return Ok(results.into());
    }
    let usage = json!({"total_tokens": tokens});
    Ok(json!({"model": engine.options.model, "results": results, "usage": usage}))
}

fn detokenize(dialect: Dialect, body: &Value) -> Result<Value, Refusal> {
    let ids: Vec<u32> = serde_json::from_value(body["tokens"].clone()).unwrap_or_default();
    if ids.iter().any(|&id| id >= words::VOCABULARY) {
        return refuse(400, "a token id is outside the vocabulary");
    }

    let key = match dialect {
        Dialect::Llama | Dialect::OldLlama => "content",
        Dialect::Sglang => "text",
        _ => "prompt",
    };
    Ok(json!({key: words::decode(&ids)}))
}

fn metrics(engine: &Engine) -> String {
    let names = match engine.options.dialect {
        Dialect::Llama | Dialect::OldLlama => [
            "llamacpp:requests_processing",
            "llamacpp:tokens_predicted_total",
            "llamacpp:prompt_tokens_cached_total",
        ],
        Dialect::Sglang => [
            "sglang:num_running_reqs",
            "sglang:generation_tokens_total",
            "sglang:cached_tokens_total",
        ],
        _ => [
            "vllm:num_requests_running",
            "vllm:generation_tokens_total",
            "vllm:prefix_cache_hits_total",
        ],
    };

    let values = [
        &engine.running,
        &engine.generated_tokens,
        &engine.cache_hit_tokens,
    ];
    names
        .iter()
        .zip(values)
        .map(|(name, value)| format!("{name} {}\n", value.load(Relaxed)))
        .collect()
}
