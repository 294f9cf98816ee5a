//! The features that depend on the model and the engine's flags, and that the gateway only passes on.

use paceline_protocol::{ApiError, Endpoint};
use serde_json::{Value, json};

use super::checks::{FeatureChecks, user_says};
use super::findings::Health;

/// 64 by 64 pixels of red.
const PICTURE: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAT0lEQVR42u3PQQkAAAgEsIty/dMYyQi+hcEKLNO+FgEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQGBywI6LQEAwyG+sAAAAABJRU5ErkJggg==";

impl FeatureChecks<'_> {
    /// Tries embeddings on an engine that cannot generate, and returns whether this is one.
    pub(super) async fn embeds_only(&mut self) -> bool {
        let generates = self.bare(&chat("Hi".into(), 1)).await.is_ok();
        let is_encoder = !generates && self.embed().await.is_ok();
        if is_encoder {
            self.note(
                "embeddings",
                Health::Works,
                "and it generates nothing".to_owned(),
            );
        }
        is_encoder
    }

    pub(super) async fn extras(&mut self) {
        let city = json!({"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"], "additionalProperties": false});
        let names_city = |json: Option<&str>| {
            serde_json::from_str::<Value>(json.unwrap_or_default())
                .is_ok_and(|reply| reply["city"].is_string())
        };

        let mut body = chat("What is the weather in Oslo?".into(), 64);
        body["tools"] = json!([{"type": "function", "function": {"name": "get_weather", "description": "The weather in a city", "parameters": city}}]);
        body["tool_choice"] = "required".into();
        self.judge("tool calls", self.bare(&body).await, |reply| {
            match &reply["choices"][0]["message"] {
                message
                    if names_city(message["tool_calls"][0]["function"]["arguments"].as_str()) =>
                {
                    None
                }
                message if message["tool_calls"][0].is_object() => Some("bad arguments"),
                message if message["content"].to_string().contains("get_weather") => {
                    Some("left in the text")
                }
                _ => Some("no call, though one was required"),
            }
        });

        let mut body = chat("Name the capital of Norway.".into(), 48);
        body["response_format"] = json!({"type": "json_schema", "json_schema": {"name": "place", "strict": true, "schema": city}});
        self.judge("JSON schema", self.bare(&body).await, |reply| {
            (!names_city(reply["choices"][0]["message"]["content"].as_str()))
                .then_some("not followed")
        });

        let question = json!({"type": "text", "text": "What colour is this?"});
        let without = self
            .bare(&chat(json!([question]), 1))
            .await
            .unwrap_or_default();
        let with = self
            .bare(&chat(
                json!([{"type": "image_url", "image_url": {"url": PICTURE}}, question]),
                1,
            ))
            .await;

        let tokens = |reply: &Value| reply["usage"]["prompt_tokens"].as_u64();
        self.judge("images", with, |reply| {
            match tokens(reply).zip(tokens(&without)) {
                Some((with, without)) if with > without + 8 => None,
                Some(_) => Some("dropped silently"),
                None => Some("no usage to tell by"),
            }
        });

        self.judge("embeddings", self.embed().await, |reply| {
            reply["data"][0]["embedding"][0]
                .is_null()
                .then_some("no vector")
        });
        let reply = self.post(Endpoint::Messages, chat("Hi".into(), 2)).await;
        self.judge("/v1/messages", reply, |reply| {
            (!reply["content"].is_array()).then_some("not in Anthropic's shape")
        });
    }

    fn judge(
        &mut self,
        feature: &'static str,
        reply: Result<Value, ApiError>,
        fault: impl Fn(&Value) -> Option<&'static str>,
    ) {
        match reply.as_ref().map(fault) {
            Ok(None) => self.note(feature, Health::Works, String::new()),
            Ok(Some(fault)) => self.note(feature, Health::Unmended, fault.to_owned()),
            Err(error) => self.note(
                feature,
                Health::Refused,
                format!("by the engine: {}", error.status),
            ),
        }
    }

    async fn embed(&self) -> Result<Value, ApiError> {
        self.post(Endpoint::Embeddings, json!({"input": "Hello"}))
            .await
    }

    async fn post(&self, endpoint: Endpoint, mut body: Value) -> Result<Value, ApiError> {
        body["model"] = self.served.upstream.as_str().into();
        self.served.link.post(endpoint.path(), &body).await
    }
}

fn chat(content: Value, max_tokens: u32) -> Value {
    let mut body = user_says("");
    body["messages"][0]["content"] = content;
    body["max_tokens"] = max_tokens.into();
    body
}
