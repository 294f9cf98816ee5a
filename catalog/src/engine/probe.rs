//! Finds out which engine is at an address, what it serves and what it takes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use paceline_protocol::{ApiError, Dialect, Engine, ErrorKind, PromptForm, TokenizeApi};
use reqwest::Method;
use serde_json::{Value, json};

use super::backend::{Backend, Details, Identity, Served};
use crate::link::{QUICK, optional};
use crate::model::{EngineTokenizer, Models};
use crate::{BackendConfig, Link, LocalTokenizer, Tokenizer, network_error};

const AI_TOOLKIT_PORT: u16 = 5272;
/// However many requests name an unknown model, an engine is asked no more often than this.
const RELIST_PAUSE: Duration = Duration::from_millis(100);

impl Backend {
    /// Probes the engine, unless that has been done.
    pub async fn identify(&self) -> Result<Arc<Identity>, ApiError> {
        if let Some(identity) = self.known() {
            return Ok(identity);
        }
        let asked = Instant::now();
        let mut failure = self.probing.lock().await;
        match (self.known(), &*failure) {
            (Some(identity), _) => Ok(identity),
            (_, Some((at, error))) if *at > asked => Err(error.clone()),
            _ => self
                .identify_again()
                .await
                .inspect_err(|error| *failure = Some((Instant::now(), error.clone()))),
        }
    }

    /// Probes afresh: after a restart, another engine or model may be at the same address.
    pub async fn identify_again(&self) -> Result<Arc<Identity>, ApiError> {
        let identity = Arc::new(identify(self).await.map_err(|error| self.failure(error))?);
        self.identity.store(Some(identity.clone()));
        Ok(identity)
    }

    /// Takes in the models that have come or gone, and keeps what is known of the others.
    #[doc(hidden)]
    pub async fn list_again(&self) {
        let asked = Instant::now();
        let mut listed_at = self.listed_at.lock().await;
        let is_fresh = listed_at.is_some_and(|at| at + RELIST_PAUSE > asked);
        let Some(known) = self
            .known()
            .filter(|_| !is_fresh && self.config.model.is_none())
        else {
            return;
        };

        let listing = self.link.get("/v1/models").await.unwrap_or_default();
        *listed_at = Some(Instant::now());
        let listed = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
        let Ok(names) = choose_names(&self.config, listed) else {
            return;
        };

        let keep_or_add = |(name, upstream): (String, String)| {
            let earlier = known
                .served
                .iter()
                .find(|served| served.upstream == upstream);
            earlier.cloned().unwrap_or_else(|| {
                let details = as_listed(&self.config, listed, &upstream);
                self.serve(known.dialect, name, upstream, details)
            })
        };
        let served = names.into_iter().map(keep_or_add).collect();
        let version = known.version.clone();
        self.identity.compare_and_swap(
            &Some(known.clone()),
            Some(Arc::new(Identity {
                dialect: known.dialect,
                version,
                served,
            })),
        );
    }

    /// Whether the engine answers, at no cost of generation. A 404 shows that it is alive too.
    pub async fn check_health(&self) -> Result<(), ApiError> {
        let path = self
            .known()
            .map_or("/v1/models", |identity| identity.dialect.quirks.health_path);
        let request = self.link.request(Method::GET, path).timeout(QUICK);
        let error = match request.send().await {
            Ok(response) if matches!(response.status().as_u16(), 500 | 502..) => {
                ApiError::unreachable(format!("{path} answers {}", response.status()))
            }
            Ok(response) => {
                // Reading to the end lets the connection be used again.
                let _ = response.bytes().await;
                return Ok(());
            }
            Err(error) => network_error(&error),
        };
        Err(self.failure(error))
    }

    fn failure(&self, error: ApiError) -> ApiError {
        if error.kind == ErrorKind::Local {
            return error;
        }
        ApiError::unreachable(error.message)
            .within(format_args!("backend `{}` is not available", self.name))
    }
}

impl Served {
    /// Learned on first use, since Ollama has to load a model to tell.
    pub async fn details(&self) -> Result<&Details, ApiError> {
        let learned = self
            .details
            .get_or_try_init(|| Box::pin(details(self)))
            .await;
        learned.map_err(|error| error.within(format_args!("backend `{}`", self.backend)))
    }
}

async fn identify(backend: &Backend) -> Result<Identity, ApiError> {
    let config = &backend.config;
    let link = &backend.link;
    let listing = match link.get("/v1/models").await {
        // With the client's own key forwarded, the gateway may have none to list with.
        Err(error) if matches!(error.status, 401 | 403) && !config.forward_client_key => {
            return Err(error);
        }
        listing => optional(listing)?.unwrap_or_default(),
    };

    let listed = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
    let names = choose_names(config, listed)?;
    let signed = listed
        .first()
        .and_then(|model| Engine::from_owner(model["owned_by"].as_str()?));
    let dialect = match config.engine.or(signed) {
        // A probe would load a model, and every build that has a router takes ids.
        Some(engine) if listed.iter().any(is_routed) => Dialect::new(engine, config.prompts),
        Some(engine)
            if config.prompts.is_none()
                && Dialect::all().filter(|row| row.engine == engine).count() > 1 =>
        {
            Dialect::new(
                engine,
                Some(try_prompts(link, &names[0].1, Some(PromptForm::Text)).await?),
            )
        }
        Some(engine) => Dialect::new(engine, config.prompts),
        None => unsigned_dialect(config, link, &names[0].1).await?,
    };

    let served = names.into_iter().map(|(name, upstream)| {
        let listed = as_listed(config, listed, &upstream);
        backend.serve(dialect, name, upstream, listed)
    });
    let identity = Identity {
        dialect,
        served: served.collect(),
        version: version(link, &dialect).await,
    };
    if let [only] = &identity.served[..]
        && !only.listed.is_routed
    {
        only.details().await?;
    }
    Ok(identity)
}

fn is_routed(entry: &Value) -> bool {
    entry["status"]["value"].is_string()
}

fn as_listed(config: &BackendConfig, listed: &[Value], upstream: &str) -> Details {
    let entry = find_listed(listed, upstream)
        .or(listed.first().filter(|_| listed.len() == 1))
        .unwrap_or(&Value::Null);
    // A LoRA has its base model's context.
    let base = entry["parent"]
        .as_str()
        .and_then(|parent| find_listed(listed, parent))
        .unwrap_or(entry);
    Details {
        context: config
            .context
            .or(number(&entry["max_model_len"]))
            .or(number(&base["max_model_len"]))
            .or(number(&entry["meta"]["n_ctx"])),
        vocabulary: number(&entry["meta"]["n_vocab"]),
        parameters: entry["meta"]["n_params"].as_u64(),
        is_routed: is_routed(entry),
        ..Details::default()
    }
}

/// Pairs of the name that clients use and the name that the engine knows.
fn choose_names(
    config: &BackendConfig,
    listed: &[Value],
) -> Result<Vec<(String, String)>, ApiError> {
    let ids: Vec<&str> = listed
        .iter()
        .filter_map(|model| model["id"].as_str())
        .collect();
    let pair = |name: &str, upstream: &str| (name.to_owned(), upstream.to_owned());
    let names = match (
        config.model.as_deref(),
        config.upstream_model.as_deref(),
        &ids[..],
    ) {
        (Some(name), Some(upstream), _) => vec![pair(name, upstream)],
        (Some(name), None, [only]) if find_listed(listed, name).is_none() => vec![pair(name, only)],
        (Some(name), None, _) | (None, Some(name), _) => vec![pair(name, name)],
        (None, None, ids) => ids
            .iter()
            .map(|id| pair(id.strip_suffix(":latest").unwrap_or(id), id))
            .collect(),
    };

    if names.is_empty() {
        return Err(ApiError::unreachable(
            "it lists no model at /v1/models; name one with `model`",
        ));
    }
    Ok(names)
}

fn find_listed<'a>(listed: &'a [Value], name: &str) -> Option<&'a Value> {
    listed.iter().find(|model| {
        model["id"]
            .as_str()
            .is_some_and(|id| id == name || id.strip_suffix(":latest") == Some(name))
    })
}

/// A server that does not say what it is.
async fn unsigned_dialect(
    config: &BackendConfig,
    link: &Link,
    model: &str,
) -> Result<Dialect, ApiError> {
    // Ollama signs a model with its publisher's name, which is `library` only for its own.
    if link
        .get("/api/version")
        .await
        .is_ok_and(|reply| reply["version"].is_string())
    {
        return Ok(Dialect::new(Engine::Ollama, config.prompts));
    }

    let prompts = match config.prompts {
        Some(prompts) => prompts,
        None => try_prompts(link, model, None).await?,
    };
    if prompts == PromptForm::Chat {
        let chat = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1});
        if link.base().port() == Some(AI_TOOLKIT_PORT)
            || optional(link.post("/v1/chat/completions", &chat).await)?
                .is_some_and(|reply| reply["choices"][0]["delta"].is_object())
        {
            return Ok(Dialect::new(Engine::AiToolkit, None));
        }
    }
    let mut dialect = Dialect::new(Engine::Openai, Some(prompts));
    dialect.quirks.tokenize = Some(TokenizeApi::Prompt);
    Ok(dialect)
}

/// Asks for one token, since nothing else tells: llama.cpp's build number certainly does not.
async fn try_prompts(
    link: &Link,
    model: &str,
    otherwise: Option<PromptForm>,
) -> Result<PromptForm, ApiError> {
    for (form, prompt) in [
        (PromptForm::Tokens, json!([100, 101])),
        (PromptForm::Text, json!("Hi")),
    ] {
        match link
            .post(
                "/v1/completions",
                &json!({"model": model, "prompt": prompt, "max_tokens": 1}),
            )
            .await
        {
            Ok(_) => return Ok(form),
            Err(error) if matches!(error.status, 404 | 405 | 501) => break,
            // Some servers crash on a prompt of the wrong type; failing on text as well is no answer.
            Err(error) if error.status == 500 && form == PromptForm::Tokens => {}
            // llama.cpp fails like this when it serves only embeddings or a reranker.
            Err(error)
                if error.status == 500 && otherwise.is_some() && is_encoder(link, model).await =>
            {
                return Ok(PromptForm::Tokens);
            }
            Err(error) if !matches!(error.status, 400 | 422) => return Err(error),
            Err(_) => {
                if let Some(known) = otherwise {
                    return Ok(known);
                }
            }
        }
    }
    Ok(otherwise.unwrap_or(PromptForm::Chat))
}

async fn is_encoder(link: &Link, model: &str) -> bool {
    link.post(
        "/v1/embeddings",
        &json!({"model": model, "input": [100, 101]}),
    )
    .await
    .is_ok()
}

async fn version(link: &Link, dialect: &Dialect) -> Option<String> {
    let (path, key) = dialect.quirks.version?;
    link.get(path).await.ok()?[key].as_str().map(str::to_owned)
}

async fn details(served: &Served) -> Result<Details, ApiError> {
    let link = &served.link;
    let mut details = served.listed.clone();
    details.tokenizer = served.model.tokenizer.clone().map(Tokenizer::Local);
    if details.tokenizer.is_none()
        && let Some(api) = served.dialect.quirks.tokenize
    {
        details.tokenizer = EngineTokenizer::connect(link, api, &served.upstream)
            .await?
            .map(Arc::new)
            .map(Tokenizer::Engine);
    }

    if served.dialect.quirks.raw_generate {
        ask_ollama(served, &mut details).await?;
    } else if let Some((path, pointer)) = served.dialect.quirks.context {
        let reply = optional(link.get(path).await)?.unwrap_or_default();
        details.context = details.context.or_else(|| number(reply.pointer(pointer)?));
        details.takes_images = reply["modalities"]["vision"].as_bool();
        details.takes_tools = reply["chat_template_caps"]["supports_tools"].as_bool();
    }
    details.vocabulary = match (&details.tokenizer, details.vocabulary) {
        (Some(Tokenizer::Local(local)), listed) => {
            Some(local.vocabulary().min(listed.unwrap_or(u32::MAX)))
        }
        (Some(Tokenizer::Engine(remote)), None) => remote.find_vocabulary().await?,
        (_, listed) => listed,
    };
    Ok(details)
}

/// Ollama has no `/tokenize`, but shows a model's GGUF metadata. It picks a context on loading.
async fn ask_ollama(served: &Served, details: &mut Details) -> Result<(), ApiError> {
    let link = &served.link;
    let model = &served.upstream;
    // Only a verbose answer holds the vocabulary.
    let question = json!({"model": model, "verbose": details.tokenizer.is_none()});
    if let Some(mut shown) = optional(link.post("/api/show", &question).await)? {
        let has = |capability: &str| {
            Some(
                shown["capabilities"]
                    .as_array()?
                    .contains(&capability.into()),
            )
        };
        details.takes_images = has("vision");
        details.takes_tools = has("tools");
        let metadata = shown
            .get_mut("model_info")
            .map(Value::take)
            .unwrap_or_default();
        details.parameters = metadata["general.parameter_count"].as_u64();
        if details.tokenizer.is_none() {
            let built =
                tokio::task::spawn_blocking(move || LocalTokenizer::from_gguf_metadata(&metadata))
                    .await;
            details.tokenizer = built
                .ok()
                .and_then(Result::ok)
                .map(|local| Tokenizer::Local(Arc::new(local)));
        }
    }

    for loaded_now in [false, true] {
        if details.context.is_some() {
            break;
        }
        if loaded_now {
            optional(link.post("/api/generate", &json!({"model": model})).await)?;
        }
        let Some(running) = optional(link.get("/api/ps").await)? else {
            break;
        };
        let names = [model.clone(), format!("{model}:latest")];
        let mut running = running["models"].as_array().into_iter().flatten();
        details.context = running
            .find(|entry| names.iter().any(|name| entry["name"] == **name))
            .and_then(|entry| number(&entry["context_length"]));
    }
    Ok(())
}

/// Reads the list that a gateway gives at `/v1/models`.
pub(crate) async fn backends_behind(
    gateway: &Link,
    models: &Arc<Models>,
) -> Result<Vec<Arc<Backend>>, ApiError> {
    let listing = gateway
        .get("/v1/models")
        .await
        .map_err(|error| error.within("the gateway"))?;
    let mut found = IndexMap::new();
    for model in listing["data"].as_array().into_iter().flatten() {
        let id = model["id"].as_str().unwrap_or_default();
        for entry in model["backends"].as_array().into_iter().flatten() {
            let name = entry["name"].as_str().unwrap_or_default();
            if entry["engine"].is_null() {
                tracing::warn!(
                    "the gateway has not heard from backend `{name}`, which is left out"
                );
                continue;
            }

            let (backend, served, _) = found
                .entry(entry["position"].as_u64().unwrap_or(0))
                .or_insert_with(|| {
                    let backend = Backend::new(
                        name,
                        BackendConfig::default(),
                        gateway.clone().pinned_to(name),
                        models.clone(),
                    );
                    (
                        backend,
                        Vec::new(),
                        entry["version"].as_str().map(str::to_owned),
                    )
                });

            let engine = serde_json::from_value(entry["engine"].clone()).unwrap_or(Engine::Openai);
            let direct = Dialect::new(
                engine,
                serde_json::from_value(entry["prompts"].clone()).ok(),
            );
            let mut dialect = direct.behind_gateway();
            if entry["tokenizer"] == false {
                dialect.prompts = direct.prompts;
            }
            dialect.quirks.own_template &= model["template"] != "gateway";
            let listed = Details {
                context: number(&entry["context"]),
                vocabulary: number(&entry["vocabulary"]),
                parameters: entry["parameters"].as_u64(),
                ..Details::default()
            };
            served.push(backend.serve(dialect, id.to_owned(), id.to_owned(), listed));
        }
    }

    if found.is_empty() {
        return Err(ApiError::unreachable(
            "the gateway lists no backend: is it a Paceline gateway, and are its engines up?",
        ));
    }
    found.sort_keys();
    let identified = found.into_values().map(|(backend, served, version)| {
        backend.identity.store(Some(Arc::new(Identity {
            dialect: served[0].dialect,
            version,
            served,
        })));
        Arc::new(backend)
    });
    Ok(identified.collect())
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok().filter(|&number| number > 0)
}
