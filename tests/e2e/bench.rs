//! Workloads and load models, end to end.

use serde_json::{Value, json};

use crate::harness::*;
use crate::recorded::recorded;

fn of_backend(records: &[Value], name: &str) -> Vec<Value> {
    let mut own: Vec<Value> = records
        .iter()
        .filter(|record| record["backend"] == name)
        .cloned()
        .collect();
    own.sort_by_key(|record| ["round", "seq", "turn"].map(|key| record[key].as_u64()));
    own
}

#[tokio::test]
async fn the_slower_engine_loses_directly_and_through_the_gateway() {
    let fast = sim("--ttft 50ms --itl 10ms");
    let slow = sim("--ttft 200ms --itl 10ms --dialect llama.cpp-old");
    let backends = format!("--backend z={} --backend a={}", fast.url, slow.url);
    let gateway = Server::start(
        Place::new(),
        &format!("serve --listen 127.0.0.1:0 {backends}"),
    );
    let direct = Place::new();
    let through = Place::new();
    for (place, name, target) in [
        (&direct, "slower-directly", backends.clone()),
        (
            &through,
            "slower-through-gateway",
            format!("--gateway {}", gateway.url),
        ),
    ] {
        let summary = place.bench("out", &format!("{target} --prompt-tokens 128 --output-tokens 6 --concurrency 4 --requests 4 --rounds 4 --warmup 2 --positions 0 --seed 7"));
        let results = items(&summary["results"]);
        assert_eq!(column(results, "backend"), json!(["z", "a"]));
        assert_eq!(column(results, "exact"), json!([16, 16]));
        assert_eq!(summary["seed"], 7);

        // The simulator is never early, however busy the machine is.
        assert!(number(&results[0]["ttft_ms"]["p50"]) >= 50.0);
        assert!(number(&results[1]["ttft_ms"]["p50"]) >= 200.0);

        let timed = recorded(place, name);
        assert_near(&timed["results"][0]["ttft_ms"]["p50"], 50.0, 0.2);
        assert_near(&timed["results"][0]["tpot_ms"]["p50"], 10.0, 0.1);
        let ttft = &timed["comparisons"][0];
        assert_eq!(ttft["metric"], "ttft_p50");
        assert_eq!(ttft["baseline"], "z");
        assert_eq!(ttft["verdict"], "worse");

        // The simulator's output is a hash of its prompt's ids: so the text backend got the same tokens.
        assert_eq!(summary["agreement"][0]["identical"], 16);

        let records = place.lines("out/requests.jsonl");
        assert_eq!(
            column(records.iter().step_by(4), "backend"),
            json!(["z", "a", "a", "z", "z", "a", "a", "z"])
        );

        let outputs: std::collections::HashSet<_> = records
            .iter()
            .map(|record| record["output_digest"].to_string())
            .collect();
        assert_eq!(outputs.len(), 16, "each round has fresh prompts");
    }

    // There are 32 counted requests, 4 to warm up, and the uncounted.
    let sent = 36 + through.lines("out/uncounted.jsonl").len();
    assert_eq!(
        gateway
            .metric("paceline_requests_total", &["outcome=\"ok\""])
            .await,
        sent as f64
    );
    assert_eq!(fast.last_body().await["temperature"], 0);
    assert_eq!(slow.last_body().await["top_k"], 0);
}

#[tokio::test]
async fn conversations_are_exact_after_the_template_and_the_same_everywhere() {
    let a = sim("--prefix-cache");
    let b = sim("--dialect llama.cpp");
    let place = Place::new();
    let workload = "endpoint = 'Chat'\nturns = 3\nthink_time = '20ms'\nprompt_tokens = { min = 30, max = 60 }\noutput_tokens = { mean = 9, stddev = 3 }\nextra = { user = 'me' }";
    place.write(
        "p.toml",
        format!("rounds = 2\n[workload]\n{workload}\n[load]\nrequests = 3"),
    );
    let summary = place.bench(
        "out",
        &format!("p.toml --backend a={} --backend b={}", a.url, b.url),
    );
    assert_eq!(column(items(&summary["results"]), "exact"), json!([18, 18]));
    assert_eq!(
        column(items(&summary["warnings"]), "kind"),
        json!(["few-samples", "few-samples"])
    );
    assert!(number(&summary["results"][0]["cached_tokens"]) > 0.0);
    assert_eq!(summary["agreement"][0]["identical"], 18);
    assert_eq!(items(&a.last_body().await["messages"]).len(), 5);
    assert_eq!(b.last_body().await["user"], "me");
}

#[test]
fn a_shared_prefix_is_hit_at_the_chosen_rate_and_raises_no_warning() {
    let engine = sim("--prefix-cache");
    let place = Place::new();
    place.write("p.toml", "rounds = 2\nseed = 1\n[workload]\nprompt_tokens = 80\noutput_tokens = 1\nprefix_tokens = 64\nprefix_hit_rate = 0.7\n[load]\nrequests = 150");
    assert_eq!(
        place.bench("out", &format!("p.toml --backend a={}", engine.url))["warnings"],
        json!([])
    );
    let hits = place
        .lines("out/requests.jsonl")
        .iter()
        .filter(|record| record["cached_tokens"] == 64)
        .count();
    assert!((190..230).contains(&hits), "{hits} of 300");
}

#[test]
fn embeddings_sweeps_and_durations_run() {
    let engine = sim("");
    let place = Place::new();
    let summary = place.bench(
        "out",
        &format!(
            "--endpoint embeddings --concurrency 1,3 --duration 100ms --rounds 1 --backend a={}",
            engine.url
        ),
    );

    let results = items(&summary["results"]);
    assert_eq!(
        column(results, "load"),
        json!([{"concurrency": 1}, {"concurrency": 3}])
    );
    assert!(
        results
            .iter()
            .all(|result| result["exact"] == result["requests"]
                && result["ttft_ms"]["p50"].is_null()
                && result["output_tokens_per_s"].is_null())
    );
}

#[test]
fn a_stall_shows_in_p99_while_the_schedule_is_kept() {
    let engine = sim("--ttft 20ms --stall-after 1s --stall-for 2s");
    let place = Place::new();
    // Not probed, since that would start the wait for the stall.
    place.write("c.toml", backend("a", &engine.url));
    let summary = place.bench(
        "out",
        "-c c.toml --rate 40 --duration 5s --rounds 1 --warmup 0 --output-tokens 2",
    );
    let result = &summary["results"][0];
    assert_eq!(result["requests"], 200);
    assert!(number(&result["ttft_ms"]["p99"]) > 1800.0, "{result}");
    assert!(number(&result["ttft_ms"]["p50"]) < 500.0, "{result}");
    assert!(number(&result["lag_ms"]["max"]) < 1000.0, "{result}");
    assert!(number(&result["engine"]["running_max"]) > 30.0, "{result}");
}

#[test]
fn a_trace_keeps_its_times_and_blocks_and_skips_what_is_too_long() {
    let small = sim("--context 1500 --prefix-cache");
    let large = sim("");
    let place = Place::new();
    let row = |at: u32, length: u32, blocks: &[u32]| {
        json!({"timestamp": at, "input_length": length, "output_length": 2, "hash_ids": blocks})
            .to_string()
    };
    place.write(
        "trace",
        [
            row(0, 600, &[1, 2]),
            row(100, 1499, &[1, 2, 3]),
            row(2000, 700, &[1, 4]),
        ]
        .join("\n"),
    );

    let summary = place.bench(
        "out",
        &format!(
            "--file trace --replay 4 --rounds 2 --backend large={} --backend small={}",
            large.url, small.url
        ),
    );
    assert_eq!(summary["skipped_rows"], 1);
    assert_eq!(column(items(&summary["results"]), "exact"), json!([4, 4]));

    let records = of_backend(&place.lines("out/requests.jsonl"), "small");
    assert_eq!(column(&records, "cached_tokens"), json!([0, 512, 0, 512]));
    let micros = |record: &Value| {
        record["started_at"].as_str().unwrap()[20..26]
            .parse::<i64>()
            .unwrap()
    };
    assert_eq!(
        (micros(&records[1]) - micros(&records[0])).rem_euclid(1_000_000),
        500_000
    );
}

#[tokio::test]
async fn a_files_prompts_go_as_written_with_caches_off_and_a_bad_row_stops_all() {
    let vllm = sim("--dialect vllm --prefix-cache");
    let llama = sim("--dialect llama.cpp --prefix-cache");
    let place = Place::new();
    let prompt = "word ".repeat(40) + "end";
    let backends = format!("--backend v={} --backend l={}", vllm.url, llama.url);
    place
        .write(
            "bad.jsonl",
            "{\"prompt\": \"a\"}\n{\"prompt\": [1, 999999]}",
        )
        .write("prompts.txt", &prompt);

    assert!(
        place
            .run(&format!("bench --file bad.jsonl --out out {backends}"), 2)
            .contains("bad.jsonl:2: token id 999999")
    );
    assert_eq!(vllm.state().await["requests"], 0);

    let summary = place.bench("out", &format!("--file prompts.txt --rounds 3 {backends}"));
    assert_eq!(
        column(items(&summary["results"]), "cached_tokens"),
        json!([0, 0])
    );
    assert_eq!(column(items(&summary["results"]), "exact"), json!([3, 3]));
    assert_eq!(llama.last_body().await["prompt"], prompt);
    assert_eq!(llama.state().await["headers"]["connection"], "close");
}

#[test]
fn a_share_of_requests_is_cancelled_alike_on_each_backend_and_is_no_failure() {
    let engine = sim("--itl 20ms");
    let place = Place::new();
    place.write("p.toml", "rounds = 2\nseed = 3\n[workload]\noutput_tokens = 10\n[load]\nconcurrency = 20\nrequests = 20\ncancel = 0.3");
    let summary = place.bench(
        "out",
        &format!("p.toml --backend a={0} --backend b={0}", engine.url),
    );
    let records = place.lines("out/requests.jsonl");
    assert_eq!(
        column(&of_backend(&records, "a"), "outcome"),
        column(&of_backend(&records, "b"), "outcome")
    );
    assert!((5.0..20.0).contains(&number(&summary["results"][0]["cancelled"])));
    assert!(summary["results"][0]["failed"] == 0);
    assert_ne!(summary["comparisons"][0]["verdict"], "not-comparable");
}

#[test]
fn the_search_finds_the_rate_that_an_engine_can_keep_up() {
    // One at a time, 100 ms each: ten a second. Past that the queue grows, though five requests would meet the SLO.
    let engine = sim("--ttft 100ms --slots 1");
    let place = Place::new();
    place.write("p.toml", "rounds = 1\n[workload]\noutput_tokens = 1\n[load]\nrequests = 5\nsearch = { min = 8, max = 80 }\n[slo]\nttft = '300ms'");
    let summary = place.bench("out", &format!("p.toml --backend a={}", engine.url));
    let [rate, failed_at] = ["rate", "failed_at"].map(|key| number(&summary["capacity"][0][key]));
    assert!((8.0..=11.0).contains(&rate), "{rate} to {failed_at}");
    assert!(failed_at / rate <= 1.1, "{rate} to {failed_at}");
    assert!(summary["results"][0]["slo_attainment"] == 1.0);
    assert!(number(&summary["results"][0]["goodput_per_s"]) > 0.0);
}

#[test]
fn a_precision_target_adds_rounds_up_to_the_limit() {
    let engine = sim("--ttft 1ms");
    let place = Place::new();
    place.write(
        "p.toml",
        "rounds = 3\nprecision = 0.00001\nmax_rounds = 7\n[load]\nrequests = 1",
    );
    assert_eq!(
        place.bench(
            "out",
            &format!("p.toml --backend a={0} --backend b={0}", engine.url)
        )["comparisons"][0]["rounds"],
        7
    );
}

#[test]
fn a_dry_run_shows_the_plan_and_a_bad_profile_exits_2() {
    let place = Place::new();
    let backend = format!("--backend a={}", unused_address());
    let plan = place.run(&format!("bench sweep --dry-run --rounds 2 {backend}"), 0);
    assert!(plan.contains("256 prompt tokens"), "{plan}");
    assert!(plan.contains("concurrency 32"), "{plan}");
    assert!(plan.contains("768 requests"), "{plan}");

    for (profile, key) in [
        ("round = 3", "`round`"),
        ("backends = ['b']", "`backends`"),
        (
            "[workload]\nprompt_tokens = { min = 9, max = 1 }",
            "`workload.prompt_tokens`",
        ),
        (
            "[workload]\nprompt_tokens = { mean = 9 }",
            "`workload.prompt_tokens`",
        ),
        ("[load]\nconcurrency = 0", "`load.concurrency`"),
        ("[load]\nrate = -1.0", "`load.rate`"),
        ("[load]\nduration = 30", "`load.duration`"),
        ("[load]\nreplay = 1", "`load.replay`"),
    ] {
        let output = place
            .write("p.toml", profile)
            .run(&format!("bench p.toml {backend}"), 2);
        assert!(output.contains("p.toml"), "{output}");
        assert!(output.contains(key), "{output}");
    }

    assert!(
        place
            .run(&format!("bench smoke --out out {backend}"), 1)
            .contains("backend `a` is not available")
    );
    assert!(!place.path("out").exists());
}
