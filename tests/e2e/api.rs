//! The gateway's API beyond the conformance suite: detokenizing, faults, records and metrics.

use serde_json::{Value, json};

use crate::harness::*;

fn fronting(options: &str, settings: &str) -> (Server, Server) {
    let engine = sim(options);
    let place = Place::new();
    place.write_sim_tokenizer();
    let gateway = gateway_in(
        place,
        &format!("{settings}\n[backends.a]\nurl = '{}/v1/'", engine.url),
    );
    (engine, gateway)
}

#[tokio::test]
async fn ids_reach_a_token_backend_unchanged_and_a_text_backend_as_text() {
    for (dialect, expected) in [
        ("sglang", json!([0, 1, 26])),
        ("llama.cpp-old", json!(" a b aa")),
    ] {
        let (engine, gateway) = fronting(&format!("--dialect {dialect}"), "");
        assert_eq!(
            gateway
                .post(COMPLETIONS, json!({"prompt": [0, 1, 26]}))
                .await
                .json()["usage"]["prompt_tokens"],
            3
        );
        assert_eq!(engine.last_body().await["prompt"], expected);

        // With no tokenizer configured, the vocabulary's size was learned from the engine.
        gateway
            .post(COMPLETIONS, json!({"prompt": [[1], [269_999, 270_000]]}))
            .await
            .assert_error(400, &["prompt[1][1]", "270000 tokens"]);
        assert_eq!(engine.get("/health").await.status, 200);
    }
}

#[tokio::test]
async fn ids_for_a_text_backend_with_no_tokenizer_are_refused() {
    let (_engine, gateway) = fronting("--dialect ollama", "");
    gateway
        .post(COMPLETIONS, json!({"prompt": [1]}))
        .await
        .assert_error(400, &["backend `a`", "models.sim.tokenizer"]);
}

#[tokio::test]
async fn ids_that_change_as_text_are_told_of_or_refused() {
    let vocab = json!({"a": 0, "b": 1, "ab": 2});
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": ["a b"]}, "decoder": {"type": "Fuse"}});
    let engine = sim("--dialect ollama");
    for strict in [false, true] {
        let place = Place::new();
        place.write("t.json", tokenizer.to_string());
        let gateway = gateway_in(
            place,
            &format!(
                "[models.sim]\ntokenizer = 't.json'\nstrict_tokens = {strict}\n[backends.a]\nurl = '{}'",
                engine.url
            ),
        );

        let exact = gateway.post(COMPLETIONS, json!({"prompt": [2, 0]})).await;
        assert_eq!(exact.status, 200);
        assert_eq!(exact.header("x-paceline-prompt-drift"), None);
        let drifting = gateway
            .post(COMPLETIONS, json!({"prompt": [1, 0, 1]}))
            .await;
        if strict {
            drifting.assert_error(400, &["strict_tokens", "position 1"]);
        } else {
            assert_eq!(drifting.header("x-paceline-prompt-drift"), Some("-1"));
        }
    }
}

#[tokio::test]
async fn embeddings_take_token_arrays_on_any_backend() {
    for dialect in ["vllm", "ollama"] {
        let (_engine, gateway) = fronting(
            &format!("--dialect {dialect}"),
            "[models.sim]\ntokenizer = 'words'\naliases = ['mine']",
        );
        let reply = gateway
            .post(
                "/v1/embeddings",
                json!({"model": "mine", "input": [[5, 6, 7], [9]]}),
            )
            .await
            .json();

        assert_eq!(
            column(items(&reply["data"]), "embedding"),
            json!([[3.0, 5.0], [1.0, 9.0]])
        );
        assert_eq!(reply["model"], "mine");
        assert_eq!(gateway.records(1).await[0]["prompt_tokens"], 4);
    }
}

#[tokio::test]
async fn a_stream_that_fails_ends_in_an_error_event_and_is_recorded() {
    let (_engine, gateway) = fronting(
        "--itl 5ms",
        "[timeouts]\nidle = '500ms'\nfirst_token = '2s'",
    );
    for (fault, outcome) in [
        ("error-event", "error"),
        ("truncate", "truncated"),
        ("disconnect", "truncated"),
        ("stall", "timeout"),
    ] {
        let reply = Reply::read(gateway.open_stream(&format!("!{fault}"), 9).await).await;
        let chunks = reply.chunks();
        assert!(chunks.len() == 3, "{chunks:?}");
        assert!(
            chunks[2]["error"]["message"]
                .as_str()
                .unwrap()
                .contains("backend `a`"),
            "{chunks:?}"
        );

        let is_ours = |record: &Value| record["id"].as_str() == reply.header("x-request-id");
        assert_eq!(
            eventually("it is logged", async || gateway
                .place
                .lines("log.jsonl")
                .into_iter()
                .find(is_ours))
            .await["outcome"],
            outcome
        );
    }

    Reply::read(gateway.open_stream("!hang", 9).await)
        .await
        .assert_error(504, &["first_token"]);
    assert_eq!(
        gateway
            .metric("paceline_time_to_first_token_seconds_count", &[])
            .await,
        0.0
    );

    // A stream that keeps flowing outlasts both timeouts.
    assert_eq!(
        Reply::read(gateway.open_stream("a", 500).await)
            .await
            .chunks()
            .len(),
        501
    );
}

#[tokio::test]
async fn one_failed_prompt_fails_its_batch_and_cancels_the_rest() {
    let (engine, gateway) = fronting("", "");
    let reply = gateway
        .post(
            COMPLETIONS,
            json!({"prompt": ["!hang", "!hang", "!server-error"]}),
        )
        .await;
    reply.assert_error(500, &["prompt[2]", "simulated failure"]);
    engine.until_running(0).await;
    assert_eq!(
        column(&gateway.records(3).await, "outcome"),
        json!(["error", "cancelled", "cancelled"])
    );
}

#[tokio::test]
async fn whatever_form_the_engine_answers_in_the_client_gets_the_one_it_asked_for() {
    let (_engine, gateway) = fronting("", "");
    for fault in ["always-stream", "never-stream", "odd-framing"] {
        let mut body =
            json!({"messages": user(&format!("!{fault}")), "max_tokens": 4, "temperature": 0});
        let whole = gateway.post(CHAT, body.clone()).await.json();
        body["stream"] = true.into();
        let streamed: String = gateway
            .post(CHAT, body)
            .await
            .chunks()
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
            .collect();

        assert_eq!(streamed.split_whitespace().count(), 4, "{fault}");
        assert_eq!(
            whole["choices"][0]["message"]["content"],
            json!(streamed),
            "{fault}"
        );
    }
}

#[tokio::test]
async fn streaming_upstream_gives_a_whole_reply_its_ttft_and_changes_nothing_else() {
    let body = json!({"messages": user("!tool-call"), "max_tokens": 4, "temperature": 0});
    let mut seen = Vec::new();
    for setting in [false, true] {
        let (_engine, gateway) = fronting("", &format!("stream_upstream = {setting}"));
        seen.push(gateway.post(CHAT, body.clone()).await.json()["choices"].take());
        assert_eq!(gateway.records(1).await[0]["ttft_ms"].is_f64(), setting);
    }
    assert_eq!(seen[0], seen[1]);
    assert_eq!(
        seen[1][0]["message"]["tool_calls"][0]["function"]["name"],
        "look_up"
    );
}

#[tokio::test]
async fn missing_usage_is_counted_with_the_tokenizer_or_left_unknown() {
    let (engine, counting) = fronting("", "");
    let body = json!({"prompt": "!no-usage b", "max_tokens": 5});
    assert_eq!(
        counting.post(COMPLETIONS, body.clone()).await.json()["usage"]["total_tokens"],
        7
    );
    assert_eq!(counting.records(1).await[0]["token_source"], "tokenizer");
    let blind = gateway(&backend("a", &engine.url));
    assert_eq!(
        blind.post(COMPLETIONS, body).await.json().get("usage"),
        None
    );
    assert_eq!(blind.records(1).await[0]["output_tokens"], Value::Null);
}

#[tokio::test]
async fn a_body_of_many_mib_goes_through() {
    let (_engine, gateway) = fronting("", "");
    let reply = gateway
        .post(
            COMPLETIONS,
            json!({"prompt": vec![123_456; 1_000_000], "max_tokens": 1}),
        )
        .await;
    assert_eq!(reply.json()["usage"]["prompt_tokens"], 1_000_000);
}

#[tokio::test]
async fn a_request_leaves_a_record_and_shows_in_metrics_and_stats() {
    let (_engine, gateway) = fronting("--ttft 50ms --itl 10ms", "");
    Reply::of(gateway.request(
        COMPLETIONS,
        &json!({"prompt": [1, 2], "max_tokens": 6, "stream": true}),
    ))
    .await
    .chunks();
    let record = &gateway.records(1).await[0];
    let counts = [
        "format",
        "prompt_tokens_sent",
        "prompt_tokens",
        "cached_tokens",
        "output_tokens_asked",
        "output_tokens",
    ]
    .map(|key| record[key].as_u64());

    assert_eq!(counts, [1, 2, 2, 0, 6, 6].map(Some));
    assert_eq!(items(&record["gaps_ms"]).len(), 5);
    assert_eq!(
        record["started_at"].as_str().unwrap().len(),
        "2026-01-01T00:00:00.000000Z".len()
    );

    let ttft = record["ttft_ms"].as_f64().unwrap();
    assert!(ttft >= 50.0, "{record}");
    assert!(record["e2e_ms"].as_f64() >= Some(100.0), "{record}");

    let labels = ["backend=\"a\"", "model=\"sim\""];
    assert!(
        (gateway
            .metric("paceline_time_to_first_token_seconds_sum", &labels)
            .await
            * 1e3
            - ttft)
            .abs()
            < 1e-6
    );

    for (name, value) in [
        ("inter_token_latency_seconds_count", 5.0),
        ("requests_total", 1.0),
        ("output_tokens_total", 6.0),
        ("requests_in_flight", 0.0),
        ("backend_up", 1.0),
    ] {
        gateway
            .until_metric(&format!("paceline_{name}"), &labels, value)
            .await;
    }

    let stats = &gateway.get("/stats").await.json()["backends"][0];
    assert!(
        (stats["ttft_ms"]["p50"].as_f64().unwrap() / ttft - 1.0).abs() < 0.002,
        "{stats}"
    );
}

#[tokio::test]
async fn tokens_are_counted_while_a_stream_is_still_open() {
    let engine = sim("--ttft 0ms --itl 1h");
    let gateway = gateway(&backend("a", &engine.url));
    let _stream = gateway.open_stream("a", 100).await;
    gateway
        .until_metric("paceline_output_tokens_total", &[], 1.0)
        .await;
    assert_eq!(
        gateway.metric("paceline_requests_in_flight", &[]).await,
        1.0
    );
}

#[tokio::test]
async fn tokens_that_share_an_event_are_all_counted_in_the_end() {
    let engine = sim("--tokens-per-event 4");
    let gateway = gateway(&backend("a", &engine.url));
    let stream = gateway.open_stream("a", 9).await;
    stream.bytes().await.unwrap();
    gateway
        .until_metric("paceline_output_tokens_total", &[], 9.0)
        .await;
}

#[tokio::test]
async fn a_model_is_found_by_name_alias_or_default() {
    let x = sim("--model x");
    let y = sim("--model y --dialect ollama");
    let backends = format!(
        "[models.y]\naliases = ['gpt-4o']\ndefaults = {{ top_k = 7 }}\n[backends.x]\nurl = \
         '{}'\n[backends.y]\nurl = '{}'",
        x.url, y.url
    );
    let plain = gateway(&backends);
    let with_default = gateway(&format!("default_model = 'y'\n{backends}"));
    for (model, expected) in [("x", "x"), ("y", "y"), ("y:latest", "y"), ("gpt-4o", "y")] {
        let reply = plain
            .post(COMPLETIONS, json!({"model": model, "prompt": "a"}))
            .await;
        assert_eq!(reply.backend(), expected);
        assert_eq!(reply.json()["model"], json!(model));
    }

    assert_eq!(y.last_body().await["options"]["top_k"], 7);
    plain
        .post(COMPLETIONS, json!({"model": "z", "prompt": "a"}))
        .await
        .assert_error(404, &["`z`", "x, y, gpt-4o"]);
    plain
        .post(COMPLETIONS, hello())
        .await
        .assert_error(400, &["default_model"]);
    plain
        .pinned("nope", COMPLETIONS, hello())
        .await
        .assert_error(404, &["`nope`", "x, y"]);
    assert_eq!(with_default.post(COMPLETIONS, hello()).await.backend(), "y");
    assert_eq!(
        column(items(&plain.get("/v1/models").await.json()["data"]), "id"),
        json!(["x", "y", "gpt-4o"])
    );
    assert_eq!(plain.get("/v1/models/gpt-4o").await.json()["id"], "gpt-4o");
}
