//! What is refused, and what goes upstream.

use serde_json::json;

use super::*;

fn bodies(body: &str, engine: Engine) -> Vec<Value> {
    let endpoint = if body.contains("messages") {
        Endpoint::Chat
    } else {
        Endpoint::Completions
    };
    let plan = plan(&parse(endpoint, body).unwrap(), engine).unwrap();
    (0..plan.call_count())
        .map(|number| json_of(plan.call(number).body))
        .collect()
}

#[test]
fn bad_input_names_its_cause_and_position() {
    let too_many = json!({"prompt": vec!["a"; 2049]}).to_string();
    let too_deep = format!(
        r#"{{"prompt": "a", "x": {}{}}}"#,
        "[".repeat(128),
        "]".repeat(128)
    );
    for (body, cause) in [
        (
            r#"{"prompt": "a""#,
            "not a valid JSON object: EOF while parsing an object at line 1 column 14",
        ),
        ("[]", "not a valid JSON object"),
        ("{}", "`prompt` is required"),
        (r#"{"prompt": []}"#, "`prompt` is empty"),
        (r#"{"prompt": [[1], [ ]]}"#, "`prompt[1]` is empty"),
        (
            r#"{"prompt": [504, "hi", 282]}"#,
            "mixed array: `prompt[1]`",
        ),
        (r#"{"prompt": ["a", "b", [1]]}"#, "mixed array: `prompt[2]`"),
        (r#"{"prompt": [1, -5]}"#, "-5 at `prompt[1]` is negative"),
        (
            r#"{"prompt": [[1], [2, 3, 4.5]]}"#,
            "4.5 at `prompt[1][2]` is fractional",
        ),
        (
            r#"{"prompt": [99999999999]}"#,
            "at `prompt[0]` is outside the vocabulary",
        ),
        (r#"{"prompt": 5}"#, "must be a string, strings, token ids"),
        (r#"{"prompt": "a", "n": 0}"#, "`n` must be a whole number"),
        (
            r#"{"prompt": "a", "max_tokens": -1}"#,
            "`max_tokens` must be",
        ),
        (
            r#"{"prompt": ["a", "b"], "n": 2049}"#,
            "4098 choices; the limit is 4096",
        ),
        (
            &format!(r#"{{{}"prompt": "a"}}"#, r#""a": 1,"#.repeat(1024)),
            "more than 1024 members",
        ),
        (&too_many, "limit of 2048 prompts"),
        (&too_deep, "deeper than 128"),
    ] {
        let error = parse(Endpoint::Completions, body).unwrap_err();
        assert!(error.status == 400, "{body:.80}: {error}");
        assert!(error.message.contains(cause), "{body:.80}: {error}");
    }
}

#[test]
fn the_limits_themselves_are_allowed() {
    let deep = format!(
        r#"{{"prompt": "{}", "x": {}{}}}"#,
        r#"\"[{"#.repeat(200),
        "[".repeat(127),
        "]".repeat(127)
    );
    assert_eq!(parse(Endpoint::Completions, &deep).unwrap().choices(), 1);
    assert_eq!(
        parse(
            Endpoint::Completions,
            &json!({"prompt": vec!["a"; 2048], "n": 2}).to_string()
        )
        .unwrap()
        .choices(),
        4096
    );
}

#[test]
fn unknown_fields_and_big_integers_arrive_as_they_were_written() {
    let extras = r#""seed":123456789012345678901234567890,"top_k":1e2,"x\"y":{"a": [1.10, null]}"#;
    let request = parse(
        Endpoint::Completions,
        &format!(r#"{{"prompt":[7],{extras}}}"#),
    )
    .unwrap();
    let body = plan(&request, Engine::Vllm).unwrap().call(0).body;
    assert_eq!(
        body,
        format!(r#"{{{extras},"model":"up","max_tokens":16,"prompt":[7]}}"#)
    );
}

#[test]
fn a_repeated_key_cannot_smuggle_a_prompt_past_the_checks() {
    let request = parse(
        Endpoint::Completions,
        r#"{"prompt": [999999], "pr\u006fmpt": [1]}"#,
    )
    .unwrap();
    assert_eq!(
        plan(&request, Engine::Sglang).unwrap().call(0).body,
        r#"{"model":"up","max_tokens":16,"prompt":[1]}"#
    );
}

#[test]
fn samples_are_expanded_with_distinct_seeds_only_where_the_engine_lacks_them() {
    let seeds = |body| {
        bodies(body, Engine::LlamaCpp)
            .iter()
            .map(|body| body["seed"].as_i64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        seeds(r#"{"prompt": ["a", "b"], "n": 2, "seed": 5}"#),
        [5, 6, 5, 6]
    );
    assert_eq!(seeds(r#"{"prompt": "a", "n": 2, "seed": -1}"#), [100, 101]);
    assert_eq!(
        seeds(r#"{"prompt": "a", "n": 2, "seed": 9223372036854775807}"#),
        [i64::MAX, i64::MAX - 1]
    );
    assert_eq!(
        bodies(r#"{"prompt": "a", "n": 2}"#, Engine::Vllm),
        [json!({"model": "up", "n": 2, "max_tokens": 16, "prompt": "a"})]
    );
}

#[test]
fn defaults_fill_only_what_the_client_left_out() {
    let defaults =
        Object::parse(r#"{"temperature": 0.2, "top_k": 5, "max_completion_tokens": 99}"#).unwrap();
    let fields =
        Object::parse(r#"{"messages": [{}], "top_k": 1, "temperature": null, "max_tokens": 3}"#)
            .unwrap();
    let request =
        Request::new(Endpoint::Chat, fields, &defaults, &RequestLimits::default()).unwrap();
    assert_eq!(request.max_tokens, Some(3));
    assert_eq!(request.fields.raw("top_k"), Some("1"));
    assert_eq!(request.fields.raw("temperature"), Some("0.2"));
}

#[test]
fn ollama_gets_a_raw_prompt_and_a_chat_only_engine_a_message() {
    let options = json!({"num_predict": 16, "temperature": 0, "stop": ["x"], "top_p": 1, "repeat_penalty": 1});
    let raw = json!({"model": "up", "stream": false, "prompt": "a", "options": options, "think": false, "raw": true, "truncate": false});
    assert_eq!(
        bodies(
            r#"{"prompt": "a", "temperature": 0, "stop": "x"}"#,
            Engine::Ollama
        ),
        [raw]
    );
    assert_eq!(
        bodies(r#"{"prompt": "a"}"#, Engine::AiToolkit)[0]["messages"],
        json!([{"role": "user", "content": "a"}])
    );
}

#[test]
fn what_an_engine_would_ignore_is_refused_by_name() {
    for (engine, body, feature) in [
        (
            Engine::Ollama,
            r#"{"prompt": "a", "ignore_eos": true}"#,
            "ignore_eos",
        ),
        (
            Engine::LlamaCpp,
            r#"{"prompt": "a", "echo": true, "logprobs": 0}"#,
            "prompt logprobs",
        ),
        (
            Engine::LlamaCpp,
            r#"{"prompt": "a", "max_tokens": 0}"#,
            "max_tokens: 0",
        ),
        (
            Engine::AiToolkit,
            r#"{"prompt": "a", "logprobs": 0}"#,
            "logprobs",
        ),
    ] {
        let error = plan(&parse(Endpoint::Completions, body).unwrap(), engine).unwrap_err();
        assert!(error.status == 400, "{error}");
        assert!(error.message.contains("backend `b`"), "{error}");
        assert!(error.message.contains(feature), "{error}");
    }
}

#[test]
fn metadata_holds_only_strings_as_openais_clients_expect() {
    let body = br#"{"choices": [{"message": {"content": "a"}}], "metadata": {"version": "1", "spans": [{"end":3}]}}"#;
    let request = parse(Endpoint::Chat, r#"{"messages": [{}]}"#).unwrap();
    let reply = json_of(answer(&request, Engine::Sglang, |_| (200, vec![body.to_vec()])).unwrap());
    assert_eq!(
        reply["metadata"],
        serde_json::json!({"version": "1", "spans": r#"[{"end":3}]"#})
    );
}
