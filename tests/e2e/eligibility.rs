//! Nothing that is ineligible or unfinished wins: not a ranking, a cost, a capacity or a tune.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::recorded::*;

const SHORT_TUNE: &str =
    "-c c.toml --out out --requests 4 --output-tokens 4 --prompt-tokens 8 --warmup 0 --positions 0";

fn tune_of(place: &Place) -> Value {
    place.json("out/summary.json")["tune"].take()
}

fn vary(place: &Place, options: &str, values: &str) {
    place.write(
        "c.toml",
        managed_sim("sim", options) + &format!("vary = {{ {values} }}"),
    );
}

#[test]
fn a_faster_backend_with_far_answers_wins_nothing_and_is_marked_in_cost_and_capacity() {
    let place = Place::new();
    let engines = ["--ttft 200ms", "--ttft 20ms", "--ttft 1ms --distort 2"].map(sim);
    let tables = ["f16", "q8", "q2"]
        .iter()
        .zip(&engines)
        .map(|(name, engine)| backend(name, &engine.url) + "cost_per_hour = 1\n");
    place.write("c.toml", tables.collect::<String>());
    let work = "--concurrency 1,2 --burst --requests 2 --rounds 3 --output-tokens 2 --warmup 0 --positions 32 --slo-e2e 10s";
    let printed = unwrapped(&place.run(&format!("bench -c c.toml --out out {work}"), 0));

    let summary = place.json("out/summary.json");
    for ranking in items(&summary["rankings"]) {
        assert!(
            !items(&ranking["order"]).contains(&json!("q2")),
            "{ranking}"
        );
    }
    assert_eq!(summary["capacity"][2]["ineligible"]["cause"], "far-answers");
    assert_eq!(summary["results"][2]["ineligible"]["cause"], "far-answers");
    assert!(
        printed.contains("Per million output tokens: q8 $"),
        "{printed}"
    );
    assert!(
        printed.contains("✗ q2 is not eligible, since its answers"),
        "{printed}"
    );
    assert!(
        printed.contains("✗ q2 (not eligible, since its answers"),
        "{printed}"
    );
}

#[test]
fn a_capacity_lies_between_the_loads_on_which_all_rounds_agree() {
    let place = Place::new();
    let engine = sim("");
    let work = "--concurrency 1,2,3,4 --burst --requests 4 --rounds 3 --output-tokens 2 --slo-ttft 100ms --slo-attainment 60%";
    place.bench("real", &format!("{work} --backend a={}", engine.url));
    retime(&place, "real", "out", |record| {
        let missing_rounds = number(&record["load"]["concurrency"]) as usize - 1;
        if round_of(record) < missing_rounds {
            200.0
        } else {
            50.0
        }
    });

    let printed = unwrapped(&place.run("report out", 0));
    let capacity = &place.json("out/summary.json")["capacity"][0];
    assert_eq!(
        [
            &capacity["users"],
            &capacity["failed_at"],
            &capacity["interval"]
        ],
        [&json!(2), &json!(3.0), &json!([1.0, 4.0])]
    );

    assert!(
        printed.contains("Every round passed at 1, and none at 4."),
        "{printed}"
    );
}

#[tokio::test]
async fn a_search_that_is_stopped_claims_no_miss() {
    let place = Place::new();
    let engine = sim("--ttft 1s");
    let work = "--search-rate 2:32 --slo-ttft 30s --rounds 1 --requests 2 --burst --warmup 0 --output-tokens 1";
    let command = place.command(&format!(
        "bench --out out {work} --backend a={}",
        engine.url
    ));
    let (mut bench, _) = Process::start(command);
    eventually("the first rate is done", async || {
        place.lines_so_far("out/turns.jsonl").pop()
    })
    .await;
    engine.process.signal(Signal::STOP);
    eventually("the next has begun", async || {
        bench.log().contains("round 1/1").then_some(())
    })
    .await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    bench.signal(Signal::TERM);
    assert_eq!(bench.exit_code().await, Some(130));

    let summary = place.json("out/summary.json");
    assert!(
        summary["results"][1]["cancelled"].as_u64() > Some(0),
        "{summary}"
    );

    let capacity = &summary["capacity"][0];
    assert_eq!(
        [
            &capacity["rate"],
            &capacity["failed_at"],
            &capacity["outcome"]
        ],
        [&json!(2.0), &Value::Null, &json!("unfinished")]
    );
    assert!(
        place
            .read("out/report.md")
            .contains("the run was not finished, so its capacity is not known")
    );
}

#[test]
fn a_search_restarts_its_engine_only_to_confirm_the_two_loads_that_it_ends_between() {
    let place = Place::new();
    // With three slots, a fourth user's request waits for the whole of another.
    place.write(
        "c.toml",
        managed_sim("a", "--ttft 400ms --itl 0ms --slots 3"),
    );
    let work = "--search-users 1:8 --slo-ttft 700ms --rounds 3 --requests 4 --burst --warmup 0 --output-tokens 1 --positions 0";
    let summary = place.bench("out", &format!("-c c.toml {work}"));
    assert_eq!(summary["capacity"][0]["interval"], json!([3.0, 4.0]));

    let mut starts = column(&place.lines("out/turns.jsonl"), "engine_start")
        .as_array()
        .unwrap()
        .clone();
    starts.dedup();
    assert_eq!(starts.len(), 3);
}

#[test]
fn a_tune_whose_candidates_all_miss_the_slo_has_no_winner() {
    let place = Place::new();
    // The first request after each start is ten times as slow, and so misses the SLO.
    vary(
        &place,
        "--ttft {ttft} --itl 0ms --slow-start 1",
        "ttft = ['60ms', '40ms']",
    );
    let printed =
        unwrapped(&place.run(&format!("tune {SHORT_TUNE} --slo-ttft 300ms --rounds 3"), 1));
    assert!(printed.contains("No candidate is eligible"), "{printed}");
    assert!(printed.contains("75.0% of requests met"), "{printed}");

    let tune = tune_of(&place);
    assert_eq!(
        [&tune["outcome"], &tune["winner"]],
        [&json!("none-eligible"), &Value::Null]
    );
    assert!(!place.path("out/best.toml").exists());
    assert!(!printed.contains("★ winner"));
}

#[test]
fn a_tune_confirms_its_winner_at_one_load_even_if_asked_for_one_round_and_claims_nothing_if_stopped()
 {
    let place = Place::new();
    vary(&place, "--step {step}", "step = ['33ms', '10ms']");
    place.run(
        &format!("tune {SHORT_TUNE} --rounds 1 --concurrency 1,2"),
        0,
    );
    let tune = tune_of(&place);
    assert_eq!(tune["winner"]["settings"]["step"], "10ms", "{tune}");

    let finals = place.lines("out/turns.jsonl");
    assert_eq!(
        column(&finals, "load"),
        json!(vec![json!({"concurrency": 2}); 6])
    );

    for rounds in [2, 1, 0] {
        cut_short(&place, "out", rounds);
        let printed = unwrapped(&place.run("report out", 0));
        assert!(printed.starts_with("Not finished"), "{printed}");
        assert!(printed.contains("--resume"), "{printed}");
        let tune = tune_of(&place);
        assert_eq!([&tune["winner"], &tune["best"]], [&Value::Null; 2]);
    }
}

#[test]
fn a_tune_that_ran_out_of_time_says_how_few_it_tried() {
    let place = Place::new();
    vary(
        &place,
        "--step {step}ms",
        "step = [2, 21, 22, 23, 24, 25, 26, 27]",
    );
    let printed = unwrapped(&place.run(&format!("tune {SHORT_TUNE} --budget 1ms"), 0));
    assert!(printed.starts_with("Not finished: "), "{printed}");
    assert!(
        printed.contains("2 of 8 candidates were tried"),
        "{printed}"
    );
    assert!(tune_of(&place)["winner"].is_null(), "{printed}");
    assert!(!printed.contains("★ winner"), "{printed}");
}

#[test]
fn a_budget_cuts_off_work_that_would_take_hours_and_keeps_the_first_candidate() {
    let place = Place::new();
    vary(&place, "--step {step}", "step = ['1ms', '1h']");
    let printed = unwrapped(&place.run(&format!("tune {SHORT_TUNE} --budget 10s"), 0));
    assert!(
        printed.starts_with("Not finished: the budget ran out"),
        "{printed}"
    );
    assert!(place.read("out/best.toml").contains("--step 1ms"));
}

#[test]
fn rounds_that_would_outlast_the_budget_are_shortened_for_all_alike() {
    let place = Place::new();
    vary(
        &place,
        "--step {step}ms # --api-key sk-0123456789",
        "step = [8, 2]",
    );
    let work = "--concurrency 2 --requests 1000000 --output-tokens 8 --positions 0 --rounds 3";
    let printed = place.run(&format!("tune -c c.toml --out out {work} --budget 20s"), 0);
    assert!(
        unwrapped(&printed).contains("to fit the budget"),
        "{printed}"
    );

    let summary = place.json("out/summary.json");
    assert_eq!(
        summary["results"][0]["requests"],
        summary["results"][1]["requests"]
    );
    let command = summary["tune"]["command"].as_str().unwrap();
    assert!(command.ends_with("# --api-key [secret]"), "{command}");
    assert!(place.read("out/report.html").contains("--api-key [secret]"));
    assert!(!place.read("out/candidates.jsonl").contains("sk-0123456789"));
}

#[test]
fn a_tune_that_could_only_tie_is_refused() {
    let place = Place::new();
    vary(&place, "--step {step}", "step = ['2ms', '1ms']");
    for flags in ["", "--dry-run"] {
        assert!(
            place
                .run(&format!("tune -c c.toml --rate 5 {flags}"), 2)
                .contains("could only tie")
        );
    }
    for flags in ["--rate 5 --slo-ttft 1s", "--rate 5,50"] {
        place.run(&format!("tune -c c.toml --dry-run {flags}"), 0);
    }
}
