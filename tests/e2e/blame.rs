//! Nothing that one client does ejects or starves an engine, and a frozen one is found.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::scripted::scripted;

async fn by_turns(first: &str, second: &str) -> Server {
    let backends = backend("a", first) + &backend("b", second);
    let gateway = gateway(&format!("models.sim.policy = 'round-robin'\n{backends}"));
    gateway.until_metric("paceline_backend_up", &[], 2.0).await;
    gateway
}

async fn share_of_a(gateway: &Server) -> usize {
    let mut count = 0;
    for _ in 0..20 {
        count += usize::from(gateway.post(COMPLETIONS, hello()).await.backend() == "a");
    }
    count
}

fn endless(gateway: &Server) -> tokio::task::JoinHandle<bool> {
    let request = gateway.request(COMPLETIONS, &json!({"prompt": "!hang"}));
    let request = request.header("x-paceline-backend", "a");
    tokio::spawn(async { request.send().await.is_ok() })
}

#[tokio::test]
async fn long_whole_replies_do_not_starve_their_engine() {
    for held in [1, 4] {
        let engines = [sim(""), sim("")];
        let gateway = by_turns(&engines[0].url, &engines[1].url).await;
        let _held: Vec<_> = (0..held).map(|_| endless(&gateway)).collect();
        engines[0].until_running(held).await;
        gateway.pinned("b", COMPLETIONS, hello()).await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
        eventually("it has its share", async || {
            (share_of_a(&gateway).await == 10).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_or_sends_what_fails_ejects_nobody() {
    let engines = [sim(""), sim("")];
    let gateway = by_turns(&engines[0].url, &engines[1].url).await;
    let impatient = [0; 3].map(|_| endless(&gateway));
    engines[0].until_running(3).await;
    gateway.pinned("b", COMPLETIONS, hello()).await;
    tokio::time::sleep(Duration::from_millis(1300)).await;
    for client in impatient {
        client.abort();
    }
    gateway.records(4).await;

    for _ in 0..6 {
        let failed = gateway
            .post(COMPLETIONS, json!({"prompt": "!server-error"}))
            .await;
        assert_eq!(failed.status, 500);
    }
    eventually("it has its share", async || {
        (share_of_a(&gateway).await == 10).then_some(())
    })
    .await;
    assert!(
        !gateway.process.log().contains("ejected"),
        "{}",
        gateway.process.log()
    );
}

#[tokio::test]
async fn a_403_for_a_prompt_is_the_clients_and_one_for_the_key_is_ours() {
    let engine = scripted(|asked| {
        let why = if asked.body.contains("rude") {
            "against our content policy"
        } else {
            "Invalid API key"
        };
        asked.answer(403, json!({"error": {"message": why}}));
    });
    let gateway = by_turns(&engine, &engine).await;
    for _ in 0..6 {
        let refused = gateway.post(COMPLETIONS, json!({"prompt": "rude"})).await;
        refused.assert_error(403, &["content policy"]);
    }
    assert_eq!(
        column(&gateway.records(6).await, "retry"),
        json!(vec![(); 6])
    );
    assert_eq!(gateway.metric("paceline_backend_up", &[]).await, 2.0);

    let refused = gateway.post(COMPLETIONS, hello()).await;
    refused.assert_error(502, &["refused the API key"]);
}

#[tokio::test]
async fn a_frozen_engine_is_out_before_one_check_has_timed_out() {
    let engines = [sim(""), sim("")];
    let gateway = by_turns(&engines[0].url, &engines[1].url).await;
    engines[0].process.signal(Signal::STOP);
    gateway
        .until_logged("backend `a` is not available: it answers no check", 1)
        .await;
    assert_eq!(share_of_a(&gateway).await, 0);
    engines[0].process.signal(Signal::CONT);
    gateway.until_metric("paceline_backend_up", &[], 2.0).await;
}
