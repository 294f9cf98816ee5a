//! What keeps a trace honest: looping, its mix of models, and a warm-up in proportion.

use serde_json::json;

use crate::harness::*;

const QUICK: &str = "--rounds 1 --warmup 0 --positions 0";

/// Of rows 10 ms apart.
fn trace(rows: u32) -> String {
    let row = |row: u32| {
        format!(
            "{},{},2,{}\n",
            10 * row,
            10 + row,
            ["base", "sql"][row as usize % 2]
        )
    };
    "timestamp_ms,input_tokens,output_tokens,model\n".to_owned()
        + &(0..rows).map(row).collect::<String>()
}

#[tokio::test]
async fn a_short_trace_is_looped_to_fill_a_count_or_a_duration() {
    let place = Place::new();
    let engine = sim("");
    place.write("t.csv", trace(3));
    for (out, limit, count) in [
        ("once", "", 3),
        ("count", "--requests 7", 7),
        ("time", "--duration 75ms", 8),
    ] {
        place.bench(
            out,
            &format!(
                "--file t.csv --replay 1 {limit} {QUICK} --backend a={}",
                engine.url
            ),
        );
        let mut records = place.lines(&format!("{out}/requests.jsonl"));
        records.sort_by_key(|record| record["seq"].as_u64());
        let expected: Vec<_> = (0..count).map(|seq| 10 + seq % 3).collect();
        assert_eq!(column(&records, "prompt_tokens"), json!(expected));

        let [first, last] = [0, count - 1].map(|seq| {
            humantime::parse_rfc3339(records[seq]["started_at"].as_str().unwrap()).unwrap()
        });
        assert_eq!(
            last.duration_since(first).unwrap().as_micros(),
            10_000 * (count as u128 - 1)
        );
    }
}

#[tokio::test]
async fn a_replay_that_ends_on_a_growing_queue_is_warned_of() {
    let place = Place::new();
    let engine = sim("--slots 1 --ttft 30ms");
    place.write("t.csv", trace(40));
    let summary = place.bench(
        "out",
        &format!("--file t.csv --replay 1 {QUICK} --backend a={}", engine.url),
    );
    assert!(warnings(&summary).contains(&"overloaded"), "{summary}");
}

#[tokio::test]
async fn a_mix_of_models_is_kept_where_every_backend_serves_it_and_otherwise_told_of() {
    let place = Place::new();
    let engines = [sim("--model base"), sim("--model sql")];
    let both = gateway(&format!(
        "[backends.a]\nurl = '{}'\n[backends.b]\nurl = '{}'",
        engines[0].url, engines[1].url
    ));
    place.write("t.csv", trace(4));

    let summary = place.bench(
        "kept",
        &format!("--file t.csv {QUICK} --backend both={}", both.url),
    );
    assert_eq!(
        column(&place.lines("kept/requests.jsonl"), "model"),
        json!(["base", "sql", "base", "sql"])
    );
    assert!(!warnings(&summary).contains(&"model-mix"));

    let backends = format!(
        "--backend both={} --backend one={}",
        both.url, engines[0].url
    );
    let summary = place.bench("lost", &format!("--file t.csv {QUICK} {backends}"));
    assert_eq!(
        column(&place.lines("lost/requests.jsonl"), "model"),
        json!(vec!["base"; 8])
    );
    assert!(warnings(&summary).contains(&"model-mix"));
}

#[tokio::test]
async fn long_prompts_get_a_short_warm_up_and_the_plan_says_how_long_the_run_takes() {
    let place = Place::new();
    let engine = sim("--dialect vllm");
    let flags = format!(
        "--prompt-tokens 16000 --output-tokens 100 --requests 2 --rounds 2 --positions 0 --backend a={}",
        engine.url
    );
    // Four requests of 8 s and 2 s.
    let plan = place.run(&format!("bench --dry-run {flags}"), 0);
    assert!(
        plan.contains("about 40 s, at 2000 prompt and 50 output tokens/s"),
        "{plan}"
    );

    let printed = place.run(&format!("bench {flags}"), 0);
    assert!(printed.contains("likely to take about"), "{printed}");
    assert_eq!(engine.state().await["requests"], 5);
}

#[tokio::test]
async fn the_fewest_replicas_are_found_on_one_engine_and_priced() {
    let place = Place::new();
    // One replica serves 5 a second, so 12 need three.
    let engine = sim("--slots 1 --ttft 200ms");
    place.write("c.toml", backend("a", &engine.url) + "cost_per_hour = 2");
    let search =
        "bench -c c.toml --search-replicas 1:4 --slo-ttft 450ms --output-tokens 1 --positions 0";
    assert!(place.run(search, 2).contains("--rate or --replay"));

    let flags = "--rate 12 --requests 36 --rounds 1 --warmup 0 --out out";
    let printed = unwrapped(&place.run(&format!("{search} {flags}"), 0));
    let capacity = &place.json("out/summary.json")["capacity"][0];
    assert_eq!(capacity["replicas"], 3, "{printed}");
    assert_eq!(capacity["failed_at"], 2.0);
    assert_eq!(capacity["cost_per_hour"], 6.0);
    assert_eq!(capacity["cost_per_month"], 4380.0);
    assert!(
        printed.contains("a needs 3 replicas for 12 requests/s"),
        "{printed}"
    );
    assert!(printed.contains("assumes even routing"), "{printed}");
    assert!(printed.contains("rests on only 12 requests"), "{printed}");
}

#[tokio::test]
async fn each_pass_through_a_trace_gives_the_engine_another_replicas_share() {
    let place = Place::new();
    let engine = sim("");
    place.write("t.csv", trace(4));
    let search = "--file t.csv --replay 1 --requests 8 --search-replicas 1:2 --slo-ttft 1m";
    let summary = place.bench(
        "out",
        &format!("{search} {QUICK} --backend a={}", engine.url),
    );
    assert_eq!(summary["capacity"][0]["replicas"], 1);

    let mut records = place.lines("out/requests.jsonl");
    records.retain(|record| record["replicas"] == 2);
    records.sort_by_key(|record| record["seq"].as_u64());
    assert_eq!(column(&records, "prompt_tokens"), json!([10, 12, 11, 13]));
}
