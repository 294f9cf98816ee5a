//! Engines that hang or die, and a bench that does.

use std::net::TcpStream;

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn a_hung_engine_gets_a_few_requests_and_the_others_finish() {
    let sound = sim("");
    let hung = sim("--fault hang");
    let place = Place::new();
    place.write(
        "c.toml",
        format!(
            "[timeouts]\nfirst_token = '500ms'\n{}{}",
            backend("a", &sound.url),
            backend("b", &hung.url)
        ),
    );

    let printed = unwrapped(&place.run("bench -c c.toml --positions 0 --out out", 1));
    assert!(
        printed.contains("backend `b` was given up on at concurrency 1"),
        "{printed}"
    );
    assert!(printed.contains("no first token"), "{printed}");
    assert_eq!(hung.state().await["requests"], 3);

    let summary = place.json("out/summary.json");
    assert_eq!(summary["results"][0]["exact"], 100);
    assert_eq!(summary["results"][1]["failed"], 2);
    assert!(!warnings(&summary).contains(&"incomplete"));
}

#[tokio::test]
async fn a_lead_in_does_not_flood_a_hung_engine() {
    let hung = sim("--fault hang");
    let place = Place::new();
    let engine = backend("hung", &hung.url);
    place.write(
        "c.toml",
        format!("[timeouts]\nfirst_token = '2s'\n{engine}"),
    );

    place.run(
        "bench -c c.toml --rate 500 --requests 20 --warmup 0 --positions 0 --out out",
        1,
    );
    let requests = number(&hung.state().await["requests"]);
    assert!((20.0..=60.0).contains(&requests), "{requests}");
}

#[test]
fn a_full_disk_is_no_usage_error_and_leaves_the_last_summary_whole() {
    let place = Place::new();
    let engine = sim("");
    let flags = format!("--rounds 1 --positions 0 --backend a={}", engine.url);
    let summary = place.bench("out", &flags);

    let mut report = std::process::Command::new("sh");
    report.args(["-c", &format!("ulimit -f 1; exec {BINARY} report out")]);
    let output = report.current_dir(place.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert_eq!(place.json("out/summary.json"), summary);
    assert!(!place.path("out/summary.partial").exists());
}

#[test]
fn a_command_that_dies_is_named_with_its_log() {
    let sound = sim("");
    let place = Place::new();
    let address = unused_address();
    let dies = format!(
        "{BINARY} sim --listen {address} & until [ -s out/requests.jsonl ]; do sleep 0.05; done; kill -9 $!; exit 3"
    );
    place.write(
        "c.toml",
        format!(
            "{}command = '{dies}'\n{}",
            backend("dies", &address),
            backend("sound", &sound.url)
        ),
    );

    let printed = unwrapped(&place.run("bench -c c.toml --out out --rounds 2 --warmup 0", 1));
    assert!(
        printed.contains("its `command` died (exit status: 3); its output is in out/dies.log"),
        "{printed}"
    );
    assert_eq!(place.json("out/summary.json")["results"][1]["exact"], 40);
}

#[tokio::test]
async fn a_killed_bench_leaves_no_engine_running() {
    let place = Place::new();
    let address = unused_address();
    place.write(
        "c.toml",
        format!(
            "{}command = '{BINARY} sim --listen {address} & wait'",
            backend("a", &address)
        ),
    );

    let (bench, _) =
        Process::start(place.command("bench -c c.toml --warmup 0 --requests 9999 --out out"));
    eventually("a request is recorded", async || {
        place.lines_so_far("out/requests.jsonl").pop()
    })
    .await;
    bench.signal(Signal::KILL);
    eventually("the engine is gone", async || {
        TcpStream::connect(&address).err()
    })
    .await;
}

#[test]
fn our_own_lack_of_descriptors_is_no_failure_of_the_engine() {
    let engine = sim("--ttft 500ms");
    let place = Place::new();
    let bench = format!(
        "ulimit -n 64; exec {BINARY} bench --concurrency 200 --burst --warmup 0 --out out --backend a={}",
        engine.url
    );
    let output = std::process::Command::new("sh")
        .args(["-c", &bench])
        .current_dir(place.path(""))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1), "{said}");
    assert!(said.contains("raise `ulimit -n`"), "{said}");
    place.run("report out", 0);
    assert_eq!(place.json("out/summary.json")["results"][0]["failed"], 0);
}
