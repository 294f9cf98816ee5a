//! What an engine quotes, replies that are cut short or are not JSON, and odd engines.

use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::scripted;

const SECRETS: [&str; 3] = ["upstream-secret", "header-secret", "query-secret"];

fn quoting_all(status: u16) -> String {
    let url = scripted(move |asked| {
        let message = format!("cannot serve {} {}", asked.head, asked.body);
        asked.answer(status, json!({"error": {"message": message}}));
    });
    backend("a", &format!("{url}?sig=query-secret"))
        + "api_key_env = 'UPSTREAM_KEY'\nheaders = { x-team = 'header-secret' }"
}

#[tokio::test]
async fn no_secret_that_an_engine_quotes_reaches_a_client() {
    for status in [400, 429, 500] {
        let refused = gateway(&quoting_all(status))
            .post(COMPLETIONS, hello())
            .await;
        refused.assert_error(
            status,
            &[
                "?sig=[secret]",
                "Bearer [secret]",
                "x-team: [secret]",
                "hello",
            ],
        );
    }
}

#[test]
fn a_runs_folder_holds_no_secret_and_no_prompt_that_an_error_quoted() {
    let place = Place::new();
    place.write("c.toml", quoting_all(500));
    place.write("p.jsonl", r#"{"prompt": "the merger closes on Friday"}"#);
    let printed = place.run("bench -c c.toml --file p.jsonl --rounds 1 --out out", 1);
    assert!(place.read("out/report.html").contains("cannot serve"));

    let files = std::fs::read_dir(place.path("out")).unwrap().flatten();
    let files = files.filter(|file| file.path().is_file());
    let texts = files.map(|file| std::fs::read_to_string(file.path()).unwrap());
    for text in texts.chain([printed]) {
        for private in SECRETS.iter().chain(&["merger"]) {
            assert!(!text.contains(private), "{private} in {text:.3000}");
        }
    }
}

#[test]
fn a_query_in_a_url_is_sent_and_not_stored() {
    let engine = sim("");
    let place = Place::new();
    let flags = "--requests 1 --rounds 1 --warmup 0";
    place.bench(
        "out",
        &format!("--backend a={}?sig=query-secret {flags}", engine.url),
    );
    assert!(
        !(place.read("out/run.json") + &place.read("out/report.html")).contains("query-secret")
    );
    assert!(
        place
            .run("bench --resume out", 2)
            .contains("give the URL again")
    );
}

#[tokio::test]
async fn a_transcription_that_is_cut_short_is_a_failure() {
    for length in [Some(100), None] {
        let engine = scripted(move |asked| {
            asked.begin(200, "application/json", length);
            asked.write(r#"{"text": "It was"#);
        });
        let gateway = gateway(&backend("a", &engine));
        for path in ["/v1/audio/transcriptions", "/v1/audio/translations"] {
            gateway
                .post(path, json!({}))
                .await
                .assert_error(502, &["broke off"]);
        }
        assert_eq!(gateway.records(2).await[1]["outcome"], "truncated");
    }
}

#[tokio::test]
async fn sound_and_transcripts_go_on_as_they_come_and_a_cut_shows() {
    let delta = b"data: {\"type\":\"transcript.text.delta\"}\n\n";
    let done = b"data: {\"type\":\"transcript.text.done\"}\n\n";
    let cases: [(&str, &str, [&[u8]; 2]); 2] = [
        (
            "/v1/audio/speech",
            "audio/wav",
            [b"RIFF\xff\x00", b"\xfe\x80"],
        ),
        (
            "/v1/audio/transcriptions",
            "text/event-stream",
            [delta, done],
        ),
    ];
    for (path, content_type, pieces) in cases {
        let (go_on, told) = mpsc::channel();
        let told = Mutex::new(told);
        let engine = scripted(move |asked| {
            let is_sound = content_type.starts_with("audio");
            asked.begin(200, content_type, is_sound.then_some(pieces.concat().len()));
            asked.write(pieces[0]);
            if told.lock().unwrap().recv() == Ok(true) {
                asked.write(pieces[1]);
            }
        });
        let gateway = gateway(&backend("a", &engine));

        for is_whole in [true, false] {
            let mut reply = gateway
                .request(path, &json!({"input": "a"}))
                .send()
                .await
                .unwrap();
            assert_eq!(reply.headers()["content-type"], content_type);
            assert_eq!(reply.chunk().await.unwrap().unwrap(), pieces[0]);
            go_on.send(is_whole).unwrap();
            match reply.bytes().await {
                Ok(rest) if is_whole => assert_eq!(rest, pieces[1]),
                Ok(rest) => assert!(String::from_utf8_lossy(&rest).contains("truncated")),
                Err(_) => assert!(!is_whole),
            }
        }
        assert_eq!(
            column(&gateway.records(2).await, "outcome"),
            json!(["ok", "truncated"])
        );
    }
}

#[tokio::test]
async fn the_routes_beside_a_response_get_their_bodies() {
    let engine = scripted(|asked| {
        let body = asked.body.clone();
        asked.answer(200, body);
    });
    let gateway = gateway(&(backend("a", &engine) + "upstream_model = 'sim'"));
    for path in [
        "/v1/responses/input_tokens",
        "/v1/responses/compact",
        "/v1/audio/speech",
    ] {
        let body = json!({"input": "a", "model": "sim"});
        assert_eq!(
            gateway.post(path, body.clone()).await.json(),
            body,
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_tool_call_has_one_finish_reason_at_its_end() {
    for last in ["tool_calls", "stop"] {
        let engine = scripted(move |asked| {
            asked.begin(200, "text/event-stream", None);
            for (arguments, reason) in [("{", "stop"), ("\"a\":1", "stop"), ("}", last)] {
                let delta =
                    json!({"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]});
                asked.write(format!(
                    "data: {}\n\n",
                    json!({"choices": [{"delta": delta, "finish_reason": reason}]})
                ));
            }
            asked.write("data: [DONE]\n\n");
        });
        let gateway = gateway(&backend("a", &engine));
        let chunks = gateway
            .post(CHAT, json!({"messages": user("a"), "stream": true}))
            .await
            .chunks();
        let mut reasons: Vec<&Value> = chunks
            .iter()
            .map(|it| &it["choices"][0]["finish_reason"])
            .collect();
        assert_eq!(reasons.pop().unwrap(), last);
        assert!(
            reasons.len() >= 2 && reasons.iter().all(|reason| reason.is_null()),
            "{chunks:?}"
        );
    }
}

#[tokio::test]
async fn a_tokenize_route_that_is_something_else_costs_only_the_tokenizer() {
    let engine = scripted(|asked| {
        let choice = json!({"message": {"content": "a"}, "finish_reason": "stop"});
        asked.answer(200, json!({"choices": [choice]}));
    });
    let gateway = gateway(&backend("a", &engine).replace("openai", "vllm"));
    let reply = gateway.post(CHAT, json!({"messages": user("a")})).await;
    assert_eq!(reply.json()["choices"][0]["message"]["content"], "a");
}

#[tokio::test]
async fn the_batching_simulator_stalls_too() {
    let engine = sim("--step 1ms --stall-after 0s --stall-for 300ms");
    let began = std::time::Instant::now();
    engine.post(COMPLETIONS, hello()).await.json();
    assert!(began.elapsed().as_millis() >= 300);
}
