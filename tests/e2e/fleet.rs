//! Whose fault a failure is, engines that change, and what the gateway carries for real apps.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

fn probed(name: &str, engine: &Server) -> String {
    format!("[backends.{name}]\nurl = '{}'\n", engine.url)
}

async fn up(config: &str, count: usize) -> Server {
    let gateway = gateway(config);
    gateway.until_logged(" up backend", count).await;
    gateway
}

fn image() -> Value {
    json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]})
}

#[tokio::test]
async fn a_clients_mistake_ejects_nobody_and_no_engines_words_reach_the_log() {
    let engine = sim("--dialect llama.cpp");
    let gateway = up(&probed("a", &engine), 1).await;
    for body in [
        image(),
        image(),
        json!({"messages": [{"content": "my secret"}]}),
        image(),
    ] {
        gateway.post(CHAT, body).await.assert_error(400, &[]);
    }

    gateway
        .post(COMPLETIONS, json!({"prompt": "!server-error my secret"}))
        .await
        .assert_error(500, &["my secret"]);
    gateway.records(5).await;
    let stats = gateway.get("/stats").await;
    assert_eq!(stats.json()["backends"][0]["up"], true);
    assert!(
        !(stats.text + &gateway.place.read("log.jsonl") + &gateway.process.log())
            .contains("secret")
    );
    assert_eq!(
        gateway
            .post(COMPLETIONS, json!({"prompt": "!busy"}))
            .await
            .header("retry-after"),
        Some("7")
    );
}

#[tokio::test]
async fn images_and_long_prompts_go_to_a_backend_that_can_take_them() {
    let plain = sim("--dialect llama.cpp --context 8");
    let seeing = sim("--dialect llama.cpp --vision");
    let gateway = up(
        &format!(
            "[models.sim]\npolicy = 'failover'\n{}{}",
            probed("a", &plain),
            probed("b", &seeing)
        ),
        2,
    )
    .await;

    assert_eq!(gateway.post(CHAT, image()).await.backend(), "b");
    assert_eq!(gateway.records(1).await.len(), 1, "it was not tried first");
    assert_eq!(
        gateway
            .post(COMPLETIONS, json!({"prompt": "word ".repeat(20)}))
            .await
            .backend(),
        "b"
    );
}

#[tokio::test]
async fn a_backend_that_fails_or_hangs_while_it_passes_its_checks_gets_ever_fewer_requests() {
    for fault in ["server-error", "hang"] {
        let bad = sim(&format!("--fault {fault}"));
        let good = sim("");
        let gateway = up(
            &format!(
                "[health]\ninterval = '100ms'\n{}{}",
                backend("bad", &bad.url),
                backend("good", &good.url)
            ),
            2,
        )
        .await;

        let mut before = 0.0;
        for pauses in [3, 5] {
            before = number(&bad.state().await["requests"]);
            while gateway.process.log().matches("ejected after").count() < pauses {
                let _ = gateway
                    .request(COMPLETIONS, &hello())
                    .timeout(Duration::from_millis(250))
                    .send()
                    .await;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }

        assert_eq!(
            number(&bad.state().await["requests"]) - before,
            4.0,
            "after each pause, one trial and the gateway's own request"
        );
        assert!(
            gateway.process.log().contains("for 1.6s"),
            "{}",
            gateway.process.log()
        );
        assert!(gateway.get("/stats").await.json()["backends"][0]["reason"].is_string());
    }
}

#[tokio::test]
async fn running_out_of_descriptors_is_not_held_against_a_backend() {
    let engine = sim("--itl 1s");
    let place = Place::new();
    place.write(
        "c.toml",
        backend("a", &engine.url) + "[limits]\nbatch_concurrency = 200",
    );
    let mut command = std::process::Command::new("sh");
    command
        .args([
            "-c",
            &format!("ulimit -n 64; exec {BINARY} serve -c c.toml --listen 127.0.0.1:0"),
        ])
        .current_dir(place.path(""));

    let gateway = Server::from_command(place, command);
    gateway.until_logged(" up backend", 1).await;
    for _ in 0..4 {
        gateway
            .post(COMPLETIONS, json!({"prompt": vec!["a"; 200]}))
            .await
            .assert_error(503, &["this machine"]);
    }
    assert!(!gateway.process.log().contains("ejected"));
}

#[tokio::test]
async fn a_request_is_never_sent_again_unrecorded() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = listener.local_addr().unwrap().to_string();
    // It answers the first request on each connection, and hangs up on the second.
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || {
                let body = r#"{"choices":[{"text":"a"}]}"#;
                // Reads a whole request and says whether it is a completion, not part of the probe.
                let completion = |stream: &mut std::net::TcpStream| {
                    std::thread::sleep(std::time::Duration::from_millis(30));
                    let mut request = [0; 4096];
                    stream.read(&mut request).is_ok()
                        && request.starts_with(b"POST /v1/completions")
                };
                if completion(&mut stream) {
                    _ = write!(
                        stream,
                        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                        body.len()
                    );
                    completion(&mut stream);
                } else {
                    _ = write!(
                        stream,
                        "HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n"
                    );
                }
            });
        }
    });

    for (retries, status, outcomes) in [
        (0, 502, json!(["ok", "error"])),
        (1, 200, json!(["ok", "error", "ok"])),
    ] {
        let gateway = gateway(&format!("retries = {retries}\n{}", backend("a", &url)));
        gateway.post(COMPLETIONS, hello()).await.json();
        assert_eq!(gateway.post(COMPLETIONS, hello()).await.status, status);
        assert_eq!(
            column(&gateway.records(items(&outcomes).len()).await, "outcome"),
            outcomes
        );
    }
}

#[tokio::test]
async fn a_gateway_that_lists_itself_refuses_the_loop() {
    let place = Place::new();
    let address = unused_address();
    place.write("c.toml", backend("a", &address));
    let gateway = Server::start(place, &format!("serve -c c.toml --listen {address}"));
    gateway
        .post(COMPLETIONS, hello())
        .await
        .assert_error(508, &["came back"]);
}

#[tokio::test]
async fn ids_in_any_field_are_checked_for_sglang() {
    let engine = sim("--dialect sglang");
    let gateway = up(&probed("a", &engine), 1).await;
    for (key, ids) in [
        ("input_ids", json!([-1])),
        ("input_ids", json!([[1], [1e9]])),
        ("stop_token_ids", json!([999_999])),
        ("logit_bias", json!({"-5": 1})),
    ] {
        gateway
            .post(CHAT, json!({"messages": user("a"), key: ids}))
            .await
            .assert_error(400, &[key]);
    }

    gateway
        .post(
            CHAT,
            json!({"messages": user("a"), "logit_bias": {"5": -100}}),
        )
        .await
        .json();
}

#[tokio::test]
async fn pings_do_not_defeat_the_idle_timeout_and_a_stream_kept_alive_can_still_be_retried() {
    let late = sim("--fault late-error --ttft 200ms");
    let good = sim("");
    let settings =
        "[timeouts]\nidle = '300ms'\nkeep_alive = '50ms'\n[models.sim]\npolicy = 'failover'\n";
    let gateway = gateway(&format!(
        "{settings}{}{}",
        backend("a", &late.url),
        backend("b", &good.url)
    ));
    let reply = gateway
        .post(COMPLETIONS, json!({"prompt": "a", "stream": true}))
        .await;
    assert!(reply.text.starts_with(": keep-alive\n\n"), "{reply:?}");
    assert!(reply.text.contains("\"length\""), "{reply:?}");
    assert!(!reply.text.contains("error"), "{reply:?}");

    let reply = gateway
        .pinned("b", COMPLETIONS, json!({"prompt": "!ping", "stream": true}))
        .await;
    assert!(reply.text.contains("`timeouts.idle`"), "{reply:?}");
}

#[tokio::test]
async fn a_limit_on_file_size_costs_lines_and_not_the_process() {
    let engine = sim("");
    let place = Place::new();
    place.write(
        "c.toml",
        format!("request_log = 'log'\n{}", backend("a", &engine.url)),
    );
    let mut command = std::process::Command::new("sh");
    command
        .args([
            "-c",
            &format!("ulimit -f 1; exec {BINARY} serve -c c.toml --listen 127.0.0.1:0"),
        ])
        .current_dir(place.path(""));

    let gateway = Server::from_command(place, command);
    for _ in 0..5 {
        gateway.post(COMPLETIONS, hello()).await.json();
    }
    gateway.until_logged("are being lost", 1).await;
}

#[tokio::test]
async fn a_pulled_model_is_served_and_a_silent_backend_holds_nothing_up() {
    let engine = sim("--dialect ollama");
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let gateway = up(
        &(probed("a", &engine) + &backend("silent", &silent.local_addr().unwrap().to_string())),
        1,
    )
    .await;
    engine
        .post("/api/pull", json!({"model": "new"}))
        .await
        .json();
    assert_eq!(
        gateway
            .post(CHAT, json!({"model": "new", "messages": user("a")}))
            .await
            .backend(),
        "a"
    );

    let arguments = format!(
        "--gateway {} --model new --endpoint chat --file prompts --rounds 1 --warmup 0",
        gateway.url
    );
    assert_eq!(
        column(
            items(&Place::new().write("prompts", "a").bench("out", &arguments)["results"]),
            "backend"
        ),
        json!(["a"])
    );
}

/// A gateway before two llama.cpp simulators, whose client sends the key that is named `search`.
async fn with_a_named_key() -> (Server, [Server; 2]) {
    let engines = [(); 2].map(|()| sim("--dialect llama.cpp --model /a.gguf"));
    let mut config = "api_keys = [{ key = 'hidden', name = 'search' }]\n".to_owned();
    for (name, engine) in ["a", "b"].iter().zip(&engines) {
        config += &(probed(name, engine) + "model = 'm'\n");
    }
    let mut gateway = up(&config, 2).await;

    let mut headers = reqwest::header::HeaderMap::new();
    headers.insert("authorization", "Bearer hidden".parse().unwrap());
    let client = reqwest::Client::builder()
        .no_proxy()
        .default_headers(headers);
    gateway.client = client.build().unwrap();
    (gateway, engines)
}

#[tokio::test]
async fn the_other_routes_are_carried_timed_and_counted_by_the_keys_name() {
    let (gateway, engines) = with_a_named_key().await;

    let body = json!({"messages": user("a b")});
    let counted = gateway.post("/v1/messages/count_tokens", body).await;
    assert_eq!(counted.json(), json!({"input_tokens": 7}));

    let body = json!({"query": "a", "documents": ["b"]});
    assert_eq!(gateway.post("/rerank", body).await.json()["model"], "m");

    let body = json!({"prompt": "a", "stream": true});
    let native = gateway.post("/completion", body).await.text;
    assert!(native.contains("\"stop\":true"), "{native}");
    assert!(!native.contains("gguf"), "{native}");

    let form = |model: &str| {
        format!("--x\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\n{model}\r\n--x--\r\n")
    };
    let upload = gateway
        .client
        .post(format!("{}/v1/audio/transcriptions", gateway.url))
        .header("content-type", "multipart/form-data; boundary=x");
    let heard = Reply::of(upload.body(form("m"))).await;
    assert_eq!(heard.text, form("/a.gguf"));
    assert_eq!(
        heard.header("content-type"),
        Some("text/plain; charset=utf-8")
    );

    let made = gateway
        .pinned("b", "/v1/responses", json!({"input": "a"}))
        .await;
    let held_by_the_other = format!("resp_{}", engines[0].process.child.id());
    for id in [made.json()["id"].as_str().unwrap(), &held_by_the_other] {
        let stored = gateway.get(&format!("/v1/responses/{id}")).await;
        assert_eq!(stored.json()["status"], "completed");
    }

    let refused = gateway.post("/v1/messages", json!({"model": "x"})).await;
    let refusal: Value = serde_json::from_str(&refused.text).unwrap();
    assert_eq!(refusal["type"], "error");
    assert_eq!(refusal["error"]["type"], "not_found_error");
    assert!(gateway.get("/").await.text.contains("<title>Paceline"));

    let records = gateway.records(7).await;
    assert_eq!(records[2]["key"], "search");
    assert_eq!(records[2]["endpoint"], "/completion");
    assert_eq!(records[2]["output_tokens"], 1);

    let labels = ["key=\"search\"", "/v1/rerank", "prompt"];
    assert_eq!(
        gateway.metric("paceline_key_tokens_total", &labels).await,
        2.0
    );
    assert!(!gateway.place.read("log.jsonl").contains("hidden"));
}

#[tokio::test]
async fn a_hosted_api_gets_its_headers_the_clients_own_limit_and_none_of_the_fields_that_it_refuses()
 {
    let engine = sim("--refuses ignore_eos,top_p,max_tokens");
    let place = Place::new();
    let config = format!(
        "[backends.a]\nengine = 'openai'\nprompts = 'chat'\napi_base = '{}/v1?api-version=1'\nheaders = {{ x-team = 'a', api-key = {{ env = 'UPSTREAM_KEY' }} }}",
        engine.url
    );
    gateway(&config)
        .post(
            CHAT,
            json!({"messages": user("a"), "max_completion_tokens": 2}),
        )
        .await
        .json();

    let headers = engine.state().await["headers"].take();
    assert_eq!(
        [&headers["x-team"], &headers["api-key"]],
        ["a", "upstream-secret"]
    );

    let summary = place
        .write("c.toml", config)
        .write("prompts", "a\nb")
        .bench(
            "out",
            "-c c.toml --endpoint chat --file prompts --rounds 1 --warmup 0",
        );
    assert_eq!(summary["results"][0]["failed"], 0);
    assert_eq!(warnings_on_work(&summary), vec!["refused-fields"]);
    assert!(!place.read("out/run.json").contains("secret"));
}
