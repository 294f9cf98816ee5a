//! Policies, health, retries, cancellation, queues and mirrors.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

fn pair(a: &Server, b: &Server, model_settings: &str) -> Server {
    gateway(&format!(
        "[models.sim]\n{model_settings}\n{}weight = 3\n{}",
        backend("b", &a.url),
        backend("a", &b.url)
    ))
}

async fn sequence(gateway: &Server, bodies: impl IntoIterator<Item = Value>) -> String {
    let mut names = String::new();
    for body in bodies {
        names += gateway
            .post(
                if body["messages"].is_null() {
                    COMPLETIONS
                } else {
                    CHAT
                },
                body,
            )
            .await
            .backend();
    }
    names
}

#[tokio::test]
async fn each_policy_spreads_requests_its_own_way() {
    let first = sim("");
    let second = sim("");
    let twenty = async |policy: &str| {
        sequence(
            &pair(&first, &second, &format!("policy = '{policy}'")),
            vec![hello(); 20],
        )
        .await
    };

    assert_eq!(twenty("Round-Robin").await, "ba".repeat(10));
    assert_eq!(twenty("failover").await, "b".repeat(20));
    assert_eq!(twenty("weighted").await.matches('b').count(), 15);

    let gateway = pair(&first, &second, "");
    let busy = gateway.open_stream("!stall", 9).await;
    assert!(
        !sequence(&gateway, vec![hello(); 6])
            .await
            .contains(busy.headers()["x-paceline-backend"].to_str().unwrap())
    );
}

#[tokio::test]
async fn a_shared_prefix_stays_on_one_backend_until_that_is_overloaded() {
    let first = sim("");
    let second = sim("");
    let gateway = pair(&first, &second, "policy = 'prefix'");
    let replica = pair(&second, &first, "policy = 'prefix'");
    let forms: [fn(u32, u32) -> Value; 3] = [
        |prefix, tail| json!({"prompt": format!("{} {tail}", format!("{prefix} ").repeat(100))}),
        |prefix, tail| json!({"prompt": ([vec![prefix; 40], vec![tail]].concat())}),
        |prefix, tail| json!({"messages": [{"role": "user", "content": prefix}, {"role": "assistant", "content": tail}]}),
    ];
    for form in forms {
        let homes = sequence(&gateway, (0..12).map(|prefix| form(prefix, 1))).await;
        assert!(homes.contains('a'), "{homes}");
        assert!(homes.contains('b'), "{homes}");
        assert_eq!(
            sequence(&replica, (0..12).map(|prefix| form(prefix, 2))).await,
            homes
        );
    }

    let mut streams = Vec::new();
    for _ in 0..8 {
        streams.push(gateway.open_stream("!stall", 9).await);
    }

    let spilled = |stream: &&reqwest::Response| {
        stream.headers()["x-paceline-backend"] != streams[0].headers()["x-paceline-backend"]
    };
    assert_eq!(streams.iter().position(|stream| spilled(&stream)), Some(5));
}

#[tokio::test]
async fn a_request_goes_to_the_backend_that_has_its_feature() {
    let ollama = sim("--dialect ollama --context 4096");
    let vllm = sim("--dialect vllm");
    let gateway = gateway(&format!(
        "[models.sim]\npolicy = 'failover'\n[backends.o]\nurl = '{}'\n[backends.v]\nurl = '{}'",
        ollama.url, vllm.url
    ));
    gateway.until_metric("paceline_backend_up", &[], 2.0).await;
    let bodies = [
        hello(),
        json!({"prompt": "a", "ignore_eos": true}),
        json!({"prompt": [1]}),
        json!({"prompt": "a ".repeat(5000)}),
    ];
    assert_eq!(sequence(&gateway, bodies).await, "ovvv");
}

#[tokio::test]
async fn a_failure_before_the_first_byte_is_retried_elsewhere_at_any_size() {
    let broken = sim("--fault server-error");
    let busy = sim("--fault busy");
    let good = sim("");
    let backends = [
        backend("dead", &unused_address()),
        backend("broken", &broken.url),
        backend("busy", &busy.url),
        backend("good", &good.url),
    ]
    .concat();

    let settings = "[models.sim]\npolicy = 'failover'\n[health]\nfailures = 100\n";
    let gateway = gateway(&format!("{settings}{backends}"));
    gateway.until_metric("paceline_backend_up", &[], 3.0).await;
    gateway
        .until_logged("backend `dead` is not available", 1)
        .await;
    let large = json!({"prompt": vec![12_345; 100_000], "max_tokens": 1});
    assert_eq!(gateway.post(COMPLETIONS, large).await.backend(), "good");

    let records = gateway.records(3).await;
    assert_eq!(
        column(&records, "backend"),
        json!(["broken", "busy", "good"])
    );
    assert_eq!(column(&records, "retry"), json!([null, 1, 2]));

    gateway
        .pinned("dead", COMPLETIONS, hello())
        .await
        .assert_error(502, &["backend `dead`", "refused"]);
    gateway
        .pinned("broken", COMPLETIONS, hello())
        .await
        .assert_error(500, &["simulated failure"]);
    let frugal = self::gateway(&format!("retries = 1\n{settings}{backends}"));
    frugal
        .until_logged("backend `dead` is not available", 1)
        .await;
    let refused = frugal.post(COMPLETIONS, hello()).await;
    assert_eq!(refused.status, 429);
    assert_eq!(refused.header("retry-after"), Some("7"));
    assert_eq!(good.state().await["requests"], 1);
}

#[tokio::test]
async fn a_retry_is_timed_from_its_own_start() {
    let failing = sim("--ttft 500ms --fault late-error");
    let good = sim("--ttft 20ms");
    let gateway = pair(&failing, &good, "policy = 'failover'");
    gateway.until_metric("paceline_backend_up", &[], 2.0).await;
    assert_eq!(
        Reply::read(gateway.open_stream("a", 1).await)
            .await
            .backend(),
        "a"
    );

    let retry = &gateway.records(2).await[1];
    let ttft = gateway
        .metric(
            "paceline_time_to_first_token_seconds_sum",
            &["backend=\"a\""],
        )
        .await;
    assert!((0.02..0.25).contains(&ttft), "{ttft}: {retry}");
    assert!(retry["queue_ms"].as_f64() >= Some(500.0), "{ttft}: {retry}");
}

#[tokio::test]
async fn a_failure_after_the_first_byte_is_never_retried() {
    let flaky = sim("--fault disconnect --itl 5ms");
    let good = sim("");
    let gateway = pair(&flaky, &good, "policy = 'failover'");
    assert!(
        Reply::read(gateway.open_stream("a", 9).await)
            .await
            .chunks()
            .last()
            .unwrap()["error"]
            .is_object()
    );
    assert_eq!(good.state().await["requests"], 0);
}

#[tokio::test]
async fn a_backend_may_start_late_die_and_come_back_as_another_engine() {
    let address = unused_address();
    let gateway = Server::start(
        Place::new(),
        &format!("serve --listen 127.0.0.1:0 --backend a={address}"),
    );
    assert_eq!(gateway.get("/health").await.status, 200);
    assert_eq!(gateway.get("/ready").await.status, 503);

    gateway
        .post(COMPLETIONS, hello())
        .await
        .assert_error(502, &["backend `a`"]);
    for (dialect, engine) in [("vllm", "vllm"), ("llama.cpp-old", "llama.cpp")] {
        let running = sim(&format!("--listen {address} --dialect {dialect}"));
        gateway.until_metric("paceline_backend_up", &[], 1.0).await;
        assert_eq!(
            gateway.get("/v1/models").await.json()["data"][0]["backends"][0]["engine"],
            engine
        );
        assert_eq!(
            gateway
                .post(COMPLETIONS, json!({"prompt": [1]}))
                .await
                .backend(),
            "a"
        );
        assert_eq!(gateway.get("/ready").await.status, 200);
        drop(running);
        gateway.until_metric("paceline_backend_up", &[], 0.0).await;
    }
}

#[tokio::test]
async fn health_checks_generate_nothing_and_failed_requests_eject() {
    let broken = sim("--fault server-error");
    let good = sim("");
    let gateway = gateway(&format!(
        "[health]\ninterval = '1h'\n[models.sim]\npolicy = 'failover'\n{}{}",
        backend("x", &broken.url),
        backend("y", &good.url)
    ));
    gateway.until_metric("paceline_backend_up", &[], 2.0).await;
    assert_eq!(sequence(&gateway, vec![hello(); 8]).await, "y".repeat(8));
    gateway.until_logged("ejected after 3", 1).await;
    assert_eq!(
        broken.state().await["requests"],
        4,
        "three, and the gateway's own"
    );
    assert_eq!(good.state().await["requests"], 8);
}

#[tokio::test]
async fn a_client_that_leaves_closes_all_its_upstream_requests() {
    let engine = sim("");
    let gateway = gateway(&format!("{}max_in_flight = 3", backend("a", &engine.url)));
    let mut recorded = 0;
    for (prompt, stream, calls) in [
        (json!("!hang"), true, 1),
        (json!("!stall"), true, 1),
        (json!("!hang"), false, 1),
        (json!(["!stall", "!hang", "!stall"]), true, 3),
    ] {
        let client = tokio::spawn(Reply::of(
            gateway.request(COMPLETIONS, &json!({"prompt": prompt, "stream": stream})),
        ));
        engine.until_running(calls).await;
        if calls == 3 {
            let queued = tokio::spawn(Reply::of(gateway.request(COMPLETIONS, &hello())));
            gateway
                .until_metric("paceline_requests_queued", &[], 1.0)
                .await;
            queued.abort();
            gateway
                .until_metric("paceline_requests_queued", &[], 0.0)
                .await;
            recorded += 1;
        }

        client.abort();
        engine.until_running(0).await;
        recorded += calls as usize;
        assert_eq!(
            column(&gateway.records(recorded).await, "outcome"),
            json!(vec!["cancelled"; recorded])
        );
    }

    gateway
        .until_metric("paceline_requests_in_flight", &[], 0.0)
        .await;
    gateway
        .until_metric("paceline_buffered_bytes", &[], 0.0)
        .await;
}

#[tokio::test]
async fn past_the_cap_requests_queue_and_past_the_queue_they_get_429() {
    let engine = sim("");
    let gateway = gateway(&format!(
        "[limits]\nqueue = 1\n{}max_in_flight = 1",
        backend("a", &engine.url)
    ));
    let holder = gateway.open_stream("!stall", 9).await;
    let waiting = tokio::spawn(Reply::of(
        gateway.request(COMPLETIONS, &json!({"prompt": vec!["a"; 5]})),
    ));
    gateway
        .until_metric("paceline_requests_queued", &[], 1.0)
        .await;
    let refused = gateway.post(COMPLETIONS, hello()).await;
    refused.assert_error(429, &["queue"]);
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert_eq!(engine.state().await["requests"], 1);
    drop(holder);
    assert_eq!(items(&waiting.await.unwrap().json()["choices"]).len(), 5);
}

#[tokio::test]
async fn a_slow_reader_holds_up_only_its_own_upstream() {
    let engine = sim("");
    let gateway = gateway(&format!(
        "[timeouts]\nclient_read = '1s'\n{}",
        backend("a", &engine.url)
    ));
    let _unread = gateway.open_stream("a", 100_000_000).await;
    assert_eq!(gateway.post(COMPLETIONS, hello()).await.backend(), "a");

    // It is cut off once the sockets are full, having drawn far less than it asked for.
    let slow = gateway
        .records(2)
        .await
        .into_iter()
        .find(|record| record["outcome"] == "cancelled")
        .unwrap();
    assert!(items(&slow["gaps_ms"]).len() < 500_000);
    engine.until_running(0).await;
}

#[tokio::test]
async fn a_mirror_gets_copies_and_never_touches_the_reply() {
    let live = sim("--ttft 2ms");
    let slow = sim("--ttft 150ms");
    let stuck = sim("--fault hang");
    let backends = [
        backend("slow", &slow.url),
        backend("stuck", &stuck.url),
        backend("dead", &unused_address()),
        backend("live", &live.url),
    ];

    let gateway = gateway(&format!(
        "[limits]\nmirrors_in_flight = 20\n[models.sim]\nmirror = ['slow', 'stuck', 'dead']\n{}",
        backends.concat()
    ));
    let mut body = json!({"prompt": "a b", "max_tokens": 3, "stream": true});
    for _ in 0..25 {
        assert_eq!(
            gateway.post(COMPLETIONS, body.clone()).await.backend(),
            "live"
        );
        tokio::time::sleep(Duration::from_millis(30)).await;
    }

    gateway
        .until_metric(
            "paceline_requests_total",
            &["slow", "traffic=\"mirror\""],
            25.0,
        )
        .await;
    assert_eq!(
        gateway
            .metric("paceline_mirror_dropped_total", &["stuck", "behind"])
            .await,
        5.0
    );

    body["prompt"] = "pinned".into();
    assert_eq!(
        gateway.pinned("live", COMPLETIONS, body).await.backend(),
        "live"
    );
    assert_eq!(slow.state().await["requests"], 25);

    gateway.records(51).await;
    gateway.place.run("report log.jsonl --out out", 0);
    let comparisons = gateway.place.json("out/summary.json")["comparisons"].take();
    let ttft = items(&comparisons)
        .iter()
        .find(|comparison| comparison["backend"] == "slow" && comparison["metric"] == "ttft_p50")
        .unwrap();
    assert_eq!(ttft["baseline"], "live");
    assert_eq!(ttft["verdict"], "worse");
}
