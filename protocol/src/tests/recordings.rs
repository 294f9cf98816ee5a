//! Replies recorded from real engines. AI Toolkit's is a reconstruction from a bug report.

use serde_json::{Value, json};

use super::*;

const LLAMA: &str = include_str!("../../recordings/llama.cpp-b9222.json");
const OLD_LLAMA: &str = include_str!("../../recordings/llama.cpp-b5649.json");
const VLLM: &str = include_str!("../../recordings/vllm-0.32.json");
const SGLANG: &str = include_str!("../../recordings/sglang-1.0.1.json");
const OLLAMA: &str = include_str!("../../recordings/ollama-0.24.json");
const AI_TOOLKIT: &str = include_str!("../../recordings/ai-toolkit-reconstructed.json");

/// Gives a recorded reply to the recorded request, changed by `changes`.
fn replay(recording: &str, case: &str, changes: Value) -> Result<String, ApiError> {
    let mut case = json_of(recording)[case].take();
    case["request"]
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    let request = parse(
        Endpoint::from_path(case["path"].as_str().unwrap()).unwrap(),
        &case["request"].to_string(),
    )?;
    answer(&request, Engine::Openai, |_| {
        (
            case["status"].as_u64().unwrap() as u16,
            vec![case["body"].as_str().unwrap().into()],
        )
    })
}

#[test]
fn every_engines_stream_comes_out_the_same_way() {
    for (recording, case, text, tokens) in [
        (LLAMA, "stream", " Paris. Paris", Some((5, 3))),
        (LLAMA, "chat-stream", "Hello! How", Some((31, 3))),
        (OLD_LLAMA, "stream", " Paris. Paris", Some((5, 3))),
        (OLD_LLAMA, "chat-stream", "I'm glad", Some((10, 3))),
        (VLLM, "stream", " Paris. Paris", Some((5, 3))),
        (VLLM, "chat-stream", "Hello! How", Some((31, 3))),
        (SGLANG, "stream", " Paris. Paris", Some((5, 3))),
        (SGLANG, "chat-stream", "Hello! How", Some((31, 3))),
        (OLLAMA, "stream", "Paris, the", Some((14, 3))),
        (OLLAMA, "chat-stream", "I'm glad", Some((10, 3))),
        (
            AI_TOOLKIT,
            "chat-stream",
            " Good morning! What do you need?",
            None,
        ),
    ] {
        let replayed = |changes| replay(recording, case, changes).unwrap();
        let mut seen = chunks(&replayed(
            json!({"stream_options": {"include_usage": true}}),
        ));
        for chunk in &seen {
            assert_eq!(chunk["id"], seen[0]["id"]);
            assert_eq!(chunk["model"], "mine");
            assert!(chunk["object"].is_string());
        }

        if let Some((prompt, output)) = tokens {
            let last = seen.pop().unwrap();
            assert_eq!(last["choices"], json!([]));
            assert_eq!(last["usage"]["prompt_tokens"], prompt);
            assert_eq!(last["usage"]["completion_tokens"], output);
        }
        assert!(seen.iter().all(|chunk| chunk.get("usage").is_none()));
        assert_is_one_choice(&seen, text, case == "chat-stream");

        let without_usage = chunks(&replayed(json!({"stream_options": null})));
        assert_eq!(without_usage, seen);

        let whole = json_of(replayed(json!({"stream": false})));
        let choice = &whole["choices"][0];
        assert_eq!(
            choice.get("text").unwrap_or(&choice["message"]["content"]),
            text
        );
    }
}

fn assert_is_one_choice(chunks: &[Value], text: &str, is_chat: bool) {
    let mut joined = String::new();
    let mut roles = 0;
    let mut finish_reasons = 0;
    for choice in chunks.iter().map(|chunk| &chunk["choices"][0]) {
        assert_eq!(choice["index"], 0);
        assert!(choice.get("message").is_none());

        let piece = choice.get("text").unwrap_or(&choice["delta"]["content"]);
        joined += piece.as_str().unwrap_or_default();
        roles += usize::from(choice["delta"]["role"].is_string());
        finish_reasons += usize::from(choice["finish_reason"].is_string());
    }

    assert_eq!(joined, text);
    assert_eq!(roles, usize::from(is_chat));
    assert_eq!(finish_reasons, 1);
}

#[test]
fn ai_toolkits_whole_reply_loses_its_duplicate_delta() {
    let reply = json_of(replay(AI_TOOLKIT, "chat", json!({})).unwrap());
    let message = json!({"role": "assistant", "content": " Good morning! What do you need?"});
    assert_eq!(
        reply["choices"],
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}])
    );
    assert_eq!(reply["object"], "chat.completion");
    assert_eq!(reply["prompt_filter_results"], json!([]));
}

#[test]
fn completions_logprobs_have_the_legacy_shape_and_real_offsets() {
    let logprobs = |recording, changes| {
        json_of(replay(recording, "echo-logprobs", changes).unwrap())["choices"][0]["logprobs"]
            .take()
    };
    let llama = logprobs(LLAMA, json!({"echo": false}));
    assert_eq!(llama["tokens"], json!([",", " where", " the"]));
    assert_eq!(llama["text_offset"], json!([0, 1, 7]));
    assert_eq!(llama["token_logprobs"][0], -1.8059000968933105);
    assert_eq!(llama["top_logprobs"][0], json!({",": -1.8059000968933105}));
    assert_eq!(
        logprobs(SGLANG, json!({}))["text_offset"],
        json!([0, 5, 11, 12, 16])
    );
    assert_eq!(
        logprobs(VLLM, json!({}))["text_offset"],
        json!([0, 5, 11, 12, 14])
    );
}

#[test]
fn an_unknown_server_that_skips_the_prompts_logprobs_is_caught() {
    for recording in [LLAMA, OLLAMA] {
        let error = replay(recording, "echo-logprobs", json!({})).unwrap_err();
        assert_eq!(error.status, 400);
        assert_eq!(error.code.as_str(), "unsupported_feature");
    }
}

#[test]
fn each_engines_error_keeps_its_message_in_one_envelope() {
    for (recording, case, status, message) in [
        (LLAMA, "too-long", 400, "request (9001 tokens) exceeds"),
        (OLD_LLAMA, "tokens", 400, "prompt must be a string"),
        (
            VLLM,
            "unknown-model",
            404,
            "The model `nope` does not exist",
        ),
        (SGLANG, "too-long", 400, "Input length (9001 tokens)"),
    ] {
        let error = replay(recording, case, json!({})).unwrap_err();
        let body = json_of(error.to_json());
        assert_eq!(error.status, status);
        assert!(
            body["error"]["message"]
                .as_str()
                .unwrap()
                .starts_with(message),
            "{body}"
        );
        assert!(body["error"]["code"].is_string());
        assert!(body["error"]["type"] == "invalid_request_error");
    }
}
