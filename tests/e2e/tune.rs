//! `vary`, `tune`, capacity, cost, shapes, resuming and trends. `scripts/measure/tuning.py` has the seeded trials.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::recorded::recorded;

const SHORT: &str = "--concurrency 4 --requests 8 --output-tokens 8 --prompt-tokens 16 --warmup 2 --rounds 4 --positions 32";

fn varied(place: &Place, address: &str, options: &str, vary: &str) {
    let command = format!("exec {BINARY} sim --listen {address} {options}");
    place.write("c.toml", format!("[backends.sim]\nurl = '{address}'\ncommand = '{command}'\nvary = {{ {vary} }}\ncost_per_hour = 3.6"));
}

fn outcome<'a>(summary: &'a Value, name: &str) -> &'a Value {
    items(&summary["tune"]["candidates"])
        .iter()
        .find(|candidate| candidate["name"] == name)
        .unwrap_or_else(|| panic!("{name}: {summary}"))
}

#[tokio::test]
async fn a_killed_tune_leaves_no_engine_resumes_and_picks_the_best_with_the_same_answers() {
    let place = Place::new();
    let address = unused_address();
    varied(
        &place,
        &address,
        "--step 5ms --slots {slots} {flaw}",
        "slots = [1, 4], flaw = ['--noise=0', '--distort=2', '--crash-after=0']",
    );
    let plan = place.run("tune -c c.toml --dry-run", 0);
    assert!(plan.contains("6 candidates"), "{plan}");
    assert!(plan.contains("sim[slots=4 flaw=--distort=2]"), "{plan}");

    let (mut tune, _) = Process::start(place.command(&format!("tune -c c.toml --out out {SHORT}")));
    let is_up = || std::net::TcpStream::connect(&address).is_ok();
    eventually("two are tried", async || {
        (place.lines_so_far("out/candidates.jsonl").len() > 1 && is_up()).then_some(())
    })
    .await;
    tune.signal(Signal::KILL);
    tune.exit_code().await;
    eventually("the engine is gone", async || (!is_up()).then_some(())).await;

    let printed = unwrapped(&place.run("tune --resume out", 0));
    let summary = place.json("out/summary.json");
    let attempts = place.lines("out/candidates.jsonl");
    assert_eq!(
        attempts
            .iter()
            .filter(|attempt| attempt["stage"] == 0)
            .count(),
        6
    );

    let tune = &recorded(&place, "tune-of-slots")["tune"];
    assert_eq!(
        tune["winner"]["settings"],
        json!({"slots": 4, "flaw": "--noise=0"})
    );
    assert_near(&tune["gain"], 3.6, 0.25);

    assert_eq!(
        outcome(&summary, "sim[slots=4 flaw=--distort=2]")["outcome"],
        "far-answers"
    );
    assert!(
        outcome(&summary, "sim[slots=1 flaw=--crash-after=0]")["why"]
            .to_string()
            .contains("out of memory")
    );
    let kept = outcome(&summary, summary["tune"]["best"].as_str().unwrap());
    let flags = format!("--slots {} '--noise=0'", kept["settings"]["slots"]);
    assert!(printed.contains(&flags), "{printed}");
    assert!(
        !place.read("out/run.json").contains("--listen"),
        "{printed}"
    );

    let best = &place.bench("best", &format!("-c out/best.toml {SHORT}"))["results"][0];
    assert_near(
        &best["cost_per_million_output_tokens"],
        1000.0 / number(&best["output_tokens_per_s"]),
        1e-3,
    );
    assert!(
        ["ready_s", "peak_memory_mib"]
            .iter()
            .all(|key| number(&best[key]) > 0.0),
        "{best}"
    );
}

#[test]
fn the_users_that_an_engine_carries_are_found_and_priced() {
    // A step takes 2 ms and 1 ms for each user, so 12 users get a token every 14 ms.
    let place = Place::new();
    let engine = sim("--step 2ms --per-stream 1ms");
    place.write(
        "c.toml",
        format!(
            "[backends.a]\nurl = '{}'\nprice = {{ input = 1, output = 2 }}",
            engine.url
        ),
    );

    let arguments = "--search-users 4:32 --slo-tpot 14.5ms --slo-attainment 80% --rounds 1 --warmup 0 --prompt-tokens 16 --output-tokens 16";
    let live = place.bench("out", &format!("-c c.toml {arguments}"));
    assert_eq!(live["results"][0]["load"], json!({"concurrency": 4}));

    let capacity = &recorded(&place, "search-of-users")["capacity"][0];
    let printed = unwrapped(&place.run("report recorded", 0));
    assert_near(&capacity["users"], 12.0, 0.1);
    assert_near(&capacity["cost_per_million_output_tokens"], 3.0, 0.1);
    assert!(
        printed.contains(&format!(
            "a carries {} users within the SLO, at $",
            capacity["users"]
        )),
        "{printed}"
    );
}

#[test]
fn users_think_between_their_requests() {
    let place = Place::new();
    let engine = sim("--ttft 50ms");
    let arguments = "--concurrency 8 --think-time 150ms --requests 48 --rounds 1 --warmup 0";
    let live = place.bench("out", &format!("--backend a={} {arguments}", engine.url));
    // Without their pauses, the users would send 160 requests a second.
    assert!(number(&live["results"][0]["requests_per_s"]) < 80.0);

    let summary = recorded(&place, "think-time");
    assert_near(&summary["results"][0]["requests_per_s"], 8.0 / 0.2, 0.15);
    assert_eq!(warnings(&summary), [""; 0]);
}

#[tokio::test]
async fn an_interrupted_sweep_of_shapes_resumes_and_runs_make_a_trend() {
    let place = Place::new();
    let engine = sim("--dialect llama.cpp --slots 1 --itl 5ms");
    let arguments = format!(
        "--backend a={} --shapes 16:4,64:8 --concurrency 2 --burst --requests 6 --rounds 3 --warmup 0",
        engine.url
    );
    let (mut bench, _) =
        Process::start(place.command(&format!("bench --out runs/one {arguments}")));
    eventually("a turn is under way", async || {
        (place.lines_so_far("runs/one/requests.jsonl").len() > 13).then_some(())
    })
    .await;
    bench.signal(Signal::KILL);
    bench.exit_code().await;
    let finished = place.lines("runs/one/turns.jsonl");
    let printed = unwrapped(&place.run("bench --resume runs/one", 0));
    assert!(
        printed.contains("a has slots for only 1 of its 2 users"),
        "{printed}"
    );
    assert!(place.lines("runs/one/turns.jsonl").starts_with(&finished));
    assert!(place.lines("runs/one/turns.jsonl").len() == 6);

    let results = place.json("runs/one/summary.json")["results"].take();
    assert_eq!(
        results[1]["load"],
        json!({"concurrency": 2, "shape": "64:8"})
    );
    assert_eq!(
        ["prompt_tokens", "output_tokens"].map(|key| column(items(&results), key)),
        [json!([288, 1152]), json!([72, 144])]
    );

    place.bench("runs/two", &arguments);
    assert!(place.run("report runs", 0).contains("(two)"));
    assert_eq!(
        column(
            items(&place.json("runs/trend/summary.json")["trend"][0]["points"]),
            "run"
        ),
        json!(["one", "two"])
    );
}

#[test]
fn the_healthy_are_ranked_when_the_baseline_fails_and_the_reports_command_repeats_the_run() {
    let place = Place::new();
    let engines = [
        "--fault server-error",
        "--ttft 40ms",
        "--ttft 10ms --model other",
    ]
    .map(sim);
    let backends: String = ["a", "b", "c"]
        .iter()
        .zip(&engines)
        .map(|(name, engine)| format!("--backend {name}={} ", engine.url))
        .collect();
    place.write("c.toml", "[backends.a]\nengine = 'openai'");
    let printed = place.run(
        &format!(
            "bench -c c.toml {backends} --model m --out out --requests 3 --rounds 4 --warmup 0 --positions 0"
        ),
        1,
    );

    let ranking = &place.json("out/summary.json")["rankings"][0];
    assert_eq!(
        [&ranking["metric"], &ranking["order"], &ranking["winner"]],
        [&json!("ttft_p50"), &json!(["c", "b"]), &json!("c")]
    );

    let lead = unwrapped(&printed.lines().take(10).collect::<Vec<_>>().join(" "));
    assert!(lead.contains("★ c 0."), "{printed}");
    assert!(
        lead.contains("a at concurrency 1: 12 of its 12 requests failed"),
        "{printed}"
    );
    assert_eq!(
        printed.matches("warning (few-samples): b, c").count(),
        1,
        "{printed}"
    );

    let page = place
        .read("out/report.html")
        .replace("&#x2f;", "/")
        .replace("&#x27;", "");
    let command = page
        .split_once("<pre>paceline ")
        .unwrap()
        .1
        .split_once('<')
        .unwrap()
        .0;

    place.run(&format!("{command} --out again"), 1);
    assert_eq!(
        place.json("again/summary.json")["rankings"][0]["order"],
        json!(["c", "b"])
    );
}

#[tokio::test]
async fn one_line_finds_the_flag_that_matters_and_its_config_serves() {
    // It has one slot unless it is told otherwise, and takes no KV type.
    let script = format!(
        "#!/bin/sh\nslots=1\nwhile [ $# -gt 0 ]; do\n\
         case $1 in --port) port=$2 ;; -np) slots=$2 ;; -ctk) exit 1 ;; esac; shift; done\n\
         exec {BINARY} sim --listen 127.0.0.1:$port --slots $slots --ttft 5ms --itl 15ms 2>/dev/null"
    );
    let place = Place::new();
    place.write("script", script);
    // A file that this process has had open for writing may be busy when it is run.
    let mut install = std::process::Command::new("install");
    install
        .args(["script", "llama-server"])
        .current_dir(place.path(""));
    assert!(install.status().unwrap().success());
    let line = format!("tune --out out {SHORT} -- ./llama-server -t 1 -fa on");

    let plan = place.run(&line.replacen("--out", "--dry-run --out", 1), 0);
    assert!(plan.contains("llama: 12 candidates, screened"), "{plan}");
    let printed = place.run(&line, 0);
    let tune = &place.json("out/summary.json")["tune"];
    assert_eq!(tune["outcome"], "gain", "{printed}");
    assert_eq!(tune["winner"]["settings"]["slots"], json!(["-np", "4"]));
    let effect = &tune["effects"][0];
    assert_eq!(
        [&effect["setting"], &effect["value"]],
        [&json!("slots"), &json!(["-np", "4"])]
    );
    assert!(number(&effect["ratio"]) > 1.5, "{effect}");
    assert!(
        printed.contains("kv_type=-ctk q8_0 -ctv q8_0] is out"),
        "{printed}"
    );

    assert!(
        place
            .run("tune --resume out", 2)
            .contains("give the command again")
    );
    place.run("tune --resume out -- ./llama-server -t 1 -fa on", 0);
    let gateway = Server::start(place, "serve -c out/best.toml --listen 127.0.0.1:0");
    assert_eq!(gateway.post(COMPLETIONS, hello()).await.status, 200);
}
