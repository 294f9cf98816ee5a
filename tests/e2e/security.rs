//! Keys, TLS, CORS, and what must not get through or be written down.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn keys_guard_every_route_but_health_and_ready() {
    let engine = sim("");
    let gateway = gateway(&format!(
        "api_keys = ['client-secret', {{ key = 'slow', requests_per_minute = 2 }}]\n{}",
        backend("a", &engine.url)
    ));
    for path in [
        "/v1/models",
        "/metrics",
        "/stats",
        "/ui",
        "/tokenize",
        COMPLETIONS,
        "/nowhere",
    ] {
        gateway.get(path).await.assert_error(401, &[]);
    }

    assert_eq!(gateway.get("/health").await.status, 200);
    assert_ne!(gateway.get("/ready").await.status, 401);
    let with_key =
        async |key: &str| Reply::of(gateway.request(COMPLETIONS, &hello()).bearer_auth(key)).await;
    let mut statuses = Vec::new();
    for key in ["client-secre", "", "slow", "slow", "slow", "client-secret"] {
        statuses.push(with_key(key).await.status);
    }
    assert_eq!(statuses, [401, 401, 200, 200, 429, 200]);
    assert!(
        (1..=30).contains(
            &with_key("slow")
                .await
                .header("retry-after")
                .unwrap()
                .parse::<u32>()
                .unwrap()
        )
    );
}

#[tokio::test]
async fn only_chosen_headers_go_upstream_and_no_secret_is_written_down() {
    let engine = sim("");
    let place = Place::new();
    let backends = format!(
        "{}{}api_key_env = 'UPSTREAM_KEY'\n{}forward_client_key = true",
        backend("bare", &engine.url),
        backend("keyed", &engine.url),
        backend("open", &engine.url)
    );
    place.write(
        "config.toml",
        format!("api_keys = ['client-secret']\nrequest_log = 'log.jsonl'\n{backends}"),
    );
    let mut command = place.command("serve -c config.toml --listen 127.0.0.1:0 --log-format json");
    command.env("RUST_LOG", "trace");
    let gateway = Server::from_command(place, command);
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for (name, expected) in [
        ("bare", Value::Null),
        ("keyed", json!("Bearer upstream-secret")),
        ("open", json!("Bearer client-secret")),
    ] {
        let request = gateway
            .request(COMPLETIONS, &json!({"prompt": "private-words"}))
            .bearer_auth("client-secret")
            .header("x-paceline-backend", name);
        let reply = Reply::of(
            request
                .header("x-request-id", "r-1")
                .header("traceparent", trace)
                .header("cookie", "c"),
        )
        .await;

        let seen = engine.state().await["headers"].take();
        assert_eq!(seen["authorization"], expected);
        assert_eq!(seen["cookie"], Value::Null);
        assert_eq!(seen["x-request-id"], "r-1");
        assert_eq!(seen["traceparent"], json!(trace));
        assert_eq!(reply.header("x-request-id"), Some("r-1"));
    }

    gateway.records(3).await;
    let log = gateway.process.log();
    assert!(
        log.lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );
    assert!(
        [log, gateway.place.read("log.jsonl")]
            .iter()
            .all(|text| !text.contains("-secret") && !text.contains("private-words"))
    );
}

#[tokio::test]
async fn an_engines_other_routes_stay_closed_and_requests_make_no_labels() {
    let engine = sim("");
    let gateway = gateway(&backend("a", &engine.url));
    for path in [
        "/sim/state",
        "/v1/../sim/state",
        "/v1/completions/x",
        "/flush_cache",
        "/api/generate",
    ] {
        gateway.post(path, hello()).await.assert_error(404, &[]);
    }

    gateway.get(COMPLETIONS).await.assert_error(405, &["POST"]);
    gateway
        .post(COMPLETIONS, json!({"model": "made-up", "prompt": "a"}))
        .await
        .assert_error(404, &[]);
    gateway
        .pinned("made-up", COMPLETIONS, hello())
        .await
        .assert_error(404, &[]);
    assert!(!gateway.get("/metrics").await.text.contains("made-up"));
    assert_eq!(engine.state().await["requests"], 0);
}

#[tokio::test]
async fn cors_is_off_until_an_origin_is_listed() {
    for (setting, origin, is_allowed) in [
        ("", "https://app.example", false),
        ("'https://app.example'", "https://app.example", true),
        ("'https://app.example'", "https://other.example", false),
    ] {
        let gateway = gateway(&format!(
            "api_keys = ['k']\ncors_origins = [{setting}]\n{}",
            backend("a", &unused_address())
        ));
        let reply = Reply::of(
            gateway
                .client
                .request(Method::OPTIONS, format!("{}{CHAT}", gateway.url))
                .header("origin", origin),
        )
        .await;

        assert_eq!(reply.status == 204, is_allowed);
        assert_eq!(
            reply.header("access-control-allow-origin"),
            is_allowed.then_some(origin)
        );
    }
}

#[tokio::test]
async fn tls_works_on_both_sides_and_is_verified() {
    let [identity, stranger] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    let engine = sim("");
    let place = Place::new();
    place
        .write("cert.pem", identity.cert.pem())
        .write("key.pem", identity.signing_key.serialize_pem());
    let inner = gateway_in(
        place,
        &format!(
            "[tls]\ncert = 'cert.pem'\nkey = 'key.pem'\n{}",
            backend("a", &engine.url)
        ),
    );

    let by_name = inner.url.replace("127.0.0.1", "localhost");
    assert!(by_name.starts_with("https://"));
    for (trusted, url, status) in [
        (&identity, &by_name, 200),
        (&stranger, &by_name, 502),
        (&identity, &inner.url, 502),
    ] {
        let place = Place::new();
        place.write("ca.pem", trusted.cert.pem());
        let outer = gateway_in(
            place,
            &format!("upstream_ca = 'ca.pem'\n{}", backend("a", url)),
        );
        assert_eq!(outer.post(COMPLETIONS, hello()).await.status, status);
    }

    // Probes and requests have separate TLS clients. After a reload nothing is probed, so this is the requests' own check.
    let place = Place::new();
    place.write("ca.pem", identity.cert.pem());
    let outer = gateway_in(
        place,
        &format!("upstream_ca = 'ca.pem'\n{}", backend("a", &by_name)),
    );
    assert_eq!(outer.post(COMPLETIONS, hello()).await.status, 200);

    outer.place.write("ca.pem", stranger.cert.pem());
    outer.process.signal(rustix::process::Signal::HUP);
    outer.until_logged("reloaded", 1).await;
    outer
        .post(COMPLETIONS, hello())
        .await
        .assert_error(502, &["cannot connect", "certificate"]);
}
