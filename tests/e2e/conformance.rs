//! One suite for every engine, simulated or real: each feature is right, or refused by name.

use serde_json::{Value, json};

use crate::harness::*;

/// Words that the simulator and the test's tokenizer both know.
const SIM_TEXT: &str = "the cat sat on it";

/// What an engine is allowed to refuse.
fn may_refuse(engine: &str, feature: &str) -> bool {
    match feature {
        "ignore_eos" => matches!(engine, "ollama" | "ai-toolkit"),
        "logprobs" => engine == "ai-toolkit",
        "prompt logprobs" => !matches!(engine, "openai" | "vllm" | "sglang" | "local"),
        _ => false,
    }
}

/// A backend of a gateway, named for its engine.
pub(crate) struct Subject<'a> {
    pub(crate) gateway: &'a Server,
    pub(crate) name: &'a str,
    pub(crate) text: &'a str,
}

impl Subject<'_> {
    pub(crate) async fn conforms(&self) {
        println!("conformance of {}", self.name);
        let ids = self
            .gateway
            .pinned(self.name, "/tokenize", json!({"prompt": self.text}))
            .await
            .json()["tokens"]
            .take();
        self.refusals().await;
        self.prompt_forms(&ids).await;
        self.streams(&ids).await;
        self.lengths().await;
        self.echo_and_logprobs(&ids).await;
        self.newer_apis().await;
    }

    /// Greedy, and three tokens long unless `body` says otherwise.
    async fn ask(&self, mut body: Value) -> Reply {
        for (key, value) in [("temperature", 0), ("max_tokens", 3)] {
            body.as_object_mut()
                .unwrap()
                .entry(key)
                .or_insert(value.into());
        }
        self.gateway
            .pinned(
                self.name,
                if body["messages"].is_null() {
                    COMPLETIONS
                } else {
                    CHAT
                },
                body,
            )
            .await
    }

    /// The reply, unless it is a refusal that this engine is allowed.
    fn unless_refused(&self, reply: Reply, feature: &str) -> Option<Reply> {
        if may_refuse(self.name, feature) {
            reply.assert_error(400, &[&format!("backend `{}`", self.name), feature]);
            return None;
        }
        Some(reply)
    }

    /// These come first: all that follows shows that the engine survived them.
    async fn refusals(&self) {
        self.ask(json!({"prompt": [504, 999_999]}))
            .await
            .assert_error(400, &["999999", "prompt[1]", "vocabulary"]);
        self.ask(json!({"prompt": [504, "hi", 282]}))
            .await
            .assert_error(400, &["mixed"]);
        self.ask(json!({"prompt": "a", "model": "nope"}))
            .await
            .assert_error(404, &["nope"]);

        // A real model makes eleven tokens of each word, so it takes a tokenizer to see the length.
        let digits = "1234567890 ".repeat(if self.text == SIM_TEXT { 9000 } else { 900 });
        for body in [
            json!({"prompt": digits}),
            json!({"prompt": vec![504; 9000]}),
            json!({"messages": user(&digits)}),
        ] {
            self.ask(body).await.assert_error(400, &[self.name]);
        }
    }

    async fn prompt_forms(&self, ids: &Value) {
        let single = self.ask(json!({"prompt": self.text})).await;
        let expected = single.json();
        let text = &expected["choices"][0]["text"];
        let prompt_tokens = expected["usage"]["prompt_tokens"].as_u64().unwrap();
        match self.name {
            "ai-toolkit" => assert_eq!(single.header("x-paceline-template"), Some("added")),
            _ => assert_eq!(prompt_tokens, items(ids).len() as u64),
        }
        assert_eq!(expected["object"], "text_completion");
        assert_eq!(expected["choices"][0]["finish_reason"], "length");

        for (prompt, prompts, n) in [
            (ids.clone(), 1, 1),
            (json!([self.text, self.text]), 2, 1),
            (json!([ids, ids]), 2, 2),
            (json!(self.text), 1, 2),
        ] {
            // vLLM will not sample greedily more than once.
            let reply = self
                .ask(json!({"prompt": prompt, "n": n, "temperature": if n > 1 { 0.02 } else { 0.0 }}))
                .await;
            assert_eq!(reply.header("x-paceline-prompt-drift"), None);

            let reply = reply.json();
            assert_eq!(
                column(items(&reply["choices"]), "index"),
                (0..prompts * n).collect::<Value>()
            );
            assert!(
                n > 1
                    || items(&reply["choices"])
                        .iter()
                        .all(|choice| choice["text"] == *text),
                "{reply} against {text}"
            );
            assert_eq!(reply["usage"]["prompt_tokens"], prompts * prompt_tokens);
            assert_eq!(reply["usage"]["completion_tokens"], prompts * n * 3);
        }

        let sampled = self
            .ask(json!({"prompt": "a", "n": 4, "temperature": 1.5, "max_tokens": 6}))
            .await
            .json();
        assert!(
            items(&sampled["choices"])
                .iter()
                .any(|choice| choice["text"] != sampled["choices"][0]["text"]),
            "{sampled}"
        );
    }

    async fn streams(&self, ids: &Value) {
        for (request, object) in [
            (json!({"prompt": [ids, ids]}), "text_completion"),
            (json!({"messages": user("Hi")}), "chat.completion.chunk"),
        ] {
            let whole = self.ask(request.clone()).await.json();
            for wants_usage in [true, false] {
                let mut body = request.clone();
                body["stream"] = true.into();
                body["stream_options"] = json!({"include_usage": wants_usage});
                let mut chunks = self.ask(body).await.chunks();
                assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]
                    && chunk["object"] == object
                    && chunk["model"] == whole["model"]));

                if let Some(last) = chunks.pop_if(|_| wants_usage) {
                    assert_eq!(last["choices"], json!([]));
                    assert_eq!(
                        last["usage"]["total_tokens"],
                        whole["usage"]["total_tokens"]
                    );
                }
                assert!(
                    chunks.iter().all(
                        |chunk| chunk["usage"].is_null() && items(&chunk["choices"]).len() == 1
                    )
                );

                for expected in items(&whole["choices"]) {
                    let pieces: Vec<&Value> = chunks
                        .iter()
                        .map(|chunk| &chunk["choices"][0])
                        .filter(|choice| choice["index"] == expected["index"])
                        .collect();
                    let text: String = pieces
                        .iter()
                        .filter_map(|piece| {
                            piece["text"]
                                .as_str()
                                .or(piece["delta"]["content"].as_str())
                        })
                        .collect();

                    assert_eq!(
                        Some(text.as_str()),
                        expected["text"]
                            .as_str()
                            .or(expected["message"]["content"].as_str())
                    );
                    assert_eq!(
                        pieces
                            .iter()
                            .filter_map(|piece| piece["finish_reason"].as_str())
                            .collect::<Vec<_>>(),
                        ["length"]
                    );

                    assert_eq!(
                        pieces
                            .iter()
                            .filter(|piece| piece["delta"]["role"].is_string())
                            .count(),
                        usize::from(object != "text_completion")
                    );
                    assert!(expected.get("delta").is_none());
                }
            }
        }
    }

    async fn lengths(&self) {
        let output = |reply: Reply| reply.json()["usage"]["completion_tokens"].take();
        assert_eq!(
            output(
                self.ask(json!({"prompt": "1 2 3 4 5 6", "max_tokens": null}))
                    .await
            ),
            16
        );
        assert_eq!(output(self.ask(json!({"messages": user("Count to twenty"), "max_tokens": null, "max_completion_tokens": 2})).await), 2);

        let endless = self
            .ask(json!({"messages": user("Say hi"), "ignore_eos": true, "max_tokens": 48}))
            .await;
        if let Some(reply) = self.unless_refused(endless, "ignore_eos") {
            assert_eq!(output(reply), 48);
        }
    }

    async fn echo_and_logprobs(&self, ids: &Value) {
        let plain = self.ask(json!({"prompt": self.text})).await.json()["choices"][0]["text"]
            .as_str()
            .unwrap()
            .to_owned();
        for prompt in [json!(self.text), ids.clone()] {
            let echoed = self
                .ask(json!({"prompt": prompt, "echo": true}))
                .await
                .json();
            assert_eq!(
                echoed["choices"][0]["text"].as_str().unwrap().trim_start(),
                format!("{}{plain}", self.text)
            );
        }

        for top in [0, 2] {
            let Some(reply) = self.unless_refused(
                self.ask(json!({"prompt": ids, "logprobs": top})).await,
                "logprobs",
            ) else {
                continue;
            };

            let logprobs = &reply.json()["choices"][0]["logprobs"];
            let tokens: Vec<&str> = items(&logprobs["tokens"])
                .iter()
                .filter_map(Value::as_str)
                .collect();
            assert_eq!(tokens.concat(), plain);
            assert_eq!(
                logprobs["text_offset"],
                json!([0, tokens[0].len(), tokens[0].len() + tokens[1].len()])
            );
            assert!(
                items(&logprobs["token_logprobs"])
                    .iter()
                    .all(|score| score.as_f64() < Some(0.0) && score.is_f64())
            );
        }

        let scored = self
            .ask(json!({"prompt": ids, "echo": true, "logprobs": 1, "max_tokens": 1}))
            .await;
        if self.name != "ai-toolkit"
            && let Some(reply) = self.unless_refused(scored, "prompt logprobs")
        {
            let scores = reply.json()["choices"][0]["logprobs"]["token_logprobs"].take();
            assert_eq!(items(&scores).len(), items(ids).len() + 1);
            assert_eq!(scores[0], Value::Null);
        }
    }

    async fn newer_apis(&self) {
        for (path, body, last_event) in [
            (
                "/v1/responses",
                json!({"input": "Hi", "max_output_tokens": 16, "stream": true}),
                "event: response.",
            ),
            (
                "/v1/messages",
                json!({"messages": user("Hi"), "max_tokens": 4, "stream": true}),
                "event: message_stop",
            ),
        ] {
            let reply = self.gateway.pinned(self.name, path, body).await;
            assert!(reply.text.contains(last_event), "{reply:?}");
            assert!(!reply.text.contains("event: error"), "{reply:?}");

            let is_ours =
                |record: &&Value| record["request_id"].as_str() == reply.header("x-request-id");
            let record = eventually("it is logged", async || {
                self.gateway
                    .place
                    .lines("log.jsonl")
                    .iter()
                    .find(is_ours)
                    .cloned()
            })
            .await;
            assert!(record["outcome"] == "ok", "{record}");
            assert!(record["ttft_ms"].is_f64(), "{record}");
            assert!(record["output_tokens"].as_u64() > Some(0), "{record}");
        }
    }
}

const DIALECTS: [&str; 7] = [
    "openai",
    "llama.cpp",
    "llama.cpp-old",
    "vllm",
    "sglang",
    "ollama",
    "ai-toolkit",
];

fn all_dialects(model_settings: &str) -> (Vec<Server>, Server) {
    let sims: Vec<Server> = DIALECTS
        .iter()
        .map(|dialect| sim(&format!("--dialect {dialect} --context 2048")))
        .collect();
    let backends = DIALECTS
        .iter()
        .zip(&sims)
        .map(|(name, sim)| format!("[backends.'{name}']\nurl = '{}'\n", sim.url));
    let place = Place::new();
    place.write_sim_tokenizer();

    // AI Toolkit, the last, does not say what its context is.
    let config = format!(
        "[models.sim]\ntokenizer = 'words'\n{model_settings}\n{}context = 2048",
        backends.collect::<String>()
    );
    (sims, gateway_in(place, &config))
}

#[tokio::test]
async fn every_simulated_dialect_is_identified_and_conforms() {
    let (_sims, gateway) = all_dialects("");
    let listed = gateway.get("/v1/models").await.json()["data"][0]["backends"].take();
    assert_eq!(
        column(items(&listed), "engine"),
        json!([
            "openai",
            "llama.cpp",
            "llama.cpp",
            "vllm",
            "sglang",
            "ollama",
            "ai-toolkit"
        ])
    );

    assert_eq!(
        column(items(&listed), "prompts"),
        json!([
            "tokens", "tokens", "text", "tokens", "tokens", "text", "chat"
        ])
    );

    for name in DIALECTS {
        Subject {
            gateway: &gateway,
            name,
            text: SIM_TEXT,
        }
        .conforms()
        .await;
    }
}

#[tokio::test]
async fn with_the_gateways_template_every_engine_gets_the_same_tokens() {
    let (_sims, gateway) = all_dialects("template = 'gateway'");
    let body =
        json!({"messages": user("hi you"), "max_tokens": 2, "logprobs": true, "top_logprobs": 1});
    for name in &DIALECTS[..6] {
        let reply = gateway.pinned(name, CHAT, body.clone()).await.json();
        assert_eq!(reply["usage"]["prompt_tokens"], 7, "{name}");
        assert_eq!(
            reply["choices"][0]["message"]["role"], "assistant",
            "{name}"
        );
        assert_eq!(
            items(&reply["choices"][0]["logprobs"]["content"]).len(),
            2,
            "{name}"
        );
    }

    let unlimited = gateway
        .pinned("vllm", CHAT, json!({"messages": user("hi you")}))
        .await
        .json();
    assert_eq!(unlimited["usage"]["total_tokens"], 2048);

    gateway
        .pinned("ai-toolkit", CHAT, json!({"messages": user("hi")}))
        .await
        .assert_error(400, &["ai-toolkit", "template"]);
    gateway
        .pinned("vllm", CHAT, json!({"messages": user("hi"), "tools": [{}]}))
        .await
        .assert_error(400, &["vllm", "tools"]);
}

#[test]
fn doctor_tells_what_works_what_is_mended_and_what_is_not() {
    let good = sim("--dialect vllm --context 64");
    let old = sim("--dialect llama.cpp-old --context 64");
    let place = Place::new();
    let arguments = format!(
        "doctor --tokenizer words --backend good={} --backend old={}",
        good.url, old.url
    );
    let report: Value = serde_json::from_str(
        &place
            .write_sim_tokenizer()
            .run(&format!("{arguments} --json"), 0),
    )
    .unwrap();

    let status = |backend: usize, feature: &str| {
        items(&report["backends"][backend]["findings"])
            .iter()
            .find(|finding| finding["feature"] == feature)
            .unwrap()["status"]
            .clone()
    };
    for (feature, expected) in [
        ("token-array prompt", "mended"),
        ("n = 2", "mended"),
        ("default of 16 tokens", "mended"),
        ("prompt logprobs", "refused"),
        ("prompt past the context", "refused"),
        ("the model's chat template", "unmended"),
    ] {
        assert_eq!(status(0, feature), json!("works"), "{feature}");
        assert_eq!(status(1, feature), json!(expected), "{feature}");
    }

    assert_eq!(
        report["agreement"],
        json!({"tokenizer": true, "template": false, "greedy_output": true})
    );
    assert!(
        place
            .run(
                &format!("{arguments} --backend gone={}", unused_address()),
                1
            )
            .contains("backend `gone` is not available")
    );
}
