//! Prefix caches keep what a workload shares, and nothing else.

use serde_json::{Value, json};

use crate::harness::*;
use crate::recorded::recorded;

fn cached_share(result: &Value) -> Value {
    (number(&result["cached_tokens"]) / number(&result["prompt_tokens"])).into()
}

#[tokio::test]
async fn a_replayed_capture_is_cached_as_it_was_live_in_every_round() {
    for dialect in ["vllm", "llama.cpp"] {
        let engine = sim(&format!(
            "--dialect {dialect} --prefix-cache --per-prompt-token 200us"
        ));
        let gateway = gateway(&format!(
            "[capture]\npath = 'capture.jsonl'\n[backends.a]\nurl = '{}'",
            engine.url
        ));
        for question in 0..20 {
            let messages = [
                ("system", "rule ".repeat(480)),
                ("user", format!("q{question} ").repeat(40)),
            ];
            let messages =
                messages.map(|(role, content)| json!({"role": role, "content": content}));
            gateway
                .post(CHAT, json!({"messages": messages, "max_tokens": 2}))
                .await
                .json();
        }

        let place = &gateway.place;
        eventually("all are captured", async || {
            (place.lines("capture.jsonl").len() == 20).then_some(())
        })
        .await;
        let replay = format!(
            "--file capture.jsonl --replay 1 --rounds 3 --backend a={}",
            engine.url
        );
        let summary = place.bench("out", &replay);

        // Nineteen of twenty prompts find 480 of their 526 tokens.
        assert_near(&cached_share(&summary["results"][0]), 0.867, 0.03);
        let timed = recorded(place, &format!("cached-replay-{dialect}"));
        assert!(
            number(&timed["results"][0]["e2e_ms"]["p50"]) < 80.0,
            "uncached, it takes 105 ms"
        );
        assert!(!warnings(&summary).contains(&"cache-hits"), "{summary}");
        assert!(summary["results"][0]["exact"] == 60, "{summary}");

        let printed = place.write("off.toml", "[workload]\ncache = false").run(
            &format!("bench off.toml --out off {replay} --rounds 1").replace(" --rounds 3", ""),
            0,
        );
        assert!(printed.contains("`cache = false`"));
        assert!(place.json("off/summary.json")["results"][0]["cached_tokens"] == 0);
    }
}

#[test]
fn a_conversations_later_turns_are_cached_and_its_first_is_not() {
    let vllm = sim("--dialect vllm --prefix-cache");
    let llama = sim("--dialect llama.cpp --prefix-cache");
    let place = Place::new();
    place.write(
        "chat.jsonl",
        json!({"turns": ["first ".repeat(64), "second ".repeat(64)]}).to_string(),
    );
    let summary = place.bench(
        "out",
        &format!(
            "--file chat.jsonl --rounds 3 --backend v={} --backend l={}",
            vllm.url, llama.url
        ),
    );

    assert_eq!(
        column(&place.lines("out/requests.jsonl"), "cached_tokens"),
        json!([0, 64].repeat(6))
    );
    assert!(warnings_on_work(&summary).is_empty());
    assert_eq!(summary["agreement"][0]["identical"], 6);
}

#[test]
fn a_repeated_seed_misses_the_cache_and_hits_that_no_reply_reports_are_seen_in_the_metrics() {
    let engine = sim("--dialect vllm --prefix-cache --no-cache-report");
    let place = Place::new();
    let run = |out: &str, flags: &str| {
        place.bench(
            out,
            &format!("smoke --seed 7 {flags} --backend a={}", engine.url),
        )
    };
    for out in ["first", "again"] {
        assert_eq!(
            run(out, "")["results"][0]["engine"]["cache_hit_tokens"],
            0.0
        );
    }
    run("unsalted", "--cache");
    assert_eq!(
        warnings_on_work(&run("unsalted-again", "--cache")),
        ["cache-hits"]
    );
}
