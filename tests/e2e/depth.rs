//! `--depth`: prefill and decode after a context that is cached.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn each_prompt_follows_its_users_cached_context_and_an_engine_that_loses_it_is_told_of() {
    let place = Place::new();
    let caching = sim("--prefix-cache --dialect vllm");
    let forgetful = sim("--dialect vllm");
    let summary = place.bench(
        "out",
        &format!(
            "--depth 0,4096 --concurrency 1,2 --prompt-tokens 100 --output-tokens 4 --requests 4 --rounds 2 \
             --positions 0 --backend a={} --backend b={}",
            caching.url, forgetful.url
        ),
    );

    let records = place.lines("out/requests.jsonl");
    assert_eq!(records.len(), 64);
    for record in &records {
        let depth = record["depth"].as_u64().unwrap();
        assert_eq!(record["prompt_tokens"], depth + 100);
        assert_eq!(record["cached_tokens_possible"], depth);
        assert_eq!(
            record["cached_tokens"],
            if record["backend"] == "a" { depth } else { 0 }
        );
    }

    let deepest = &summary["results"][4];
    assert_eq!(deepest["load"], json!({"concurrency": 1, "depth": 4096}));
    let speed = number(&deepest["prefill_tokens_per_s"]);
    let ttft = &deepest["ttft_ms"];
    assert!(
        speed >= 0.999 * 1e5 / number(&ttft["p50"]) && speed < 1e7,
        "{deepest}"
    );
    let misses = items(&summary["warnings"])
        .iter()
        .filter(|warning| warning["kind"] == "cache-misses");
    assert_eq!(column(misses, "backend"), json!(["b", "b"]));
    let page = place.read("out/report.html");
    assert!(page.contains("Prefill speed at each depth, concurrency 1"));
    assert!(page.contains("Decode speed at each depth, concurrency 2"));
}

#[tokio::test]
async fn a_depth_that_cannot_be_measured_is_refused() {
    let engine = sim("--context 2048");
    for (flags, expected) in [
        ("--depth 0,4096", "can need 4256 tokens"),
        ("--depth 16 --rate 5", "needs a `concurrency`"),
        ("agent --depth 16", "needs plain made-up prompts"),
    ] {
        let printed = Place::new().run(&format!("bench {flags} --backend a={}", engine.url), 2);
        assert!(printed.contains(expected), "{printed}");
    }
}
