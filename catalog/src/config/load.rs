//! Reading the files that users write, with errors that name the file and the key.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use figment::Figment;
use figment::error::Kind;
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer};

use crate::SetupError;

/// No config or profile comes near this; a model file given by mistake does.
const MAX_TOML_BYTES: u64 = 4 << 20;

/// A text file as UTF-8, whatever byte-order mark its editor gave it.
pub fn open_text(path: &Path) -> Result<impl BufRead + use<>, SetupError> {
    File::open(path)
        .map(decode_text)
        .map_err(|error| SetupError::new(path.display(), error))
}

pub fn decode_text(bytes: impl Read) -> impl BufRead {
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    BufReader::with_capacity(64 << 10, decoded)
}

/// Reads a file, and checks that it is valid TOML.
pub fn read_toml(path: &Path) -> Result<String, SetupError> {
    let mut text = String::new();
    let length = open_text(path)?
        .take(MAX_TOML_BYTES)
        .read_to_string(&mut text)
        .map_err(|error| SetupError::new(path.display(), error))?;
    if length as u64 == MAX_TOML_BYTES {
        return Err(SetupError::new(
            path.display(),
            "is larger than the limit of 4 MiB",
        ));
    }

    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Err(error) = text.parse::<toml::Table>() {
        // The line itself is left out: it may hold a key.
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = before.split(|&byte| byte == b'\n').count();
        return Err(SetupError::new(
            format!("{}:{line}", path.display()),
            format!("is not valid TOML: {}", error.message().replace('\n', "; ")),
        ));
    }
    Ok(text)
}

pub fn extract<T: DeserializeOwned>(figment: &Figment, origin: &str) -> Result<T, SetupError> {
    figment.extract().map_err(|error| {
        let key = error.path.join(".");
        let from_environment = error
            .metadata
            .as_ref()
            .is_some_and(|source| source.name.contains("environment"));
        let origin = if from_environment {
            "the environment"
        } else {
            origin
        };
        let problem = match &error.kind {
            _ if key.starts_with("api_keys") => {
                "must be a list of strings, or of tables with `key` or `env` \
                 and optionally `name` and `requests_per_minute`"
                    .to_owned()
            }
            Kind::UnknownField(_, known) => {
                format!("unknown key; the keys here are {}", known.join(", "))
            }
            kind => kind.to_string(),
        };
        SetupError::new(format!("{origin}: `{key}`"), problem)
    })
}

/// Reads a name from a fixed list, as in `engine = "vLLM"`.
pub fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::deserialize(
        String::deserialize(deserializer)?
            .trim()
            .to_lowercase()
            .into_deserializer(),
    )
}

/// A name as a key in TOML, for a hint that can be pasted.
pub fn toml_key(name: &str) -> String {
    let is_bare = !name.is_empty()
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
    if is_bare {
        name.to_owned()
    } else {
        serde_json::Value::from(name).to_string()
    }
}
