//! Datasets, agents, natural prompts, images and encoders, as the engine receives them.

use serde_json::{Value, json};

use crate::harness::*;

const ONCE: &str = "--rounds 1 --warmup 0";

/// The output's length and the body, for each row of a file in `tests/fixtures/datasets`.
async fn sent(name: &str) -> Vec<(Value, Value)> {
    let place = Place::new();
    let engine = sim("");
    let gateway = gateway(&format!(
        "capture = {{ path = 'seen.jsonl' }}\n[backends.a]\nurl = '{}'",
        engine.url
    ));
    place.write(
        name,
        std::fs::read(repository().join("tests/fixtures/datasets").join(name)).unwrap(),
    );
    place.bench(
        "out",
        &format!("--file {name} --gateway {} {ONCE}", gateway.url),
    );
    let lines = eventually("both are captured", async || {
        Some(gateway.place.lines_so_far("seen.jsonl")).filter(|lines| lines.len() == 2)
    })
    .await;
    let split = |mut line: Value| {
        let mut body = line["body"].take();
        let length = body["max_tokens"].take();
        let own = [
            "prompt", "messages", "input", "task_id", "solution", "answer", "output", "id",
        ];
        body.as_object_mut()
            .unwrap()
            .retain(|key, _| own.contains(&key.as_str()));
        (length, body)
    };
    lines.into_iter().map(split).collect()
}

#[tokio::test]
async fn public_layouts_are_read_as_their_makers_meant() {
    let questions = [
        "How many legs do three spiders have?",
        "A box holds 6 eggs, and I have 4 boxes.\nHow many eggs is that?",
    ];
    let prompts = |texts: [&str; 2]| texts.map(|text| json!({"prompt": text}));
    for (name, lengths, bodies) in [
        (
            "instruction-input-output.json",
            [2, 1],
            prompts(["Put these in order.\n\npear, apple", "Name one metal."]),
        ),
        (
            "prompt-with-other-columns.jsonl",
            [4, 2],
            prompts(["def double(x):\n", "def negate(x):\n"]),
        ),
        (
            "messages-with-answers.jsonl",
            [1, 1],
            questions.map(|text| json!({"messages": user(text)})),
        ),
        ("question-answer.jsonl", [1, 1], prompts(questions)),
        ("question-answer.jsonl.gz", [1, 1], prompts(questions)),
        ("prompts.csv", [32, 32], prompts(questions)),
        ("prompts.parquet", [32, 32], prompts(questions)),
    ] {
        assert_eq!(
            sent(name).await,
            lengths
                .map(Value::from)
                .into_iter()
                .zip(bodies)
                .collect::<Vec<_>>(),
            "{name}"
        );
    }
}

#[test]
fn a_trace_in_seconds_and_small_blocks_keeps_its_span_and_its_sharing() {
    let place = Place::new();
    let engine = sim("--prefix-cache");
    let trace = repository().join("tests/fixtures/datasets/seconds-and-16-token-blocks.jsonl");
    place.write("trace.jsonl", std::fs::read(trace).unwrap());
    let arguments = format!(
        "--file trace.jsonl --replay 1 --backend a={} {ONCE}",
        engine.url
    );
    let plan = place.run(&format!("bench --dry-run {arguments}"), 0);
    assert!(
        [
            "1.500 s from first to last",
            "9.4% of",
            "blocks of 16 tokens"
        ]
        .iter()
        .all(|phrase| plan.contains(phrase)),
        "{plan}"
    );

    place.bench("out", &arguments);
    let records = place.lines("out/requests.jsonl");
    assert_eq!(column(&records, "cached_tokens"), json!([0, 16, 16, 16]));
    let started =
        |record: &Value| humantime::parse_rfc3339(record["started_at"].as_str().unwrap()).unwrap();
    assert_eq!(
        started(&records[3])
            .duration_since(started(&records[0]))
            .unwrap()
            .as_millis(),
        1500
    );
}

#[tokio::test]
async fn an_agents_transcript_is_replayed_step_by_step() {
    let place = Place::new();
    let engine = sim("");
    let call =
        json!({"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "go"}, {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "a b c"}, {"role": "assistant", "content": "it is done"},
    ]);
    let tools = json!([{"type": "function", "function": {"name": "look"}}]);
    place.write(
        "agent.jsonl",
        json!({"id": 7, "messages": messages, "tools": tools.to_string()}).to_string(),
    );
    place.bench(
        "out",
        &format!("--file agent.jsonl --backend a={} {ONCE}", engine.url),
    );
    let records = place.lines("out/requests.jsonl");
    let last = engine.last_body().await;
    assert_eq!(column(&records, "turn"), json!([0, 1]));
    assert_eq!(column(&records, "output_tokens"), json!([1, 3]));
    assert_eq!(items(&last["messages"]), &items(&messages)[..3]);
    assert_eq!(last["tools"], tools);
}

#[tokio::test]
async fn a_capture_of_two_models_and_the_newer_apis_replays_through_a_gateway() {
    let small = sim("--model small");
    let large = sim("--model large");
    let config = format!(
        "capture = {{ path = 'seen.jsonl' }}\n[backends.a]\nurl = '{}'\n[backends.b]\nurl = '{}'",
        small.url, large.url
    );
    let gateway = gateway(&config);
    let place = Place::new();
    gateway
        .post(
            "/v1/messages",
            json!({"model": "small", "messages": user("hi"), "max_tokens": 3}),
        )
        .await
        .json();

    gateway
        .post(
            "/v1/responses",
            json!({"model": "large", "input": "hi", "max_output_tokens": 5}),
        )
        .await
        .json();
    eventually("both are captured", async || {
        (gateway.place.lines_so_far("seen.jsonl").len() == 2).then_some(())
    })
    .await;
    place.write("seen.jsonl", gateway.place.read("seen.jsonl"));
    place.bench(
        "out",
        &format!("--file seen.jsonl --gateway {} {ONCE}", gateway.url),
    );
    let records = place.lines("out/requests.jsonl");
    assert_eq!(column(&records, "model"), json!(["small", "large"]));
    assert_eq!(column(&records, "output_tokens"), json!([3, 5]));
}

#[tokio::test]
async fn corpus_prompts_are_exact_and_looping_outputs_under_speculation_are_warned_of() {
    let place = Place::new();
    let plain = sim("--dialect llama.cpp-old");
    let looping = sim("--fault loop");
    let backends = format!(
        "--backend a={} --backend b={} --positions 0",
        plain.url, looping.url
    );
    let summary = place.bench(
        "out",
        &format!("--corpus builtin --requests 4 --rounds 2 --warmup 0 {backends}"),
    );
    assert_eq!(column(items(&summary["results"]), "exact"), json!([8, 8]));
    assert_eq!(warnings_on_work(&summary), vec!["looping-output"]);

    let prompt = plain.last_body().await["prompt"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(prompt.contains(" the "), "{prompt}");
    assert!(prompt.contains(". "), "{prompt}");
}

#[tokio::test]
async fn each_request_has_pictures_of_its_own_and_a_file_may_name_local_ones() {
    let place = Place::new();
    let engine = sim("");
    let mut seen = Vec::new();
    for requests in [1, 2] {
        place.write(
            "p.toml",
            "seed = 1\n[workload]\nimages = { count = 2, width = 30, height = 20 }",
        );
        let summary = place.bench(
            &format!("{requests}"),
            &format!(
                "p.toml --requests {requests} --backend a={} {ONCE}",
                engine.url
            ),
        );

        assert_eq!(warnings_on_work(&summary), [""; 0]);
        seen.extend(
            items(&engine.last_body().await["messages"][0]["content"])[..2]
                .iter()
                .map(|part| part["image_url"]["url"].to_string()),
        );
    }

    assert!(
        seen.iter()
            .enumerate()
            .all(|(at, url)| url.contains("image/png;base64,iVBOR") && !seen[..at].contains(url))
    );

    place
        .write("cat.gif", "GIF89a")
        .write("rows.csv", "question,image\nWhat is it?,cat.gif");
    place.bench(
        "file",
        &format!("--file rows.csv --backend a={} {ONCE}", engine.url),
    );
    assert_eq!(
        engine.last_body().await["messages"][0]["content"][0]["image_url"]["url"],
        "data:image/gif;base64,R0lGODlh"
    );
}

#[test]
fn encoders_report_inputs_and_input_tokens_a_second() {
    let place = Place::new();
    let engine = sim("");
    for (endpoint, tokens_each) in [("embeddings", 10.0), ("rerank", 26.0)] {
        let arguments = format!(
            "--endpoint {endpoint} --batch-size 8 --prompt-tokens 10 --backend a={} {ONCE}",
            engine.url
        );
        let printed = place.run(&format!("bench --out {endpoint} {arguments}"), 0);
        assert!(printed.matches("inputs/s").count() == 2, "{printed}");
        assert!(printed.matches("input tokens/s").count() == 2, "{printed}");

        let figures = &place.json(&format!("{endpoint}/summary.json"))["results"][0];
        assert_near(
            &figures["inputs_per_s"],
            8.0 * number(&figures["requests_per_s"]),
            1e-3,
        );
        assert_near(
            &figures["prompt_tokens_per_s"],
            tokens_each * number(&figures["inputs_per_s"]),
            1e-3,
        );
    }
}
