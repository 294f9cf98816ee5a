//! Requests that are not JSON and go on as they came, and where stored responses are.

use std::ops::Range;

use bytes::Bytes;
use http::Method;
use indexmap::IndexMap;
use memchr::memmem;
use parking_lot::Mutex;

/// Past this many, the backends are asked one by one for the older ones.
const MAX_REMEMBERED: usize = 10_000;
const MAX_ID_BYTES: usize = 200;
const MAX_PARTS: usize = 64;

pub(crate) struct Verbatim {
    pub(crate) method: Method,
    /// With its query.
    pub(crate) path: String,
    pub(crate) content_type: String,
    pub(crate) body: Bytes,
}

impl Verbatim {
    pub(crate) fn model(&self) -> Option<String> {
        Some(
            String::from_utf8_lossy(&self.body[self.model_field()?])
                .trim()
                .to_owned(),
        )
        .filter(|name| !name.is_empty())
    }

    /// The body in three pieces, with the engine's name for the model as the second.
    pub(super) fn with_model<'a>(&'a self, name: &'a str) -> [&'a [u8]; 3] {
        match self.model_field() {
            Some(field) => [
                &self.body[..field.start],
                name.as_bytes(),
                &self.body[field.end..],
            ],
            None => [&self.body, &[], &[]],
        }
    }

    /// Where a multipart form has the value of `model`.
    fn model_field(&self) -> Option<Range<usize>> {
        let boundary = format!(
            "--{}",
            self.content_type
                .split_once("boundary=")?
                .1
                .split(';')
                .next()?
                .trim()
                .trim_matches('"')
        );

        let starts = memmem::find_iter(&self.body, &boundary).map(|start| start + boundary.len());
        starts.take(MAX_PARTS).find_map(|start| {
            let value = start + memmem::find(&self.body[start..], b"\r\n\r\n")? + 4;
            let mut words = self.body[start..value].split(|byte| b"; \r\n".contains(byte));
            words.find(|word| matches!(*word, b"name=\"model\"" | b"name=model"))?;
            Some(
                value
                    ..value
                        + memmem::find(&self.body[value..], format!("\r\n{boundary}").as_bytes())?,
            )
        })
    }
}

/// For each of the latest responses: its model, and the engine that made it.
#[derive(Default)]
pub(crate) struct StoredResponses(Mutex<IndexMap<String, (String, String)>>);

impl StoredResponses {
    pub(super) fn remember(&self, id: &str, model: &str, engine: &str) {
        let mut all = self.0.lock();
        if all.len() >= 2 * MAX_REMEMBERED {
            all.drain(..MAX_REMEMBERED);
        }
        all.extend(
            (id.len() <= MAX_ID_BYTES)
                .then(|| (id.to_owned(), (model.to_owned(), engine.to_owned()))),
        );
    }

    pub(crate) fn find(&self, id: &str) -> Option<(String, String)> {
        self.0.lock().get(id).cloned()
    }
}
