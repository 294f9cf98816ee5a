//! Engines that `serve` starts and stops.

use std::collections::HashSet;

use futures::StreamExt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::*;

/// A simulator of the model `name`. Each start adds a line to the file `starts`, with its process id.
fn engine(name: &str, before: &str, keys: &str) -> String {
    let sim =
        format!("{BINARY} sim --listen 127.0.0.1:{{port}} --model {name} --ttft 1ms --itl 2ms");
    let command = format!("echo {name} $$ >> starts; {before} exec {sim} 2>/dev/null");
    format!("[backends.{name}]\nmodel = '{name}'\ncommand = '{command}'\n{keys}\n")
}

fn starts(gateway: &Server) -> Vec<(String, Pid)> {
    let text = std::fs::read_to_string(gateway.place.path("starts")).unwrap_or_default();
    let parse = |line: &str| {
        let (name, id) = line.split_once(' ')?;
        Some((name.to_owned(), Pid::from_raw(id.parse().ok()?)?))
    };
    text.lines().filter_map(parse).collect()
}

async fn ask(gateway: &Server, model: &str) -> Reply {
    let body = json!({"model": model, "prompt": "a b", "max_tokens": 3});
    gateway.post(COMPLETIONS, body).await
}

async fn until_state(gateway: &Server, backend: &str, state: &str) {
    let labels = [
        format!("backend=\"{backend}\""),
        format!("state=\"{state}\""),
    ];
    let labels = labels.each_ref().map(String::as_str);
    gateway
        .until_metric("paceline_backend_engines", &labels, 1.0)
        .await;
}

/// A stream that lasts as long as it is held.
async fn endless_stream(gateway: &Server, model: &str) -> reqwest::Response {
    let body = json!({"model": model, "prompt": "a", "max_tokens": 30_000, "stream": true});
    let response = gateway.request(COMPLETIONS, &body).send().await.unwrap();
    assert_eq!(response.status(), 200);
    response
}

const ON_DEMAND: &str = "start = 'on-demand'";
const IN_GROUP: &str = "start = 'on-demand'\ngroup = 'gpu'";

#[tokio::test]
async fn three_models_of_a_group_lose_no_request_never_overlap_and_die_with_the_gateway() {
    // The simulator keeps the descriptor, and so holds the lock for as long as it lives.
    let alone = "exec 9>lock; flock -n 9 || touch overlapped;";
    let models = ["a", "b", "c"];
    let gateway = gateway(&models.map(|name| engine(name, alone, IN_GROUP)).concat());

    // Eight in ten are for one model, which would never fall idle by itself.
    let model_of = |number: usize| ["b", "c"].get(number % 10).copied().unwrap_or("a");
    let asking = futures::stream::iter(0..300).map(async |number| {
        let reply = ask(&gateway, model_of(number)).await;
        assert_eq!(reply.json()["usage"]["completion_tokens"], 3);
        assert_eq!(reply.backend(), model_of(number));
        model_of(number)
    });
    let answered: Vec<&str> = asking.buffer_unordered(24).collect().await;

    for hundred in answered.chunks(100) {
        assert_eq!(hundred.iter().collect::<HashSet<_>>().len(), 3);
    }
    assert!(!gateway.place.path("overlapped").exists());
    assert!(
        starts(&gateway).len() < 100,
        "each start takes all who wait"
    );

    gateway.process.signal(Signal::KILL);
    gateway.place.until_no_process().await;
}

#[tokio::test]
async fn the_first_request_is_held_while_every_route_shows_the_state_and_an_idle_engine_stops() {
    let when_told = "until [ -e go ]; do sleep 0.05; done;";
    let gateway = gateway(&engine(
        "a",
        when_told,
        "start = 'On-Demand'\nstop_after = '1s'",
    ));
    let assert_shown = async |state: &str| {
        until_state(&gateway, "a", state).await;
        let models = gateway.get("/v1/models").await.json();
        assert_eq!(models["data"][0]["backends"][0]["state"], state);
        assert_eq!(
            gateway.get("/stats").await.json()["backends"][0]["state"],
            state
        );
        assert_eq!(gateway.get("/ready").await.json()["engines"][state], 1);
    };
    assert_shown("stopped").await;
    assert!(starts(&gateway).is_empty());

    let (stream, ()) = tokio::join!(endless_stream(&gateway, "a"), async {
        assert_shown("starting").await;
        gateway.place.write("go", "");
    });
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert_shown("up").await;

    drop(stream);
    assert_shown("stopped").await;
    let only_the_gateway = async || (gateway.place.processes() == 1).then_some(());
    eventually("the engine has gone", only_the_gateway).await;
    assert_eq!(ask(&gateway, "a").await.status, 200);
    assert_eq!(starts(&gateway).len(), 2);
}

#[tokio::test]
async fn an_engine_is_not_stopped_under_a_stream_and_a_client_that_leaves_holds_nobody_up() {
    let gateway = gateway(&[engine("a", "", IN_GROUP), engine("b", "", IN_GROUP)].concat());
    let queued = async |count| {
        let labels = ["backend=\"b\""];
        gateway
            .until_metric("paceline_requests_queued", &labels, count)
            .await;
    };
    let mut stream = endless_stream(&gateway, "a").await;

    tokio::select! {
        _ = ask(&gateway, "b") => panic!("it has had no turn"),
        () = queued(1.0) => {}
    }
    assert_eq!(ask(&gateway, "a").await.status, 200);

    let (reply, ()) = tokio::join!(ask(&gateway, "b"), async {
        queued(1.0).await;
        for _ in 0..200 {
            let chunk = stream.chunk().await.unwrap().unwrap();
            assert!(!String::from_utf8_lossy(&chunk).contains("error"));
        }
        assert_eq!(starts(&gateway).len(), 1);
        drop(stream);
    });
    assert_eq!(reply.status, 200);
}

#[tokio::test]
async fn an_engine_that_always_runs_is_restarted_kept_through_a_reload_and_stopped_at_the_end() {
    let config = engine("a", "", "start = 'always'").replace("model = 'a'\n", "");
    let mut gateway = gateway(&config);
    assert_eq!(ask(&gateway, "a").await.status, 200);

    kill_process(starts(&gateway)[0].1, Signal::KILL).unwrap();
    gateway.until_logged("died (signal: 9", 1).await;
    assert_eq!(ask(&gateway, "a").await.status, 200);

    for (reloads, newer, count) in [(1, config.clone(), 2), (2, config.replace("2ms", "3ms"), 3)] {
        gateway.place.write("config.toml", newer);
        gateway.process.signal(Signal::HUP);
        gateway.until_logged("reloaded", reloads).await;
        assert_eq!(ask(&gateway, "a").await.status, 200);
        assert_eq!(starts(&gateway).len(), count);
    }

    gateway.process.signal(Signal::TERM);
    assert_eq!(gateway.process.exit_code().await, Some(0));
    assert_eq!(gateway.place.processes(), 0);
}

#[tokio::test]
async fn an_engine_that_does_not_start_is_a_503_and_is_tried_ever_more_slowly() {
    let always = engine("b", "exit 3;", "start = 'always'");
    let gateway = gateway(&[engine("a", "[ -e mended ] || exit 4;", ON_DEMAND), always].concat());
    let reply = ask(&gateway, "a").await;
    reply.assert_error(503, &["ended before it was ready", "exit status: 4"]);
    until_state(&gateway, "a", "down").await;
    gateway.place.write("mended", "");
    assert_eq!(ask(&gateway, "a").await.status, 200);

    for pause in ["0ns", "1s", "2s"] {
        let line = format!("(exit status: 3). It may be started again in {pause}");
        gateway.until_logged(&line, 1).await;
    }
}

#[tokio::test]
async fn a_command_without_start_is_not_run_and_the_log_says_so() {
    let gateway = gateway(&engine("a", "", ""));
    assert_eq!(ask(&gateway, "a").await.status, 502);
    assert!(gateway.process.log().contains("does not run its `command`"));
    assert!(starts(&gateway).is_empty());
}

#[test]
fn keys_that_cannot_work_together_are_refused_by_name() {
    let both_always = ["a", "b"].map(|name| engine(name, "", "start = 'always'\ngroup = 'g'"));
    let cases = [
        (backend("a", "http://a") + ON_DEMAND, "a.start"),
        (
            engine("a", "", "start = 'always'\nstop_after = '1m'"),
            "a.stop_after",
        ),
        (engine("a", "", "group = 'g'"), "a.group"),
        (both_always.concat(), "a.group"),
        (
            engine("a", "", ON_DEMAND).replace("model = 'a'", ""),
            "a.model",
        ),
        (engine("a", "", "directory = 'nowhere'"), "a.directory"),
        (engine("a", "", "").replace("{port}", "1"), "a.url"),
    ];
    for (config, key) in cases {
        let place = Place::new();
        let printed = place
            .write("c.toml", config)
            .run("serve -c c.toml --check", 2);
        assert!(printed.contains(&format!("`backends.{key}`")), "{printed}");
    }
}

#[tokio::test]
async fn a_tunes_config_is_served_from_another_folder_with_its_keys_and_aliases() {
    let place = Place::new();
    std::os::unix::fs::symlink(BINARY, place.path("engine")).unwrap();
    let command = "./engine sim --listen 127.0.0.1:{port} --ttft 1ms {speed} 2>/dev/null";
    let config = format!(
        "api_keys = ['secret']\nrequest_log = 'log.jsonl'\nmodels.sim.aliases = ['best']\n\
         [backends.a]\ncommand = '{command}'\nvary.speed = [['--itl', '60ms'], []]"
    );
    place.write("c.toml", config);
    let short = "--rounds 3 --requests 2 --output-tokens 4 --warmup 1 --positions 0";
    place.run(&format!("tune -c c.toml --out out {short}"), 0);

    let best = place.path("out/best.toml");
    let serve = format!("serve -c {} --listen 127.0.0.1:0", best.display());
    let gateway = Server::start(Place::new(), &serve);
    assert_eq!(ask(&gateway, "best").await.status, 401);
    let body: Value = json!({"model": "best", "prompt": "a", "max_tokens": 1});
    let request = gateway.request(COMPLETIONS, &body).bearer_auth("secret");
    assert_eq!(Reply::of(request).await.status, 200);
    let is_logged = async || (!place.lines_so_far("log.jsonl").is_empty()).then_some(());
    eventually("the request is in the config's own log", is_logged).await;
}

#[test]
fn a_command_on_the_command_line_needs_no_config_and_is_not_stored() {
    let place = Place::new();
    let flag = format!("a=KEY=secret {BINARY} sim --listen 127.0.0.1:{{port}} --itl 1ms");
    let run = |arguments: &str| {
        let output = place
            .command(arguments)
            .args(["--command", &flag])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    run("bench --out out --rounds 2 --requests 2 --warmup 0 --output-tokens 2");
    assert_eq!(place.json("out/summary.json")["results"][0]["requests"], 4);
    for file in ["out/run.json", "out/report.html"] {
        assert!(!place.read(file).contains("KEY=secret"), "{file}");
    }
    assert!(
        place
            .run("bench --resume out", 2)
            .contains("give the command again")
    );
    run("bench --resume out");
}
