//! What users stored with format 1 must open for good. The fixtures are never made again.

use serde_json::{Value, json};

use crate::harness::*;

fn stored(name: &str) -> String {
    repository()
        .join("tests/fixtures/format-1")
        .join(name)
        .display()
        .to_string()
}

/// Later versions may add members.
fn holds(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(_), Value::Object(then)) => {
            then.iter().all(|(key, then)| holds(&now[key], then))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| holds(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn a_run_a_log_a_config_and_captures_of_format_1_open_whole() {
    let engine = sim("");
    let place = Place::new();
    std::os::unix::fs::symlink(stored(""), place.path("old")).unwrap();
    place.run("report old/run --out run", 0);
    let now = place.json("run/summary.json");
    let then = place.json("old/run/summary.json");
    assert!(holds(&now["results"], &then["results"]), "{now}");

    for key in ["ratio", "interval", "verdict"] {
        assert_eq!(
            column(items(&now["comparisons"]), key),
            column(items(&then["comparisons"]), key)
        );
    }

    place.run("report old/gateway.jsonl --out log", 0);
    assert_eq!(
        column(
            items(&place.json("log/summary.json")["results"]),
            "requests"
        ),
        json!([3, 3])
    );

    place.run("serve -c old/gateway.toml --check", 0);

    let backends = format!("--backend fast={0} --backend slow={0}", engine.url);
    place.bench("again", &format!("old/run/profile.toml {backends}"));
    let digests = |run: &str| {
        let mut records = place.lines(&format!("{run}/requests.jsonl"));
        records.sort_by_key(|record| record["id"].to_string());
        column(&records, "output_digest")
    };
    assert_eq!(
        digests("again"),
        digests("old/run"),
        "a stored seed must give the same prompts"
    );
    assert_eq!(
        place.json("again/run.json")["fingerprint"],
        place.json("old/run/run.json")["fingerprint"]
    );

    for capture in ["capture", "capture-lengths"] {
        let summary = place.bench(
            capture,
            &format!("--file old/{capture}.jsonl --replay 10 --rounds 1 {backends}"),
        );
        assert_eq!(column(items(&summary["results"]), "exact"), json!([3, 3]));
    }
}

#[test]
fn a_gate_against_a_format_1_run_measures_as_that_did() {
    let engine = sim("");
    let place = Place::new();
    let flags = format!(
        "--concurrency 2 --requests 2 --output-tokens 3 --backend fast={0} --backend slow={0}",
        engine.url
    );
    let summary = place.bench(
        "cold",
        &format!("{flags} --gate {} --margin 100%", stored("run")),
    );
    assert!(
        items(&summary["gate"]["checks"])
            .iter()
            .all(|check| check["ratio"].is_number()),
        "{summary}"
    );

    assert!(!place.path("cold/uncounted.jsonl").exists());
    assert!(place.json("cold/run.json")["profile"]["warmup"] == 2);

    place.bench("steady", &flags);
    let printed = place.run(&format!("report {} steady --out both", stored("run")), 0);
    assert!(
        unwrapped(&printed).contains("one measured a steady load and the other a cold burst"),
        "{printed}"
    );
}

/// Makes the report of a folder that `290befa` wrote, and returns its summary now and then.
fn report_again(place: &Place, job: &str) -> (Value, Value) {
    let folder = repository()
        .join("tests/fixtures/release-290befa")
        .join(job);
    place.run(&format!("report {} --out {job}", folder.display()), 0);

    let now = place.json(&format!("{job}/summary.json"));
    let then = std::fs::read_to_string(folder.join("summary.json")).unwrap();
    (now, serde_json::from_str(&then).unwrap())
}

#[test]
fn a_bench_of_290befa_gives_the_same_figures_and_winners() {
    let (now, then) = report_again(&Place::new(), "bench");
    for key in ["results", "capacity", "fidelity"] {
        assert!(holds(&now[key], &then[key]), "{key}: {}", now[key]);
    }
    // Its rounds shared starts, so its intervals were too narrow. These differences are clear all the same.
    let winners = |summary: &Value| {
        let rankings = items(&summary["rankings"]).iter();
        column(
            rankings.filter(|ranking| ranking["metric"] == "output_tokens_per_s"),
            "winner",
        )
    };
    assert_eq!(winners(&now), winners(&then));
    assert_eq!(comparison(&now, "tpot_p50")["covers"], "starts");
}

#[test]
fn a_verify_of_290befa_gives_the_same_distances_and_grade() {
    let (now, then) = report_again(&Place::new(), "verify");
    assert!(holds(&now["fidelity"], &then["fidelity"]), "{now}");
}

#[test]
fn a_tune_of_290befa_gives_the_same_figures_and_winner() {
    let (now, then) = report_again(&Place::new(), "tune");
    assert!(holds(&now["results"], &then["results"]), "{now}");
    for key in ["winner", "best", "baseline", "candidates"] {
        assert!(
            holds(&now["tune"][key], &then["tune"][key]),
            "{key}: {}",
            now["tune"][key]
        );
    }
    assert_near(&now["tune"]["gain"], number(&then["tune"]["gain"]), 0.02);
}
