//! Each limit, and its refusal.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::*;

/// Sends raw bytes, and reads until the gateway closes the connection.
fn exchange(gateway: &Server, parts: &[&[u8]]) -> String {
    let mut socket = TcpStream::connect(gateway.address()).unwrap();
    socket
        .set_read_timeout(Some(std::time::Duration::from_secs(30)))
        .unwrap();
    for part in parts {
        socket.write_all(part).unwrap();
    }
    std::io::read_to_string(socket.take(1 << 20)).unwrap()
}

const POST: &[u8] = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n";

#[tokio::test]
async fn a_body_past_32_mib_is_refused_declared_or_chunked() {
    let gateway = gateway(&backend("a", &unused_address()));
    assert!(
        exchange(&gateway, &[POST, b"content-length: 33554433\r\n\r\n"])
            .starts_with("HTTP/1.1 413")
    );

    let chunk = [b"100000\r\n", &vec![b' '; 1 << 20][..], b"\r\n"].concat();
    assert!(
        exchange(
            &gateway,
            &[
                POST,
                b"transfer-encoding: chunked\r\n\r\n",
                &chunk.repeat(34)
            ]
        )
        .starts_with("HTTP/1.1 413")
    );
    gateway
        .until_metric("paceline_buffered_bytes", &[], 0.0)
        .await;
}

#[test]
fn a_client_that_dawdles_or_babbles_is_cut_off() {
    let gateway = gateway(&format!(
        "[timeouts]\nheaders = '300ms'\nbody = '300ms'\n{}",
        backend("a", &unused_address())
    ));
    assert_eq!(exchange(&gateway, &[POST]), "");
    assert!(
        exchange(&gateway, &[POST, b"content-length: 10\r\n\r\n{"]).starts_with("HTTP/1.1 408")
    );
    assert!(exchange(&gateway, &[b"\x16\x03 what\r\n\r\n"]).starts_with("HTTP/1.1 400"));
}

#[test]
fn http_1_0_and_expect_continue_are_understood() {
    let engine = sim("");
    let gateway = gateway(&backend("a", &engine.url));
    let body = br#"{"prompt":"a","stream":true}"#;
    let old = exchange(
        &gateway,
        &[
            b"POST /v1/completions HTTP/1.0\r\ncontent-length: 28\r\n\r\n",
            body,
        ],
    );

    assert!(old.ends_with("data: [DONE]\n\n"), "{old}");
    assert!(!old.contains("chunked"), "{old}");
    let polite = exchange(
        &gateway,
        &[
            POST,
            b"expect: 100-continue\r\nconnection: close\r\ncontent-length: 28\r\n\r\n",
            body,
        ],
    );
    assert!(polite.starts_with("HTTP/1.1 100"), "{polite}");
    assert!(polite.contains("[DONE]"), "{polite}");
}

#[tokio::test]
async fn configured_limits_hold_on_requests_and_on_replies() {
    let engine = sim("");
    let limits = "[limits]\nprompts = 2\nchoices = 3\njson_depth = 3\nevent_bytes = 1000\nreply_bytes = 2000\nbuffered_bytes = 50000";
    let gateway = gateway(&format!("{limits}\n{}", backend("a", &engine.url)));
    for (body, status, cause) in [
        (
            json!({"prompt": ["a", "b", "c"]}),
            400,
            "limit of 2 prompts",
        ),
        (json!({"prompt": ["a", "b"], "n": 2}), 400, "the limit is 3"),
        (json!({"prompt": "a", "x": [[[]]]}), 400, "deeper than 3"),
        (
            json!({"prompt": "a", "max_tokens": 1000}),
            502,
            "limit of 2000 bytes",
        ),
        (
            json!({"prompt": "!always-stream", "max_tokens": 1000}),
            502,
            "limit of 2000 bytes",
        ),
        (
            json!({"prompt": "a ".repeat(600), "echo": true, "logprobs": 1, "stream": true}),
            502,
            "limit of 1000 bytes",
        ),
    ] {
        gateway
            .post(COMPLETIONS, body)
            .await
            .assert_error(status, &[cause]);
    }

    let large = format!("!stall {}", "a".repeat(30_000));
    let holder = gateway.open_stream(&large, 9).await;
    Reply::read(gateway.open_stream(&large, 1).await)
        .await
        .assert_error(429, &["50000 buffered bytes"]);
    drop(holder);
    gateway
        .until_metric("paceline_buffered_bytes", &[], 0.0)
        .await;
    assert_eq!(gateway.open_stream(&large, 1).await.status(), 200);
}
