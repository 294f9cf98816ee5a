//! Run folders: interrupted, compared, gated, and with engines that the bench starts itself.

use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const SHORT: &str = "--requests 2 --concurrency 2 --rounds 4 --output-tokens 2 --warmup 0";

#[test]
fn a_run_is_never_overwritten_and_can_be_repeated_from_its_folder() {
    let engine = sim("");
    let place = Place::new();
    place.write(
        "c.toml",
        backend("a", &engine.url) + "api_key_env = 'UPSTREAM_KEY'",
    );
    let summary = place.bench("first", &format!("-c c.toml {SHORT}"));
    let records = place.read("first/requests.jsonl");
    assert!(
        place
            .run("bench -c c.toml --out first", 2)
            .contains("never overwritten")
    );
    assert_eq!(place.read("first/requests.jsonl"), records);
    assert!(place.json("first/run.json")["hardware"]["cores"].as_u64() > Some(0));
    assert!(!place.read("first/run.json").contains("secret"));

    place.run("report first --out again", 0);
    assert_eq!(place.json("again/summary.json"), summary);
    place.bench("second", "first/profile.toml -c c.toml");
    assert!(
        place
            .run("report first --out second", 2)
            .contains("holds a run")
    );

    place.run("report first second --out both", 0);
    let both = place.json("both/summary.json");
    assert_eq!(both["agreement"][0]["identical"], 8);
    assert_eq!(both["comparisons"][0]["backend"], "a@second");
}

#[test]
fn separate_runs_are_paired_or_gated_only_if_their_workloads_match() {
    let fast = sim("--ttft 60ms");
    let slow = sim("--ttft 300ms --itl 100ms");
    let place = Place::new();
    place.bench(
        "fast",
        &format!("{SHORT} --seed 1 --backend a={}", fast.url),
    );
    let missed = place.run(
        &format!(
            "bench {SHORT} --seed 1 --out slow --gate fast --margin 50% --backend a={}",
            slow.url
        ),
        1,
    );

    assert!(missed.contains("gate missed"), "{missed}");
    assert!(missed.contains("TTFT p50 is"), "{missed}");
    let passes = place.bench(
        "passes",
        &format!("{SHORT} --gate slow --backend a={}", fast.url),
    );
    place.run("report slow passes --out reseeded", 0);
    assert_eq!(passes["gate"]["outcome"], "pass");
    assert_eq!(place.json("reseeded/summary.json")["agreement"], json!([]));

    let other = place.run(
        &format!(
            "bench {SHORT} --prompt-tokens 9 --out other --gate slow --backend a={}",
            fast.url
        ),
        1,
    );
    assert!(
        other.contains("cannot be compared with the saved run"),
        "{other}"
    );

    for (second, verdict) in [("slow", "worse"), ("other", "not-comparable")] {
        let output = place.run(&format!("report fast {second} --out both"), 0);
        assert_eq!(
            place.json("both/summary.json")["comparisons"][0]["verdict"],
            verdict
        );
        assert_eq!(output.contains("workload-mismatch"), second == "other");
    }
}

#[tokio::test]
async fn after_a_kill_the_report_reads_what_is_there() {
    let engine = sim("--ttft 10ms");
    let place = Place::new();
    let (mut bench, _) = Process::start(place.command(&format!(
        "bench --rounds 9999 --requests 3 --out out --backend a={0} --backend b={0}",
        engine.url
    )));
    eventually("three rounds are done", async || {
        (place.lines_so_far("out/turns.jsonl").len() >= 6).then_some(())
    })
    .await;
    bench.signal(Signal::KILL);
    bench.exit_code().await;
    let whole_lines = place.lines("out/requests.jsonl").len();
    place.write(
        "out/requests.jsonl",
        place.read("out/requests.jsonl") + "{\"format\":1,\"id\":\"t",
    );
    let output = place.run("report out", 0);
    assert!(output.contains("stopped early"), "{output}");
    assert!(output.contains("1 incomplete line"), "{output}");

    let summary = place.json("out/summary.json");
    assert_eq!(
        items(&summary["results"])
            .iter()
            .filter_map(|result| result["requests"].as_u64())
            .sum::<u64>(),
        whole_lines as u64
    );
    assert!(summary["comparisons"][0]["rounds"].as_u64() >= Some(3));

    place.write("future.jsonl", "{\"format\": 2}\n");
    assert!(
        place
            .run("report future.jsonl", 2)
            .contains("newer Paceline")
    );
}

/// Each engine fails to start if the other is still running, as two on one GPU would.
fn managed(place: &Place, options: &str) -> String {
    let address = unused_address();
    let engine = |name: &str| {
        format!(
            "[backends.{name}]\nurl = '{address}'\ncommand = 'echo {name} >> started; exec {BINARY} sim \
             --listen {address} --itl 0ms {options}'\n"
        )
    };
    place.write("c.toml", engine("a") + &engine("b"));
    address
}

#[test]
fn engines_with_a_command_run_one_at_a_time() {
    let place = Place::new();
    let address = managed(&place, "--ttft 0ms");
    let summary = place.bench("out", "-c c.toml --rounds 3 --requests 2 --concurrency 1,2");
    assert_eq!(
        column(items(&summary["results"]), "exact"),
        json!([6, 6, 6, 6])
    );

    // Once each to learn what they serve, which is also the first turn's start; then once a round.
    assert_eq!(place.read("started").replace('\n', ""), "babbaab");
    assert!(TcpStream::connect(&address).is_err());

    let _squatter = sim(&format!("--listen {address}"));
    assert!(
        place
            .run("bench -c c.toml", 1)
            .contains("something already answers")
    );
}

#[tokio::test]
async fn ctrl_c_stops_the_engine_and_still_reports() {
    let place = Place::new();
    let address = managed(&place, "--ttft 20ms");
    let (mut bench, _) = Process::start(place.command("bench -c c.toml --requests 9999 --out out"));
    eventually("a request is recorded", async || {
        place.lines_so_far("out/requests.jsonl").pop()
    })
    .await;
    bench.signal(Signal::INT);
    assert_eq!(bench.exit_code().await, Some(130));
    assert!(TcpStream::connect(&address).is_err());
    assert_eq!(place.json("out/summary.json")["results"][0]["failed"], 0);
}
