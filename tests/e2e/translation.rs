//! Messages and Responses on an engine that has only chat. `scripts/measure/structure.py` has real clients.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::*;
use crate::scripted::scripted;

/// It reasons, says a word, and calls a tool. Returns the gateway, and the last chat that the engine got.
fn chat_only() -> (Server, Arc<Mutex<Value>>) {
    let last = Arc::<Mutex<Value>>::default();
    let seen = last.clone();
    let engine = scripted(move |asked| {
        if !asked.head.starts_with("POST /v1/chat/completions") {
            return asked.answer(404, json!({"detail": "Not Found"}));
        }
        *seen.lock().unwrap() = serde_json::from_str(&asked.body).unwrap();
        asked.begin(200, "text/event-stream", None);
        let call = |more: Value| json!({"tool_calls": [more]});
        let deltas = [
            json!({"reasoning_content": "Hm."}),
            json!({"content": "Let"}),
            json!({"content": " me"}),
            json!({"content": " see."}),
            call(
                json!({"index": 0, "id": "c2", "function": {"name": "read", "arguments": "{\"path\":"}}),
            ),
            call(json!({"index": 0, "function": {"arguments": "\"b\"}"}})),
        ];
        for delta in deltas {
            asked.write(format!(
                "data: {}\n\n",
                json!({"choices": [{"delta": delta}]})
            ));
        }
        let usage = json!({"prompt_tokens": 30, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 20}});
        let end =
            json!({"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": usage});
        asked.write(format!("data: {end}\n\ndata: [DONE]\n\n"));
    });
    (gateway(&backend("a", &engine)), last)
}

fn assert_is_the_chat(chat: &Value) {
    let call = json!({"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{\"path\":\"a\"}"}});
    let expected = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Read a."},
        {"role": "assistant", "content": "Yes.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "see b"},
    ]);
    assert_eq!(chat["messages"], expected);
    assert_eq!(
        chat["tools"],
        json!([{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}])
    );
    assert_eq!(chat["tool_choice"], "required");
    assert_eq!(chat["max_tokens"], 50);
}

fn events(stream: &Reply) -> Vec<Value> {
    let data = stream
        .text
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    data.map(|event| serde_json::from_str(event).unwrap())
        .collect()
}

#[tokio::test]
async fn messages_with_tools_become_a_chat_and_its_reply_comes_back() {
    let (gateway, chat) = chat_only();
    let mut body = json!({
        "system": [{"type": "text", "text": "Be brief."}], "max_tokens": 50, "tool_choice": {"type": "any"},
        "tools": [{"name": "read", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": "Read a."},
            {"role": "assistant", "content": [
                {"type": "text", "text": "Yes."},
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "see b"}]},
        ],
    });
    let whole = gateway.post("/v1/messages", body.clone()).await;
    assert_eq!(whole.header("x-paceline-translated"), Some("chat"));
    assert_is_the_chat(&chat.lock().unwrap());
    let content = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Let me see."},
        {"type": "tool_use", "id": "c2", "name": "read", "input": {"path": "b"}},
    ]);
    assert_eq!(whole.json()["content"], content);
    assert_eq!(whole.json()["stop_reason"], "tool_use");
    assert_eq!(
        whole.json()["usage"],
        json!({"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 6})
    );

    body["stream"] = true.into();
    let events = events(&gateway.post("/v1/messages", body).await);
    assert_eq!(
        column(&events, "index"),
        json!([null, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 2, null, null])
    );
    assert_eq!(
        events[7]["delta"],
        json!({"type": "text_delta", "text": " see."})
    );
    assert_eq!(events[14]["type"], "message_stop");

    let outcomes = column(&gateway.records(3).await, "outcome");
    assert_eq!(
        outcomes,
        json!(["error", "ok", "ok"]),
        "the route is tried once"
    );
}

#[tokio::test]
async fn responses_likewise_and_what_a_chat_cannot_carry_is_refused_by_name() {
    let (gateway, chat) = chat_only();
    let mut body = json!({
        "instructions": "Be brief.", "max_output_tokens": 50, "tool_choice": "required",
        "tools": [{"type": "function", "name": "read", "parameters": {"type": "object"}}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Read a."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{\"path\":\"a\"}"},
            {"type": "function_call_output", "call_id": "c1", "output": "see b"},
        ],
    });
    let whole = gateway.post("/v1/responses", body.clone()).await.json();
    assert_is_the_chat(&chat.lock().unwrap());
    assert_eq!(
        column(items(&whole["output"]), "type"),
        json!(["reasoning", "message", "function_call"])
    );
    assert_eq!(whole["output"][1]["content"][0]["text"], "Let me see.");
    assert_eq!(whole["output"][2]["arguments"], "{\"path\":\"b\"}");
    assert_eq!(whole["usage"]["total_tokens"], 36);

    body["stream"] = true.into();
    let events = events(&gateway.post("/v1/responses", body).await);
    assert_eq!(
        column(&events, "sequence_number"),
        json!((0..events.len()).collect::<Vec<_>>())
    );
    assert_eq!(
        events.last().unwrap()["response"]["output"][2]["call_id"],
        "c2"
    );

    for (more, name) in [
        (
            json!({"input": "a", "previous_response_id": "resp_1"}),
            "`previous_response_id`",
        ),
        (
            json!({"input": "a", "tools": [{"type": "web_search"}]}),
            "`web_search`",
        ),
        (
            json!({"input": [{"type": "item_reference", "id": "x"}]}),
            "`item_reference`",
        ),
    ] {
        gateway
            .post("/v1/responses", more)
            .await
            .assert_error(400, &[name]);
    }
}
