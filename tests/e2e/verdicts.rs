//! What an interval counts, and the three ways to have no winner. `scripts/measure/false_verdicts.py`
//! has the rates over many real runs.

use std::collections::HashSet;

use serde_json::json;

use crate::harness::*;
use crate::recorded::*;

#[test]
fn each_round_at_a_load_is_a_start_of_its_own_and_the_loads_are_interleaved() {
    let place = Place::new();
    place.write(
        "c.toml",
        managed_sim("a", "--step 1ms") + &managed_sim("b", "--step 1ms"),
    );
    let arguments = "-c c.toml --out out --concurrency 1,2 --rounds 3 --requests 2 --output-tokens 2 --warmup 0";
    let printed = unwrapped(&place.run(&format!("bench {arguments}"), 0));
    assert!(
        printed.contains("They count the differences between starts"),
        "{printed}"
    );
    assert_eq!(
        place.json("out/summary.json")["comparisons"][0]["covers"],
        "starts"
    );

    let mut turns = place.lines("out/turns.jsonl");
    turns.retain(|turn| turn["backend"] == "a");
    let loads: Vec<_> = turns
        .iter()
        .map(|turn| &turn["load"]["concurrency"])
        .collect();
    assert_eq!(loads, [1, 2, 2, 1, 1, 2]);

    let starts: HashSet<_> = turns
        .iter()
        .map(|turn| (round_of(turn), turn["engine_start"].as_u64().unwrap()))
        .collect();
    let distinct: HashSet<_> = starts.iter().map(|(_, start)| start).collect();
    assert_eq!([starts.len(), distinct.len()], [3, 3]);
}

#[test]
fn equal_too_noisy_and_not_finished_are_three_results_in_every_form() {
    let place = Place::new();
    let engine = sim("");
    place.bench(
        "real",
        &format!(
            "--rounds 4 --requests 1 --backend a={0} --backend b={0}",
            engine.url
        ),
    );

    let noisy = [25.0, 200.0, 30.0, 75.0];
    for (name, times, rounds, outcome, words) in [
        (
            "equal",
            [99.0, 101.0, 100.0, 100.5],
            4,
            "equal",
            "equal within 5%",
        ),
        ("noisy", noisy, 4, "too-noisy", "too noisy to tell"),
        ("stopped", noisy, 2, "unfinished", "not finished"),
        ("clear", [50.0, 51.0, 49.0, 50.0], 3, "better", "0.50×"),
    ] {
        retime(&place, "real", name, |record| {
            if record["backend"] == "b" {
                times[round_of(record)]
            } else {
                100.0
            }
        });
        cut_short(&place, name, rounds);
        let printed = place.run(&format!("report {name}"), 0);
        assert!(!printed.contains(" tie"), "{printed}");
        assert!(
            unwrapped(&printed).contains("They hold for these engine processes only"),
            "{printed}"
        );

        let summary = place.json(&format!("{name}/summary.json"));
        assert_eq!(comparison(&summary, "ttft_p50")["outcome"], outcome);
        let winner = if outcome == "better" {
            json!("b")
        } else {
            json!(null)
        };
        assert_eq!(summary["rankings"][0]["winner"], winner);

        for (file, text) in [
            ("report.md", words),
            ("report.html", words),
            ("results.csv", outcome),
        ] {
            assert!(
                place.read(&format!("{name}/{file}")).contains(text),
                "{name}/{file}"
            );
        }
    }
}
