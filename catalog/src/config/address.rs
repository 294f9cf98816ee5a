//! Where a backend is and what its requests carry, as a config writes them.

use indexmap::IndexMap;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::access::Secret;

/// The framing of a request is ours to state.
const OWN_HEADERS: [&str; 5] = [
    "host",
    "content-length",
    "content-type",
    "transfer-encoding",
    "connection",
];
/// What may be left on a URL that was copied from an example.
const PASTED_ENDINGS: [&str; 6] = [
    "/chat/completions",
    "/completions",
    "/embeddings",
    "/responses",
    "/messages",
    "/models",
];

pub(crate) fn header_map(written: &IndexMap<String, Secret>) -> Result<HeaderMap, String> {
    let header = |(name, value): (&String, &Secret)| {
        let parsed = HeaderName::try_from(name.trim())
            .ok()
            .filter(|name| !OWN_HEADERS.contains(&name.as_str()));
        let parsed = parsed.ok_or_else(|| format!("`{name}` is not a header that can be set"))?;
        let value = value
            .reveal()
            .ok_or_else(|| format!("`{name}` must name an environment variable that is set"))?;
        let mut value = HeaderValue::try_from(value.trim())
            .map_err(|_| format!("`{name}` has characters that a header cannot hold"))?;
        value.set_sensitive(true);
        Ok((parsed, value))
    };
    written.iter().map(header).collect()
}

pub(crate) struct Address {
    pub(crate) base: Url,
    /// Whether `/chat/completions` goes straight on its path, with no `/v1`.
    pub(crate) is_api_base: bool,
    pub(crate) query: Option<String>,
}

impl Address {
    pub(crate) fn parse(written: &str, is_api_base: bool) -> Result<Self, String> {
        let written = written.trim();
        let full = if written.contains("://") {
            written.to_owned()
        } else {
            format!("http://{written}")
        };
        let mut base = Url::parse(&full).map_err(|error| format!("is not a URL: {error}"))?;
        if !matches!(base.scheme(), "http" | "https") {
            return Err("must start with http:// or https://".to_owned());
        }

        if !base.username().is_empty() || base.password().is_some() {
            return Err("must hold no credentials; give a key with `api_key_env`".to_owned());
        }

        let path = base.path().trim_end_matches('/').to_owned();
        let query = base.query().map(str::to_owned);
        // A prefix may well end in one of the shorter words.
        let is_endpoint = |(ending, rest): &(&str, &str)| {
            is_api_base || rest.ends_with("/v1") || ending.ends_with("completions")
        };
        let stripped = PASTED_ENDINGS
            .into_iter()
            .find_map(|ending| Some((ending, path.strip_suffix(ending)?)))
            .filter(is_endpoint);
        let path = stripped.map_or(&*path, |(_, rest)| rest);
        base.set_path(path.strip_suffix("/v1").unwrap_or(path));
        base.set_query(None);
        Ok(Self {
            base,
            query,
            is_api_base: (is_api_base || stripped.is_some()) && !path.ends_with("/v1"),
        })
    }
}
