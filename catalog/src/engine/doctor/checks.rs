//! The features that every engine should have, and that the gateway can repair.

use paceline_protocol::{ApiError, Endpoint, PromptForm, Request, RequestLimits};
use reqwest::Method;
use serde_json::{Value, json};

use super::findings::{Finding, Health};
use crate::link::PATIENT;
use crate::{Served, TemplateOwner};

pub(super) const TEXT: &str = "The capital of France is";
/// Digits, runs of spaces and other scripts are where tokenizers part.
pub(super) const TOKENIZER_SAMPLE: &str = "Hello, world!  It's 12345.67 €\n\tnaïve 日本語 (x+=1);";
/// Past this, an engine that cuts a prompt would spend minutes on what is left of it.
const MAX_CONTEXT_TRIED: u32 = 8192;

pub(super) struct FeatureChecks<'a> {
    pub(super) served: &'a Served,
    pub(super) findings: Vec<Finding>,
}

impl FeatureChecks<'_> {
    pub(super) async fn prompts(&mut self, sample_tokens: Option<u64>) {
        let ids = json!({"prompt": [100, 101, 102], "max_tokens": 1});
        self.check("token-array prompt", ids, |reply| {
            expect_count(reply, "prompt_tokens", 3)
        })
        .await;
        let batch = json!({"prompt": [TEXT, "Hello"], "max_tokens": 2, "temperature": 0});
        self.check("array of prompts", batch, two_counted_choices)
            .await;
        self.check(
            "n = 2",
            json!({"prompt": TEXT, "n": 2, "max_tokens": 2}),
            two_counted_choices,
        )
        .await;

        let sample = json!({"prompt": TOKENIZER_SAMPLE, "max_tokens": 1});
        self.check("prompt taken as given", sample, |reply| {
            sample_tokens.map_or(Ok(()), |tokens| {
                expect_count(reply, "prompt_tokens", tokens)
            })
        })
        .await;
        if self.served.dialect.prompts == PromptForm::Chat
            && let Some(last) = self.findings.last_mut()
        {
            last.status = Health::Unmended;
        }

        // Never sent, since it would bring sglang down.
        let (status, seen) = match self.served.known_details().vocabulary {
            Some(size) => (Health::Refused, format!("ids from {size} up")),
            None => (Health::NotTried, "vocabulary unknown".to_owned()),
        };
        self.note("id outside the vocabulary", status, seen);
    }

    pub(super) async fn lengths(&mut self, context: Option<u32>) {
        let at_most = |limit: u64| {
            move |reply: &Value| match reply["usage"]["completion_tokens"].as_u64() {
                Some(tokens) if tokens > limit => Err(format!("{tokens} tokens")),
                _ => Ok(()),
            }
        };

        // The stop strings end an unlimited count.
        let counting = json!({"prompt": "1 2 3 4 5 6 7 8 9", "temperature": 0, "stop": ["30", "\n", ".", ","]});
        self.check("default of 16 tokens", counting, at_most(16))
            .await;
        let mut newer_limit = user_says("Count from one to twenty.");
        newer_limit["max_completion_tokens"] = 2.into();
        newer_limit["stop"] = json!(["twenty", "20", "\n\n", "?"]);
        self.check("max_completion_tokens", newer_limit, at_most(2))
            .await;
        let mut endless = user_says("Say hi");
        endless["ignore_eos"] = true.into();
        endless["max_tokens"] = 64.into();
        if self.served.dialect.quirks.ignores.contains(&"ignore_eos") {
            // A model that is talkative anyway would hide this.
            self.note(
                "ignore_eos",
                Health::Refused,
                "known to be ignored".to_owned(),
            );
        } else {
            self.check("ignore_eos", endless, |reply| {
                expect_count(reply, "completion_tokens", 64)
            })
            .await;
            self.unmend_last();
        }

        let feature = "prompt past the context";
        let Some(context) = context.filter(|&context| context <= MAX_CONTEXT_TRIED) else {
            let seen = if context.is_some() {
                "context too long to try"
            } else {
                "context unknown"
            };
            return self.note(feature, Health::NotTried, seen.to_owned());
        };

        let mut long = user_says(&"hello ".repeat(context as usize + 64));
        long["max_tokens"] = 1.into();
        let (status, seen) = match self.bare(&long).await {
            Err(error) if error.status < 500 => (Health::Works, error.status.to_string()),
            Err(error) => (self.remedy(&long).await, error.status.to_string()),
            Ok(_) => (self.remedy(&long).await, "cut silently".to_owned()),
        };
        self.note(feature, status, seen);
    }

    pub(super) async fn replies(&mut self) {
        let ask = |extra: &[(&str, Value)]| {
            let mut body = json!({"prompt": TEXT, "max_tokens": 1, "temperature": 0});
            for (key, value) in extra {
                body[key] = value.clone();
            }
            body
        };
        let echo = ("echo", json!(true));
        let logprobs = ("logprobs", json!(1));
        let scores = |reply: &Value| reply["choices"][0]["logprobs"].clone();
        self.check("echo", ask(std::slice::from_ref(&echo)), |reply| {
            text_of(reply)
                .filter(|text| text.contains(TEXT))
                .map(drop)
                .ok_or("ignored".to_owned())
        })
        .await;

        self.check(
            "completions logprobs",
            ask(std::slice::from_ref(&logprobs)),
            |reply| match scores(reply) {
                Value::Null => Err("dropped".to_owned()),
                scores if scores["content"].is_array() => Err("in chat's shape".to_owned()),
                scores if scores["text_offset"][0] == -1 => Err("text_offset is -1".to_owned()),
                _ => Ok(()),
            },
        )
        .await;

        self.check("prompt logprobs", ask(&[echo, logprobs]), |reply| {
            scores(reply)["token_logprobs"]
                .get(1)
                .map(drop)
                .ok_or("missing".to_owned())
        })
        .await;

        // Where the gateway takes this on trust, it checks the reply and refuses then.
        if let Some(last) = self
            .findings
            .last_mut()
            .filter(|last| last.status == Health::Mended)
        {
            last.status = Health::Refused;
        }
    }

    pub(super) async fn chat_template(&mut self) -> Option<u64> {
        let mut hi = user_says("Hi");
        hi["max_tokens"] = 1.into();
        let tokens = self
            .bare(&hi)
            .await
            .ok()
            .and_then(|reply| reply["usage"]["prompt_tokens"].as_u64());
        let fields = hi.to_string();
        let own = self.served.model.tokenizer.as_ref().and_then(|local| {
            local
                .encode_chat(&paceline_protocol::Object::parse(&fields).ok()?)
                .ok()
        });
        let renders = self.served.model.config.template == TemplateOwner::Gateway;
        let (status, seen) = match (tokens, own.map(|ids| ids.len() as u64)) {
            (Some(tokens), Some(own)) if tokens == own => {
                (Health::Works, format!("{tokens} tokens"))
            }
            (Some(tokens), Some(own)) if renders => {
                (Health::Mended, format!("{tokens} tokens, not {own}"))
            }
            (Some(tokens), Some(own)) => (Health::Unmended, format!("{tokens} tokens, not {own}")),
            (Some(tokens), None) => (
                Health::NotTried,
                format!("{tokens} tokens; no template to check by"),
            ),
            (None, _) => (Health::NotTried, "no usage".to_owned()),
        };
        self.note("the model's chat template", status, seen);
        tokens
    }

    pub(super) async fn stream(&mut self) {
        let mut body = user_says("Hi");
        body["model"] = self.served.upstream.as_str().into();
        body["max_tokens"] = 4.into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        let request = self
            .served
            .link
            .request(Method::POST, Endpoint::Chat.path())
            .json(&body)
            .timeout(PATIENT);

        let text = async { request.send().await?.text().await }
            .await
            .unwrap_or_default();
        let chunks: Vec<Value> = text
            .lines()
            .filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok())
            .collect();
        let faults = [
            ("no stream", chunks.is_empty()),
            (
                "index rises",
                chunks
                    .iter()
                    .any(|chunk| chunk["choices"][0]["index"].as_u64() > Some(0)),
            ),
            (
                "id changes",
                chunks.iter().any(|chunk| chunk["id"] != chunks[0]["id"]),
            ),
            (
                "role repeats",
                chunks
                    .iter()
                    .filter(|chunk| chunk["choices"][0]["delta"]["role"].is_string())
                    .count()
                    > 1,
            ),
            (
                "no usage",
                !chunks.iter().any(|chunk| chunk["usage"].is_object()),
            ),
            ("no [DONE]", !text.contains("[DONE]")),
        ];

        let seen: Vec<&str> = faults
            .into_iter()
            .filter_map(|(fault, present)| present.then_some(fault))
            .collect();
        let status = if seen.is_empty() {
            Health::Works
        } else {
            Health::Mended
        };
        self.note("chat stream", status, seen.join(", "));
    }

    async fn check(
        &mut self,
        feature: &'static str,
        body: Value,
        judge: impl Fn(&Value) -> Result<(), String>,
    ) {
        let verdict = self
            .bare(&body)
            .await
            .map_err(|error| error.status.to_string())
            .and_then(|reply| judge(&reply));
        let (status, seen) = match verdict {
            Ok(()) => (Health::Works, String::new()),
            Err(seen) => (self.remedy(&body).await, seen),
        };
        self.note(feature, status, seen);
    }

    pub(super) fn note(&mut self, feature: &'static str, status: Health, seen: String) {
        // A slow engine takes minutes over all of them.
        tracing::info!(backend = self.served.backend, "tried {feature}");
        self.findings.push(Finding {
            feature,
            status,
            seen,
        });
    }

    /// For a feature that the gateway can only pass on.
    fn unmend_last(&mut self) {
        if let Some(last) = self
            .findings
            .last_mut()
            .filter(|last| last.status == Health::Mended)
        {
            last.status = Health::Unmended;
        }
    }

    async fn remedy(&self, body: &Value) -> Health {
        if self.fit(body).await.is_ok() {
            Health::Mended
        } else {
            Health::Refused
        }
    }

    pub(super) async fn bare(&self, body: &Value) -> Result<Value, ApiError> {
        let mut body = body.clone();
        body["model"] = self.served.upstream.as_str().into();
        self.served
            .link
            .post(endpoint_of(&body).path(), &body)
            .await
    }

    pub(super) async fn as_gateway_would(&self, body: Value) -> Result<Value, ApiError> {
        let call = self.fit(&body).await?.plan.call(0);
        self.served
            .link
            .post(
                call.wire.path(),
                &serde_json::from_slice(&call.body).unwrap_or_default(),
            )
            .await
    }

    async fn fit(&self, body: &Value) -> Result<crate::Fitted, ApiError> {
        let text = body.to_string();
        let limits = RequestLimits::default();
        let (fields, _) = Request::open(text.as_bytes(), &limits)?;
        self.served
            .fit(
                &Request::new(
                    endpoint_of(body),
                    fields,
                    &self.served.model.defaults,
                    &limits,
                )?,
                false,
            )
            .await
    }
}

fn endpoint_of(body: &Value) -> Endpoint {
    if body["messages"].is_array() {
        Endpoint::Chat
    } else {
        Endpoint::Completions
    }
}

pub(super) fn user_says(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "temperature": 0})
}

pub(super) fn text_of(reply: &Value) -> Option<&str> {
    reply["choices"][0]["text"].as_str()
}

fn expect_count(reply: &Value, key: &str, expected: u64) -> Result<(), String> {
    match reply["usage"][key].as_u64() {
        Some(count) if count == expected => Ok(()),
        Some(count) => Err(format!("{count} tokens, not {expected}")),
        None => Err("no usage".to_owned()),
    }
}

/// Two choices of at most two tokens each; usage that counts both is more than one could be.
fn two_counted_choices(reply: &Value) -> Result<(), String> {
    match (
        reply["choices"].as_array().map_or(0, Vec::len),
        reply["usage"]["completion_tokens"].as_u64(),
    ) {
        (2, Some(3..)) => Ok(()),
        (2, _) => Err("usage counts one".to_owned()),
        _ => Err("one choice, silently".to_owned()),
    }
}
