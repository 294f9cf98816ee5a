//! The way to one engine: its address and credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use paceline_protocol::{ApiError, ErrorKind};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder};
use rustix::io::Errno;
use serde_json::Value;
use url::Url;

use crate::config::{Address, BackendConfig, Secrets, header_map};

/// Pins a request to a backend, and names the backend on a reply.
pub const PIN_HEADER: &str = "x-paceline-backend";

/// Under the five seconds after which uvicorn and llama.cpp close an idle connection.
pub const POOL_IDLE: Duration = Duration::from_secs(4);

/// For questions that cost an engine no work.
pub(crate) const QUICK: Duration = Duration::from_secs(5);
/// For those that may wait behind other requests, or for a model to load.
pub(crate) const PATIENT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct Link {
    client: Client,
    base: Url,
    is_api_base: bool,
    /// Kept out of `base`, which is shown and stored.
    query: Option<String>,
    headers: HeaderMap,
    secrets: Arc<Secrets>,
}

impl Link {
    pub(crate) fn new(
        client: Client,
        config: &BackendConfig,
        key: Option<&str>,
        secrets: Arc<Secrets>,
    ) -> Result<Self, String> {
        let mut headers = header_map(&config.headers)?;
        if let Some(key) = key {
            let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
            let mut value =
                value.map_err(|_| "its API key has characters that a header cannot hold")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }

        let url = config.url.as_deref().unwrap_or_default();
        let Address {
            base,
            is_api_base,
            query,
        } = Address::parse(url, config.api_base.as_deref() == Some(url))?;
        Ok(Self {
            client,
            base,
            is_api_base,
            query,
            headers,
            secrets,
        })
    }

    /// Every error in an engine's own words goes through here, since engines quote what they were sent.
    #[doc(hidden)]
    pub fn without_secrets(&self, mut error: ApiError) -> ApiError {
        if error.from_engine && !error.refuses_key() {
            error.message = self.secrets.strike(&error.message);
            error.code = self.secrets.strike(&error.code);
            error.param = error.param.map(|param| self.secrets.strike(&param));
        }
        error
    }

    /// llama.cpp's router takes the model of a GET from the query.
    pub(crate) fn for_model(&self, model: &str) -> Self {
        let query = url::form_urlencoded::Serializer::new(self.query.clone().unwrap_or_default())
            .append_pair("model", model)
            .finish();
        Self {
            query: Some(query),
            ..self.clone()
        }
    }

    /// The key, and whatever else the config has every request carry.
    #[doc(hidden)]
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    pub(crate) fn pinned_to(mut self, backend: &str) -> Self {
        if let Ok(name) = HeaderValue::from_bytes(backend.as_bytes()) {
            self.headers.insert(PIN_HEADER, name);
        }
        self
    }

    pub(crate) fn unpinned(&self) -> Self {
        let mut link = self.clone();
        link.headers.remove(PIN_HEADER);
        link
    }

    /// Without `/v1`.
    pub fn base(&self) -> &Url {
        &self.base
    }

    pub fn host(&self) -> &str {
        self.base
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
    }

    /// What the host's name resolves to now.
    pub async fn addresses(&self) -> std::io::Result<Vec<SocketAddr>> {
        Ok(
            tokio::net::lookup_host((self.host(), self.base.port_or_known_default().unwrap_or(80)))
                .await?
                .collect(),
        )
    }

    pub(crate) fn at(&self, address: SocketAddr) -> Self {
        let mut link = self.clone();
        // Only a URL without a host refuses one.
        let _ = link.base.set_ip_host(address.ip());
        link
    }

    pub fn authorization(&self) -> Option<&HeaderValue> {
        self.headers.get(AUTHORIZATION)
    }

    /// `path` below whatever prefix the base has, and with its query.
    pub fn path(&self, path: &str) -> String {
        let path = path
            .strip_prefix("/v1")
            .filter(|_| self.is_api_base)
            .unwrap_or(path);
        let joint = if self.query.is_none() {
            ""
        } else if path.contains('?') {
            "&"
        } else {
            "?"
        };

        [
            self.base.path().trim_end_matches('/'),
            path,
            joint,
            self.query.as_deref().unwrap_or_default(),
        ]
        .concat()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = [&self.base[..url::Position::BeforePath], &self.path(path)].concat();
        self.client
            .request(method, url)
            .headers(self.headers.clone())
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value, ApiError> {
        let request = self.request(Method::GET, path).timeout(QUICK);
        answer(request)
            .await
            .map_err(|error| self.without_secrets(error))
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Result<Value, ApiError> {
        let request = self.request(Method::POST, path).json(body).timeout(PATIENT);
        answer(request)
            .await
            .map_err(|error| self.without_secrets(error))
    }
}

/// A reply's JSON, or null if it has none.
async fn answer(request: RequestBuilder) -> Result<Value, ApiError> {
    let unreachable = |error: reqwest::Error| network_error(&error);
    let response = request.send().await.map_err(unreachable)?;
    let status = response.status();
    let body = response.bytes().await.map_err(unreachable)?;
    if !status.is_success() {
        return Err(ApiError::from_engine(status.as_u16(), &body));
    }
    Ok(serde_json::from_slice(&body).unwrap_or_default())
}

/// A refusal means that the engine lacks the route. Silence or "busy" means that we cannot tell yet.
pub(crate) fn optional<T>(answer: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match answer {
        Err(error)
            if matches!(
                error.kind,
                ErrorKind::Network | ErrorKind::Local | ErrorKind::Busy
            ) || error.status == 503
                || error.message.contains("model is not loaded") =>
        {
            Err(error)
        }
        answer => Ok(answer.ok()),
    }
}

/// The innermost cause, which is the one that says "connection refused".
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}

/// A request that could not be sent. Running out of descriptors or memory is our own failure.
pub fn network_error(error: &(dyn std::error::Error + 'static)) -> ApiError {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    match causes.find_map(|cause| Errno::from_io_error(cause.downcast_ref()?)) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
            let message = format!("this machine cannot open a connection: {}", describe(error));
            ApiError::new(503, "out_of_resources", message).with_kind(ErrorKind::Local)
        }
        _ => ApiError::unreachable(describe(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chat_is_found_from_a_root_an_api_base_or_a_pasted_endpoint() {
        for (url, is_api_base, expected) in [
            ("h:1/proxy/v1/", false, "/proxy/v1/chat/completions"),
            ("h:1/v1/models", false, "/v1/chat/completions"),
            ("h:1/models", false, "/models/v1/chat/completions"),
            (
                "h:1/v3/chat/completions?api-version=1",
                false,
                "/v3/chat/completions?api-version=1",
            ),
            (
                "https://h/v1beta/openai/?a=b",
                true,
                "/v1beta/openai/chat/completions?a=b",
            ),
        ] {
            let config = BackendConfig {
                url: Some(url.to_owned()),
                api_base: is_api_base.then(|| url.to_owned()),
                ..Default::default()
            };
            assert_eq!(
                Link::new(Client::new(), &config, None, Arc::default())
                    .unwrap()
                    .path("/v1/chat/completions"),
                expected
            );
        }
    }
}
