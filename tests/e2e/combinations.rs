//! Any endpoint, file, load and dialect ends in a run or in a clear refusal.

use rand::SeedableRng;
use rand::seq::IndexedRandom;

use crate::harness::*;

const ENDPOINTS: [&str; 4] = [
    "",
    "--endpoint completions",
    "--endpoint chat",
    "--endpoint embeddings",
];
const FILES: [(&str, &str); 9] = [
    ("", ""),
    ("one.txt", "a single prompt"),
    ("ids.jsonl", "[5, 6, 7]\n[8]"),
    (
        "chat.jsonl",
        r#"{"messages": [{"role": "user", "content": "hi"}], "timestamp": 0}"#,
    ),
    (
        "embed.jsonl",
        r#"{"url": "/v1/embeddings", "body": {"input": ["a", "b"]}}"#,
    ),
    ("turns.jsonl", r#"{"turns": ["a", "b"]}"#),
    (
        "sharegpt.json",
        r#"[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b c"}]}]"#,
    ),
    (
        "trace.jsonl",
        r#"{"timestamp": 0, "input_length": 30, "output_length": 2, "hash_ids": [1]}"#,
    ),
    (
        "trace.csv",
        "Timestamp,Request tokens,Response tokens\n0,1,1\n0.01,40,3",
    ),
];
const LOADS: [&str; 5] = [
    "",
    "--concurrency 3",
    "--rate 200",
    "--replay 1",
    "--concurrency 2 --duration 30ms",
];
const DIALECTS: [&str; 7] = [
    "openai",
    "llama.cpp",
    "llama.cpp-old",
    "vllm",
    "sglang",
    "ollama",
    "ai-toolkit",
];

#[test]
fn every_combination_runs_or_is_refused_with_a_reason() {
    let place = Place::new();
    let engines = DIALECTS.map(|dialect| sim(&format!("--dialect {dialect}")));
    let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut runs = 0;

    // Every endpoint meets every file, each time with other loads and dialects.
    for (endpoint, (name, text)) in ENDPOINTS.iter().flat_map(|endpoint| {
        FILES
            .repeat(3)
            .into_iter()
            .map(move |file| (endpoint, file))
    }) {
        let file = if name.is_empty() {
            String::new()
        } else {
            format!("--file {}", place.write(name, text).path(name).display())
        };
        let load = LOADS.choose(rng).unwrap();
        let url = &engines.choose(rng).unwrap().url;
        let requests = if load.contains("duration") {
            ""
        } else {
            "--requests 2"
        };
        let arguments = format!(
            "bench {endpoint} {file} {load} {requests} --rounds 1 --warmup 1 --output-tokens 2 --backend a={url}"
        );
        let output = place.command(&arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let is_refusal = output.status.code() == Some(2) && said.contains("error: ");
        assert!(
            output.status.success() || is_refusal,
            "{arguments}\n{}\n{said}",
            output.status
        );
        runs += u32::from(output.status.success());
    }
    assert!(runs >= 60, "only {runs} of 108 ran");
}
