//! One run sent by several processes, and merged.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::harness::*;

const RUN: &str =
    "bench -c c.toml --seed 5 --rounds 2 --requests 7 --concurrency 3 --output-tokens 4";

fn prepared(engine: &Server) -> Place {
    let place = Place::new();
    place.write(
        "c.toml",
        backend("a", &engine.url) + &backend("b", &engine.url),
    );
    place
}

/// The simulator's greedy output is a hash of the prompt, so equal digests mean equal requests.
fn requests(place: &Place, folders: &[&str]) -> Vec<String> {
    let records = folders
        .iter()
        .flat_map(|folder| place.lines(&format!("{folder}/requests.jsonl")));
    let keys = [
        "id",
        "backend",
        "load",
        "round",
        "seq",
        "prompt_tokens",
        "output_digest",
    ];

    let mut requests: Vec<_> = records
        .map(|record| json!(keys.map(|key| &record[key])).to_string())
        .collect();
    requests.sort();
    requests
}

#[tokio::test]
async fn a_schedulers_tasks_send_together_what_one_process_would() {
    let engine = sim("");
    let place = prepared(&engine);
    place.run(&format!("{RUN} --out one"), 0);
    let start = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs()
        + 6;
    let variables = [
        [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2")],
        [("JOB_COMPLETION_INDEX", "1"), ("PACELINE_SHARDS", "2")],
    ];
    for mut task in variables.map(|variables| {
        let mut command = place.command(&format!(
            "{RUN} --out job --start-at {start} --turn-every 1s"
        ));
        command.envs(variables);
        Process::start(command).0
    }) {
        assert_eq!(task.exit_code().await, Some(0), "{}", task.log());
    }

    let shards = ["job/shard-0", "job/shard-1"];
    assert_eq!(requests(&place, &shards), requests(&place, &["one"]));

    place.run("report job", 0);
    let merged = &place.json("job/summary.json")["results"][0];
    let records = shards
        .iter()
        .flat_map(|folder| place.lines(&format!("{folder}/requests.jsonl")));
    let mut times: Vec<_> = records
        .filter(|record| record["backend"] == "a")
        .map(|record| record["e2e_ms"].as_f64().unwrap())
        .collect();
    times.sort_by(f64::total_cmp);
    assert_eq!(merged["exact"], 14);
    assert_eq!(merged["rounds"], 2);
    assert!((merged["e2e_ms"]["p50"].as_f64().unwrap() - (times[6] + times[7]) / 2.0).abs() < 2e-3);

    // No turn begins before its time.
    for (turn, due) in shards.iter().flat_map(|folder| {
        place
            .lines(&format!("{folder}/turns.jsonl"))
            .into_iter()
            .zip(start..)
    }) {
        assert!(
            humantime::parse_rfc3339(turn["started_at"].as_str().unwrap())
                .unwrap()
                .duration_since(UNIX_EPOCH)
                .unwrap()
                .as_secs()
                >= due
        );
    }
}

#[test]
fn a_missing_shard_a_late_start_and_a_wrong_clock_are_each_reported() {
    let engine = sim("");
    let place = prepared(&engine);
    for shard in 0..2 {
        place.run(&format!("{RUN} --shard {shard}/2 --out s{shard}"), 0);
    }

    let report = |folders: &str| {
        let text = place
            .run(&format!("report {folders} --out merged"), 0)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        (place.json("merged/summary.json"), text)
    };
    let (alone, text) = report("s1");
    assert!(warnings(&alone) == ["missing-shard"], "{text}");
    assert!(text.contains("1 of 2 shards missing (0)"), "{text}");
    assert_eq!(alone["comparisons"][0]["verdict"], "not-comparable");
    assert!(place.run("report s0 s0", 2).contains("given already"));

    let move_start = |shard: &str, at: &str| {
        let turns = place
            .lines(&format!("{shard}/turns.jsonl"))
            .into_iter()
            .map(|mut turn| {
                turn["started_at"] = at.into();
                format!("{turn}\n")
            });
        place.write(&format!("{shard}/turns.jsonl"), turns.collect::<String>());
    };

    let set_clock = |shard: &str, offset_ms: u32| {
        let mut manifest = place.json(&format!("{shard}/run.json"));
        assert!(std::mem::replace(&mut manifest["clock_offset_ms"], offset_ms.into()).is_number());
        place.write(&format!("{shard}/run.json"), manifest.to_string());
    };
    move_start("s0", "2026-01-01T00:00:00Z");
    set_clock("s0", 0);
    for (start, offset_ms, said) in [
        ("00.1", 20, None),
        ("03", 20, Some("3000 ms apart")),
        ("00", 900, Some("differ by 900 ms")),
    ] {
        move_start("s1", &format!("2026-01-01T00:00:{start}Z"));
        set_clock("s1", offset_ms);
        let (both, text) = report("s0 s1");
        assert_eq!(
            warnings(&both),
            said.map(|_| "clock-skew").into_iter().collect::<Vec<_>>()
        );
        assert!(text.contains(said.unwrap_or_default()), "{text}");
        assert!(both["results"][0]["requests"] == 14, "{text}");
    }
}

#[test]
fn what_shards_cannot_do_together_is_refused() {
    let place = Place::new();
    for (arguments, cause) in [
        ("--shard 2/2", "I from 0 to N - 1"),
        ("--shard 0/2 --concurrency 2", "`seed`"),
        ("--shard 0/2 --seed 1", "`load.concurrency`"),
        (
            "--shard 0/2 --seed 1 --rate 5 --precision 2%",
            "`precision`",
        ),
        (
            "--start-at 2020-01-01T00:00:00Z --turn-every 1s",
            "has passed",
        ),
    ] {
        assert!(
            place
                .run(&format!("bench --backend a=127.0.0.1:1 {arguments}"), 2)
                .contains(cause),
            "{arguments}"
        );
    }
}
