//! The secrets that a config holds, and how they are struck from any text that leaves us.

use url::form_urlencoded;

use super::{ApiKey, BackendConfig, Config, Secret};

const STRUCK: &str = "[secret]";
/// A shorter one may well be part of an ordinary word, so it is struck only where it stands alone.
const UNMISTAKABLE_LENGTH: usize = 8;
/// How the name of a flag or variable ends if its value is a secret. The last is llama.cpp's hub token.
const SECRET_NAMES: [&str; 5] = ["key", "token", "secret", "password", "-hft"];

#[derive(Clone, Default)]
pub struct Secrets {
    /// The longest first, since one may hold another.
    values: Vec<String>,
}

impl Config {
    #[doc(hidden)]
    pub fn secrets(&self) -> Secrets {
        let of_clients = self.api_keys.iter().map(ApiKey::secret);
        let of_backends = self.backends.values().flat_map(of_backend);
        of_clients.chain(of_backends).collect()
    }
}

impl BackendConfig {
    #[doc(hidden)]
    pub fn secrets(&self) -> Secrets {
        of_backend(self).into_iter().collect()
    }
}

impl FromIterator<String> for Secrets {
    fn from_iter<I: IntoIterator<Item = String>>(values: I) -> Self {
        let mut forms = Vec::new();
        for value in values {
            let value = value.trim();
            let in_json = serde_json::Value::from(value).to_string();
            let in_json = &in_json[1..in_json.len() - 1];
            let in_url = form_urlencoded::byte_serialize(value.as_bytes()).collect();
            forms.extend([value.to_owned(), in_json.to_owned(), in_url]);
            // Some servers escape slashes too.
            forms.push(in_json.replace('/', "\\/"));
        }
        forms.retain(|form| !form.is_empty());
        forms.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        forms.dedup();
        Self { values: forms }
    }
}

impl Secrets {
    pub fn strike(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in &self.values {
            text = without(secret, &text);
        }
        text
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Secrets(..)")
    }
}

fn without(secret: &str, text: &str) -> String {
    let mut kept = String::new();
    let mut rest = 0;
    for (start, _) in text.match_indices(secret) {
        let end = start + secret.len();
        let is_within_a_word = text[..start].ends_with(char::is_alphanumeric)
            || text[end..].starts_with(char::is_alphanumeric);
        if secret.len() >= UNMISTAKABLE_LENGTH || !is_within_a_word {
            kept += &text[rest..start];
            kept += STRUCK;
            rest = end;
        }
    }
    kept + &text[rest..]
}

fn of_backend(backend: &BackendConfig) -> Vec<String> {
    let mut secrets = in_command(&backend.command);
    let variable = backend.api_key_env.as_ref();
    secrets.extend(variable.and_then(|name| std::env::var(name).ok()));

    for value in backend.headers.values().filter_map(Secret::reveal) {
        // An engine may quote what follows a scheme such as `Bearer`.
        secrets.extend(value.split_once(' ').map(|(_, rest)| rest.to_owned()));
        secrets.push(value);
    }

    let query = backend.url.as_ref().and_then(|url| url.split_once('?'));
    let pairs = form_urlencoded::parse(query.unwrap_or_default().1.as_bytes());
    let hidden = pairs.filter(|(name, _)| name != "api-version");
    secrets.extend(hidden.map(|(_, value)| value.into_owned()));
    secrets
}

fn in_command(command: &[String]) -> Vec<String> {
    let names_a_secret = |name: &str| {
        let name = name.to_lowercase();
        SECRET_NAMES.iter().any(|ending| name.ends_with(ending))
    };

    let mut secrets = Vec::new();
    let mut follows_a_secret_flag = false;
    for word in command {
        if word.starts_with('-') {
            follows_a_secret_flag = names_a_secret(word);
        } else if follows_a_secret_flag && word.ends_with(['&', '|', ';']) {
            secrets.push(word.trim_end_matches(['&', '|', ';']).to_owned());
            follows_a_secret_flag = false;
        } else if follows_a_secret_flag {
            secrets.extend(values_of(word));
        }
        if let Some((name, value)) = word.split_once('=')
            && names_a_secret(name)
        {
            secrets.extend(values_of(value.trim_end_matches(';')));
        }
        if word.contains(' ') {
            // It may be a line for a shell, whose comments may hold an old key.
            let inner = shlex::split(&word.replace(" #", " ")).filter(|inner| inner.len() > 1);
            secrets.extend(in_command(&inner.unwrap_or_default()));
        }
    }
    secrets
}

/// llama.cpp takes a list of keys, and a shell reads `$NAME` from the environment.
fn values_of(word: &str) -> Vec<String> {
    match word.strip_prefix('$') {
        Some(name) => std::env::var(name.trim_matches(['{', '}']))
            .into_iter()
            .collect(),
        None => word.split(',').map(str::to_owned).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_secret_is_struck_in_each_form_that_an_engine_may_quote() {
        let config = r#"
            api_keys = ["client-key-1"]
            [backends.a]
            api_base = "http://h/api?api-version=2024&sig=a%2Fb%2Bcdefgh"
            headers = { authorization = "Basic dXNlcjpwYXNz", team = "ai" }
            command = "HF_TOKEN=hf_abcdefgh serve --api-key 'one two',three --port 80 && wait"
        "#;
        let secrets = Config::parse(config, "c.toml").unwrap().secrets();
        for (text, struck) in [
            ("got client-key-1.", "got [secret]."),
            (
                "?api-version=2024&sig=a%2Fb%2Bcdefgh",
                "?api-version=2024&sig=[secret]",
            ),
            (r"sig a/b+cdefgh or a\/b+cdefgh", "sig [secret] or [secret]"),
            ("bad token dXNlcjpwYXNz", "bad token [secret]"),
            ("team ai failed", "team [secret] failed"),
            (
                "hf_abcdefgh, one two, three",
                "[secret], [secret], [secret]",
            ),
            ("serve --port 80 && wait", "serve --port 80 && wait"),
        ] {
            assert_eq!(secrets.strike(text), struck);
        }
    }
}
