//! Each figure against an engine whose true one is known.
//!
//! Counts are checked on the live run, and times on a recording of the same run.

use serde_json::json;

use crate::harness::*;
use crate::recorded::recorded;

fn two(a: &Server, b: &Server) -> String {
    format!("--backend a={} --backend b={}", a.url, b.url)
}

#[test]
fn one_request_per_user_gives_the_figures_of_a_sustained_load() {
    let a = sim("--prefill 5ms --step 1ms --per-stream 500us");
    let b = sim("--prefill 12ms --step 7ms --per-stream 30us");
    let place = Place::new();
    let workload = "prompt_tokens = 16\noutput_tokens = { min = 8, max = 120 }";
    place.write("p.toml", format!("rounds = 3\nwarmup = 0\nseed = 1\n[workload]\n{workload}\n[load]\nconcurrency = 32\nrequests = 32"));
    let live = place.bench("out", &format!("p.toml --positions 0 {}", two(&a, &b)));
    assert_eq!(live["results"][1]["requests"], 96);
    assert_eq!(place.lines("out/requests.jsonl").len(), 192);
    // Each user has an uncounted request before the counted ones, in each round on each backend.
    assert!(place.lines("out/uncounted.jsonl").len() >= 192);

    // About 31.2 streams run and 0.49 start in each step: 19.0 ms on one engine, and 13.8 on the other.
    let summary = recorded(&place, "sustained-load");
    let [a, b] = [0, 1].map(|backend| &summary["results"][backend]);
    assert_near(&a["output_tokens_per_s"], 1640.0, 0.03);
    assert_near(&b["output_tokens_per_s"], 2260.0, 0.05);
    assert_near(&b["in_flight_mean"], 32.0, 0.03);
    assert_near(&b["ttft_ms"]["p90"], 75.0, 0.4);
    assert_eq!(
        comparison(&summary, "output_tokens_per_s")["verdict"],
        "better"
    );
}

#[test]
fn each_load_of_a_sweep_is_reached_or_gets_no_verdict() {
    let engine = sim("--ttft 600ms");
    let place = Place::new();
    let work = "--rounds 1 --warmup 0 --prompt-tokens 8 --output-tokens 1";
    let live = place.bench(
        "out",
        &format!("--concurrency 16,48 {work} --backend a={}", engine.url),
    );
    assert_eq!(column(items(&live["results"]), "requests"), json!([32, 96]));

    let summary = recorded(&place, "sweep-of-users");
    assert_near(&summary["results"][0]["in_flight_mean"], 16.0, 0.1);
    assert_near(&summary["results"][1]["in_flight_mean"], 48.0, 0.1);

    let backends = two(&engine, &engine);
    let summary = place.bench(
        "cold",
        &format!("--concurrency 256 --requests 20 --burst {work} {backends}"),
    );
    assert_eq!(warnings(&summary), ["load-not-reached"; 2]);
    assert!(
        summary["comparisons"][0]["sentence"]
            .as_str()
            .unwrap()
            .contains("the load was not reached")
    );
}

#[test]
fn a_short_poisson_round_offers_the_rate_on_its_label() {
    let engine = sim("--ttft 30ms");
    let place = Place::new();
    place.write(
        "p.toml",
        "rounds = 3\nwarmup = 0\n[load]\nrate = 18.3\narrivals = 'poisson'\nrequests = 8",
    );
    let live = place.bench("out", &format!("p.toml --backend a={}", engine.url));
    assert_eq!(live["results"][0]["requests"], 24);

    let summary = recorded(&place, "poisson-rate");
    assert_near(&summary["results"][0]["offered_per_s"], 18.3, 0.05);
}

#[test]
fn a_queue_that_grows_is_overloaded_and_passes_no_slo() {
    let engine = sim("--ttft 50ms --slots 1");
    let place = Place::new();
    place.write("p.toml", "rounds = 2\nwarmup = 0\n[workload]\noutput_tokens = 1\n[load]\nrate = [12, 28]\nrequests = 14\n[slo]\nttft = '1m'");
    let backends = two(&engine, &engine);
    let live = place.bench("out", &format!("p.toml --positions 0 {backends}"));
    // One slot cannot serve more than 20 requests a second, however busy the machine is.
    assert!(number(&live["results"][2]["requests_per_s"]) < 23.0);

    let summary = recorded(&place, "growing-queue");
    assert_eq!(warnings(&summary), ["overloaded"; 2]);
    assert_eq!(
        summary["capacity"][0],
        json!({
        "backend": "a", "rate": 12.0, "failed_at": 28.0, "interval": [12.0, 28.0],
        "outcome": "found", "ineligible": null,
        })
    );

    assert_near(&summary["results"][2]["requests_per_s"], 20.0, 0.15);
    let voided = |metric| {
        let at_28 = |comparison: &&serde_json::Value| {
            comparison["load"]["rate"] == 28.0 && comparison["metric"] == metric
        };
        items(&summary["comparisons"]).iter().find(at_28).unwrap()["verdict"] == "not-comparable"
    };
    assert!(voided("ttft_p50"));
    assert!(!voided("requests_per_s"));
}

#[test]
fn tpot_is_true_with_blank_and_packed_tokens_and_itl_is_not_compared_across_packings() {
    let blank = sim("--itl 10ms --fault blank-tokens");
    let packed = sim("--itl 10ms --tokens-per-event 4");
    let place = Place::new();
    let live = place.bench(
        "out",
        &format!(
            "--endpoint chat --rounds 2 --requests 3 --warmup 0 --positions 0 {}",
            two(&blank, &packed)
        ),
    );
    assert_eq!(warnings_on_work(&live), ["token-packing"]);

    let summary = recorded(&place, "blank-and-packed-tokens");
    for result in items(&summary["results"]) {
        assert_near(&result["tpot_ms"]["p50"], 10.0, 0.1);
    }
    assert_eq!(warnings(&summary), ["token-packing"]);
    assert_eq!(comparison(&summary, "itl_p50")["verdict"], "not-comparable");
    assert_ne!(
        comparison(&summary, "tpot_p50")["verdict"],
        "not-comparable"
    );
}

#[test]
fn a_slow_start_is_warmed_away_or_warned_of() {
    let run = |name: &str, arguments: &str| {
        let engine = sim("--ttft 25ms --slow-start 14");
        let place = Place::new();
        let live = place.bench(
            "out",
            &format!(
                "--output-tokens 1 --rounds 2 {arguments} --backend a={}",
                engine.url
            ),
        );
        assert_eq!(live["results"][0]["requests"], 40);
        recorded(&place, name)
    };

    let summary = run("warmed-up", "");
    assert!(
        (25.0..100.0).contains(&number(&summary["results"][0]["ttft_ms"]["p90"])),
        "{summary}"
    );
    assert_eq!(warnings(&summary), [""; 0]);
    assert_eq!(
        warnings(&run("still-warming", "--warmup 2")),
        ["still-warming"]
    );
}

#[test]
fn an_engine_that_stops_when_it_likes_is_compared_on_its_pace_at_one_user() {
    let held = sim("--ttft 5ms --itl 1ms");
    let free = sim("--ttft 60ms --itl 4ms --dialect ollama");
    let place = Place::new();
    let backends = two(&held, &free);
    let live = place.bench(
        "out",
        &format!("--rounds 4 --requests 3 --warmup 1 --positions 0 {backends}"),
    );
    assert_eq!(warnings_on_work(&live), ["output-length"]);

    let summary = recorded(&place, "free-output-length");
    let verdicts = ["ttft_p50", "tpot_p50", "e2e_p50", "output_tokens_per_s"]
        .map(|metric| &comparison(&summary, metric)["verdict"]);
    assert_eq!(
        verdicts,
        ["worse", "worse", "not-comparable", "not-comparable"]
    );
}

#[tokio::test]
async fn requests_that_the_bench_did_not_send_withhold_the_verdict() {
    let quiet = sim("--ttft 40ms");
    let shared = sim("--ttft 40ms --itl 10ms");
    let place = Place::new();
    let _stranger = shared.open_stream("a", 100_000).await;
    let summary = place.bench(
        "out",
        &format!(
            "--rounds 2 --requests 4 --warmup 0 --output-tokens 2 {}",
            two(&quiet, &shared)
        ),
    );
    assert_eq!(warnings_on_work(&summary), ["other-traffic"]);
    assert_eq!(summary["comparisons"][0]["verdict"], "not-comparable");
}

#[test]
fn one_name_does_not_hide_two_sizes_of_model() {
    let [small, large] = [135, 360].map(|millions| {
        sim(&format!(
            "--dialect llama.cpp --parameters {millions}000000"
        ))
    });
    let printed = Place::new().run(
        &format!("bench smoke --model smol {}", two(&small, &large)),
        0,
    );
    assert!(
        unwrapped(&printed).contains("different models: they have 135M and 360M parameters"),
        "{printed}"
    );
}
